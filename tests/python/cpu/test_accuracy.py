"""Each sum is judged by its own terms, whichever algorithm and instruction set computes it."""

import functools
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper
from support import strategies as draws
from support.accuracy import INPUTS, WEIGHTS, share_of_bound
from support.one_node import freeze, one_node
from support.text_models import text_model

import sardonyx as sx
from sardonyx.testing._matrix.formulas import windows


@dataclass
class Layer:
    path: str  # what explain says of it on ordinary weights
    x: tuple
    w: tuple
    attributes: dict = field(default_factory=dict)
    op_type: str = "Conv"

    def draw(self, rng, inputs=("plain",), weights="plain"):
        x = rng.standard_normal(self.x)
        for kind in inputs:
            with np.errstate(invalid="ignore"):
                x = INPUTS[kind](rng, x)
        return x.astype(np.float32), WEIGHTS[weights](rng, rng.standard_normal(self.w)).astype(np.float32)

    def load(self, x, w, **options):
        model, feeds = one_node(self.op_type, [x, w], **self.attributes)
        freeze(model, feeds, keep=["x0"])
        return sx.load(model, **options)

    def exact(self, x, w):
        with np.errstate(invalid="ignore"):
            if self.op_type == "Gemm":
                return np.einsum("ik,jk->ij", x.astype(np.float64), w.astype(np.float64))
            formula = windows.conv if self.op_type == "Conv" else windows.conv_transpose
            return formula(x.astype(np.float64), w.astype(np.float64), **self.attributes)

    def share_of_bound(self, got, x, w):
        return share_of_bound(got, self.exact(x, w), self.exact(np.abs(x), np.abs(w)), w[0].size)


SAME = {"pads": [1] * 4}
LAYERS = {
    "square": Layer("Winograd F(4)", (1, 32, 22, 23), (32, 32, 3, 3), SAME),
    "thin": Layer("Winograd F(4)", (2, 9, 30, 33), (20, 9, 3, 3)),
    "deep": Layer("Winograd F(4)", (1, 120, 9, 11), (32, 120, 3, 3), {"pads": [2, 0, 0, 2]}),
    # Not among TRANSFORMED, whose fixed tolerance is for shorter sums.
    "chunked": Layer("Winograd", (1, 301, 11, 14), (40, 301, 3, 3), SAME),
    "low": Layer("Winograd F(2)", (9, 70, 2, 6), (64, 70, 3, 3), SAME),
    "causal": Layer("F(6) along lines", (1, 35, 400), (48, 35, 3), {"pads": [2, 0]}),
    "dilated": Layer("F(5) along lines", (1, 32, 403), (48, 32, 7), {"pads": [9, 9], "dilations": [3]}),
    "five": Layer("F(4) along lines", (1, 24, 9, 23), (32, 24, 5, 5), {"pads": [2] * 4}),
    "columns": Layer("along lines", (1, 32, 61, 7), (48, 32, 7, 1), {"pads": [3, 0, 2, 0]}),
    "six": Layer("F(3) along lines", (50, 16, 8), (96, 16, 6)),
    "stem": Layer("F(5) along lines", (1, 3, 9, 79), (176, 3, 7, 7), {"pads": [3] * 4, "strides": [2, 2]}),
    "strided": Layer("direct", (1, 32, 13, 13), (24, 32, 3, 3), SAME | {"strides": [2, 2]}),
    "depthwise": Layer("depthwise", (1, 32, 12, 12), (32, 1, 3, 3), SAME | {"group": 32}),
    "pointwise": Layer("pointwise", (1, 256, 10, 10), (256, 256, 1, 1)),
    "transposed": Layer("Winograd", (1, 24, 14, 14), (24, 24, 3, 3), op_type="ConvTranspose"),
    "planar": Layer("MatMul", (2, 64, 9, 11), (64, 3, 3, 3), SAME | {"strides": [2, 2]}, "ConvTranspose"),
    "product": Layer("panels", (96, 256), (256, 256), {"transB": 1}, "Gemm"),
}
TRANSFORMED = [name for name, layer in LAYERS.items() if "F(" in layer.path]
layers = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


@layers
def test_ordinary_sums_take_their_path_and_are_far_inside_the_bound(layer, isa):
    x, w = layer.draw(np.random.default_rng(0), ["rectified", "positive"])
    model, plain = layer.load(x, w), layer.load(x, w, optimize=False)
    assert layer.path in model.explain({"x0": x})
    assert "Winograd" not in plain.explain({"x0": x})
    assert layer.share_of_bound(model(x), x, w) < 0.1
    if "Winograd" in model.explain({"x0": x}):
        assert np.mean(model(x) != plain(x)) > 0.5, "most tiles were computed directly"


@layers
@draws.seeded(30)
@given(
    draws.generators,
    st.lists(st.sampled_from(sorted(INPUTS)), min_size=1, max_size=2, unique=True),
    st.sampled_from(["plain"] * 3 + sorted(WEIGHTS)),
)
def test_no_sum_depends_on_more_than_its_own_terms(layer, isa, rng, inputs, weights):
    x, w = layer.draw(rng, inputs, weights)
    assert layer.share_of_bound(layer.load(x, w)(x), x, w) <= 1


@pytest.mark.parametrize("name", ["square", "causal"])
@pytest.mark.parametrize("seed", range(6))
def test_a_large_feature_that_some_filters_ignore_hides_nothing(name, seed, isa):
    layer, rng = LAYERS[name], np.random.default_rng(seed)
    x, w = layer.draw(rng, ["mostly empty"], "unused features")
    x[:, ::29] = 1e6
    assert layer.share_of_bound(layer.load(x, w)(x), x, w) <= 1


@layers
def test_whole_numbers_are_exact(layer, isa):
    x, w = (np.rint(3 * each) for each in layer.draw(np.random.default_rng(0)))
    np.testing.assert_array_equal(layer.load(x, w)(x), layer.exact(x, w))


@pytest.mark.parametrize("name", TRANSFORMED)
def test_one_filter_of_whole_numbers_is_exact_among_others(name, isa):
    layer = LAYERS[name]
    x, w = layer.draw(np.random.default_rng(0))
    x, w[-1] = np.rint(3 * x), 1
    np.testing.assert_array_equal(layer.load(x, w)(x)[:, -1], layer.exact(x, w)[:, -1])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", TRANSFORMED)
def test_tiles_that_fail_get_their_epilogue_and_the_same_bits_on_any_threads(name, dtype, isa):
    layer, rng = LAYERS[name], np.random.default_rng(0)
    x, w = layer.draw(rng, ["quiet start", "mostly empty"])
    w = w.astype(dtype)
    residual = rng.standard_normal(layer.exact(x, w).shape, np.float32)
    feeds = {"x": x, "r": residual}
    window = ", ".join(f"{key} = {value}" for key, value in layer.attributes.items())
    for ending, formula in {"Relu": lambda a: np.maximum(a, 0), "Tanh": np.tanh}.items():
        conv = f"Conv <{window}>" if window else "Conv"
        model = text_model(f"f = Cast <to = 1> (w) c = {conv} (x, f) s = Add (c, r) y = {ending} (s)", feeds)
        model.graph.initializer.append(numpy_helper.from_array(w, "w"))
        results = [sx.load(model, threads=threads)(**feeds) for threads in (1, 2, 5)]
        np.testing.assert_allclose(results[0], formula(layer.exact(x, w) + residual), rtol=1e-4, atol=1e-4)
        assert all(np.array_equal(result, results[0]) for result in results)


def test_a_scaled_count_is_the_count_scaled():
    mask = (np.random.default_rng(0).random((1, 8, 20, 20)) < 0.98).astype(np.float32)
    model = text_model("c = Conv (x, w) y = Mul (c, s)", {"x": mask})
    constants = {"w": np.ones((8, 8, 3, 3), np.float32), "s": np.full((8, 1, 1), 1 / 72, np.float32)}
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    counts = windows.conv(mask, constants["w"]).astype(np.float32)
    np.testing.assert_array_equal(sx.load(model)(mask), counts * constants["s"])


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize(
    ("dtype", "zero"), [(ml_dtypes.int4, 0), (ml_dtypes.uint4, 5), (np.int8, 0), (np.uint8, 131)]
)
def test_a_quantized_weight_of_zero_hides_its_input(dtype, zero, rows, isa):
    rng = np.random.default_rng(0)
    codes = rng.integers(ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max + 1, (128, 160))
    codes[::29, ::2] = zero
    x = rng.standard_normal((rows, 128), np.float32)
    x[:, ::29] *= 1e9
    model = text_model("w = DequantizeLinear (codes, scale, zero) y = MatMul (x, w)", {"x": x})
    constants = {"codes": codes.astype(dtype), "scale": np.float32(0.25), "zero": np.array(zero, dtype)}
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items())
    loaded, w = sx.load(model), (codes - zero) * 0.25
    assert "QuantizedMatMul" in loaded.explain({"x": x})
    assert share_of_bound(loaded(x), x @ w, np.abs(x) @ np.abs(w), 128) <= 1


def test_the_bound_can_fail():
    exact, sizes = np.array([0.0, 1.0]), np.array([0.0, 2.0])
    share = functools.partial(share_of_bound, exact=exact, sizes=sizes, terms=9)
    assert share(exact) == 0
    assert share(np.array([1e-30, 1])) > 1
    assert share(np.array([0, 1 + 2.0**-12])) == 2
    assert not share(np.array([0, np.nan])) <= 1
