"""Tell a model that magnifies rounding from an engine that is wrong.

Two right engines part for good once a quantizer, an ArgMax or a TopK falls either side of a tie, or a sum
cancels. Where such a node is right on its own inputs, its result is *pinned*: both sides go on from it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sardonyx.testing._compare import is_float
from sardonyx.testing._verify import operators
from sardonyx.testing._verify.cutting import Cut, shrink
from sardonyx.testing._verify.measure import LIMITS, tensors
from sardonyx.testing._verify.nodes import OwnError
from sardonyx.testing._verify.runs import Runs, expose, layered
from sardonyx.testing._verify.sides import SideFailure

# An output may be this many times as far from the oracle as that is from float64, up to a largest error.
_TIMES_THE_NOISE, _LARGEST_NOISE = 8, 0.25
# A fused quantizer may leave this share of its codes one step off. A mean of four codes ties that often.
_SHARE_OF_TIES = 0.3


class Sensitivity:
    """`own` has the own error of each node whose value is off."""

    def __init__(self, runs: Runs, own: Mapping[int, OwnError | None]) -> None:
        self.runs = runs
        self.slack = {n: s for error in own.values() if error for n, s in error.slack.items()}
        self.limits: dict[str, float] = {}  # Of the outputs that may be further off than is usual.
        self.fault: tuple[Cut, str] | None = None  # A fusion that is wrong, and its wrong value.

        def is_right(index: int) -> bool:
            return index not in own or bool((e := own[index]) and e.gap.max_rel <= runs.node_limit(index))

        varying = set(runs.graph.dependents(runs.feeds))
        self.decisions = {index for index in varying.intersection(runs.nodes) if self._is_decision(index)}
        excused = {runs.graph.producer[name] for name in self.slack}
        self.pinned = sorted(filter(is_right, self.decisions | excused))
        self._has_parted = any(index in own for index in self.pinned)

    def _is_decision(self, index: int) -> bool:
        runs, graph = self.runs, self.runs.graph
        # Someone who compares precisions wants to hear of a decision that the narrow one changes.
        if (
            runs.subject.precision != runs.oracle.precision
            and LIMITS[runs.working[index]] > LIMITS["float32"]
        ):
            return False
        reads_floats = any("float" in t for name in graph.reads[index] for t in runs.types.get(name, ()))
        writes_others = any("float" not in t for name in graph.writes[index] for t in runs.types[name])
        node = graph.nodes[index]
        return operators.is_decision(node, reads_floats or operators.is_quantizer(node), writes_others)

    def unexplained(self, outputs: list[str]) -> list[str]:
        """Those of these outputs whose difference is not the model's own doing."""
        for explain in (self._pin, self._measure_noise, self._check_stretches):
            with contextlib.suppress(SideFailure):
                outputs = explain(outputs) if outputs else outputs
        return outputs

    def _free(self) -> list[int]:
        pinned = set(self.pinned if self._has_parted else ())
        return [index for index in self.runs.nodes if index not in pinned]

    def _is_off(self, name: str, value: Any) -> bool:
        return self.runs.gap(name, value).max_rel > self.limits.get(name, self.runs.model_limit(name))

    def _pin(self, outputs: list[str]) -> list[str]:
        runs, graph = self.runs, self.runs.graph
        if not self._has_parted:
            return outputs
        again = expose(runs.oracle, graph, self._free(), runs.values, runs.feeds)
        first = next(
            i for i in self.pinned if any(runs.gaps[n].max_rel > runs.node_limit(i) for n in graph.writes[i])
        )
        runs.truth = layered(again, runs.seen, runs.truth)
        runs.gaps = {name: runs.gap(name, value, saturate=True) for name, value in runs.seen.items()}
        runs.notes.append(
            f"Rounding parts the two sides at node {graph.labels[first]!r} ({graph.nodes[first].op_type}), "
            "which is right on its own inputs. After each such node, both went on from the same values."
        )
        return [name for name in outputs if self._is_off(name, runs.final[name])]

    def _measure_noise(self, outputs: list[str]) -> list[str]:
        runs = self.runs
        floats = [name for name in outputs if any("float" in t for t in runs.types[name])]
        if runs.subject.precision or runs.oracle.precision or not floats:
            return outputs
        cut = Cut(runs.graph.ancestors(floats, within=self._free()), floats)
        for name, exact in runs.run(runs.setting.yardstick(), cut, runs.truth).items():
            noise = runs.gap(name, runs.truth[name], exact).max_rel
            if runs.model_limit(name) < _TIMES_THE_NOISE * noise < np.inf:
                self.limits[name] = min(_TIMES_THE_NOISE * noise, _LARGEST_NOISE)
                runs.notes.append(
                    f"The model magnifies rounding: on {runs.oracle}, {name!r} is {noise:.2g} from float64."
                )
        return [name for name in outputs if self._is_off(name, runs.final[name])]

    def _stretches(self) -> Iterator[Cut]:
        """The model in parts that end at the pinned nodes, so that no tie lies inside one."""
        runs, graph, left = self.runs, self.runs.graph, set(self.runs.nodes)
        for ends in [*(graph.writes[index] for index in self.pinned), list(runs.final)]:
            if nodes := graph.ancestors(ends, within=left):
                left.difference_update(nodes)
                shown = [name for name in self._evidence(nodes[-1]) if graph.producer[name] in nodes]
                yield Cut(nodes, list(dict.fromkeys(graph.frontier(nodes) + shown)))

    def _evidence(self, index: int) -> list[str]:
        """The values by which a node is judged. What a decision makes cannot be, unless it is a code."""
        reads = self.runs.graph.reads[index] if self._is_opaque(index) else []
        return [name for name in reads + self.runs.graph.writes[index] if name in self.runs.seen]

    def _is_opaque(self, index: int) -> bool:
        node = self.runs.graph.nodes[index]
        return index in self.decisions and not (operators.is_quantizer(node) or operators.inner_type(node))

    def _check_stretches(self, outputs: list[str]) -> list[str]:
        """For outputs that are off only where the engine fuses: it may then fall on other sides of ties."""
        runs = self.runs
        if not self.pinned or any(
            name not in runs.seen or self._is_off(name, runs.seen[name]) for name in outputs
        ):
            return outputs

        def judge(cut: Cut) -> list[str]:
            got = runs.run(runs.subject, cut, runs.values)
            return [name for name, value in got.items() if self._is_wrong(name, value)]

        for cut in self._stretches():
            if wrong := judge(cut):
                self.fault = shrink(runs.graph, cut, wrong[0], judge), wrong[0]
                return outputs
        if not self._breaks_a_tie():
            return outputs
        runs.notes.append(
            f"Where {runs.subject} fuses nodes it breaks ties the other way, so the outputs were checked in "
            f"parts, between the {len(self.pinned)} nodes at which that can happen."
        )
        return []

    def _breaks_a_tie(self) -> bool:
        """Whether, in a run that fuses, the first pinned node that gives another result is right to."""
        runs, shown = self.runs, [name for index in self.pinned for name in self._evidence(index)]
        got = runs.run(runs.subject, Cut(runs.nodes, list(dict.fromkeys([*shown, *runs.final]))), runs.values)
        for index in self.pinned:
            gaps = (runs.gap(name, got[name], runs.seen[name]) for name in runs.graph.writes[index])
            if any(gap.max_rel > LIMITS["float32"][0] for gap in gaps):
                return not any(self._is_wrong(name, got[name]) for name in self._evidence(index))
        return False

    def _is_wrong(self, name: str, value: Any) -> bool:
        runs, index = self.runs, self.runs.graph.producer[name]
        want, slack = runs.seen[name], 2 * self.slack.get(name, 0)
        if self._is_opaque(index):
            return False
        if operators.is_quantizer(runs.graph.nodes[index]) and not is_float(want.dtype):
            changed = sum(np.count_nonzero(got != want) for got in tensors(value) if got.shape == want.shape)
            slack = int(changed <= max(1, _SHARE_OF_TIES * want.size))
        return runs.gap(name, value, want, slack=slack).max_rel > runs.model_limit(name)
