"""Random graphs of the operators that the optimiser rewrites, with two dynamic sizes."""

import contextlib
import math

import numpy as np
from support.traced_graph import TracedGraph, Unsuitable

from sardonyx.testing._matrix.compare import tolerance
from sardonyx.testing._matrix.dtypes import BFLOAT16, code, convert, is_float, limits
from sardonyx.testing._matrix.formulas import indexing, scalar, windows
from sardonyx.testing._matrix.formulas.reductions import reduce

DTYPES = [
    np.dtype(each) for each in ["float32"] * 5 + ["float64", "float16", BFLOAT16, "int32", "int64", "uint8"]
]
FLOATS = [dtype for dtype in DTYPES if is_float(dtype)]
# A plan made where sizes are equal, 1 or 0 must not be reused where they are not, and the reverse.
SIZES = [(3, 3), (2, 5), (1, 4), (4, 1), (0, 3), (2, 0), (1, 1), (5, 19)]
INPUT_DIMS = [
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

STEPS = []


def step(weight):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


class RandomGraph(TracedGraph):
    """`opening` may build the first nodes, and returns the value from which the random steps go on."""

    def __init__(self, seed, steps, opening=None):
        self.rng = np.random.default_rng(seed)
        self.sizes = [dict(zip("nm", SIZES[i], strict=True)) for i in self.rng.permutation(len(SIZES))[:5]]
        super().__init__(len(self.sizes))
        # Whole numbers keep sums exact, and with them everything that follows.
        self.whole = self.chance(0.7)
        dtype = self.choose(FLOATS if opening else DTYPES)
        self.last = opening(self, dtype) if opening else self.fed(self.choose(INPUT_DIMS[:5]), dtype)
        # An opening is well conditioned, so its error is far below the worst case that was traced.
        self.last.error = min(self.last.error, 16 * tolerance(dtype) * max(1, self.last.largest))
        self.largest_error = 0.25
        for _ in range(2):
            self.fed(self.choose(INPUT_DIMS), dtype)
        while steps:
            with contextlib.suppress(Unsuitable):
                self.last = self.choose(STEPS)(self, self.last if self.chance(0.7) else self.any_value())
                steps -= 1

    def choose(self, options):
        options = list(options)
        if not options:
            raise Unsuitable
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def numbers(self, shape, dtype):
        if self.whole or not is_float(dtype):
            return convert(self.rng.integers(0 if dtype.kind in "ub" else -3, 4, shape), dtype)
        return convert(self.rng.uniform(-2, 2, shape), dtype)

    def fed(self, dims, dtype):
        return self.input(dims, [self.numbers([s.get(dim, dim) for dim in dims], dtype) for s in self.sizes])

    def weights(self, shape, like):
        return self.constant(self.numbers(shape, like.dtype), like.dtype)

    def any_value(self, dtype=None):
        values = [v for v in self.inputs + self.results if dtype is None or v.dtype == dtype]
        value = self.choose(values)
        if not value.is_finite:
            raise Unsuitable
        return value

    def axis(self, x):
        return self.choose(range(-x.rank, x.rank))

    def partner(self, x):
        """A second operand: another value, or a constant that is a scalar or lies along one axis."""
        if self.chance(0.6):
            return self.any_value(x.dtype)
        if self.chance(0.5):
            return self.weights((), x)
        axis = self.axis(x) % x.rank
        return self.weights([x.size(axis)] + [1] * (x.rank - 1 - axis), x)

    def accumulate(self, op_type, inputs, formula, terms, **attributes):
        """A sum of `terms` products is exact while everything is a small whole number."""
        factors = [max(1.0, x.largest) for x in inputs if x.dtype == inputs[0].dtype]
        bound = terms * math.prod(factors)
        exact = not is_float(inputs[0].dtype) or (bound < 2**11 and all(x.is_whole for x in inputs))
        gain, rounds = terms * max(factors), 0 if exact else math.sqrt(terms) * math.prod(factors)
        value = self.add(op_type, inputs, formula, gain=gain, rounds=rounds, **attributes)
        # A bias may be added before the one rounding, which shows where that rounding loses something.
        if exact and value.dtype == BFLOAT16 and value.largest > 256:
            value.error += value.largest / 128
        return value

    def dim(self, x, axis):
        """One size as a tensor of shape [1], in one of the spellings that exporters use."""
        axis %= x.rank
        if self.chance(0.5):
            cut = {"start": axis, "end": axis + 1}
            return self.add("Shape", [x], lambda a: a.shape[axis : axis + 1], dtype=np.int64, gain=0, **cut)
        shape = self.add("Shape", [x], np.shape, dtype=np.int64, gain=0)
        size = self.add("Gather", [shape, self.constant(axis)], np.take)
        return self.add("Unsqueeze", [size, self.constant([0])], lambda a, _: a[None])

    def reshape(self, x, dims):
        shape = self.add("Concat", dims, lambda *each: np.concatenate(each), axis=0)
        return self.add("Reshape", [x, shape], np.reshape, allowzero=1)


@step(3)
def exact_function(g, x):
    table = {"Neg": np.negative, "Abs": np.abs, "Relu": lambda a: np.maximum(a, 0), "Identity": lambda a: a}
    op_type = g.choose(table)
    return g.add(op_type, [x], table[op_type])


@step(1)
def stepwise_function(g, x):
    op_type, formula = g.choose([("Floor", np.floor), ("Round", np.rint), ("Sign", np.sign)])
    return g.add(op_type, [x], formula, gain=math.inf)


@step(1)
def smooth_function(g, x):
    op_type, formula = g.choose([("Tanh", np.tanh), ("Sigmoid", scalar.sigmoid), ("Erf", scalar.erf)])
    return g.add(op_type, [x], formula, gain=1.2, rounds=1)


@step(6)
def arithmetic(g, x):
    table = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum}
    op_type, inputs = g.choose(table), [x, g.partner(x)][:: g.choose([1, -1])]
    gain = max(each.largest + each.error for each in inputs) if op_type == "Mul" else 1
    return g.add(op_type, inputs, table[op_type], gain=gain)


@step(1)
def divide(g, x):
    formula = np.divide if is_float(x.dtype) else scalar.truncated_quotient
    return g.add("Div", [x, g.constant(g.choose([1, 2, 4]), x.dtype)], formula)


@step(1)
def clip(g, x):
    return g.add(
        "Clip", [x, g.constant(g.choose([0, 1]), x.dtype), g.constant(g.choose([2, 6]), x.dtype)], np.clip
    )


@step(2)
def select(g, x):
    op_type, formula = g.choose(
        [("Less", np.less), ("Equal", np.equal), ("GreaterOrEqual", np.greater_equal)]
    )
    condition = g.add(op_type, [x, g.partner(x)], formula, dtype=np.bool_, gain=math.inf)
    return g.add("Where", [condition, g.partner(x), x], np.where, dtype=x.dtype)


@step(3)
def cast(g, x):
    dtype = g.choose([*DTYPES, np.dtype(np.bool_)])
    undefined = (
        is_float(x.dtype) and dtype.kind in "iu" and (dtype.kind == "u" or x.largest > limits(dtype)[1] / 2)
    )
    if undefined or x.largest > 2**24:
        raise Unsuitable
    return g.add("Cast", [x], lambda a: a, dtype=dtype, to=code(dtype))


@step(3)
def transpose(g, x):
    if x.rank < 2:
        raise Unsuitable
    perm = g.rng.permutation(x.rank).tolist()
    return g.add("Transpose", [x], lambda a: a.transpose(perm), perm=perm)


@step(2)
def merge_axes(g, x):
    axis, dims = g.choose(range(x.rank - 1)), [g.dim(x, each) for each in range(x.rank)]
    dims[axis : axis + 2] = [g.add("Mul", dims[axis : axis + 2], np.multiply)]
    return g.reshape(x, dims)


@step(2)
def split_axis(g, x):
    axis = g.axis(x) % x.rank
    if any(each.shape[axis] % 2 for each in x.arrays):
        raise Unsuitable
    dims, two = [g.dim(x, each) for each in range(x.rank)], g.constant([2])
    dims[axis : axis + 1] = [two, g.add("Div", [dims[axis], two], np.floor_divide)][:: g.choose([1, -1])]
    return g.reshape(x, dims)


@step(1)
def flatten(g, x):
    axis = g.axis(x)
    return g.add(
        "Flatten", [x], lambda a: a.reshape(math.prod(a.shape[:axis]), math.prod(a.shape[axis:])), axis=axis
    )


@step(2)
def broadcast(g, x):
    axis = g.choose(range(-x.rank - 1, 0))
    x, other = (
        g.add("Unsqueeze", [x, g.constant([axis])], lambda a, _: np.expand_dims(a, axis)),
        g.any_value(),
    )
    dims = [g.dim(other, g.axis(other)), g.constant([1] * (-axis - 1))]
    shape = g.add("Concat", dims, lambda *each: np.concatenate(each), axis=0)
    return g.add(
        "Expand", [x, shape], lambda a, s: np.broadcast_to(a, np.broadcast_shapes(a.shape, tuple(s)))
    )


@step(3)
def strided_slice(g, x):
    axis, stride = g.axis(x), g.choose([1, 1, 2, -1, -2])
    start = g.constant([g.choose([0, 1, -2] if stride > 0 else [-1, 2])])
    end = g.constant([g.choose([2**62, -1, 3] if stride > 0 else [-(2**62), 0])])
    if stride > 0 and g.chance(0.3):
        end = g.dim(g.inputs[0], g.axis(g.inputs[0]))
    return g.add("Slice", [x, start, end, g.constant([axis]), g.constant([stride])], indexing.strided_slice)


@step(2)
def concat(g, x):
    axis = g.axis(x)
    return g.add("Concat", [x, g.any_value(x.dtype)], lambda *each: np.concatenate(each, axis), axis=axis)


@step(1)
def pad(g, x):
    inputs = [x, g.constant(g.rng.integers(0, 3, 2)), g.weights((), x), g.constant([g.axis(x)])]
    return g.add("Pad", inputs, indexing.pad)


@step(1)
def gather(g, x):
    axis = g.axis(x)
    size = min(each.shape[axis] for each in x.arrays)
    indices = g.constant([g.choose(range(-size, size)) for _ in range(3)][g.choose([0, slice(None)])])
    return g.add("Gather", [x, indices], lambda a, i: a.take(i, axis), axis=axis)


@step(1)
def positions(g, x):
    """Adds each element's position along the last axis, as position ids and causal masks do."""
    size = g.add("Squeeze", [g.dim(x, g.choose(range(x.rank)[-1:]))], np.squeeze)
    places = g.add("Range", [g.constant(0), size, g.constant(1)], np.arange)
    return g.add("Add", [x, g.add("Cast", [places], lambda a: a, dtype=x.dtype, to=code(x.dtype))], np.add)


@step(3)
def reduction(g, x):
    axes, keepdims = list({g.axis(x) % x.rank - x.rank for _ in range(g.choose([1, 1, 2]))}), g.choose([0, 1])
    op_type = g.choose(["ReduceSum", "ReduceSum", "ReduceMax", "ReduceMin"])
    terms, inputs = math.prod(map(x.longest, axes)), [x, g.constant(axes)]
    if op_type != "ReduceSum" and not all(each.shape[axis] for each in x.arrays for axis in axes):
        raise Unsuitable
    return g.accumulate(
        op_type, inputs, lambda a, _: reduce(op_type, a, axes, keepdims), terms, keepdims=keepdims
    )


@step(1)
def cumulative_sum(g, x):
    axis = g.axis(x)
    return g.accumulate("CumSum", [x, g.constant(axis)], lambda a, _: a.cumsum(axis), x.longest(axis))


@step(1)
def softmax(g, x):
    axis = g.axis(x)
    return g.add(
        "Softmax", [x], lambda a: scalar.softmax(a, axis) if a.size else a, gain=2, rounds=1, axis=axis
    )


@step(4)
def matmul(g, x):
    last = g.choose(range(x.rank)[-1:])
    if g.chance(0.5):
        other = g.weights([x.size(last), g.choose([1, 5, 8, 24])], x)
    else:
        other = g.any_value(x.dtype)
        if other.rank >= 2 and g.chance(0.6):
            perm = [*range(other.rank - 2), other.rank - 1, other.rank - 2]
            other = g.add("Transpose", [other], lambda a: a.transpose(perm), perm=perm)
    return g.accumulate("MatMul", [x, other], np.matmul, x.longest(last))


def window_over(g, x):
    if x.rank not in (3, 4) or not all(math.prod(each.shape[1:]) for each in x.arrays):
        raise Unsuitable
    kernel, rank = g.choose([1, 3]), x.rank - 2
    return {
        "kernel_shape": [kernel] * rank,
        "pads": [kernel // 2] * 2 * rank,
        "strides": [g.choose([1, 1, 2])] * rank,
    }


@step(6)
def conv(g, x):
    window, channels = window_over(g, x), x.size(1)
    group, filters = g.choose([(1, 4), (1, 8), (channels, channels)])
    inputs = [x, g.weights([filters, channels // group, *window["kernel_shape"]], x), g.weights([filters], x)]
    terms = 1 + math.prod(inputs[1].arrays[0].shape[1:])
    return g.accumulate(
        "Conv", inputs, lambda *each: windows.conv(*each, group, **window), terms, group=group, **window
    )


@step(2)
def max_pool(g, x):
    window = window_over(g, x)
    return g.add("MaxPool", [x], lambda a: windows.max_pool(a, **window)[0], **window)
