"""Random graphs give NumPy's answer with the optimiser on and off, at each size that a model meets."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import strategies as draws
from support.patterns import OPENINGS
from support.random_graphs import RandomGraph


# With one seed, a shorter graph is the start of a longer one, so Hypothesis shrinks to the first bad node.
@pytest.mark.targets("cpu", "cuda*")
@draws.seeded(300)
@given(st.integers(0, 2**32), st.integers(1, 14))
def test_optimised_and_plain_agree_with_numpy(target, seed, steps):
    check_both_ways(target, RandomGraph(seed, steps))


@pytest.mark.targets("cpu", "cuda*")
@pytest.mark.parametrize("opening", OPENINGS, ids=lambda opening: opening.__name__)
@draws.seeded(60)
@given(st.integers(0, 2**32), st.integers(0, 3))
def test_fusion_patterns_and_their_near_misses(target, opening, seed, steps):
    check_both_ways(target, RandomGraph(seed, steps, opening))


def check_both_ways(target, graph):
    graph.check(target, graph.results, optimize=False)
    # Few outputs leave most to fuse. One in the middle of a chain must survive the fusion around it.
    extra = [graph.choose(graph.results)] if graph.chance(0.5) else []
    graph.check(target, list(dict.fromkeys(graph.unused() + extra)), optimize=True)


def test_most_answers_are_fixed_to_the_bit():
    errors = [value.error for seed in range(40) for value in RandomGraph(seed, 10).unused()]
    assert errors.count(0) > 0.7 * len(errors)
    assert max(errors) < math.inf
