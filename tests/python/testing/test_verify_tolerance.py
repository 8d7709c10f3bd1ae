"""verify: what two right engines may differ by is no alarm, and the faults next to it still are."""

import sys
import types

import numpy as np
import onnx
import pytest
from support.verifying import parse, verify

import sardonyx as sx

RNG = np.random.default_rng(0)


@pytest.fixture
def engine(monkeypatch):
    """Makes a back end that runs node by node, and applies `changes[name](result, inputs, is_fused)`."""

    def make(**changes):
        def prepare(model, device):
            def run(arrays):
                values = {
                    tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer
                }
                values |= dict(zip((value.name for value in model.graph.input), arrays, strict=True))
                shown = [value.name for value in model.graph.output]
                for node in model.graph.node:
                    inputs = [values[name] if name else None for name in node.input]
                    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
                    result = getattr(sx.ops, node.op_type)(*inputs, **attributes).numpy()
                    if node.name in changes:
                        is_fused = node.input[0] not in shown and any(
                            node.input[0] in n.output for n in model.graph.node
                        )
                        result = changes[node.name](result, inputs, is_fused).astype(result.dtype)
                    values[node.output[0]] = result
                return [values[name] for name in shown]

            return types.SimpleNamespace(run=run)

        module = types.ModuleType("in_this_process")
        module.prepare = prepare
        monkeypatch.setitem(sys.modules, module.__name__, module)
        return f"backend:{module.__name__}"

    return make


def test_a_sum_is_judged_by_its_terms(engine):
    half = RNG.standard_normal((256, 8), np.float32)
    w = np.concatenate([half, -half]) + RNG.standard_normal((512, 8), np.float32) * np.float32(1e-5)
    model = parse("[sum] a = MatMul(x, w) y = Relu(a)", "(float[4, 512] x) => (float[4, 8] y)", w=w)
    feeds = {"x": np.tile(RNG.uniform(50, 100, (4, 256)).astype(np.float32), 2)}
    for against in ("reference", "float64"):
        report = verify(model, feeds, against=against)
        assert report.ok
        assert report.outputs[0].max_rel > report.outputs[0].limit
    off = engine(sum=lambda y, inputs, _: y + 1e-3 * (np.abs(inputs[0]) @ np.abs(inputs[1])))
    assert verify(model, feeds, off).first_divergence.node == "sum"


def test_resize_may_round_its_positions(engine):
    signature = "(float[1, 1, 9, 700] x) => (float[1, 1, 9, 320] y)"
    model = parse('[resize] y = Resize<mode = "linear">(x, , , sizes)', signature, sizes=[1, 1, 9, 320])
    feeds = {"x": RNG.standard_normal((1, 1, 9, 700), np.float32)}
    assert verify(model, feeds, engine(resize=lambda y, *_: y + 2e-4), "cpu").ok
    assert not verify(model, feeds, engine(resize=lambda y, *_: y + 1e-2), "cpu").ok


QUANTIZED = """a = Mul(x, one) [quantize] q = QuantizeLinear(a, step, zero)
    d = DequantizeLinear(q, step, zero) m = MatMul(d, w) [last] y = Tanh(m)"""


def quantized():
    constants = {"one": np.float32(1), "step": np.float32(0.1), "zero": np.int8(0)}
    x = RNG.standard_normal((4, 8), np.float32)
    x[0, 0] = 0.25  # Half-way between two codes.
    return parse(QUANTIZED, w=RNG.standard_normal((8, 8), np.float32) / 3, **constants), {"x": x}


def other_way(codes, inputs, is_fused=True):
    return np.where(is_fused & (inputs[0] == 0.25), 5 - codes, codes)


@pytest.mark.parametrize(
    "change", [lambda codes, inputs, _: other_way(codes, inputs), other_way], ids=["alone", "fused"]
)
def test_a_tie_between_codes_may_go_either_way(engine, change):
    report = verify(*quantized(), engine(quantize=change), "cpu")
    assert report.ok
    assert report.outputs[0].status == "sensitive"


@pytest.mark.parametrize(
    ("changes", "kind", "node"),
    [
        ({"quantize": lambda _, inputs, __: np.floor(inputs[0] / inputs[1])}, "wrong", "quantize"),
        ({"quantize": lambda codes, _, is_fused: codes + is_fused}, "fused", "quantize"),
        ({"quantize": other_way, "last": lambda y, _, is_fused: y * (1 + 0.02 * is_fused)}, "fused", "last"),
    ],
)
def test_a_tie_excuses_no_fault(engine, changes, kind, node):
    found = verify(*quantized(), engine(**changes), "cpu").first_divergence
    assert (found.kind, found.node) == (kind, node)


def test_a_tie_in_argmax_may_go_either_way(engine):
    model = parse(
        "[exp] a = Exp(x) i = ArgMax<axis = 1>(a) y = Cast<to = 1>(i)", "(float[1, 2] x) => (float[1, 1] y)"
    )
    nudged = engine(exp=lambda y, *_: y * np.float32([1, 1 + 1e-6]))
    assert verify(model, {"x": np.float32([[1, 1]])}, nudged, "cpu").ok
    assert not verify(model, {"x": np.float32([[1, 1]])}, nudged, "cpu", rtol=1e-3).ok


def test_an_unsorted_top_k_may_come_in_any_order():
    body = "[top] v, i = TopK<sorted = 0>(x, k) f = Cast<to = 1>(i) y = Add(v, f)"
    model = parse(body, "(float[40, 9] x) => (float[40, 4] y)", k=[4])
    report = verify(model, against="onnxruntime")
    assert (report.ok, report.outputs[0].status) == (True, "sensitive")


@pytest.mark.parametrize(("error", "ok"), [(0.5, True), (50, False)])
def test_the_quiet_bins_of_a_loud_tone(engine, error, ok):
    tone = np.sin(np.arange(512) * np.pi / 8) * 20000 + RNG.standard_normal(512)
    model = parse("[dft] y = DFT <onesided = 1> (x)", "(float[1, 512, 1] x) => (float[1, 257, 2] y)")
    target = engine(dft=lambda result, *_: result + error)
    feeds = {"x": tone.astype(np.float32).reshape(1, 512, 1)}
    assert verify(model, feeds, target=target, against="cpu").ok == ok
