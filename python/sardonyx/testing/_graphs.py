"""Read ONNX models as protos, and look inside their graphs."""

from __future__ import annotations

import io
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from .._errors import ModelError


def read_model(source: Any, weights: bool = True) -> onnx.ModelProto:
    """A path, bytes or file object as a proto. A proto is returned as it is, so do not change the result."""
    if isinstance(source, onnx.ModelProto):
        return source
    in_memory = isinstance(source, bytes | bytearray | memoryview)
    try:
        model = onnx.load(io.BytesIO(source) if in_memory else source, load_external_data=weights)
        if not model.HasField("graph"):
            raise DecodeError("it has no graph")
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"{'the data' if in_memory else source} is not an ONNX model: {error}") from None
    return model


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that have no initializer."""
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {tensor.values.name for tensor in graph.sparse_initializer}
    return [value for value in graph.input if value.name not in constants]
