"""A model's top-level graph in execution order, from which any set of nodes can be cut as a model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from sardonyx._graphs import execution_order, reads, subgraphs
from sardonyx.testing._compare import dtype_name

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

    def __init__(
        self, model: onnx.ModelProto, read_tensor: Callable[[Any], Any] = onnx.numpy_helper.to_array
    ) -> None:
        self.model, self.read_tensor = model, read_tensor
        self.opset = max(
            (each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0
        )
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self.outputs = [value.name for value in model.graph.output]
        self.initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self.sparse = {tensor.values.name: tensor for tensor in model.graph.sparse_initializer}
        order = execution_order(model.graph.node)
        self.nodes = [model.graph.node[index] for index in order]
        self.labels = [model.graph.node[index].name or f"#{index}" for index in order]
        self.reads = [list(dict.fromkeys(reads(node))) for node in self.nodes]
        self.producer = {name: index for index, node in enumerate(self.nodes) for name in node.output if name}
        self.live = self.ancestors(self.outputs)
        # An optional output that nothing reads, like Dropout's mask, cannot make the model wrong.
        used = {name for index in self.live for name in self.reads[index]}.union(self.outputs)
        self.writes = [[name for name in node.output if name in used] for node in self.nodes]
        self.declared = {value.name: value for value in (*model.graph.output, *model.graph.input)}
        self._bytes: dict[str, int] = {}

    def source(self, name: str) -> tuple[str, str]:
        """The label and the operator of the node that writes a value; empty for an input or a constant."""
        index = self.producer.get(name)
        return ("", "") if index is None else (self.labels[index], self.nodes[index].op_type)

    def constant(self, name: str) -> Any:
        """An initializer's elements, or None if it is sparse."""
        return None if name in self.sparse else self.read_tensor(self.initializers[name])

    def function(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._functions.get((node.domain, node.op_type, node.overload))

    def is_constant(self, index: int) -> bool:
        return self.nodes[index].op_type == "Constant"

    def is_random(self, index: int, values: Mapping[str, Any]) -> bool:
        node = self.nodes[index]
        if node.op_type == "Dropout" and len(node.input) > 2 and (training := node.input[2]):
            return bool(np.all(values[training] if training in values else self.constant(training)))
        return self._draws(node)

    def _draws(self, node: onnx.NodeProto) -> bool:
        bodies: list[Any] = [*subgraphs(node), *filter(None, [self.function(node)])]
        return node.op_type in _RANDOM_OPS or any(
            self._draws(inner) for body in bodies for inner in body.node
        )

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

    def dependents(self, values: Iterable[str]) -> list[int]:
        """The live nodes that depend on these values, in order."""
        reached, found = set(values), []
        for index in self.live:
            if not reached.isdisjoint(self.reads[index]):
                reached.update(self.writes[index])
                found.append(index)
        return found

    def segments(self, nodes: Sequence[int], most_bytes: int) -> Iterator[list[int]]:
        """The nodes in runs that write about this much, as far as `infer_types` can tell."""
        segment, total = list[int](), 0
        for index in nodes:
            size = sum(self._bytes.get(name, 0) for name in self.writes[index])
            if segment and total + size > most_bytes:
                yield segment
                segment, total = [], 0
            segment.append(index)
            total += size
        yield segment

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
        called = self._called(graph.node) if self._functions else set()
        model.functions.extend(each for key, each in self._functions.items() if key in called)
        graph.input.extend(self._describe(name, values) for name in feeds)
        graph.output.extend(self._describe(name, values) for name in outputs)
        if any(map(subgraphs, graph.node)):  # A branch that is not taken may be invalid at these very sizes.
            _forget_sizes([*graph.input, *graph.output])
        return model, feeds

    def _called(self, nodes: Iterable[onnx.NodeProto]) -> set[tuple[str, str, str]]:
        called, waiting = set(), list(nodes)
        while waiting:
            node = waiting.pop()
            waiting += [inner for body in subgraphs(node) for inner in body.node]
            if (key := (node.domain, node.op_type, node.overload)) in self._functions and key not in called:
                called.add(key)
                waiting += self._functions[key].node
        return called

    def _describe(self, name: str, values: Mapping[str, Any]) -> onnx.ValueInfoProto:
        value, declared = values.get(name), self.declared.get(name, onnx.ValueInfoProto(name=name))
        if value is None and name in self.initializers and not declared.HasField("type"):
            tensor = self.initializers[name]
            return helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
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

    def infer_types(self, feeds: Mapping[str, Any]) -> None:
        """Declare what onnx can infer, for engines that want a type on each output before any has run."""
        large = [t for t in self.initializers.values() if math.prod(t.dims) > _INFERRED_CONSTANT_ELEMENTS]
        stand_ins = {t.name: helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in large}
        stand_ins |= {name: self._describe(name, feeds) for name in feeds}
        graph = helper.make_graph(
            self.nodes,
            "skeleton",
            list(stand_ins.values()),
            [],
            [tensor for name, tensor in self.initializers.items() if name not in stand_ins],
        )
        skeleton = helper.make_model(
            graph, opset_imports=self.model.opset_import, functions=self.model.functions
        )
        try:
            inferred = onnx.shape_inference.infer_shapes(skeleton, data_prop=True).graph.value_info
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            inferred = skeleton.graph.value_info  # Engines run many models that onnx refuses.
        known = {value.name: value for value in inferred}
        self._bytes = {name: _size(stand_ins[name]) or 0 for name in feeds}
        for index in self.live:
            # Most values are about as large as the largest that they are computed from.
            guess = max((self._bytes.get(name, 0) for name in self.reads[index]), default=0)
            self._bytes |= {name: _size(known.get(name)) or guess for name in self.writes[index]}
        _forget_sizes(known.values())  # An inferred one can be wrong, and some engines hold a value to it.
        self.declared = known | {
            name: value for name, value in self.declared.items() if value.HasField("type")
        }


def _forget_sizes(values: Iterable[onnx.ValueInfoProto]) -> None:
    for value in values:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()


def _size(value: onnx.ValueInfoProto | None) -> int | None:
    """In bytes, at four an element."""
    if value is None or not value.type.tensor_type.HasField("shape"):
        return None
    return 4 * math.prod(int(dim.dim_value) for dim in value.type.tensor_type.shape.dim)


def _element_type(array: Any) -> int:
    is_text = dtype_name(array) == "string"
    return int(onnx.TensorProto.STRING if is_text else helper.np_dtype_to_tensor_dtype(array.dtype))
