"""Chains dequantize as they load and quantize as they store, with the bits of the operators themselves."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import sardonyx as sx

SIGNS = [np.uint8, np.int8]


class Graph:
    def __init__(self, **feeds):
        self.feeds, self.nodes, self.constants = feeds, [], []

    def __call__(self, operator, *inputs, **attributes):
        names = list(inputs)
        for i, given in enumerate(inputs):
            if not isinstance(given, str):
                names[i] = f"c{len(self.constants)}"
                self.constants.append(numpy_helper.from_array(np.asarray(given), names[i]))
        self.nodes.append(helper.make_node(operator, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def check(self, *results):
        """Takes pairs of a name and its value, and gives the lines of `explain` that are kernels."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name, _ in results]
        graph = helper.make_graph(self.nodes, "codes", inputs, outputs, self.constants)
        model = sx.load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]))
        got = model.run(self.feeds)
        for name, want in results:
            np.testing.assert_array_equal(got[name], want, strict=True)
        return [line for line in model.explain(self.feeds).splitlines() if "[cpu]" in line]


def quantize(x, scale, zero):
    limits = np.iinfo(zero.dtype)
    with np.errstate(all="ignore"):
        codes = np.clip(np.rint(x / scale) + np.float32(zero), limits.min, limits.max)
    return np.nan_to_num(codes).astype(zero.dtype)


def dequantize(codes, scale, zero):
    return (np.float32(codes) - np.float32(zero)) * scale


def coding(rng, dtype):
    return np.float32(rng.uniform(0.02, 0.1)), rng.integers(0, 256, dtype=np.uint8).astype(dtype)


@pytest.mark.parametrize("dtype", SIGNS)
@pytest.mark.parametrize(
    ("operator", "function"), [("Add", np.add), ("Sub", np.subtract), ("Mul", np.multiply)]
)
def test_every_pair_of_codes(isa, operator, function, dtype):
    """Decimal scales put many results on a tie."""
    a, b = np.indices((256, 256)).astype(dtype)
    rng = np.random.default_rng(0)
    decimal = [(np.float32(scale), dtype(zero)) for scale, zero in [(0.05, 100), (0.03, 0), (0.1, 77)]]
    for first, second, last in [decimal, *([coding(rng, dtype) for _ in range(3)] for _ in range(4))]:
        g = Graph(a=a, b=b)
        y = g(operator, g("DequantizeLinear", "a", *first), g("DequantizeLinear", "b", *second))
        want = quantize(function(dequantize(a, *first), dequantize(b, *second)), *last)
        assert len(g.check((g("QuantizeLinear", y, *last), want))) == 1


@pytest.mark.parametrize("dtype", SIGNS)
@pytest.mark.parametrize("columns", [1, 7, 8, 24, 63, 64, 65, 200])
def test_operands_of_every_shape(isa, columns, dtype):
    rng = np.random.default_rng(columns)
    for rows in (1, 8, 19):
        for shape in [(rows, columns), (columns,), (rows, 1), ()]:
            a, b = (rng.integers(0, 256, s, np.uint8).astype(dtype) for s in [(rows, columns), shape])
            first, second, last = (coding(rng, dtype) for _ in range(3))
            g = Graph(a=a, b=np.asarray(b))
            y = g("Sub", g("DequantizeLinear", "b", *second), g("DequantizeLinear", "a", *first))
            want = quantize(dequantize(b, *second) - dequantize(a, *first), *last)
            g.check((g("QuantizeLinear", y, *last), want))


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(131), np.int8(-128), np.int8(7)])
@pytest.mark.parametrize("scale", [0.37, 1, 3e-12, 1e12, 1e-30, 1e-42, 0, -0.5, np.inf, np.nan])
def test_floats_that_are_not_ordinary(isa, scale, zero):
    """Each lies alone in its row, among halves of the scale, so that it must be noticed."""
    scale = np.float32(scale)
    with np.errstate(all="ignore"):
        odd = [np.nan, np.inf, 3e38, 1e19, 2.0**30 * scale, 2.0**31 * scale, 40000 * scale, 1e-45, 0]
        x = np.tile(np.arange(-150, 150, dtype=np.float32) * (scale / 2), (2 * len(odd), 1))
        x[range(len(x)), np.arange(len(x)) * 7] = np.float32([*odd, *np.negative(odd)])
    g = Graph(x=x)
    clipped = g("Clip", "x", np.float32(0), np.float32(6))
    g.check(
        (g("QuantizeLinear", "x", scale, zero), quantize(x, scale, zero)),
        (g("QuantizeLinear", clipped, scale, zero), quantize(np.clip(x, 0, 6), scale, zero)),
    )


@pytest.mark.parametrize("scale", [0, -0.0, -0.3, 1e38, 1e-42, np.inf, np.nan])
def test_scales_that_are_not_ordinary(isa, scale):
    codes, how = np.arange(256, dtype=np.uint8), (np.float32(scale), np.uint8(9))
    g = Graph(codes=codes)
    with np.errstate(all="ignore"):
        g.check((g("DequantizeLinear", "codes", *how), dequantize(codes, *how)))


def test_values_on_the_way_to_a_code_may_have_other_readers(isa):
    x = np.random.default_rng(0).normal(size=(9, 70)).astype(np.float32) * 200
    g = Graph(x=x)
    whole = g("Round", g("Div", "x", np.float32(0.7)))
    codes = g("Cast", g("Clip", whole, np.float32(0), np.float32(255)), to=2)
    rounded = np.rint(x / np.float32(0.7))
    g.check((g("Add", g("Cast", codes, to=1), whole), np.clip(rounded, 0, 255) + rounded))


def test_each_reader_dequantizes_for_itself(isa):
    rng = np.random.default_rng(0)
    codes, first = rng.integers(0, 256, (40, 40), np.uint8), coding(rng, np.uint8)
    g = Graph(codes=codes)
    x, want = g("DequantizeLinear", "codes", *first), dequantize(codes, *first)
    results = [
        (g("QuantizeLinear", x, *how), quantize(want, *how)) for how in [coding(rng, t) for t in SIGNS]
    ]
    assert not any("float32" in line for line in g.check(*results))
    # One reader with two views of it, and one that needs the floats.
    g.check(
        *results, (g("Sub", x, g("Transpose", x)), want - want.T), (g("ReduceMax", x, keepdims=0), want.max())
    )


@pytest.mark.parametrize("dtype", SIGNS)
@pytest.mark.parametrize("channels", [1, 2, 7, 8, 15, 31, 32, 33, 63, 64, 65, 300])
def test_the_largest_of_bytes(isa, channels, dtype):
    """Channels last, alone and with a program after it. The lowest code must win over the padding."""
    x = np.random.default_rng(channels).integers(0, 256, (2, 9, 11, channels), np.uint8).astype(dtype)
    x[0, :3, :3] = np.iinfo(dtype).min
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=np.iinfo(dtype).min)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    for stride in (1, 2):
        want = windows[:, ::stride, ::stride].max((-2, -1)).transpose(0, 3, 1, 2)
        g, how = Graph(x=x), (np.float32(0.3), dtype(5))
        image = g("Transpose", "x", perm=[0, 3, 1, 2])
        y = g("MaxPool", image, kernel_shape=[3, 3], pads=[1] * 4, strides=[stride] * 2)
        g.check((y, want))
        g.check((g("DequantizeLinear", y, *how), dequantize(want, *how)))
