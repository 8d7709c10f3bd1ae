"""Scales and codes for a matrix of weights, [inputs, outputs], and the range of an activation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from sardonyx._convert.network import Array

BLOCK = 32
LEAST_SCALE = 1e-20  # Far from the subnormals, which some processors flush.
# Without VNNI, x86 adds the products of two neighbouring weights with bytes in 16 bits, and saturates.
_LARGEST_PAIR = 128
# A block's range is tried at these widths, since clipping its extremes makes the steps finer for the rest.
_BLOCK_WIDTHS = (1.0, 0.94, 0.88, 0.82)
_ACTIVATION_WIDTHS = 2 ** np.linspace(0, -4, 49)
_CEILINGS = 2 ** np.linspace(0, -7, 15)
_LEAST_SMOOTHING_GAIN = 2  # In the squared error, since it costs a Mul.
_ROWS_AT_ONCE = 32


@dataclass(frozen=True)
class Codes:
    codes: Array
    scales: Array  # [outputs], or [blocks, outputs]
    zero_points: Array | None = None


@dataclass
class Moments:
    """The sum of xᵀx over the rows x that were multiplied by a matrix. It is the Hessian of their error."""

    hessian: Array
    rows: int


def to_int8(weights: Array, dtype: Any, moments: Moments | None, least_scales: Array | None = None) -> Codes:
    """With `least_scales` the codes are for an integer product, so no pair of them may saturate."""
    scales = abs(weights).max(0) / 127
    paired = len(weights) // 2 * 2
    if least_scales is not None:
        pairs = abs(weights[0:paired:2] + weights[1:paired:2]).max(0, initial=0)
        scales = np.maximum.reduce([scales, pairs / _LARGEST_PAIR, least_scales])
    scales = _storable(scales, dtype)
    codes = _rounded(weights, moments, lambda x, _: _on_grid(x, scales, -127, 127)).astype(np.int16)
    if least_scales is not None:
        sums = codes[0:paired:2] + codes[1:paired:2]
        codes[0:paired:2] -= sums - sums.clip(-_LARGEST_PAIR, _LARGEST_PAIR)
    return Codes(codes.astype(np.int8), scales.astype(dtype))


def to_float8(weights: Array, dtype: Any, moments: Moments | None) -> Codes:
    float8 = ml_dtypes.float8_e4m3fn
    largest = float(ml_dtypes.finfo(float8).max)
    scales = _storable(abs(weights).max(0) / largest, dtype)

    def nearest(x: Array, _: Any) -> tuple[Array, Array]:
        codes = (x / scales).clip(-largest, largest).astype(float8).astype(np.float32)
        return codes, codes * scales

    return Codes(_rounded(weights, moments, nearest).astype(float8), scales.astype(dtype))


def to_int4(weights: Array, dtype: Any, moments: Moments | None) -> Codes:
    importance = np.ones(len(weights), np.float32) if moments is None else _damped(moments).diagonal()
    starts = range(0, len(weights), BLOCK)
    fits = [_fit_block(weights[at : at + BLOCK], importance[at : at + BLOCK], dtype) for at in starts]
    scales, lowest = map(np.stack, zip(*fits, strict=True))
    highest, blocks = lowest + 15, np.arange(len(weights)) // BLOCK

    def nearest(x: Array, rows: Any) -> tuple[Array, Array]:
        block = blocks[rows]
        return _on_grid(x, scales[block], lowest[block], highest[block])

    zero_points = (-8 - lowest).astype(np.int8)
    codes = _rounded(weights, moments, nearest).astype(np.int8) + zero_points[blocks]
    return Codes(codes.astype(ml_dtypes.int4), scales.astype(dtype), zero_points.astype(ml_dtypes.int4))


def _fit_block(block: Array, importance: Array, dtype: Any) -> tuple[Array, Array]:
    """Each column's scale and lowest step, for the least weighted error."""
    low, high = block.min(0, initial=0), block.max(0, initial=0)
    scales = np.stack([_storable((high / 15 - low / 15) * width, dtype) for width in _BLOCK_WIDTHS])
    lowest = np.rint((low / 2 + high / 2) / scales - 7.5).clip(-15, 0)
    errors = [
        importance @ np.square(block - _on_grid(block, scale, least, least + 15)[1])
        for scale, least in zip(scales, lowest, strict=True)
    ]
    best = np.argmin(errors, 0), np.arange(block.shape[1])
    return scales[best], lowest[best]


def _on_grid(x: Array, scales: Array, lowest: Any, highest: Any) -> tuple[Array, Array]:
    steps = np.minimum(np.maximum(np.rint(x / scales), lowest), highest)
    return steps, steps * scales


def _storable(scales: Array, dtype: Any) -> Array:
    """As `dtype` holds them, and never zero."""
    least = max(float(ml_dtypes.finfo(dtype).smallest_subnormal), LEAST_SCALE)
    return np.asarray(np.maximum(scales, least).astype(dtype), np.float32)


def _damped(moments: Moments) -> Array:
    """Few rows show correlations that are not there, so the diagonal counts for more. Its mean becomes 1."""
    hessian = moments.hessian / (moments.hessian.diagonal().mean() or 1)
    np.fill_diagonal(hessian, hessian.diagonal() * (1 + len(hessian) / moments.rows / 2) + 0.01)
    return np.asarray(hessian)


def _rounded(
    weights: Array, moments: Moments | None, nearest: Callable[[Array, Any], tuple[Array, Array]]
) -> Array:
    """The codes. `nearest` gives the codes and the values that are nearest to some rows.

    With moments this is GPTQ: rows are rounded in turn, most active first, and each makes up for the errors
    of those before it. With H = R·Rᵀ and R upper triangular, the output's error is |Rᵀ·E|², whose k-th
    term is least when row k is moved by the sum of E[j]·R[j, k]/R[k, k] over j < k. So H needs no inverse.
    """
    codes = np.empty_like(weights)
    parts = [slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(weights), _ROWS_AT_ONCE)]
    if moments is None:
        for part in parts:
            codes[part] = nearest(weights[part], part)[0]
        return codes
    hessian = _damped(moments)
    rising = np.argsort(hessian.diagonal(), kind="stable")
    upper = np.linalg.cholesky(hessian[np.ix_(rising, rising)].astype(np.float64))[::-1, ::-1]
    feedback = np.ascontiguousarray((upper / upper.diagonal()).T, np.float32)
    order, errors = rising[::-1], np.empty_like(weights)
    for part in parts:
        first = part.start
        targets = weights[order[part]] + feedback[part, :first] @ errors[:first]
        for at, (row, target) in enumerate(zip(order[part], targets, strict=True), first):
            codes[row], values = nearest(target + feedback[at, first:at] @ errors[first:at], row)
            errors[at] = weights[row] - values
    return codes


def smoothing(matrices: Sequence[Array], peaks: Array, moments: Moments) -> Array:
    """Divisors for the channels of an activation, by which the rows of its matrices are multiplied instead.

    As in SmoothQuant, this moves a few outlying channels from the activation, whose one scale they would
    stretch, into the weights. They are cut down to the ceiling with the least expected error from both.
    """
    sizes = [abs(np.asarray(matrix, np.float32)) for matrix in matrices]
    row_powers = sum(np.square(size).sum(1, dtype=np.float64) for size in sizes)
    channel_powers = moments.hessian.diagonal() / moments.rows
    top = float(peaks.max()) or 1
    candidates = [np.maximum(peaks / (top * ceiling), 1) for ceiling in _CEILINGS]
    errors = []
    for ceiling, divisors in zip(_CEILINGS, candidates, strict=True):
        steps = sum(np.square((size * divisors[:, None]).max(0), dtype=np.float64).sum() for size in sizes)
        errors.append(
            (top * ceiling) ** 2 * (divisors**2 @ row_powers) + steps * (divisors**-2 @ channel_powers)
        )
    best = int(np.argmin(errors))
    return np.asarray(candidates[best if errors[best] < errors[0] / _LEAST_SMOOTHING_GAIN else 0], np.float32)


def histogram(x: Array) -> Array:
    """Counts by the upper 16 bits of a float32, which needs no range beforehand."""
    return np.bincount(np.asarray(x, np.float32).ravel("K").view(np.uint32) >> 16, minlength=1 << 16)


def to_uint8(counts: Array) -> tuple[Array, Array]:
    """The scale and zero point that give the values of a histogram the least squared error."""
    bins = np.flatnonzero(counts).astype(np.uint32)
    # The middle of each bin, except that zero is exact.
    values = np.where(bins & 0x7FFF, (bins << 16 | 0x8000).view(np.float32), 0)
    counts, values = counts[bins][np.isfinite(values)], values[np.isfinite(values)].astype(np.float64)
    lows, highs = (end * _ACTIVATION_WIDTHS for end in (values.min(initial=0), values.max(initial=0)))
    below, above = (
        np.square(np.maximum(past, 0)) @ counts for past in (lows[:, None] - values, values - highs[:, None])
    )
    steps = (highs - lows[:, None]) / 255
    errors = below[:, None] + above + counts[values != 0].sum() * steps**2 / 12
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    scale = _storable(steps[low, high] or np.ones(()), np.float32)
    return scale, np.asarray(np.rint(-lows[low] / scale), np.uint8)
