"""Gradient, against central differences of the same graph in float64."""

import re

import numpy as np
import pytest
from onnx import helper
from support.text_models import i64, ints, text_model

import sardonyx as sx

pytestmark = pytest.mark.targets("cpu")

TRAINING = "ai.onnx.preview.training"
UNARY = "Neg Abs Sqrt Exp Log Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Atanh Erf Sigmoid Gelu Softplus"
UNARY += (
    " Softmax LogSoftmax Reciprocal Floor Mish Transpose Flatten ReduceSum ReduceMean ReduceMax ReduceProd"
)
UNARY += " ReduceL2 ReduceLogSumExp LpNormalization Trilu"
IMAGE = (2, 4, 5, 6)


def case(body, *shapes):
    return pytest.param(body, shapes, id=re.findall(r"= ([A-Z]\w+)", body)[-1])


CASES = [
    *(case(f"y = {op_type} (a)", (3, 4)) for op_type in UNARY.split()),
    *(
        case(f"y = {op} (a, b)", (3, 1), (2, 1, 4))
        for op in ("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max")
    ),
    case("d = Sub (a, b) y = Relu (d)", (3, 4), (4,)),
    case("d = Sub (a, b) y = Elu (d)", (3, 4), (4,)),
    case("y = MatMul (a, b)", (2, 3, 4), (4, 5)),
    case("y = Gemm <transB = 1, alpha = 0.5> (a, b, c)", (3, 4), (5, 4), (5,)),
    case('y = Einsum <equation = "ii,ij->j"> (a, b)', (3, 3), (3, 4)),
    case(
        "y = Conv <group = 2, strides = [2, 1], pads = [1, 0, 2, 1], dilations = [1, 2]> (a, b, c)",
        IMAGE,
        (6, 2, 3, 2),
        (6,),
    ),
    case("y = ConvTranspose <strides = [2, 2]> (a, b)", IMAGE, (4, 3, 3, 3)),
    case("y = MaxPool <kernel_shape = [3, 2], strides = [2, 1], pads = [1, 1, 1, 0]> (a)", IMAGE),
    case("y = AveragePool <kernel_shape = [2, 3], pads = [1, 1, 0, 0]> (a)", IMAGE),
    case("y = LayerNormalization <stash_type = 11> (a, b, c)", (3, 4), (4,), (4,)),
    case("y = Attention (a, b, c)", IMAGE, IMAGE, IMAGE),
    case("y = Concat <axis = 1> (a, b, a)", (2, 3), (2, 1)),
    case(f"{ints('f', [-1])} {ints('e', [0])} {ints('k', [-2])} y = Slice (a, f, e, f, k)", (2, 6)),
    case(f'{ints("p", [1, 5, 0, 2])} y = Pad <mode = "reflect"> (a, p)', (2, 3)),
    case(f"{ints('r', [2, 3])} y = Tile (a, r)", (2, 3)),
    case(f"{ints('i', [2, 0, 2, -1])} y = Gather <axis = 1> (a, i)", (2, 4)),
    case(f"{ints('i', [3, 0])} y = ScatterElements (a, i, b)", (5,), (2,)),
    case(f'{ints("i", [3, 3])} y = ScatterElements <reduction = "add"> (a, i, b)', (5,), (2,)),
    case(f"{ints('k', [2])} y, i = TopK <axis = 0> (a, k)", (5, 3)),
    case("axis = Constant <value_int = 1> () y = CumSum <reverse = 1, exclusive = 1> (a, axis)", (2, 5)),
    case(f"{ints('t', [1, 0, 3])} y = SoftmaxCrossEntropyLoss (a, t)", (3, 4)),
    case("y = DFT (a)", (1, 70, 2)),
    case("y = Identity (a)", (2,), (3,)),
]


def with_gradient(model, xs, zs, y, inputs=None):
    outputs = [f"d{x}" for x in xs]
    node = helper.make_node("Gradient", inputs or [*xs, *zs], outputs, "slope", domain=TRAINING, xs=xs, y=y)
    if zs:
        node.attribute.append(helper.make_attribute("zs", zs))
    model.graph.node.append(node)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    model.opset_import.add(domain=TRAINING, version=1)
    return model


@pytest.mark.parametrize(("body", "shapes"), CASES)
def test_against_central_differences(target, body, shapes):
    rng = np.random.default_rng(0)
    feeds = {name: rng.uniform(0.1, 0.9, shape) for name, shape in zip("abc", shapes, strict=False)}
    # The sine gives each element of y a weight of its own.
    model = text_model(
        body + " s = Sin (y) loss = ReduceSum <keepdims = 0> (s)", feeds, ["loss"], dynamic=True
    )
    loaded = target.load(with_gradient(model, list(feeds), [], "loss"))
    gradients = loaded.run(feeds)
    for name, x in feeds.items():
        assert gradients[f"d{name}"].shape == x.shape
        direction = rng.normal(size=x.shape)
        ahead, behind = (loaded.run(feeds | {name: x + h * direction})["loss"] for h in (1e-6, -1e-6))
        along = (gradients[f"d{name}"] * direction).sum()
        assert along == pytest.approx((ahead - behind) / 2e-6, rel=1e-5, abs=1e-7)


def test_the_inputs_are_the_point_and_xs_may_be_intermediate(target):
    feeds = {"a": np.array([1.0, 2.0]), "w": np.array([3.0, 5.0]), "p": np.array([7.0, 11.0])}
    model = text_model("h = Exp (a) q = Mul (h, h) y = Mul (q, w)", feeds)
    got = target.run(with_gradient(model, ["h"], ["w"], "y", inputs=["p", "w"]), feeds)
    assert got["dh"].tolist() == [42, 110]


def test_a_gradient_of_a_gradient(target):
    feeds = {"a": np.array([0.0, 0.7])}
    model = with_gradient(text_model("s = Sin (a) y = Mul (s, s)", feeds), ["a"], [], "y")
    model.graph.node.append(helper.make_node("Gradient", ["a"], ["dda"], domain=TRAINING, xs=["a"], y="da"))
    model.graph.output.append(helper.make_empty_tensor_value_info("dda"))
    np.testing.assert_allclose(target.run(model, feeds)["dda"], 2 * np.cos(2 * feeds["a"]), rtol=1e-12)


def test_the_branch_not_taken_may_have_no_slope(target):
    feeds = {"a": np.array([-1.0, 0.0, 4.0]), "z": np.array(0.0)}
    model = text_model("c = Greater (a, z) r = Sqrt (a) y = Where (c, r, a)", feeds)
    assert target.run(with_gradient(model, ["a"], ["z"], "y"), feeds)["da"].tolist() == [1, 1, 0.25]


@pytest.mark.parametrize("extreme", ["ReduceMax", "MaxPool <kernel_shape = [3]>"])
def test_an_infinite_slope_reaches_only_the_maximum(target, extreme):
    feeds = {"a": np.array([[[-1.0, 0.0, -2.0]]])}
    model = text_model(f"m = {extreme} (a) y = Sqrt (m)", feeds)
    assert target.run(with_gradient(model, ["a"], [], "y"), feeds)["da"].ravel().tolist() == [0, np.inf, 0]


@pytest.mark.parametrize(
    "body",
    [
        "y = Det (a)",
        'y = Loop (n, "", a) <body = b (int64 i, bool c, double v) => (bool c, double u) { u = Sin (v) }>',
    ],
    ids=["host", "loop"],
)
def test_what_cannot_be_differentiated_says_so(target, body):
    feeds = {"a": np.eye(2), "n": i64(2)}
    with pytest.raises(sx.UnsupportedError, match=r"'slope'.*cannot differentiate"):
        target.run(with_gradient(text_model(body, feeds), ["a"], ["n"], "y"), feeds)
