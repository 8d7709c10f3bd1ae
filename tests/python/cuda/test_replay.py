"""Graph replay: a repeated run is one launch, and follows every address and size that changes."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from samples import fused_llama
from support.cuda_cases import CASES
from support.text_models import f32, i64, text_model

import sardonyx as sx

pytestmark = pytest.mark.targets("cuda", "cuda-sim")
simulated = pytest.mark.targets("cuda-sim")
take_counts = sx._core.take_simulator_counts

LLAMA = fused_llama.Sizes(layers=2, width=32, hidden=32, heads=2, groups=1, head=16, vocabulary=40)


def rows(count, seed=0):
    return {"x": np.random.default_rng(seed).standard_normal((count, 8), np.float32)}


def chain(target):
    return sx.load(
        text_model("t = Exp(x) u = Softmax(t) y = LogSoftmax <axis = 0> (u)", rows(2), dynamic=True),
        target=target,
    )


def is_right(model, feeds, **options):
    got = sx.Tensor(model.run(feeds, **options)["y"]).to("cpu").numpy()
    return np.allclose(got, chain("cpu").run(feeds)["y"], atol=1e-5)


@simulated
def test_a_repeated_run_is_one_launch_and_one_wait(target):
    model = chain(target)
    runs = []
    for seed in range(3):
        take_counts()
        assert is_right(model, rows(5, seed))
        runs.append(take_counts())
    kernels = runs[0]["launches"]
    names = "launches", "captures", "graph_launches", "kernels_in_graphs"
    assert [[counts[name] for name in names] for counts in runs] == [
        [kernels, 0, 0, 0],
        [0, 1, 1, kernels],
        [0, 0, 1, kernels],
    ]
    assert (runs[-1]["waits"], runs[-1]["allocations"]) == (1, 0)


@simulated
def test_it_can_be_switched_off(target, monkeypatch):
    monkeypatch.setenv("SARDONYX_CUDA_GRAPHS", "0")
    model = chain(target)
    take_counts()
    assert all(is_right(model, rows(5, seed)) for seed in range(3))
    assert take_counts()["graph_launches"] == 0


def follows_addresses(target):
    model = chain(target)
    feeds = [{"x": sx.Tensor(rows(5, seed)["x"]).to(target)} for seed in range(4)]
    results = [model.run(each, as_tensors=True)["y"] for each in feeds]
    return all(
        np.allclose(result.to("cpu").numpy(), chain("cpu").run(rows(5, seed))["y"], atol=1e-5)
        for seed, result in enumerate(results)
    )


def follows_sizes(target):
    model = chain(target)
    return all(is_right(model, rows(count, count)) for count in (5, 5, 6, 4, 5))


@pytest.mark.parametrize("follows", [follows_addresses, follows_sizes])
def test_a_replay_follows_what_changes(target, follows):
    assert follows(target)


@simulated
@pytest.mark.parametrize("follows", [follows_addresses, follows_sizes])
def test_a_stale_graph_is_caught(target, follows, monkeypatch):
    monkeypatch.setenv("SARDONYX_SIM_FAULT", "stale")
    assert not follows(target)


@simulated
@pytest.mark.parametrize(("fault", "doing"), [("allocation", "allocate memory"), ("wait", "wait")])
def test_a_spoiled_capture_warns_once_and_the_run_goes_on(target, fault, doing, monkeypatch):
    monkeypatch.setenv("SARDONYX_SIM_FAULT", fault)
    model = chain(target)
    assert is_right(model, rows(5))
    with pytest.warns(RuntimeWarning, match=f"graph replay failed.*cannot {doing} during a capture"):
        assert is_right(model, rows(5, 1))
    assert is_right(model, rows(5, 2))


def test_library_calls_follow_their_addresses(target):
    case = CASES["matmul-library-epilogue"]
    model, oracle = sx.load(case.build()[0], target=target), sx.load(case.build()[0])
    feeds = [{name: sx.Tensor(x).to(target) for name, x in case.build(seed)[1].items()} for seed in range(4)]
    for seed, each in enumerate(feeds):
        sx.testing.assert_close(model.run(each)["y"], oracle.run(case.build(seed)[1])["y"])


def test_a_bad_index_is_found_in_a_replay(target):
    feeds = {"x": f32([5, 6, 7]), "i": i64([2, 0])}
    model = sx.load(text_model("t = Gather(x, i) y = Neg(t)", feeds), target=target)
    for _ in range(2):
        for _ in range(3):
            assert model.run(feeds)["y"].tolist() == [-7, -5]
        with pytest.raises(sx.InputError, match=r"t_node.*got 3"):
            model.run(feeds | {"i": i64([0, 3])})


def test_a_host_step_parts_two_graphs(target):
    source = text_model("a = Exp(x) b = Softmax(a) d = Det(b) e = Mul(b, d) y = Softmax(e)", rows(8))
    model, oracle = sx.load(source, target=target), sx.load(source)
    for seed in range(4):
        sx.testing.assert_close(model.run(rows(8, seed))["y"], oracle.run(rows(8, seed))["y"])


def test_concurrent_runs_have_graphs_of_their_own(target):
    model, together = chain(target), Barrier(3)

    def work(seed):
        together.wait()
        return all(is_right(model, rows(5, seed + step)) for step in range(20))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, [0, 100, 200]))


@pytest.mark.parametrize("four_bits", [False, True])
def test_a_decoder_steps_without_a_wait(target, four_bits):
    source = fused_llama.with_random_weights(LLAMA, np.float32, four_bits)
    model, oracle = sx.load(source, target=target), sx.load(source)
    got = want = None
    # The cache outgrows its room on the way.
    for step, tokens in enumerate([i64([[1, 2, 3, 4, 5]])] + [i64([[token]]) for token in range(6)]):
        want = oracle.run(fused_llama.feeds_for(LLAMA, tokens, want, np.float32))
        take_counts()
        got = model.run(fused_llama.feeds_for(LLAMA, tokens, got, np.float32), as_tensors=True)
        counts = take_counts()
        sx.testing.assert_close(got["logits"].to("cpu").numpy(), want["logits"], rtol=1e-4, atol=1e-5)
        if target == "cuda-sim" and step > 1:
            assert (counts["graph_launches"], counts["waits"]) == (1, 1)
    assert model.lowerings == 1
