"""Test targets: their names, and that each engine answers in the same form."""

import pickle
import sys
import types

import ml_dtypes
import numpy as np
import onnx
import pytest

import sardonyx.ort
from sardonyx.testing import assert_close, get_target

ENGINES = ("cpu", "reference", "onnxruntime", "openvino", "backend:onnxruntime.backend")


def parse(graph, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {graph}')


@pytest.mark.targets(*ENGINES)
@pytest.mark.parametrize("form", ["proto", "bytes", "path"])
def test_outputs_come_by_name_in_graph_order(target, form, tmp_path):
    model = parse(
        "g (float[2] x, float s, float[1] unused) => (float[2] z, float[2] a) { a = Neg(x) z = Mul(x, s) }"
    )
    onnx.save(model, tmp_path / "model.onnx")
    source = {"proto": model, "bytes": model.SerializeToString(), "path": tmp_path / "model.onnx"}[form]
    feeds = {"s": np.float32(3), "x": np.float32([1, 2]), "unused": np.float32([0])}
    got = target.load(source, threads=1).run(feeds)
    assert list(got) == ["z", "a"]
    assert_close(got, {"z": np.float32([3, 6]), "a": np.float32([-1, -2])})


@pytest.mark.targets(*ENGINES)
def test_external_data(target, tmp_path):
    model, weight = parse("g (float[300] x) => (float[300] y) { y = Add(x, w) }"), np.arange(300, dtype="f4")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    assert_close(target.run(tmp_path / "model.onnx", {"x": weight}), {"y": 2 * weight})


@pytest.mark.targets("cpu", "reference", "onnxruntime")
def test_an_optional_is_its_element(target):
    model = parse(
        "g (float[1] x) => (optional(float[1]) t, optional(seq(float[1])) s) "
        "{ t = Optional(x) items = SequenceConstruct(x) s = Optional(items) }"
    )
    x = np.float32([1])
    assert_close(target.run(model, {"x": x}), {"t": x, "s": [x]})


@pytest.mark.targets("onnxruntime", "openvino")
@pytest.mark.dtypes("bfloat16", "float8_e4m3fn", "float8_e5m2", "int4")
def test_narrow_dtypes_cross_into_other_engines(target, dtype):
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    name = onnx.TensorProto.DataType.Name(code).lower()
    model = parse(
        f"g ({name}[3] x) => (float[3] f, {name}[3] y) {{ f = Cast<to=1>(x) y = Cast<to={code}>(f) }}"
    )
    x = np.float32([1, -2, 3]).astype(getattr(ml_dtypes, dtype))
    assert_close(target.run(model, {"x": x}), {"f": np.float32([1, -2, 3]), "y": x})


@pytest.mark.targets("onnxruntime")
def test_a_needlessly_new_ir_version_does_not_stop_a_peer(target):
    model = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    model.ir_version = 99
    assert_close(target.run(model, {"x": np.float32([1])}), {"y": np.float32([-1])})
    assert model.ir_version == 99


@pytest.mark.parametrize(
    ("spelled", "name", "device"),
    [
        (" CUDA:1 ", "cuda:1", "cuda:1"),
        ("OnnxRuntime:CUDA", "onnxruntime:cuda", "cuda"),
        ("openvino", "openvino", "cpu"),
        ("Backend:My.Module", "backend:My.Module", "cpu"),
        ("backend:mine:CUDA:1", "backend:mine:cuda:1", "cuda:1"),
    ],
)
def test_names(spelled, name, device):
    target = pickle.loads(pickle.dumps(get_target(spelled)))
    assert (target, target.name, target.device) == (name, name, device)


@pytest.mark.parametrize("name", ["gpu", "", "backend:", "cuda:x", None])
def test_an_unknown_name_lists_the_known_ones(name):
    with pytest.raises(ValueError, match=r"unknown test target .* backend:some\.module"):
        get_target(name)


def test_a_back_end_says_why_it_is_unavailable(monkeypatch):
    picky = types.SimpleNamespace(prepare=None, supports_device=lambda device: device == "CPU")
    monkeypatch.setitem(sys.modules, "picky_backend", picky)
    assert get_target("backend:picky_backend").unavailable is None
    assert "does not support the device CUDA" in get_target("backend:picky_backend:cuda").unavailable
    assert "No module named" in get_target("backend:absent_backend").unavailable
    assert "no prepare" in get_target("backend:json").unavailable


def test_a_peer_that_falls_back_to_the_cpu_is_refused(monkeypatch):
    session = types.SimpleNamespace(
        disable_fallback=lambda: None, get_providers=lambda: ["CPUExecutionProvider"]
    )
    peer = types.SimpleNamespace(
        get_available_providers=lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"],
        SessionOptions=types.SimpleNamespace,
        InferenceSession=lambda *args, **kwargs: session,
    )
    monkeypatch.setitem(sys.modules, "onnxruntime", peer)
    with pytest.raises(RuntimeError, match="fell back from CUDAExecutionProvider to CPU"):
        get_target("onnxruntime:cuda").load(parse("g (float x) => (float y) { y = Neg(x) }"))


def test_our_stand_in_does_not_pass_for_onnx_runtime(monkeypatch):
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    monkeypatch.setitem(sys.modules, "onnxruntime", sardonyx.ort)
    with pytest.raises(RuntimeError, match="has taken its place"):
        get_target("onnxruntime").load(model)
    assert sardonyx.verify(model, against="onnxruntime").ok  # Its own process has the real one.


@pytest.mark.targets(*ENGINES)
def test_feeds_in_the_other_byte_order(target):
    x = np.array([1, 2], np.dtype("float32").newbyteorder())
    assert target.run(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), {"x": x})["y"].tolist() == [
        -1,
        -2,
    ]


def test_peers_refuse_our_options():
    with pytest.raises(ValueError, match="precision applies to Sardonyx's own targets"):
        get_target("reference").load(b"", precision="float16")
