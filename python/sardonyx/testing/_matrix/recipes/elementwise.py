"""Operators that work on one element at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from ..builder import Builder
from ..dtypes import STRING, Array, bit_width, convert, is_float, is_integer, limits, wide
from ..formulas.scalar import erf, gelu, sigmoid, single, truncated_quotient
from ..registry import recipe

Formula: TypeAlias = Callable[..., Any]

# More than a 64-byte vector of the narrowest type, and no multiple of any vector's length.
SHAPE = (3, 5, 7)

# The formula and the range of its data.
_FUNCTIONS: dict[str, tuple[Formula, float, float]] = {
    "Acos": (np.arccos, -1, 1),
    "Acosh": (np.arccosh, 1, 20),
    "Asin": (np.arcsin, -1, 1),
    "Asinh": (np.arcsinh, -20, 20),
    "Atan": (np.arctan, -10, 10),
    "Atanh": (np.arctanh, -0.98, 0.98),
    "Cos": (np.cos, -20, 20),
    "Cosh": (np.cosh, -4, 4),
    "Exp": (np.exp, -4, 4),
    "Expm1": (np.expm1, -2, 2),
    "Log": (np.log, 0.01, 10),
    "Log1p": (np.log1p, -0.9, 4),
    "Mish": (lambda x: x * np.tanh(np.logaddexp(0, x)), -6, 6),
    "Reciprocal": (np.reciprocal, -4, -0.125),
    "Sigmoid": (sigmoid, -8, 8),
    "Sin": (np.sin, -20, 20),
    "Sinh": (np.sinh, -4, 4),
    "Softplus": (lambda x: np.logaddexp(0, x), -8, 8),
    "Softsign": (lambda x: x / (1 + np.abs(x)), -8, 8),
    "Sqrt": (np.sqrt, 0, 100),
    "Tan": (np.tan, -1.5, 1.5),
    "Tanh": (np.tanh, -5, 5),
}


@recipe(*_FUNCTIONS)
def function(b: Builder) -> None:
    formula, low, high = _FUNCTIONS[b.op_type]
    # The second range is a sliver near zero, where only relative accuracy is of any use.
    for scale in (1, 1 / 256) if low < 0 < high else (1,):
        x = b.data(*SHAPE, low=low * scale, high=high * scale)
        b.node([x], formula(wide(x)))


@recipe("Erf")
def error_function(b: Builder) -> None:
    x = b.data(*SHAPE, low=-3, high=3)
    if is_integer(b.dtype):
        x = np.where(np.abs(x) == 3, 4 * x, x)  # far enough out to be 1 in every precision
    b.node([x], erf(wide(x)))


_EXACT: dict[str, Formula] = {
    "Abs": np.abs,
    "BitwiseNot": np.invert,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.rint,
    "Sign": np.sign,
}


@recipe(*_EXACT)
def exact_function(b: Builder) -> None:
    x = b.spanning(*SHAPE)
    x.flat[0] = 0
    if is_float(b.dtype):
        x.flat[1:9] = [0.5, 1.5, 2.5, -0.5, -1.5, -2.5, np.inf, -np.inf]
    b.exact([x], _EXACT[b.op_type](wide(x)))


def _hard_sigmoid(x: Array, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.clip(single(alpha) * x + beta, 0, 1)


def _leaky_relu(x: Array, alpha: float = 0.01) -> Array:
    return np.where(x < 0, single(alpha) * x, x)


# The formula, whose keywords have the spec's defaults, and other values for them.
_ACTIVATIONS: dict[str, tuple[Formula, dict[str, Any]]] = {
    "Celu": (lambda x, alpha=1: np.where(x > 0, x, alpha * np.expm1(x / alpha)), {"alpha": 1.5}),
    "Elu": (lambda x, alpha=1: np.where(x > 0, x, alpha * np.expm1(x)), {"alpha": 1.5}),
    "Gelu": (gelu, {"approximate": "tanh"}),
    "HardSigmoid": (_hard_sigmoid, {"alpha": 0.375, "beta": 0.25}),
    "LeakyRelu": (_leaky_relu, {"alpha": 1.25}),
    "Swish": (lambda x, alpha=1: x * sigmoid(alpha * x), {"alpha": 0.75}),
    "ThresholdedRelu": (lambda x, alpha=1: np.where(x > alpha, x, 0), {"alpha": -0.5}),
}


@recipe(*_ACTIVATIONS)
def activation(b: Builder) -> None:
    formula, others = _ACTIVATIONS[b.op_type]
    for attributes in ({}, others):
        x = b.data(*SHAPE)
        x.flat[:3] = [0, 1, -0.5]
        b.node([x], formula(wide(x), **attributes), **attributes)


@recipe("GeGLU", "SwiGLU")
def gated_activation(b: Builder) -> None:
    formula, others = _ACTIVATIONS["Gelu" if b.op_type == "GeGLU" else "Swish"]
    for attributes in ({}, others):
        gate, x = b.data(*SHAPE), b.data(*SHAPE)
        b.node([gate, x], formula(wide(gate), **attributes) * wide(x), **attributes)


@recipe("HardSwish")
def hard_swish(b: Builder) -> None:
    x = b.data(*SHAPE)
    # The spec's function body holds 1/6 in a float attribute.
    b.node([x], wide(x) * np.clip(wide(x) / 6 + 0.5, 0, 1), computed_in=np.float32)


@recipe("Selu")
def selu(b: Builder) -> None:
    def formula(x: Array, alpha: float, gamma: float) -> Array:
        return single(gamma) * np.where(x > 0, x, single(alpha) * np.expm1(x))

    x = b.data(*SHAPE)
    defaults = (1.6732, 1.0507) if b.version < 6 else (1.67326319217681884765625, 1.05070102214813232421875)
    b.node([x], formula(wide(x), *defaults))
    b.node([x], formula(wide(x), 2.5, 0.75), alpha=2.5, gamma=0.75)


@recipe("Shrink")
def shrink(b: Builder) -> None:
    x = b.data(*SHAPE, low=-9, high=9)
    v = x.astype(np.float64)
    b.exact([x], np.where(np.abs(v) > 0.5, v, 0))
    b.node([x], np.where(np.abs(v) > 3, v - 2 * np.sign(v), 0), lambd=3, bias=2)


@recipe("PRelu")
def prelu(b: Builder) -> None:
    bound = 4 if is_float(b.dtype) else math.isqrt(limits(b.dtype)[1])
    # Before opset 7 there is no broadcasting: one slope, or one for each channel.
    for shape, aligned in [((1,), (1,)), ((5,) if b.version < 7 else (5, 1), (5, 1))]:
        x, slope = b.data(*SHAPE, low=-bound, high=bound), b.data(*shape, low=-bound, high=bound)
        b.exact([x, slope], np.where(wide(x) < 0, wide(x) * wide(slope).reshape(aligned), wide(x)))


@recipe("Clip")
def clip(b: Builder) -> None:
    x = b.spanning(*SHAPE) if b.version >= 11 else convert(b.data(*SHAPE).astype(np.float32), b.dtype)
    low, high = (convert(bound, b.dtype) for bound in np.sort(wide(x), None)[[30, 70]])
    b.exact([x], np.clip(wide(x), wide(low), wide(high)), min=low, max=high)
    b.exact([x], np.maximum(wide(x), wide(low)), min=low)
    b.exact([x], np.minimum(wide(x), wide(high)), max=high)


@recipe("IsNaN", "IsInf")
def classify(b: Builder) -> None:
    x = convert(b.rng.choice([np.nan, np.inf, -np.inf, 0, -2, limits(b.dtype)[1]], SHAPE), b.dtype)
    if b.op_type == "IsNaN":
        b.exact([x], np.isnan(wide(x)))
    else:
        b.exact([x], np.isinf(wide(x)))
        b.exact([x], wide(x) == np.inf, detect_negative=0)
        b.exact([x], wide(x) == -np.inf, detect_positive=0)


def _pairs(
    b: Builder, left: Callable[..., Array], right: Callable[..., Array]
) -> Iterator[tuple[list[Array], Array, Array, dict[str, int]]]:
    """Two inputs, the same widened and aligned for NumPy, and the attributes that ask for that alignment."""
    forms: list[tuple[tuple[int, ...], tuple[int, ...], dict[str, int]]] = [(SHAPE, SHAPE, {})]
    if b.has("broadcast"):
        forms += [(SHAPE, (5, 7), {"broadcast": 1}), ((3, 5, 5), (5,), {"broadcast": 1, "axis": 1})]
    else:
        forms += [((3, 1, 7), (5, 1), {})]
    for left_shape, right_shape, attributes in forms:
        x, y = left(*left_shape), right(*right_shape)
        yield [x, y], wide(x), wide(y)[:, None] if "axis" in attributes else wide(y), attributes


def _nonzero(b: Builder, *shape: int) -> Array:
    """Divisors. They are never -1 either, by which the lowest integer has no quotient."""
    bound = 4 if is_float(b.dtype) else math.isqrt(limits(b.dtype)[1])
    y = b.data(*shape, low=-bound, high=bound)
    y[np.abs(wide(y)) <= 1] = 3
    return y


@recipe("Add", "Sub", "Mul")
def arithmetic(b: Builder) -> None:
    """Integers are as large as they can be without overflow, which the spec leaves open."""
    low, high = (-100, 100) if is_float(b.dtype) else limits(b.dtype)
    bound = math.isqrt(high) if b.op_type == "Mul" else high // 2
    left = right = functools.partial(b.data, low=-bound, high=bound)
    if b.op_type == "Sub" and low == 0:
        left = functools.partial(b.data, low=bound, high=high)
    formulas: dict[str, Formula] = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
    for inputs, x, y, attributes in _pairs(b, left, right):
        b.exact(inputs, formulas[b.op_type](x, y), **attributes)


@recipe("Div")
def divide(b: Builder) -> None:
    for inputs, x, y, attributes in _pairs(b, b.spanning, functools.partial(_nonzero, b)):
        b.exact(inputs, x / y if is_float(b.dtype) else truncated_quotient(x, y), **attributes)


@recipe("Mod")
def modulo(b: Builder) -> None:
    for inputs, x, y, _ in _pairs(b, b.spanning, functools.partial(_nonzero, b)):
        b.exact(inputs, np.fmod(x, y), fmod=1)
        if is_integer(b.dtype) or b.version >= 28:
            b.node(inputs, np.mod(x, y))


@recipe("Pow")
def power(b: Builder) -> None:
    exponent = b.dtype_of("T1")
    if is_float(b.dtype) and is_float(exponent):
        bases = functools.partial(b.data, low=0.25, high=3)
        for inputs, x, y, attributes in _pairs(b, bases, functools.partial(b.data, low=-2, high=2, of="T1")):
            b.node(inputs, x**y, **attributes)
    # Whole exponents, which a negative base allows. An int64 cube needs more bits than a double has.
    bound = 4 if is_float(b.dtype) else 2**20 if b.dtype == np.int64 and is_integer(exponent) else 200
    x, y = b.data(*SHAPE, low=-bound, high=bound), b.rng.integers(0, 4, SHAPE)
    b.node([x, y], wide(x) ** y)


_COMPARISONS: dict[str, Formula] = {
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}


@recipe(*_COMPARISONS)
def comparison(b: Builder) -> None:
    # Few values, so that many pairs are equal; among them neighbours that differ in the last bit alone.
    pool = b.spanning(6)
    if b.dtype not in (STRING, np.bool_):
        bits = pool.view(f"u{b.dtype.itemsize}")
        bits[:2] = bits[2:4] ^ 1
    if is_float(b.dtype):
        pool[5] = np.nan

    def draw(*shape: int) -> Array:
        return b.rng.choice(pool, shape)

    for inputs, x, y, attributes in _pairs(b, draw, draw):
        b.exact(inputs, _COMPARISONS[b.op_type](x, y), **attributes)


@recipe("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
def bitwise(b: Builder) -> None:
    formula = getattr(np, "bitwise_" + b.op_type.removeprefix("Bitwise").lower())
    for inputs, x, y, attributes in _pairs(b, b.spanning, b.spanning):
        b.exact(inputs, formula(x, y), **attributes)


@recipe("BitShift")
def bit_shift(b: Builder) -> None:
    width = bit_width(b.dtype)
    low, high = (-2, width + 2) if b.version >= 28 else (0, width - 1)
    for inputs, x, y, _ in _pairs(b, b.spanning, functools.partial(b.data, low=low, high=high)):
        inside = (y >= 0) & (y < width)
        b.exact(inputs, np.where(inside, x << y.clip(0, width - 1), 0), direction="LEFT")
        b.exact(
            inputs, np.where(inside, x >> y.clip(0, width - 1), -(x < 0).astype(x.dtype)), direction="RIGHT"
        )


@recipe("Max", "Min", "Sum", "Mean")
def variadic(b: Builder) -> None:
    inputs = [b.spanning(*shape) for shape in ([SHAPE] * 3 if b.version < 8 else [(3, 1, 7), SHAPE, (5, 1)])]
    stacked = np.stack(np.broadcast_arrays(*map(wide, inputs)))
    # A sum may be rounded after each of its two additions.
    b.node(inputs, getattr(np, b.op_type.lower())(stacked, 0), slack=2 if b.op_type in ("Sum", "Mean") else 0)
    b.exact(inputs[:1], inputs[0])


@recipe("Where")
def where(b: Builder) -> None:
    condition, x, y = b.rng.random((5, 7)) < 0.5, b.spanning(*SHAPE, of="T"), b.spanning(3, 1, 7, of="T")
    b.exact([condition, x, y], np.where(condition, x, y))
