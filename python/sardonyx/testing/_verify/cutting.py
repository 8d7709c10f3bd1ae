"""Cut a graph down to the fewest nodes that still give a wrong value."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sardonyx.testing._verify.graph import Graph

# Taking nodes out one at a time costs a run for each, so it is left to cuts that bisection has made small.
_GREEDY_NODES = 48


@dataclass(frozen=True)
class Cut:
    """Some nodes, and those of their values that are outputs. Which values show decides what can be fused."""

    nodes: Sequence[int]
    outputs: Sequence[str]


# Runs a cut on right inputs, and gives the outputs that are wrong.
Judge = Callable[[Cut], list[str]]


def shortest_failing_prefix(graph: Graph, nodes: Sequence[int], judge: Judge) -> Cut:
    """The first nodes up to where a fault appears, showing only the values that later nodes need."""

    def prefix(length: int) -> Cut:
        return Cut(nodes[:length], graph.frontier(nodes[:length]))

    return prefix(bisect.bisect_left(range(len(nodes)), True, lo=1, key=lambda n: bool(judge(prefix(n)))))


def shrink(graph: Graph, cut: Cut, value: str, judge: Judge) -> Cut:
    """A part of a cut that gets `value` wrong, from which no node can be taken without mending it."""

    def keep(nodes: Sequence[int]) -> Cut:
        outputs = [name for name in cut.outputs if graph.producer.get(name) in nodes]
        return Cut(graph.ancestors(outputs, within=nodes), outputs)

    def fails(candidate: Cut) -> bool:
        return value in candidate.outputs and value in judge(candidate)

    if fails(alone := Cut(graph.ancestors([value], within=cut.nodes), [value])):
        cut = alone
    # Most faults are local, so suffixes are tried from the shortest, doubling.
    length = 1
    while length < len(cut.nodes) and not fails(keep(cut.nodes[-length:])):
        length *= 2
    length = bisect.bisect_left(
        range(min(length, len(cut.nodes))),
        True,
        lo=length // 2 + 1,
        key=lambda n: fails(keep(cut.nodes[-n:])),
    )
    cut = keep(cut.nodes[-length:])
    for index in cut.nodes if len(cut.nodes) <= _GREEDY_NODES else ():
        if index in cut.nodes and fails(smaller := keep([other for other in cut.nodes if other != index])):
            cut = smaller
    return cut
