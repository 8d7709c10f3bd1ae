"""A plan that was traced with other sizes or numbers gives what a fresh one gives."""

import numpy as np
import pytest
from onnx import numpy_helper
from support.peers import normal
from support.text_models import i64, ints, text_model

import sardonyx as sx

pytestmark = pytest.mark.targets("cpu", "cuda*")

LAYOUTS = {
    "channels last": "c = Conv (x, w) t = Relu (c)",
    "transposed": "c = Transpose <perm = [0, 1, 3, 2]> (x) t = Exp (c)",
    "joined": "c = Exp (x) d = Neg (x) j = Concat <axis = 3> (c, d) t = Abs (j)",
}
SUMS = {
    "pool": "y = GlobalAveragePool (t)",
    "channels": ints("one", [1]) + "y = ReduceSum (t, one)",
    "normalization": "y = MeanVarianceNormalization (t)",
}


@pytest.mark.parametrize("sums", SUMS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_order_of_a_sum_does_not_follow_the_first_sizes(target, layout, sums):
    x = normal(2, 16, 9, 21)
    model = text_model(f"{LAYOUTS[layout]} {SUMS[sums]}", {"x": x}, dynamic=True)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 16
    model.graph.initializer.append(numpy_helper.from_array(normal(16, 16, 1, 1), "w"))
    fresh = sx.load(model, target=target)(x)
    for first in [(0, 16, 9, 21), (1, 16, 1, 1), (2, 16, 9, 1)]:
        used = sx.load(model, target=target)
        used(normal(*first))
        np.testing.assert_array_equal(used(x), fresh)


@pytest.mark.parametrize("factor", [1000000, -3 * 10**12])
def test_a_product_that_wraps_is_not_cancelled(target, factor):
    body = ints("k", [factor]) + ints("d", [1000]) + "p = Mul (x, k) q = Div (p, d) r = Mod (p, d)"
    model = sx.load(text_model(body, {"x": i64([0])}, "qr"), target=target)
    for number in (5, 17 * 10**14, 7, -(2**62) - 1):
        wrapped = int((i64([number]) * factor)[0])
        quotient = abs(wrapped) // 1000 * (1 if wrapped > 0 else -1)
        assert [each.item() for each in model(i64([number]))] == [quotient, wrapped % 1000]
    assert model.lowerings == 2


def test_a_loop_whose_state_begins_to_wrap(target):
    body = """one = Constant <value = int64 {1}> () k = Constant <value = int64 {1103515245}> ()
        three = Constant <value = int64 {3}> ()
        last, y = Loop (n, "", one) <body = b (int64 i, bool c, int64 a) => (bool c, int64 next, int64 r) {
            p = Mul (a, k) next = Add (p, one) r = Mod (p, three) }>"""
    assert sx.load(text_model(body, {"n": i64(8)}), target=target)(8).tolist() == [0, 0, 1, 2, 2, 0, 0, 0]
