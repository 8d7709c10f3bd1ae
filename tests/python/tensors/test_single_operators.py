import pickle

import numpy as np
import onnx
import pytest
from support.dtypes import assert_identical

import sardonyx as sx
from sardonyx import _single_node

X = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def test_the_opset_chooses_the_meaning(dev):
    got = sx.ops.Softmax(X, axis=1, target=dev)
    assert got.target.startswith(dev)
    sx.testing.assert_close(got.numpy(), softmax(X, 1))
    sx.testing.assert_close(sx.ops.Softmax(X, axis=1, opset=11, target=dev).numpy(), softmax(X, (1, 2)))


def test_work_is_done_where_the_inputs_lie(dev):
    x = sx.Tensor(X, target=dev)
    assert sx.ops.Add(1, x).target == x.target


@pytest.mark.parametrize(
    ("name", "inputs", "named", "want"),
    [
        ("Add", [X, 1], {}, X + 1),
        ("Add", [1, np.int8([2])], {}, np.int8([3])),
        ("Add", [1, 0.5], {}, np.float64(1.5)),
        ("Sqrt", [4], {}, np.float32(2)),
        ("Clip", [X, None, 0.5], {}, np.minimum(X, 0.5)),
        ("Clip", [X], {"max": 0.5}, np.minimum(X, 0.5)),
        ("Clip", [X], {"max": 1, "opset": 6}, np.minimum(X, 1)),
        ("Reshape", [X], {"shape": (4, -1)}, X.reshape(4, -1)),
        ("Reshape", [np.int8([5]), []], {}, np.int8(5)),
        ("Transpose", [X], {"perm": np.array([2, 0, 1])}, X.transpose(2, 0, 1)),
        ("Concat", [X, X, X], {"axis": 0}, np.concatenate([X] * 3)),
        ("Cast", [X], {"to": np.float16}, X.astype(np.float16)),
        ("Cast", [X], {"to": onnx.TensorProto.DOUBLE}, X.astype(np.float64)),
        ("ConstantOfShape", [[2]], {"value": np.int16([7])}, np.int16([7, 7])),
        ("Constant", [], {"value_floats": [1, 2]}, np.float32([1, 2])),
        ("Where", [[True, False], np.uint8(1), 2], {}, np.uint8([1, 2])),
        ("StringConcat", [["a"], "b"], {}, np.array(["ab"], object)),
        ("ConcatFromSequence", [[X, X]], {"axis": 1}, np.concatenate([X, X], 1)),
        ("Scatter", [np.float32([0, 0]), [1], [5]], {}, np.float32([0, 5])),
        ("Binarizer", [X], {}, (X > 0).astype(np.float32)),
        ("DictVectorizer", [{"b": 2.5}], {"string_vocabulary": ["a", "b"]}, np.array([[0, 2.5]])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_calls(name, inputs, named, want):
    got = getattr(sx.ops, name)(*inputs, **named)
    assert isinstance(got, sx.Tensor)
    assert_identical(got, want)


@pytest.mark.parametrize(
    "named",
    [
        {"outputs": 2},
        {"num_outputs": 2},
        {"split": [2, 2]},
        {"outputs": 2, "opset": 13},
        {"split": [2, 2], "opset": 11},
    ],
)
def test_split_finds_its_number_of_outputs(named):
    for got, want in zip(sx.ops.Split(X, axis=2, **named), np.split(X, 2, 2), strict=True):
        assert_identical(got, want)


def test_optional_outputs_come_when_asked_for():
    values, indices = sx.ops.TopK([3, 9, 5], [2])
    assert (values.numpy().tolist(), indices.numpy().tolist()) == ([9, 5], [1, 2])
    assert sx.ops.Unique([3, 1, 3]).numpy().tolist() == [1, 3]
    assert sx.ops.Unique([3, 1, 3], outputs=4)[3].numpy().tolist() == [1, 2]


def test_a_sequence_comes_back_as_a_list():
    assert [item.shape for item in sx.ops.SequenceConstruct(X, X[0])] == [(2, 3, 4), (3, 4)]


def test_a_branch_gives_the_number_of_outputs():
    def branch(value):
        return onnx.parser.parse_graph(f"g () => (a, b) {{ a = Constant<value_int={value}>() b = Neg(a) }}")

    got = sx.ops.If(False, then_branch=branch(1), else_branch=branch(2))
    assert [item.numpy().item() for item in got] == [2, -2]


def test_every_operator_is_there():
    names = {schema.name for schema in onnx.defs.get_all_schemas() if schema.domain in ("", "ai.onnx.ml")}
    assert names <= set(dir(sx.ops))
    assert all(getattr(sx.ops, name).__name__ == name for name in names)
    assert pickle.loads(pickle.dumps(sx.ops.Relu)) is sx.ops.Relu
    with pytest.raises(AttributeError, match="Use MatMul"):
        sx.ops.matmul(X, X)


@pytest.mark.parametrize(
    ("name", "inputs", "named", "message"),
    [
        ("Softmax", [X], {"axes": 1}, r"Softmax \(opset 24\): .*\(input, axis\), got 'axes'"),
        ("Softmax", [X], {"axis": 1.5}, "'axis' must be of type int: got 1.5"),
        ("Softmax", [X], {"axis": "int8"}, "'axis' must be of type int"),
        ("Softmax", [X], {"input": X}, "given twice"),
        ("Softmax", [X], {"opset": 99}, "opset must be an integer from 1 to"),
        ("Gelu", [X], {"opset": 19}, "from 20 to"),
        ("Add", [X], {}, "input 'B' is required"),
        ("Add", [X, X, X], {}, "inputs must be 2, got 3"),
        ("Add", [np.int8(1), 0.5], {}, "input 'B': the value 0.5 does not fit int8"),
        ("Concat", [X], {}, "attribute 'axis' is required"),
        ("Cast", [X], {"to": "float"}, "expected a dtype"),
        ("Relu", [X], {"outputs": 2}, "outputs must be 1, got 2"),
        ("Split", [X], {}, "their number in `outputs`"),
        ("Split", [X], {"outputs": 10**9}, "outputs must be 1 to"),
        ("SequenceLength", [[]], {}, "empty list"),
        ("DictVectorizer", [{}], {}, "empty dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_call_is_refused(name, inputs, named, message):
    with pytest.raises(sx.InputError, match=message):
        getattr(sx.ops, name)(*inputs, **named)


def test_models_are_reused_and_their_number_is_bounded():
    cache = _single_node._load
    cache.cache_clear()
    for x in X, X[0], X[:1]:
        assert_identical(sx.ops.Neg(x), -x)
    assert cache.cache_info().misses == 1
    for value in range(300):
        assert sx.ops.Constant(value_int=value).numpy() == value
    assert cache.cache_info().currsize == 256


@pytest.mark.parametrize(("name", "attributes"), [("Concat", {"axis": 0}), ("Sum", {}), ("Max", {})])
def test_a_list_of_tensors_is_not_stacked_into_one_input(name, attributes):
    with pytest.raises(sx.InputError, match="each tensor as an argument of its own"):
        getattr(sx.ops, name)([np.float32([1, 2]), np.float32([3, 4])], **attributes)
    assert getattr(sx.ops, name)([np.float32(1), np.float32(2)], **attributes).numpy().tolist() == [1, 2]
