"""What only a decoder's graph says of it."""

import onnx
from onnx import numpy_helper

from sardonyx._graphs import nodes_in


def sliding_windows(graph: onnx.GraphProto) -> dict[str, int]:
    """The slots of each input that holds only the latest keys or values."""
    windows = {}
    for node in nodes_in(graph):
        settings = {attribute.name: attribute.i for attribute in node.attribute}
        if node.op_type == "GroupQueryAttention" and settings.get("sliding_window_cache"):
            windows.update(dict.fromkeys(node.input[3:5], settings["local_window_size"]))
    return windows


def rope_switch(graph: onnx.GraphProto) -> int | None:
    """The length past which LongRoPE takes other tables. The genai builder has the graph compare it with the
    total length, to choose a branch, or with the largest position."""
    producers = {name: node for node in graph.node for name in node.output}
    conditions = {node.input[0] for node in graph.node if node.op_type == "If"}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {name: node.attribute[0].t for name, node in producers.items() if node.op_type == "Constant"}
    for node in graph.node:
        source = producers.get(node.input[0]) if node.op_type == "GreaterOrEqual" else None
        is_by_position = source is not None and source.op_type == "ReduceMax"
        if is_by_position or (node.op_type == "Greater" and node.output[0] in conditions):
            limit = constants.get(node.input[1], onnx.TensorProto())
            if limit.data_type in (limit.INT64, limit.INT32) and not limit.dims and not limit.external_data:
                return int(numpy_helper.to_array(limit))
    return None
