"""Pad, Slice, gathers and scatters with drawn shapes, axes and indices, against NumPy."""

import math

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st
from support import strategies as draws
from support.one_node import assert_right, run_node

from sardonyx.testing._matrix.formulas import indexing

INT64 = np.iinfo(np.int64)
index_dtypes = draws.dtypes("int64", "int32")
reductions = st.sampled_from(["none", "add", "mul", "max", "min"])


@st.composite
def any_tensor(draw):
    return draw(draws.tensors(draw(draws.shapes()), draw(draws.one_of_each_width)))


def indices_into(rng, size, shape):
    """From both ends. An empty axis has no valid index, so only no indices at all will do."""
    assume(np.all(size) or not math.prod(shape))
    return rng.integers(-size, np.maximum(size, 1), shape)


@draws.seeded(150)
@given(any_tensor(), st.sampled_from(["constant", "reflect", "edge", "wrap"]), st.data())
def test_pad(target, x, mode, data):
    axes = data.draw(draws.axes_of(x.ndim))

    def width(size):
        if mode == "constant":
            return st.integers(-(size // 2), 4)
        return st.integers(0, 2 * size + 3 if size else 0)

    pads = [data.draw(width(x.shape[axis])) for axis in axes * 2]
    value = data.draw(st.none() | draws.tensors((), x.dtype))
    got = run_node(target, "Pad", [x, data.draw(draws.fed_or_constant(pads)), value, axes], mode=mode)
    assert_right(got, indexing.pad(x, pads, value, axes, mode), x.dtype, slack=0)


@draws.seeded(200)
@given(any_tensor(), st.data())
def test_slice(target, x, data):
    axes = data.draw(draws.axes_of(x.ndim))
    bound = st.integers(-9, 9) | st.sampled_from([INT64.max, INT64.min, 2**31, -(2**32)])
    step = st.sampled_from([1, -1, 2, -2, 3, INT64.max, -INT64.max])
    starts, ends, steps = ([data.draw(each) for _ in axes] for each in (bound, bound, step))
    bounds = [data.draw(draws.fed_or_constant(each)) for each in (starts, ends)]
    got = run_node(target, "Slice", [x, *bounds, axes, steps])
    assert_right(got, indexing.strided_slice(x, starts, ends, axes, steps), x.dtype, slack=0)


@draws.seeded(100)
@given(any_tensor(), draws.shapes(0, 2), index_dtypes, draws.generators, st.data())
def test_gather(target, x, shape, index_dtype, rng, data):
    axis = data.draw(draws.axis_of(x.ndim))
    indices = np.asarray(indices_into(rng, x.shape[axis], shape), index_dtype)
    want = np.asarray(x[(slice(None),) * (axis % x.ndim) + (indices, ...)], x.dtype)
    assert_right(run_node(target, "Gather", [x, indices], axis=axis), want, x.dtype, slack=0)


def smaller_shape(data, shape, axis, length):
    """Off the axis, element indices may cover less than the data."""
    smaller = [data.draw(st.integers(min(1, size), size)) for size in shape]
    smaller[axis] = length
    return smaller


@draws.seeded(100)
@given(any_tensor(), draws.lengths, index_dtypes, draws.generators, st.data())
def test_gather_elements(target, x, length, index_dtype, rng, data):
    axis = data.draw(draws.axis_of(x.ndim))
    indices = indices_into(rng, x.shape[axis], smaller_shape(data, x.shape, axis, length)).astype(index_dtype)
    got = run_node(target, "GatherElements", [x, indices], axis=axis)
    assert_right(got, indexing.gather_elements(x, indices, axis), x.dtype, slack=0)


@draws.seeded(100)
@given(any_tensor(), draws.shapes(0, 2), draws.generators, st.data())
def test_gather_nd(target, x, shape, rng, data):
    batch_dims = data.draw(st.integers(0, x.ndim - 1))
    sizes = np.array(x.shape[batch_dims : data.draw(st.integers(batch_dims + 1, x.ndim))])
    indices = indices_into(rng, sizes, (*x.shape[:batch_dims], *shape, len(sizes)))
    got = run_node(target, "GatherND", [x, indices], batch_dims=batch_dims)
    assert_right(got, indexing.gather_nd(x, indices, batch_dims), x.dtype, slack=0)


def scatter_operands(data, reduction):
    """A reduction gets small whole numbers, so that the order of repeated indices does not matter."""
    if reduction == "none":
        dtype = data.draw(draws.one_of_each_width)
        return lambda shape: data.draw(draws.tensors(shape, dtype))
    dtype = data.draw(draws.dtypes("float32", "int64", "float64", "int32"))
    return lambda shape: data.draw(draws.numbers(shape, np.dtype(np.int64))).astype(dtype)


@draws.seeded(100)
@given(draws.shapes(max_rank=3), reductions, index_dtypes, draws.generators, st.data())
def test_scatter_elements(target, shape, reduction, index_dtype, rng, data):
    axis, operand = data.draw(draws.axis_of(len(shape))), scatter_operands(data, reduction)
    size = shape[axis]
    if reduction == "none":  # repeated indices are not allowed
        indices = rng.random(smaller_shape(data, shape, axis, size)).argsort(axis)
        indices = indices.take(range(data.draw(st.integers(0, size))), axis)
        indices -= size * rng.integers(0, 2, indices.shape)
    else:
        indices = indices_into(rng, size, smaller_shape(data, shape, axis, data.draw(draws.lengths)))
    inputs = [operand(shape), indices.astype(index_dtype), operand(indices.shape)]
    got = run_node(target, "ScatterElements", inputs, axis=axis, reduction=reduction)
    assert_right(got, indexing.scatter_elements(*inputs, axis, reduction), inputs[0].dtype, slack=0)


@draws.seeded(100)
@given(draws.shapes(), reductions, draws.lengths, draws.generators, st.data())
def test_scatter_nd(target, shape, reduction, count, rng, data):
    sizes, operand = (
        np.array(shape[: data.draw(st.integers(1, len(shape)))]),
        scatter_operands(data, reduction),
    )
    if reduction == "none":
        indices = rng.permutation(np.argwhere(np.ones(sizes)))[:count]
        indices -= sizes * rng.integers(0, 2, indices.shape)
    else:
        indices = indices_into(rng, sizes, (count, len(sizes)))
    inputs = [operand(shape), indices, operand((len(indices), *shape[len(sizes) :]))]
    got = run_node(target, "ScatterND", inputs, reduction=reduction)
    assert_right(got, indexing.scatter_nd(*inputs, reduction), inputs[0].dtype, slack=0)
