"""Runs one operator on arrays, and compares as tightly as the sweep does."""

import numpy as np
from onnx import helper, numpy_helper

from sardonyx.testing._matrix.compare import assert_matches, tolerance
from sardonyx.testing._matrix.dtypes import code, convert

NODE = "under_test"


def one_node(op_type, inputs, outputs=1, opset=22, **attributes):
    """A model and its feeds. Arrays are fed, with dynamic shapes; lists are int64 or float32 initializers."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    feeds = {name: x for name, x in zip(names, inputs, strict=True) if isinstance(x, np.ndarray)}
    constants = [
        numpy_helper.from_array(np.array(x, np.float32 if x and isinstance(x[0], float) else np.int64), name)
        for name, x in zip(names, inputs, strict=True)
        if isinstance(x, list)
    ]
    results = [f"y{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, NODE, **attributes)],
        op_type,
        [helper.make_tensor_value_info(name, code(x.dtype), [None] * x.ndim) for name, x in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in results],
        constants,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), feeds


def freeze(model, feeds, keep=()):
    """Turns the model's tensor inputs into initializers, but for those to `keep`. Returns the feeds left."""
    frozen = {value.name for value in model.graph.input if value.type.HasField("tensor_type")} - set(keep)
    for value in [value for value in model.graph.input if value.name in frozen]:
        model.graph.initializer.append(numpy_helper.from_array(feeds[value.name], value.name))
        model.graph.input.remove(value)
    return {name: value for name, value in feeds.items() if name not in frozen}


def run_node(target, op_type, inputs, outputs=1, **attributes):
    results = list(target.run(*one_node(op_type, inputs, outputs, **attributes)).values())
    return results[0] if outputs == 1 else results


def assert_right(got, want, dtype, slack=1):
    """`want` may be in any precision. With no slack the answer must be exact."""
    dtype = np.dtype(dtype)
    assert_matches(got, convert(want, dtype), slack * tolerance(dtype), "y")
