"""Quantized layers hand bytes to one another, and no bit of a result changes for it."""

import re

import numpy as np
import pytest
from onnx import helper, numpy_helper

import sardonyx as sx


class Network:
    """Writes a graph as quantizers do. Its scales are powers of two, so float32 computes it exactly."""

    def __init__(self, seed=0, dtype=np.uint8, weight_zeros="none"):
        self.rng, self.dtype, self.weight_zeros = np.random.default_rng(seed), dtype, weight_zeros
        self.nodes, self.constants = [], []

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, operator, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def coding(self):
        limits = np.iinfo(self.dtype)
        zero = self.rng.choice([limits.min, 0, limits.max, *self.rng.integers(60, 190, 5) + limits.min])
        return np.float32(2.0 ** self.rng.integers(-5, -3)), self.dtype(zero)

    def rounded(self, x, coding=None):
        coding = coding or self.coding()
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, *coding), *coding)

    def weights(self, shape, axis):
        scales = np.float32(2.0 ** self.rng.integers(-10, -7, shape[axis]))
        codes, zeros = self.rng.integers(-60, 61, shape).astype(np.int8), np.zeros(len(scales), np.int8)
        if self.weight_zeros != "none":
            codes, zeros = codes.view(np.uint8) ^ 128, self.rng.integers(100, 160, len(scales), np.uint8)
        if self.weight_zeros == "one":
            scales, zeros = scales[0], zeros[0]
        return self.node("DequantizeLinear", codes, scales, zeros, axis=axis)

    def conv(self, x, channels, filters, size=1, group=1, **attributes):
        shape = (filters, channels // group, size, size)
        w = self.weights(shape, axis=0)
        bias = np.float32(self.rng.integers(-32, 33, filters) / 64)
        return self.node("Conv", x, w, bias, group=group, pads=[size // 2] * 4, **attributes)

    def model(self, x, outputs):
        source = helper.make_tensor_value_info(
            "x", helper.np_dtype_to_tensor_dtype(x.dtype), [None, x.shape[1], *[None] * (x.ndim - 2)]
        )
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "bytes", [source], results, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)

    def check(self, x, *outputs):
        """Gives the lines of `explain`."""
        source = self.model(x, outputs)
        model, want = sx.load(source), sx.load(source, optimize=False).run({"x": x})
        for name, got in model.run({"x": x}).items():
            np.testing.assert_array_equal(got, want[name], strict=True)
        return model.explain({"x": x})

    def image(self, *shape):
        return self.rng.standard_normal(shape, np.float32) * 2


def add_layer(net, x, channels):
    """One of the layers of mobile and residual networks. Gives its result and its channels."""
    rng, filters = net.rng, int(net.rng.choice([3, 8, 20, 37, 67]))
    match rng.integers(12):
        case 0:
            y = net.conv(x, channels, filters, int(rng.choice([1, 3])), strides=[int(rng.integers(1, 3))] * 2)
            return net.node("Relu", y), filters
        case 1:
            size, how = int(rng.choice([3, 4, 5, 7])), rng.choice(["strides", "dilations"])
            y = net.conv(x, channels, channels, size, channels, **{how: [int(rng.integers(1, 3))] * 2})
            return net.node("Clip", y, np.float32(-0.3), np.float32(1.7)), channels
        case 2:
            return net.node("Add", net.rounded(net.conv(x, channels, channels)), x), channels
        case 3:
            return net.node(
                "Relu", net.node("Add", x, net.rounded(net.conv(x, channels, channels, 3)))
            ), channels
        case 4:
            return net.node("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]), channels
        case 5:
            branch = net.rounded(net.conv(x, channels, filters))
            return net.node("Concat", x, branch, axis=1), channels + filters
        case 6:
            return net.conv(x, channels, 2 * channels, 3, channels), 2 * channels
        case 7:
            y = net.rounded(net.conv(x, channels, filters))
            return net.node("Mul", y, net.rounded(net.node("Sigmoid", y))), filters
        case 8:
            slopes = np.float32(rng.uniform(-1, 1, (filters, 1, 1)))
            return net.node("PRelu", net.rounded(net.conv(x, channels, filters, 3)), slopes), filters
        case 9:
            y = net.rounded(net.node("Add", net.rounded(net.conv(x, channels, channels)), x))
            return net.node("HardSwish", y), channels
        case 10:
            gate = net.rounded(net.conv(net.rounded(net.node("GlobalAveragePool", x)), channels, channels))
            return net.node("Mul", x, net.rounded(net.node("HardSigmoid", gate))), channels
    return x, channels


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_random_networks(features, dtype):
    for seed in range(60):
        net = Network(seed, dtype, ["none", "one", "each"][seed % 3])
        channels = int(net.rng.choice([3, 16, 19]))
        x, coding = net.image(2, channels, 27, 25), net.coding()
        x.flat[:4] = np.nan, np.inf, -np.inf, -0.0
        y, outputs = net.rounded("x", coding), []
        for _ in range(3):
            y, channels = add_layer(net, y, channels)
            coding = coding if net.rng.random() < 0.5 else net.coding()
            y = net.rounded(y, coding)
            # The floats or the codes of a layer may be wanted too.
            outputs += [node.output[0] for node in net.nodes[-3:-1] if net.rng.random() < 0.1]
        net.check(x, y, *set(outputs))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_block_stores_only_bytes(isa, features, dtype):
    net = Network(dtype=dtype)
    coding = np.float32(1 / 16), dtype(0)
    x = net.rounded(net.node("MaxPool", net.rounded("x", coding), kernel_shape=[2, 2]), coding)
    y = net.rounded(net.node("Relu", net.conv(x, 16, 48)))
    y = net.rounded(net.node("Relu", net.conv(y, 48, 48, 3, 48)))
    y = net.rounded(net.node("Add", net.rounded(net.conv(y, 48, 16)), x), coding)
    y = net.rounded(net.node("Concat", x, y, axis=1), coding)
    lines = net.check(net.image(1, 16, 15, 15), net.conv(y, 32, 5))
    assert lines.count("requantized") == 3
    assert not re.search(r"float32\[1, 14, 14, (16|32|48)]", lines)


@pytest.mark.parametrize("weight_zeros", ["one", "each"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_weights_with_zero_points_are_multiplied_as_bytes(isa, features, dtype, weight_zeros):
    for seed, side in enumerate((1, 2, 9, 13)):
        net = Network(seed, dtype, weight_zeros)
        x = net.rounded(net.conv(net.rounded("x"), 16, 67))
        y = net.rounded(net.conv(x, 67, 67, 3, 67))
        y = net.rounded(net.node("Add", net.rounded(net.conv(y, 67, 67)), x))
        y = net.rounded(net.conv(y, 67, 64, 3, strides=[2, 1]))
        y = net.node("Transpose", y, perm=[0, 2, 3, 1])
        y = net.node("MatMul", y, net.weights((64, 5), axis=1))
        lines = net.check(net.image(2, 16, side, side), net.node("QuantizeLinear", y, *net.coding()))
        if isa != "baseline" or features != "none":
            assert lines.count("requantized") == 5
            assert re.findall(r"int16\[.*?]", lines) == ["int16[67, 3, 3, 1]"]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_gated_block_stores_only_bytes(isa, dtype):
    net = Network(dtype=dtype)
    y = net.rounded(net.conv(net.rounded("x"), 16, 48))
    y = net.rounded(net.node("Mul", y, net.rounded(net.node("Sigmoid", y))))
    gate = net.rounded(net.conv(net.rounded(net.node("GlobalAveragePool", y)), 48, 48))
    lines = net.check(net.image(1, 16, 15, 15), net.conv(net.rounded(net.node("Mul", y, gate)), 48, 5))
    assert "requantized" in next(line for line in lines.splitlines() if "sigmoid" in line)
    assert not re.search(r"-> float32\[1, (15, 15, 48|48, 15, 15)]", lines)


@pytest.mark.parametrize("shape", [(2, 3, 1, 1), (1, 2, 0, 4), (1, 1, 2902, 2903)])
def test_a_mean_of_codes_is_not_moved_by_an_overflow(shape):
    net = Network()
    y = net.node("ReduceMean", net.node("DequantizeLinear", "x", np.float32(0.25), np.uint8(0)), [2, 3])
    x = np.full(shape, 255, np.uint8)
    np.testing.assert_allclose(sx.load(net.model(x, [y]))(x), 63.75 if x.size else np.nan, rtol=1e-6)


def function_of_codes(net, codes, dtype, other=None):
    """With scales at which no step is exact, and NaN and infinity among the values on the way."""
    x = net.node("DequantizeLinear", codes, np.float32(0.031), dtype(77))
    y = net.node("Mul", net.node("Log", x), net.node("Sin", x if other is None else other))
    return net.node("QuantizeLinear", y, np.float32(0.013), dtype(90))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("width", [1, 15, 16, 31, 32, 33, 64, 65, 700])
def test_a_function_of_one_byte_is_right_for_each(isa, dtype, width):
    net = Network()
    x = np.resize(net.rng.permutation(256), (257, width + 1)).astype(dtype)
    rows, column = net.node("Slice", "x", [1], [width + 1], [1]), net.node("Slice", "x", [0], [1], [1])
    repeated = net.node("Expand", column, [257, width])
    net.check(x, *(function_of_codes(net, codes, dtype) for codes in ("x", rows, repeated)))


def test_a_function_of_more_than_one_byte_is_no_table(isa):
    net = Network()
    x = net.rng.integers(0, 256, (40, 40)).astype(np.uint8)
    others = net.node("Cast", net.node("Transpose", "x"), to=1), np.float32(net.rng.normal(size=40))
    net.check(x, *(function_of_codes(net, "x", np.uint8, other) for other in others))


def requantize(net, scale, divisor, zero, bias=0.0, columns=19):
    """Row i of x is 1 at one place, so the sums are the weights."""
    weights = net.rng.integers(-128, 128, (64, columns)).astype(np.int8)
    sums = net.node("Cast", net.node("MatMulInteger", "x", weights), to=1)
    y = net.node("Add", net.node("Mul", sums, np.float32(scale)), np.float32(bias))
    return net.node("QuantizeLinear", y, np.float32(divisor), zero)


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(131), np.int8(-128), np.int8(7)])
def test_quotients_near_a_tie_round_as_a_division_does(isa, zero):
    """Here a product with the reciprocal would give other codes."""
    differences = 0
    for seed in range(20):
        net = Network(seed)
        divisor = np.float32(net.rng.uniform(0.01, 3))
        y = requantize(net, divisor / 2, divisor, zero)
        assert "requantized" in net.check(np.eye(64, dtype=np.uint8), y)
        halves = np.arange(128, dtype=np.float32) * (divisor / 2)
        differences += np.sum(np.rint(halves / divisor) != np.rint(halves * (1 / divisor)))
    assert differences > 20


@pytest.mark.parametrize("columns", [1, 3, 4, 7, 8, 9, 16, 17, 70])
def test_every_edge_of_a_block(isa, columns):
    for rows in (1, 2, 3, 4, 5, 9, 37):
        net = Network(rows)
        y = requantize(net, net.rng.uniform(-2e-3, 2e-3, columns), 0.37, np.uint8(100), 0.4, columns)
        assert "requantized" in net.check(net.rng.integers(0, 256, (rows, 64)).astype(np.uint8), y)


@pytest.mark.parametrize("columns", [5, 40, 1100])
def test_a_program_may_follow_the_codes(isa, columns):
    for rows in (1, 3, 130):
        net = Network(rows)
        codes = requantize(net, net.rng.uniform(-2e-3, 2e-3, columns), 0.37, np.uint8(100), 0.4, columns)
        y = net.node("DequantizeLinear", function_of_codes(net, codes, np.uint8), np.float32(0.1))
        y = net.node("Add", y, np.float32(net.rng.normal(size=(rows, columns))))
        assert "requantized" in net.check(net.rng.integers(0, 256, (rows, 64)).astype(np.uint8), y)


@pytest.mark.parametrize(
    ("scale", "divisor", "bias"),
    [
        (1e5, 1, 0),
        (1e36, 1, 0),
        (np.inf, 1, 0),
        (np.nan, 1, 0),
        (1e-3, 1, 1e10),
        (1e-3, 1, -np.inf),
        (1e-3, 1, np.nan),
        (1e-3, 0, 0),
        (1e-3, -1, 0),
        (1e-42, 1e-40, 0),
        (1e-3, np.inf, 0),
    ],
)
def test_parameters_that_are_not_ordinary(isa, scale, divisor, bias):
    net = Network()
    x = net.rng.integers(0, 256, (9, 64)).astype(np.uint8)
    x[0] = 0
    net.check(x, requantize(net, scale, divisor, np.int8(3), bias))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("scale", [0.25, -0.25, 0.0, 3e37, 1e-45, np.inf, np.nan])
def test_codes_are_kept_only_where_the_scale_gives_them_back(scale, dtype):
    net, coding = Network(), (np.float32(scale), dtype(5))
    x = net.node("DequantizeLinear", "x", *coding)
    pooled = net.node("MaxPool", x, kernel_shape=[2, 2])
    outputs = [net.node("QuantizeLinear", y, *coding) for y in (x, pooled, net.node("Concat", x, x, axis=1))]
    net.check(np.arange(256).astype(dtype).reshape(1, 4, 8, 8), pooled, *outputs)


@pytest.mark.parametrize(
    "other", [(0.25, np.uint8(6)), (0.26, np.uint8(5)), (0.25, np.int8(5)), (0.25, np.int8(-123))]
)
def test_another_coding_is_computed(other):
    net = Network()
    x = net.node("DequantizeLinear", "x", np.float32(0.25), np.uint8(5))
    y = net.node("QuantizeLinear", x, np.float32(other[0]), other[1])
    net.check(np.arange(256, dtype=np.uint8).reshape(1, 4, 8, 8), y)


def test_a_window_in_the_padding_has_no_code():
    net = Network()
    x = net.node("DequantizeLinear", "x", np.float32(0.25), np.uint8(5))
    y = net.node("MaxPool", x, kernel_shape=[2], dilations=[3], pads=[1, 1])
    net.check(np.uint8([[[9, 200]]]), y)


@pytest.mark.parametrize("weight_zeros", ["none", "one", "each"])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((20, 17, 2, 2), {"strides": [2, 2]}),
        ((20, 17, 4, 4), {"strides": [2, 2], "pads": [1] * 4}),
        ((20, 7, 3, 5), {"strides": [2, 3], "pads": [0, 1, 2, 0], "output_padding": [1, 2]}),
        ((20, 70, 3, 3), {"dilations": [2, 1]}),
        ((20, 3, 4, 2), {"strides": [2, 3], "group": 4}),
    ],
)
def test_a_transposed_convolution_reads_codes(features, shape, attributes, weight_zeros):
    for seed, side in enumerate((7, 6, 1)):
        net = Network(seed, weight_zeros=weight_zeros)
        y = net.node("ConvTranspose", net.rounded("x"), net.weights(shape, axis=1), **attributes)
        lines = net.check(net.image(2, 20, side, side), y)
        if side > 1:
            convs = [line for line in lines.splitlines() if "] Conv" in line]
            assert convs
            assert all(re.search(r" u?int(8|16)\[", line) for line in convs)


@pytest.mark.parametrize("weight_zeros", ["none", "one", "each"])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((20, 1, 3, 3), {"strides": [2, 2]}),
        ((20, 3, 3, 3), {"strides": [2, 2]}),
        ((20, 5, 3, 5), {"strides": [2, 3], "pads": [0, 1, 2, 0], "output_padding": [1, 2]}),
    ],
)
def test_a_transposed_convolution_of_planar_codes_into_few_channels(shape, attributes, weight_zeros):
    net = Network(weight_zeros=weight_zeros)
    y = net.node("ConvTranspose", net.rounded("x"), net.weights(shape, axis=1), **attributes)
    assert "] MatMul" in net.check(net.image(2, 20, 7, 6), y)


@pytest.mark.parametrize("axis", range(4))
def test_copied_weights_are_codes_only_if_each_filter_has_one_scale(axis):
    net = Network(weight_zeros="each")
    w = net.node(
        "Reshape", net.node("Transpose", net.weights((6, 6, 6, 6), axis), perm=[1, 0, 3, 2]), [36, 4, 3, 3]
    )
    lines = net.check(net.image(1, 4, 9, 9), net.node("Conv", net.rounded("x"), w))
    assert ("float32[36, 3, 3, 4]" in lines) == (axis > 1)


def test_a_slice_of_weights_keeps_its_own_scales():
    matched = 0
    for seed in range(60):
        net = Network(seed, weight_zeros="each")
        shape = np.array([7, 5, 4, 4])
        starts, steps = net.rng.integers(0, shape), net.rng.choice([1, 1, 2, -1, -2], 4)
        channels = len(range(shape[1])[starts[1] :: steps[1]])
        w = net.weights(shape, axis=int(net.rng.choice([0, 0, 1, 2])))
        w = net.node("Slice", w, starts, 99 * np.sign(steps), [0, 1, 2, 3], steps)
        lines = net.check(net.image(1, channels, 6, 6), net.node("Conv", net.rounded("x"), w))
        matched += bool(re.search(r"Conv .* uint8\[", lines))
    assert matched > 20
