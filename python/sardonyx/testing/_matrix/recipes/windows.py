"""Convolution, pooling and their inverses."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..builder import Builder
from ..dtypes import Array, convert, is_number, limits, wide
from ..formulas import windows
from ..formulas.interpolation import sample
from ..formulas.scalar import sigmoid
from ..registry import recipe

# The input's shape, the weight's, and attributes.
CONVOLUTIONS: list[tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]] = [
    ((1, 5, 7, 8), (9, 5, 3, 3), {"pads": [1, 1, 1, 1], "kernel_shape": [3, 3]}),
    ((2, 4, 7, 8), (6, 2, 3, 2), {"group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [0, 1, 2, 0]}),
    ((2, 3, 11), (3, 1, 4), {"group": 3, "auto_pad": "SAME_LOWER"}),
    ((1, 2, 3, 4, 5), (3, 2, 2, 1, 3), {}),
]


@recipe("Conv")
def conv(b: Builder) -> None:
    for input_shape, weight_shape, attributes in CONVOLUTIONS:
        x, w, bias = (
            b.data(*input_shape),
            b.data(*weight_shape),
            b.data(weight_shape[0]) if attributes else None,
        )
        b.node([x, w, bias], windows.conv(x, w, bias, **attributes), **attributes)


@recipe("ConvTranspose")
def conv_transpose(b: Builder) -> None:
    strided = {"strides": [2, 3], "dilations": [2, 1], "pads": [0, 1, 2, 0], "output_padding": [1, 2]}
    variants: list[tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]] = [
        ((2, 4, 3, 4), (4, 3, 3, 2), {"group": 2, "kernel_shape": [3, 2], **strided}),
        # An even amount is cropped: which end gives up an odd element is disputed for version 1.
        ((1, 3, 5), (3, 2, 4), {"strides": [2], "output_shape": [10]}),
        ((1, 3, 5), (3, 2, 3), {"auto_pad": "SAME_UPPER", "strides": [2 if b.version >= 11 else 1]}),
        ((1, 2, 2, 3, 4), (2, 3, 2, 1, 3), {}),
    ]
    for input_shape, weight_shape, attributes in variants:
        x, w = b.data(*input_shape), b.data(*weight_shape)
        bias = b.data(weight_shape[1] * attributes.get("group", 1)) if attributes else None
        b.node([x, w, bias], windows.conv_transpose(x, w, bias, **attributes), **attributes)


@recipe("DeformConv")
def deform_conv(b: Builder) -> None:
    x, w = b.data(1, 4, 4, 5), b.data(2, 2, 2, 2)
    window: dict[str, Any] = {
        "strides": [2, 1],
        "pads": [1, 0, 0, 1],
        "dilations": [1, 2],
        "kernel_shape": [2, 2],
    }
    offsets, bias = b.data(1, 16, 2, 4, low=-1.5, high=1.5), b.data(2)
    mask = b.data(1, 8, 2, 4, low=0, high=1)
    shifts, want = wide(offsets).reshape(2, 2, 2, 2, 2, 4), np.zeros((1, 2, 2, 4)) + wide(bias)[:, None, None]
    rows, columns = np.indices((2, 4))
    for group, i, j in np.ndindex(2, 2, 2):  # each group of channels has one filter and its own offsets
        down, across = shifts[group, i, j]
        met = sample(x[0, 2 * group : 2 * group + 2], 2 * rows - 1 + i + down, columns + 2 * j + across)
        want[0, group] += np.tensordot(wide(w)[group, :, i, j], met, 1) * wide(mask)[0, 4 * group + 2 * i + j]
    b.node([x, w, offsets, bias, mask], want, group=2, offset_group=2, **window)
    w = b.data(3, 4, 2, 2)
    b.node([x, w, np.zeros((1, 8, 3, 4))], windows.conv(x, w))


@recipe("CausalConvWithState")
def causal_conv(b: Builder) -> None:
    x, w, bias = b.data(2, 5, 9), b.data(5, 1, 3), b.data(5)
    joined = np.pad(wide(x), [(0, 0), (0, 0), (2, 0)])
    b.node([x, w], (windows.conv(joined, w, group=5), x[..., -2:]))
    dilation = 2 if b.has("dilation") else 1
    past, x = b.data(2, 5, 2 * dilation), x[..., :3]
    joined = np.concatenate([past, x], 2)
    y = windows.conv(joined, w, bias, group=5, dilations=[dilation])
    b.node(
        [x, w, bias, past], (y * sigmoid(y), joined[..., 3:]), activation="silu", **b.known(dilation=dilation)
    )


def _pools(b: Builder) -> list[tuple[tuple[int, ...], dict[str, Any]]]:
    uneven = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 2, 1]}
    return [
        ((2, 2, 6, 7), uneven),
        ((1, 3, 8, 7), {"kernel_shape": [3, 2], "strides": [2, 3], **b.known(ceil_mode=1, dilations=[1, 2])}),
        ((2, 3, 11), {"kernel_shape": [4], "auto_pad": "SAME_LOWER"}),
        ((1, 2, 3, 4, 5), {"kernel_shape": [2, 1, 3]}),
    ]


def _distinct(b: Builder, shape: tuple[int, ...]) -> Array:
    """Mostly negative where the dtype allows, so that padding with zeros would show in a maximum."""
    return convert(
        b.rng.permutation(math.prod(shape)).reshape(shape) + max(-128, limits(b.dtype)[0]), b.dtype
    )


@recipe("MaxPool")
def max_pool(b: Builder) -> None:
    for shape, attributes in _pools(b):
        x = _distinct(b, shape)
        b.exact([x], windows.max_pool(x, **attributes)[0], **attributes)
    if b.has("Indices"):
        for order, (shape, attributes) in enumerate(_pools(b)[:2]):
            x = _distinct(b, shape)
            b.exact([x], windows.max_pool(x, order, **attributes), storage_order=order, **attributes)


@recipe("AveragePool")
def average_pool(b: Builder) -> None:
    pools = _pools(b)
    for shape, attributes in pools + [(s, a | b.known(count_include_pad=1)) for s, a in pools[:2]]:
        x = b.data(*shape)
        b.node([x], windows.average_pool(x, **attributes), **attributes)


@recipe("LpPool")
def lp_pool(b: Builder) -> None:
    powers: list[dict[str, Any]] = [{}, {"p": 3}, {"p": 1}, {"p": 1.5 if b.version == 1 else 2}]
    for power, (shape, attributes) in zip(powers, _pools(b), strict=True):
        x = b.data(*shape)
        b.node([x], windows.lp_pool(x, **power, **attributes), **power, **attributes)


@recipe("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(b: Builder) -> None:
    for shape, power in [((2, 3, 9, 8), {}), ((2, 5, 7), b.known(p=3))]:
        x = b.data(*shape, high=1)
        rows = wide(x).reshape(*shape[:2], *[1] * (len(shape) - 2), -1)
        norm = np.linalg.norm(rows, power.get("p", 2), -1)
        want = {"GlobalAveragePool": rows.mean(-1), "GlobalMaxPool": rows.max(-1), "GlobalLpPool": norm}
        b.node([x], want[b.op_type], **power)


@recipe("MaxUnpool")
def max_unpool(b: Builder) -> None:
    window: dict[str, Any] = {"kernel_shape": [2, 3], "strides": [2, 3], "pads": [1, 0, 1, 0]}
    shape = (2, 2, 4, 6)
    _, places = windows.max_pool(b.rng.random(shape), **window)
    x, want = b.data(*places.shape), np.zeros(shape)
    want.flat[places] = wide(x)
    b.exact([x, places], want, **window)
    b.exact([x, places, list(shape)], want, **window)


@recipe("Col2Im")
def col2im(b: Builder) -> None:
    # Blocks that tile the image need no addition, so they mean something in every dtype.
    x = b.spanning(2, 12, 6)
    tiled = x.reshape(2, 2, 2, 3, 2, 3).transpose(0, 1, 4, 2, 5, 3).reshape(2, 2, 4, 9)
    b.exact([x, [4, 9], [2, 3]], tiled, strides=[2, 3])
    if is_number(b.dtype):
        window: dict[str, Any] = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
        x = b.data(2, 12, 15)
        blocks, image = wide(x).reshape(2, 2, 3, 2, 3, 5), np.zeros((2, 2, 7, 7))
        for tap, met in windows.taps(windows.slide([5, 6], [3, 2], **window)):
            image[met] += blocks[:, :, tap[0], tap[1]]
        b.node([x, np.array([5, 6]), np.array([3, 2])], image[..., 1:-1, :-1], **window)
