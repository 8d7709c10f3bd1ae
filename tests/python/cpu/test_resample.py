"""Interpolation with vectors along the points, which a plane takes alone, and along dense channels."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.one_node import one_node
from support.peers import normal

import sardonyx as sx

CHANNELS = 16


def run(operator, inputs, threads=1, **attributes):
    model, feeds = one_node(operator, inputs, **attributes)
    return sx.load(model, threads=threads).run(feeds)["y0"]


def with_specials(x):
    x.flat[::37], x.flat[5::101], x.flat[9::211] = np.inf, np.nan, -0.0
    return x


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("points", [(2501,), (41, 27), (70, 3), (7, 5, 9)], ids=str)
@pytest.mark.parametrize("channels", [1, 3])
def test_few_planes_are_sampled_as_many_are(channels, points, mode, dtype):
    """Some points lie outside, some on a pixel, where its neighbours must not count, and some are NaN."""
    x = with_specials(normal(2, CHANNELS, *[5] * len(points), dtype=dtype))
    grid = normal(2, *points, len(points), dtype=dtype)
    grid[:, ::3] = np.round(grid[:, ::3] * 2) / 2
    grid.flat[::97] = np.nan
    attributes = {"mode": mode, "align_corners": 1}
    want = run("GridSample", [x, grid], **attributes)[:, :channels]
    assert np.isfinite(want).mean() > 0.1
    for threads in (1, 3):
        assert_array_equal(run("GridSample", [x[:, :channels], grid], threads, **attributes), want)


@pytest.mark.parametrize(("before", "after"), [(7, 1), (5, 9), (300, 2103), (700, 33), (900, 3)])
@pytest.mark.parametrize("antialias", [0, 1])
def test_the_last_axis_is_resized_as_an_outer_one_is(before, after, antialias):
    x = normal(2, before, CHANNELS)
    x[1, before // 2] = np.inf
    attributes = {"mode": "linear", "antialias": antialias}
    want = run("Resize", [x, None, None, np.array([2, after, CHANNELS])], **attributes).swapaxes(1, 2)
    turned = [x.swapaxes(1, 2).copy(), None, None, np.array([2, CHANNELS, after])]
    for threads in (1, 3):
        assert_array_equal(run("Resize", turned, threads, **attributes), want)
