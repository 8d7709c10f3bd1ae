"""Formulas whose steps would cancel, overflow or wrap, although their results are ordinary numbers."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper
from support import strategies as draws
from support.one_node import one_node, run_node
from support.text_models import f32, i64

import sardonyx as sx

pytestmark = pytest.mark.targets("cpu", "cuda*")


def run_ml(target, op_type, x, **attributes):
    model, feeds = one_node(op_type, [x], domain="ai.onnx.ml", **attributes)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    return target.run(model, feeds)["y0"]


@pytest.mark.parametrize("column", [[0, 0, 0], [1.7e9] * 3, [1.7e9, 0, -3e12]], ids=["small", "far", "wide"])
@pytest.mark.parametrize("others", [0, 2])
def test_an_rbf_kernel_with_a_large_feature(target, column, others):
    vectors = f32(np.c_[column, np.arange(3 * others).reshape(3, others) / 3])
    x = np.concatenate([vectors, vectors + f32([0] + [0.7] * others), vectors[:1] + np.inf])
    weights = [1.0, -2.0, 4.0]
    machine = {"kernel_type": "RBF", "kernel_params": [0.5, 0, 3], "coefficients": weights, "rho": [0.0]}
    got = run_ml(target, "SVMRegressor", x, n_supports=3, support_vectors=vectors.ravel().tolist(), **machine)
    distances = np.square(x[:, None].astype(float) - vectors).sum(-1)
    assert_allclose(got[:, 0], np.exp(-0.5 * distances) @ weights, rtol=1e-6)


def test_an_absent_class_is_not_the_largest_score(target):
    identity = {"coefficients": np.eye(3).ravel().tolist(), "targets": 3, "post_transform": "SOFTMAX_ZERO"}
    got = run_ml(target, "LinearRegressor", f32([[0, -110, -111]]), **identity)
    assert_allclose(got, [[0, 1 / (1 + 1 / np.e), 1 / (1 + np.e)]], rtol=1e-6)


def test_features_at_the_ends_of_their_types(target):
    rows = f32([[3e19, 4e19], [3e-24, 4e-24]])
    assert_allclose(run_ml(target, "Normalizer", rows, norm="L2"), [[0.6, 0.8]] * 2, rtol=1e-6)
    times = i64([[1700000001, 1700000050]])
    assert_array_equal(run_ml(target, "Scaler", times, offset=[1.7e9], scale=[1.0]), [[1, 50]])


def test_nan_is_no_category(target):
    x = f32([np.nan, 0])
    assert_array_equal(run_ml(target, "OneHotEncoder", x, cats_int64s=[0, 1]), [[0, 0], [1, 0]])
    with pytest.raises(sx.InputError, match="one of the categories"):
        run_ml(target, "OneHotEncoder", x, cats_int64s=[0, 1], zeros=0)


@draws.seeded(60)
@given(st.sampled_from(["int32", "uint32", "int64", "uint64"]), st.data())
def test_a_mean_of_integers_is_exact(target, dtype, data):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = st.sampled_from([low, low + 1, 0, 1, 2, high - 1, high]) | st.integers(low, high)
    row = data.draw(st.lists(numbers, min_size=1, max_size=7))
    got = run_node(target, "ReduceMean", [np.array([row, row], dtype), [1]], keepdims=0)
    assert got.tolist() == [int(Fraction(sum(row), len(row)))] * 2


def test_batch_normalization_of_a_constant_column(target):
    x = f32([[123456]])
    assert run_node(target, "BatchNormalization", [x, [1.3], [0.25], [123456.0], [0.0]]) == 0.25


def test_grid_sample_of_bytes_neither_loses_one_nor_wraps(target):
    grid = f32(np.random.default_rng(0).uniform(-0.6, 0.6, (1, 1, 200, 2)))
    assert (run_node(target, "GridSample", [np.full((1, 1, 3, 3), 255, np.uint8), grid]) == 255).all()
    edge, grid = np.uint8([[[[0, 255, 255, 0, 0, 0]]]]), f32([[[[-0.33, 0], [0.33, 0], [0, 0]]]])
    assert run_node(target, "GridSample", [edge, grid], mode="cubic").ravel().tolist() == [255, 0, 127]


def test_grid_sample_at_infinity_along_an_axis_of_one_pixel(target):
    inputs = [f32([[[[10, 20, 30, 40]]]]), f32([[[[0, np.inf]]]])]
    assert run_node(target, "GridSample", inputs, padding_mode="border", align_corners=1) == 25


def test_pools_of_a_high_power(target):
    x = f32([[[100, 200, 0.001, 0.002]]])
    got = run_node(target, "LpPool", [x], kernel_shape=[2], strides=[2], p=20)
    assert_allclose(got, [[[200, 0.002]]], rtol=1e-6)
    assert run_node(target, "GlobalLpPool", [x.astype(np.float16)], p=20) == 200


def test_a_uniform_range_wider_than_float32(target):
    drawn = run_node(target, "RandomUniform", [], shape=[99], low=-2e38, high=2e38, seed=1.0)
    assert -2e38 <= drawn.min() < -1e38 and 1e38 < drawn.max() < 2e38


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("9007199254740993.0", np.int64(2**53 + 1)),
        ("-7.9", np.int64(-7)),
        ("1.5e3", np.int64(1500)),
        ("1.00000005960464477539062500001", np.float32(1 + 2**-23)),
        ("1e50", np.float32(np.inf)),
        ("-1e5000", np.float64(-np.inf)),
        ("1e-5000", np.float64(0)),
    ],
)
def test_text_is_rounded_once(target, text, want):
    to = helper.np_dtype_to_tensor_dtype(want.dtype)
    assert run_node(target, "Cast", [np.array([text], object)], to=to) == want


def test_limits_that_only_a_step_would_pass(target):
    assert run_node(target, "Range", [f32(5), f32(-1e30), f32(1)]).shape == (0,)
    x, repeats = np.arange(2, dtype=np.float32).reshape([2] + [1] * 19), i64([2] + [1] * 18 + [3])
    assert_array_equal(run_node(target, "Tile", [x, repeats]), np.tile(x, repeats), strict=True)
