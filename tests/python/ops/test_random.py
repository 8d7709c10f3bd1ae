"""What seeds promise, and that draws are independent. The sweep checks the distributions."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.one_node import run_node
from support.text_models import f32, i64, ones, text_model

pytestmark = pytest.mark.targets("cpu", "cuda*")


def test_unseeded_draws_differ_between_nodes_trips_and_runs(target):
    body = """a = RandomUniform <shape = [1, 500]> () b = RandomUniform <shape = [1, 500]> ()
        c = Loop (n, "") <body = g (int64 i, bool go) => (bool go, float[500] d) {
            d = RandomUniform <shape = [500]> () }>
        y = Concat <axis = 0> (a, b, c)"""
    loaded = target.load(text_model(body, {"n": i64(3)}))
    rows = np.concatenate([loaded.run({"n": i64(3)})["y"] for _ in range(2)])
    assert np.abs(np.corrcoef(rows) - np.eye(10)).max() < 0.3  # 6.7 standard deviations


def test_a_seed_fixes_the_draw(target):
    def draw(seed):
        return run_node(target, "RandomNormalLike", [ones(2000)], seed=seed)

    assert_array_equal(draw(1.0), draw(1.0))
    assert abs(np.corrcoef(draw(1.0), draw(1.5))[0, 1]) < 0.1
    assert abs(np.corrcoef(draw(1.0)[1:], draw(1.0)[:-1])[0, 1]) < 0.1


def test_the_first_element_is_drawn_like_the_others(target):
    loaded = target.load(text_model("y = RandomUniform <shape = [2]> ()", {}))
    assert abs(np.mean([loaded.run({})["y"] for _ in range(200)], axis=0) - 0.5).max() < 0.15  # 7 deviations


def test_rounding_does_not_reach_the_upper_end(target):
    assert run_node(target, "RandomUniform", [], shape=[20_000], dtype=16, seed=0.0).max() < 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bernoulli_draws_each_element_with_its_own_chance(target, dtype):
    chances = np.broadcast_to(np.linspace(0, 1, 11, dtype=dtype), (4000, 11))
    drawn = run_node(target, "Bernoulli", [chances], seed=0.0)
    assert drawn.dtype == dtype
    assert set(np.unique(drawn)) == {0, 1}
    assert np.all(np.abs(drawn.mean(0) - chances[0]) <= 5 * np.sqrt(chances[0] * (1 - chances[0]) / 4000))


@pytest.mark.parametrize("classes", [1, 2, 3, 8, 9, 100])
def test_multinomial_reaches_every_possible_class_and_no_other(target, classes):
    possible = np.arange(classes) % 3 == (classes - 1) % 3
    logits = f32(np.where([possible, possible[::-1]], 500, -np.inf))
    drawn = run_node(target, "Multinomial", [logits], sample_size=1000, seed=0.0)
    for row, allowed in zip(drawn, logits > 0, strict=True):
        assert_array_equal(np.unique(row), np.flatnonzero(allowed))


def test_seeded_dropout_follows_the_mersenne_twister(target):
    y, mask = run_node(target, "Dropout", [ones(30, 40), f32(0.75), np.array(True)], 2, seed=123)
    assert_array_equal(mask, np.random.RandomState(123).uniform(size=(30, 40)) >= 0.75)
    assert_array_equal(y, 4 * mask)
