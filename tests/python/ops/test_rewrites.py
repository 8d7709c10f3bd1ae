"""Tempting rewrites, in every dtype. Each result must be what the operators give one after another."""

import numpy as np
import pytest
from support.text_models import text_model
from support.traced import assert_gives

from sardonyx.testing._matrix import data
from sardonyx.testing._matrix.dtypes import (
    BFLOAT16,
    bit_width,
    code,
    convert,
    is_float,
    is_number,
    limits,
    name_of,
    wide,
)
from sardonyx.testing._matrix.formulas.casts import cast
from sardonyx.testing._random.rounding import Unsuitable
from sardonyx.testing._random.traced import TracedGraph, Value, allowed_dtypes

pytestmark = [
    pytest.mark.targets("cpu", "cuda*"),
    pytest.mark.parametrize("optimize", [True, False], ids=["optimised", "plain"]),
]

OPSET = 24
ARITHMETIC = sorted(allowed_dtypes("Add", 0, OPSET), key=name_of)
CASTABLE = sorted((d for d in allowed_dtypes("Cast", 0, OPSET) if is_number(d) or d == np.bool_), key=name_of)


class Chain(TracedGraph):
    """A graph of one dtype and one run. A number or array among the operands stands for a constant."""

    def __init__(self, dtype):
        super().__init__(runs=1, opset=OPSET, strict=True)
        self.dtype, self.rng = dtype, np.random.default_rng(0)

    def fed(self, array):
        return self.input([convert(array, self.dtype)])

    def small(self, *shape):
        """Whole numbers, so that sums are exact in every dtype."""
        return self.rng.integers(max(-3, limits(self.dtype)[0]), 4, shape)

    def op(self, op_type, *operands):
        return self.add(
            op_type, *(x if isinstance(x, Value) else self.constant(x, self.dtype) for x in operands)
        )

    def padded(self, x, value):
        return self.op("Pad", x, self.constant([0, 0, 1, 2] * 2), value)

    def conv(self, x, **window):
        return self.add("Conv", x, self.constant(self.small(4, 2, 3, 3), self.dtype), **window)

    def transposed(self, x, *perm):
        return self.add("Transpose", x, perm=perm)


# Identities of real numbers that rounding, truncation or wrapping breaks, and some that they leave alone.
ALGEBRA = {
    "(x / 3) * 3": lambda g, x: g.op("Mul", g.op("Div", x, 3), 3),
    "(x * 3) / 3": lambda g, x: g.op("Div", g.op("Mul", x, 3), 3),
    "(x / 3) / 5": lambda g, x: g.op("Div", g.op("Div", x, 3), 5),
    "x / 4": lambda g, x: g.op("Div", x, 4),
    "(x * 3) * 7": lambda g, x: g.op("Mul", g.op("Mul", x, 3), 7),
    "(x + 100) - 100": lambda g, x: g.op("Sub", g.op("Add", x, 100), 100),
    "x * x + x": lambda g, x: g.op("Add", g.op("Mul", x, x), x),
    "(x * 1 + 0) / 1": lambda g, x: g.op("Div", g.op("Add", g.op("Mul", x, 1), 0), 1),
    "0 - x": lambda g, x: g.op("Sub", 0, x),
    "x * ones": lambda g, x: g.op("Mul", x, np.ones((2, 1, 1))),
    "x + zeros": lambda g, x: g.op("Add", np.zeros((2, 1, 1)), x),
    "-(-x)": lambda g, x: g.op("Neg", g.op("Neg", x)),
    "sqrt(x * x)": lambda g, x: g.op("Sqrt", g.op("Mul", x, x)),
    "disjoint clips": lambda g, x: g.op("Clip", g.op("Clip", x, 0, 2), 5, 9),
    "min of max": lambda g, x: g.op("Min", g.op("Max", x, 6), 2),
    "clip of relu": lambda g, x: g.op("Clip", g.op("Relu", x), -4, 6),
}

WINDOW = {"kernel_shape": [2, 2]}
STRUCTURE = {
    "pad, max pool": lambda g, x: g.add("MaxPool", g.padded(x, 0), **WINDOW),
    "pad, average pool": lambda g, x: g.add("AveragePool", g.padded(x, 0), **WINDOW),
    "pad with zero, conv": lambda g, x: g.conv(g.padded(x, 0), pads=[1, 0, 0, 1]),
    "pad with two, conv": lambda g, x: g.conv(g.padded(x, 2)),
    "pad, pad": lambda g, x: g.padded(g.padded(x, 1), 2),
    "shift, padded conv": lambda g, x: g.conv(g.op("Add", x, 1), pads=[1, 1, 1, 1]),
    "conv, shift by channel": lambda g, x: g.op("Relu", g.op("Add", g.conv(x), g.small(4, 1, 1))),
    "conv, shift by column": lambda g, x: g.op("Add", g.conv(x), g.small(4)),
    "conv, relu, scale": lambda g, x: g.op("Mul", g.op("Relu", g.conv(x)), -2),
    "matmul, bias": lambda g, x: g.op("Add", g.op("MatMul", x, g.small(6, 6)), g.small(6)),
    "matmul, bias by row": lambda g, x: g.op("Add", g.op("MatMul", x, g.small(6, 6)), g.small(6, 1)),
    "matmul, wider bias": lambda g, x: g.op("Add", g.op("MatMul", x, g.small(6, 1)), g.small(3, 1, 1, 1, 5)),
    "matmul, divide": lambda g, x: g.op("Div", g.op("MatMul", x, g.small(6, 5)), 4),
    "divide, matmul": lambda g, x: g.op("MatMul", g.op("Div", x, 2), g.small(6, 5)),
    "matmul of its own transpose": lambda g, x: g.op("MatMul", x, g.transposed(x, 0, 1, 3, 2)),
    "transpose, transpose": lambda g, x: g.transposed(g.transposed(x, 0, 2, 3, 1), 0, 2, 3, 1),
    "x + its transpose": lambda g, x: g.op("Add", (y := g.op("Abs", x)), g.transposed(y, 0, 1, 3, 2)),
}


def check_in_every_dtype(target, optimize, pattern, operand):
    checked = 0
    for dtype in ARITHMETIC:
        graph = Chain(dtype)
        try:
            y = pattern(graph, graph.fed(operand(graph)))
        except Unsuitable:  # an operator does not take this dtype
            continue
        assert_gives(target, graph, [y], optimize=optimize)
        checked += 1
    assert checked >= 4


@pytest.mark.parametrize("name", ALGEBRA)
def test_algebra(target, optimize, name):
    check_in_every_dtype(target, optimize, ALGEBRA[name], lambda g: data.spanning(g.rng, (7, 10), g.dtype))


@pytest.mark.parametrize("name", STRUCTURE)
def test_structure(target, optimize, name):
    check_in_every_dtype(target, optimize, STRUCTURE[name], lambda g: g.small(1, 2, 6, 6))


@pytest.mark.parametrize("dtype", [dtype for dtype in ARITHMETIC if is_float(dtype)], ids=name_of)
def test_infinity_and_nan_are_not_simplified_away(target, optimize, dtype):
    x = convert([np.inf, np.nan, 0, -2], dtype)
    body = """
        k = Constant <value = float {0}> () zero = CastLike (k, x)
        product = Mul (x, zero) difference = Sub (x, x) quotient = Div (x, x)
        same = Equal (x, x) less = Less (x, zero) not_less = Not (less)
    """
    want = {"product": [np.nan, np.nan, 0, 0], "difference": [np.nan, np.nan, 0, 0]}
    want |= {"quotient": [np.nan, np.nan, np.nan, 1], "same": [1, 0, 1, 1], "not_less": [1, 1, 1, 0]}
    got = target.run(text_model(body, {"x": x}, want), {"x": x}, optimize=optimize)
    for name, values in want.items():
        np.testing.assert_array_equal(wide(got[name]), values, name)


@pytest.mark.parametrize(("x", "w", "scale"), [(2**-10, 512, 512), (512, 2**-14, 2**-14)])
def test_a_scale_does_not_push_half_precision_weights_out_of_range(target, optimize, x, w, scale):
    g = Chain(np.dtype(np.float16))
    inputs = [g.fed(np.full((1, 2, 3, 3), x)), g.constant(np.full((4, 2, 1, 1), w), g.dtype)]
    assert_gives(target, g, [g.op("Mul", g.add("Conv", *inputs), scale)], optimize=optimize)


@pytest.mark.parametrize("rounded", ["scores", "weights"])
def test_a_lossy_cast_inside_attention_is_kept(target, optimize, rounded):
    def maybe_rounded(name, x):
        for dtype in [BFLOAT16, g.dtype] * (name == rounded):
            x = g.add("Cast", x, to=code(dtype))
        return x

    g = Chain(np.dtype(np.float32))
    q, k, v = (g.fed(g.rng.integers(-99, 99, shape) / 64) for shape in [(2, 3, 4), (2, 4, 5), (2, 5, 4)])
    weights = g.add("Softmax", maybe_rounded("scores", g.op("MatMul", q, k)))
    y = g.op("MatMul", maybe_rounded("weights", weights), v)
    assert y.runs[0].error.max() < 1e-5  # what bfloat16 loses is hundreds of times more
    assert_gives(target, g, [y], optimize=optimize)


@pytest.mark.parametrize("source", CASTABLE, ids=name_of)
def test_a_cast_there_and_back_loses_what_it_must(target, optimize, source):
    graph, outputs = Chain(source), []
    for middle in CASTABLE:
        x = np.concatenate([data.spanning(graph.rng, (40,), source), convert([0.25, 1, 1.5, 3], source)])
        x = x[is_defined(x, middle)]
        y = graph.fed(x[is_defined(cast(x, middle), source)])
        for dtype in (middle, source):
            y = graph.add("Cast", y, to=code(dtype))
        outputs.append(y)
    assert_gives(target, graph, outputs, optimize=optimize)


def is_defined(x, dtype):
    """Where the spec fixes the cast, and the result is finite."""
    values = wide(x).astype(np.float64)
    if dtype == np.bool_ or not (is_float(dtype) or is_float(x.dtype)):
        return np.ones(x.shape, bool)
    low, high = limits(dtype)
    inside = (values >= low) & (values < high)
    return inside & (values % 1 == 0) if not is_float(dtype) and bit_width(dtype) < 8 else inside
