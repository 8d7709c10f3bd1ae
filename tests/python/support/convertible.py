"""Small models with weights, data for them, and the checks that every converted model must pass."""

import numpy as np
import onnx
from onnx import numpy_helper
from support.peers import normal
from support.real_models import load

import sardonyx as sx
from sardonyx._convert.graphs import tensors_in
from sardonyx.testing import get_target


def model_of(text, opset=17, ir=8, imports="", **weights):
    """A weight is an array, or the shape of a random one."""
    model = onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}{imports}]> {text}')
    for seed, (name, weight) in enumerate(weights.items()):
        array = normal(*weight, scale=0.2, seed=seed) if isinstance(weight, tuple) else weight
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def perceptron(**weights):
    text = """g (float[batch, 64] x) => (float[batch, 16] y) {
        [first] a = MatMul (x, u)  b = Relu (a)  [second] c = MatMul (b, v)  d = Relu (c)
        [third] y = Gemm <transB = 1> (d, w, bias) }"""
    return model_of(text, **{"u": (64, 96), "v": (96, 64), "w": (16, 64), "bias": (16,)} | weights)


def draws(*shape, count=8, seed=0, dtype=np.float32):
    return [{"x": normal(*shape, seed=seed * 100 + index, dtype=dtype)} for index in range(count)]


def convert(*arguments, **options):
    return sx.convert(*arguments, threads=1, **options)


def error_of(converted, source, data, engine="cpu"):
    """The largest relative L2 error of an output."""
    ours, theirs = get_target(engine).load(converted, 1), load(source)
    pairs = [(ours.run(feeds), theirs.run(feeds)) for feeds in data]
    errors = []
    for name in pairs[0][1]:
        got, want = (np.concatenate([np.ravel(pair[side][name]) for pair in pairs]) for side in (0, 1))
        assert got.dtype == want.dtype
        errors.append(np.linalg.norm(np.float64(got) - np.float64(want)) / np.linalg.norm(np.float64(want)))
    return np.max(errors)


def assert_standard(converted, source):
    onnx.checker.check_model(converted, full_check=True)
    assert converted.graph.input == source.graph.input
    assert converted.graph.output == source.graph.output
    assert {entry.domain for entry in converted.opset_import} <= {
        entry.domain for entry in source.opset_import
    }


def stored(model):
    """The dtype of each weight, in any graph, that is more than a vector and is no zero point."""
    tensors = [
        t for t in tensors_in(model.graph) if sum(n > 1 for n in t.dims) > 1 and "zero_point" not in t.name
    ]
    return [str(sx.Tensor.from_proto(tensor).dtype) for tensor in tensors]
