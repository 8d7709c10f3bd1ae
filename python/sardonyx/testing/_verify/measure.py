"""The size of the difference between two values of a model, and how much of it each dtype is allowed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from sardonyx.testing._compare import Array, Comparison, is_float, widen

# From finest to coarsest: the error allowed to (one node, the whole model). The first leaves room for long
# sums and for fast algorithms such as Winograd's; the second for a few hundred nodes of that.
LIMITS = {
    "float64": (1e-7, 1e-6),
    "float32": (1e-4, 1e-3),
    "float16": (4e-3, 2e-2),
    "bfloat16": (3e-2, 1e-1),
}

# Attention masks are this or lower. They say nothing about the size of the values beside them.
_MASK = -1e4


@dataclass(frozen=True)
class Gap:
    """`max_rel` is the largest `|actual - expected| / (|expected| + scale)`, the scale being expected's RMS.

    Without the scale, an element that happens to cancel to nearly zero would make any sum look wrong.
    """

    max_abs: float = 0.0
    max_rel: float = 0.0
    scale: float = 0.0


def coarsest(dtypes: Iterable[str | None]) -> str:
    return max((name for name in dtypes if name in LIMITS), key=list(LIMITS).index, default="float64")


def tensors(value: Any) -> Iterator[Array]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors(item)
    elif value is not None:
        yield np.asarray(value, np.float32 if type(value) is float else None)  # Maps hold float32.


def float_types(values: Iterable[Any]) -> list[str]:
    names = [array.dtype.name for value in values for array in tensors(value)]
    return ["float32" if name == "complex64" else name for name in names]


def count_nonfinite(value: Any) -> tuple[int, int]:
    """How many NaNs and how many infinities."""
    floats = [array for array in tensors(value) if is_float(array.dtype)]
    return sum(int(np.isnan(a).sum()) for a in floats), sum(int(np.isinf(a).sum()) for a in floats)


def rounded(value: Any, dtype: str) -> Any:
    """A float tensor as a run in this precision holds it, in its own dtype."""
    if not isinstance(value, np.ndarray) or value.dtype.name not in LIMITS:
        return value
    if coarsest([value.dtype.name, dtype]) == value.dtype.name:
        return value
    largest = float(ml_dtypes.finfo(dtype).max)
    clamped = np.where(np.isfinite(value), np.clip(value, -largest, largest), value)
    return clamped.astype(dtype).astype(value.dtype)


def measure(actual: Any, expected: Any, atol: float, saturate: str | None = None, steps: int = 0) -> Gap:
    """The gap between two values, infinite where their structure, dtype, shape or text differs.

    Differences up to `atol` do not count, nor those up to `steps` between integers. With `saturate`, all
    that lies past that dtype's range counts as equal: an overflow is not a wrong computation.
    """
    if isinstance(expected, list | tuple | dict) or expected is None:
        if Comparison().of(_skeleton(actual), _skeleton(expected)):
            return Gap(math.inf, math.inf)
        if isinstance(expected, dict):
            actual = [actual[key] for key in expected]
        pairs = zip(tensors(actual), tensors(expected), strict=True)
        return max((measure(a, e, atol, saturate) for a, e in pairs), key=lambda g: g.max_rel, default=Gap())
    if not (
        isinstance(actual, np.ndarray)
        and is_float(expected.dtype)
        and (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    ):
        mismatch = Comparison(rtol=0, atol=steps).of(actual, expected)
        return Gap(mismatch.max_abs, math.inf) if mismatch else Gap()
    return _measure_floats(widen(actual).ravel(), widen(expected).ravel(), atol, saturate)


def _skeleton(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _skeleton(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_skeleton(item) for item in value]
    return None if value is None else 0


def _measure_floats(got: Array, want: Array, atol: float, saturate: str | None) -> Gap:
    finite = np.isfinite(want)
    if not finite.all():
        if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
            return Gap(math.inf, math.inf)
        got, want = got[finite], want[finite]
    if not want.size:
        return Gap()
    unmasked = want.real > _MASK
    sizes = np.abs(want[unmasked] if unmasked.any() else want)
    peak = float(sizes.max()) or 1.0  # Squares of large float64 values would overflow.
    scale = peak * math.sqrt(np.mean(np.square(sizes / peak)))
    if saturate and want.dtype.kind == "f":
        largest = float(ml_dtypes.finfo(saturate).max)
        got, want = np.clip(got, -largest, largest), np.clip(want, -largest, largest)
    with np.errstate(all="ignore"):
        error = np.abs(got - want)
        if np.isnan(error).any():
            return Gap(math.inf, math.inf, scale)
        relative = np.where(error > atol, error / (np.abs(want) + scale), 0.0)
    return Gap(float(error.max()), float(relative.max()), scale)
