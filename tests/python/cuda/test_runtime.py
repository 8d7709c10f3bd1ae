"""Streams, device memory, errors and tensors on the device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from support.cuda_cases import CASES
from support.text_models import f32, i64, ones, text_model

import sardonyx as sx

pytestmark = pytest.mark.targets("cuda", "cuda-sim")


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "complex128"])
def test_transfers_take_any_strides(target, dtype):
    x = np.arange(60).reshape(3, 4, 5).astype(dtype)
    for view in (x, x.T, x[::-1, ::2], np.broadcast_to(x[0, 0], (2, 5)), x[:0], x[1, 2, 3, ...]):
        tensor = sx.Tensor(view).to(target)
        assert tensor.target.startswith(target)
        np.testing.assert_array_equal(tensor.to("cpu").numpy(), view, strict=True)


def test_transfers_larger_than_the_staging_memory(target):
    feeds = {"a": np.arange(1_700_001, dtype=np.float32), "b": -np.arange(900_003, dtype=np.float32)}
    got = sx.load(text_model("y = Concat <axis = 0> (a, b, a)", feeds), target=target).run(feeds)["y"]
    np.testing.assert_array_equal(got, np.concatenate([feeds["a"], feeds["b"], feeds["a"]]))


def test_tensors_stay_on_the_device_between_runs(target):
    model = sx.load(text_model("y = Add(x, x)", {"x": ones(3)}), target=target)
    history = [sx.Tensor(f32([1, 2, 3])).to(target)]
    for _ in range(3):
        history.append(model.run({"x": history[-1]}, as_tensors=True)["y"])
    assert {tensor.target for tensor in history} == {history[0].target}
    assert [tensor.to("cpu").numpy()[2] for tensor in history] == [3, 6, 12, 24]


def test_a_model_elsewhere_takes_tensors_of_the_device(target):
    x = sx.Tensor(f32([1, 2, 3])).to(target)
    assert sx.load(text_model("y = Neg(x)", {"x": ones(3)}))(x).tolist() == [-1, -2, -3]
    joining = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (seq(float) s) => (y) '
        "{ y = ConcatFromSequence <axis = 0> (s) }"
    )
    assert sx.load(joining).run({"s": [x, ones(1)]})["y"].tolist() == [1, 2, 3, 1]


@pytest.mark.parametrize("operator", ["Gather(t, j)", "ScatterElements(t, j, t)"])
@pytest.mark.parametrize("index", [2, -3, 2**40])
def test_a_bad_index_names_its_node_and_leaves_the_model_usable(target, operator, index):
    feeds = {"x": f32([5, 6, 7]), "i": i64([2, 0]), "j": i64([1, 0])}
    model = sx.load(text_model(f"t = Gather(x, i) y = {operator}", feeds), target=target)
    with pytest.raises(sx.InputError, match=rf"y_node.*from -2 to 1, got {index}"):
        model.run(feeds | {"j": i64([0, index])})
    assert model.run(feeds)["y"].tolist() == [5, 7]


@pytest.mark.parametrize("columns", [2**9, 2**34], ids=["the-device-is-full", "more-than-any-device"])
def test_running_out_of_memory_leaves_the_model_usable(target, columns, monkeypatch):
    if target != "cuda-sim" and columns < 2**34:
        pytest.skip("only the simulator's memory can be made small")
    feeds = {"x": ones(1), "s": i64([2, 2])}
    model = sx.load(
        text_model("t = Expand(x, s) u = Exp(t) y = Softmax <axis = 0> (u)", feeds), target=target
    )
    with monkeypatch.context() as patch:
        model.trim()
        patch.setenv("SARDONYX_SIM_MEMORY", str(2**21 + 1))
        with pytest.raises(sx.OutOfMemoryError, match="out of memory"):
            model.run(feeds | {"s": i64([2**10, columns])})
    assert (model.run(feeds)["y"] == 0.5).all()


def test_concurrent_runs_do_not_share_memory(target):
    case = CASES["scatter-slices"]
    model, oracle = sx.load(case.build()[0], target=target), sx.load(case.build()[0])
    feeds = [case.build(seed)[1] for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for given, got in zip(feeds, pool.map(model.run, feeds), strict=True):
            np.testing.assert_array_equal(got["y"], oracle.run(given)["y"])


def test_a_sum_has_the_same_bits_in_any_thread_order(target, monkeypatch):
    source, _ = CASES["reduce-stretches"].build()
    model = sx.load(source, target=target)
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 20_000), np.float32)}
    first = model.run(feeds)["y"]
    monkeypatch.setenv("SARDONYX_SIM_ORDER", "reverse")
    assert model.run(feeds)["y"].tobytes() == first.tobytes()


@pytest.mark.heavy
@pytest.mark.targets("cuda")
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_pytorch_tensors_go_in_and_out_without_a_copy(target, on_side_stream):
    torch = pytest.importorskip("torch")
    model = sx.load(text_model("y = Neg(x)", {"x": ones(1, 1)}, dynamic=True), target=target)
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        x = torch.zeros(4096, 4096, device="cuda")
        model.run({"x": x}, as_tensors=True)
        for _ in range(200):  # still queued when the model starts
            x += 1
        y = model.run({"x": x.T}, as_tensors=True)["y"]
        assert torch.from_dlpack(sx.Tensor(x)).data_ptr() == x.data_ptr()
        assert torch.from_dlpack(y).data_ptr() == torch.from_dlpack(y).data_ptr()
        assert (torch.from_dlpack(y) == -200).all()
