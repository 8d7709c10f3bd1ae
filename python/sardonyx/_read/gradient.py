"""Gives each Gradient node, as the attribute `body`, the part of the graph that it differentiates."""

from collections.abc import Iterator, Sequence

from onnx import NodeProto, helper

from sardonyx._errors import ModelError

GRADIENT = ("ai.onnx.preview.training", "Gradient")


def with_gradient_bodies(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    if not any(map(_lacks_body, nodes)):
        return nodes
    completed = list(nodes)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    for index, node in enumerate(nodes):
        if _lacks_body(node):
            completed[index] = _with_body(node, completed, producers)
    return completed


def _lacks_body(node: NodeProto) -> bool:
    return (
        node.op_type == GRADIENT[1]
        and node.domain == GRADIENT[0]
        and all(a.name != "body" for a in node.attribute)
    )


def _names_read(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        yield from (output.name for output in attribute.g.output)
        for inner in attribute.g.node:
            yield from _names_read(inner)


def _with_body(gradient: NodeProto, nodes: Sequence[NodeProto], producers: dict[str, int]) -> NodeProto:
    names = {
        a.name: [text.decode(errors="replace") for text in a.strings or [a.s] if text]
        for a in gradient.attribute
    }
    inputs, outputs = names.get("xs", []) + names.get("zs", []), names.get("y", [])
    pending, seen, needed = list(outputs), set(inputs), set()
    while pending:
        name = pending.pop()
        if name in seen or name not in producers:
            continue
        seen.add(name)
        if _lacks_body(nodes[producers[name]]):
            raise ModelError(
                f"node '{gradient.name}' (Gradient): y depends on this Gradient or on a later one"
            )
        needed.add(producers[name])
        pending.extend(_names_read(nodes[producers[name]]))

    declare = helper.make_empty_tensor_value_info
    body = helper.make_graph(
        [nodes[index] for index in sorted(needed)],
        "body",
        list(map(declare, inputs)),
        list(map(declare, outputs)),
    )
    completed = NodeProto()
    completed.CopyFrom(gradient)
    completed.attribute.append(helper.make_attribute("body", body))
    return completed
