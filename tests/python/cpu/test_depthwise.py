"""Depthwise convolutions, under kernels and on maps that the sliding loops were not written for."""

import numpy as np
import onnx
import pytest
from support.one_node import freeze, one_node

import sardonyx as sx
from sardonyx.testing._matrix.formulas import windows

# The input, the kernel, the channels in a group, and attributes.
LAYERS = {
    "one pixel": ((1, 40, 1, 1), (3, 3), 1, {}),
    "smaller than the kernel": ((2, 27, 2, 2), (7, 7), 1, {}),
    "divided by channels": ((3, 200, 3, 5), (5, 5), 1, {}),
    "one tap": ((1, 24, 9, 12), (1, 1), 1, {}),
    "more taps than a table": ((1, 19, 15, 33), (13, 13), 1, {}),
    "fewer channels than lanes": ((1, 3, 20, 31), (9, 9), 1, {}),
    "one channel": ((2, 1, 5, 131), (3, 5), 1, {}),
    "one channel in short lines": ((3, 1, 7, 17), (3, 3), 1, {"strides": [2, 1]}),
    "one channel in whole folds": ((1, 1, 9, 64), (3, 3), 1, {"dilations": [2, 2], "pads": [2] * 4}),
    "one channel, too narrow to fold": ((1, 1, 30, 3), (5, 1), 1, {}),
    "one channel, reaching past its line": ((1, 1, 40), (3,), 1, {"dilations": [50], "pads": [50, 50]}),
    "a long filter on a long signal": ((1, 2, 9001), (131,), 1, {"pads": [130, 0]}),
    "a volume of two channels": ((1, 2, 3, 4, 35), (3, 3, 3), 1, {}),
    "few channels, mostly padding": ((1, 3, 1, 2), (2, 2), 1, {"pads": [3, 20, 2, 19]}),
    "strided": ((1, 16, 9, 40), (7, 7), 1, {"strides": [2, 2]}),
    "dilated past the image": ((1, 20, 5, 6), (3, 3), 2, {"dilations": [9, 4], "pads": [9, 4] * 2}),
    "dilated": ((1, 20, 9, 45), (3, 3), 1, {"dilations": [3, 3], "pads": [3] * 4}),
    "all padding": ((1, 16, 2, 3), (2, 2), 1, {"pads": [4, 9, 3, 8]}),
    "a long signal": ((2, 33, 400), (4,), 1, {"pads": [3, 0]}),
    "a volume": ((1, 16, 3, 4, 3), (3, 3, 3), 1, {}),
    "groups of 2": ((1, 22, 4, 15), (3, 3), 2, {}),
    "groups of 4": ((1, 28, 5, 5), (3, 3), 4, {}),
    "groups of 4 along lines": ((1, 44, 3, 23), (3, 3), 4, {}),
    "frames": ((2, 16, 3, 4, 9), (1, 3, 3), 1, {}),
    "groups of 8": ((2, 184, 6, 6), (3, 3), 8, {"strides": [2, 2]}),
}


def draw(name, dtype=np.float32, low=-9):
    """Whole numbers, whose sums are exact in any order."""
    shape, kernel, group, attributes = LAYERS[name]
    rng = np.random.default_rng(0)
    x, w = rng.integers(low, 10, shape), rng.integers(-9, 10, (shape[1], group, *kernel))
    pads = [taps // 2 for taps in kernel] * 2
    return x.astype(dtype), w.astype(dtype), {"group": shape[1] // group, "pads": pads} | attributes


def run(op_type, inputs, attributes):
    model, feeds = one_node(op_type, inputs, **attributes)
    freeze(model, feeds, keep=["x0"])
    return sx.load(model, threads=2)(inputs[0])


def exact(x, w, attributes):
    with np.errstate(invalid="ignore"):
        return windows.conv(x.astype(np.float64), w.astype(np.float64), **attributes)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize("name", LAYERS)
def test_sums_with_a_bias(isa, name, dtype):
    x, w, attributes = draw(name, dtype)
    bias = np.arange(len(w), dtype=dtype)
    want = exact(x, w, attributes) + bias.reshape(-1, *[1] * (x.ndim - 2))
    np.testing.assert_array_equal(run("Conv", [x, w, bias], attributes), want.astype(dtype))


@pytest.mark.parametrize("name", LAYERS)
def test_bytes_are_padded_with_their_zero_point(isa, name):
    x, w, attributes = draw(name, np.int16, low=0)
    x = (28 * x).astype(np.uint8)
    got = run("ConvInteger", [x, w.astype(np.int8), np.array(131, np.uint8)], attributes)
    np.testing.assert_array_equal(got, exact(x.astype(int) - 131, w, attributes))


@pytest.mark.parametrize("name", LAYERS)
def test_weights_may_have_a_zero_point_too(isa, name):
    x, w, attributes = draw(name, np.int16, low=0)
    x, w = 28 * x, 14 * w + 128
    zeros = np.array(-128, np.int8), np.array(255, np.uint8)
    got = run("ConvInteger", [(x - 128).astype(np.int8), w.astype(np.uint8), *zeros], attributes)
    np.testing.assert_array_equal(got, exact(x, w - 255, attributes))


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize(("channels", "filters"), [(1, 2), (1, 3), (1, 4), (3, 6)])
def test_several_filters_for_each_of_few_channels_and_a_residual(isa, channels, filters, is_fed):
    rng = np.random.default_rng(0)
    x, w, r = (
        rng.integers(-9, 10, shape).astype(np.float32)
        for shape in [(2, channels, 6, 45), (filters, 1, 3, 3), (2, filters, 4, 43)]
    )
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        g (float{list(x.shape)} x, float{list(w.shape)} w, float{list(r.shape)} r) => (float[?, ?, ?, ?] y) {{
            c = Conv <group = {channels}> (x, w)  s = Add (c, r)  y = Relu (s) }}""")
    feeds = {"x": x, "w": w, "r": r}
    if not is_fed:
        freeze(model, feeds, keep=["x", "r"])
    got = sx.load(model, threads=2).run({value.name: feeds[value.name] for value in model.graph.input})["y"]
    np.testing.assert_array_equal(got, np.maximum(exact(x, w, {"group": channels}) + r, 0))


@pytest.mark.parametrize("taps", [258, 259])
def test_the_largest_sums_of_codes_are_exact(isa, taps):
    x, w = np.full((1, 16, 300), 255, np.uint8), np.full((16, 1, taps), 255, np.uint8)
    np.testing.assert_array_equal(run("ConvInteger", [x, w], {"group": 16}), 255 * 255 * taps)


@pytest.mark.parametrize("odd", [np.inf, np.nan])
@pytest.mark.parametrize("factor", [0, 1], ids=["input", "weight"])
@pytest.mark.parametrize("name", LAYERS)
def test_what_is_not_finite_reaches_its_own_sums_and_meets_the_padding(isa, name, factor, odd):
    *inputs, attributes = draw(name)
    inputs[factor].flat[[0, -1]] = odd
    np.testing.assert_array_equal(run("Conv", inputs, attributes), exact(*inputs, attributes))
