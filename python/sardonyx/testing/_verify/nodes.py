"""Separate a node's own error from what it inherited, by giving its very inputs to both sides."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from sardonyx.testing._layout import StoredCase
from sardonyx.testing._verify import operators
from sardonyx.testing._verify.findings import Divergence
from sardonyx.testing._verify.measure import Gap, count_nonfinite, measure, rounded
from sardonyx.testing._verify.runs import Runs, detail_of, divergence, layered
from sardonyx.testing._verify.sides import SideFailure


@dataclass(frozen=True)
class OwnError:
    """How far one output of a node is from what the oracle makes of the same inputs."""

    name: str
    gap: Gap
    expected: dict[str, Any]
    slack: dict[str, Any]  # Empty unless the node needed it to stay within its limit, or failed even so.


class NodeCheck:
    """One node, on the inputs that it had in the subject's run."""

    def __init__(self, runs: Runs, index: int) -> None:
        self.runs, self.index, self.limit = runs, index, runs.node_limit(index)

    def alone(
        self, changes: Mapping[str, Callable[[Any], Any]] = {}
    ) -> tuple[onnx.ModelProto, dict[str, Any]]:
        """The node as a model, with its feeds. An input that is changed is fed, even if it is a constant."""
        runs, graph = self.runs, self.runs.graph
        given = {name: runs.value(name) for name in graph.reads[self.index] if name in changes}
        changed = {name: changes[name](value) for name, value in given.items() if value is not None}
        changed = {name: value for name, value in changed.items() if value is not given[name]}
        values = layered(changed, runs.values)
        declared = {name: runs.truth[name] for name in graph.writes[self.index]}
        model, feeds = graph.cut(
            [self.index], list(declared), layered(declared, values), [*runs.feeds, *changed]
        )
        return model, feeds

    @functools.cached_property
    def _answers(self) -> list[dict[str, Any]]:
        """The oracle's. A narrow precision rounds weights, but not sizes or scales: either may be right."""
        runs, reads = self.runs, self.runs.graph.reads[self.index]
        if any(runs.nonfinite(n) != count_nonfinite(runs.truth[n]) for n in reads if n in runs.seen):
            return []  # Engines differ in what they make of NaN, and the harm was done earlier.
        variants: list[dict[str, Callable[[Any], Any]]] = [{}]
        if precision := runs.subject.precision:
            variants.append(dict.fromkeys(reads, functools.partial(rounded, dtype=precision)))
        try:
            return [runs.oracle.run(*self.alone(changes)) for changes in variants]
        except SideFailure:
            return []  # An earlier fault can leave inputs that are not valid.

    @functools.cached_property
    def _slack(self) -> dict[str, Any]:
        runs, node = self.runs, self.runs.graph.nodes[self.index]
        first = runs.value(node.input[0]) if node.input and node.input[0] else None
        try:
            return operators.slack(
                node,
                first,
                self._answers[0],
                runs.working[self.index],
                lambda changes: runs.oracle.run(*self.alone(changes)),
            )
        except SideFailure:
            return {}

    def error_of(self, actual: Mapping[str, Any]) -> OwnError | None:
        """None if the oracle has no answer for these inputs."""
        error = self._least_error(actual, {})
        if error and error.gap.max_rel > self.limit and self._slack:
            return self._least_error(actual, self._slack)
        return error

    def _least_error(self, actual: Mapping[str, Any], slack: dict[str, Any]) -> OwnError | None:
        working, errors = self.runs.working[self.index], []
        for answer in self._answers:
            expected = operators.in_order_of(self.runs.graph.nodes[self.index], actual, answer)
            gaps = {
                name: measure(actual[name], want, self.runs.atol(working), working, slack.get(name, 0))
                for name, want in expected.items()
            }
            worst = max(gaps, key=lambda name: gaps[name].max_rel)
            errors.append(OwnError(worst, gaps[worst], expected, slack))
        return min(errors, key=lambda error: error.gap.max_rel, default=None)

    def verdict(self) -> tuple[Divergence, StoredCase] | None:
        """That the node is wrong when it runs alone, with the case that shows it."""
        model, feeds = self.alone()
        try:
            actual = self.runs.subject.run(model, feeds)
        except SideFailure:
            return None
        error = self.error_of(actual)
        if error is None or error.gap.max_rel <= self.limit:
            return None
        name, expected = error.name, error.expected
        detail = detail_of(name, actual[name], expected[name], error.gap, self.limit)
        bounds = {n: np.zeros(expected[n].shape) + slack for n, slack in error.slack.items()}
        case = StoredCase(model, feeds, expected, self.limit, self.limit * error.gap.scale, bounds)
        return divergence(self.runs.graph, "wrong", name, error.gap, detail), case


def makes_nonfinite(runs: Runs, index: int) -> bool:
    """Whether the node has a NaN, or else an infinity, that none of its inputs has."""

    def counts(names: list[str]) -> list[int]:
        return [sum(runs.nonfinite(name)[kind] for name in names) for kind in (0, 1)]

    if not any(made := counts(runs.graph.writes[index])):
        return False
    nans, infinities = counts(runs.graph.reads[index])
    return not nans and bool(made[0] or not infinities)


def nonfinite(runs: Runs, index: int) -> Divergence:
    name = max(runs.graph.writes[index], key=runs.nonfinite)
    (nans, infinities), gap = runs.nonfinite(name), runs.gap(name, runs.values[name])
    detail = f"{name!r} has {nans} NaNs and {infinities} infinities in {runs.working[index]}"
    if any(count_nonfinite(runs.truth[name])):
        detail += f", and is not finite on {runs.oracle} either"
    else:
        detail += f"; on {runs.oracle} it is finite, with a root mean square of {gap.scale:.3g}"
    return divergence(runs.graph, "nan" if nans else "overflow", name, gap, detail)
