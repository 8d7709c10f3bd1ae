"""Find where an edited, optimized or quantized model leaves its original.

Names prove nothing, so each value of the edited model is paired with the original's that it is nearest to.
A new intermediate value may be near to none, or to the wrong one; but the values after it agree again.
The culprit is where the error jumps, and stays high all the way to an output that is off.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from sardonyx._errors import Error, InputError
from sardonyx._graphs import fed_inputs
from sardonyx._inputs import random_feeds
from sardonyx._read.types import value_info
from sardonyx.testing._compare import describe, is_float, widen
from sardonyx.testing._layout import StoredCase
from sardonyx.testing._verify import operators
from sardonyx.testing._verify.allowance import Lineage, allowance_for
from sardonyx.testing._verify.findings import Row
from sardonyx.testing._verify.graph import Graph
from sardonyx.testing._verify.measure import MASK_MAGNITUDE, Gap, is_all_nan, measure, top_agreement, widest
from sardonyx.testing._verify.parts import has_own_scale, join_behind
from sardonyx.testing._verify.picture import with_picture
from sardonyx.testing._verify.runs import all_values, divergence, expose, layered, row_of
from sardonyx.testing._verify.sides import Setting
from sardonyx.testing._verify.ties import rounded_range
from sardonyx.testing._verify.verdicts import Examination, Verdict, as_case

# An error has jumped when it is this many times what the node's inputs had.
_JUMP = 3
# Values are paired on this many of their elements. From this distance on, two are not alike at all.
_SKETCH, _UNLIKE = 512, 0.5


class Pair(NamedTuple):
    original: str
    gap: Gap


def _matched(edited: list[str], original: list[str], kind: str) -> dict[str, str]:
    """The original's name for each input or output: the same one, or else by place among the rest."""
    new, gone = [n for n in edited if n not in original], [n for n in original if n not in edited]
    if new and gone and len(new) != len(gone):
        raise InputError(f"the model's {kind} {edited} cannot be matched with the original's, {original}")
    renamed = dict(zip(new, gone, strict=False))
    return {name: renamed.get(name, name) for name in edited if name in original or name in renamed}


class Departure:
    """The subject runs the edited model, and the oracle the original."""

    def __init__(
        self, setting: Setting, model: onnx.ModelProto, original: onnx.ModelProto, feeds: Mapping[str, Any]
    ) -> None:
        self.setting, self.feeds = setting, feeds
        self.graph, self.source = (Graph(each, setting.scratch.array) for each in (model, original))
        ours, theirs = ([value.name for value in fed_inputs(each.graph)] for each in (model, original))
        self.inputs = _matched(ours, theirs, "inputs")
        self.outputs = _matched(self.graph.outputs, self.source.outputs, "outputs")
        self.source_feeds = {
            to: _as_declared(feeds[name], self.source.declared[to]) for name, to in self.inputs.items()
        }
        # An optimizer removes an input that nothing reads.
        read = {name for index in self.source.live for name in self.source.reads[index]}
        for value in fed_inputs(original.graph):
            if value.name not in self.source_feeds:
                if value.name in read or value.name in self.source.outputs:
                    raise InputError(f"the original needs the input {value.name!r}, and the model has {ours}")
                self.source_feeds |= random_feeds([value_info(value)], None, 0)

        graph = self.graph
        self.wanted = setting.oracle.run(self.source.model, self.source_feeds)
        self.values = all_values(setting.subject, graph, self.feeds)
        self.source_values = all_values(setting.oracle, self.source, self.source_feeds)
        self.draws, self.drawn_from = self._draws()
        if self.draws:
            self.wanted = {name: self.source_values[name] for name in self.source.outputs}
            self._drawless = [i for i in graph.live if self.draws.keys().isdisjoint(graph.writes[i])]
            given = layered(self.draws, self.values)
            self.values = layered(expose(setting.subject, graph, self._drawless, given, feeds), given)
        edited, unedited = Lineage(graph, self.values).types, Lineage(self.source, self.source_values).types
        self.judged = self.outputs | self.drawn_from
        self.allowances = {
            name: allowance_for(setting, edited.get(name, set()), unedited.get(to, set()))
            for name, to in self.judged.items()
        }
        # That of the inner values: the widest, until an output is found to be off.
        self.allowed = max(self.allowances.values(), default=allowance_for(setting, set(), set()))
        self.pairs = {name: Pair(to, Gap()) for name, to in self.inputs.items()}
        self._readers = defaultdict[str, list[int]](list)
        self._notes: dict[str, str] = {}
        self._pair()

    def _draws(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The original's random values by the model's names, if both have the same random nodes; and the
        original's name for each value that they are drawn from, whose error the same draws would hide."""
        graph, source = self.graph, self.source
        (ours, our_kinds), (theirs, their_kinds) = (
            _random_values(graph, self.values),
            _random_values(source, self.source_values),
        )
        draws, drawn_from = {}, dict[str, str]()
        for name, to in zip(ours, theirs, strict=True) if our_kinds == their_kinds else ():
            draws[name] = self.source_values[to].astype(self.values[name].dtype)
            node, original = graph.nodes[graph.producer[name]], source.nodes[source.producer[to]]
            if not node.op_type.endswith("Like"):
                given = zip(node.input, original.input, strict=False)
                drawn_from |= {a: b for a, b in given if a in graph.producer and b in self.source_values}
        return draws, drawn_from

    def examination(self, final: dict[str, Any]) -> Examination:
        """`final` has the edited model's outputs."""
        graph = self.graph
        if self.draws:
            shown = [name for name in graph.outputs if name not in self.draws]
            cut = graph.cut(self._drawless, shown, self.values, self.feeds)
            final = self.draws | (self.setting.subject.run(*cut) if shown else {})
        outputs = [self._output_row(name, final[name], self.wanted[to]) for name, to in self.outputs.items()]
        hidden = [
            self._output_row(n, self.values[n], self.source_values[to]) for n, to in self.drawn_from.items()
        ]
        verdict = None
        if bad := [row.value for row in (*outputs, *hidden) if row.status == "differs"]:
            self.allowed = self.allowances[bad[0]]
            verdict = self._blame(bad)
        elif empty := [row.value for row in outputs if row.status == "unproven"]:
            found = divergence(
                graph, "unproven", empty[0], Gap(), f"output {empty[0]!r} has no finite element"
            )
            verdict = Verdict(found, self._whole)
        rows = [self._node_row(name, verdict) for name in self.pairs if name in graph.producer]
        notes = [
            f"{len(rows)} of {len(graph.written(graph.live))} values have a counterpart in the original."
        ]
        if self.draws:
            notes.append("Random nodes were not checked: both models got the same draws.")
        if lost := [name for name in self.source.outputs if name not in self.outputs.values()]:
            notes.append(f"The model lacks the original's outputs {lost}, so those were not compared.")
        notes += self._notes.values()
        if self.allowed.is_quantized:
            notes.append(
                "A model is quantized, so each relative error is a root mean square and not a maximum."
            )
        return with_picture(graph, Examination(verdict, outputs, rows, notes))

    def _node_row(self, name: str, verdict: Verdict | None) -> Row:
        gap, allowed = self.pairs[name].gap, self.allowances.get(name, self.allowed)
        status = "ok" if allowed.error(gap) <= allowed.limit else "accumulated"
        if verdict and verdict.found.value == name:
            status = verdict.found.kind
        return row_of(self.graph, name, gap, allowed.limit)._replace(
            max_rel=allowed.error(gap), status=status
        )

    def _gap(self, name: str, actual: Any, expected: Any) -> Gap:
        """Its `max_rel` leaves out the elements that an error within the limit has taken across a tie."""
        gap, allowed = self._gap_by_parts(name, actual, expected), self.allowances.get(name)
        if not allowed or allowed.is_quantized or not allowed.limit < gap.max_rel < math.inf:
            return gap
        if not _is_float(expected) or expected.dtype.kind == "c":
            return gap
        ends = rounded_range(self.setting.oracle, self.source, self.judged[name], self.source_values, allowed)
        if ends is None or ends[0].shape != expected.shape:
            return gap
        got, want = widen(actual), widen(expected)
        within = (ends[0] <= got) & (got <= ends[1])
        rest = self._gap_by_parts(name, np.where(within, want, got), want)
        if rest.max_rel <= allowed.limit:
            self._notes[name] = (
                f"Some elements of {name!r} were near to a tie before they were rounded to a narrow float, "
                "and fell on its other side."
            )
        return dataclasses.replace(gap, max_rel=rest.max_rel)

    def _gap_by_parts(self, name: str, actual: Any, expected: Any) -> Gap:
        atol = self.allowances.get(name, self.allowed).atol
        actual, expected = _in_one_type(actual, expected)
        whole = measure(actual, expected, atol)
        to = self.judged.get(name, "")
        if whole.cosine is None or not (join := join_behind(self.source, to)):
            return whole
        if expected.shape != self._source_shape(to):  # A shape that is drawn differs from run to run.
            return whole
        parts = zip(*(join.parts(x, self._source_shape) for x in (actual, expected)), strict=True)
        gaps = [(measure(got, want, atol), want.size) for got, want in parts]
        return widest([whole, *(gap for gap, size in gaps if has_own_scale(size, gap.scale, whole.scale))])

    def _source_shape(self, name: str) -> tuple[int, ...]:
        if name in self.source_values:
            return tuple(self.source_values[name].shape)
        return tuple((self.source.initializers | self.source.sparse)[name].dims)

    def _output_row(self, name: str, actual: Any, expected: Any) -> Row:
        gap, (top_1, top_k) = self._gap(name, actual, expected), top_agreement(actual, expected)
        error, limit = self.allowances[name].error(gap), self.allowances[name].limit
        status = "differs" if error > limit else "unproven" if is_all_nan(actual) else "ok"
        row = row_of(self.graph, name, gap, limit)
        return row._replace(max_rel=error, status=status, top_1=top_1, top_k=top_k)

    def _pair(self) -> None:
        graph, source = self.graph, self.source
        sketches: dict[int, dict[str, Any]] = defaultdict(dict)
        for index in source.dependents(self.source_feeds):
            for name in source.reads[index]:
                self._readers[name].append(index)
        for name, value in _numbers(source, self.source_values, self.source_feeds):
            sketches[value.size][name] = _sketch(value)
        for name, value in _numbers(graph, self.values, self.feeds):
            alike = sketches[value.size]
            if name in graph.producer and (to := self._counterpart(name, _sketch(value), alike)):
                expected = self.source_values[to]
                if _is_float(expected):
                    self.pairs[name] = Pair(to, self._gap("", value.reshape(expected.shape), expected))
        for name, to in self.judged.items():
            self.pairs[name] = Pair(to, self._gap(name, self.values[name], self.source_values[to]))

    def _counterpart(self, name: str, sketch: Any, alike: Mapping[str, Any]) -> str | None:
        if not alike:
            return None
        names, others = list(alike), np.array(list(alike.values()))
        distances = np.linalg.norm(others - sketch, axis=1) / np.maximum(
            np.linalg.norm(others, axis=1), 1e-30
        )
        distance = dict(zip(names, distances.tolist(), strict=True))
        nearest = names[int(distances.argmin())]
        index = self.graph.producer[name]
        node = self.graph.nodes[index]
        given = [self.pairs[each].original for each in self.graph.reads[index] if each in self.pairs]
        readers = [self.source.nodes[i] for each in given for i in self._readers[each]]
        following = [reader.output[0] for reader in readers]
        same_kind = [reader.output[0] for reader in readers if node.op_type.endswith(reader.op_type)]
        is_rounding = "uantizeLinear" in node.op_type
        choices = [
            # A node that does nothing any more gives a value that the original has, one step too early.
            *[*same_kind, name] * (nearest in given and not is_rounding),
            *[nearest] * (distance[nearest] <= _UNLIKE),
            # A quantizer's range may do the work of the activation after it.
            *sorted(distance.keys() & {*given[:1], *following}, key=distance.__getitem__) * is_rounding,
            *same_kind,
            name,
            *following,
        ]
        return next((choice for choice in choices if choice in alike), None)

    def _blame(self, bad: list[str]) -> Verdict:
        graph, errors = self.graph, {name: self.allowed.error(pair.gap) for name, pair in self.pairs.items()}
        nodes = graph.ancestors(bad)
        # The error that a value's inputs had, and the least that lies on its worst way to a bad output.
        inherited: dict[str, float] = {}
        for index in nodes:
            worst = max((errors.get(n, inherited.get(n, 0.0)) for n in graph.reads[index]), default=0.0)
            inherited |= dict.fromkeys(graph.writes[index], worst)
        lasting = defaultdict(float, dict.fromkeys(bad, math.inf))
        for index in reversed(nodes):
            for name in graph.writes[index]:
                lasting[name] = min(lasting[name], errors.get(name, math.inf))
            for name in graph.reads[index]:
                lasting[name] = max(lasting[name], *(lasting[each] for each in graph.writes[index]))
        paired = [name for name in graph.written(nodes) if name in errors]
        jumps = [
            name for name in paired if lasting[name] > max(_JUMP * inherited[name], self.allowed.limit / 10)
        ]
        large = [name for name in jumps if lasting[name] > self.allowed.limit / 2]
        if not self.allowed.is_quantized and jumps:  # Else the first quantizer's own noise is a jump.
            large.append(max(jumps, key=lasting.__getitem__))
        name = next(iter(large or [name for name in paired if lasting[name] > self.allowed.limit] or bad))
        return self._verdict(name, "changed" if large else "accumulated")

    def _verdict(self, name: str, kind: str) -> Verdict:
        graph, (to, gap) = self.graph, self.pairs[name]
        unpaired = [index for index in graph.live if self.pairs.keys().isdisjoint(graph.writes[index])]
        nodes = graph.ancestors([name], within=[*unpaired, graph.producer.get(name, -1)])
        nodes = [index for index in nodes if not graph.is_constant(index)]
        label, op_type = self.source.source(to)
        detail = f"{name!r} stands for the original's {to!r}" + (
            f", from node {label!r} ({op_type})" if label else ""
        )
        actual, expected = self.values[name], self.source_values[to]
        if gap.cosine is not None:
            detail += f": relative error {self.allowed.error(gap):.2g}, cosine {gap.cosine:.4f}"
        elif isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray):
            detail += f": expected {describe(expected)}, got {describe(actual)} with other elements"
        found = dataclasses.replace(
            divergence(graph, kind, name, gap, detail, nodes), max_rel=self.allowed.error(gap)
        )
        return Verdict(found, lambda: self._repro(kind, name, nodes))

    def _repro(self, kind: str, name: str, region: list[int]) -> StoredCase:
        """Both models from the last values on which they agree, else from their inputs, else whole."""
        graph, source, to = self.graph, self.source, self.pairs[name].original
        readers = [index for index in graph.live if name in graph.reads[index]]
        if readers and graph.nodes[readers[0]].op_type == "DequantizeLinear":  # Codes cannot be compared.
            region, name = [*region, readers[0]], graph.writes[readers[0]][0]
        is_comparable = _is_float(self.values[name]) == _is_float(self.source_values[to])
        for nodes in (region, graph.ancestors([name])) if is_comparable else ():
            with contextlib.suppress(Error, KeyError):
                model, feeds = graph.cut(nodes, [name], self.values, self.feeds)
                starts = [self.pairs[each].original for each in feeds]
                within = set(source.live).difference(source.producer.get(each) for each in starts)
                original, needed = source.cut(
                    source.ancestors([to], within), [to], self.source_values, self.source_feeds
                )
                if sorted(needed) != sorted(starts):
                    continue
                original.graph.input.sort(key=lambda value: starts.index(value.name))
                part = Departure(self.setting, model, original, feeds)
                again = part.examination(self.setting.subject.run(model, feeds)).verdict
                if again and again.found.kind == kind:
                    return part._whole()
        return self._whole()

    def _whole(self) -> StoredCase:
        expected = {name: self.values[name] for name in self.graph.outputs}  # For those that it has added.
        for name, to in self.outputs.items():
            expected[name] = _as_declared(self.wanted[to], self.graph.declared[name])
        case = as_case(self.graph.model, [self.feeds], [expected], self.allowed.limit)
        return dataclasses.replace(case, original=self.source.model)


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype)


def _is_integer(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "iu"


def _random_values(graph: Graph, values: Mapping[str, Any]) -> tuple[list[str], list[Any]]:
    """The tensors that random nodes write, and what each is drawn from: an edit of that is no chance."""
    written = graph.written(index for index in graph.live if graph.is_random(index, values))
    names = [name for name in written if isinstance(values[name], np.ndarray)]
    nodes = [graph.nodes[graph.producer[name]] for name in names]
    return names, [
        (
            node.op_type,
            values[name].shape,
            {a.name: a for a in node.attribute if a.name != "dtype"},
            graph.function(node),
        )
        for name, node in zip(names, nodes, strict=True)
    ]


def _in_one_type(actual: Any, expected: Any) -> tuple[Any, Any]:
    """A converted model gives other widths, and ends a mask where its own range ends."""
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        pairs = list(map(_in_one_type, actual, expected))
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if _is_float(actual) and _is_float(expected) and actual.shape == expected.shape:
        if actual.dtype != expected.dtype:
            actual, expected = widen(actual), widen(expected)
        if actual.dtype.kind != "c" and (never := expected < np.float64(-MASK_MAGNITUDE)).any():
            actual = np.where(never & (actual <= np.finfo(np.float16).min / 2), expected, actual)
    elif _is_integer(actual) and _is_integer(expected) and actual.dtype != expected.dtype:
        common = np.result_type(actual, expected)
        if common.kind != "f":  # as it is for int64 and uint64
            return actual.astype(common), expected.astype(common)
        if np.array_equal(actual, expected):
            return expected, expected
    return actual, expected


def _as_declared(value: Any, declared: onnx.ValueInfoProto) -> Any:
    """A model that was converted to another type of float or of integer takes and gives that type."""
    if code := declared.type.tensor_type.elem_type:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
        if (_is_float(value) and is_float(dtype)) or (_is_integer(value) and dtype.kind in "iu"):
            return value.astype(dtype)
    return value


def _sketch(value: Any) -> Any:
    places = (
        np.random.default_rng(0).integers(value.size, size=_SKETCH) if value.size > _SKETCH else slice(None)
    )
    # A mask's huge values would drown all others.
    return np.clip(np.nan_to_num(widen(value.reshape(-1)[places]).real), -1e4, 1e30)


def _numbers(graph: Graph, values: Mapping[str, Any], feeds: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The float tensors that depend on the inputs, in order. Codes are among them, as what they stand for."""
    grids: dict[str, list[Any]] = {}
    yield from ((name, value) for name, value in feeds.items() if _is_float(value) and value.size)
    for index in graph.dependents(feeds):
        node = graph.nodes[index]
        grid = [values[n] if n in values else graph.constant(n) for n in operators.output_grid(node)]
        for name in graph.writes[index]:
            if not isinstance(value := values[name], np.ndarray) or not value.size:
                continue
            if _is_float(value) and not grid:
                yield name, value
            elif (
                value.itemsize <= 2
                and (grid := grid or grids.get(node.input[0], []))
                and np.size(grid[0]) == 1
            ):
                scale, zero = (float(widen(each).item()) for each in [*grid, np.zeros(())][:2])
                grids[name] = grid  # Pools and reshapes pass codes on.
                yield name, ((widen(value) - zero) * scale).astype(np.float32)
