"""Reduce a refusal, a crash or a hang to its node."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sardonyx._errors import InputError
from sardonyx.testing._layout import StoredCase
from sardonyx.testing._verify.cutting import Cut, shortest_failing_prefix, shrink
from sardonyx.testing._verify.findings import Divergence, Row
from sardonyx.testing._verify.graph import Graph
from sardonyx.testing._verify.inside import look_inside
from sardonyx.testing._verify.measure import LIMITS, Gap, coarsest, float_types
from sardonyx.testing._verify.runs import all_values, divergence
from sardonyx.testing._verify.sides import Setting, SideFailure
from sardonyx.testing._verify.verdicts import Examination, Examine, Verdict, as_case


class FailureAnalysis:
    """One side cannot run the model, so parts of it are run on the other side's values."""

    def __init__(self, setting: Setting, graph: Graph, feeds: Mapping[str, Any], error: SideFailure) -> None:
        self.setting, self.graph, self.feeds, self.error = setting, graph, feeds, error
        self.healthy = setting.oracle if error.side is setting.subject else setting.subject
        if isinstance(error.failure.error, InputError):
            raise error.failure.error from None
        try:
            self.values = all_values(self.healthy, graph, feeds)
        except SideFailure as other:  # Then the model or its inputs are the likelier cause.
            raise error.failure.error or other.failure.error or error from None
        self._failures: dict[tuple[Any, ...], SideFailure | None] = {}

    def examination(self, examine: Examine, earlier: Sequence[Mapping[str, Any]]) -> Examination:
        graph, side, outcome = self.graph, self.error.side, self.error.failure.outcome
        cut = self._culprits()
        if cut is None:
            if side is self.setting.oracle:  # It cannot show its values, which is no fault.
                raise self.error
            detail = f"{side}: {self.error.failure}"
            found = Divergence("", "", "", math.inf, math.inf, outcome, detail, ())
            note = "No part that was cut from the model fails alone."
            return Examination(
                Verdict(found, lambda: self._stored(graph.model, [*earlier, self.feeds])), notes=[note]
            )
        last, verdict = cut.nodes[-1], None
        if len(cut.nodes) == 1:
            verdict = look_inside(examine, self.setting, graph, last, self.values, [outcome], failing=side)
        if verdict is None:
            detail = f"{side}: {(self._failure(cut) or self.error).failure}"
            found = divergence(
                graph, outcome, graph.writes[last][0], Gap(math.inf, math.inf), detail, cut.nodes
            )
            model, feeds = graph.cut(cut.nodes, cut.outputs, self.values, self.feeds)
            verdict = Verdict(found, lambda: self._stored(model, [feeds]))
        rows = [
            Row(*graph.source(n), n, math.inf, math.inf, 0, None, outcome) for n in graph.writes[last][:1]
        ]
        return Examination(verdict, nodes=rows)

    def _failure(self, cut: Cut) -> SideFailure | None:
        """How the cut fails, if that is the way in which the model does."""
        if (key := (*cut.nodes, *cut.outputs)) not in self._failures:
            self._failures[key] = None
            try:
                if cut.outputs:
                    self.error.side.run(*self.graph.cut(cut.nodes, cut.outputs, self.values, self.feeds))
            except SideFailure as error:
                self._failures[key] = error if error.failure.outcome == self.error.failure.outcome else None
        return self._failures[key]

    def _culprits(self) -> Cut | None:
        graph = self.graph
        nodes = [index for index in graph.live if not graph.is_constant(index)]
        # Each run that hangs costs a timeout, and those that do not are quick.
        for index in nodes if self.error.failure.outcome == "timeout" else ():
            if self._failure(alone := Cut([index], graph.writes[index])):
                return alone
        prefix = shortest_failing_prefix(
            graph, nodes, lambda cut: list(cut.outputs) if self._failure(cut) else []
        )
        if (first := self._failure(prefix)) is None:
            return None

        def judge(cut: Cut) -> list[str]:
            # A part may be refused for a reason of its own, such as a shape that is no longer a constant.
            failure = self._failure(cut)
            return list(cut.outputs) if failure and _reason(failure) == _reason(first) else []

        return shrink(graph, prefix, graph.writes[prefix.nodes[-1]][0], judge)

    def _stored(self, model: Any, feed_sets: Sequence[Mapping[str, Any]]) -> StoredCase:
        answers = self.healthy.run_all(model, feed_sets)
        limit = LIMITS[coarsest([*float_types(answers[-1].values()), self.healthy.precision])][1]
        return as_case(model, feed_sets, answers, limit)


def _reason(error: SideFailure) -> str:
    """Without the numbers, which engines take from a node's place in the model."""
    return re.sub(r"\d+", "", str(error))
