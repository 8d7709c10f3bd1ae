"""Resize with drawn shapes and modes, against NumPy and PyTorch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import strategies as draws
from support.one_node import assert_right, one_node, run_node

from sardonyx.testing import get_target
from sardonyx.testing._matrix.dtypes import wide
from sardonyx.testing._matrix.formulas.resize import resize

TRANSFORM = "coordinate_transformation_mode"
# Coordinates may be float32: at the twentieth element, one is 20 epsilons from where it should be.
INTERPOLATION_SLACK = 4


@st.composite
def geometries(draw):
    """A shape, and all that says where the output's elements lie."""
    shape = [draw(draws.batches), *draw(st.lists(st.integers(1, 12), min_size=1, max_size=3))]
    axes = [axis if axis < 0 else axis + 1 for axis in draw(draws.axes_of(len(shape) - 1))]
    arguments = {"axes": axes}
    transforms = ["half_pixel", "asymmetric", "half_pixel_symmetric"]
    match draw(st.sampled_from(["sizes", "sizes", "scales", "aspect"])):
        case "scales":
            scales = st.sampled_from([2.0, 0.5, 1.5, 0.75, 1.0, 3.0, 1.625, 0.7, 0.8, 1.4, 1 / 3])
            arguments["scales"] = [draw(scales.filter(lambda s, n=shape[axis]: s * n >= 1)) for axis in axes]
        case "aspect":
            arguments["sizes"] = draw(draws.per_axis(len(axes), 12, 16))
            arguments["keep_aspect_ratio_policy"] = "not_larger"
        case _:
            # These depend on the output's length, which the spec leaves unclear if a scale gives a fraction.
            transforms += ["align_corners", "pytorch_half_pixel", "tf_crop_and_resize"]
            arguments["sizes"] = draw(draws.per_axis(len(axes), 1, 20))
    arguments[TRANSFORM] = draw(st.sampled_from(transforms))
    if arguments[TRANSFORM] == "tf_crop_and_resize":
        arguments["roi"] = [eighths / 8 for eighths in draw(draws.per_axis(2 * len(axes), -1, 9))]
        arguments["extrapolation_value"] = 9.0
    return shape, arguments


def run_resize(target, x, roi=None, scales=None, sizes=None, **attributes):
    return run_node(target, "Resize", [x, roi, scales, sizes], **attributes)


@draws.seeded(150)
@given(geometries(), st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]), st.data())
def test_nearest(target, geometry, nearest_mode, data):
    shape, arguments = geometry[0], geometry[1] | {"nearest_mode": nearest_mode}
    x = data.draw(draws.tensors(shape, data.draw(draws.dtypes("float32", "int64", "uint8"))))
    assert_right(run_resize(target, x, **arguments), resize(x, **arguments), x.dtype, slack=0)


@draws.seeded(150)
@given(geometries(), st.sampled_from(["linear", "cubic"]), st.data())
def test_interpolation(target, geometry, mode, data):
    shape, arguments = geometry[0], geometry[1] | {"mode": mode}
    if "roi" not in arguments:
        arguments |= {"antialias": data.draw(draws.flags), "exclude_outside": data.draw(draws.flags)}
    if mode == "cubic":
        arguments["cubic_coeff_a"] = data.draw(st.sampled_from([-0.75, -0.5]))
    x = data.draw(draws.numbers(shape, np.dtype(np.float32)))
    assert_right(run_resize(target, x, **arguments), resize(x, **arguments), x.dtype, INTERPOLATION_SLACK)


NEAREST_BELOW = {TRANSFORM: "asymmetric", "nearest_mode": "floor"}
SCALED = [("Upsample", 9, {}), ("Resize", 10, {}), ("Resize", 13, NEAREST_BELOW)]


def scaling(target, op_type, opset, attributes):
    """A function of an image and the scale of its width."""
    image, ones = np.ones((1, 1, 1, 1), np.float32), np.ones(4, np.float32)
    model, feeds = one_node(op_type, [image, *[None] * (opset > 10), ones], opset=opset, **attributes)
    loaded = target.load(model)
    return lambda x, scale: loaded.run(dict(zip(feeds, [x, np.float32([1, 1, 1, scale])], strict=True)))["y0"]


def row(width):
    return np.random.default_rng(width).random((1, 1, 1, width), np.float32)


@pytest.mark.parametrize(("op_type", "opset", "attributes"), SCALED)
def test_a_size_given_as_a_scale_is_that_size(target, op_type, opset, attributes):
    scaled = scaling(target, op_type, opset, attributes)
    for width in (7, 22, 25, 45, 49, 90, 4099):
        x = row(width)
        for size in [*range(1, 100), width - 1, width * 3 + 1]:
            assert scaled(x, np.float32(size) / np.float32(width)).shape[-1] == size, (width, size)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("op_type", "opset", "attributes", "theirs"),
    [
        *((*each, {"mode": "nearest"}) for each in SCALED),
        ("Resize", 13, {"mode": "linear"}, {"mode": "bilinear"}),
        (
            "Resize",
            13,
            {"mode": "linear", TRANSFORM: "align_corners"},
            {"mode": "bilinear", "align_corners": True},
        ),
        ("Resize", 13, {"mode": "cubic"}, {"mode": "bicubic"}),
    ],
)
def test_scales_agree_with_pytorch_wherever_onnx_runtime_does(target, op_type, opset, attributes, theirs):
    import torch

    def agrees(got, want):
        return got.shape == want.shape and np.allclose(got, want, rtol=0, atol=1e-4)

    ours, peer = (scaling(each, op_type, opset, attributes) for each in (target, get_target("onnxruntime")))
    compared = 0
    for scale in [n / 20 for n in range(2 if opset > 9 else 20, 50)] + [4 / 3, 13 / 7, 2**0.5]:
        for x in map(row, (10, 13, 21, 40, 45, 57, 90)):
            want = torch.nn.functional.interpolate(torch.from_numpy(x), None, (1, scale), **theirs).numpy()
            if agrees(peer(x, scale), want):
                compared += 1
                assert agrees(ours(x, scale), want), (x.shape[-1], scale)
    assert compared > 150


@pytest.mark.heavy
def test_nearest_to_a_size_agrees_with_pytorch(target):
    import torch

    model, _ = one_node("Resize", [row(1), None, None, np.ones(4, np.int64)], **NEAREST_BELOW)
    loaded = target.load(model)
    for x in map(row, (7, 14, 26, 30, 62)):
        for size in range(1, 100):
            want = torch.nn.functional.interpolate(torch.from_numpy(x), (1, size)).numpy()
            assert_right(loaded.run({"x0": x, "x3": np.array([1, 1, 1, size])})["y0"], want, x.dtype, slack=0)


PYTORCH_MODES = [
    ({"mode": "bilinear"}, {"mode": "linear"}),
    ({"mode": "bilinear", "align_corners": True}, {"mode": "linear", TRANSFORM: "align_corners"}),
    ({"mode": "bicubic"}, {"mode": "cubic"}),
    ({"mode": "bicubic", "align_corners": True}, {"mode": "cubic", TRANSFORM: "align_corners"}),
    ({"mode": "bilinear", "antialias": True}, {"mode": "linear", "antialias": 1, "exclude_outside": 1}),
    (
        {"mode": "bicubic", "antialias": True},
        {"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5},
    ),
]


@pytest.mark.heavy
@draws.seeded(80)
@given(draws.per_axis(2, 2, 12), draws.per_axis(2, 2, 20), st.sampled_from(PYTORCH_MODES), st.data())
def test_interpolation_agrees_with_pytorch(target, before, after, modes, data):
    import torch

    x = data.draw(draws.numbers([1, 2, *before], np.dtype(np.float32)))
    want = torch.nn.functional.interpolate(torch.from_numpy(wide(x)), after, **modes[0]).numpy()
    assert_right(run_resize(target, x, sizes=[1, 2, *after], **modes[1]), want, x.dtype, INTERPOLATION_SLACK)
