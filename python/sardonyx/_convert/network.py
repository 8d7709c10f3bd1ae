"""A model whose large tensors lie outside its proto, so that a variant of it is cheap to make and to load."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto

from sardonyx import _core
from sardonyx._convert import graphs
from sardonyx._custom import CustomOp
from sardonyx._dtypes import DTYPES_BY_ONNX_CODE, DType
from sardonyx._errors import Error
from sardonyx._model import Model
from sardonyx._read.graph import opsets_of
from sardonyx._read.sources import OpenModel
from sardonyx._read.weights import Key, Weights
from sardonyx._single_node import Node, run_node

Array = NDArray[Any]

# onnx's shape inference needs to see small tensors, and the reader draws the line here too.
_LEAST_OUTSIDE_BYTES = 1024
_KEEP_WEIGHTS = "Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"


def bytes_of(tensor: TensorProto) -> int:
    return (math.prod(tensor.dims) * DTYPES_BY_ONNX_CODE[tensor.data_type].bits + 7) // 8


def is_wide_float(code: int) -> bool:
    return _core.working_type(code, DType.float32.onnx) == DType.float32.onnx


def is_outside(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def size_of(skeleton: ModelProto) -> int:
    """In bytes with all of its tensors, to within the few that frame each."""
    outside = [tensor for tensor in graphs.tensors_with_functions(skeleton) if is_outside(tensor)]
    references = sum(entry.ByteSize() + 2 for tensor in outside for entry in tensor.external_data)
    return skeleton.ByteSize() - references + sum(map(bytes_of, outside))


class Store:
    """The tensors that skeletons refer to. Models that share one also share its packed form."""

    def __init__(self, constants: dict[Key, _core.Constant]) -> None:
        self.constants = constants
        self._numbers = itertools.count()

    def constant(self, tensor: TensorProto) -> _core.Constant:
        return Weights(OpenModel(ModelProto()), contextlib.ExitStack(), self.constants).dense(tensor)

    def array(self, tensor: TensorProto) -> Array:
        return self.constant(tensor).tensor().numpy()

    def add(self, name: str, array: Array) -> TensorProto:
        tensor = TensorProto(name=name, data_type=DType(array.dtype).onnx, dims=array.shape)
        if bytes_of(tensor) < _LEAST_OUTSIDE_BYTES:
            return _core.Tensor(array).to_proto(name)
        location = f"#converted{next(self._numbers)}"
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=location)
        self.constants[location, 0, -1, tensor.data_type, array.shape] = _core.Constant(array)
        return tensor

    def inline(self, tensor: TensorProto) -> None:
        tensor.raw_data = self.constant(tensor).tensor().tobytes()
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")

    def part_for(self, skeleton: ModelProto) -> "Store":
        """Only what this skeleton refers to."""
        used = {id(self.constant(t)) for t in graphs.tensors_in(skeleton.graph) if is_outside(t)}
        return Store({key: constant for key, constant in self.constants.items() if id(constant) in used})


class Network:
    """The source model, normalized, with an index of its constants and the types of its values."""

    def __init__(self, source: Model, least_opset: int, fed: Collection[str]) -> None:
        self._options = source._options
        self.store = Store(dict(source._weights))
        skeleton = graphs.copy_of(source._skeleton)
        for tensor in graphs.tensors_in(skeleton.graph):
            self._place(tensor)
        self.skeleton = graphs.normalized(skeleton, least_opset, fed)
        self.names = graphs.Names(self.skeleton.graph)
        self.constants = self._constants(fed)
        self.nodes = list(graphs.nodes_in(self.skeleton.graph))
        self.labels = _labels(self.nodes)

    def withdraw_frozen_inputs(self, variant: ModelProto) -> None:
        """An input with a default must go if some of its readers got a converted copy of that default."""
        source = graphs.copy_of(self.skeleton).graph
        graphs.prune(source)  # An alias that nothing reads any more is no reader.
        before, reads, inputs = _read_counts(source), _read_counts(variant.graph), variant.graph.input
        turns = (node for node in self.nodes if graphs.is_standard(node, "Transpose"))
        weights = {*self.constants, *(node.output[0] for node in turns if node.input[0] in self.constants)}
        frozen = {name for name in weights if reads[name] < before[name]}
        for node in reversed(self.nodes):  # Back from a cast, reshaped or turned weight to its source.
            if frozen.intersection(node.output):
                frozen.update(node.input)
        for index in reversed(range(len(inputs))):
            if inputs[index].name in frozen:
                del inputs[index]
        graphs.prune(variant.graph)

    def _place(self, tensor: TensorProto) -> None:
        if tensor.data_type == TensorProto.STRING:
            return
        if is_outside(tensor) != (bytes_of(tensor) >= _LEAST_OUTSIDE_BYTES):
            tensor.CopyFrom(self.store.add(tensor.name, self.store.array(tensor)))

    def _constants(self, fed: Collection[str]) -> dict[str, TensorProto]:
        """Exporters name a shared weight again with Identity, so its readers are led to the weight itself."""
        graph = self.skeleton.graph
        found = {t.name: t for each in graphs.graphs_in(graph) for t in each.initializer if t.name not in fed}
        aliases: dict[str, str] = {}
        for node in graphs.nodes_in(graph):
            if graphs.is_standard(node, "Constant") and node.attribute[0].HasField("t"):
                found[node.output[0]] = node.attribute[0].t
            elif graphs.is_standard(node, "Constant") and node.attribute[0].name.startswith("value_float"):
                value = onnx.helper.get_attribute_value(node.attribute[0])
                found[node.output[0]] = _core.Tensor(value, "float32").to_proto()
            elif graphs.is_standard(node, "Constant") and node.attribute[0].name == "value_ints":
                found[node.output[0]] = _core.Tensor(node.attribute[0].ints[:], "int64").to_proto()
            elif graphs.is_standard(node, "Identity") and (
                node.input[0] in found or node.input[0] in aliases
            ):
                aliases[node.output[0]] = aliases.get(node.input[0], node.input[0])
        graphs.rename_reads(graph, aliases)
        return found

    def fold_weights(self) -> dict[str, str]:
        """Counts a cast or reshaped weight as a constant too. Its node stays, for readers that keep it.

        Returns the name of the first value that was made in the same way, for each.
        """
        firsts: dict[str, str] = {}
        made: dict[tuple[Node, tuple[str, ...]], str] = {}
        for node in self.nodes:
            inputs = tuple(firsts.get(name, name) for name in node.input)
            if not graphs.is_standard(node, *_KEEP_WEIGHTS) or not self.constants.keys() >= set(inputs):
                continue
            attributes = tuple(each.SerializeToString() for each in node.attribute)
            single = Node("", node.op_type, opsets_of(self.skeleton)[""], attributes, outputs=1)
            name = node.output[0]
            first = inputs[0] if node.op_type == "Identity" else made.setdefault((single, inputs), name)
            if first not in self.constants and is_wide_float(self.constants[inputs[0]].data_type):
                with contextlib.suppress(Error):  # It may lie in a branch that is never taken.
                    (result,) = run_node(single, [_core.Tensor(self.array(each)) for each in inputs], "cpu")
                    if is_wide_float(result.dtype.onnx):
                        self.constants[first] = self.store.add(first, result.numpy())
            if first in self.constants:
                firsts[name], self.constants[name] = first, self.constants[first]
        return firsts

    def array(self, name: str) -> Array:
        return self.store.array(self.constants[name])

    def load(self, skeleton: ModelProto, custom_ops: Sequence[CustomOp] = ()) -> Model:
        options = {**self._options, "custom_ops": [*self._options["custom_ops"], *custom_ops]}
        return Model(OpenModel(skeleton), self.store.constants, options)


def _read_counts(graph: onnx.GraphProto) -> Counter[str]:
    return Counter(name for node in graphs.nodes_in(graph) for name in node.input)


def _labels(nodes: Sequence[NodeProto]) -> dict[str, str]:
    """What a report calls each node: its name, or its first output's where it has none of its own."""
    labels, seen = {}, {""}
    for node in nodes:
        identity = graphs.identity_of(node)
        labels[identity] = identity if node.name in seen else node.name
        seen.add(labels[identity])
    return labels
