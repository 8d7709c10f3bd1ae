"""An axis along which the window stays joins the one before it."""

import numpy as np
import pytest
from support.one_node import freeze
from support.peers import assert_agrees, normal
from support.text_models import text_model

import sardonyx as sx
from sardonyx.testing import get_target
from sardonyx.testing._matrix.formulas import windows

# The kernel, and attributes. All but the first three are near misses.
WINDOWS = {
    "padded": ((5, 1), {"pads": [2, 0, 7, 0]}),
    "dilated": ((3, 1), {"pads": [4, 0, 1, 0], "dilations": [3, 2]}),
    "pointwise": ((1, 1), {"pads": [1, 0, 0, 0]}),
    "every other row": ((5, 1), {"strides": [2, 1]}),
    "every other column": ((5, 1), {"strides": [1, 2]}),
    "a column of padding before": ((5, 1), {"pads": [0, 1, 0, 0]}),
    "a column of padding after": ((5, 1), {"pads": [0, 0, 0, 1]}),
    "padding that a stride fills": ((5, 1), {"pads": [0, 0, 0, 4], "strides": [1, 2]}),
}
# Channels, groups and filters.
LAYERS = {
    "dense": (32, 1, 40),
    "stem": (3, 1, 9),
    "folded": (2, 2, 2),
    "multiplied": (9, 9, 27),
    "grouped": (16, 4, 16),
}
VIEWS = {
    "channels first": "v = Identity (x)",
    "channels last": "v = Transpose <perm = [0, 3, 1, 2]> (x)",
    "cropped": "t = Transpose <perm = [0, 3, 1, 2]> (x) v = Slice (t, start, end, axis)",
}


@pytest.mark.parametrize("op_type", ["Conv", "ConvInteger"])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("layer", LAYERS)
def test_every_window_gives_the_plain_sum(layer, view, op_type):
    (channels, groups, filters), rng = LAYERS[layer], np.random.default_rng(0)
    is_float = op_type == "Conv"
    whole = rng.integers(0, 256, (2, channels, 43, 6)).astype(np.float32 if is_float else np.uint8)
    if is_float:
        whole[0, :, 9:22] = 0
        whole[1, 0, 0, 4], whole[1, -1, 30, 0] = np.nan, np.inf
    x = whole[..., :5]
    fed = {"channels first": x, "channels last": np.moveaxis(x, 1, -1), "cropped": np.moveaxis(whole, 1, -1)}[
        view
    ]
    for kernel, attributes in WINDOWS.values():
        w = rng.uniform(-100, 100, (filters, channels // groups, *kernel)).astype(
            np.float32 if is_float else np.int8
        )
        attributes = attributes | {"group": groups}
        text = ", ".join(f"{name} = {value}" for name, value in attributes.items())
        feeds = {"x": fed.copy(), "w": w, "start": np.array([0]), "end": np.array([5]), "axis": np.array([3])}
        feeds["zero"] = np.array(7, np.uint8)
        model = text_model(
            f"{VIEWS[view]} y = {op_type} <{text}> (v, w{'' if is_float else ', zero'})", feeds
        )
        freeze(model, feeds, keep=["x"])
        with np.errstate(invalid="ignore"):
            want = windows.conv(np.float64(x) - (0 if is_float else 7), np.float64(w), **attributes)
        got = sx.load(model, threads=2)(fed.copy())
        np.testing.assert_allclose(got, want, rtol=0, atol=0.5, err_msg=text)
        np.testing.assert_array_equal(got[want == 0], 0, err_msg=text)


@pytest.mark.parametrize(("taps", "before", "after"), [(1, 0, 0), (2, 0, 1), (2, 1, 0), (3, 1, 1), (2, 1, 1)])
@pytest.mark.parametrize("channels", [1, 9])
def test_a_signal_held_as_an_image_is_pooled(channels, taps, before, after):
    x = normal(2, channels, 37, 1)
    window = {"kernel_shape": [3, taps], "strides": [2, 1], "pads": [1, before, 1, after]}
    assert_agrees(get_target("cpu"), "onnxruntime", "MaxPool", [x], outputs=2, **window)
    assert_agrees(get_target("cpu"), "onnxruntime", "AveragePool", [x], count_include_pad=1, **window)
