"""The parts that a model joins into one output. Each has a size of its own: boxes would hide their scores."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sardonyx._read.operators import canonical_domain
from sardonyx.testing._compare import Array
from sardonyx.testing._verify.graph import Graph

# A part has a scale of its own from this many elements on, unless it is only round-off.
_LEAST_PART, _ROUND_OFF = 32, 1e-5
# A join is looked for this many nodes back. An unrolled loop may have thousands in a chain.
_DEPTH = 8
KEEP_ELEMENTS = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


def has_own_scale(size: int, scale: float, whole_scale: float) -> bool:
    return size >= _LEAST_PART and scale > _ROUND_OFF * whole_scale


def joined_values(graph: Graph, name: str, depth: int = _DEPTH) -> list[str]:
    """The values whose shapes `parts_of` needs. There are none unless a Concat lies behind this one."""
    op_type = graph.source(name)[1]
    if not depth or op_type not in ("Concat", *KEEP_ELEMENTS):
        return []
    node = graph.nodes[graph.producer[name]]
    if canonical_domain(node.domain):
        return []
    inputs = node.input[: None if op_type == "Concat" else 1]
    behind = [value for each in dict.fromkeys(inputs) for value in joined_values(graph, each, depth - 1)]
    return list(dict.fromkeys([name, *inputs, *behind])) if behind or op_type == "Concat" else []


def parts_of(
    graph: Graph, name: str, array: Array, shape_of: Callable[[str], Sequence[int]], depth: int = _DEPTH
) -> Iterator[Array]:
    """Cuts an array that stands for this value into the inputs of each Concat behind it."""
    if not joined_values(graph, name, depth):
        return
    node = graph.nodes[graph.producer[name]]
    attributes = {each.name: each for each in node.attribute}
    if node.op_type == "Concat":
        axis = attributes["axis"].i if "axis" in attributes else 1
        ends = np.cumsum([shape_of(each)[axis] for each in node.input[:-1]], dtype=int)
        pieces = np.split(array, ends, axis)
        yield from pieces
    elif node.op_type == "Transpose":
        pieces = [array.transpose(np.argsort(attributes["perm"].ints) if "perm" in attributes else None)]
    else:
        pieces = [array.reshape(shape_of(node.input[0]))]
    for each, piece in zip(node.input, pieces, strict=False):
        yield from parts_of(graph, each, piece, shape_of, depth - 1)
