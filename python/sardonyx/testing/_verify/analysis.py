"""Work out which node is to blame for a difference between the two sides."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import onnx

from sardonyx._errors import Error
from sardonyx.testing._layout import StoredCase
from sardonyx.testing._verify import bodies
from sardonyx.testing._verify.cutting import Cut, Judge, shortest_failing_prefix, shrink
from sardonyx.testing._verify.findings import Divergence, Row
from sardonyx.testing._verify.inside import look_inside
from sardonyx.testing._verify.measure import Gap, is_all_nan, top_agreement
from sardonyx.testing._verify.nodes import NodeCheck, OwnError, makes_nonfinite, nonfinite
from sardonyx.testing._verify.runs import Runs, detail_of, divergence
from sardonyx.testing._verify.sensitivity import Sensitivity
from sardonyx.testing._verify.sides import SideFailure
from sardonyx.testing._verify.verdicts import Examination, Examine, Verdict, as_case

# A value is blamed on a fusion only when it is this many times further off than it was without fusion.
_FUSION_MARGIN = 4


class Analysis:
    """One model on one set of feeds. `earlier` are those that the subject ran before it gave `final`."""

    def __init__(self, examine: Examine, runs: Runs, earlier: Sequence[Mapping[str, Any]]) -> None:
        self.examine, self.runs, self.graph, self.earlier = examine, runs, runs.graph, earlier
        self.own: dict[int, OwnError | None] = {}
        self.wrong: dict[int, Verdict] = {}
        self.origins = [index for index in runs.nodes if runs.seen and makes_nonfinite(runs, index)]

    def examination(self) -> Examination:
        runs = self.runs
        outputs = [self._output_row(name, value) for name, value in runs.final.items()]
        bad = [row.value for row in outputs if row.status != "ok"]
        nodes = runs.setting.bar.track(runs.nodes if runs.seen else [], description="checking its nodes")
        rows = [self._check(index) for index in nodes]

        verdict = self._first_cause(bad)
        if bad and not verdict:
            sensitivity = Sensitivity(runs, self.own)
            if runs.setting.rtol is None and runs.seen:
                bad = sensitivity.unexplained(bad)
            outputs = [
                row._replace(status="sensitive") if row.value not in bad and row.status != "ok" else row
                for row in outputs
            ]
            if bad:
                verdict = (
                    self._fused(*sensitivity.fault, runs.values) if sensitivity.fault else self._blame(bad)
                )
        if not verdict and (empty := [name for name, value in runs.final.items() if is_all_nan(value)]):
            verdict = self._unproven(empty[0])
            outputs = [row._replace(status="unproven") if row.value in empty else row for row in outputs]
        if verdict and verdict.found.kind == "fused" and not verdict.found.inside:
            rows = [row._replace(status="fused") if row.node in verdict.found.nodes else row for row in rows]
        first_nonfinite = nonfinite(runs, self.origins[0]) if self.origins else None
        if verdict and verdict.found.inside and verdict.found.kind in ("nan", "overflow"):
            first_nonfinite = verdict.found
        return Examination(verdict, outputs, rows, runs.notes, first_nonfinite)

    def _output_row(self, name: str, value: Any) -> Row:
        row = self.runs.row(name, self.runs.gap(name, value))
        top_1, top_k = top_agreement(value, self.runs.truth[name])
        return row._replace(status="ok" if row.max_rel <= row.limit else "differs", top_1=top_1, top_k=top_k)

    def _check(self, index: int) -> Row:
        runs = self.runs
        name = max(self.graph.writes[index], key=lambda name: runs.gaps[name].max_rel)
        row, check = runs.row(name, runs.gaps[name]), NodeCheck(runs, index)
        if row.max_rel > check.limit:
            self.own[index] = check.error_of(runs.seen)
        own = self.own.get(index)
        is_off = bool(own and own.gap.max_rel > check.limit)
        if bodies.wrapper_of(self.graph, index):
            if inner := self._look_inside(index, ("wrong", "fused"), is_suspect=is_off):
                self.wrong[index] = inner
            else:  # Its nodes are right, and their errors may add up as a model's do.
                check.limit = runs.model_limit(name)
        if is_off and index not in self.wrong and (alone := check.verdict()):
            self.wrong[index] = Verdict(alone[0], lambda: alone[1])
        status = "ok" if row.max_rel <= row.limit else "accumulated"
        if index in self.wrong:
            status = "wrong"
        elif index in self.origins:
            status = nonfinite(runs, index).kind
        return row._replace(status=status, own_error=own.gap.max_rel if own else None)

    def _look_inside(self, index: int, kinds: Sequence[str], is_suspect: bool) -> Verdict | None:
        runs = self.runs
        return look_inside(
            self.examine, runs.setting, self.graph, index, runs.values, kinds, is_suspect=is_suspect
        )

    def _trail(self, bad: list[str]) -> tuple[list[int], set[str]]:
        """The unbroken trail of bad values behind a bad output, and those values.

        A mask that overflows to minus infinity is not on it, since the softmax after it is right.
        """
        runs, graph = self.runs, self.graph
        off = {
            n for n, gap in runs.gaps.items() if gap.max_rel > runs.model_limit(n) or any(runs.nonfinite(n))
        }
        ends = [name for name in bad if name in runs.seen and runs.differs(name, runs.seen[name])]
        off.update(ends)
        return graph.ancestors(ends, within=(graph.producer[name] for name in off)), off

    def _first_cause(self, bad: list[str]) -> Verdict | None:
        """The first node that is wrong, or that makes the NaN or infinity that spoils an output."""
        runs, trail = self.runs, self._trail(bad)[0]
        spoilers = [i for i in self.origins if i in trail]
        if (index := min([*self.wrong, *spoilers], default=None)) is None:
            return None
        if index in self.wrong:
            return self.wrong[index]
        found = nonfinite(runs, index)
        inner = self._look_inside(index, ("nan", "overflow"), is_suspect=True)
        return inner or Verdict(found, lambda: self._repro(found, self._parts(found.value)))

    def _blame(self, bad: list[str]) -> Verdict:
        """No node is wrong alone."""
        runs, graph = self.runs, self.graph
        trail, off = self._trail(bad)
        if not trail:
            return self._find_hidden(bad[0])
        name = next(name for name in graph.written(trail) if name in off)
        index, limit = graph.producer[name], runs.model_limit(name)
        if (own := self.own.get(index)) and own.gap.max_rel > limit:  # It is wrong, but only in company.
            before = graph.ancestors([name], within=runs.nodes)
            cut, judge = Cut(before, graph.written(before)), self._judge(runs.truth, runs.model_limit)
            if name in judge(cut):
                return self._fused(shrink(graph, cut, name, judge), name, runs.truth)
        gap = runs.gap(name, runs.seen[name])
        detail = detail_of(name, runs.seen[name], runs.truth[name], gap, limit)
        found = divergence(graph, "accumulated", name, gap, detail)
        return Verdict(found, lambda: self._repro(found, self._parts(name)))

    def _compare(self, cut: Cut, values: Mapping[str, Any]) -> dict[str, tuple[Any, Any, Gap]]:
        """Each output of a cut: the subject's, the oracle's, and their gap. Nothing if a side fails on it."""
        runs = self.runs
        # The stored values hold for a cut unless they were rounded on their way out of the oracle.
        is_stored = values is runs.truth and not runs.oracle.precision
        try:
            got = runs.run(runs.subject, cut, values)
            want = runs.truth if is_stored else runs.run(runs.oracle, cut, values)
        except SideFailure:
            return {}
        return {n: (got[n], want[n], runs.gap(n, got[n], want[n])) for n in got}

    def _judge(self, values: Mapping[str, Any], limit: Callable[[str], float]) -> Judge:
        return lambda cut: [
            n for n, (*_, gap) in self._compare(cut, values).items() if gap.max_rel > limit(n)
        ]

    def _find_hidden(self, output: str) -> Verdict:
        """Find a fault that goes away when every value is shown."""
        runs, graph = self.runs, self.graph

        def limit(name: str) -> float:
            if name not in runs.gaps:
                return runs.model_limit(name)
            unfused = runs.gap(name, runs.seen[name]).max_rel
            bound = max(runs.node_limit(graph.producer[name]), _FUSION_MARGIN * unfused)
            return min(bound, runs.model_limit(name)) if name == output else bound

        judge = self._judge(runs.truth, limit)
        cut = shortest_failing_prefix(graph, runs.nodes, judge)
        if failing := judge(cut):
            return self._fused(shrink(graph, cut, failing[-1], judge), failing[-1], runs.truth)
        cause = "only after the earlier sets of inputs" if self.earlier else "only in the model as it is"
        runs.notes.append(f"The difference shows {cause}, and in no part that was cut from it.")
        gap = runs.gap(output, runs.final[output])
        detail = detail_of(output, runs.final[output], runs.truth[output], gap, runs.model_limit(output))
        found = divergence(
            graph, "fused" if len(runs.nodes) > 1 else "wrong", output, gap, detail, runs.nodes
        )
        return Verdict(found, lambda: self._repro(found, iter(())))

    def _fused(self, cut: Cut, name: str, values: Mapping[str, Any]) -> Verdict:
        runs = self.runs
        got, want, gap = self._compare(cut, values).get(name, (None, None, Gap(math.inf, math.inf)))
        limit = min(runs.model_limit(name), max(runs.node_limit(self.graph.producer[name]), gap.max_rel / 2))
        kind, detail = "wrong" if len(cut.nodes) == 1 else "fused", detail_of(name, got, want, gap, limit)
        found = divergence(self.graph, kind, name, gap, detail, cut.nodes)
        parts = itertools.chain([(cut, values, name)], self._parts(name))
        return Verdict(found, lambda: self._repro(found, parts))

    def _unproven(self, output: str) -> Verdict:
        runs, graph = self.runs, self.graph
        spoiled = [index for index in runs.nodes if any(runs.nonfinite(n)[0] for n in graph.writes[index])]
        trail = graph.ancestors([output], within=spoiled)
        name = max(graph.writes[trail[0]], key=runs.nonfinite) if trail else output
        detail = f"output {output!r} has no finite element. Give other inputs, or a range for random ones"
        found = divergence(graph, "unproven", name, Gap(), detail)
        parts = [(Cut(nodes, [output]), runs.truth, output) for nodes in (trail[-1:], trail) if nodes]
        return Verdict(found, lambda: self._repro(found, iter(parts)))

    def _parts(self, name: str) -> Iterator[tuple[Cut, Mapping[str, Any], str]]:
        """The node alone, and then the least that fails of what comes before it or after it."""
        runs, graph = self.runs, self.graph
        yield Cut([graph.producer[name]], graph.writes[graph.producer[name]]), runs.values, name
        judge, before = self._judge(runs.truth, runs.model_limit), graph.ancestors([name], within=runs.nodes)
        for cut in (Cut(before, [name]), Cut(runs.nodes, list(runs.final))):
            if failing := judge(cut):
                yield shrink(graph, cut, failing[0], judge), runs.truth, failing[0]

    def _repro(self, found: Divergence, parts: Iterator[tuple[Cut, Mapping[str, Any], str]]) -> StoredCase:
        """The first of these parts that is given the same verdict, or else the whole model."""
        runs = self.runs
        for cut, values, name in parts:
            model, feeds = self.graph.cut(cut.nodes, cut.outputs, values, runs.feeds)
            with contextlib.suppress(Error):
                again = self.examine(runs.setting.quiet(), model, feeds).verdict
                if again and (again.found.kind, again.found.value) == (found.kind, found.value):
                    return self._stored(model, [feeds], name)
        return self._stored(self.graph.model, [*self.earlier, runs.feeds], next(iter(runs.final)))

    def _stored(
        self, model: onnx.ModelProto, feed_sets: Sequence[Mapping[str, Any]], name: str
    ) -> StoredCase:
        return as_case(
            model, feed_sets, self.runs.oracle.run_all(model, feed_sets), self.runs.model_limit(name)
        )
