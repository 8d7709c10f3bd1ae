"""The self-check of `sardonyx run` reaches the fast paths, and fails when one of them is wrong."""

import copy

import numpy as np
import pytest
from onnx import numpy_helper

import sardonyx as sx
from sardonyx._self_check import SelfCheck
from sardonyx._self_check_cuda import CudaSelfCheck


@pytest.fixture(scope="module")
def check():
    return SelfCheck()


@pytest.mark.parametrize("precision", [None, "float64", "float16", "bfloat16"])
def test_it_passes(check, isa, precision):
    assert check.wrong_outputs(sx.load(check.model, precision=precision).run(check.feeds), precision) == []


def test_it_reaches_each_fast_path_of_the_cpu(check, isa):
    model = sx.load(check.model)
    explanation = model.explain(check.feeds)
    paths = ["SeparableConv", "Winograd F(4)", "along lines", "direct", "depthwise", "pointwise", "Pool"]
    paths += ["Normalize", "Softmax", "tiled", "keys in place", "Recurrent", "decoded in registers"]
    paths += ["dequantized by panels", "float32 weights" if isa == "baseline" else "bfloat16 weights"]
    paths += ["int8 weights" if "vnni" in sx.targets()[0].detail else "integer Winograd"]
    assert [path for path in paths if path not in explanation] == []
    kernels = [" ".join(row.nodes) for row in model.profile(check.feeds).rows]
    assert not any("Concat" in nodes for nodes in kernels)
    assert max(nodes.count("(Add") for nodes in kernels) == 3


@pytest.mark.heavy
@pytest.mark.targets("cuda*")
def test_it_passes_through_each_path_of_cuda(target):
    check = CudaSelfCheck()
    model = sx.load(check.model, target=target)
    assert check.wrong_outputs(check.replayed(model)) == []
    explanation = model.explain(check.feeds)
    paths = ["Attend)", "AttendAlongKeys", "Convolve", "Multiply)", "MultiplyVectors", "Dequantize, cuBLASLt"]
    paths += [
        "cuDNN + bias + residual + ReLU",
        "cuDNN + bias + GELU",
        "cuDNN + mask, Attend",
        "cuDNN, Attend",
    ]
    paths += ["cuBLASLt + bias + residual + ReLU", "cuBLASLt in int8", "Map x2, cuBLASLt"]
    assert [path for path in paths if path not in explanation] == []
    assert check.declined(model) == []


def test_one_lost_weight_anywhere_fails_it(check):
    failures = set()
    for index, tensor in enumerate(check.model.graph.initializer):
        weights = numpy_helper.to_array(tensor).copy()
        weights.flat[np.argsort(np.abs(weights.astype(np.float64)), axis=None)[weights.size // 2]] = 0
        faulty = copy.deepcopy(check.model)
        faulty.graph.initializer[index].CopyFrom(numpy_helper.from_array(weights, tensor.name))
        wrong = check.wrong_outputs(sx.load(faulty).run(check.feeds))
        # A bias of the keys shifts all of a row's scores alike.
        assert wrong or biases_the_keys(check.model.graph, tensor.name), tensor.name
        failures.update(wrong)
    assert failures == check.expected.keys() - {"softmax"}


def biases_the_keys(graph, name):
    keys = next(node.input[0] for node in graph.node if node.op_type == "Transpose")
    return any(keys in node.output and name in node.input for node in graph.node)


@pytest.mark.parametrize(
    "fault",
    [
        lambda y: np.where(np.arange(y.size).reshape(y.shape) == y.size - 1, y + np.abs(y).max() / 999, y),
        lambda y: np.where(np.arange(y.size).reshape(y.shape) == 0, np.nan, y),
        lambda y: np.roll(y, 1),
        lambda y: y.astype(np.float16),
        lambda y: y[None],
    ],
    ids=["last element", "nan", "shifted", "rounded", "shape"],
)
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_a_fault_in_any_output_fails_it(check, fault):
    results = sx.load(check.model).run(check.feeds)
    for name, y in results.items():
        assert check.wrong_outputs(results | {name: fault(y)}) == [name]
