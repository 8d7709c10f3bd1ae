"""A plan that was traced with other sizes or numbers gives what a fresh one gives."""

import numpy as np
import pytest
from onnx import numpy_helper
from support.peers import normal
from support.text_models import f32, i64, ints, text_model

import sardonyx as sx
from sardonyx import ort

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


def either(from_shape, computed):
    return (
        f"r = If (c) <then_branch = t () => (float[] o) {{ {from_shape} }}, "
        f"else_branch = e () => (float[] o) {{ {computed} }}> "
    )


@pytest.mark.parametrize("first", [True, False])
def test_a_node_that_reads_twice_gets_each_value(target, first):
    def feeds(c, axis):
        return {"c": np.array(c), "x": f32([[1, 2]]), "t": f32(-3), "axis": f32(axis)}

    body = either('s = Size (x) o = Cast <to = "FLOAT"> (s)', "o = Neg (t)") + "y = Tile (x, r, axis)"
    model = sx.load(text_model(body, feeds(True, 0), opset=5, dynamic=True), target=target)
    model.run(feeds(first, 0))
    assert model.run(feeds(not first, 1))["y"].tolist() == [[1, 2] * (3 if first else 2)]


@pytest.mark.parametrize("first", [True, False])
def test_rounding_does_not_follow_the_first_branch(target, first):
    v = np.linspace(0.01, 1, 40, dtype=np.float32)
    feeds = {"c": np.array(not first), "x": v[:3], "v": v}
    body = either("s = Shape (x) f = Cast <to = 1> (s) o = Mul (f, w)", "o = Abs (v)")
    model = text_model(body + "z = NonZero (x) y = Tanh (r)", feeds, "yz", dynamic=True)
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_value = 40
    model.graph.initializer.append(numpy_helper.from_array(v, "w"))
    used = sx.load(model, target=target)
    used.run(feeds | {"c": np.array(first)})
    np.testing.assert_array_equal(used.run(feeds)["y"], sx.load(model, target=target).run(feeds)["y"])


def test_seeded_draws_do_not_follow_the_plans_that_were_tried(monkeypatch):
    monkeypatch.setattr("sardonyx.ort._runner._seed", None)
    model = text_model(
        "w = Add (x, z) y = RandomUniform <shape = [2]> ()",
        {"x": normal(3), "z": normal(3)},
        "yw",
        dynamic=True,
    )

    def second_draw(first):
        ort.set_seed(1)
        session = ort.InferenceSession(model.SerializeToString())
        session.run(None, {"x": normal(3), "z": normal(first)})
        return session.run(None, {"x": normal(3), "z": normal(3)})[0]

    np.testing.assert_array_equal(second_draw(1), second_draw(3))
