"""Random operators. No generator is prescribed, so a draw is judged by its distribution."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..builder import AnyOf, Builder
from ..dtypes import Array, code, convert, wide
from ..formulas.scalar import softmax
from ..registry import recipe

SHAPE = (40, 50)


def _about(events: Array, chance: float) -> bool:
    """Within six standard deviations, which an honest generator misses once in 500 million times."""
    return bool(abs(events.mean() - chance) <= 6 * math.sqrt(chance * (1 - chance) / events.size))


def _draw(b: Builder, want: AnyOf, **attributes: Any) -> None:
    like = b.op_type.endswith("Like")
    result = b.dtype_of("T2" if like else "T")
    implied = b.dtype if like else np.float32
    attributes |= {"seed": 7, "dtype": None if result == implied else code(result)}
    b.node([b.spanning(*SHAPE)] if like else [], want, **attributes, **b.known(shape=SHAPE))


@recipe("RandomUniform", "RandomUniformLike")
def uniform(b: Builder) -> None:
    def spread(low: float, high: float) -> AnyOf:
        def holds(x: Array) -> bool:
            share = (x - low) / (high - low)
            return bool(np.all((share >= 0) & (share <= 1))) and all(
                _about(share < p, p) for p in (0.1, 0.5, 0.8)
            )

        return AnyOf(b.rng.uniform(low, high, SHAPE), holds, f"values spread evenly from {low} to {high}")

    _draw(b, spread(0, 1))
    _draw(b, spread(-3, 5), low=-3, high=5)


@recipe("RandomNormal", "RandomNormalLike")
def normal(b: Builder) -> None:
    def bell(mean: float, scale: float) -> AnyOf:
        def holds(x: Array) -> bool:
            return all(
                _about(x < mean + z * scale, math.erfc(-z / math.sqrt(2)) / 2) for z in (-1, 0, 0.5, 2)
            )

        return AnyOf(
            b.rng.normal(mean, scale, SHAPE), holds, f"normal values of mean {mean}, deviation {scale}"
        )

    _draw(b, bell(0, 1))
    _draw(b, bell(-2, 3), mean=-2, scale=3)


@recipe("Bernoulli")
def bernoulli(b: Builder) -> None:
    levels, result = [0, 0.25, 0.875, 1], b.dtype_of("T2")
    chances = np.repeat(levels, 500).reshape(4, 500)

    def holds(x: Array) -> bool:
        return bool(np.isin(x, [0, 1]).all()) and all(map(_about, x == 1, levels))

    want = AnyOf(b.rng.random(chances.shape) < chances, holds, f"rows that are 1 with the chances {levels}")
    b.node([chances], want, seed=7, dtype=None if result == b.dtype else code(result))


@recipe("Multinomial")
def multinomial(b: Builder) -> None:
    logits = b.data(2, 4, low=-1, high=1)
    chances = softmax(wide(logits))

    def holds(x: Array) -> bool:
        return bool(np.isin(x, range(4)).all()) and all(
            _about(x[r] == c, p) for (r, c), p in np.ndenumerate(chances)
        )

    example = np.stack([b.rng.choice(4, 2000, p=row) for row in chances])
    want = AnyOf(example, holds, f"classes drawn with the chances {chances}")
    b.node([logits], want, sample_size=2000, seed=7, dtype=code(b.dtype_of("T2")))


@recipe("Dropout")
def dropout(b: Builder) -> None:
    x = b.spanning(3, 5, 7)
    if not b.has("training_mode"):
        b.exact([x], x, ratio=0.25, **b.known(is_test=1))
        return
    b.exact([x, np.array(0.25)], (x, np.ones(x.shape, bool)))
    x, kept = convert(b.rng.choice([-1.5, 1, 2], SHAPE), b.dtype), b.rng.random(SHAPE) < 0.25

    def holds(y: Array) -> bool:
        return bool(np.all((y == 0) | (y == 4 * wide(x)))) and _about(y != 0, 0.25)

    scaled = AnyOf(4 * wide(x) * kept, holds, "a quarter of the values times four, and zeros")
    mask = AnyOf(kept, lambda got: _about(got, 0.25), "a mask that keeps a quarter")
    b.node([x, np.array(0.75), np.array(True)], (scaled, mask), seed=7)
