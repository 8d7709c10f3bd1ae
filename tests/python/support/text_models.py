"""Small models written in ONNX's text syntax."""

import numpy as np
import onnx
from onnx import helper

from sardonyx.testing._matrix.dtypes import code


def text_model(body, feeds, outputs="y", opset=24, dynamic=False):
    """Declares the inputs from the feeds. Each node is named after its first output, as in `y_node`."""
    model = onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["": {opset}]> g () => () {{ {body} }}')
    for name, x in feeds.items():
        shape = [None] * x.ndim if dynamic else x.shape
        model.graph.input.append(helper.make_tensor_value_info(name, code(x.dtype), shape))
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in outputs)
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    return model


def ints(name, values):
    """The text of a constant int64 list."""
    return f"{name} = Constant <value = int64[{len(values)}] {{{', '.join(map(str, values))}}}> () "


def f32(values):
    return np.array(values, np.float32)


def i64(values):
    return np.array(values, np.int64)


def ones(*shape):
    return np.ones(shape, np.float32)
