"""float16 and bfloat16: the rule that they share with `precision=`, and overflow."""

import numpy as np
import pytest
from support.convertible import assert_standard, convert, draws, error_of, model_of
from support.peers import normal
from support.real_models import load

# In each, narrowing what must stay exact, or not clamping a constant, changes the result.
RULES = {
    "scales": "s = Constant <value_floats = [1.0, 1.0003]> ()  y = Resize (x, , s)",
    "shape arithmetic": """n = Shape (x)  f = Cast <to = 1> (n)
        k = Constant <value_floats = [1.0, 0.9999]> ()  m = Mul (f, k)  e = Cast <to = 7> (m)
        z = Constant <value_ints = [0, 0]> ()  c = Slice (x, z, e)  y = Abs (c)""",
    "quantization": """s = Constant <value_float = 0.0123456> ()  q = QuantizeLinear (x, s)
        d = DequantizeLinear (q, s)  y = Abs (d)""",
    "a mask": """low = Constant <value_float = -3.4e38> ()  z = Constant <value_float = 0.0> ()
        hidden = Less (x, z)  f = Cast <to = 1> (hidden)  m = Mul (f, low)  a = Max (x, m)  y = Exp (a)""",
    "a filled mask": """n = Shape (x)  low = ConstantOfShape <value = float[1] {-3.4e38}> (n)
        z = Sub (x, x)  m = Mul (z, low)  y = Add (x, m)""",
    "CastLike": "one = Constant <value_int = 3> ()  c = CastLike (one, x)  y = Div (x, c)",
}


@pytest.mark.parametrize("to", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", RULES)
def test_the_file_computes_what_precision_does(name, to):
    source = model_of(f"g (float[2, n] x) => (float[2, ?] y) {{ {RULES[name]} }}", opset=22, ir=10)
    model, x = convert(source, to).model, normal(2, 4001)
    assert_standard(model, source)
    got = load(model)(x)
    assert np.isfinite(got).all()
    np.testing.assert_array_equal(got, load(source, precision=to)(x))
    assert not np.array_equal(got, load(source)(x))


def root_mean_square():
    text = """g (float[n, 32] x) => (float[n, 32] y) {
        [up] h = MatMul (x, u)  [square] s = Mul (h, h)  [mean] m = ReduceMean <axes = [1]> (s)
        [root] r = Sqrt (m)  [divide] d = Div (h, r)  [down] y = MatMul (d, v) }"""
    return model_of(text, u=normal(32, 32, scale=200), v=(32, 32))


@pytest.mark.parametrize("tolerance", [None, 0.005])
def test_only_the_nodes_that_overflow_are_kept(tolerance):
    """Dividing by infinity gives zeros, so no output shows this overflow as one."""
    source, unseen = root_mean_square(), draws(8, 32, seed=1)
    assert error_of(convert(source, "float16").model, source, unseen) == 1
    result = convert(source, "float16", draws(8, 32), tolerance)
    assert list(result.kept) == ["square", "mean", "root"]
    assert all(reason.startswith("stays float32: it overflows float16") for reason in result.kept.values())
    assert_standard(result.model, source)
    assert error_of(result.model, source, unseen, "onnxruntime") < 0.002
    assert not convert(source, "bfloat16", draws(8, 32)).kept


@pytest.mark.parametrize("at", range(4))
def test_an_overflow_in_any_one_sample_is_found(at):
    data = [
        {"x": feeds["x"] * (1 if index == at else 0.01)} for index, feeds in enumerate(draws(8, 32, count=4))
    ]
    assert list(convert(root_mean_square(), "float16", data, 0.005).kept) == ["square", "mean", "root"]


def test_an_overflow_inside_a_loop():
    text = """g (float[n] x) => (float[n] y) <int64 trips = {2}, float big = {1000}> {
        y = Loop (trips, "", x) <body = b (int64 i, bool c, float[n] s) => (bool d, float[n] next) {
            d = Identity (c)  [scale] a = Mul (s, big)  [square] q = Mul (a, a)  [root] r = Sqrt (q)
            [back] next = Div (r, big) }> }"""
    assert list(convert(model_of(text), "float16", draws(50)).kept) == ["square", "root"]


def test_a_mask_is_no_overflow():
    text = """g (float[n, 8] x, float[8] keep) => (float[n, 8] y) <float one = {1}, float low = {-3.4e38}> {
        hide = Sub (one, keep)  bias = Mul (hide, low)  s = Add (x, bias)  y = Softmax (s) }"""
    data = [{**feeds, "keep": np.float32(np.arange(8) < 5)} for feeds in draws(4, 8)]
    result = convert(model_of(text), "float16", data, 0.005)
    assert not result.kept


def test_an_epsilon_that_underflows_is_kept():
    text = """g (float[n, 8] x) => (float[n, 8] y) <float tiny = {1e-12}> {
        [length] l = ReduceL2 <axes = [1]> (x)  [floor] f = Max (l, tiny)
        [divide] d = Div (x, f)  y = MatMul (d, w) }"""
    data = [{"x": feeds["x"] * np.float32([[0], [1], [1]])} for feeds in draws(3, 8)]
    result = convert(model_of(text, w=(8, 8)), "float16", data)
    assert list(result.kept) == ["floor", "divide"]
    assert "NaN or infinity" in result.kept["divide"]


def test_without_data_a_weight_past_the_range_is_kept():
    source = model_of("g (float[n, 32] x) => (float[n, 32] y) { h = MatMul (x, u)  y = MatMul (h, v) }",
                      u=(32, 32), v=normal(32, 32, scale=1e5))  # fmt: skip
    result = convert(source, "float16")
    assert list(result.kept) == ["y"]
    assert error_of(result.model, source, draws(4, 32)) < 0.002


def test_sequences_and_vendors_operators_keep_their_types():
    text = """g (float[n, 32] x) => (float[n, 32] y) <int64 first = {0}> {
        h = MatMul (x, u)  [gelu] g = com.microsoft.Gelu (h)  [list] s = SequenceConstruct (g, h)
        e = SequenceAt (s, first)  y = MatMul (e, v) }"""
    source = model_of(text, imports=', "com.microsoft": 1', u=(32, 32), v=(32, 32))
    result = convert(source, "float16")
    assert list(result.kept) == ["gelu", "list"]
    assert [row.node for row in result.nodes if not row.reason] == ["h", "y"]
    assert error_of(result.model, source, draws(4, 32), "onnxruntime") < 0.002
