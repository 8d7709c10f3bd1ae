"""The random choices of a graph: its sizes, its values, and the operands of its nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from .._matrix.dtypes import BFLOAT16, Array, DType, code, convert, is_float
from .rounding import Unsuitable
from .traced import TracedGraph, Value

T = TypeVar("T")

FLOATS = [np.dtype(each) for each in ["float32"] * 9 + ["float16", "float16", "float64", BFLOAT16]]
DTYPES = FLOATS + [np.dtype(each) for each in ("int32", "int64", "uint8")]

# For the dims "n" and "m". A plan made where they are equal, 1 or 0 must not be reused where they are not.
_SIZES = [(3, 3), (2, 5), (1, 4), (4, 1), (1, 1), (5, 19), (2, 8), (1, 35)]
_EMPTY_SIZES = [(0, 3), (2, 0)]
_RUNS = 3


def _outliers(rng: np.random.Generator, x: Array, dtype: DType) -> Array:
    return np.where(rng.random(x.shape) < 0.03, x * (16 if dtype == np.float16 else 4096), x)


def _lanes(rng: np.random.Generator, x: Array) -> Array:
    """A number from 0 to 1 for each position along one axis."""
    axis = rng.integers(x.ndim or 1)
    return rng.random([size if each == axis else 1 for each, size in enumerate(x.shape)])


# Each changes plain numbers into a kind that shortcuts get wrong.
_STRUCTURES: list[Callable[[np.random.Generator, Array, DType], Any]] = [
    *[lambda rng, x, dtype: x] * 6,
    _outliers,
    lambda rng, x, dtype: x * (rng.random(x.shape) < 0.3),
    lambda rng, x, dtype: x * (_lanes(rng, x) < 0.6),
    lambda rng, x, dtype: np.where(_lanes(rng, x) < 0.5, 1.0, x),
    lambda rng, x, dtype: np.rint(x * 2) / 2,
    lambda rng, x, dtype: np.abs(x),
    lambda rng, x, dtype: x * np.where(_lanes(rng, x) < 0.5, 2.0**-8, 1),
]


class RandomGraph(TracedGraph):
    def __init__(self, rng: np.random.Generator, dtype: DType, opset: int, strict: bool) -> None:
        super().__init__(_RUNS, opset, strict)
        self.rng, self.dtype = rng, dtype
        sizes = [_SIZES[index] for index in rng.permutation(len(_SIZES))[:_RUNS]]
        if self.chance(0.15):
            sizes[rng.integers(_RUNS)] = self.choose(_EMPTY_SIZES)
        self.sizes = [{"n": n, "m": m} for n, m in sizes]
        # Whole numbers are full of ties, and keep a strict engine's sums exact.
        self.is_whole = self.chance(0.7 if strict else 0.3)

    def choose(self, options: Iterable[T]) -> T:
        listed = list(options)
        if not listed:
            raise Unsuitable
        return listed[int(self.rng.random() * len(listed))]

    def chance(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def usually(self, usual: Any, *near_misses: Any) -> Any:
        return usual if self.chance(0.85) else self.choose(near_misses)

    def numbers(self, shapes: Sequence[Sequence[int]], dtype: DType, scale: float = 1) -> list[Array]:
        """An array of each shape, all with one structure."""
        if not is_float(dtype):
            return [convert(self.rng.integers(0 if dtype.kind in "ub" else -3, 4, s), dtype) for s in shapes]
        structure = self.choose(_STRUCTURES)
        plain = (
            self.rng.integers(-3, 4, s) if self.is_whole else self.rng.normal(0, scale, s) for s in shapes
        )
        return [convert(structure(self.rng, np.asarray(x, np.float64), dtype), dtype) for x in plain]

    def fed(self, *dims: int | str) -> Value:
        shapes = [[sizes[dim] if isinstance(dim, str) else dim for dim in dims] for sizes in self.sizes]
        return self.input(self.numbers(shapes, self.dtype))

    def weights(self, shape: Sequence[int], like: Value, scale: float = 1) -> Value:
        return self.constant(self.numbers([shape], like.dtype, scale)[0], like.dtype)

    def binary(self, op_type: str, x: Value, y: Value | float) -> Value:
        """In either order, where that makes no difference."""
        inputs = [x, y if isinstance(y, Value) else self.constant(y, x.dtype)]
        return self.add(
            op_type, *(inputs[::-1] if op_type in ("Add", "Mul") and self.chance(0.5) else inputs)
        )

    def cast(self, x: Value, dtype: Any) -> Value:
        return self.add("Cast", x, to=code(np.dtype(dtype)))

    def clip(self, x: Value, low: float, high: float) -> Value:
        return self.add("Clip", x, self.constant(low, x.dtype), self.constant(high, x.dtype))

    def swapped(self, x: Value) -> Value:
        """With its last two axes exchanged."""
        return self.add("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])

    def any_value(self, dtype: DType | None = None) -> Value:
        values = self.inputs + self.results
        return self.choose(v for v in values if (dtype is None or v.dtype == dtype) and v.is_finite)

    def axis(self, x: Value) -> int:
        return self.choose(range(-x.rank, x.rank))

    def partner(self, x: Value) -> Value:
        """A second operand: another value, or a constant that is a scalar or lies along one axis."""
        if self.chance(0.5):
            return self.any_value(x.dtype)
        if self.chance(0.5):
            return self.weights((), x) if self.chance(0.7) else self.constant(self.choose([0, 1]), x.dtype)
        axis = self.axis(x) % x.rank
        return self.weights([x.size(axis)] + [1] * (x.rank - 1 - axis), x)

    def dim(self, x: Value, axis: int) -> Value:
        """One size as a tensor of shape [1], in one of the spellings that exporters use."""
        axis %= x.rank
        if self.chance(0.5):
            return self.add("Shape", x, start=axis, end=axis + 1)
        size = self.add("Gather", self.add("Shape", x), self.constant(axis))
        return self.add("Unsqueeze", size, self.constant([0]))

    def reshape(self, x: Value, dims: Sequence[Value]) -> Value:
        return self.add("Reshape", x, self.add("Concat", *dims, axis=0), allowzero=1)

    def conv(self, x: Value, filters: int, kernel: int, group: int = 1, **window: Any) -> Value:
        """Padded to keep its size, unless `window` says otherwise."""
        shape = [filters, x.size(1) // group, *[kernel] * (x.rank - 2)]
        inputs = [x, self.weights(shape, x, scale=(shape[1] * kernel ** (x.rank - 2)) ** -0.5)]
        inputs += [self.weights([filters], x)] * self.chance(0.7)
        return self.add("Conv", *inputs, group=group, **{"pads": [kernel // 2] * 2 * (x.rank - 2)} | window)
