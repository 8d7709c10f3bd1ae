"""Key/value caches whose past and present are bound to one buffer, which a step then writes in place."""

from collections import Counter
from collections.abc import Iterable, Set

import onnx

from sardonyx._model import Model
from sardonyx._read.sources import OpenModel

Pair = tuple[str, str]  # An input and an output.

_OPERATORS = ("GroupQueryAttention", "SparseAttention")


def _reads(nodes: Iterable[onnx.NodeProto]) -> Iterable[str]:
    for node in nodes:
        if node.op_type != "Shape":
            yield from node.input
        for attribute in node.attribute:
            yield from _reads(attribute.g.node)
            yield from (value.name for value in attribute.g.output)


class SharedCaches:
    def __init__(self, model: Model) -> None:
        graph = model._skeleton.graph
        reads = Counter([*_reads(graph.node), *(value.name for value in graph.output)])
        self._model = model
        # By node: its keys and its values, if nothing else needs the past as it was.
        self._layers = {
            index: set(zip(node.input[3:5], node.output[1:3], strict=False))
            for index, node in enumerate(graph.node)
            if node.domain == "com.microsoft"
            and node.op_type in _OPERATORS
            and all(reads[name] == 1 for name in node.input[3:5])
        }
        self._variants: dict[tuple[int, ...], Model] = {(): model}

    def model_for(self, shared: Set[Pair]) -> tuple[Model, list[str]]:
        """The model to run when these pairs share their memory, and the inputs that it may overwrite."""
        layers = tuple(index for index, pairs in self._layers.items() if len(pairs & shared) == 2)
        if layers not in self._variants:
            skeleton = onnx.ModelProto()
            skeleton.CopyFrom(self._model._skeleton)
            for index in layers:
                skeleton.graph.node[index].attribute.append(
                    onnx.helper.make_attribute("past_present_share_buffer", 1)
                )
            self._variants[layers] = Model(OpenModel(skeleton), self._model._weights, self._model._options)
        return self._variants[layers], [past for index in layers for past, _ in self._layers[index]]
