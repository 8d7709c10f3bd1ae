"""A kernel that stays within each frame of a video takes the frames as images."""

import numpy as np
import pytest
from support.one_node import freeze, one_node

import sardonyx as sx
from sardonyx.testing._matrix.formulas import windows

FRAMEWISE = {"pads": [0, 1, 1, 0, 1, 1]}
NEAR_MISSES = {
    "every other frame": FRAMEWISE | {"strides": [2, 1, 1]},
    "a frame of padding before": {"pads": [1, 1, 1, 0, 1, 1]},
    "a frame of padding after": {"pads": [0, 1, 1, 1, 1, 1]},
}


def convolve(op_type, x, w, attributes):
    source, feeds = one_node(op_type, [x, w], **attributes)
    freeze(source, feeds, keep=["x0"])
    model = sx.load(source, threads=2)
    with np.errstate(invalid="ignore"):
        return model(x), windows.conv(np.float64(x), np.float64(w), **attributes), model.explain({"x0": x})


@pytest.mark.parametrize("videos", [1, 2])
@pytest.mark.parametrize("name", ["framewise", *NEAR_MISSES])
def test_floats(isa, name, videos):
    rng = np.random.default_rng(0)
    x, w = (
        rng.standard_normal((videos, 32, 3, 12, 12), np.float32),
        rng.standard_normal((48, 32, 1, 3, 3), np.float32),
    )
    x[0, :, 1] = 0
    x[-1, 3, 2, 0, 0], x[0, 5, 0, -1, -1] = np.nan, np.inf
    got, want, lines = convolve("Conv", x, w, NEAR_MISSES.get(name, FRAMEWISE))
    np.testing.assert_allclose(got, want, atol=5e-4)
    np.testing.assert_array_equal(got[want == 0], 0)
    if videos == 1:
        assert ("Winograd F(4))" in lines) == (name == "framewise")


@pytest.mark.parametrize("videos", [1, 2])
@pytest.mark.parametrize("name", ["framewise", *NEAR_MISSES])
def test_codes(isa, monkeypatch, name, videos):
    monkeypatch.setenv("SARDONYX_FEATURES", "none")
    rng = np.random.default_rng(0)
    x, w = (
        rng.integers(0, 256, (videos, 32, 3, 12, 12), np.uint8),
        rng.integers(-128, 128, (48, 32, 1, 3, 3), np.int8),
    )
    got, want, lines = convolve("ConvInteger", x, w, NEAR_MISSES.get(name, FRAMEWISE))
    np.testing.assert_array_equal(got, want)
    assert ("Winograd" in lines) == (name == "framewise" and videos == 1)
    assert "Winograd" in lines or "uint8 by int8" in lines or isa not in ("avx2", "avx512")
