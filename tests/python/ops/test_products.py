"""Einsum and GroupedMatMul against NumPy."""

import numpy as np
import pytest
from support.one_node import NODE, one_node, run_node
from support.peers import codes

import sardonyx as sx
from sardonyx.testing import assert_close

pytestmark = pytest.mark.targets("cpu", "cuda*")

EQUATIONS = [
    ("ii", [(3, 3)]),
    ("iji->ij", [(3, 2, 3)]),
    ("iii->i", [(3, 3, 3)]),
    ("bA", [(2, 3)]),
    (",i->i", [(), (3,)]),
    ("i,j", [(2,), (3,)]),
    ("ij,ij->", [(2, 3), (2, 3)]),
    ("ij,jk->ki", [(2, 1), (3, 4)]),
    ("ij,jk", [(2, 0), (0, 4)]),
    ("...ij, ...jk", [(2, 1, 2, 3), (5, 3, 4)]),
    ("i...j,j...->...i", [(2, 4, 1, 3), (3, 1, 5)]),
    ("bhqd,bkhd->bhqk", [(2, 3, 4, 5), (2, 6, 3, 5)]),
    ("abc,cd,ae,d->be", [(2, 3, 4), (4, 5), (2, 6), (5,)]),
    ("ia,ja,ka->ijk", [(2, 3), (4, 3), (5, 3)]),
    (",".join(["ij"] * 11) + "->j", [(2, 3)] * 11),
]


@pytest.mark.parametrize("dtype", [np.float64, np.int8])
@pytest.mark.parametrize(("equation", "shapes"), EQUATIONS)
def test_einsum(target, equation, shapes, dtype):
    operands = [codes(*s, dtype=np.int8, low=-9, high=9, seed=i).astype(dtype) for i, s in enumerate(shapes)]
    want = np.asarray(np.einsum(equation, *operands))
    assert_close(run_node(target, "Einsum", operands, equation=equation), want, rtol=0, atol=0)


def test_einsum_takes_the_cheap_order(target):
    tall = np.ones((20_000, 2), np.float32)
    model, feeds = one_node("Einsum", [tall, tall, tall], equation="ia,ja,jb->ib")
    y = target.run(model, feeds, memory_limit=50 << 20)["y0"]  # the first pair's product alone is 1.6 GB
    assert_close(y, np.full_like(tall, 40_000))


@pytest.mark.parametrize("groups", [1, 5, 100])
def test_grouped_matmul_follows_each_run_s_choices(target, groups):
    weights, bias = codes(groups, 4, 3).astype(np.float32), codes(groups, 3).astype(np.float32)
    loaded = None
    for rows in (7, 2, 0, 40):
        x, choices = codes(rows, 4).astype(np.float32), codes(rows, 2, dtype=np.int32, low=0, high=groups - 1)
        model, feeds = one_node("GroupedMatMul", [x, weights, choices, bias], opset=29)
        loaded = loaded or target.load(model)
        assert_close(loaded.run(feeds)["y0"], np.einsum("mk,mskn->msn", x, weights[choices]) + bias[choices])


@pytest.mark.parametrize("choice", [-1, 2])
def test_a_group_out_of_range_names_the_node(target, choice):
    inputs = [np.ones((1, 2), np.float32), np.ones((2, 2, 2), np.float32), np.array([[choice]])]
    with pytest.raises(sx.InputError, match=f"'{NODE}'"):
        run_node(target, "GroupedMatMul", inputs, opset=29)


@pytest.mark.parametrize(
    ("equation", "shapes", "want"),
    [(",i->", [(), (0,)], ()), ("j,ij->j", [(2,), (0, 2)], (2,)), ("i,i,j->j", [(0,), (0,), (3,)], (3,))],
)
def test_einsum_of_no_terms_is_zero_beside_an_infinity(target, equation, shapes, want):
    inputs = [np.full(shape, np.inf, np.float32) for shape in shapes]
    got = run_node(target, "Einsum", inputs, equation=equation)
    np.testing.assert_array_equal(got, np.zeros(want, np.float32), strict=True)
