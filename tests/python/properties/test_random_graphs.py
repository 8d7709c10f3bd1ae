"""Random graphs give NumPy's answer with the optimiser on and off, at each size that a model meets."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import strategies as draws
from support.random_graphs import RandomGraph


# With one seed, a shorter graph is the start of a longer one, so Hypothesis shrinks to the first bad node.
@pytest.mark.targets("cpu", "cuda*")
@draws.seeded(300)
@given(st.integers(0, 2**32), st.integers(1, 14))
def test_optimised_and_plain_agree_with_numpy(target, seed, steps):
    graph = RandomGraph(seed, steps)
    graph.check(target, graph.results, optimize=False)
    # Few outputs leave most to fuse. One in the middle of a chain must survive the fusion around it.
    graph.check(target, list(dict.fromkeys([*graph.unused(), graph.choose(graph.results)])), optimize=True)


def test_most_answers_are_fixed_to_the_bit():
    errors = [value.error for seed in range(40) for value in RandomGraph(seed, 10).unused()]
    assert errors.count(0) > 0.7 * len(errors)
    assert errors.count(math.inf) < 0.1 * len(errors)
