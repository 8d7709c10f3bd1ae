"""Read ONNX models as protos, and look inside their graphs."""

from __future__ import annotations

from typing import Any

import onnx


def read_model(source: Any, weights: bool = True) -> onnx.ModelProto:
    """A path, bytes or file object as a proto. A proto is returned as it is, so do not change the result."""
    if isinstance(source, onnx.ModelProto):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return onnx.load_model_from_string(bytes(source))
    return onnx.load(source, load_external_data=weights)


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that have no initializer."""
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {tensor.values.name for tensor in graph.sparse_initializer}
    return [value for value in graph.input if value.name not in constants]
