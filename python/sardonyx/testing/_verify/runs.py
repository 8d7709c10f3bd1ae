"""The runs of a whole model that a verdict rests on, and the limits that their values are held to."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

from sardonyx.testing._compare import Comparison
from sardonyx.testing._verify import operators
from sardonyx.testing._verify.cutting import Cut
from sardonyx.testing._verify.findings import Divergence, Row
from sardonyx.testing._verify.graph import Graph
from sardonyx.testing._verify.measure import LIMITS, Gap, coarsest, count_nonfinite, float_types, measure
from sardonyx.testing._verify.sides import Setting, Side, SideFailure
from sardonyx.testing._verify.storage import MOST_BYTES_IN_MEMORY, Values

# A value that should cancel to zero is left with rounding noise, and has no scale to hold it against.
ATOL_PER_RTOL = 1e-3


def layered(*values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Each name from the first mapping that has it."""
    return ChainMap(*values)  # type: ignore[arg-type]


def expose(
    side: Side, graph: Graph, nodes: Sequence[int], given: Mapping[str, Any], feeds: Mapping[str, Any]
) -> Values:
    """Every value of these nodes. An engine holds all that it shows, so it is given a few at a time."""
    values = Values()
    for part in graph.segments(nodes, MOST_BYTES_IN_MEMORY):
        if outputs := graph.written(part):
            values.add(side.run(*graph.cut(part, outputs, layered(values, given), feeds)))
    return values


def all_values(side: Side, graph: Graph, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
    graph.infer_types(feeds)
    stored = {name: graph.constant(name) for name in graph.outputs if name in graph.initializers}
    return layered(feeds, expose(side, graph, graph.live, feeds, feeds), stored)


class Runs:
    """Three runs of the whole model.

    `final` has the subject's outputs as a user gets them. `seen` and `truth` have every value on the subject
    and on the oracle. Showing a value can undo a fusion, so `final` and `seen` need not agree.
    """

    def __init__(
        self, setting: Setting, graph: Graph, feeds: Mapping[str, Any], final: dict[str, Any]
    ) -> None:
        self.setting, self.graph, self.feeds, self.final = setting, graph, feeds, final
        self.subject, self.oracle = setting.subject, setting.oracle
        self.notes: list[str] = []
        task = setting.bar.add_task("reading every value", total=2)
        self.truth = all_values(self.oracle, graph, feeds)
        setting.bar.advance(task)

        random = {index for index in graph.live if graph.is_random(index, self.truth)}
        self.nodes = [index for index in graph.live if index not in random and not graph.is_constant(index)]
        if random:
            self.notes.append(f"{len(random)} random nodes were not checked: both sides got the same draws.")
            outputs = [name for name in graph.outputs if graph.producer.get(name) not in random]
            self.final = self.run(self.subject, Cut(self.nodes, outputs), self.truth)
        self.seen: Mapping[str, Any] = {}
        try:
            self.seen = expose(self.subject, graph, self.nodes, self.truth, feeds)
        except SideFailure as error:
            self.notes.append(f"Values inside the model could not be read, so it was only cut: {error}")
        setting.bar.remove_task(task)
        self.values = layered(self.seen, self.truth)

        # The type that a node computes in, and the coarsest that its inputs have been through.
        self.types = {name: float_types([value]) for name, value in self.truth.items()}
        self.working: dict[int, str] = {}
        self.history: dict[str, str] = {}
        for index in graph.live:
            own = [t for name in graph.reads[index] + graph.writes[index] for t in self.types.get(name, ())]
            inner = operators.inner_type(graph.nodes[index])
            self.working[index] = coarsest([*own, inner, self.subject.precision, self.oracle.precision])
            upstream = coarsest([self.working[index], *(self.history.get(n) for n in graph.reads[index])])
            self.history |= dict.fromkeys(graph.writes[index], upstream)
        self.gaps = {name: self.gap(name, value, saturate=True) for name, value in self.seen.items()}
        self.nonfinite = functools.cache(lambda name: count_nonfinite(self.value(name)))

    def value(self, name: str) -> Any:
        """As the subject had it, or None for a sparse constant."""
        return self.values[name] if name in self.values else self.graph.constant(name)

    def run(self, side: Side, cut: Cut, values: Mapping[str, Any]) -> dict[str, Any]:
        return side.run(*self.graph.cut(cut.nodes, cut.outputs, values, self.feeds)) if cut.outputs else {}

    def node_limit(self, index: int) -> float:
        return LIMITS[self.working[index]][0] if self.setting.rtol is None else self.setting.rtol

    def model_limit(self, name: str) -> float:
        return (
            LIMITS[self.history.get(name, "float32")][1] if self.setting.rtol is None else self.setting.rtol
        )

    def atol(self, dtype: str) -> float:
        return LIMITS[dtype][0] * ATOL_PER_RTOL if self.setting.atol is None else self.setting.atol

    def gap(
        self, name: str, actual: Any, expected: Any = ..., *, saturate: bool = False, slack: Any = 0
    ) -> Gap:
        dtype = self.history.get(name, "float32")
        expected = self.truth[name] if expected is ... else expected
        return measure(actual, expected, self.atol(dtype), dtype if saturate else None, slack)

    def differs(self, name: str, value: Any) -> bool:
        return self.gap(name, value).max_rel > self.model_limit(name)

    def row(self, name: str, gap: Gap) -> Row:
        return row_of(self.graph, name, gap, self.model_limit(name))


def row_of(graph: Graph, name: str, gap: Gap, limit: float) -> Row:
    return Row(*graph.source(name), name, gap.max_abs, gap.max_rel, limit, None, "ok", gap.cosine)


def divergence(
    graph: Graph, kind: str, name: str, gap: Gap, detail: str, nodes: Sequence[int] = ()
) -> Divergence:
    node, op_type = graph.source(name)
    labels = tuple(graph.labels[index] for index in nodes) or (node,)
    return Divergence(node, op_type, name, gap.max_abs, gap.max_rel, kind, detail, labels)


def detail_of(name: str, actual: Any, expected: Any, gap: Gap, limit: float) -> str:
    mismatch = Comparison(limit, limit * gap.scale).of(actual, expected, repr(name))
    return mismatch.message if mismatch else f"{name!r} is off by {gap.max_abs:.3g}"
