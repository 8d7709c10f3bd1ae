"""Convolution and pooling in any number of dimensions. The keywords are the operators' attributes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..dtypes import Array, wide


@dataclass(frozen=True)
class Axis:
    """How a window slides along one axis: `count` positions over `size` elements and their padding."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    count: int

    @property
    def reach(self) -> int:
        return (self.count - 1) * self.stride + (self.kernel - 1) * self.dilation + 1


def slide(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Axis]:
    axes = []
    for index, (size, kernel) in enumerate(zip(sizes, kernel_shape, strict=True)):
        stride, dilation = (strides[index] if strides else 1), (dilations[index] if dilations else 1)
        span = (kernel - 1) * dilation + 1
        before, after = pads[index :: len(sizes)] if pads else (0, 0)
        if auto_pad.startswith("SAME"):
            total = max(0, (math.ceil(size / stride) - 1) * stride + span - size)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        room = size + before + after - span
        count = room // stride + 1
        # A last, partial window counts only if it starts before the padding at the end.
        if ceil_mode and room % stride and count * stride < size + before:
            count += 1
        axes.append(Axis(size, kernel, stride, dilation, before, after, count))
    return axes


def taps(axes: Sequence[Axis]) -> Iterator[tuple[Any, Any]]:
    """Each kernel position, with the index of what it meets in the padded tensor."""
    for tap in np.ndindex(*(axis.kernel for axis in axes)):
        slices = (
            slice(k * a.dilation, k * a.dilation + a.count * a.stride, a.stride)
            for k, a in zip(tap, axes, strict=True)
        )
        yield tap, (..., *slices)


def _windows(x: Array, axes: Sequence[Axis], padding: float, overhang: float) -> Array:
    """Shaped [tap, batch, channel, positions...]. The overhang is what ceil_mode adds past the padding."""
    x = np.pad(x, [(0, 0)] * 2 + [(a.before, a.after) for a in axes], constant_values=padding)
    past = [(0, max(0, a.reach - size)) for a, size in zip(axes, x.shape[2:], strict=True)]
    x = np.pad(x, [(0, 0)] * 2 + past, constant_values=overhang)
    return np.stack([x[index] for _, index in taps(axes)])


def _with_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + wide(bias).reshape(-1, *[1] * (y.ndim - 2))


def conv(x: Array, w: Array, bias: Array | None = None, group: int = 1, **window: Any) -> Array:
    axes = slide(x.shape[2:], **{"kernel_shape": w.shape[2:], **window})
    counts = [axis.count for axis in axes]
    met = _windows(wide(x), axes, 0, 0)
    met = met.reshape(len(met), len(x), group, w.shape[1], math.prod(counts))
    y = np.einsum("tngcp,gmct->ngmp", met, wide(w).reshape(group, len(w) // group, w.shape[1], len(met)))
    return _with_bias(y.reshape(len(x), len(w), *counts), bias)


def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    group: int = 1,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    kernel_shape: Sequence[int] | None = None,
) -> Array:
    axes, full = [], []
    for index, (count, kernel) in enumerate(zip(x.shape[2:], kernel_shape or w.shape[2:], strict=True)):
        stride, dilation = (strides[index] if strides else 1), (dilations[index] if dilations else 1)
        length = (count - 1) * stride + (kernel - 1) * dilation + 1
        length += output_padding[index] if output_padding else 0
        before, after = pads[index :: x.ndim - 2] if pads else (0, 0)
        if output_shape or auto_pad.startswith("SAME"):
            total = length - (output_shape[index] if output_shape else count * stride)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        axes.append(Axis(length - before - after, kernel, stride, dilation, before, after, count))
        full.append(length)
    y = np.zeros((len(x), group, w.shape[1], *full))
    grouped = wide(x).reshape(len(x), group, len(w) // group, *x.shape[2:])
    for tap, met in taps(axes):
        weights = wide(w)[(..., *tap)].reshape(group, len(w) // group, w.shape[1])
        y[met] += np.einsum("ngc...,gcm->ngm...", grouped, weights)
    y = y.reshape(len(x), group * w.shape[1], *full)
    kept: Any = (..., *(slice(a.before, a.before + a.size) for a in axes))
    return _with_bias(y[kept], bias)


def max_pool(x: Array, storage_order: int = 0, **window: Any) -> tuple[Array, Array]:
    """The maxima, and where in the flattened input the first of each lies."""
    axes = slide(x.shape[2:], **window)
    values = _windows(wide(x).astype(np.float64), axes, -np.inf, -np.inf)
    places = np.arange(x.size).reshape(x.shape)
    if storage_order:
        places = places.reshape(*x.shape[:2], *x.shape[:1:-1]).transpose(0, 1, *range(x.ndim - 1, 1, -1))
    return values.max(0), np.take_along_axis(_windows(places, axes, -1, -1), values.argmax(0)[None], 0)[0]


def average_pool(x: Array, count_include_pad: int = 0, **window: Any) -> Array:
    axes = slide(x.shape[2:], **window)
    counts = _windows(np.ones(x.shape), axes, count_include_pad, 0).sum(0)
    return np.asarray(_windows(wide(x), axes, 0, 0).sum(0) / counts)


def lp_pool(x: Array, p: float = 2, **window: Any) -> Array:
    return np.asarray(_windows(np.abs(wide(x)) ** p, slide(x.shape[2:], **window), 0, 0).sum(0) ** (1 / p))
