"""Operators that take or return positions."""

from __future__ import annotations

import numpy as np

from ..builder import Builder
from ..dtypes import Array, convert, is_number, limits, wide, zeros
from ..formulas.indexing import gather_elements, gather_nd, scatter_elements, scatter_nd
from ..registry import recipe


def _from_either_end(b: Builder, indices: Array, size: int | Array) -> Array:
    """Counts about half of the indices from the back, where the version allows that."""
    return (
        np.where(b.rng.random(indices.shape) < 0.5, indices - size, indices) if b.version >= 11 else indices
    )


@recipe("Gather")
def gather(b: Builder) -> None:
    x, indices = b.spanning(4, 6, 5), _from_either_end(b, b.rng.integers(0, 6, (2, 3)), 6)
    b.exact([x, indices], x[:, indices], axis=b.axis(1, 3))
    b.exact([x, 2], x[2])


@recipe("GatherElements")
def gathers_elements(b: Builder) -> None:
    x, indices = b.spanning(4, 6, 5), b.rng.integers(-4, 4, (3, 6, 4))
    b.exact([x, indices], gather_elements(x, indices))
    b.exact([x, indices], gather_elements(x, indices, -1), axis=-1)


@recipe("GatherND")
def gathers_nd(b: Builder) -> None:
    x, indices = b.spanning(4, 6, 5), b.rng.integers(-4, 4, (4, 5, 2))
    b.exact([x, indices], gather_nd(x, indices))
    if b.has("batch_dims"):
        b.exact([x, indices], gather_nd(x, indices, 1), batch_dims=1)


def _reductions(b: Builder) -> list[str]:
    if not b.has("reduction") or not is_number(b.dtype):
        return []
    return ["add", "mul"] + ["max", "min"] * (b.version >= 18)


def _small_whole(b: Builder, *shape: int) -> Array:
    """So that sums and products are exact in any order and in any dtype."""
    return convert(b.rng.integers(max(-3, limits(b.dtype)[0]), 4, shape), b.dtype)


@recipe("Scatter", "ScatterElements")
def scatters_elements(b: Builder) -> None:
    x, updates = b.spanning(4, 6, 5), b.spanning(4, 4, 3)
    distinct = _from_either_end(b, b.rng.random((4, 6, 3)).argsort(1)[:, :4], 6)
    b.exact([x, distinct, updates], scatter_elements(x, distinct, updates, 1), axis=b.axis(1, 3))
    for reduction in _reductions(b):
        x, indices, updates = _small_whole(b, 2, 9), b.rng.integers(-2, 2, (3, 8)), _small_whole(b, 3, 8)
        b.exact(
            [x, indices, updates], scatter_elements(x, indices, updates, 0, reduction), reduction=reduction
        )


@recipe("ScatterND")
def scatters_nd(b: Builder) -> None:
    x, updates = b.spanning(4, 6, 5), b.spanning(2, 3, 5)
    distinct = np.stack(np.divmod(b.rng.permutation(24)[:6].reshape(2, 3), 6), -1)
    distinct = _from_either_end(b, distinct, np.array([4, 6]))
    b.exact([x, distinct, updates], scatter_nd(x, distinct, updates))
    for reduction in _reductions(b):
        x, indices, updates = _small_whole(b, 3, 9), np.array([[2], [0], [-1]]), _small_whole(b, 3, 9)
        b.exact([x, indices, updates], scatter_nd(x, indices, updates, reduction), reduction=reduction)


@recipe("TensorScatter")
def tensor_scatter(b: Builder) -> None:
    cache, update = b.spanning(2, 5, 6, 3), b.spanning(2, 5, 2, 3)
    for mode, starts in [(None, None), ("linear", np.array([4, 1])), ("circular", np.array([5, 8]))]:
        want = cache.copy()
        for row in range(2):
            want[row][:, (np.arange(2) + (0 if starts is None else starts[row])) % 6] = update[row]
        b.exact([cache, update, starts], want, mode=mode, axis=2 if mode else None)


@recipe("Compress")
def compress(b: Builder) -> None:
    x, keep = b.spanning(4, 6, 5), np.array([True, False, True, True, False])
    b.exact([x, keep], x[:, [0, 2, 3]], axis=b.axis(1, 3))
    keep = b.rng.random(100) < 0.5
    b.exact([x, keep], x.ravel()[:100][keep])


@recipe("NonZero")
def non_zero(b: Builder) -> None:
    zero = zeros((), b.dtype)
    x = np.where(b.rng.random((3, 5, 7)) < 0.5, b.spanning(3, 5, 7), zero)
    if b.dtype.kind == "c":
        x.flat[0] = 1j
    b.exact([x], np.argwhere(x != zero).T)


@recipe("OneHot")
def one_hot(b: Builder) -> None:
    low = -7 if b.version >= 11 and limits(b.dtype)[0] else 0
    indices, values = b.rng.integers(low, 7, (3, 5)), b.spanning(2, of="T3")
    hot = np.where(indices < 0, indices + 5, indices)[..., None] == np.arange(5)
    b.exact([indices, np.array(5), values], values[hot.astype(int)])
    b.exact([indices, [5], values], values[np.moveaxis(hot, -1, 1).astype(int)], axis=1)


@recipe("ReverseSequence")
def reverse_sequence(b: Builder) -> None:
    x, lengths = b.spanning(6, 4, 3), np.array([6, 1, 4, 3])
    want = x.copy()
    for row, length in enumerate(lengths):
        want[:length, row] = x[:length, row][::-1]
    b.exact([x, lengths], want)
    b.exact([x.swapaxes(0, 1), lengths], want.swapaxes(0, 1), batch_axis=0, time_axis=1)


@recipe("Unique")
def unique(b: Builder) -> None:
    def add(x: Array, items: Array, axis: int | None, ordered: bool) -> None:
        keys = wide(items).tolist()
        firsts = [index for index, key in enumerate(keys) if keys.index(key) == index]
        if ordered:
            firsts.sort(key=keys.__getitem__)
        inverse = [firsts.index(keys.index(key)) for key in keys]
        values = items[firsts] if axis is None else items[firsts].T
        b.exact([x], (values, firsts, inverse, np.bincount(inverse)), axis=axis, sorted=int(ordered))

    x, columns = b.rng.choice(b.spanning(12), (7, 10)), b.rng.choice(b.spanning(3), (2, 12))
    has_order = b.dtype.kind != "c"
    add(x, x.ravel(), None, has_order)
    add(x, x.ravel(), None, False)
    add(columns, columns.T, -1, has_order)
