"""Openings for random graphs: what the optimiser fuses, as exporters spell it, and near misses."""

import functools
import math

import numpy as np

from sardonyx.testing._matrix.dtypes import code
from sardonyx.testing._matrix.formulas import scalar, windows

_FORMULAS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Pow": np.power}


def binary(g, op_type, x, y):
    """A fused primitive may round elsewhere, so no step is exact. A divisor is at least a half."""
    inputs = [x, g.constant(y, x.dtype) if isinstance(y, int | float) else y]
    most = max(1, *(each.largest for each in inputs))
    gain = {"Mul": most, "Pow": 3 * most**2, "Div": 4 * most}.get(op_type, 1)
    if op_type in ("Add", "Mul") and g.chance(0.5):
        inputs.reverse()
    return g.add(op_type, inputs, _FORMULAS[op_type], gain=gain, rounds=1)


def usually(g, usual, *others):
    return usual if g.chance(0.8) else g.choose(others)


def transposed(g, x, perm):
    return g.add("Transpose", [x], lambda a: a.transpose(perm), perm=perm)


def _gated_half(g, gate, x, dtype):
    factors = [gate, x, g.constant(usually(g, 0.5, 0.501), dtype)]
    first, second, third = (factors[index] for index in g.rng.permutation(3))
    return binary(g, "Mul", binary(g, "Mul", first, second), third)


def gelu(g, dtype):
    x, other = g.fed(("n", "m", 8), dtype), g.fed(("n", "m", 8), dtype)
    op_type, by = usually(g, g.choose([("Div", 2**0.5), ("Mul", 0.5**0.5)]), ("Div", 1.4), ("Mul", 2**0.5))
    erf = g.add("Erf", [binary(g, op_type, x, by)], scalar.erf, gain=1.2, rounds=1)
    gate = binary(g, usually(g, "Add", "Sub"), erf, usually(g, 1, 2))
    return _gated_half(g, gate, usually(g, x, other), dtype)


def gelu_by_tanh(g, dtype):
    x, other = g.fed(("n", "m", 8), dtype), g.fed(("n", "m", 8), dtype)
    small, large = usually(g, 0.044715, -0.04, 0.1), usually(g, 0.7978846, 0.5)
    if g.chance(0.5):
        cube = binary(g, "Pow", x, usually(g, 3, 2))
        inner = binary(g, "Mul", binary(g, "Add", binary(g, "Mul", cube, small), usually(g, x, other)), large)
    else:
        square = binary(g, "Mul", binary(g, "Mul", x, small), usually(g, x, other))
        inner = binary(g, "Mul", binary(g, "Mul", x, large), binary(g, "Add", square, usually(g, 1, x)))
    gate = binary(g, "Add", g.add("Tanh", [inner], np.tanh, rounds=1), usually(g, 1, 2))
    return _gated_half(g, gate, usually(g, x, other), dtype)


def _sliced(g, x, axis, start, end, step=1):
    cut = (slice(None),) * (axis % x.rank) + (slice(start, end, step),)
    bounds = [g.constant([number]) for number in (start, end, axis, step)]
    return g.add("Slice", [x, *bounds], lambda a, *_: a[cut])


def rotation(g, dtype):
    """The quarter turn of a rotary embedding, on halves or on alternate elements."""

    def joined(parts, axis):
        return g.add("Concat", parts, lambda *each: np.concatenate(each, axis), axis=axis)

    x, other = g.fed(("n", "m", 8, 8), dtype), g.fed(("n", "m", 8, 8), dtype)
    if g.chance(0.5):
        x = transposed(g, x, [0, 1, 3, 2])
    axis, interleaved = usually(g, -1, -2), g.chance(0.4)
    cuts = (
        [(1, 8, 2), (0, 8, 2)]
        if interleaved
        else usually(g, [(4, 8), (0, 4)], [(0, 4), (4, 8)], [(3, 8), (0, 3)])
    )
    parts = [_sliced(g, x, axis, *cuts[0]), _sliced(g, usually(g, x, other), axis, *cuts[1])]
    negated = usually(g, 0, 1)
    parts[negated] = g.add("Neg", [parts[negated]], np.negative)
    if interleaved:
        parts = [
            g.add("Unsqueeze", [part, g.constant([axis])], lambda a, _: np.expand_dims(a, axis))
            for part in parts
        ]
    turned = g.reshape(joined(parts, axis), [g.dim(x, 0), g.dim(x, 1), g.constant([8, 8])])
    cosines, sines = g.fed(("m", 1, 8), dtype), g.weights([8, 8], x)
    return binary(g, "Add", binary(g, "Mul", x, cosines), binary(g, "Mul", turned, sines))


def sibling_products(g, dtype):
    """Projections of one input, whose weights, biases and activations are mostly alike."""
    x = g.fed(g.choose([("n", 8), ("n", "m", 8)]), dtype)
    kinds = {"turned": g.chance(0.5), "biased": g.chance(0.7), "clipped": g.chance(0.3)}
    results, w = [], None
    for _ in range(g.choose([2, 3, 5])):
        turned, biased, clipped = (usually(g, kind, kind, not kind) for kind in kinds.values())
        if w is None or g.chance(0.8):
            width = usually(g, 16, 32, 5)
            w = transposed(g, g.weights([width, 8], x), [1, 0]) if turned else g.weights([8, width], x)
        y = g.accumulate("MatMul", [x, w], np.matmul, 8)
        if biased:
            y = binary(g, "Add", y, g.weights(usually(g, [width], []), x))
        if clipped:
            y = g.add("Clip", [y, g.constant(0, dtype), g.constant(usually(g, 6, 2), dtype)], np.clip)
        results.append(y)
    return g.add("Concat", results, lambda *each: np.concatenate(each, -1), axis=-1)


def normalization(g, dtype):
    def mean(x):
        axes = usually(g, usual_axes, [-1], [-2], [-1, -2])
        return g.add(
            "ReduceMean", [x, g.constant(axes)], lambda a, _: a.mean(tuple(axes), keepdims=True), rounds=1
        )

    # Square, so that statistics of the wrong axis would still fit.
    x, usual_axes = (
        g.fed(g.choose([("n", 6, 6), ("n", "m", 6, 6)]), dtype),
        g.choose([[-1], [-1], [-2], [-2, -1]]),
    )
    swap = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    if g.chance(0.3):
        x = transposed(g, x, swap)
    deviation = x
    if g.chance(0.7):
        centre = mean(x)
        deviation = binary(g, "Sub", x, transposed(g, centre, swap) if g.chance(0.1) else centre)
    squared = g.choose([("Pow", 2), ("Mul", deviation)])
    variance = mean(binary(g, squared[0], deviation, squared[1]))
    root = g.add("Sqrt", [binary(g, "Add", variance, g.choose([0.25, 1]))], np.sqrt, rounds=1)
    if g.chance(0.1):
        root = transposed(g, root, swap)
    if g.chance(0.5):
        y = binary(g, "Div", usually(g, deviation, x), root)
    else:
        y = binary(
            g, "Mul", usually(g, deviation, x), g.add("Reciprocal", [root], np.reciprocal, gain=4, rounds=1)
        )
    return binary(g, "Add", binary(g, "Mul", y, g.weights(usually(g, [6], [6, 1]), y)), g.weights([6], y))


def _repeated(g, x):
    """Two heads as four: each twice in a row, as grouped attention has it, or the pair twice."""
    axis, repeats = usually(g, (2, [1, 1, 2, 1, 1]), (1, [1, 2, 1, 1, 1]))
    y = g.add("Unsqueeze", [x, g.constant([axis])], lambda a, _: np.expand_dims(a, axis))
    y = g.add("Expand", [y, g.constant(repeats)], lambda a, shape: a * np.ones(shape))
    return g.reshape(y, [g.dim(x, 0), g.constant([4]), g.dim(x, 2), g.dim(x, 3)])


def attention(g, dtype):
    def heads(length, width):
        match usually(g, layout, "shared", "unbatched", "plain"):
            case "split":
                return transposed(g, g.fed((2, length, 4, width), dtype), [0, 2, 1, 3])
            case "grouped":
                return _repeated(g, g.fed((2, 2, length, width), dtype))
            case "shared":
                return g.fed((2, 1, length, width), dtype)
            case "unbatched":
                return g.fed((4, length, width), dtype)
        return g.fed((2, 4, length, width), dtype)

    def maybe_scaled(x, chance):
        if not g.chance(chance):
            return x
        factor = usually(g, g.choose([0.5, 2, -0.5]), g.constant([[[0.5]], [[1]], [[2]], [[1]]], dtype))
        return binary(g, g.choose(["Mul", "Div"]), x, factor)

    layout = g.choose(["plain", "split", "grouped"])
    q, k, v = heads("n", 4), heads("m", 4), heads("m", g.choose([4, 3]))
    k = transposed(g, k, [*range(k.rank - 2), k.rank - 1, k.rank - 2])
    scores = g.accumulate("MatMul", [maybe_scaled(q, 0.3), maybe_scaled(k, 0.3)], np.matmul, 4)
    scores = maybe_scaled(scores, 0.7)
    mask = g.fed(
        g.choose([("n", "m"), (2, 1, 1, "m"), (2, 4, "n", "m"), ("n", 1), (3, 1, 1, "n", "m")]), dtype
    )
    masking = g.choose(["none", "add", "where"])
    if masking == "add":
        scores = maybe_scaled(binary(g, "Add", scores, mask), 0.2)
    elif masking == "where":
        keep = g.add("Less", [mask, g.constant(1, dtype)], np.less, dtype=np.bool_)
        branches = [scores, g.constant(usually(g, -np.inf, -2), dtype)][:: g.choose([1, -1])]
        scores = g.add("Where", [keep, *branches], np.where, dtype=dtype)
    axis, inner = usually(g, -1, -2), usually(g, dtype, np.promote_types(dtype, np.float32))
    scores = g.add("Cast", [scores], lambda a: a, dtype=inner, to=code(inner))
    weights = g.add(
        "Softmax", [scores], lambda a: scalar.softmax(a, axis) if a.size else a, gain=2, rounds=1, axis=axis
    )
    weights = g.add("Cast", [weights], lambda a: a, dtype=dtype, to=code(dtype))
    if not weights.is_finite or g.chance(0.2):  # rows that see no key
        is_nan = g.add("IsNaN", [weights], np.isnan, dtype=np.bool_, gain=0)
        weights = g.add("Where", [is_nan, g.constant(0, dtype), weights], np.where, dtype=dtype)
    return g.accumulate("MatMul", [weights, v], np.matmul, max(1, v.longest(-2)))


def convolution_block(g, dtype):
    """Convolutions with scales, shifts, clamps and a residual. Every axis is as long as the channels."""
    size = g.choose([4, 8, 16])
    x = residual = g.fed((g.choose([1, "n"]) if size < 16 else 1, size, size, size), dtype)
    for _ in range(g.choose([1, 2, 3])):
        kernel, group = g.choose([(1, 1), (3, 1), (3, size), (3, 2)])
        window = {"pads": [kernel // 2] * 4, "group": group}
        w = g.constant(g.rng.integers(-2, 3, (size, size // group, kernel, kernel)) / 8, dtype)
        terms = size // group * kernel**2
        rounds = 2 * math.sqrt(terms) * x.largest
        formula = functools.partial(windows.conv, **window)
        x = g.add("Conv", [x, w], formula, gain=terms / 8, rounds=rounds, **window)
        for _ in range(g.choose([0, 1, 2, 3])):
            shape = usually(g, [size, 1, 1], [size], [size, 1], [])
            x = binary(g, g.choose(["Add", "Mul", "Sub"]), x, usually(g, g.weights(shape, x), residual))
        if g.chance(0.7):
            x = g.add("Clip", [x, g.constant(0, dtype), g.constant(6, dtype)], np.clip)
    return x


OPENINGS = [gelu, gelu_by_tanh, rotation, sibling_products, normalization, attention, convolution_block]
