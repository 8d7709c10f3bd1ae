"""The parts that a model joins into one output. Each has a size of its own: boxes would hide their scores."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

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


@dataclass(frozen=True)
class Join:
    """A Concat, or a node that passes on the elements of one."""

    node: onnx.NodeProto
    behind: Mapping[str, Join]  # For those of its inputs that are joined too.

    def values(self) -> set[str]:
        """Those whose shapes `parts` needs."""
        inputs = self.node.input[: None if self.node.op_type == "Concat" else 1]
        return {self.node.output[0], *inputs}.union(*(join.values() for join in self.behind.values()))

    def parts(self, array: Array, shape_of: Callable[[str], Sequence[int]]) -> Iterator[Array]:
        """Cuts an array that stands for the node's result into the inputs of each Concat behind it."""
        node = self.node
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
            if each in self.behind:
                yield from self.behind[each].parts(piece, shape_of)


def join_behind(graph: Graph, name: str, depth: int = _DEPTH) -> Join | None:
    op_type = graph.source(name)[1]
    if not depth or op_type not in ("Concat", *KEEP_ELEMENTS):
        return None
    node = graph.nodes[graph.producer[name]]
    if canonical_domain(node.domain):
        return None
    inputs = dict.fromkeys(node.input[: None if op_type == "Concat" else 1])
    behind = {each: join for each in inputs if (join := join_behind(graph, each, depth - 1))}
    return Join(node, behind) if behind or op_type == "Concat" else None
