"""Back ends that are our own engine with one fault planted, which operators set off and not names."""

from types import SimpleNamespace

import onnx
from onnx import helper

import sardonyx as sx
from sardonyx._graphs import subgraphs


def planted(fault):
    """A `prepare` that adds 2% to each node for which `fault(node, graph, is_nested)` is true."""

    def visit(graph, is_nested):
        for node in list(graph.node):
            for body in subgraphs(node):
                visit(body, True)
            if fault(node, graph, is_nested):
                result, right = node.output[0], f"{node.output[0]}/right"
                node.output[0] = right
                graph.node.extend(
                    [
                        helper.make_node("Constant", [], [f"{result}/factor"], value_float=1.02),
                        helper.make_node("CastLike", [f"{result}/factor", right], [f"{result}/gain"]),
                        helper.make_node("Mul", [right, f"{result}/gain"], [result]),
                    ]
                )

    def prepare(original, device):
        model = onnx.ModelProto()
        model.CopyFrom(original)
        visit(model.graph, False)
        for function in model.functions:
            visit(function, True)
        loaded = sx.load(model, threads=1)
        names = [value.name for value in loaded.inputs]
        return SimpleNamespace(run=lambda arrays: loaded.run(dict(zip(names, arrays, strict=True))))

    return prepare


def fuses(first, second):
    """Whether a node is a `second` that reads a `first` whose value is no output."""

    def test(node, graph):
        shown = {value.name for value in graph.output}
        hidden = {other.output[0] for other in graph.node if other.op_type == first} - shown
        return node.op_type == second and not hidden.isdisjoint(node.input)

    return test
