"""An invalid node raises an error that names it. Axes and dtypes are in test_every_operator.py."""

import numpy as np
import pytest
from support.one_node import NODE, assert_right, freeze, one_node
from support.text_models import f32, i64, ones

import sardonyx as sx

pytestmark = pytest.mark.targets("cpu", "cuda*")

X, IMAGE = ones(2, 3), ones(1, 2, 4, 4)
BYTES = np.ones((2, 3), np.uint8)


def bad(why, op_type, *inputs, **attributes):
    return pytest.param(op_type, list(inputs), attributes, id=f"{op_type}-{why.replace(' ', '_')}")


INVALID = [
    *(bad("no broadcast", op_type, X, ones(2)) for op_type in ("Add", "Pow", "Max", "Less", "PRelu", "Mean")),
    bad("no broadcast", "Where", X > 0, X, ones(3, 3)),
    bad("no broadcast", "Expand", X, [2, 4]),
    bad("zero against two", "Mul", ones(0, 3), X),
    bad("broadcast not asked for", "Add", X, ones(2, 2), opset=6),
    bad("mixed dtypes", "Add", X, X.astype(np.float64)),
    bad("mixed dtypes", "Concat", X, X.astype(np.int32), axis=0),
    bad("dtype from a later opset", "Relu", X.astype(np.int32), opset=13),
    bad("missing input", "Add", X),
    bad("extra input", "Relu", X, X),
    bad("missing attribute", "Concat", X, X),
    bad("unknown attribute", "Relu", X, alpha=1.0),
    bad("attribute of another type", "LeakyRelu", X, alpha="steep"),
    bad("unknown dtype", "Cast", X, to=999),
    bad("inner sizes", "MatMul", X, X),
    bad("batch sizes", "MatMul", ones(2, 3, 3), ones(4, 3, 3)),
    bad("scalar", "MatMul", f32(1), X),
    bad("inner sizes", "Gemm", X, X),
    bad("bias", "Gemm", X, X, ones(3), transB=1),
    bad("inner sizes", "MatMulInteger", BYTES, BYTES),
    bad("sizes of one letter", "Einsum", X, X, equation="ij,jk->ik"),
    bad("unknown output letter", "Einsum", X, equation="ij->k"),
    bad("not square", "Det", X),
    bad("element count", "Reshape", X, [4, 2]),
    bad("two inferred sizes", "Reshape", X, [-1, -1]),
    bad("negative size", "Reshape", X, [-2, -3]),
    bad("count that overflows to six", "Reshape", X, [2**62 + 3, 2**62 + 2, 2**62 + 1]),
    bad("negative size", "ConstantOfShape", i64([2, -1])),
    bad("size other than one", "Squeeze", X, [0]),
    bad("repeated axis", "Unsqueeze", X, [0, 0]),
    bad("repeated axis", "Transpose", X, perm=[0, 0]),
    bad("too few axes", "Transpose", IMAGE, perm=[1, 0]),
    bad("other sizes differ", "Concat", X, ones(2, 4), axis=0),
    bad("ranks differ", "Concat", X, ones(3), axis=0),
    bad("lengths", "Split", X, [1, 1], axis=1, outputs=2),
    bad("negative length", "Split", X, [4, -1], axis=1, outputs=2),
    bad("zero step", "Slice", X, [0], [2], [0], [0]),
    bad("fewer ends than starts", "Slice", X, [0, 0], [2]),
    bad("negative repeats", "Tile", X, [1, -1]),
    bad("too few repeats", "Tile", X, [2]),
    bad("too few pads", "Pad", X, [1, 1]),
    bad("crop past the end", "Pad", X, [-2, 0, -1, 0]),
    bad("unknown mode", "Pad", X, [1, 1, 1, 1], mode="mirror"),
    bad("edge of nothing", "Pad", ones(0), [1, 1], mode="edge"),
    bad("zero step", "Range", i64(0), i64(5), i64(0)),
    bad("k too large", "TopK", X, [4], outputs=2),
    bad("negative k", "TopK", X, [-1], outputs=2),
    bad("empty axis", "ArgMax", ones(0, 3)),
    bad("block size", "DepthToSpace", IMAGE, blocksize=2),
    bad("zero block size", "SpaceToDepth", IMAGE, blocksize=0),
    bad("channels", "Conv", IMAGE, ones(2, 3, 1, 1)),
    bad("zero groups", "Conv", IMAGE, ones(2, 2, 1, 1), group=0),
    bad("zero stride", "Conv", IMAGE, ones(2, 2, 1, 1), strides=[0, 1]),
    bad("bias", "Conv", IMAGE, ones(2, 2, 1, 1), ones(3)),
    bad("kernel rank", "Conv", IMAGE, ones(2, 2, 1)),
    bad("kernel larger than the image", "Conv", IMAGE, ones(2, 2, 7, 7)),
    bad("channels", "ConvTranspose", IMAGE, ones(3, 2, 1, 1)),
    bad("kernel rank", "MaxPool", IMAGE, kernel_shape=[2]),
    bad("empty kernel", "AveragePool", IMAGE, kernel_shape=[0, 1]),
    bad("unknown padding", "MaxPool", IMAGE, kernel_shape=[2, 2], auto_pad="SAME"),
    bad("neither scales nor sizes", "Resize", IMAGE),
    bad("too few scales", "Resize", IMAGE, None, [2.0, 2.0]),
    bad("negative scale", "Resize", IMAGE, None, [1.0, 1.0, -1.0, 1.0]),
    bad("something from nothing", "Resize", ones(0), None, None, [3]),
    bad("scale length", "BatchNormalization", IMAGE, ones(3), ones(2), ones(2), ones(2)),
    bad("scale length", "LayerNormalization", X, ones(2)),
    bad("groups", "GroupNormalization", IMAGE, ones(2), ones(2), num_groups=3),
    bad("scale length", "DequantizeLinear", BYTES, ones(2)),
    bad("weight size", "LSTM", ones(2, 1, 3), ones(1, 8, 4), ones(1, 8, 2), hidden_size=2),
    bad("head sizes", "Attention", IMAGE, ones(1, 2, 4, 3), IMAGE, opset=23),
    bad("head counts", "Attention", ones(1, 3, 4, 4), IMAGE, IMAGE, opset=23),
    bad("index rank", "GatherElements", X, i64([0])),
    bad("indices wider than the data", "GatherElements", X, i64([[0] * 4])),
    bad("tuple longer than the rank", "GatherND", X, i64([[0, 0, 0]])),
    bad("update shape", "ScatterElements", X, i64([[0, 0]]), X),
    bad("update shape", "ScatterND", X, i64([[0]]), X),
    bad("condition selects past the end", "Compress", X, np.ones(3, bool), axis=0),
]


@pytest.mark.parametrize("optimize", [True, False], ids=["optimised", "plain"])
@pytest.mark.parametrize(("op_type", "inputs", "attributes"), INVALID)
def test_invalid_node(target, op_type, inputs, attributes, optimize):
    with pytest.raises(sx.Error, match=f"'{NODE}'"):
        target.run(*one_node(op_type, inputs, **attributes), optimize=optimize)


# Each makes the inputs from an index, of which 1 is valid and 3 is not.
INDEXED = {
    "Gather": lambda i: [ones(2, 3), i64([0, i])],
    "GatherElements": lambda i: [ones(2, 3), i64([[0, i, 0]])],
    "GatherND": lambda i: [ones(2, 3), i64([[0, 0], [i, 0]])],
    "ScatterElements": lambda i: [ones(2, 3), i64([[0, i, 0]]), ones(1, 3)],
    "ScatterND": lambda i: [ones(2, 3), i64([[0, i]]), ones(1)],
    "NegativeLogLikelihoodLoss": lambda i: [ones(2, 2), i64([0, i])],
    "SoftmaxCrossEntropyLoss": lambda i: [ones(2, 2), i64([0, i])],
    "ReverseSequence": lambda i: [ones(2, 2), i64([1, i])],
    "RoiAlign": lambda i: [ones(2, 1, 2, 2), f32([[0, 0, 1, 1]]), i64([i])],
    "TensorScatter": lambda i: [ones(1, 3, 2), ones(1, 1, 2), i64([i])],
}


@pytest.mark.parametrize("index", [3, -4, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("op_type", INDEXED)
def test_index_out_of_range(target, op_type, index):
    model, good = one_node(op_type, INDEXED[op_type](1), opset=24)
    _, out_of_range = one_node(op_type, INDEXED[op_type](index))
    loaded = target.load(model)
    before = loaded.run(good)["y0"]
    with pytest.raises(sx.Error, match=f"'{NODE}'"):
        loaded.run(out_of_range)
    assert_right(loaded.run(good)["y0"], before, before.dtype, slack=0)  # the model is still usable
    with pytest.raises(sx.Error, match=f"'{NODE}'"):
        target.run(model, freeze(model, out_of_range))
