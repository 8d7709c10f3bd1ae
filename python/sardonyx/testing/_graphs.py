"""Read ONNX models as whole protos, which other engines and graph surgery need."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import onnx
from google.protobuf.message import Message

from sardonyx._read.sources import open_model
from sardonyx._read.weights import Weights


def read_model(source: Any, weights: bool = True) -> onnx.ModelProto:
    """Whatever `sardonyx.load` takes, as a proto. A proto is not copied, so do not change the result."""
    if isinstance(source, onnx.ModelProto):
        return source
    with open_model(source) as opened, contextlib.ExitStack() as files:
        if not weights:
            return opened.skeleton
        if isinstance(opened.data, bytes):
            model = onnx.ModelProto.FromString(opened.data)
        else:
            with os.fdopen(opened.data[0], "rb", closefd=False) as file:
                file.seek(0)
                model = onnx.ModelProto.FromString(file.read())
        external = Weights(opened, files, {})
        for tensor in _external_tensors(model):
            tensor.raw_data = external.dense(tensor).tensor().tobytes()
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    return model


def _external_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type and not isinstance(message, onnx.ValueInfoProto):
            for item in [value] if isinstance(value, Message) else value:
                yield from _external_tensors(item)


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that have no initializer."""
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {tensor.values.name for tensor in graph.sparse_initializer}
    return [value for value in graph.input if value.name not in constants]
