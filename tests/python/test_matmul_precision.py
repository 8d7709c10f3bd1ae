"""`matmul_precision` lets the factors of float32 products be rounded, and nothing else."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper
from support.peers import normal

import sardonyx as sx

PRODUCTS = [
    ("MatMul", (1, 64), (64, 130), {}),
    ("MatMul", (2, 37, 51), (51, 29), {}),
    ("MatMul", (200, 2601), (2601, 9), {}),
    ("Conv", (2, 3, 19, 17), (24, 3, 5, 5), {"pads": [2] * 4, "strides": [2, 2]}),
    ("Conv", (1, 33, 12, 12), (40, 33, 3, 3), {"pads": [1] * 4}),
    ("Conv", (1, 34, 9, 9), (36, 17, 3, 3), {"group": 2, "dilations": [2, 2], "pads": [2] * 4}),
    ("Conv", (1, 47, 7, 7), (21, 47, 1, 1), {}),
]


def product(operator, x, w, **attributes):
    """With a constant second factor, and a term that bfloat16 cannot hold."""
    graph = helper.make_graph(
        [
            helper.make_node(operator, ["x", "w"], ["p"], **attributes),
            helper.make_node("Add", ["p", "b"], ["y"]),
        ],
        "product",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(w, "w"), numpy_helper.from_array(np.array(1.003, x.dtype), "b")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)


def exactly(operator, x, w, **attributes):
    x = x.astype(np.float64)
    return sx.load(product(operator, x, w.astype(np.float64), **attributes), optimize=False)(x)


def distance(got, want):
    return np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want)


def bfloat16(x):
    return x.astype(ml_dtypes.bfloat16)


@pytest.fixture
def with_dots(isa, monkeypatch):
    monkeypatch.setenv("SARDONYX_FEATURES", "bf16")
    if not sx.targets()[0].available:
        pytest.skip(f"this machine has no bf16 with {isa}")


@pytest.mark.parametrize(("operator", "x_shape", "w_shape", "attributes"), PRODUCTS)
def test_only_the_factors_are_rounded(with_dots, operator, x_shape, w_shape, attributes):
    x, w = normal(*x_shape), normal(*w_shape, seed=1)
    model = sx.load(product(operator, x, w, **attributes), matmul_precision="bfloat16")
    assert distance(model(x), exactly(operator, bfloat16(x), bfloat16(w), **attributes)) < 2e-6
    assert distance(model(x), exactly(operator, x, w, **attributes)) > 5e-4
    assert "bfloat16 by bfloat16" in model.explain({"x": x})
    np.testing.assert_array_equal(model.run({"x": x}, outputs=["w"])["w"], w)


@pytest.mark.parametrize(("operator", "x_shape", "w_shape", "attributes"), PRODUCTS)
def test_products_of_bfloat16_need_no_permission(with_dots, operator, x_shape, w_shape, attributes):
    x, w = bfloat16(normal(*x_shape)), bfloat16(normal(*w_shape, seed=1))
    model = sx.load(product(operator, x, w, **attributes))
    assert distance(model(x), exactly(operator, x, w, **attributes)) < 4e-3
    assert "bfloat16 by bfloat16" in model.explain({"x": x})


def test_a_layer_that_winograd_does_quicker_stays_float32(with_dots):
    x, w = normal(1, 32, 24, 24), normal(32, 32, 3, 3, seed=1)
    model = sx.load(product("Conv", x, w, pads=[1] * 4), matmul_precision="bfloat16")
    assert distance(model(x), exactly("Conv", x, w, pads=[1] * 4)) < 1e-5
    assert "Winograd" in model.explain({"x": x})


@pytest.mark.parametrize("permission", [None, "float32", "tf32"])
def test_the_cpu_rounds_to_nothing_else(with_dots, permission):
    x, w = normal(37, 51), normal(51, 29, seed=1)
    model = sx.load(product("MatMul", x, w), matmul_precision=permission)
    assert distance(model(x), exactly("MatMul", x, w)) < 2e-6
    assert "bfloat16" not in model.explain({"x": x})


def test_a_machine_with_nothing_quicker_computes_as_before(isa, monkeypatch):
    monkeypatch.setenv("SARDONYX_FEATURES", "none")
    x = normal(37, 51)
    source = product("MatMul", x, normal(51, 29, seed=1))
    model = sx.load(source, matmul_precision="bfloat16")
    np.testing.assert_array_equal(model(x), sx.load(source)(x))
    assert "bfloat16" not in model.explain({"x": x})


def test_a_value_reaches_only_its_own_sums(with_dots):
    """An odd depth is padded, and the padding must not read the next row."""
    x, w = normal(6, 5), normal(5, 20, seed=1)
    x[1, 0], x[3, 4], x[5] = np.nan, np.inf, 0
    y = sx.load(product("MatMul", x, w), matmul_precision="bfloat16")(x)
    np.testing.assert_allclose(y, exactly("MatMul", bfloat16(x), bfloat16(w)), atol=1e-5)


@pytest.mark.parametrize("permission", [None, "tf32", "bfloat16"])
@pytest.mark.parametrize(("operator", "x_shape", "w_shape", "attributes"), [PRODUCTS[2], PRODUCTS[4]])
def test_tf32_on_cuda(operator, x_shape, w_shape, attributes, permission):
    x, w = normal(*x_shape), normal(*w_shape, seed=1)
    model = sx.load(product(operator, x, w, **attributes), "cuda-sim", matmul_precision=permission)
    least, most = (1e-4, 1e-3) if permission else (0, 2e-6)
    assert least < distance(model(x), exactly(operator, x, w, **attributes)) < most
    assert ("TF32" in model.explain({"x": x})) == bool(permission)


def test_a_pickle_keeps_it(with_dots):
    x = normal(9, 64)
    model = sx.load(product("MatMul", x, normal(64, 64)), matmul_precision=sx.DType.bfloat16)
    assert "bfloat16 by" in pickle.loads(pickle.dumps(model)).explain({"x": x})


def test_it_must_be_known():
    with pytest.raises(sx.InputError, match="one of float32, tf32, bfloat16, got 'float16'"):
        sx.load(product("MatMul", normal(1, 2), normal(2, 2)), matmul_precision="float16")
