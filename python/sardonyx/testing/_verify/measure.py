"""The size of the difference between two values of a model, and how much of it each dtype is allowed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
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
    "int8": (5e-2, 1e-1),  # For nodes that quantize their inputs by themselves.
}
PRECISIONS = tuple(name for name in LIMITS if "float" in name)
TOP_K = 5

# Masks: -1e4 as bfloat16 holds it, and the size from which any number stands for "never".
MILD_MASK, MASK_MAGNITUDE = -9984, 1e30
# What stands for "too far" among distances.
_FAR = 1e9
# Up to this many times the scale, what looks like a mask may be an element like any other.
_MASK_RATIO = 100
# Elements that are widened at a time, so that a large value is not held several times over.
_BLOCK = 1 << 20


@dataclass(frozen=True)
class Gap:
    """`max_rel` is the largest `|actual - expected| / (|expected| + scale)`, the scale being expected's RMS.

    Without the scale, an element that happens to cancel to nearly zero would make any sum look wrong.
    """

    max_abs: float = 0.0
    max_rel: float = 0.0
    scale: float = 0.0
    cosine: float | None = None
    rms: float = 0.0  # Of the difference, as a share of the scale.


def coarsest(dtypes: Iterable[str | None]) -> str:
    return max((name for name in dtypes if name in LIMITS), key=list(LIMITS).index, default="float64")


def tensors(value: Any) -> Iterator[Array]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors(item)
    elif value is not None:
        yield np.asarray(value, np.float32 if type(value) is float else None)  # Maps hold float32.


def float_types(values: Iterable[Any]) -> list[str]:
    """The dtypes' names, with a complex one as its parts' and "other" for all that are no floats."""
    names = [array.dtype.name for value in values for array in tensors(value)]
    parts = {"complex64": "float32", "complex128": "float64"}
    return [name if "float" in name else parts.get(name, "other") for name in names]


def count_nonfinite(value: Any) -> tuple[int, int]:
    """How many NaNs and how many infinities."""
    floats = [array for array in tensors(value) if is_float(array.dtype)]
    return sum(int(np.isnan(a).sum()) for a in floats), sum(int(np.isinf(a).sum()) for a in floats)


def rounded(value: Any, dtype: str) -> Any:
    """A float tensor as a run in this precision holds it, in its own dtype."""
    if not isinstance(value, np.ndarray) or value.dtype.name not in PRECISIONS:
        return value
    if coarsest([value.dtype.name, dtype]) == value.dtype.name:
        return value
    largest = float(ml_dtypes.finfo(dtype).max)
    clamped = np.where(np.isfinite(value), np.clip(value, -largest, largest), value)
    return clamped.astype(dtype).astype(value.dtype)


def measure(actual: Any, expected: Any, atol: float, saturate: str | None = None, slack: Any = 0) -> Gap:
    """The gap between two values, infinite where their structure, dtype, shape or text differs.

    Differences up to `atol` do not count, nor what `slack` allows each element. With `saturate`, all
    that lies past that dtype's range counts as equal: an overflow is not a wrong computation.
    """
    if isinstance(expected, list | tuple | dict) or expected is None:
        if Comparison().of(_skeleton(actual), _skeleton(expected)):
            return Gap(math.inf, math.inf, rms=math.inf)
        if isinstance(expected, dict):
            actual = [actual[key] for key in expected]
        pairs = zip(tensors(actual), tensors(expected), strict=True)
        return widest([measure(a, e, atol, saturate) for a, e in pairs])
    if not (
        isinstance(actual, np.ndarray)
        and is_float(expected.dtype)
        and (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    ):
        if (
            isinstance(actual, np.ndarray)
            and actual.dtype == expected.dtype
            and np.array_equal(actual, expected)
        ):
            return Gap()
        bound = np.broadcast_to(slack, expected.shape) if np.any(slack) else None
        mismatch = Comparison(rtol=0, atol=0, bound=bound).of(actual, expected)
        return Gap(mismatch.max_abs, math.inf, rms=math.inf) if mismatch else Gap()
    with np.errstate(all="ignore"):
        slacks = np.broadcast_to(slack, expected.shape).ravel() if np.any(slack) else None
        return _measure_floats(actual.ravel(), expected.ravel(), atol, saturate, slacks)


def widest(gaps: Sequence[Gap]) -> Gap:
    """The one with the largest `max_rel`, and with the largest `rms` of any."""
    worst = max(gaps, key=lambda gap: gap.max_rel, default=Gap())
    return replace(worst, rms=max((gap.rms for gap in gaps), default=0.0))


def is_mask(values: Array) -> Array:
    """Such elements say nothing about the size of those beside them."""
    return np.asarray((values.real <= MILD_MASK) | (values.real == _FAR) | (values.real >= MASK_MAGNITUDE))


def is_far_mask(values: Array, scale: float) -> Array:
    """Such elements do not count in a mean error, which they would thin out."""
    return np.asarray(is_mask(values) & (np.abs(values) >= _MASK_RATIO * scale))


def weigh_masks(error: Array, want: Array, masks: Array, scale: float) -> None:
    """Masks are no part of the scale, so their errors shrink, in place, to those of elements of that size."""
    error[masks] *= np.minimum(scale / np.abs(want[masks]), 1)


def top_agreement(actual: Any, expected: Any) -> tuple[float | None, float | None]:
    """Along the last axis: the share of rows with the same largest element, and of their `TOP_K` largest."""
    is_comparable = all(isinstance(x, np.ndarray) and "float" in x.dtype.name for x in (actual, expected))
    if (
        not is_comparable
        or actual.shape != expected.shape
        or not expected.size
        or expected.shape[-1:] <= (1,)
    ):
        return None, None
    length, shares = expected.shape[-1], []
    got, want = (
        x.reshape(-1, length)[: max(1, 16 * _BLOCK // length)].astype(np.float32) for x in (actual, expected)
    )
    for k in (1, min(TOP_K, length)):
        chosen = np.argpartition(-got, k - 1)[:, :k]
        least = -np.partition(-want, k - 1)[:, k - 1 : k]  # By value, so that a tie agrees either way.
        shares.append(float(np.mean(np.take_along_axis(want, chosen, 1) >= least)))
    return shares[0], shares[1]


def is_all_nan(value: Any) -> bool:
    """Whether it has NaNs, and no number that could be compared."""
    nans, infinities = count_nonfinite(value)
    return nans > 0 and nans + infinities >= sum(array.size for array in tensors(value))


def _skeleton(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _skeleton(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_skeleton(item) for item in value]
    return None if value is None else 0


def scale_of(want: Array) -> float:
    """The root mean square of the finite elements, without those of a mask unless it has no others."""
    for with_masks in (False, True):
        norm, count = 0.0, 0
        for start in range(0, want.size, _BLOCK):
            block = widen(want[start : start + _BLOCK])
            sizes = np.abs(block[np.isfinite(block) & (with_masks | ~is_mask(block))])
            peak = float(sizes.max(initial=0)) or 1.0  # Squares of large float64 values would overflow.
            norm, count = math.hypot(norm, peak * float(np.linalg.norm(sizes / peak))), count + sizes.size
        if count:
            return norm / math.sqrt(count)
    return 0.0


def _measure_floats(
    actual: Array, expected: Array, atol: float, saturate: str | None, slacks: Array | None
) -> Gap:
    scale, max_abs, max_rel, count = scale_of(expected), 0.0, 0.0, 0
    products = np.zeros(4)  # got·got, want·want, got·want, error·error
    for start in range(0, expected.size, _BLOCK):
        block = slice(start, start + _BLOCK)
        got, want = widen(actual[block]), widen(expected[block])
        if not (finite := np.isfinite(want)).all():
            if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
                return Gap(math.inf, math.inf, scale, rms=math.inf)
            got[~finite] = want[~finite] = 0
        if saturate in PRECISIONS and want.dtype.kind == "f":
            largest = float(ml_dtypes.finfo(saturate).max)
            got, want = np.clip(got, -largest, largest), np.clip(want, -largest, largest)
        error = np.abs(got - want)
        if math.isnan(peak := float(error.max())):
            return Gap(math.inf, math.inf, scale, rms=math.inf)
        if peak > atol:
            excess = error if slacks is None else error - slacks[block]
            max_rel = max(
                max_rel, float((excess / (np.abs(want) + scale)).max(initial=0, where=excess > atol))
            )
        max_abs = max(max_abs, peak)
        count += int(np.count_nonzero(finite))
        if scale and (masks := is_mask(want)).any():
            weigh_masks(error, want, masks, scale)
            count -= int(np.count_nonzero(is_far_mask(want, scale)))
        got, want, error = (each / (scale or 1) for each in (got, want, error))
        products += [np.vdot(a, b).real for a, b in ((got, got), (want, want), (got, want), (error, error))]
    cosine = float(products[2] / np.sqrt(products[0]) / np.sqrt(products[1]))
    rms = math.sqrt(products[3] / max(count, 1)) if max_abs > atol else 0.0
    return Gap(max_abs, max_rel, scale, min(cosine, 1.0) if math.isfinite(cosine) else None, rms)
