"""How random graphs begin: with what optimizers fuse, as exporters spell it, and with near misses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from . import steps
from .drawing import RandomGraph
from .traced import Value

Opening: TypeAlias = Callable[[RandomGraph], Value]

_PLAIN_DIMS: list[tuple[int | str, ...]] = [
    ("n", "m"),
    ("n", "m", 8),
    ("n", 4, "m"),
    ("n", 3, "m", 6),
    ("m", 8),
    ("n", 1),
    ("m",),
    (4, 6),
    (),
]


def plain(g: RandomGraph) -> Value:
    """No pattern: some inputs for the steps to work on."""
    x = g.fed(*g.choose(_PLAIN_DIMS[:5]))
    for _ in range(2):
        g.fed(*g.choose(_PLAIN_DIMS))
    return x


def elementwise_chain(g: RandomGraph) -> Value:
    x = g.fed(*g.choose(_PLAIN_DIMS[:5]))
    g.fed(*g.choose([(1,), ()]))
    for _ in range(g.choose([2, 3, 4])):
        x = g.choose([steps.arithmetic] * 3 + [steps.activation] * 2 + [steps.divide, steps.transpose])(g, x)
    return x


def _gated_half(g: RandomGraph, gate: Value, x: Value) -> Value:
    factors = [gate, x, g.constant(g.usually(0.5, 0.501), x.dtype)]
    first, second, third = (factors[index] for index in g.rng.permutation(3))
    return g.binary("Mul", g.binary("Mul", first, second), third)


def gelu(g: RandomGraph) -> Value:
    x, other = g.fed("n", "m", 8), g.fed("n", "m", 8)
    op_type, by = g.usually(g.choose([("Div", 2**0.5), ("Mul", 0.5**0.5)]), ("Div", 1.4), ("Mul", 2**0.5))
    gate = g.binary(g.usually("Add", "Sub"), g.add("Erf", g.binary(op_type, x, by)), g.usually(1, 2))
    return _gated_half(g, gate, g.usually(x, other))


def gelu_by_tanh(g: RandomGraph) -> Value:
    x, other = g.fed("n", "m", 8), g.fed("n", "m", 8)
    small, large = g.usually(0.044715, -0.04, 0.1), g.usually((2 / np.pi) ** 0.5, 0.7978846, 0.5)
    if g.chance(0.5):
        cube = g.binary("Pow", x, g.usually(3, 2))
        inner = g.binary("Mul", g.binary("Add", g.binary("Mul", cube, small), g.usually(x, other)), large)
    else:
        square = g.binary("Mul", g.binary("Mul", x, small), g.usually(x, other))
        inner = g.binary("Mul", g.binary("Mul", x, large), g.binary("Add", square, g.usually(1, x)))
    return _gated_half(g, g.binary("Add", g.add("Tanh", inner), g.usually(1, 2)), g.usually(x, other))


def gate(g: RandomGraph) -> Value:
    """SiLU, QuickGELU, HardSwish and Mish."""
    x, other = g.fed("n", "m", 8), g.fed("n", "m", 8)
    match g.choose(["sigmoid", "scaled", "hard", "clipped", "mish"]):
        case "sigmoid":
            y = g.add(g.usually("Sigmoid", "Tanh"), x)
        case "scaled":
            y = g.add("Sigmoid", g.binary("Mul", x, g.usually(1.702, 1, -1.702)))
        case "hard":
            y = g.add("HardSigmoid", x, alpha=g.usually(1 / 6, 0.2), beta=g.usually(0.5, 0.6))
        case "clipped":
            y = g.binary("Div", g.clip(g.binary("Add", x, g.usually(3, 2)), 0, g.usually(6, 5)), 6)
        case _:
            y = g.add("Tanh", g.add("Softplus", x))
    return g.binary("Mul", g.usually(x, other), y)


def softmax(g: RandomGraph) -> Value:
    x, axis = g.fed("n", 6, 6), g.choose([-1, -1, -2])

    def over(op_type: str, value: Value) -> Value:
        return g.add(op_type, value, g.constant([g.usually(axis, -1, -2)]), keepdims=1)

    powers = g.add("Exp", g.binary("Sub", x, over(g.usually("ReduceMax", "ReduceMean"), x)))
    return g.binary("Div", g.usually(powers, x), over("ReduceSum", powers))


def rotation(g: RandomGraph) -> Value:
    """The quarter turn of a rotary embedding, on halves or on alternate elements."""

    def sliced(x: Value, start: int, end: int, step: int = 1) -> Value:
        return g.add("Slice", x, *(g.constant([number]) for number in (start, end, axis, step)))

    x, other = g.fed("n", "m", 8, 8), g.fed("n", "m", 8, 8)
    x = g.swapped(x) if g.chance(0.5) else x
    axis, interleaved = g.usually(-1, -2), g.chance(0.4)
    halves = g.usually([(4, 8), (0, 4)], [(0, 4), (4, 8)], [(3, 8), (0, 3)])
    cuts: Any = [(1, 8, 2), (0, 8, 2)] if interleaved else halves
    parts = [sliced(x, *cuts[0]), sliced(g.usually(x, other), *cuts[1])]
    negated = g.usually(0, 1)
    parts[negated] = g.add("Neg", parts[negated])
    if interleaved:
        parts = [g.add("Unsqueeze", part, g.constant([axis])) for part in parts]
    turned = g.reshape(g.add("Concat", *parts, axis=axis), [g.dim(x, 0), g.dim(x, 1), g.constant([8, 8])])
    cosines, sines = g.fed("m", 1, 8), g.weights([8, 8], x)
    return g.binary("Add", g.binary("Mul", x, cosines), g.binary("Mul", turned, sines))


def linear_layers(g: RandomGraph) -> Value:
    """Products with transposes, scales, biases, activations and residuals around them."""
    width = g.choose([4, 8, 17, 48])
    x = residual = g.fed(*g.choose([("m",), ("m",), ("n", "m"), (width,)]), width)
    for _ in range(g.choose([1, 1, 2])):
        if g.chance(0.2):
            x = g.binary(g.choose(["Mul", "Div"]), x, g.choose([0.5, 3, -2]))
        w = g.weights([width, width], x, scale=width**-0.5) if g.chance(0.8) else g.fed(width, width)
        is_square = x.rank == 2 and set(x.shapes) == {(width, width)}
        bias = g.weights(g.usually([width], [], [1, width], [width, 1] if is_square else [1]), x)
        if x.rank == 2 and g.chance(0.4):
            turned = {"transA": int(is_square and g.chance(0.5)), "transB": g.choose([0, 1])}
            x = g.add("Gemm", x, w, bias, alpha=g.usually(1.0, 0.5), beta=g.usually(1.0, 0.0, 2.0), **turned)
        else:
            x = g.swapped(x) if is_square and g.chance(0.5) else x
            x = g.add("MatMul", x, g.swapped(w) if g.chance(0.3) else w)
            if g.chance(0.25):
                x = g.binary(g.choose(["Mul", "Div"]), x, g.choose([0.125, 3, -2]))
            if g.chance(0.8):
                x = g.binary(g.usually("Add", "Sub", "Mul"), x, bias)
        if g.chance(0.7):
            x = steps.activation(g, x)
        if g.chance(0.3):
            x = g.binary("Add", x, residual)
    return steps.layer_normalization(g, x) if g.chance(0.2) else x


def sibling_products(g: RandomGraph) -> Value:
    """Projections of one input, whose weights, biases and activations are mostly alike."""
    x, kinds = g.fed(*g.choose([("n",), ("n", "m")]), 8), (g.chance(0.5), g.chance(0.7), g.chance(0.3))
    results, w = [], None
    for _ in range(g.choose([2, 3, 5])):
        turned, biased, clipped = (g.usually(kind, not kind) for kind in kinds)
        if w is None or g.chance(0.8):
            width = g.usually(16, 32, 5)
            w = g.swapped(g.weights([width, 8], x)) if turned else g.weights([8, width], x)
        y = g.add("MatMul", x, w)
        if biased:
            y = g.binary("Add", y, g.weights(g.usually([w.size(1)], []), x))
        results.append(g.clip(y, 0, g.usually(6, 2)) if clipped else y)
    return g.add("Concat", *results, axis=-1)


def normalization(g: RandomGraph) -> Value:
    def mean(x: Value) -> Value:
        return g.add("ReduceMean", x, g.constant(g.usually(axes, [-1], [-2], [-1, -2])))

    # Square, so that statistics of the wrong axis would still fit.
    x, axes = g.fed(*g.choose([("n",), ("n", "m")]), 6, 6), g.choose([[-1], [-1], [-2], [-2, -1]])
    x = deviation = g.swapped(x) if g.chance(0.3) else x
    if g.chance(0.7):
        deviation = g.binary("Sub", x, g.swapped(mean(x)) if g.chance(0.1) else mean(x))
    variance = mean(g.binary("Pow", deviation, 2) if g.chance(0.5) else g.binary("Mul", deviation, deviation))
    root = g.add("Sqrt", g.binary("Add", variance, g.choose([1e-3, 0.25, 1])))
    root = g.swapped(root) if g.chance(0.1) else root
    if g.chance(0.5):
        y = g.binary("Div", g.usually(deviation, x), root)
    else:
        y = g.binary("Mul", g.usually(deviation, x), g.add("Reciprocal", root))
    return g.binary("Add", g.binary("Mul", y, g.weights(g.usually([6], [6, 1]), y)), g.weights([6], y))


def _repeated(g: RandomGraph, x: Value) -> Value:
    """Two heads as four: each twice in a row, as grouped attention has it, or the pair twice."""
    axis, repeats = g.usually((2, [1, 1, 2, 1, 1]), (1, [1, 2, 1, 1, 1]))
    y = g.add("Expand", g.add("Unsqueeze", x, g.constant([axis])), g.constant(repeats))
    return g.reshape(y, [g.dim(x, 0), g.constant([4]), g.dim(x, 2), g.dim(x, 3)])


def attention(g: RandomGraph) -> Value:
    def heads(length: str, width: int) -> Value:
        match g.usually(layout, "shared", "unbatched", "plain"):
            case "split":
                return g.add("Transpose", g.fed(2, length, 4, width), perm=[0, 2, 1, 3])
            case "grouped":
                return _repeated(g, g.fed(2, 2, length, width))
            case "shared":
                return g.fed(2, 1, length, width)
            case "unbatched":
                return g.fed(4, length, width)
        return g.fed(2, 4, length, width)

    def maybe_scaled(x: Value, chance: float) -> Value:
        if not g.chance(chance):
            return x
        factor = g.usually(g.choose([0.5, 2, -0.5]), g.constant([[[0.5]], [[1]], [[2]], [[1]]], g.dtype))
        return g.binary(g.choose(["Mul", "Div"]), x, factor)

    layout = g.choose(["plain", "split", "grouped"])
    q, k, v = heads("n", 4), g.swapped(heads("m", 4)), heads("m", g.choose([4, 3]))
    scores = maybe_scaled(g.add("MatMul", maybe_scaled(q, 0.3), maybe_scaled(k, 0.3)), 0.7)
    mask_dims: list[Any] = [("n", "m"), (2, 1, 1, "m"), (2, 4, "n", "m"), ("n", 1), (3, 1, 1, "n", "m")]
    mask, masking = g.fed(*g.choose(mask_dims)), g.choose(["none", "add", "where"])
    if masking == "add":
        scores = maybe_scaled(g.binary("Add", scores, mask), 0.2)
    elif masking == "where":
        branches = [scores, g.constant(g.usually(-np.inf, -2), g.dtype)][:: g.choose([1, -1])]
        scores = g.add("Where", g.binary("Less", mask, 1), *branches)
    if is_widened := g.chance(0.3):
        scores = g.cast(scores, np.promote_types(g.dtype, np.float32))
    weights = g.add("Softmax", scores, axis=g.usually(-1, -2))
    weights = g.cast(weights, g.dtype) if is_widened else weights
    if not weights.is_finite or g.chance(0.2):  # For rows that see no key.
        weights = g.add("Where", g.add("IsNaN", weights), g.constant(0, g.dtype), weights)
    return g.add("MatMul", weights, v)


def convolution_block(g: RandomGraph) -> Value:
    """Convolutions with scales, shifts, activations and a residual. Every axis is as long as the channels."""
    size = g.choose([4, 4, 8, 8, 16])
    x = residual = g.fed("n" if size < 8 else 1, size, size, size)
    for _ in range(g.choose([1, 1, 2]) if size < 16 else 1):
        x = g.conv(x, size, *g.choose([(1, 1), (3, 1), (3, size), (3, 2)]))
        if g.chance(0.4):
            x = steps.batch_normalization(g, x)
        for _ in range(g.choose([0, 0, 1, 2])):
            operand = (
                g.weights(g.usually([size, 1, 1], [size], [size, 1], []), x) if g.chance(0.7) else residual
            )
            x = g.binary(g.choose(["Add", "Mul", "Sub"]), x, operand)
        if g.chance(0.7):
            x = steps.activation(g, x)
    return x


def separable_block(g: RandomGraph) -> Value:
    """Pointwise and depthwise convolutions in turn, as in mobile networks."""
    channels, has_stem = g.choose([16, 16, 24, 19]), g.chance(0.25)
    x = first = g.fed(g.choose([1, 1, 2]), 3 if has_stem else channels, "m", g.choose([2, 5]))
    x = steps.activation(g, g.conv(x, channels, 3, strides=[2, 2])) if has_stem else x
    is_depthwise = has_stem or g.chance(0.3)
    for _ in range(g.choose([2, 3, 4, 4, 5])):
        if is_depthwise:
            x = g.conv(x, channels, g.usually(3, 5, 1), channels, strides=[g.usually(1, 2)] * 2)
        else:
            x = g.conv(x, channels, 1)
        if activation := g.choose([None, "any", "Relu"]):
            x = steps.activation(g, x) if activation == "any" else g.add(activation, x)
        is_depthwise = g.usually(not is_depthwise, is_depthwise)
    if g.chance(0.2):  # Squeeze and excitation.
        x = g.binary("Mul", x, g.add("Sigmoid", g.conv(g.add("GlobalAveragePool", x), channels, 1)))
    return g.binary("Add", x, first) if x.shapes == first.shapes and g.chance(0.5) else x


def padded_window(g: RandomGraph) -> Value:
    """A Pad or a shift before a window, whose own padding may or may not stand in for it."""
    x = g.fed("n", 4, "m", 5)
    if g.chance(0.25):
        x = g.binary(g.choose(["Add", "Mul"]), x, g.weights([4, 1, 1], x))
    else:
        pads = [0, g.usually(0, 1), *g.rng.integers(0, 3, 2), 0, 0, *g.rng.integers(0, 3, 2)]
        x = g.add("Pad", x, g.constant(pads), g.constant(g.usually(0, 1, -2), x.dtype))
    return g.choose([steps.conv, steps.pool])(g, x)


def joined_branches(g: RandomGraph) -> Value:
    """Convolutions and pools of one input, concatenated and read again."""
    x = g.fed("n", g.choose([4, 8]), "m", 4)
    branches = [x] * g.chance(0.4)
    for _ in range(g.choose([2, 3])):
        y = g.conv(x, g.choose([3, 4, 8]), g.choose([1, 3]))
        branches.append(steps.activation(g, y) if g.chance(0.6) else y)
    return g.choose([steps.conv, steps.pool, steps.activation])(g, g.add("Concat", *branches, axis=1))


def quantized_product(g: RandomGraph) -> Value:
    """A MatMul or Conv between quantizers, with a scale for its weights or for each of their channels."""
    is_conv, width = g.chance(0.5), g.choose([4, 16, 19])
    x = steps.quantized(g, g.fed("n", width, "m", 3) if is_conv else g.fed("n", "m", width))
    kernel, group = g.choose([(1, 1), (3, 1), (3, width)])
    codes = g.rng.integers(-127, 128, [width, width // group, kernel, kernel] if is_conv else [width, width])
    scales = [width] if g.chance(0.5) else []
    grid = (
        g.constant(g.rng.uniform(1e-3, 4e-3, scales), x.dtype),
        g.constant(np.full(scales, g.usually(0, 3)), np.int8),
    )
    axis = g.usually(int(not is_conv), int(is_conv and group == 1))
    w = g.add("DequantizeLinear", g.constant(codes, np.int8), *grid, axis=axis)
    y = g.add("Conv", x, w, group=group, pads=[kernel // 2] * 4) if is_conv else g.add("MatMul", x, w)
    y = steps.activation(g, y) if g.chance(0.4) else y
    return steps.quantized(g, y) if g.chance(0.7) else y


# Each with how often it is drawn.
OPENINGS: dict[Opening, int] = {
    plain: 8,
    elementwise_chain: 3,
    gelu: 1,
    gelu_by_tanh: 1,
    gate: 2,
    softmax: 1,
    rotation: 1,
    linear_layers: 5,
    sibling_products: 1,
    normalization: 2,
    attention: 2,
    convolution_block: 4,
    separable_block: 2,
    padded_window: 2,
    joined_branches: 1,
    quantized_product: 1,
}
