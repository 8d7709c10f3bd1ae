"""The body of an If, a Loop, a Scan or a function as a model, with the feeds of each time that it runs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from sardonyx._graphs import bind_arguments, captured, subgraphs
from sardonyx.testing._verify.graph import Graph
from sardonyx.testing._verify.sides import Side, Wrapper

# The names that a wrapper adds start so, which keeps them apart from a model's own.
_PREFIX = "sardonyx."


class Trip(NamedTuple):
    place: str
    model: onnx.ModelProto
    feeds: dict[str, Any]


def wrapper_of(graph: Graph, index: int) -> Wrapper | None:
    """What puts any nodes into a body of this node's kind. None if it has none that can be opened."""
    node = graph.nodes[index]
    if graph.function(node):
        return Wrapper(_in_function, lambda value: value)
    if node.op_type == "Scan" and graph.opset < 9:  # It had a batch axis then.
        return None
    wrappers = {
        "If": Wrapper(_in_branch, lambda value: value),
        "Loop": Wrapper(_in_loop, lambda value: value if isinstance(value, list) else np.asarray(value[0])),
        "Scan": Wrapper(_in_scan, lambda value: np.asarray(value[0])),
    }
    return wrappers.get(node.op_type) if subgraphs(node) else None


def trips(graph: Graph, index: int, values: Mapping[str, Any], side: Side) -> Iterator[Trip]:
    """`values` has the node's inputs, and `side` takes a loop from one trip to the next."""
    node, label = graph.nodes[index], f"{graph.nodes[index].op_type} {graph.labels[index]!r}"
    attributes = {
        each.name: helper.get_attribute_value(each) for each in node.attribute if not each.ref_attr_name
    }

    def read(name: str) -> Any:
        return values[name] if name in values else graph.constant(name)

    if function := graph.function(node):
        yield Trip(f"function {label}", *_called(graph, node, function, values))
    elif node.op_type == "If":
        branch = "then_branch" if read(node.input[0]).all() else "else_branch"
        yield Trip(f"the {branch} of {label}", *_opened(graph, attributes[branch], [], values))
    elif node.op_type == "Loop":
        count, condition, *carried = (read(name) if name else None for name in node.input)
        going = np.array(True) if condition is None else condition
        for number in itertools.count() if count is None else range(count.item()):
            if not (going.all() or condition is None):
                return
            model, feeds = _opened(graph, attributes["body"], [np.array(number), going, *carried], values)
            yield Trip(f"trip {number} of {label}", model, feeds)
            going, *carried = _results(side, model, feeds, attributes["body"])[: 1 + len(carried)]
    else:
        inputs, scanned = [read(name) for name in node.input], attributes["num_scan_inputs"]
        carried, axes = inputs[:-scanned], attributes.get("scan_input_axes", [0] * scanned)
        backward = attributes.get("scan_input_directions", [0] * scanned)
        lanes = [
            np.moveaxis(x, axis, 0)[:: -1 if back else 1]
            for x, axis, back in zip(inputs[-scanned:], axes, backward, strict=True)
        ]
        for number, slices in enumerate(zip(*lanes, strict=True)):
            model, feeds = _opened(graph, attributes["body"], [*carried, *map(np.array, slices)], values)
            yield Trip(f"trip {number} of {label}", model, feeds)
            carried = _results(side, model, feeds, attributes["body"])[: len(carried)]


def _results(side: Side, model: onnx.ModelProto, feeds: dict[str, Any], body: onnx.GraphProto) -> list[Any]:
    outputs = side.run(model, feeds)
    return [outputs[value.name] for value in body.output]


def _opened(
    outer: Graph, body: onnx.GraphProto, inputs: Sequence[Any], values: Mapping[str, Any]
) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """The body with what it reads from outside, where constants stay constants."""
    outer_values = captured(body)
    model, feeds = outer.cut([], outer_values, values)
    del model.graph.output[:]
    model.graph.MergeFrom(body)
    return _declared(
        outer, model, feeds | dict(zip((value.name for value in body.input), inputs, strict=False))
    )


def _declared(
    outer: Graph, model: onnx.ModelProto, feeds: dict[str, Any]
) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """A body need not declare its types and shapes, but a model must."""
    for value in model.graph.output:
        if value.type.HasField("tensor_type"):  # What it declares may hold for the first trip only.
            value.type.tensor_type.ClearField("shape")
    graph = Graph(model, outer.read_tensor)
    graph.infer_types(feeds)
    return graph.cut(graph.live, list(dict.fromkeys(graph.outputs)), feeds)


def _called(
    outer: Graph, call: onnx.NodeProto, function: onnx.FunctionProto, values: Mapping[str, Any]
) -> tuple[onnx.ModelProto, dict[str, Any]]:
    imports = {each.domain: each for each in (*outer.model.opset_import, *function.opset_import)}
    model = onnx.ModelProto(
        ir_version=outer.model.ir_version, opset_import=imports.values(), functions=outer.model.functions
    )
    given, feeds = (
        {formal: name for formal, name in zip(function.input, call.input, strict=False) if name},
        {},
    )
    for formal, name in given.items():
        if name in values:
            feeds[formal] = values[name]
        else:
            model.graph.initializer.append(outer.initializers[name])
            model.graph.initializer[-1].name = formal
    model.graph.node.extend(function.node)
    attributes = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
    bind_arguments(model.graph.node, attributes, set(function.input).difference(given))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in function.output)
    return _declared(outer, model, feeds)


def _body(model: onnx.ModelProto, inputs: Sequence[onnx.ValueInfoProto] = ()) -> onnx.GraphProto:
    body = helper.make_graph(model.graph.node, "body", inputs, model.graph.output)
    made = {name for node in body.node for name in node.output}
    for value in [each for each in body.output if each.name not in made]:  # A body may not pass one on.
        body.node.append(helper.make_node("Identity", [value.name], [_fresh(model, f"{value.name}.")]))
        value.name = body.node[-1].output[0]
    return body


def _around(
    model: onnx.ModelProto, op_type: str, inputs: Sequence[str], control: Any = None, **attributes: Any
) -> onnx.ModelProto:
    """The model with one node in place of its own. `control` is that node's first input, a constant."""
    outer = onnx.ModelProto()
    outer.CopyFrom(model)
    del outer.graph.node[:], outer.graph.value_info[:]
    for value in outer.graph.output:
        value.name = _PREFIX + value.name
        if op_type in ("Loop", "Scan") and value.type.tensor_type.HasField("shape"):
            value.type.tensor_type.shape.dim.insert(0, onnx.TensorShapeProto.Dimension(dim_value=1))
    if control is not None:
        inputs = [_fresh(model, "control"), *inputs]
        outer.graph.initializer.append(onnx.numpy_helper.from_array(control, inputs[0]))
    outputs = [value.name for value in outer.graph.output]
    outer.graph.node.append(helper.make_node(op_type, inputs, outputs, _fresh(model, op_type), **attributes))
    return outer


def _given(graph: onnx.GraphProto) -> list[str]:
    return list(
        dict.fromkeys([value.name for value in graph.input] + [each.name for each in graph.initializer])
    )


def _fresh(model: onnx.ModelProto, name: str) -> str:
    """The model may be wrapped already, or be the body of one that is."""

    def names(graph: onnx.GraphProto) -> Iterator[str]:
        yield from _given(graph)
        for node in graph.node:
            yield from (*node.output, *(each for body in subgraphs(node) for each in names(body)))

    taken = set(names(model.graph))
    return next(each for number in itertools.count() if (each := f"{_PREFIX}{name}{number}") not in taken)


def _in_branch(model: onnx.ModelProto) -> onnx.ModelProto:
    return _around(model, "If", [], np.array(True), then_branch=_body(model), else_branch=_body(model))


def _in_loop(model: onnx.ModelProto) -> onnx.ModelProto:
    trip, going, goes_on = (
        helper.make_tensor_value_info(_fresh(model, name), code, [])
        for name, code in (
            ("trip", onnx.TensorProto.INT64),
            ("going", onnx.TensorProto.BOOL),
            ("on", onnx.TensorProto.BOOL),
        )
    )
    body = _body(model, [trip, going])
    body.node.append(helper.make_node("Identity", [going.name], [goes_on.name]))
    body.output.insert(0, goes_on)
    outer = _around(model, "Loop", [_fresh(model, "true")], np.array(1), body=body)
    outer.graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), _fresh(model, "true")))
    _carry_sequences(outer)
    return outer


def _carry_sequences(outer: onnx.ModelProto) -> None:
    """A Loop can stack only tensors, so a sequence leaves it as a carried value that starts empty."""
    loop = outer.graph.node[-1]
    body, carried = loop.attribute[0].g, 0
    for place, value in enumerate(list(body.output)[1:]):
        if value.type.HasField("sequence_type"):
            empty, dtype = _fresh(outer, "empty"), value.type.sequence_type.elem_type.tensor_type.elem_type
            outer.graph.node.insert(0, helper.make_node("SequenceEmpty", [], [empty], dtype=dtype))
            loop.input.append(empty)
            body.input.append(onnx.ValueInfoProto(name=_fresh(outer, "carried"), type=value.type))
            loop.output.insert(carried, loop.output.pop(place))
            body.output.insert(1 + carried, body.output.pop(1 + place))
            carried += 1


def _in_scan(model: onnx.ModelProto) -> onnx.ModelProto:
    item = helper.make_tensor_value_info(_fresh(model, "item"), onnx.TensorProto.FLOAT, [1])
    return _around(
        model, "Scan", [], np.zeros((1, 1), np.float32), body=_body(model, [item]), num_scan_inputs=1
    )


def _in_function(model: onnx.ModelProto) -> onnx.ModelProto:
    body, name, domain = _body(model), f"Body{len(model.functions)}", _PREFIX.rstrip(".")
    inputs = _given(model.graph)
    outer = _around(model, name, inputs, domain=domain)
    outputs = [value.name for value in body.output]
    outer.functions.append(helper.make_function(domain, name, inputs, outputs, body.node, model.opset_import))
    if all(each.domain != domain for each in outer.opset_import):
        outer.opset_import.append(helper.make_opsetid(domain, 1))
    return outer
