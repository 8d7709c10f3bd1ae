"""Normalisation layers."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..builder import Builder
from ..dtypes import Array, code, wide
from ..formulas.scalar import single
from ..registry import recipe

SHAPE = (2, 6, 3, 5)
DEFAULT_EPSILON = single(1e-5)


def _standardized(x: Array, axes: tuple[int, ...], epsilon: float | None) -> Array:
    variance = x.var(axes, keepdims=True)
    return np.asarray((x - x.mean(axes, keepdims=True)) / np.sqrt(variance + (epsilon or DEFAULT_EPSILON)))


def _per_channel(x: Array) -> Array:
    return wide(x).reshape(-1, 1, 1) if x.ndim == 1 else wide(x)


@recipe("BatchNormalization")
def batch_normalization(b: Builder) -> None:
    x, statistics = b.data(*SHAPE), "U" if b.version == 14 else "T2"

    def parameters(*shape: int) -> list[Array]:
        affine = [b.data(*shape, of="T1"), b.data(*shape, of="T1")]
        return [*affine, b.data(*shape, of=statistics), b.data(*shape, low=0.5, of=statistics)]

    def infer(given: list[Array], **attributes: Any) -> None:
        scale, bias, mean, variance = map(_per_channel, given)
        want = (wide(x) - mean) / np.sqrt(
            variance + attributes.get("epsilon", DEFAULT_EPSILON)
        ) * scale + bias
        b.node([x, *given], want, **attributes, **b.known(is_test=1, consumed_inputs=[0, 0, 0, 1, 1]))

    infer(parameters(6))
    infer(parameters(6), epsilon=0.25, momentum=0.5, **b.known(spatial=1))
    if b.version == 7:
        infer(parameters(*SHAPE[1:]), spatial=0)
    if b.has("training_mode"):
        scale, bias, mean, variance = given = parameters(6)
        y = _standardized(wide(x), (0, 2, 3), None) * _per_channel(scale) + _per_channel(bias)
        running_mean = 0.75 * wide(mean) + 0.25 * wide(x).mean((0, 2, 3))
        running_variance = 0.75 * wide(variance) + 0.25 * wide(x).var((0, 2, 3))
        outputs = (y, running_mean, running_variance)
        b.node([x, *given], outputs, training_mode=1, momentum=0.75, computed_in=b.dtype)


@recipe("InstanceNormalization")
def instance_normalization(b: Builder) -> None:
    for epsilon in (None, 0.25):
        x, scale, bias = b.data(*SHAPE), b.data(6), b.data(6)
        want = _standardized(wide(x), (2, 3), epsilon) * _per_channel(scale) + _per_channel(bias)
        b.node([x, scale, bias], want, epsilon=epsilon)


@recipe("GroupNormalization")
def group_normalization(b: Builder) -> None:
    count = 6 if b.version >= 21 else 3  # at first, scale and bias were per group
    for epsilon, stash in [(None, {}), (0.25, b.known(stash_type=1))]:
        x, scale, bias = b.data(*SHAPE), b.data(count), b.data(count)
        want = _standardized(wide(x).reshape(2, 3, -1), (2,), epsilon).reshape(SHAPE)
        want = want * _per_channel(scale.repeat(6 // count)) + _per_channel(bias.repeat(6 // count))
        # The spec rounds to the input's type before the scale and again before the bias.
        b.node(
            [x, scale, bias], want, num_groups=3, epsilon=epsilon, computed_in=np.float32, slack=2, **stash
        )


@recipe("LayerNormalization")
def layer_normalization(b: Builder) -> None:
    stash = b.dtype_of("U")
    # The spec rounds to the input's type before the scale and again before the bias.
    common: dict[str, Any] = {"stash_type": code(stash), "computed_in": stash, "slack": 2}
    x, scale = b.data(3, 70), b.data(70)
    b.node([x, scale], _standardized(wide(x), (1,), None) * wide(scale), **common)
    x, scale, bias = b.data(*SHAPE, low=-1), b.data(3, 5), b.data(3, 5)
    y = _standardized(wide(x), (2, 3), 0.25) * wide(scale) + wide(bias)
    mean, variance = wide(x).mean((2, 3), keepdims=True), wide(x).var((2, 3), keepdims=True)
    b.node([x, scale, bias], (y, mean, (variance + 0.25) ** -0.5), axis=-2, epsilon=0.25, **common)


@recipe("RMSNormalization")
def rms_normalization(b: Builder) -> None:
    variants: list[dict[str, Any]] = [{}, {"axis": 1, "epsilon": 0.25, "stash_type": 1}]
    for attributes in variants:
        axes = (1, 2) if attributes else (2,)
        x, scale = b.data(2, 3, 70), b.data(*(3, 70)[-len(axes) :], of="V")
        squares = np.mean(wide(x) ** 2, axes, keepdims=True) + attributes.get("epsilon", DEFAULT_EPSILON)
        b.node([x, scale], wide(x) / np.sqrt(squares) * wide(scale), computed_in=np.float32, **attributes)


@recipe("MeanVarianceNormalization")
def mean_variance_normalization(b: Builder) -> None:
    x = b.data(*SHAPE)
    for axes, attributes in [((0, 2, 3), {}), ((1, 3), b.known(axes=[1, 3], epsilon=0.25))]:
        deviation = wide(x).std(axes, keepdims=True) + attributes.get("epsilon", single(1e-9))
        b.node([x], (wide(x) - wide(x).mean(axes, keepdims=True)) / deviation, **attributes)


@recipe("LpNormalization")
def lp_normalization(b: Builder) -> None:
    x = b.data(*SHAPE)
    b.node([x], wide(x) / np.linalg.norm(wide(x), 2, -1, keepdims=True))
    b.node([x], wide(x) / np.linalg.norm(wide(x), 1, 1, keepdims=True), p=1, axis=1)


@recipe("LRN")
def local_response_normalization(b: Builder) -> None:
    def formula(size: int, alpha: float = single(1e-4), beta: float = 0.75, bias: float = 1) -> Array:
        near = np.abs(np.arange(6) - np.arange(6)[:, None]) <= size // 2
        squares = np.einsum("cd,ndhw->nchw", near, wide(x) ** 2)
        return np.asarray(wide(x) / (bias + alpha / size * squares) ** beta)

    x = b.data(*SHAPE)
    b.node([x], formula(5), size=5)
    b.node([x], formula(3, 0.5, 0.625, 2), size=3, alpha=0.5, beta=0.625, bias=2)
