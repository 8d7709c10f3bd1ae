"""Read ONNX models as whole protos, which other engines and graph surgery need."""

from __future__ import annotations

import contextlib
import heapq
import math
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import Message

from sardonyx._dtypes import DTYPES_BY_ONNX_CODE
from sardonyx._errors import ModelError
from sardonyx._read.sources import OpenModel, open_model
from sardonyx._read.weights import Weights


def read_model(source: Any, weights: bool = True) -> onnx.ModelProto:
    """Whatever `sardonyx.load` takes, as a proto. A proto is not copied, so do not change the result."""
    if isinstance(source, onnx.ModelProto):
        return source
    with open_model(source) as opened:
        return whole_model(opened) if weights else opened.skeleton


def whole_model(opened: OpenModel) -> onnx.ModelProto:
    with contextlib.ExitStack() as files:
        if isinstance(opened.data, bytes):
            model = onnx.ModelProto.FromString(opened.data)
        else:
            with os.fdopen(opened.data[0], "rb", closefd=False) as file:
                file.seek(0)
                model = onnx.ModelProto.FromString(file.read())
        external = Weights(opened, files, {})
        for tensor in external_tensors(model):
            tensor.raw_data = external.dense(tensor).tensor().tobytes()
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    return model


def external_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type and not isinstance(message, onnx.ValueInfoProto):
            for item in [value] if isinstance(value, Message) else value:
                yield from external_tensors(item)


def files_of(opened: OpenModel) -> list[Path]:
    """The model's own file and its external data."""
    entries = (entry for tensor in external_tensors(opened.skeleton) for entry in tensor.external_data)
    locations = {entry.value.replace("\\", "/") for entry in entries if entry.key == "location"} - {"#"}
    beside = [opened.folder / posixpath.normpath(each) for each in locations] if opened.folder else []
    return [file.absolute() for file in (opened.path, *beside) if file]


def stored_bytes(tensor: onnx.TensorProto) -> int:
    """About how much memory its elements take, wherever they lie."""
    dtype = DTYPES_BY_ONNX_CODE.get(tensor.data_type)
    return math.prod(tensor.dims) * (dtype.bits if dtype else 8) // 8


def refer_to(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> onnx.TensorProto:
    """The tensor with its elements in a file beside the model."""
    entries = {"location": location, "offset": offset, "length": length}
    return onnx.TensorProto(
        name=tensor.name,
        data_type=tensor.data_type,
        dims=tensor.dims,
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in entries.items()],
    )


def with_initializers(model: onnx.ModelProto, tensors: Iterable[onnx.TensorProto]) -> onnx.ModelProto:
    """A copy that has these initializers. The model's own are not copied on the way."""

    def fields(message: Message, left_out: str) -> dict[str, Any]:
        return {field.name: value for field, value in message.ListFields() if field.name != left_out}

    graph = onnx.GraphProto(**fields(model.graph, "initializer"), initializer=tensors)
    return onnx.ModelProto(**fields(model, "graph"), graph=graph)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for each in node.attribute for graph in ([each.g] if each.HasField("g") else each.graphs)]


def nodes_in(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """With those of its subgraphs, in the order in which they run."""
    for node in graph.node:
        for inner in subgraphs(node):
            yield from nodes_in(inner)
        yield node


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and the outer values that its subgraphs use."""
    yield from filter(None, node.input)
    for body in subgraphs(node):
        yield from captured(body)


def captured(body: onnx.GraphProto) -> list[str]:
    """The outer values that a subgraph uses."""
    local = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
    local |= {tensor.values.name for tensor in body.sparse_initializer}
    local |= {name for inner in body.node for name in inner.output}
    used = [*(name for inner in body.node for name in reads(inner)), *(v.name for v in body.output)]
    return [name for name in dict.fromkeys(used) if name not in local]


def execution_order(nodes: Sequence[onnx.NodeProto]) -> list[int]:
    """The file's order, changed only where a node comes before one that it depends on."""
    producer = {name: index for index, node in enumerate(nodes) for name in node.output}
    needs = [{producer[name] for name in reads(node) if name in producer} for node in nodes]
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


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that have no initializer."""
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {tensor.values.name for tensor in graph.sparse_initializer}
    return [value for value in graph.input if value.name not in constants]


def bind_arguments(
    nodes: Sequence[onnx.NodeProto], attributes: Mapping[str, onnx.AttributeProto], absent: set[str]
) -> None:
    """Gives a function's nodes the attributes of one call, and leaves out the inputs that it did."""
    for node in nodes:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for body in subgraphs(node):
            bind_arguments(body.node, attributes, absent)
        for attribute in [each for each in node.attribute if each.ref_attr_name]:
            if attribute.ref_attr_name in attributes:
                name = attribute.name
                attribute.CopyFrom(attributes[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
