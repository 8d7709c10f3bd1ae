"""A random graph from a seed: an opening, and then some steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .._matrix.dtypes import BFLOAT16, DType
from .drawing import DTYPES, FLOATS, RandomGraph
from .openings import OPENINGS, Opening, plain, quantized_product
from .rounding import Unsuitable
from .steps import STEPS
from .traced import Value

# onnx's evaluator quantizes only from 19 on, and many operators take bfloat16 only from 22 on.
_OPSETS, _OPSET_FOR_BFLOAT16 = (19, 19, 20, 21), 22
# Nodes that would leave a value vaguer than this are taken back.
_VAGUEST = 0.1
_TRIES = 30

_WEIGHTED_OPENINGS = [opening for opening, weight in OPENINGS.items() for _ in range(weight)]


class Outline(NamedTuple):
    """What is known of a graph before it is drawn."""

    seed: Sequence[int]
    opening: Opening
    dtype: DType
    opset: int
    steps: int


def outline(*seed: int, opening: Opening | None = None) -> Outline:
    kind, dtype, opset, steps = np.random.default_rng([*seed, 0]).integers(2**30, size=4).tolist()
    opening = opening or _WEIGHTED_OPENINGS[kind % len(_WEIGHTED_OPENINGS)]
    dtypes = DTYPES if opening is plain else FLOATS[:1] if opening is quantized_product else FLOATS
    dtype = dtypes[dtype % len(dtypes)]
    opset = _OPSET_FOR_BFLOAT16 if dtype == BFLOAT16 else _OPSETS[opset % len(_OPSETS)]
    return Outline(seed, opening, dtype, opset, 2 + steps % 9 if opening is plain else steps % 4)


def draw(outline: Outline, strict: bool = False) -> RandomGraph:
    """With one seed, a graph of fewer steps is the start of one of more."""
    rng, last = np.random.default_rng([*outline.seed, 1]), None
    while last is None:
        # A pattern may leave out roundings, even in a strict engine.
        graph = RandomGraph(rng, outline.dtype, outline.opset, strict)
        graph.strict = False
        last = _attempt(graph, outline.opening)
    graph.strict = strict
    for _ in range(outline.steps):
        for _ in range(_TRIES):
            x = last if graph.chance(0.7) and last.is_finite else graph.any_value()
            if value := _attempt(graph, graph.choose(STEPS), x):
                last = value
                break
    # Few outputs leave most to fuse, and one in the middle of a chain must survive the fusion around it.
    middle = [graph.choose(graph.results)] if graph.chance(0.3) else []
    graph.outputs = list(dict.fromkeys(graph.unused() + middle))
    return graph


def _attempt(graph: RandomGraph, build: Callable[..., Value], *inputs: Value) -> Value | None:
    """What `build` adds. If that is unsuitable, the graph is left as it was."""
    before = len(graph.results)
    try:
        value = build(graph, *inputs)
        if value.vagueness <= _VAGUEST:
            return value
    except Unsuitable:
        pass
    del graph.results[before:]
    return None
