"""Slices, pads, gathers and scatters. They only move elements, so they work in every dtype."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..dtypes import Array, wide, zeros

_REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "none": lambda old, new: new,
    "add": operator.add,
    "mul": operator.mul,
    "max": np.maximum,
    "min": np.minimum,
}


def strided_slice(
    x: Array,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Array:
    """Unlike Python's, a backward slice that starts before the first element starts at that element."""
    for index, (start, end) in enumerate(zip(map(int, starts), map(int, ends), strict=True)):
        axis, step = (index if axes is None else axes[index]), (1 if steps is None else int(steps[index]))
        size = x.shape[axis]
        start, end = start + size * (start < 0), end + size * (end < 0)
        last = size if step > 0 else size - 1
        start, end = min(max(start, 0), last), min(max(end, 0 if step > 0 else -1), last)
        x = x.take(np.array(range(start, end, step), np.int64), axis)
    return x


def pad(
    x: Array,
    pads: Sequence[int],
    value: Array | None = None,
    axes: Sequence[int] | None = None,
    mode: Any = "constant",
) -> Array:
    """Negative pads crop, before the others are added."""
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[list(range(x.ndim) if axes is None else axes)] = np.reshape(pads, (2, -1)).T
    x = x[tuple(slice(max(-a, 0), size - max(-b, 0)) for size, (a, b) in zip(x.shape, widths, strict=True))]
    places = np.pad(np.arange(1, x.size + 1).reshape(x.shape), widths.clip(0), mode)
    fill = zeros((1,), x.dtype) if value is None else value.reshape(1)
    return np.asarray(np.concatenate([fill, x.ravel()])[places])


def _element_index(indices: Array, axis: int) -> tuple[Array, ...]:
    index: list[Any] = list(np.indices(indices.shape))
    index[axis] = indices
    return tuple(index)


def gather_elements(x: Array, indices: Array, axis: int = 0) -> Array:
    return np.asarray(x[_element_index(indices, axis)])


def gather_nd(x: Array, indices: Array, batch_dims: int = 0) -> Array:
    batches = np.indices(indices.shape[:-1])[:batch_dims]
    return np.asarray(x[(*batches, *np.moveaxis(indices, -1, 0))], x.dtype)


def _scatter(x: Array, index: Sequence[Array], updates: Array, reduction: str) -> Array:
    y, updates = wide(x).copy(), wide(updates)
    for position in np.ndindex(*index[0].shape):
        place = tuple(each[position] for each in index)
        y[place] = _REDUCTIONS[reduction](y[place], updates[position])
    return y


def scatter_elements(
    x: Array, indices: Array, updates: Array, axis: int = 0, reduction: str = "none"
) -> Array:
    return _scatter(x, _element_index(indices, axis), updates, reduction)


def scatter_nd(x: Array, indices: Array, updates: Array, reduction: str = "none") -> Array:
    return _scatter(x, list(np.moveaxis(indices, -1, 0)), updates, reduction)
