"""Each operator of the random graphs in float64, with the error that it inherits and the error that it adds.

A rule takes the result's `Rounding`, then the inputs, then the attributes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._matrix.dtypes import Array, is_float, limits, wide
from .._matrix.formulas import casts, indexing, scalar, windows
from .._matrix.formulas.reductions import reduce
from .rounding import Bounded, Rounding, Unsuitable, monotone, rounding

Rule: TypeAlias = Callable[..., Bounded]
Formula: TypeAlias = Callable[..., Any]

RULES: dict[str, Rule] = {}

# Winograd's algorithm may take a convolution this wide, and errs as much as a sum this long.
_WINOGRAD_CHANNELS, _WINOGRAD_TERMS = 8, 1024


def rule(op_type: str) -> Callable[[Rule], Rule]:
    return lambda function: RULES.setdefault(op_type, function)


def _register(make: Callable[..., Bounded], table: dict[str, Any]) -> None:
    RULES.update({op_type: functools.partial(make, entry) for op_type, entry in table.items()})


def _exact(x: Bounded) -> Array:
    if x.error is not None:
        raise Unsuitable
    return x.value


def _number(value: float) -> Bounded:
    return Bounded(np.asarray(value, np.float64))


def _rising(formula: Formula, _: Rounding, *inputs: Bounded, **attributes: Any) -> Bounded:
    return monotone(functools.partial(formula, **attributes), *inputs)


def _moving(formula: Formula, _: Rounding, x: Bounded, *others: Bounded, **attributes: Any) -> Bounded:
    """The first input's elements, rearranged."""
    how = [_exact(other) for other in others]
    error = None if x.error is None else formula(x.error, *how, **attributes)
    return Bounded(formula(x.value, *how, **attributes), error)


def _reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    return x.reshape([x.shape[axis] if not (size or allowzero) else size for axis, size in enumerate(shape)])


def _max_pool(x: Array, **window: Any) -> Array:
    return np.asarray(windows.max_pool(_image(x, **window), **window)[0])


def _extreme(op_type: str) -> Formula:
    def formula(x: Array, axes: Array, keepdims: int) -> Array:
        if not all(x.shape[axis] for axis in axes):
            raise Unsuitable
        return reduce(op_type, x, axes.tolist(), keepdims)

    return formula


def _image(x: Array, kernel_shape: Sequence[int], pads: Sequence[int] | None = None, **window: Any) -> Array:
    """`x`, if it has pixels and a window fits."""
    axes = windows.slide(x.shape[2:], kernel_shape, window.get("strides"), window.get("dilations"), pads)
    if not math.prod(x.shape[1:]) or min(axis.count for axis in axes) < 1:
        raise Unsuitable
    return x


_register(
    _rising,
    {
        "Identity": lambda x: x,
        "Relu": lambda x: np.maximum(x, 0),
        "Max": np.maximum,
        "Min": np.minimum,
        "Clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
        "Floor": np.floor,
        "Round": np.rint,
        "Sign": np.sign,
        "Concat": lambda *parts, axis: np.concatenate(parts, axis),
        "Pad": indexing.pad,
        "MaxPool": _max_pool,
        "ReduceMax": _extreme("ReduceMax"),
        "ReduceMin": _extreme("ReduceMin"),
    },
)
_register(
    _moving,
    {
        "Transpose": lambda x, perm: x.transpose(perm),
        "Reshape": _reshape,
        "Flatten": lambda x, axis: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
        "Squeeze": lambda x, axes: x.squeeze(tuple(axes)),
        "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
        "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
        "Slice": indexing.strided_slice,
        "Gather": lambda x, indices, axis=0: _gather(x, indices, axis),
    },
)


def _gather(x: Array, indices: Array, axis: int) -> Array:
    if np.any((indices < -x.shape[axis]) | (indices >= x.shape[axis])):  # NumPy lets these by if x is empty.
        raise Unsuitable
    return np.asarray(x.take(indices, axis))


@rule("Shape")
def _shape(_: Rounding, x: Bounded, start: int = 0, end: int | None = None) -> Bounded:
    return Bounded(np.array(x.value.shape[start:end], np.int64))


@rule("Range")
def _range(_: Rounding, *bounds: Bounded) -> Bounded:
    return Bounded(np.arange(*(int(_exact(bound)) for bound in bounds)))


@rule("ArgMax")
def _arg_max(_: Rounding, x: Bounded, axis: int, select_last_index: int) -> Bounded:
    values = np.flip(_exact(x), axis) if select_last_index else _exact(x)
    first = values.argmax(axis, keepdims=True)
    return Bounded(values.shape[axis] - 1 - first if select_last_index else first)


def _signed(formula: Formula, r: Rounding, x: Bounded) -> Bounded:
    result = Bounded(formula(x.value), x.error)
    return result if r.is_float else r.wrapped(result)


_register(_signed, {"Neg": np.negative, "Abs": np.abs})


def _inherited(error: Callable[[], Any], *inputs: Bounded) -> Any:
    return None if all(x.error is None for x in inputs) else error()


@rule("Add")
def _add(r: Rounding, a: Bounded, b: Bounded, formula: Formula = np.add) -> Bounded:
    error = _inherited(lambda: a.slack + b.slack, a, b)
    return r.arithmetic(Bounded(formula(a.value, b.value), error), np.abs(a.value) + np.abs(b.value))


_subtract = RULES["Sub"] = functools.partial(_add, formula=np.subtract)


@rule("Mul")
def _multiply(r: Rounding, a: Bounded, b: Bounded) -> Bounded:
    value = a.value * b.value
    error = _inherited(lambda: a.slack * b.size + np.abs(a.value) * b.slack, a, b)
    return r.arithmetic(Bounded(value, error), np.abs(value))


@rule("Div")
def _divide(r: Rounding, a: Bounded, b: Bounded) -> Bounded:
    if not b.value.all():
        raise Unsuitable
    value = a.value / b.value if r.is_float else scalar.truncated_quotient(a.value, b.value)
    least = np.maximum(np.abs(b.value) - b.slack, 0)
    error = _inherited(lambda: (a.slack + np.abs(value) * b.slack) / least, a, b)
    return r.arithmetic(Bounded(value, error), np.abs(value))


@rule("Pow")
def _power(r: Rounding, x: Bounded, exponent: Bounded) -> Bounded:
    """For exponents that are whole and positive."""
    power = _exact(exponent)
    if np.any(power % 1) or np.any(power < 1):
        raise Unsuitable
    value, error = x.value**power, power * x.size ** (power - 1) * x.slack
    return r.blurred(Bounded(value, error), np.abs(value), r.of_function)


@rule("Sqrt")
def _root(r: Rounding, x: Bounded) -> Bounded:
    y = monotone(np.sqrt, x)
    return r.arithmetic(y, y.value)


@rule("Reciprocal")
def _reciprocal(r: Rounding, x: Bounded) -> Bounded:
    return _divide(r, _number(1), x)


def _smooth(entry: tuple[Formula, float], r: Rounding, x: Bounded, **attributes: Any) -> Bounded:
    """A rising function. One with a `floor` is usually computed to an absolute accuracy, of that scale."""
    formula, floor = entry
    y = monotone(functools.partial(formula, **{k: scalar.single(v) for k, v in attributes.items()}), x)
    return r.blurred(y, np.abs(y.value) + floor, r.of_function)


_register(
    _smooth,
    {
        "Sigmoid": (scalar.sigmoid, 0.5),
        "Tanh": (np.tanh, 0.5),
        "Erf": (scalar.erf, 0.5),
        "Softplus": (lambda x: np.logaddexp(0, x), 0.5),
        "Elu": (lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x), 0.5),
        "HardSigmoid": (lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), 0.5),
        "LeakyRelu": (lambda x, alpha: np.where(x < 0, alpha * x, x), 0),
    },
)


@rule("Exp")
def _exp(r: Rounding, x: Bounded) -> Bounded:
    """Engines scale the argument to another base, and clamp it above where the result is subnormal."""
    y = monotone(np.exp, r.blurred(x, np.abs(x.value), 2 * r.roundoff))
    return r.blurred(y, y.value + 1e-30, r.of_function)


def _gated(formula: Formula, r: Rounding, x: Bounded, **attributes: Any) -> Bounded:
    """`x` times a gate from 0 to 1. No slope is steeper than HardSwish's."""
    return r.blurred(Bounded(formula(x.value, **attributes), 1.5 * x.slack), np.abs(x.value), r.of_function)


RULES["Gelu"] = functools.partial(_gated, scalar.gelu)


@rule("HardSwish")
def _hard_swish(r: Rounding, x: Bounded) -> Bounded:
    """The spec's text has a slope of 1/6, and its function body the nearest float32."""
    y = _gated(lambda each: each * np.clip(each / 6 + 0.5, 0, 1), r, x)
    return r.blurred(y, np.abs(x.value), 2.0**-25)


def _comparison(formula: Formula, _: Rounding, a: Bounded, b: Bounded) -> Bounded:
    slack = a.slack + b.slack
    is_open = _inherited(lambda: 1.0 * ((slack > 0) & (np.abs(a.value - b.value) <= slack)), a, b)
    return Bounded(formula(a.value, b.value), is_open)


_register(_comparison, {"Less": np.less, "Equal": np.equal, "GreaterOrEqual": np.greater_equal})


@rule("IsNaN")
def _is_nan(_: Rounding, x: Bounded) -> Bounded:
    return Bounded(np.isnan(x.value), _inherited(lambda: 1.0 * np.isinf(x.slack), x))


@rule("Where")
def _where(_: Rounding, condition: Bounded, a: Bounded, b: Bounded) -> Bounded:
    error = _inherited(lambda: np.where(condition.value, a.slack, b.slack), condition, a, b)
    if condition.error is not None:
        error = np.where(condition.error > 0, np.abs(a.value - b.value) + a.slack + b.slack, error)
    return Bounded(np.where(condition.value, a.value, b.value), error)


@rule("Cast")
def _cast(r: Rounding, x: Bounded, to: int) -> Bounded:
    if r.dtype == np.bool_:
        return _comparison(np.not_equal, r, x, _number(0))
    if not r.is_float and is_float(x.value.dtype):
        low, high = limits(r.dtype)
        if not np.all((x.moved(-1) > low - 1) & (x.moved(1) < high + 1)):
            raise Unsuitable
        whole = monotone(np.trunc, x)
        return Bounded(r.rounded(whole.value), whole.error)
    if not r.is_float:
        return Bounded(wide(casts.cast(_exact(x), r.dtype)))
    if r.strict or (x.error is None and np.array_equal(r.rounded(x.value), x.value)):
        return monotone(lambda array: wide(casts.cast(array, r.dtype)), x)
    return r.blurred(Bounded(x.value * 1.0, x.error), np.abs(x.value * 1.0), r.epsilon)


@rule("QuantizeLinear")
def _quantize(r: Rounding, x: Bounded, scale: Bounded, zero: Bounded) -> Bounded:
    steps = Bounded(x.value / _exact(scale), _inherited(lambda: x.slack / scale.value, x))
    if x.error is not None or np.any(np.frexp(scale.value)[0] != 0.5):  # Else a tie is a tie for everyone.
        steps = Bounded(steps.value, steps.slack + 2.0**-21 * (steps.size + np.abs(zero.value)))
    codes = monotone(lambda each: np.clip(np.rint(each) + _exact(zero), *limits(r.dtype)), steps)
    return Bounded(codes.value.astype(np.int64), codes.error)


@rule("DequantizeLinear")
def _dequantize(r: Rounding, x: Bounded, scale: Bounded, zero: Bounded, axis: int = 1) -> Bounded:
    shape = [-1] + [1] * (x.value.ndim - 1 - axis) if scale.value.ndim else []
    if shape and not (
        0 <= axis < x.value.ndim and len(scale.value) == len(zero.value) == x.value.shape[axis]
    ):
        raise Unsuitable
    step, origin = _exact(scale).reshape(shape), _exact(zero).reshape(shape)
    y = Bounded((x.value - origin) * step, x.slack * step)
    return r.blurred(y, (np.abs(x.value) + np.abs(origin)) * step, r.of_arithmetic)


def _are_multiples(step: float, *inputs: Bounded) -> bool:
    return not any(np.any(x.value % step) for x in inputs)


def _linear(r: Rounding, formula: Formula, x: Bounded, terms: int, may_be_exact: bool = True) -> Bounded:
    """A sum of the elements of `x`, with weights that are not negative."""
    y = Bounded(formula(x.value), None if x.error is None else formula(x.error))
    size = formula(np.abs(x.value))
    y = r.sum(y, size, terms, lambda: may_be_exact and _are_multiples(1, x))
    return r.blurred(y, size, r.narrow_sum(terms)) if r.narrow_sum(terms) else y


def _product(r: Rounding, formula: Formula, a: Bounded, b: Bounded, terms: int, step: float) -> Bounded:
    size = formula(np.abs(a.value), np.abs(b.value))
    error = _inherited(lambda: np.abs(formula(a.size, b.size) - size), a, b)
    return r.sum(Bounded(formula(a.value, b.value), error), size, terms, lambda: _are_multiples(step, a, b))


@rule("ReduceSum")
def _reduce_sum(r: Rounding, x: Bounded, axes: Bounded, keepdims: int = 1) -> Bounded:
    over = tuple(_exact(axes).tolist())
    terms = math.prod(x.value.shape[axis] for axis in over)
    return _linear(r, lambda array: array.sum(over, keepdims=bool(keepdims)), x, terms)


@rule("ReduceMean")
def _reduce_mean(r: Rounding, x: Bounded, axes: Bounded, keepdims: int = 1) -> Bounded:
    over = tuple(_exact(axes).tolist())
    terms = math.prod(x.value.shape[axis] for axis in over)
    if not (terms and r.is_float):
        raise Unsuitable
    return _linear(r, lambda array: array.mean(over, keepdims=bool(keepdims)), x, terms, may_be_exact=False)


@rule("GlobalAveragePool")
def _global_average(r: Rounding, x: Bounded) -> Bounded:
    if x.value.ndim < 3:
        raise Unsuitable
    return _reduce_mean(r, x, Bounded(np.arange(2, x.value.ndim)))


@rule("AveragePool")
def _average_pool(r: Rounding, x: Bounded, **window: Any) -> Bounded:
    _image(x.value, **window)
    terms = math.prod(window["kernel_shape"])
    divides_exactly = terms.bit_count() == 1 and not any(window.get("pads", ()))
    return _linear(r, functools.partial(windows.average_pool, **window), x, terms, divides_exactly)


@rule("CumSum")
def _cumulative_sum(r: Rounding, x: Bounded, axis: Bounded) -> Bounded:
    along = int(_exact(axis))
    return _linear(r, lambda array: array.cumsum(along), x, x.value.shape[along])


@rule("MatMul")
def _matmul(r: Rounding, a: Bounded, b: Bounded) -> Bounded:
    return _product(r, np.matmul, a, b, a.value.shape[-1], step=1 / 64)


@rule("Gemm")
def _gemm(
    r: Rounding, a: Bounded, b: Bounded, c: Bounded, alpha: float, beta: float, **transposed: int
) -> Bounded:
    r = rounding(r.dtype, False)
    a, b = (
        RULES["Transpose"](r, x, perm=(1, 0) if transposed[key] else (0, 1))
        for x, key in ((a, "transA"), (b, "transB"))
    )
    product = _multiply(r, _matmul(r, a, b), _number(scalar.single(alpha)))
    np.broadcast_to(c.value, product.value.shape)
    return _add(r, product, _multiply(r, c, _number(scalar.single(beta))))


def _by_channel(vector: Bounded, x: Bounded) -> Bounded:
    if vector.value.shape != x.value.shape[1:2]:
        raise Unsuitable
    shape = [-1] + [1] * (x.value.ndim - 2)
    return monotone(lambda array: array.reshape(shape), vector)


@rule("Conv")
def _conv(r: Rounding, x: Bounded, w: Bounded, bias: Bounded | None = None, **window: Any) -> Bounded:
    filters, channels, *kernel = w.value.shape
    group = window.get("group", 1)
    if (
        x.value.shape[1] != channels * group
        or filters % group
        or window.get("kernel_shape", kernel) != kernel
    ):
        raise Unsuitable
    _image(x.value, **window | {"kernel_shape": kernel})
    is_wide = channels >= _WINOGRAD_CHANNELS and min(kernel) >= 3
    terms = max(channels * math.prod(kernel), _WINOGRAD_TERMS * is_wide)
    y = _product(r, functools.partial(windows.conv, **window), x, w, terms, step=1)
    if bias is None:
        return y
    # The bias may be the first term, and then every other is rounded at its size.
    bias = _by_channel(bias, y)
    total = Bounded(y.value + bias.value, _inherited(lambda: y.slack + bias.slack, y, bias))
    return r.sum(total, np.abs(y.value) + np.abs(bias.value), terms, lambda: _are_multiples(1, bias))


@rule("Softmax")
def _softmax(r: Rounding, x: Bounded, axis: int = -1) -> Bounded:
    shifted = x.value - x.value.max(axis, keepdims=True, initial=-np.inf)
    slack = np.where(np.isfinite(shifted), x.slack - (4 * r.roundoff + r.narrow_sum(1)) * shifted, 0)
    low, middle, high = np.exp(shifted - slack), np.exp(shifted), np.exp(shifted + slack)
    value = middle / middle.sum(axis, keepdims=True)
    most, least = high / low.sum(axis, keepdims=True), low / high.sum(axis, keepdims=True)
    y = Bounded(value, np.maximum(np.fmin(most, 1) - value, value - np.fmax(least, 0)))
    terms = x.value.shape[axis]
    return r.blurred(y, value + 1e-30, r.of_function + terms * r.roundoff + r.narrow_sum(terms))


def _normalized(r: Rounding, deviation: Bounded, variance: Bounded, epsilon: float) -> Bounded:
    return _divide(r, deviation, _root(r, _add(r, variance, _number(scalar.single(epsilon)))))


@rule("BatchNormalization")
def _batch_normalization(r: Rounding, x: Bounded, *vectors: Bounded, epsilon: float) -> Bounded:
    r = rounding(r.dtype, False)
    scale, bias, mean, variance = (_by_channel(vector, x) for vector in vectors)
    return _add(r, _multiply(r, _normalized(r, _subtract(r, x, mean), variance, epsilon), scale), bias)


@rule("LayerNormalization")
def _layer_normalization(r: Rounding, x: Bounded, scale: Bounded, bias: Bounded, epsilon: float) -> Bounded:
    """Over the last axis. Its statistics are in float32 whatever the dtype, as `stash_type` has it."""
    if not scale.value.shape == bias.value.shape == x.value.shape[-1:]:
        raise Unsuitable
    single, r, last = rounding(np.dtype(np.float32), False), rounding(r.dtype, False), Bounded(np.array([-1]))
    deviation = _subtract(single, x, _reduce_mean(single, x, last))
    variance = _reduce_mean(single, _multiply(single, deviation, deviation), last)
    return _add(r, _multiply(r, _normalized(single, deviation, variance, epsilon), scale), bias)
