"""Corners of ranges, slices, unique values and scattered means that random shapes do not reach."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.one_node import run_node
from support.text_models import f32, i64

pytestmark = pytest.mark.targets("cpu", "cuda*")

LOWEST, HIGHEST = -(2**63), 2**63 - 1


@pytest.mark.parametrize(
    "bounds",
    [
        (2**62 + 1, 2**62 + 8, 3),
        (LOWEST, HIGHEST, 2**62),
        (HIGHEST, LOWEST, LOWEST),
        (5, 5, HIGHEST),
        (5, 0, 1),
    ],
)
def test_range_is_exact_over_all_of_int64(target, bounds):
    assert run_node(target, "Range", list(map(i64, bounds))).tolist() == list(range(*bounds))


@pytest.mark.parametrize(("start", "end", "step"), [(1, HIGHEST, HIGHEST), (HIGHEST, LOWEST, LOWEST)])
def test_a_slice_may_step_far_past_its_axis(target, start, end, step):
    x = np.arange(12).reshape(4, 3)
    assert_array_equal(run_node(target, "Slice", [x, [start], [end], [0], [step]]), x[start:end:step])


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("shape", [(40, 2), (2, 3, 30), (0, 3)])
def test_unique(target, shape, axis):
    x = np.random.default_rng(0).integers(-1, 2, shape) + 2**60
    got = run_node(target, "Unique", [x], 4, **({} if axis is None else {"axis": axis}))
    values, first, inverse, counts = np.unique(x, True, True, True, axis=axis)
    for part, want in zip(got, (values, first, inverse.ravel(), counts), strict=True):
        assert_array_equal(part, want)


def test_unique_has_one_nan_and_one_zero(target):
    values, _, _, counts = run_node(target, "Unique", [f32([np.nan, 0.0, -1, -np.nan, -0.0, np.inf])], 4)
    assert_array_equal(values, [-1, 0, np.inf, np.nan])
    assert counts.tolist() == [1, 2, 1, 2]


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64, np.uint64])
def test_a_scattered_mean_rounds_down_and_does_not_overflow(target, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    data, updates = np.array([high, low, 5], dtype), np.array([high, high - 1, low + 1, low], dtype)
    got = run_node(target, "ScatterElements", [data, i64([0, 0, 1, 1]), updates], opset=29, reduction="mean")
    assert got.tolist() == [(3 * high - 1) // 3, (3 * low + 1) // 3, 5]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_scattered_mean_of_the_largest_floats_is_finite(target, dtype):
    data = np.array([np.finfo(dtype).max, np.inf, np.finfo(dtype).smallest_subnormal], dtype)
    got = run_node(target, "ScatterND", [data, i64([[0], [1], [2]]), data], opset=29, reduction="mean")
    assert_array_equal(got, data, strict=True)


@pytest.mark.parametrize(
    "x", [f32(3), f32(0), np.array([["", "a"], ["0", ""]], object), np.array([0, 1j, -0.0, 2])]
)
def test_non_zero(target, x):
    assert_array_equal(run_node(target, "NonZero", [x]), np.argwhere(x).T, strict=True)


@pytest.mark.parametrize("width", [2, 3, 7, 8])
def test_short_rows_that_meet_are_scattered_in_order(target, width):
    """Sums of such different sizes show their order."""
    rng = np.random.default_rng(width)
    updates = np.float32(rng.standard_normal((1100, width)) * 10.0 ** rng.integers(0, 7, (1100, width)))
    rows, places = rng.integers(0, 5, (1100, 1)), rng.integers(0, 2, (1100, width))
    blank = np.zeros((5, width), np.float32)
    by_rows, by_elements, within_rows = blank.copy(), blank.copy(), np.zeros((1100, 2), np.float32)
    np.add.at(by_rows, rows[:, 0], updates)
    np.add.at(by_elements, (places, np.arange(width)), updates)
    np.add.at(within_rows, (np.arange(1100)[:, None], places), updates)
    assert_array_equal(run_node(target, "ScatterND", [blank, rows, updates], reduction="add"), by_rows)
    for axis, want in enumerate([by_elements, within_rows]):
        inputs = [np.zeros_like(want), places, updates]
        assert_array_equal(run_node(target, "ScatterElements", inputs, axis=axis, reduction="add"), want)


@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize("values", [1, 20, 30_000, 10**9])
def test_unique_among_more_rows_than_are_cached(target, values, is_sorted):
    x = np.random.default_rng(0).integers(-values, values, 70_000)
    got, first, inverse, counts = run_node(target, "Unique", [x], outputs=4, sorted=is_sorted)
    assert np.all(np.diff(got if is_sorted else first) > 0)
    assert_array_equal(got[inverse], x)
    want = np.unique(x, return_index=True, return_counts=True)
    for found, expected in zip((got, first, counts), want, strict=True):
        assert_array_equal(found[np.argsort(got)], expected)
