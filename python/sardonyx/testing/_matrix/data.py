"""Seeded test data in every dtype."""

from __future__ import annotations

import functools
import math

import numpy as np

from .dtypes import STRING, Array, DType, bit_width, convert, is_float, is_integer, limits

_WORDS = np.array(["", "a", "onyx", "Sard", "two words", "naïve", "石", "x" * 40, "0"], STRING)


@functools.cache
def _finite_values(dtype: DType) -> Array:
    values = np.arange(1 << bit_width(dtype), dtype=np.uint8).view(dtype)
    return np.asarray(values[np.isfinite(values.astype(np.float32))])


def spanning(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Array:
    """Finite values that use all of the dtype's bits, so that a trip through another dtype shows."""
    if dtype == STRING:
        return np.asarray(_WORDS[rng.integers(len(_WORDS), size=shape)], STRING)
    if is_integer(dtype):
        low, high = limits(dtype)
        return convert(rng.integers(low, high, shape, np.int64 if low else np.uint64, endpoint=True), dtype)
    if is_float(dtype) and dtype.itemsize == 1:
        return np.asarray(rng.choice(_finite_values(dtype), shape), dtype)
    return between(rng, shape, dtype, -100, 100)


def between(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType, low: float, high: float) -> Array:
    """Values from `low` to `high`, as far as the dtype reaches."""
    if dtype == np.bool_:
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind == "c":
        return convert(rng.uniform(low, high, shape) + 1j * rng.uniform(low, high, shape), dtype)
    lowest, highest = limits(dtype)
    low, high = max(low, lowest), min(high, highest)
    if is_float(dtype):
        return convert(rng.uniform(low, high, shape), dtype)
    carrier = np.int64 if lowest else np.uint64
    return convert(rng.integers(math.ceil(low), math.floor(high), shape, carrier, endpoint=True), dtype)
