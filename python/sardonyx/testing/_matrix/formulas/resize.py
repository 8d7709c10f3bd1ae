"""Resize, one axis at a time. Coordinates are exact fractions, so a tie is always seen as one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from ..dtypes import Array, convert, wide
from .interpolation import filter_weights

_HALF = Fraction(1, 2)

_NEAREST: dict[str, Callable[[Fraction], int]] = {
    "round_prefer_floor": lambda at: math.ceil(at - _HALF),
    "round_prefer_ceil": lambda at: math.floor(at + _HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}


def _source(mode: str, i: int, size: int, count: int, scale: Fraction, roi: Sequence[Fraction]) -> Fraction:
    """Where output element `i` of `count` lies among the `size` input elements."""
    centred = (i + _HALF) / scale - _HALF
    along = Fraction(i, count - 1) if count > 1 else None
    match mode:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return size * _HALF * (1 - count / (size * scale)) + centred
        case "pytorch_half_pixel":
            return centred if count > 1 else Fraction(0)
        case "align_corners":
            return (along or Fraction(0)) * (size - 1)
        case "asymmetric":
            return i / scale
        case "tf_half_pixel_for_nn":
            return centred + _HALF
        case "tf_crop_and_resize":
            return (roi[0] + (_HALF if along is None else along) * (roi[1] - roi[0])) * (size - 1)
    raise ValueError(f"unknown coordinate_transformation_mode {mode!r}")


def _weights(at: Array, size: int, cubic: float | None, stretch: float, exclude_outside: int) -> Array:
    """Shaped [output, input]. Antialiasing stretches the filter; taps past an edge repeat that edge."""
    margin = math.ceil(2 * stretch + np.abs(at).max(initial=0)) + 1
    places = np.arange(-margin, size + margin)
    weights = filter_weights((places - at[:, None]) / stretch, cubic)
    if exclude_outside:
        weights = weights * ((places >= 0) & (places < size))
    weights = weights / weights.sum(1, keepdims=True)
    return np.asarray(weights @ (places.clip(0, size - 1)[:, None] == np.arange(size)))


def resize(
    x: Array,
    roi: Sequence[float] | None = None,
    scales: Sequence[float] | None = None,
    sizes: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    antialias: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Array:
    axes = range(x.ndim) if axes is None else axes
    lengths = [x.shape[axis] for axis in axes]
    if sizes is None:
        factors = [
            Fraction(float(scale)).limit_denominator(1000) for scale in (() if scales is None else scales)
        ]
        counts = [math.floor(size * scale) for size, scale in zip(lengths, factors, strict=True)]
    else:
        counts = [int(count) for count in sizes]
        factors = [Fraction(count, size or 1) for count, size in zip(counts, lengths, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            factors = [(min if keep_aspect_ratio_policy == "not_larger" else max)(factors)] * len(axes)
            counts = [math.floor(size * factors[0] + _HALF) for size in lengths]
    if counts == lengths and mode != "cubic" and coordinate_transformation_mode != "tf_crop_and_resize":
        return x
    outside = np.zeros([1] * x.ndim, bool)
    for index, (axis, size, count, scale) in enumerate(zip(axes, lengths, counts, factors, strict=True)):
        bounds = [] if roi is None else [Fraction(float(bound)) for bound in roi[index :: len(axes)]]
        at = [_source(coordinate_transformation_mode, i, size, count, scale, bounds) for i in range(count)]
        if mode == "nearest" or not count:
            x = x.take(np.array([_NEAREST[nearest_mode](each) for each in at], int).clip(0, size - 1), axis)
        else:
            stretch = max(1.0, float(1 / scale)) if antialias else 1.0
            cubic = cubic_coeff_a if mode == "cubic" else None
            weights = _weights(np.array(at, float), size, cubic, stretch, exclude_outside)
            x = np.moveaxis(np.moveaxis(wide(x), axis, -1) @ weights.T, -1, axis)
        if coordinate_transformation_mode == "tf_crop_and_resize":
            beyond = np.array([not 0 <= each <= size - 1 for each in at], bool)
            outside = outside | np.moveaxis(beyond.reshape(-1, *[1] * (x.ndim - 1)), 0, axis)
    return np.where(outside, convert(extrapolation_value, x.dtype), x) if outside.any() else x
