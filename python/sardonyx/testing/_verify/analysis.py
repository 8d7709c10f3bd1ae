"""`verify`: run a model on two sides, and work out which node is to blame for a difference."""

from __future__ import annotations

import dataclasses
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import onnx
from rich.progress import Progress

from sardonyx._errors import Error, InputError
from sardonyx._inputs import random_feeds
from sardonyx._progress import progress_bar
from sardonyx._read.types import value_info
from sardonyx.testing._compare import Comparison
from sardonyx.testing._graphs import fed_inputs, read_model
from sardonyx.testing._layout import StoredCase
from sardonyx.testing._verify.cutting import Cut, shortest_failing_prefix, shrink
from sardonyx.testing._verify.findings import Divergence, Row
from sardonyx.testing._verify.graph import Graph
from sardonyx.testing._verify.measure import (
    LIMITS,
    Gap,
    coarsest,
    count_nonfinite,
    float_types,
    measure,
    rounded,
)
from sardonyx.testing._verify.report import Report
from sardonyx.testing._verify.sides import Side, prepare_feeds

# A value that should cancel to zero is left with rounding noise, and has no scale to hold it against.
_ATOL_PER_RTOL = 1e-3

# A value is blamed on a fusion only when it is this many times further off than it was without fusion.
_FUSION_MARGIN = 4


def verify(
    model: Any,
    feeds: Mapping[str, Any] | None = None,
    target: str = "cpu",
    against: str = "reference",
    precision: Any = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
    threads: int | None = None,
) -> Report:
    """Run a model on `target` and on `against`, compare every value, and name the first node that diverges.

    Both are test targets. `against` may also be a precision such as "float64", which is our CPU target in
    that precision and so checks rounding but not meaning. `precision` applies to `target`. Without `feeds`
    the inputs are random, by `dims` and `seed`. `rtol` replaces the limits that follow from the dtypes, and
    differences up to `atol` do not count.
    """
    if not all(tolerance is None or tolerance >= 0 for tolerance in (rtol, atol)):
        raise InputError(f"tolerances must be zero or more, got rtol={rtol} and atol={atol}")
    subject = Side.of(target, precision, threads)
    by_precision = str(against).lower() in LIMITS
    oracle = (
        Side.of("cpu", str(against).lower(), threads) if by_precision else Side.of(against, None, threads)
    )
    proto = read_model(model)
    if feeds is None:
        feeds = random_feeds([value_info(value) for value in fed_inputs(proto.graph)], dims, seed)
    with progress_bar() as bar:
        return _Analysis(proto, prepare_feeds(proto.graph, feeds), subject, oracle, rtol, atol, bar).report()


class _Analysis:
    """Three runs of the whole model, then small ones wherever those disagree.

    `final` has the subject's outputs as a user gets them. `seen` and `truth` have every value on the subject
    and on the oracle. Showing a value can undo a fusion, so `final` and `seen` need not agree.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        feeds: dict[str, Any],
        subject: Side,
        oracle: Side,
        rtol: float | None,
        atol: float | None,
        bar: Progress,
    ) -> None:
        self.subject, self.oracle, self.rtol, self.atol, self.feeds = subject, oracle, rtol, atol, feeds
        self.notes: list[str] = []
        self.bar = bar
        runs = bar.add_task("running the model", total=3)
        self.final = subject.run(model, feeds)
        bar.advance(runs)
        graph = self.graph = Graph(model)
        graph.infer_types()
        everything = list(dict.fromkeys(graph.written(graph.live) + graph.outputs))
        self.truth = oracle.run(*graph.cut(graph.live, everything, feeds, feeds)) | feeds
        bar.advance(runs)

        random = {index for index in graph.live if graph.is_random(index, self.truth)}
        self.nodes = [index for index in graph.live if index not in random and not graph.is_constant(index)]
        if random:
            self.notes.append(f"{len(random)} random nodes were not checked: both sides got the same draws.")
            outputs = [name for name in graph.outputs if graph.producer.get(name) not in random]
            self.final = self._run(subject, Cut(self.nodes, outputs), self.truth)
        try:
            self.seen = self._run(subject, Cut(self.nodes, graph.written(self.nodes)), self.truth)
        except Error as error:
            self.notes.append(f"Values inside the model could not be read, so it was only cut: {error}")
            self.seen = {}
        bar.advance(runs)
        self.values = ChainMap(self.seen, self.truth)

        # The type that a node computes in, and the coarsest that its inputs have been through.
        self.working: dict[int, str] = {}
        self.history: dict[str, str] = {}
        for index in graph.live:
            own = float_types(self.truth.get(name) for name in graph.reads[index] + graph.writes[index])
            self.working[index] = coarsest([*own, subject.precision, oracle.precision])
            upstream = coarsest([self.working[index], *(self.history.get(n) for n in graph.reads[index])])
            self.history |= dict.fromkeys(graph.writes[index], upstream)
        self.gaps = {name: self._gap(name, value, saturate=True) for name, value in self.seen.items()}
        self.nonfinite = {name: count_nonfinite(value) for name, value in self.values.items()}

    def _run(self, side: Side, cut: Cut, values: Mapping[str, Any]) -> dict[str, Any]:
        return side.run(*self.graph.cut(cut.nodes, cut.outputs, values, self.feeds)) if cut.outputs else {}

    def _node_limit(self, index: int) -> float:
        return LIMITS[self.working[index]][0] if self.rtol is None else self.rtol

    def _model_limit(self, name: str) -> float:
        return LIMITS[self.history.get(name, "float32")][1] if self.rtol is None else self.rtol

    def _gap(self, name: str, actual: Any, expected: Any = ..., *, saturate: bool, steps: int = 0) -> Gap:
        dtype = self.history.get(name, "float32")
        atol = LIMITS[dtype][0] * _ATOL_PER_RTOL if self.atol is None else self.atol
        expected = self.truth[name] if expected is ... else expected
        return measure(actual, expected, atol, dtype if saturate else None, steps)

    def report(self) -> Report:
        graph = self.graph
        gaps = {name: self._gap(name, value, saturate=False) for name, value in self.final.items()}
        outputs = [self._row(name, gap) for name, gap in gaps.items()]
        outputs = [row if row.max_rel <= row.limit else row._replace(status="differs") for row in outputs]
        bad_outputs = [row.value for row in outputs if row.status != "ok"]

        rows, wrong = [], []
        origins = [index for index in self.nodes if self.seen and self._makes_nonfinite(index)]
        for index in self.bar.track(self.nodes if self.seen else [], description="checking its nodes"):
            name = max(graph.writes[index], key=lambda name: self.gaps[name].max_rel)
            row = self._row(name, self.gaps[name])
            status = "ok" if row.max_rel <= row.limit else "accumulated"
            if row.max_rel > self._node_limit(index) and (own := self._own_error(index)):
                row = row._replace(own_error=own.max_rel)
                if own.max_rel > self._node_limit(index):
                    wrong.append(own)
                    status = "wrong"
            if index in origins and status != "wrong":
                status = self._nonfinite(index).kind
            rows.append(row._replace(status=status))

        first, repro = self._blame(wrong, origins, bad_outputs) if wrong or bad_outputs else (None, None)
        if first and first.kind == "fused":
            rows = [row._replace(status="fused") if row.node in first.nodes else row for row in rows]
        return Report(
            target=str(self.subject),
            against=str(self.oracle),
            first_divergence=first,
            first_nonfinite=self._nonfinite(origins[0]) if origins else None,
            outputs=outputs,
            nodes=rows,
            notes=self.notes,
            _repro=repro,
        )

    def _row(self, name: str, gap: Gap) -> Row:
        index = self.graph.producer.get(name)
        node, op_type = (
            ("", "") if index is None else (self.graph.labels[index], self.graph.nodes[index].op_type)
        )
        return Row(node, op_type, name, gap.max_abs, gap.max_rel, self._model_limit(name), None, "ok")

    def _divergence(self, kind: str, name: str, gap: Gap, detail: str) -> Divergence:
        row = self._row(name, gap)
        return Divergence(row.node, row.op_type, name, gap.max_abs, gap.max_rel, kind, detail, (row.node,))

    def _detail(self, name: str, actual: Any, expected: Any, gap: Gap, limit: float) -> str:
        mismatch = Comparison(limit, limit * gap.scale).of(actual, expected, repr(name))
        return mismatch.message if mismatch else f"{name!r} is off by {gap.max_abs:.3g}"

    def _own_error(self, index: int) -> Divergence | None:
        """How far a node is from what the oracle makes of the very inputs that the subject gave it."""
        graph, limit = self.graph, self._node_limit(index)
        if any(
            self.nonfinite[name] != count_nonfinite(self.truth[name])
            for name in graph.reads[index]
            if name in self.seen
        ):
            return None  # Engines differ in what they make of NaN, and the harm was done earlier.
        # Engines round a tie in a quantizer either way.
        steps = int("Quantize" in graph.nodes[index].op_type or "QLinear" in graph.nodes[index].op_type)
        results = []
        # A run in a narrow precision rounds weights and inputs, but not sizes or scales: either may be right.
        for precision in dict.fromkeys([self.subject.precision, None]):
            try:
                expected = self.oracle.run(*self._alone(index, precision))
            except Error:
                continue  # An earlier fault can leave inputs that are not valid.
            gaps = {n: self._gap(n, self.seen[n], expected[n], saturate=True, steps=steps) for n in expected}
            name = max(gaps, key=lambda name: gaps[name].max_rel)
            detail = self._detail(name, self.seen[name], expected[name], gaps[name], limit)
            results.append(self._divergence("wrong", name, gaps[name], detail))
            if gaps[name].max_rel <= limit:
                break
        return min(results, key=lambda result: result.max_rel, default=None)

    def _alone(self, index: int, precision: str | None) -> tuple[onnx.ModelProto, dict[str, Any]]:
        """One node on the subject's inputs, with those and its constants rounded to a precision."""
        graph = self.graph
        values = {name: self.values[name] for name in graph.reads[index] if name in self.values}
        if precision is None:
            return graph.cut([index], graph.writes[index], self.truth | values, self.feeds)
        for name in graph.initializers.keys() & graph.reads[index] - values.keys():
            values[name] = onnx.numpy_helper.to_array(graph.initializers[name])
        values = {name: rounded(value, precision) for name, value in values.items()}
        return graph.cut([index], graph.writes[index], self.truth | values, values)

    def _is_finite(self, name: str) -> bool:
        return not any(self.nonfinite.get(name, ()))

    def _makes_nonfinite(self, index: int) -> bool:
        """Whether the node has a NaN, or else an infinity, that none of its inputs has."""
        graph = self.graph
        made = [sum(self.nonfinite[name][kind] for name in graph.writes[index]) for kind in (0, 1)]
        if not any(made):
            return False
        given = [
            self.nonfinite.get(name) or count_nonfinite(onnx.numpy_helper.to_array(graph.initializers[name]))
            for name in graph.reads[index]
            if name not in graph.sparse
        ]
        nans, infinities = (sum(counts[kind] for counts in given) for kind in (0, 1))
        return not nans and bool(made[0] or not infinities)

    def _nonfinite(self, index: int) -> Divergence:
        name = max(self.graph.writes[index], key=self.nonfinite.__getitem__)
        (nans, infinities), shared = self.nonfinite[name], any(count_nonfinite(self.truth[name]))
        gap = self._gap(name, self.seen[name], saturate=False)
        detail = f"{name!r} has {nans} NaNs and {infinities} infinities in {self.working[index]}"
        if shared:
            detail += f", and is not finite on {self.oracle} either"
        else:
            detail += f"; on {self.oracle} it is finite, with a root mean square of {gap.scale:.3g}"
        return self._divergence("nan" if nans else "overflow", name, gap, detail)

    def _blame(
        self, wrong: list[Divergence], origins: list[int], bad_outputs: list[str]
    ) -> tuple[Divergence, StoredCase]:
        """The earliest cause of the difference, and a small model that shows it."""
        graph = self.graph
        # What matters is the unbroken trail of bad values behind a bad output. A mask that overflows to
        # minus infinity is not on it, since the softmax after it is right.
        off = {
            n for n, gap in self.gaps.items() if gap.max_rel > self._model_limit(n) or not self._is_finite(n)
        }
        off |= {n for n in bad_outputs if self.seen.get(n) is not None and self._differs(n, self.seen[n])}
        trail = graph.ancestors(off.intersection(bad_outputs), within=(graph.producer[name] for name in off))
        causes = wrong + [self._nonfinite(index) for index in origins if index in trail]
        if causes:
            first = min(causes, key=lambda cause: graph.producer[cause.value])
            return first, self._repro(first, bad_outputs)
        if trail:
            name = next(name for name in graph.written(trail) if name in off)
            gap = self._gap(name, self.seen[name], saturate=False)
            detail = self._detail(name, self.seen[name], self.truth[name], gap, self._model_limit(name))
            first = self._divergence("accumulated", name, gap, detail)
            return first, self._repro(first, bad_outputs)
        return self._find_hidden(bad_outputs[0])

    def _differs(self, name: str, value: Any) -> bool:
        return self._gap(name, value, saturate=False).max_rel > self._model_limit(name)

    def _compare(self, cut: Cut, values: Mapping[str, Any]) -> dict[str, tuple[Any, Any, Gap]]:
        """Each output of a cut: the subject's, the oracle's, and their gap. Nothing if a side refuses it."""
        # The stored values hold for a cut unless they were rounded on their way out of the oracle.
        is_stored = values is self.truth and not self.oracle.precision
        try:
            got = self._run(self.subject, cut, values)
            want = self.truth if is_stored else self._run(self.oracle, cut, values)
        except Error:
            return {}
        return {n: (got[n], want[n], self._gap(n, got[n], want[n], saturate=False)) for n in got}

    def _find_hidden(self, output: str) -> tuple[Divergence, StoredCase]:
        """Find a fault that goes away when every value is shown."""
        graph = self.graph

        def limit(name: str) -> float:
            if name not in self.gaps:
                return self._model_limit(name)
            unfused = self._gap(name, self.seen[name], saturate=False).max_rel
            bound = max(self._node_limit(graph.producer[name]), _FUSION_MARGIN * unfused)
            return min(bound, self._model_limit(name)) if name == output else bound

        def judge(cut: Cut) -> list[str]:
            return [
                name
                for name, (*_, gap) in self._compare(cut, self.truth).items()
                if gap.max_rel > limit(name)
            ]

        cut = shortest_failing_prefix(graph, self.nodes, judge)
        if failing := judge(cut):
            name = failing[-1]
            cut = shrink(graph, cut, name, judge)
            got, want, gap = self._compare(cut, self.truth)[name]
        else:
            self.notes.append("The difference did not come back when the model was run again.")
            name, cut = output, Cut(self.nodes, list(self.final))
            got, want, gap = (
                self.final[name],
                self.truth[name],
                self._gap(name, self.final[name], saturate=False),
            )
        detail = self._detail(name, got, want, gap, limit(name))
        found = self._divergence("wrong" if len(cut.nodes) == 1 else "fused", name, gap, detail)
        found = dataclasses.replace(found, nodes=tuple(graph.labels[index] for index in cut.nodes))
        return found, self._store(cut, self.truth, name, limit(name))

    def _repro(self, first: Divergence, bad_outputs: list[str]) -> StoredCase:
        """The node alone if that fails, else the least that does of what comes before it or after it."""
        graph, index = self.graph, self.graph.producer[first.value]
        limit = self._node_limit(index) if first.kind == "wrong" else self._model_limit(first.value)
        alone = Cut([index], graph.writes[index])
        inputs = self.truth | {name: self.values[name] for name in graph.reads[index] if name in self.values}
        before = graph.ancestors([first.value], within=self.nodes)
        whole = Cut(self.nodes, graph.written(self.nodes))
        candidates = [
            (alone, inputs, first.value, limit),
            (Cut(before, graph.written(before)), self.truth, first.value, limit),
        ]
        candidates += [
            (Cut(self.nodes, list(self.final)), self.truth, n, self._model_limit(n)) for n in bad_outputs
        ]
        for cut, values, name, bound in candidates:

            def judge(cut: Cut, values: Mapping[str, Any] = values, bound: float = bound) -> list[str]:
                return [n for n, (*_, gap) in self._compare(cut, values).items() if gap.max_rel > bound]

            if name in judge(cut):
                return self._store(
                    cut if cut is alone else shrink(graph, cut, name, judge), values, name, bound
                )
        return self._store(whole, self.truth, first.value, limit)

    def _store(self, cut: Cut, values: Mapping[str, Any], name: str, limit: float) -> StoredCase:
        model, feeds = self.graph.cut(cut.nodes, cut.outputs, values, self.feeds)
        model.doc_string = f"Output {name!r} differs between {self.subject} and {self.oracle}."
        expected = self.oracle.run(model, feeds)
        scale = self._gap(name, expected[name], expected[name], saturate=False).scale
        return StoredCase(model, feeds, expected, rtol=limit, atol=limit * scale)
