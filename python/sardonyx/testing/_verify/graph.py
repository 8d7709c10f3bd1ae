"""A model's top-level graph in execution order, from which any set of nodes can be cut as a model."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from sardonyx._errors import ModelError
from sardonyx.testing._compare import dtype_name
from sardonyx.testing._graphs import fed_inputs

_RANDOM_OPS = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}

# Type inference needs the values of small constants, such as shapes, and only the types of the rest.
_INFERRED_CONSTANT_ELEMENTS = 256


class Graph:
    """Nodes are known by their index in `nodes`, and values by name."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.outputs = [value.name for value in model.graph.output]
        self.initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self.sparse = {tensor.values.name: tensor for tensor in model.graph.sparse_initializer}
        order = _execution_order(model.graph.node)
        self.nodes = [model.graph.node[index] for index in order]
        self.labels = [model.graph.node[index].name or f"#{index}" for index in order]
        self.reads = [list(dict.fromkeys(_reads(node))) for node in self.nodes]
        self.producer = {name: index for index, node in enumerate(self.nodes) for name in node.output if name}
        self.live = self.ancestors(self.outputs)
        # An optional output that nothing reads, like Dropout's mask, cannot make the model wrong.
        used = {name for index in self.live for name in self.reads[index]}.union(self.outputs)
        self.writes = [[name for name in node.output if name in used] for node in self.nodes]
        self.declared = {value.name: value for value in (*model.graph.output, *model.graph.input)}

    def is_constant(self, index: int) -> bool:
        return self.nodes[index].op_type == "Constant"

    def is_random(self, index: int, values: Mapping[str, Any]) -> bool:
        node = self.nodes[index]
        if node.op_type == "Dropout" and len(node.input) > 2 and (training := node.input[2]):
            stored = self.initializers.get(training)
            return bool(np.all(values.get(training, stored and onnx.numpy_helper.to_array(stored))))
        return node.op_type in _RANDOM_OPS

    def ancestors(self, values: Iterable[str], within: Iterable[int] | None = None) -> list[int]:
        """The nodes that these values depend on, in order."""
        allowed = set(range(len(self.nodes)) if within is None else within)
        found, waiting = set[int](), list(values)
        while waiting:
            index = self.producer.get(waiting.pop())
            if index is not None and index in allowed and index not in found:
                found.add(index)
                waiting += self.reads[index]
        return sorted(found)

    def written(self, nodes: Iterable[int]) -> list[str]:
        return [name for index in nodes for name in self.writes[index]]

    def frontier(self, nodes: Sequence[int]) -> list[str]:
        """The values of these nodes that the rest of the model needs."""
        needed = {name for index in set(self.live).difference(nodes) for name in self.reads[index]}
        return [name for name in self.written(nodes) if name in needed or name in self.outputs]

    def cut(
        self, nodes: Sequence[int], outputs: Sequence[str], values: Mapping[str, Any], fed: Iterable[str] = ()
    ) -> tuple[onnx.ModelProto, dict[str, Any]]:
        """These nodes as a model, and its feeds from `values`.

        Constants stay constants, since engines treat them differently, unless `fed` names them.
        """
        model = onnx.ModelProto(
            ir_version=max(self.model.ir_version, 4),  # Before 4, an initializer must also be an input.
            opset_import=self.model.opset_import,
            functions=self.model.functions,
        )
        graph, included, overridden, feeds = model.graph, set(nodes), set(fed), {}
        graph.name = self.model.graph.name or "cut"
        for name in dict.fromkeys([*(name for index in nodes for name in self.reads[index]), *outputs]):
            producer = self.producer.get(name)
            if producer in included:
                continue
            if name in self.initializers and name not in overridden:
                graph.initializer.append(self.initializers[name])
            elif name in self.sparse and name not in overridden:
                graph.sparse_initializer.append(self.sparse[name])
            elif producer is not None and self.is_constant(producer) and name not in overridden:
                included.add(producer)
            else:
                feeds[name] = values[name]
        graph.node.extend(self.nodes[index] for index in sorted(included))
        graph.input.extend(self._describe(name, values) for name in feeds)
        graph.output.extend(self._describe(name, values) for name in outputs)
        return model, feeds

    def _describe(self, name: str, values: Mapping[str, Any]) -> onnx.ValueInfoProto:
        value, declared = values.get(name), self.declared.get(name, onnx.ValueInfoProto(name=name))
        if isinstance(value, np.ndarray) and not declared.type.HasField("optional_type"):
            return helper.make_tensor_value_info(name, _element_type(value), value.shape)
        if (
            not declared.HasField("type")
            and isinstance(value, list)
            and value
            and isinstance(value[0], np.ndarray)
        ):
            return helper.make_tensor_sequence_value_info(name, _element_type(value[0]), None)
        return declared

    def infer_types(self) -> None:
        """Declare what onnx can infer, for engines that want a type on each output before any has run."""
        large = [t for t in self.initializers.values() if math.prod(t.dims) > _INFERRED_CONSTANT_ELEMENTS]
        stand_ins = {t.name: helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in large}
        graph = helper.make_graph(
            self.nodes,
            "skeleton",
            [*fed_inputs(self.model.graph), *stand_ins.values()],
            [],
            [tensor for name, tensor in self.initializers.items() if name not in stand_ins],
        )
        skeleton = helper.make_model(
            graph, opset_imports=self.model.opset_import, functions=self.model.functions
        )
        try:
            inferred = onnx.shape_inference.infer_shapes(skeleton).graph.value_info
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return  # Engines run many models that onnx refuses, and most need no declared types.
        self.declared = {value.name: value for value in inferred} | self.declared


def _element_type(array: Any) -> int:
    is_text = dtype_name(array) == "string"
    return int(onnx.TensorProto.STRING if is_text else helper.np_dtype_to_tensor_dtype(array.dtype))


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and the outer values that its subgraphs use."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            local = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
            local |= {tensor.values.name for tensor in graph.sparse_initializer}
            local |= {name for inner in graph.node for name in inner.output}
            used = [
                *(name for inner in graph.node for name in _reads(inner)),
                *(v.name for v in graph.output),
            ]
            yield from (name for name in used if name not in local)


def _execution_order(nodes: Sequence[onnx.NodeProto]) -> list[int]:
    """The file's order, changed only where a node comes before one that it depends on."""
    producer = {name: index for index, node in enumerate(nodes) for name in node.output}
    needs = [{producer[name] for name in _reads(node) if name in producer} for node in nodes]
    users = defaultdict(list)
    for index, needed in enumerate(needs):
        for earlier in needed:
            users[earlier].append(index)
    ready, order = [index for index, needed in enumerate(needs) if not needed], []
    while ready:
        order.append(heapq.heappop(ready))
        for user in users[order[-1]]:
            needs[user].remove(order[-1])
            if not needs[user]:
                heapq.heappush(ready, user)
    if len(order) < len(nodes):
        stuck = nodes[next(index for index, needed in enumerate(needs) if needed)]
        raise ModelError(f"node {stuck.name!r} ({stuck.op_type}) is in a cycle of the graph, or after one")
    return order
