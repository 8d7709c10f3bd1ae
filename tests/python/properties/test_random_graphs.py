"""Random graphs keep to their bounds with the optimiser on and off, at each size that a model meets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import strategies as draws
from support.traced import assert_gives

from sardonyx.testing._random import draw, outline
from sardonyx.testing._random.openings import OPENINGS, plain

PATTERNS = [opening for opening in OPENINGS if opening is not plain]


# With one seed, a shorter graph is the start of a longer one, so Hypothesis shrinks to the first bad node.
@pytest.mark.targets("cpu", "cuda*")
@draws.seeded(300)
@given(st.integers(0, 2**32), st.integers(1, 14))
def test_optimised_and_plain_agree_with_numpy(target, seed, steps):
    check_both_ways(target, outline(seed, opening=plain)._replace(steps=steps))


@pytest.mark.targets("cpu", "cuda*")
@pytest.mark.parametrize("opening", PATTERNS, ids=lambda opening: opening.__name__)
@draws.seeded(60)
@given(st.integers(0, 2**32), st.integers(0, 3))
def test_fusion_patterns_and_their_near_misses(target, opening, seed, steps):
    check_both_ways(target, outline(seed, opening=opening)._replace(steps=steps))


def check_both_ways(target, plan):
    graph = draw(plan, strict=True)
    assert_gives(target, graph, graph.results, optimize=False)
    assert_gives(target, graph, graph.outputs, optimize=True)


def test_most_answers_are_fixed_to_the_bit():
    graphs = [draw(outline(seed, opening=plain)._replace(steps=10), strict=True) for seed in range(40)]
    vagueness = [value.vagueness for graph in graphs for value in graph.unused()]
    assert vagueness.count(0) > 0.7 * len(vagueness)
