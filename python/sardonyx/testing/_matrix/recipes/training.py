"""The optimisers and Gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..builder import Builder
from ..dtypes import Array, code, wide
from ..registry import recipe

training_recipe = functools.partial(recipe, domain="ai.onnx.preview.training")

RATE, DECAY = 0.125, 0.25


def _optimise(b: Builder, states: int, step: Callable[..., tuple[Any, ...]], **attributes: Any) -> None:
    """Two parameters, at the first step and at a later one. `step` gets the regularised gradient."""
    for count in (0, 3):
        groups: list[list[Array]] = [
            [b.data(*shape, low=-4 if index < 2 else 0.5, of="T3") for index in range(2 + states)]
            for shape in [(7, 10), (3,)]
        ]
        results = [
            step(count, wide(x), DECAY * wide(x) + wide(gradient), *map(wide, rest))
            for x, gradient, *rest in groups
        ]
        inputs = [each for kind in zip(*groups, strict=True) for each in kind]
        outputs = tuple(each.astype(b.dtype_of("T3")) for kind in zip(*results, strict=True) for each in kind)
        arguments = [np.array(RATE), np.array(count), *inputs]
        b.node(arguments, outputs, norm_coefficient=DECAY, computed_in=b.dtype, **attributes)


@training_recipe("Adagrad")
def adagrad(b: Builder) -> None:
    def step(count: int, x: Array, gradient: Array, squares: Array) -> tuple[Any, ...]:
        squares = squares + gradient**2
        return x - RATE / (1 + count * 0.5) * gradient / (np.sqrt(squares) + 0.125), squares

    _optimise(b, 1, step, decay_factor=0.5, epsilon=0.125)


@training_recipe("Adam")
def adam(b: Builder) -> None:
    def step(count: int, x: Array, gradient: Array, mean: Array, squares: Array) -> tuple[Any, ...]:
        mean, squares = 0.75 * mean + 0.25 * gradient, 0.875 * squares + 0.125 * gradient**2
        rate = RATE * np.sqrt(1 - 0.875**count) / (1 - 0.75**count) if count else RATE
        return 0.9375 * (x - rate * mean / (np.sqrt(squares) + 0.125)), mean, squares

    _optimise(b, 2, step, alpha=0.75, beta=0.875, epsilon=0.125, norm_coefficient_post=0.0625)


@training_recipe("Momentum")
def momentum(b: Builder) -> None:
    def step(mode: str, count: int, x: Array, gradient: Array, velocity: Array) -> tuple[Any, ...]:
        velocity = 0.75 * velocity + (0.5 if count else 1) * gradient
        return x - RATE * (velocity if mode == "standard" else gradient + 0.75 * velocity), velocity

    for mode in ("standard", "nesterov"):
        _optimise(b, 1, functools.partial(step, mode), alpha=0.75, beta=0.5, mode=mode)


@training_recipe("Gradient")
def gradient(b: Builder) -> None:
    """Of sum(x * x + x * w) * size(z). Nothing is differentiated by z, so it can have any type."""
    x, w, z = b.data(7, 10, of="T2"), b.data(10, of="T2"), b.spanning(2)
    names = [b.feed(each) for each in (x, w, z)]
    terms = b.companion("Add", [b.companion("Mul", names[:1] * 2), b.companion("Mul", names[:2])])
    size = b.companion("Cast", [b.companion("Size", names[2:])], to=code(x.dtype))
    y = b.companion("Mul", [b.companion("ReduceSum", [terms], keepdims=0), size])
    want = tuple((2 * each).astype(x.dtype) for each in (2 * wide(x) + wide(w), wide(x).sum(0)))
    # The derivative is a graph of several operators, and each of them rounds.
    b.node(names, want, xs=names[:2], zs=names[2:], y=y, slack=3)
