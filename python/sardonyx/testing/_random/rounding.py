"""Values with a bound on the error of each element, and what one operation may add to it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .._matrix.compare import tolerance
from .._matrix.dtypes import Array, DType, convert, is_float, limits, wide


class Unsuitable(Exception):
    """The node is not valid here, or the spec does not say what it gives."""


class Bounded(NamedTuple):
    """A right answer lies within `error` of `value`. The error is None where every bit is fixed."""

    value: Array
    error: Array | None = None

    @property
    def slack(self) -> Any:
        return 0.0 if self.error is None else self.error

    @property
    def size(self) -> Array:
        """The largest magnitude that each element may have."""
        return np.abs(self.value) if self.error is None else np.abs(self.value) + self.error

    def moved(self, direction: int) -> Array:
        return self.value if self.error is None else self.value + direction * self.error


def monotone(function: Callable[..., Any], *inputs: Bounded) -> Bounded:
    """A function that rises with all its inputs, or falls with all, has its extremes at theirs."""
    value = function(*(x.value for x in inputs))
    if all(x.error is None for x in inputs):
        return Bounded(value)
    low, high = (function(*(x.moved(direction) for x in inputs)) * 1.0 for direction in (-1, 1))
    return Bounded(value, np.maximum(np.abs(high - value), np.abs(value - low)))


class Rounding:
    """The freedom that an engine has in one dtype.

    Any engine may fuse, reorder and distribute, so no float arithmetic is exact, and its error follows the
    size of its terms. A `strict` one rounds after each operator and keeps sums of whole numbers exact, as
    Sardonyx does outside its patterns.
    """

    def __init__(self, dtype: DType, strict: bool) -> None:
        self.dtype, self.strict, self.is_float = dtype, strict, is_float(dtype)
        if self.is_float:
            info = ml_dtypes.finfo(dtype)
            self.is_narrow, self.epsilon = dtype.itemsize < 4, float(info.eps)
            self.of_arithmetic = self.epsilon * (1 if self.is_narrow else dtype.itemsize)
            self.of_function = max(tolerance(dtype), 2 * self.epsilon)
            self.roundoff = 2.0**-53 if dtype.itemsize == 8 else 2.0**-24  # Of the type that sums are in.
            # Subnormals may be flushed, but float16's are normal in the type that computes them.
            self.least = float(info.smallest_subnormal if dtype == np.float16 else info.smallest_normal)

    def narrow_sum(self, terms: int) -> float:
        """The further relative error of adding up in a 16-bit type, which the spec does not forbid."""
        return (
            math.sqrt(terms) * self.epsilon / 2 if self.is_float and self.is_narrow and not self.strict else 0
        )

    def rounded(self, value: Array) -> Array:
        return wide(convert(value, self.dtype))

    def blurred(self, x: Bounded, size: Any, relative: float) -> Bounded:
        """With an error of `relative` times `size` more."""
        size = size + x.slack
        return Bounded(x.value, x.slack + relative * size + self.least * (size > 0))

    def arithmetic(self, x: Bounded, size: Any) -> Bounded:
        """The result of an operation that IEEE 754 rounds correctly, whose terms have this size."""
        if not self.is_float:
            return self.wrapped(x)
        if self.strict and x.error is None:
            return Bounded(self.rounded(x.value))
        return self.blurred(x, size, self.of_arithmetic)

    def wrapped(self, x: Bounded) -> Bounded:
        value = self.rounded(x.value)
        overflows = self.dtype.kind == "i" and not np.array_equal(value, x.value)
        if x.error is not None or (overflows and not self.strict):
            raise Unsuitable
        return Bounded(value)

    def sum(self, x: Bounded, size: Array, terms: int, is_exact: Callable[[], bool]) -> Bounded:
        """A sum in any order. `is_exact` says whether its terms are so coarse that no order rounds."""
        if not self.is_float:
            return self.wrapped(x)
        may_be_exact = self.strict and x.error is None and size.max(initial=0) < 2**12 and is_exact()
        # A bias may be added before the one rounding, so that must lose nothing.
        if may_be_exact and np.array_equal(self.rounded(x.value), x.value):
            return x
        if size.max(initial=0, where=np.isfinite(size)) > limits(self.dtype)[1]:
            raise Unsuitable
        x = self.blurred(x, size, (terms + 16) * self.roundoff)
        # A scale may have been folded into a narrow factor.
        return self.blurred(x, size / 2 + np.abs(x.value), self.epsilon) if self.is_narrow else x


rounding = functools.cache(Rounding)
