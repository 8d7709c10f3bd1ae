"""Products with so few columns that they are dot products, and their neighbours, whose tiles are ragged."""

import numpy as np
import pytest
from support.one_node import freeze, one_node

import sardonyx as sx
from sardonyx.testing._matrix.formulas import windows

# The input, the kernel, and attributes.
LAYERS = {
    "a signal": ((2, 32, 101), (7,), {"pads": [3, 3]}),
    "ragged channels": ((1, 21, 9, 10), (3, 3), {"pads": [1] * 4}),
    "lines as one run": ((1, 9, 8, 13), (5, 5), {"pads": [2] * 4, "strides": [1, 2]}),
    "too few channels": ((1, 3, 8, 13), (7, 7), {}),
    "pointwise": ((3, 131, 5, 3), (1, 1), {}),
    "one pixel": ((1, 200, 1, 1), (1, 1), {}),
    "mostly padding": ((1, 19, 4, 5), (3, 3), {"dilations": [4, 4], "pads": [4] * 4}),
    "groups": ((1, 54, 6, 7), (3, 3), {"group": 3}),
    "a volume": ((1, 16, 3, 4, 5), (3, 3, 3), {"pads": [1] * 6}),
}


def whole_numbers(odd, factor, *shapes, dtype=np.float32):
    """Their sums are exact in any order. The last element of one factor is `odd`."""
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-9, 10, shape).astype(dtype) for shape in shapes]
    arrays[factor].flat[-1] = odd
    return arrays


def run(op_type, inputs, is_fed, **attributes):
    model, feeds = one_node(op_type, inputs, **attributes)
    if not is_fed:
        freeze(model, feeds, keep=["x0"])
    return sx.load(model, threads=2)(*inputs[: None if is_fed else 1])


ODD = pytest.mark.parametrize(("odd", "factor"), [(0, 0), (np.nan, 0), (np.inf, 0), (np.inf, 1)])


@ODD
@pytest.mark.parametrize("name", LAYERS)
def test_few_filters(isa, name, odd, factor):
    shape, kernel, attributes = LAYERS[name]
    groups = attributes.get("group", 1)
    for filters, dtype, is_fed in [
        (1, "f4", True),
        (1, "f2", False),
        (2, "f8", False),
        (3, "f4", False),
        (4, "f4", False),
    ]:
        weights = (groups * filters, shape[1] // groups, *kernel)
        x, w, bias = whole_numbers(odd, factor, shape, weights, weights[:1], dtype=dtype)
        with np.errstate(invalid="ignore"):
            want = windows.conv(*(each.astype(np.float64) for each in (x, w, bias)), **attributes)
        np.testing.assert_array_equal(run("Conv", [x, w, bias], is_fed, **attributes), want.astype(dtype))


@ODD
@pytest.mark.parametrize("columns", [1, 2, 3, 4, 9, 23])
def test_few_columns_and_a_residual(isa, columns, odd, factor):
    for rows, depth, is_fed in [
        (1, 97, False),
        (13, 31, False),
        (13, 96, False),
        (50, 5001, False),
        (5, 3001, True),
    ]:
        a, b, c = whole_numbers(odd, factor, (rows, depth), (depth, columns), (rows, columns))
        with np.errstate(invalid="ignore"):
            want = (a[:, :, None] * b).sum(1) + c
        np.testing.assert_array_equal(run("Gemm", [a, b, c], is_fed), want)


def test_an_outlier_outside_a_window_has_no_effect(isa):
    x, w = whole_numbers(1e30, 0, (1, 21, 40), (1, 21, 5))
    got = run("Conv", [x, w], False)
    np.testing.assert_array_equal(got[..., :-1], windows.conv(x[..., :-1], w))


@pytest.mark.parametrize("weights", ["small but one pair", "int8", "uint8"])
@pytest.mark.parametrize("name", LAYERS)
def test_few_filters_of_codes(features, name, weights):
    shape, kernel, attributes = LAYERS[name]
    groups, rng = attributes.get("group", 1), np.random.default_rng(0)
    for filters, widening in [(1, 1), (2, 3), (3, 2), (4, 2)]:
        channels = shape[1] * widening
        x = rng.choice(np.uint8([0, 7, 255, 255]), (shape[0], channels, *shape[2:]))
        w = rng.integers(-128, 128, (groups * filters, channels // groups, *kernel), np.int8)
        if weights == "small but one pair":
            w //= 2
            w[-1, :2, -1] = -128
        w = w.view(np.uint8) if weights == "uint8" else w
        want = windows.conv(np.float64(x), np.float64(w), **attributes)
        np.testing.assert_array_equal(run("ConvInteger", [x, w], False, **attributes), want)


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize("dtype", [np.int32, np.uint64])
@pytest.mark.parametrize("columns", [1, 3, 4])
def test_few_columns_of_integers_wrap(isa, columns, dtype, is_fed):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    a, b = (rng.integers(limits.min, limits.max, (rows, 203), dtype) for rows in (13, columns))
    np.testing.assert_array_equal(run("MatMul", [a, b.T], is_fed), a @ b.T, strict=True)
