"""Reductions, prefix sums and rankings with drawn shapes and axes, against NumPy."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import strategies as draws
from support.one_node import assert_right, run_node

from sardonyx.testing._matrix.dtypes import is_float, wide
from sardonyx.testing._matrix.formulas.reductions import REDUCTIONS, reduce

numeric = draws.floats | draws.dtypes("int64", "int32")
# Long rows and long columns take other paths than short ones.
shapes = draws.shapes(0) | st.permutations([3, 300, 2]).map(tuple)


def operands(op_type, shape, dtype):
    """No sum is left to cancellation, and no product leaves the range of float16."""
    if not is_float(dtype):
        return draws.numbers(shape, dtype, -9, 9)
    return draws.numbers(shape, dtype, *((0.99, 1.01) if op_type == "ReduceProd" else (2, 3)))


@pytest.mark.parametrize("op_type", REDUCTIONS)
@draws.seeded(40)
@given(shapes, draws.flags, draws.flags, st.data())
def test_reduce(target, op_type, shape, keepdims, noop, data):
    dtype = data.draw(draws.floats if "Log" in op_type or op_type == "ReduceL2" else numeric)
    x = data.draw(operands(op_type, shape, dtype))
    axes = data.draw(st.none() | draws.axes_of(x.ndim, min_size=0)) if x.ndim else None
    attributes = {"keepdims": keepdims, "noop_with_empty_axes": noop}
    with np.errstate(all="ignore"):
        want = reduce(op_type, x, axes, **attributes)
    assume(op_type != "ReduceMean" or x.size or not want.size)  # the mean of nothing is undefined
    assume(not is_float(dtype) or np.all(np.abs(want[np.isfinite(want)]) < 6e4))
    given_axes = None if axes is None else data.draw(draws.fed_or_constant(axes))
    # The errors of a product add up, however its factors are grouped.
    slack = max(1, (x.size / max(1, want.size)) ** 0.5 / 8) if op_type == "ReduceProd" else 1
    assert_right(run_node(target, op_type, [x, given_axes], **attributes), want, dtype, slack)


@draws.seeded(80)
@given(
    shapes.filter(len), numeric, st.sampled_from(["ArgMax", "ArgMin"]), draws.flags, draws.flags, st.data()
)
def test_arg_extreme(target, shape, dtype, op_type, keepdims, last, data):
    x, axis = data.draw(draws.numbers(shape, dtype)), data.draw(draws.axis_of(len(shape)))
    assume(shape[axis])
    find = np.argmax if op_type == "ArgMax" else np.argmin
    found = find(np.flip(wide(x), axis) if last else wide(x), axis, keepdims=bool(keepdims))
    got = run_node(target, op_type, [x], axis=axis, keepdims=keepdims, select_last_index=last)
    assert_right(got, shape[axis] - 1 - found if last else found, np.int64)


@draws.seeded(80)
@given(shapes.filter(len), numeric, draws.flags, draws.flags, st.data())
def test_cum_sum(target, shape, dtype, exclusive, reverse, data):
    x, axis = data.draw(operands("CumSum", shape, dtype)), data.draw(draws.axis_of(len(shape)))
    ordered = np.flip(wide(x), axis) if reverse else wide(x)
    sums = ordered.cumsum(axis) - exclusive * ordered
    got = run_node(target, "CumSum", [x, np.array(axis)], exclusive=exclusive, reverse=reverse)
    assert_right(got, np.flip(sums, axis) if reverse else sums, dtype)


@draws.seeded(80)
@given(shapes.filter(len), numeric, draws.flags, st.data())
def test_top_k(target, shape, dtype, largest, data):
    x, axis = data.draw(draws.numbers(shape, dtype)), data.draw(draws.axis_of(len(shape)))
    k = data.draw(st.integers(0, shape[axis]))
    order = np.argsort(-wide(x) if largest else wide(x), axis, kind="stable").take(range(k), axis)
    inputs = [x, data.draw(draws.fed_or_constant([k]))]
    values, places = run_node(target, "TopK", inputs, outputs=2, opset=24, axis=axis, largest=largest)
    assert_right(values, np.take_along_axis(x, order, axis), dtype, slack=0)
    assert_right(places, order, np.int64)


@pytest.mark.parametrize("op_type", ["CumSum", "CumProd"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int32"])
@pytest.mark.parametrize("shape", [(2, 1100, 2), (3, 9, 17), (1, 13, 600), (2, 1, 40)])
def test_scans_side_by_side_match_those_along_rows(target, shape, dtype, op_type):
    x = (1 + np.random.default_rng(0).standard_normal(shape) / (1 if dtype == "int32" else 99)).astype(dtype)
    if is_float(x.dtype):
        x[0, 0, 1], x[-1, -1, 0] = np.nan, np.inf
    for flags in ({}, {"exclusive": 1, "reverse": 1}):
        got = run_node(target, op_type, [x, np.array(1)], opset=26, **flags)
        rows = run_node(target, op_type, [x.swapaxes(1, 2).copy(), np.array(2)], opset=26, **flags)
        assert_right(got, rows.swapaxes(1, 2), dtype, slack=0)
