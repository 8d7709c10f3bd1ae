"""Resize with drawn shapes and modes, against NumPy and PyTorch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import strategies as draws
from support.one_node import assert_right, run_node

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
            scales = st.sampled_from([2.0, 0.5, 1.5, 0.75, 1.0, 3.0, 1.625])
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
