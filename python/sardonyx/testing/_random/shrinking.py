"""Shrink a failing graph to the fewest runs, the fewest nodes and the smallest sizes that still fail."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .._layout import StoredCase
from .._matrix.dtypes import Array
from .rounding import Unsuitable
from .traced import TracedGraph, Value, ancestors

# Each try that fails may cost a timeout, so the smallest parts are tried first: up to this many nodes.
_SMALL_PART = 3


@dataclass(frozen=True)
class _Edit:
    """How to make a graph out of another."""

    outputs: Sequence[Value]
    runs: Sequence[int]
    cut: Collection[Value] = ()  # These are given, and not computed.
    skipped: Mapping[Value, Value] = field(default_factory=dict)  # Each is replaced by one of its inputs.
    sizes: Mapping[int, int] = field(default_factory=dict)  # For every axis of such a length...
    only: tuple[Value, int] | None = None  # ...or for this one.


def shrink(graph: TracedGraph, fails: Callable[[StoredCase], bool]) -> TracedGraph:
    """A graph that `fails`, as this one does, and that no further edit makes smaller."""

    def first_failing(edits: Iterator[_Edit]) -> TracedGraph | None:
        for edit in edits:
            with contextlib.suppress(Unsuitable):
                smaller = _apply(graph, edit)
                if _cost(smaller) < _cost(graph) and fails(smaller.case()):
                    return smaller
        return None

    graph = first_failing(_small_parts(graph)) or graph
    while True:
        start = graph
        for edits in (_fewer_runs, _fewer_nodes, _smaller_sizes):
            while smaller := first_failing(edits(graph)):
                graph = smaller
        if graph is start:
            return graph


def _nodes(graph: TracedGraph) -> list[Value]:
    return [value for value in ancestors(graph.outputs) if value.op_type]


def _cost(graph: TracedGraph) -> tuple[int, ...]:
    given = [value for value in ancestors(graph.outputs) if not value.op_type]
    extents = sum(sum(shape) for value in given for shape in value.shapes)
    return len(_nodes(graph)), len(graph.outputs), graph.runs, extents


def _small_parts(graph: TracedGraph) -> Iterator[_Edit]:
    """Each node alone, then with one of the nodes that it reads, and so on."""
    nodes = _nodes(graph)
    parts: list[tuple[Value, ...]] = [(node,) for node in nodes]
    for _ in range(_SMALL_PART):
        for part in parts:
            yield _Edit(part[:1], range(graph.runs), cut=set(nodes).difference(part))
        grown = [
            (*part, x) for part in parts for node in part for x in node.inputs if x.op_type and x not in part
        ]
        parts = list({frozenset(part): part for part in grown}.values())


def _fewer_runs(graph: TracedGraph) -> Iterator[_Edit]:
    runs = range(graph.runs)
    yield from (_Edit(graph.outputs, [run]) for run in runs)
    if graph.runs > 2:
        yield from (_Edit(graph.outputs, [other for other in runs if other != run]) for run in runs)


def _fewer_nodes(graph: TracedGraph) -> Iterator[_Edit]:
    nodes, whole = _nodes(graph), _Edit(graph.outputs, range(graph.runs))
    yield from (replace(whole, outputs=[node]) for node in nodes)
    for output in graph.outputs:
        others = [each for each in graph.outputs if each is not output]
        yield replace(whole, outputs=others)
        yield replace(whole, outputs=others + [x for x in output.inputs if x.op_type])
    for node in reversed(nodes):
        yield replace(whole, cut=[node])
        yield from (replace(whole, skipped={node: x}) for x in node.inputs if x.dtype == node.dtype)


def _smaller_sizes(graph: TracedGraph) -> Iterator[_Edit]:
    whole = _Edit(graph.outputs, range(graph.runs))
    given = [value for value in ancestors(graph.outputs) if not (value.op_type or _is_parameter(value))]
    sizes = sorted({size for value in given for shape in value.shapes for size in shape if size > 1})

    def below(size: int) -> list[int]:
        return sorted({each for each in (1, 2, size // 2, size * 3 // 4, size - 1) if 0 < each < size})

    yield from (replace(whole, sizes={size: min(size, most) for size in sizes}) for most in (1, 2, 3))
    yield from (replace(whole, sizes={size: less}) for size in reversed(sizes) for less in below(size))
    for value in given:
        for axis, size in enumerate(map(max, zip(*value.shapes, strict=True))):
            yield from (replace(whole, sizes={size: less}, only=(value, axis)) for less in below(size))


def _is_parameter(value: Value) -> bool:
    """Whether it is a list of sizes, axes or bounds, whose length is not to be cut."""
    return value.dtype == np.int64 and value.rank <= 1 and not value.is_fed


def _apply(graph: TracedGraph, edit: _Edit) -> TracedGraph:
    result, made = TracedGraph(len(edit.runs), graph.opset, graph.strict), dict[Value, Value]()

    def resized(value: Value, run: int) -> Array:
        array = value.array(run)
        if _is_parameter(value):
            return array
        axes = [edit.only is None or edit.only == (value, axis) for axis in range(array.ndim)]
        ends = [
            edit.sizes.get(size) if is_cut else None for size, is_cut in zip(array.shape, axes, strict=True)
        ]
        return np.asarray(array[tuple(slice(end) for end in ends)])

    def make(value: Value) -> Value:
        if value in edit.skipped:
            return copy(edit.skipped[value])
        if value.op_type and value not in edit.cut:
            inputs, attributes = [copy(x) for x in value.inputs], dict[str, Any](value.attributes)
            if "group" in attributes:
                attributes["group"] = max(1, inputs[0].size(1) // inputs[1].size(1))
            return result.add(value.op_type, *inputs, **attributes)
        arrays = [resized(value, run) for run in edit.runs]
        is_fixed = _is_parameter(value) and all(np.array_equal(each, arrays[0]) for each in arrays)
        # Engines treat constants differently, so one that was folded stays one.
        if is_fixed or not any(each.is_fed for each in ancestors([value])):
            return result.constant(arrays[0], value.dtype)
        return result.input(arrays)

    def copy(value: Value) -> Value:
        if value not in made:
            made[value] = make(value)
        return made[value]

    try:
        result.outputs = [value for value in dict.fromkeys(map(copy, edit.outputs)) if value.op_type]
    except (IndexError, ZeroDivisionError) as error:  # A node that was skipped has changed a rank.
        raise Unsuitable from error
    if not result.outputs:
        raise Unsuitable
    return result
