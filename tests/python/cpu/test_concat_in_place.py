"""The pieces of a concatenation, which the CPU writes straight to their places."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import sardonyx as sx
from sardonyx.testing import assert_close

CHANNELS = 32


class Branches:
    """Ways to make CHANNELS channels of `x`, one for each kernel that can write in place."""

    def __init__(self):
        self.nodes, self.constants = [], {}
        self.generator = np.random.default_rng(0)

    def add(self, operator, *inputs, **attributes):
        names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        self.constants[f"c{len(self.constants)}"] = value
        return list(self.constants)[-1]

    def conv(self, x, taps=(1, 1), group=1, inputs=CHANNELS, dilation=1):
        shape = (CHANNELS, inputs // group, *taps)
        weights = self.generator.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
        bias = self.generator.standard_normal(CHANNELS, np.float32)
        pads = [size // 2 * dilation for size in taps] * 2
        return self.add("Conv", x, weights, bias, group=group, pads=pads, dilations=[dilation] * 2)

    def model(self, *outputs):
        graph = helper.make_graph(
            self.nodes,
            "branches",
            [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", CHANNELS, "h", "w"])],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [numpy_helper.from_array(value, name) for name, value in self.constants.items()],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


PRODUCERS = {
    "pointwise": lambda b, x: b.conv(x),
    "winograd": lambda b, x: b.conv(x, (3, 3)),
    "lines": lambda b, x: b.conv(x, (1, 5)),
    "direct": lambda b, x: b.conv(x, (3, 1)),
    "depthwise": lambda b, x: b.conv(x, (3, 3), CHANNELS),
    "dilated": lambda b, x: b.conv(x, (3, 3), CHANNELS, dilation=2),
    "expanded": lambda b, x: b.conv(b.conv(x), (3, 3), CHANNELS),
    "separable": lambda b, x: b.conv(b.conv(b.conv(x), (3, 3), CHANNELS)),
    "map": lambda b, x: b.add("Neg", x),
}


def compare(model, precision=None, copies=None):
    fused, plain = (sx.load(model, optimize=optimize, precision=precision) for optimize in (True, False))
    tolerance = 2**-7 if precision else 1e-4
    joins = [node.output[0] for node in model.graph.node if node.op_type == "Concat"]
    for shape in [(2, CHANNELS, 14, 19), (1, CHANNELS, 1, 1), (3, CHANNELS, 9, 5), (0, CHANNELS, 4, 4)]:
        feeds = {"x": np.random.default_rng(1).standard_normal(shape, np.float32)}
        results, wanted = fused.run(feeds), plain.run(feeds)
        copied = fused.run(feeds, [*results, *joins])  # an output is never written in place
        for name, got in results.items():
            np.testing.assert_array_equal(got, copied[name])
            assert_close(got, wanted[name], rtol=tolerance, atol=tolerance)
        if copies is not None and shape[0] == 2:
            assert sum("Concat" in " ".join(row.nodes) for row in fused.profile(feeds).rows) == copies


@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize("activation", ["Relu", "Tanh"])
@pytest.mark.parametrize("producer", PRODUCERS)
def test_each_producer_writes_its_piece_in_place(producer, activation, precision):
    b = Branches()
    shared = b.conv("x")
    piece = b.add(activation, PRODUCERS[producer](b, shared))
    joined = b.add("Concat", shared, piece, b.conv(piece), axis=1)
    compare(b.model(b.conv(joined, inputs=3 * CHANNELS)), precision, copies=0)


@pytest.mark.parametrize("axis", [0, 1, 2, 3])
def test_pieces_that_are_repeated_nested_or_outputs(axis):
    b = Branches()
    first, second, third = b.conv("x"), b.conv("x", (3, 3)), b.conv("x")
    inner = b.add("Concat", first, second, first, axis=axis)
    outer = b.add("Concat", third, inner, second, "x", axis=axis)
    compare(b.model(b.add("Softmax", outer), b.add("Softmax", inner), third))


@pytest.mark.parametrize("axis", [0, 1, 2, 3])
@pytest.mark.parametrize("shape", [(3, 1, 5), (3, 5, 1), (1, 3, 5), (3, 1, 1)])
def test_pieces_with_a_fixed_extent_of_one(shape, axis):
    b = Branches()
    model = b.model(b.add("Softmax", b.add("Concat", b.conv("x"), b.conv("x", (3, 3)), axis=axis), axis=1))
    x = np.random.default_rng(1).standard_normal((shape[0], CHANNELS, *shape[1:]), np.float32)
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape))
    assert_close(sx.load(model)(x), sx.load(model, optimize=False)(x))
