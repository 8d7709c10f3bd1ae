"""Lengths that a model sums from its mask are found on the host, and other sums are left to the target."""

import numpy as np
import pytest
from support.text_models import ints, text_model

import sardonyx as sx

pytestmark = pytest.mark.targets("cpu", "cuda-sim")

AXES = ints("first", [0]) + ints("last", [1]) + ints("one", [1])
RANDOM = np.random.default_rng(0)
MASKS = [RANDOM.integers(0, 3, shape) for shape in [(2, 5), (2, 5), (2, 9), (3, 4), (1, 1), (2, 0), (2, 5)]]


@pytest.mark.parametrize(
    ("lengths", "formula", "is_derived"),
    [
        ("n = ReduceSum <keepdims = 0> (m, last)", lambda m: m.sum(1), True),
        (
            "s = ReduceSum(m, last) t = Add(s, one) u = Mul(t, t) n = Squeeze(u, last)",
            lambda m: (m.sum(1) + 1) ** 2,
            True,
        ),
        (
            "c = Cast <to = 6> (m) s = ReduceSum <keepdims = 0> (c, last) n = Cast <to = 7> (s)",
            lambda m: m.sum(1),
            True,
        ),
        (
            "b = Cast <to = 9> (m) c = Cast <to = 7> (b) n = ReduceSum <keepdims = 0> (c, last)",
            lambda m: (m > 0).sum(1),
            False,
        ),
        ("s = ReduceSum <keepdims = 0> (m, first) n = Slice(s, first, one)", lambda m: m.sum(0)[:1], False),
        ("s = ReduceSum <keepdims = 0> (m) n = Unsqueeze(s, first)", lambda m: m.sum()[None], False),
        (
            "t = Slice(m, first, one, last) n = ReduceSum <keepdims = 0> (t, last)",
            lambda m: m[:, :1].sum(1),
            False,
        ),
        ("t = Add(m, one) n = ReduceSum <keepdims = 0> (t, last)", lambda m: (m + 1).sum(1), False),
    ],
)
def test_a_shape_follows_the_mask(target, lengths, formula, is_derived):
    model = sx.load(
        text_model(f"{AXES} {lengths} y = ConstantOfShape(n)", {"m": MASKS[0]}, dynamic=True), target=target
    )
    for mask in MASKS:
        for given in (mask, np.asfortranarray(mask), sx.Tensor(mask).to(target)):
            assert model.run({"m": given})["y"].shape == tuple(formula(mask))
    assert ("ReduceSum" not in model.explain({"m": MASKS[0]})) == is_derived
