"""The steps by which a random graph grows. Each adds a few nodes to a value, or raises Unsuitable."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .drawing import DTYPES, RandomGraph
from .rounding import Unsuitable
from .traced import Value

Step: TypeAlias = Callable[[RandomGraph, Value], Value]

STEPS: list[Step] = []


def step(weight: int) -> Callable[[Step], Step]:
    def register(function: Step) -> Step:
        STEPS.extend([function] * weight)
        return function

    return register


@step(3)
def exact_function(g: RandomGraph, x: Value) -> Value:
    return g.add(g.choose(["Neg", "Abs", "Relu", "Identity"]), x)


@step(1)
def stepwise_function(g: RandomGraph, x: Value) -> Value:
    return g.add(g.choose(["Floor", "Round", "Sign"]), x)


@step(4)
def activation(g: RandomGraph, x: Value) -> Value:
    match g.choose(["Relu"] * 4 + ["Clip", "Clip", "silu", "sloped", "smooth", "smooth", "gated"]):
        case "Clip":
            return g.clip(x, g.usually(0, 1, -1 if x.dtype.kind != "u" else 2), g.usually(6, 2))
        case "silu":
            return g.binary("Mul", x, g.add("Sigmoid", x))
        case "sloped":
            return g.add(g.choose(["LeakyRelu", "LeakyRelu", "Elu"]), x, alpha=g.choose([0.01, 0.2, 1.5]))
        case "smooth":
            return g.add(g.choose(["Sigmoid", "Tanh", "Erf", "Softplus", "Exp"]), x)
        case "gated" if g.opset >= 20 and g.chance(0.6):
            return g.add("Gelu", x, approximate=g.choose(["none", "tanh"]))
        case "gated":
            return g.add("HardSwish", x)
    return g.add("Relu", x)


@step(7)
def arithmetic(g: RandomGraph, x: Value) -> Value:
    op_type = g.choose(["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"])
    return g.add(op_type, *[x, g.partner(x)][:: g.choose([1, -1])])


@step(1)
def divide(g: RandomGraph, x: Value) -> Value:
    return g.binary("Div", x, g.choose([1, 2, 3, 4]))


@step(2)
def select(g: RandomGraph, x: Value) -> Value:
    condition = g.add(g.choose(["Less", "Equal", "GreaterOrEqual"]), x, g.partner(x))
    return g.add("Where", condition, g.partner(x), x)


@step(2)
def cast(g: RandomGraph, x: Value) -> Value:
    y = g.cast(x, g.choose([*dict.fromkeys(DTYPES), np.bool_]))
    return g.cast(y, x.dtype) if g.chance(0.5) else y


@step(1)
def quantized(g: RandomGraph, x: Value) -> Value:
    """Through bytes and back."""
    if x.dtype != np.float32:
        raise Unsuitable
    dtype, zero = g.choose([(np.uint8, 128), (np.uint8, 0), (np.uint8, 77), (np.int8, 0), (np.int8, -20)])
    grid = g.constant(g.choose([1 / 16, 0.03, 0.2, 1]), x.dtype), g.constant(zero, dtype)
    return g.add("DequantizeLinear", g.add("QuantizeLinear", x, *grid), *grid)


@step(3)
def transpose(g: RandomGraph, x: Value) -> Value:
    if x.rank < 2:
        raise Unsuitable
    return g.add("Transpose", x, perm=g.rng.permutation(x.rank).tolist())


@step(2)
def merge_axes(g: RandomGraph, x: Value) -> Value:
    axis, dims = g.choose(range(x.rank - 1)), [g.dim(x, each) for each in range(x.rank)]
    dims[axis : axis + 2] = [g.add("Mul", *dims[axis : axis + 2])]
    return g.reshape(x, dims)


@step(2)
def split_axis(g: RandomGraph, x: Value) -> Value:
    axis = g.axis(x) % x.rank
    if any(shape[axis] % 2 for shape in x.shapes):
        raise Unsuitable
    dims, two = [g.dim(x, each) for each in range(x.rank)], g.constant([2])
    dims[axis : axis + 1] = [two, g.add("Div", dims[axis], two)][:: g.choose([1, -1])]
    return g.reshape(x, dims)


@step(1)
def flatten(g: RandomGraph, x: Value) -> Value:
    return g.add("Flatten", x, axis=g.axis(x))


@step(2)
def broadcast(g: RandomGraph, x: Value) -> Value:
    axis, other = g.choose(range(-x.rank - 1, 0)), g.any_value()
    shape = g.add("Concat", g.dim(other, g.axis(other)), g.constant([1] * (-axis - 1)), axis=0)
    return g.add("Expand", g.add("Unsqueeze", x, g.constant([axis])), shape)


@step(3)
def strided_slice(g: RandomGraph, x: Value) -> Value:
    axis, stride = g.axis(x), g.choose([1, 1, 2, -1, -2])
    start = g.constant([g.choose([0, 1, -2] if stride > 0 else [-1, 2])])
    end = g.constant([g.choose([2**62, -1, 3] if stride > 0 else [-(2**62), 0])])
    if stride > 0 and g.chance(0.3):
        end = g.dim(g.inputs[0], g.axis(g.inputs[0]))
    return g.add("Slice", x, start, end, g.constant([axis]), g.constant([stride]))


@step(2)
def concat(g: RandomGraph, x: Value) -> Value:
    return g.add("Concat", x, g.any_value(x.dtype), axis=g.axis(x))


@step(1)
def pad(g: RandomGraph, x: Value) -> Value:
    return g.add("Pad", x, g.constant(g.rng.integers(0, 3, 2)), g.weights((), x), g.constant([g.axis(x)]))


@step(1)
def gather(g: RandomGraph, x: Value) -> Value:
    axis = g.axis(x)
    size = min(shape[axis] for shape in x.shapes)
    indices = [g.choose(range(-size, size)) for _ in range(3)]
    return g.add("Gather", x, g.constant(indices if g.chance(0.5) else indices[0]), axis=axis)


@step(1)
def positions(g: RandomGraph, x: Value) -> Value:
    """Adds each element's position along the last axis, as position ids and causal masks do."""
    size = g.add("Squeeze", g.dim(x, g.choose(range(x.rank)[-1:])), g.constant([0]))
    return g.add("Add", x, g.cast(g.add("Range", g.constant(0), size, g.constant(1)), x.dtype))


@step(3)
def reduction(g: RandomGraph, x: Value) -> Value:
    axes = sorted({g.axis(x) % x.rank - x.rank for _ in range(g.choose([1, 1, 2]))})
    op_type = g.choose(["ReduceSum", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"])
    return g.add(op_type, x, g.constant(axes), keepdims=g.choose([0, 1]))


@step(1)
def arg_max(g: RandomGraph, x: Value) -> Value:
    return g.add("ArgMax", x, axis=g.axis(x), select_last_index=g.choose([0, 1]))


@step(1)
def cumulative_sum(g: RandomGraph, x: Value) -> Value:
    return g.add("CumSum", x, g.constant(g.axis(x)))


@step(1)
def softmax(g: RandomGraph, x: Value) -> Value:
    return g.add("Softmax", x, axis=g.axis(x))


@step(1)
def layer_normalization(g: RandomGraph, x: Value) -> Value:
    shape = [x.size(g.choose(range(x.rank)[-1:]))]
    epsilon = g.choose([1e-5, 0.25])
    return g.add("LayerNormalization", x, g.weights(shape, x), g.weights(shape, x), epsilon=epsilon)


@step(2)
def batch_normalization(g: RandomGraph, x: Value) -> Value:
    shape = [x.size(g.choose(range(x.rank)[1:2]))]
    variance = g.constant(g.rng.uniform(0.1, 2, shape), x.dtype)
    vectors = [g.weights(shape, x) for _ in range(3)]
    return g.add("BatchNormalization", x, *vectors, variance, epsilon=g.choose([1e-5, 1e-3, 0.25]))


@step(4)
def matmul(g: RandomGraph, x: Value) -> Value:
    last = g.choose(range(x.rank)[-1:])
    if g.chance(0.5):
        return g.add("MatMul", x, g.weights([x.size(last), g.choose([1, 5, 8, 24])], x))
    other = g.any_value(x.dtype)
    return g.add("MatMul", x, g.swapped(other) if other.rank >= 2 and g.chance(0.6) else other)


def _strides(g: RandomGraph, x: Value) -> list[int]:
    if x.rank not in (3, 4):
        raise Unsuitable
    return [g.choose([1, 1, 2])] * (x.rank - 2)


@step(5)
def conv(g: RandomGraph, x: Value) -> Value:
    strides = _strides(g, x)
    group, filters = g.choose([(1, 4), (1, 16), (x.size(1) or 1, x.size(1) or 1)])
    if not x.size(1):
        raise Unsuitable
    return g.conv(x, filters, g.choose([1, 3]), group, strides=strides)


@step(2)
def pool(g: RandomGraph, x: Value) -> Value:
    strides, kernel = _strides(g, x), g.choose([1, 2, 3])
    window: dict[str, Any] = {"kernel_shape": [kernel] * len(strides), "strides": strides}
    window["pads"] = [kernel // 2] * 2 * len(strides)
    if g.chance(0.5):
        return g.add("MaxPool", x, **window)
    return g.add("AveragePool", x, count_include_pad=g.choose([0, 1]), **window)
