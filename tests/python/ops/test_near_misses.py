"""A pattern matches only what it computes: the same constants, the same casts and the same NaNs."""

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper
from support.text_models import text_model

import sardonyx as sx
from sardonyx.testing import assert_close

pytestmark = pytest.mark.targets("cpu", "cuda*")

F16, F32, BF16 = np.float16, np.float32, ml_dtypes.bfloat16


def normal(*shape, dtype=F32, times=1):
    return (np.random.default_rng(sum(shape)).standard_normal(shape) * times).astype(dtype)


def both_ways(target, body, feeds, **constants):
    """The result with the passes and without, and what ran."""
    model = text_model(body, feeds)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items())
    loaded = sx.load(model, target=target)
    return loaded(**feeds), sx.load(model, target=target, optimize=False)(**feeds), loaded.explain(feeds)


GELU = """c = Pow (x, three) a = Mul (c, small) s = Add (x, a) {} t = Tanh (u) g = Add (t, one)
          h = Mul (x, half) y = Mul (h, g)"""
SCALED = "u = Mul (s, large)"


def gelu(target, dtype, inner=SCALED, **changed):
    numbers = {
        "three": 3,
        "small": 0.044715,
        "large": 0.7978845608,
        "one": 1,
        "half": 0.5,
        "far": 1000,
    } | changed
    x = np.append(np.linspace(-6, 6, 97), [np.nan, np.inf, -np.inf]).astype(dtype)
    return both_ways(target, GELU.format(inner), {"x": x}, **{k: dtype(v) for k, v in numbers.items()})


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_gelu_by_tanh_is_recognised_and_rounds_once(target, dtype):
    got, plain, _ = gelu(target, dtype)
    x = np.linspace(-6, 6, 97)
    exact = x / (1 + np.exp(-2 * 0.7978845608 * (x + 0.044715 * x**3)))
    assert plain[0] == 0 != exact[0]
    np.testing.assert_allclose(
        got[16:97].astype(float), exact[16:], rtol=8 * ml_dtypes.finfo(dtype).eps + 1e-5
    )
    np.testing.assert_array_equal(got[97:].astype(float), [np.nan, np.inf, np.nan])


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize(
    "changed",
    [
        {"small": 0.045},
        {"small": 0.5},
        {"large": 0.8},
        {"large": 0.1},
        {"one": 1.01},
        {"half": 0.501},
        {"inner": "p = Add (s, far) n = Neg (far) q = Add (p, n) u = Mul (q, large)"},
        {"inner": "p = Cast <to = 16> (s) q = CastLike (p, x) u = Mul (q, large)"},
        {
            "inner": "p = Cast <to = 1> (s) w = Cast <to = 1> (large) q = Mul (p, w) n = Cast <to = 10> (q) "
            "u = CastLike (n, x)"
        },
    ],
    ids=str,
)
def test_what_is_not_gelu_is_computed_as_written(target, dtype, changed):
    got, plain, _ = gelu(target, dtype, **changed)
    np.testing.assert_array_equal(got, plain)


WIDENED = "qw = Cast <to = 1> (q) kw = Cast <to = 1> (k) vw = Cast <to = 1> (v) "
ATTENTION_CASTS = {
    "scores": WIDENED + "s = MatMul (qw, kw) n = Cast <to = 10> (s) w = Cast <to = 1> (n) p = Softmax (w) "
    "y = MatMul (p, vw)",
    "weights": WIDENED + "s = MatMul (qw, kw) p = Softmax (s) n = Cast <to = 10> (p) y = MatMul (n, v)",
    "weights and back": WIDENED + "s = MatMul (qw, kw) p = Softmax (s) n = Cast <to = 10> (p) "
    "w = Cast <to = 1> (n) y = MatMul (w, vw)",
    "narrow product": WIDENED + "s = MatMul (q, k) w = Cast <to = 1> (s) p = Softmax (w) y = MatMul (p, vw)",
    "narrow softmax": WIDENED + "s = MatMul (q, k) p = Softmax (s) w = Cast <to = 1> (p) y = MatMul (w, vw)",
    "narrow scaling": WIDENED + "m = Mul (q, third) w = Cast <to = 1> (m) s = MatMul (w, kw) p = Softmax (s) "
    "y = MatMul (p, vw)",
}


def heads(queries, dtype=F32, keys=70):
    sizes = {"q": (2, queries, 16), "k": (2, 16, keys), "v": (2, keys, 8)}
    return {name: normal(*shape, dtype=dtype, times=1.5) for name, shape in sizes.items()}


@pytest.mark.parametrize("name", ATTENTION_CASTS)
def test_attention_keeps_a_rounding_that_a_cast_asks_for_or_shows(target, name):
    got, plain, _ = both_ways(target, ATTENTION_CASTS[name], heads(12, F16), third=F16(1 / 3))
    if got.dtype == F16:
        assert np.mean(got != plain) < 0.02
    else:
        assert_close(got, plain, rtol=0, atol=2e-5)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_casts_that_lose_nothing_do_not_hide_attention(target, dtype):
    body = "s = MatMul (q, k) p = Softmax (s) w = Cast <to = 1> (p) n = CastLike (w, v) y = MatMul (n, v)"
    got, _, kernels = both_ways(target, body, heads(12, dtype))
    want, _, _ = both_ways(target, "s = MatMul (q, k) p = Softmax (s) y = MatMul (p, v)", heads(12, dtype))
    assert "Attention" in kernels
    assert got.tobytes() == want.tobytes()


@pytest.mark.parametrize("via", [1, 10, 16, 6])
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_round_trip_of_casts_loses_what_it_would(target, dtype, via):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(256, 256)
    body = f"t = Transpose (x) w = Cast <to = {via}> (t) y = CastLike (w, x)"
    got, plain, _ = both_ways(target, body, {"x": x})
    assert_close(got, plain, rtol=0, atol=0)


@pytest.mark.parametrize("widened", ["", "w"])
def test_attention_in_one_dtype_is_one_kernel(target, widened):
    body = WIDENED + "s = MatMul (q#, k#) p = Softmax (s) y = MatMul (p, v#)".replace("#", widened)
    assert "Attention" in both_ways(target, body, heads(12, F16))[2]


@pytest.mark.parametrize("queries", [1, 3, 40])
@pytest.mark.parametrize("spoilt", [np.nan, np.inf])
@pytest.mark.parametrize("blind", ["masked", "nan", "infinite"])
def test_weights_that_were_zeroed_still_multiply_the_values(target, queries, spoilt, blind):
    feeds = heads(queries, keys=150) | {"mask": np.zeros((queries, 150), F32)}
    feeds["mask"][0, slice(None) if blind == "masked" else 100] = {"nan": np.nan, "infinite": np.inf}.get(
        blind, -np.inf
    )
    feeds["v"][0, 5, 2] = feeds["v"][1, 149, 7] = spoilt
    body = """s = MatMul (q, k) m = Add (s, mask) p = Softmax (m) n = IsNaN (p) w = Where (n, zero, p)
              y = MatMul (w, v)"""
    got, plain, _ = both_ways(target, body, feeds, zero=F32(0))
    want = np.zeros((2, 8))
    want[0, 2] = want[1, 7] = np.nan
    np.testing.assert_array_equal(got[:, 0], want)
    np.testing.assert_allclose(got, plain, atol=1e-4)


CAPPED = "a = Mul (s, third) b = Div (a, inner) t = Tanh (b) c = Mul (t, outer) "
SCORES = {
    "bias and mask": "a = Add (s, bias) z = Add (mask, a)",
    "bias and choice": "a = Add (bias, s) z = Where (seen, a, never)",
    "cap": CAPPED + "z = Identity (c)",
    "cap, bias and mask": CAPPED + "d = Add (c, bias) z = Add (d, mask)",
}
OTHER_SCORES = {
    "three terms": "a = Add (s, bias) b = Add (a, mask) z = Add (b, bias)",
    "cap after the mask": "a = Add (s, mask) t = Tanh (a) z = Mul (t, outer)",
    "scale after the bias": "a = Add (s, bias) z = Mul (a, third)",
    "bias after the choice": "a = Where (seen, s, never) z = Add (a, bias)",
    "another bound": "t = Sigmoid (s) z = Mul (t, outer)",
}


def scored(target, body, queries, dtype=F32, inner=2.5, outer=2.5):
    mask = np.where(normal(queries, 70) < 1, 0, np.finfo(dtype).min).astype(dtype)
    mask[0] = np.finfo(dtype).min  # It drowns the bias and the scores alike.
    feeds = heads(queries, dtype) | {
        "bias": normal(2, queries, 70, dtype=dtype),
        "mask": mask,
        "seen": mask == 0,
    }
    numbers = {"third": 1 / 3, "inner": inner, "outer": outer, "never": -np.inf}
    body = f"s = MatMul (q, k) {body} p = Softmax (z) y = MatMul (p, v)"
    return both_ways(target, body, feeds, **{name: dtype(number) for name, number in numbers.items()})


@pytest.mark.parametrize("queries", [1, 3, 40])
@pytest.mark.parametrize("name", SCORES | OTHER_SCORES)
def test_scores_with_a_cap_a_bias_and_a_mask(target, name, queries):
    got, plain, ran = scored(target, (SCORES | OTHER_SCORES)[name], queries)
    np.testing.assert_allclose(got, plain, atol=5e-5)
    assert ("Attention" in ran) == (name in SCORES and target == "cpu")


@pytest.mark.parametrize("name", SCORES)
def test_such_scores_in_float16(target, name):
    got, plain, _ = scored(target, SCORES[name], 12, F16)
    np.testing.assert_allclose(got[:, 1:], plain[:, 1:], atol=0.1 if "Tanh" not in SCORES[name] else 0.01)


@pytest.mark.parametrize(
    ("inner", "outer"),
    [(7, 2), (-3, 3), (3, -3), (3, 0), (0, 3), (np.inf, 3), (3, np.inf), (3, np.nan), (1e38, 1e38)],
)
def test_a_cap_with_other_numbers(target, inner, outer):
    got, plain, _ = scored(target, SCORES["cap"], 40, inner=inner, outer=outer)
    np.testing.assert_allclose(got, plain, atol=5e-5)


SPELLINGS = {
    "layer norm": "m = ReduceMean (x, last) d = Sub (x, m) q = Mul (d, d) v = ReduceMean (q, last) "
    "e = Add (v, epsilon) r = Sqrt (e) y = Div (d, r)",
    "rms norm": "q = Mul (x, x) v = ReduceMean (q, last) e = Add (v, epsilon) r = Sqrt (e) "
    "i = Reciprocal (r) y = Mul (x, i)",
    "softmax": "m = ReduceMax (x, last) d = Sub (x, m) e = Exp (d) s = ReduceSum (e, last) y = Div (e, s)",
    "log softmax": "m = ReduceMax (x, last) d = Sub (x, m) e = Exp (d) s = ReduceSum (e, last) l = Log (s) "
    "y = Sub (d, l)",
    "gelu": "a = Div (x, root) e = Erf (a) g = Add (e, one) m = Mul (x, g) y = Mul (m, half)",
    "rotation": "a, b = Split <axis = -1, num_outputs = 2> (x) n = Neg (b) y = Concat <axis = -1> (n, a)",
}
CONSTANTS = {"last": np.array([-1]), "root": F32(2**0.5), "one": F32(1), "half": F32(0.5)}


@pytest.mark.parametrize("epsilon", [1e-5, 0, -1e-5])
@pytest.mark.parametrize("name", SPELLINGS)
def test_patterns_give_the_same_nans_and_infinities(target, name, epsilon):
    x = normal(8, 20)
    x[0], x[1], x[2] = 0, 4, -np.inf
    x[3:7, 11] = np.nan, np.inf, -np.inf, 1e18
    got, plain, _ = both_ways(target, SPELLINGS[name], {"x": x}, **CONSTANTS, epsilon=F32(epsilon))
    np.testing.assert_allclose(got, plain, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_lossy_cast_after_any_step_of_a_pattern_is_kept(target, name):
    steps = SPELLINGS[name].replace(") ", ")\n").splitlines()
    for index, step in enumerate(steps[:-1]):
        value = step.split(" = ")[0].split(", ")[-1]
        rounded = (
            step.replace(f"{value} = ", "exact = ")
            + f" narrow = Cast <to = 16> (exact) {value} = Cast <to = 1> (narrow)"
        )
        body = " ".join([*steps[:index], rounded, *steps[index + 1 :]])
        got, plain, _ = both_ways(target, body, {"x": normal(3, 20) + 1}, **CONSTANTS, epsilon=F32(1e-5))
        np.testing.assert_allclose(got, plain, rtol=1e-5, atol=1e-6, err_msg=body)


@pytest.mark.parametrize(
    ("scale", "body"),
    [
        (F32, "n = Cast <to = 10> (w) h = Cast <to = 10> (x) y = MatMul (h, n)"),
        (F32, "n = Cast <to = 10> (w) f = Cast <to = 1> (n) y = MatMul (x, f)"),
        (F16, "f = Cast <to = 1> (w) y = MatMul (x, f)"),
    ],
)
def test_quantized_weights_keep_a_rounding_that_a_cast_asks_for_or_shows(target, scale, body):
    codes = normal(64, 128, dtype=np.int8, times=30)
    body = "w = DequantizeLinear (codes, scale) " + body
    got, _, _ = both_ways(target, body, {"x": 3 * np.eye(64, dtype=F32)}, codes=codes, scale=scale(1 / 7))
    want = 3 * (codes * F32(scale(1 / 7))).astype(F16).astype(F32)
    np.testing.assert_array_equal(got, want.astype(got.dtype))


@pytest.mark.parametrize(
    ("body", "dtype", "want"),
    [
        ("xw = Cast <to = 1> (x) ww = Cast <to = 1> (w) y = Conv (xw, ww)", F32, 73728),
        ("xw = Cast <to = 1> (x) ww = Cast <to = 1> (w) y = Conv (xw, ww, wide_bias)", F32, 73728 - 20000.5),
        ("y = Conv (x, w, bias)", F16, 73728 - 20000),
        ("c = Conv (x, w, bias) y = Relu (c)", F16, 73728 - 20000),
        ("y = Conv (x, w)", F16, np.inf),
    ],
)
def test_sums_of_float16_are_rounded_no_sooner_than_the_model_says(target, body, dtype, want):
    """Large enough for cuDNN, which stores what it reads."""
    constants = {"w": np.full((32, 32, 3, 3), 16, F16), "bias": np.full(32, -20000, F16)}
    constants["wide_bias"] = np.full(32, -20000.5, F32)
    got, plain, ran = both_ways(target, body, {"x": np.full((1, 32, 14, 14), 16, F16)}, **constants)
    for y in (got, plain):
        np.testing.assert_array_equal(y, np.full((1, 32, 12, 12), want, dtype))
    assert target != "cuda-sim" or dtype == F32 or "cuDNN" in ran


def test_a_table_whose_codes_are_the_same_in_every_row(target):
    body = "e = Expand (codes, shape) t = DequantizeLinear <axis = 0> (e, scales) y = Gather (t, rows)"
    codes, scales = np.arange(5000).astype(np.int8)[None], F32([1, 2, 3])
    y, _, _ = both_ways(target, body, {"rows": np.int64([2, 0])}, codes=codes, scales=scales, shape=[3, 5000])
    np.testing.assert_array_equal(y, codes * scales[[2, 0], None])


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize("scale", [1e20, 1e-25, 3])
def test_scales_of_attention_whose_product_leaves_the_range(target, scale, is_fed):
    body = "a = Mul (q, c) b = Mul (k, c) s = MatMul (a, b) p = Softmax (s) y = MatMul (p, v)"
    q, k, v = normal(1, 2, 4, 8), normal(1, 2, 8, 5), normal(1, 2, 5, 8)
    feeds, constants = {"q": q / F32(scale), "k": k / F32(scale), "v": v}, {}
    (feeds if is_fed else constants)["c"] = np.array(scale, F32)
    y, _, kernels = both_ways(target, body, feeds, **constants)
    weights = np.exp(q @ k)
    np.testing.assert_allclose(y, weights / weights.sum(-1, keepdims=True) @ v, atol=1e-5)
    assert "Attention" in kernels


@pytest.mark.parametrize("fed", ["", "s", "t", "st"])
@pytest.mark.parametrize(
    ("code", "first", "second"),
    [
        (0, 1e20, 1e20),
        (0, 1e20, [1, 1e30]),
        (0, 1e30, 1e15),
        (255, 2e-23, 2e-23),
        (255, 1e-30, 1e-15),
        (255, 1e-36, 1e35),
    ],
)
def test_scales_of_codes_whose_product_leaves_the_range(target, code, first, second, fed):
    body = "a = DequantizeLinear (x, s) b = DequantizeLinear (w, t) y = MatMul (a, b)"
    scales, depth = {"s": np.array(first, F32), "t": np.array(second, F32)}, 4096
    want = depth * code * 127 * scales["s"].astype(float) * scales["t"].astype(float)
    feeds = {"x": np.full((1, depth), code, np.uint8)} | {name: scales.pop(name) for name in fed}
    y, _, _ = both_ways(target, body, feeds, w=np.full((depth, 2), 127, np.int8), **scales)
    np.testing.assert_allclose(y, np.broadcast_to(want, (1, 2)), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(("code", "zero"), [(0, 1e-6), (3, 3.001), (3, 2)])
def test_a_zero_point_keeps_its_fraction(target, code, zero, dtype):
    body = "f = Cast <to = 1> (w) c = Sub (f, zero) b = Mul (c, half) y = MatMul (x, b)"
    constants = {"w": np.full((128, 64), code, dtype), "zero": F32(zero), "half": F32(0.5)}
    y, _, _ = both_ways(target, body, {"x": np.ones((1, 128), F32)}, **constants)
    np.testing.assert_allclose(y, np.full((1, 64), 64 * (code - float(F32(zero)))), rtol=1e-5)


def test_a_scaled_convolution_is_rounded_by_adding_a_large_number(target):
    body = "c = Conv (x, w) m = Mul (c, s) a = Add (m, up) y = Add (a, down)"
    constants = {
        "w": F32([[[0.5]]] * 2),
        "s": F32(20),
        "up": F32(3 << 22),
        "down": F32(-3 << 22),
    }
    y, _, _ = both_ways(target, body, {"x": F32([[[0.123, 0.267, -0.449]]])}, **constants)
    assert y.ravel().tolist() == [1, 3, -4] * 2


@pytest.mark.parametrize(("weight", "scale"), [(1.5e-32, 1e-14), (1.5e33, 1e6)])
def test_a_scale_that_would_take_weights_out_of_range_stays_outside(target, weight, scale):
    feeds = {"x": F32([[[0.25 / weight], [0]]])}
    y, _, _ = both_ways(
        target, "c = Conv (x, w) y = Mul (c, s)", feeds, w=F32([[[weight], [0.5]]]), s=F32(scale)
    )
    np.testing.assert_allclose(y.item(), 0.25 * scale, rtol=1e-6)
