"""Walks and edits of a model's graph together with all of its subgraphs."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import onnx
import onnx.inliner
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, defs

from sardonyx._errors import UnsupportedError
from sardonyx._graphs import bind_arguments, execution_order
from sardonyx._graphs import nodes_in as nodes_in
from sardonyx._graphs import subgraphs as subgraphs
from sardonyx._read.graph import opsets_of
from sardonyx._read.operators import canonical_domain

_FIRST_IR_WITH_CONSTANTS = 4  # Before it, every initializer is an input too.
_SOFTMAX_ALONG_ONE_AXIS, _RESHAPE_WITH_INFERRED_RANK = 13, 14  # Opsets.
_ONNX_FAILURES = RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs_in(inner)


def tensors_in(graph: GraphProto) -> Iterator[TensorProto]:
    for each in graphs_in(graph):
        attributes = [attribute for node in each.node for attribute in node.attribute]
        sparse = [
            *each.sparse_initializer,
            *(a.sparse_tensor for a in attributes if a.HasField("sparse_tensor")),
        ]
        yield from each.initializer
        yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))
        yield from (attribute.t for attribute in attributes if attribute.HasField("t"))


def tensors_with_functions(model: ModelProto) -> Iterator[TensorProto]:
    """Only to be read: those of its functions are copies."""
    for graph in (model.graph, *(GraphProto(node=function.node) for function in model.functions)):
        yield from tensors_in(graph)


def names_given(graph: GraphProto) -> list[str]:
    """Those that it defines before its first node."""
    tensors = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
    return list(dict.fromkeys([*(value.name for value in graph.input), *(tensor.name for tensor in tensors)]))


def names_defined(graph: GraphProto) -> list[str]:
    return [*names_given(graph), *(name for node in graph.node for name in node.output if name)]


def identity_of(node: NodeProto) -> str:
    """Its first output's name, which is the same in each copy of a normalized model."""
    return next(filter(None, node.output), "")


def is_standard(node: NodeProto, *op_types: str) -> bool:
    return not canonical_domain(node.domain) and node.op_type in op_types


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def set_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    """This copies them, so edit their subgraphs before."""
    nodes = list(nodes)
    graph.ClearField("node")
    graph.node.extend(nodes)


def edit_graphs(graph: GraphProto, edit: Callable[[GraphProto], Iterable[NodeProto]]) -> None:
    """Gives each graph the nodes that `edit` makes for it, innermost first."""
    for node in graph.node:
        for inner in subgraphs(node):
            edit_graphs(inner, edit)
    set_nodes(graph, edit(graph))


def rename_reads(graph: GraphProto, names: Mapping[str, str]) -> None:
    for node in nodes_in(graph):
        node.input[:] = [names.get(name, name) for name in node.input]


def prune(graph: GraphProto) -> set[str]:
    """Drops the nodes and constants that no output needs, but no input's default.

    Returns the names that are still read.
    """
    needed, live = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(filter(None, node.output)):
            live.append(node)
            needed.update(node.input, *map(prune, subgraphs(node)))
    set_nodes(graph, reversed(live))
    dropped = {tensor.name for tensor in graph.initializer} - needed - {value.name for value in graph.input}
    defined = set(names_defined(graph)) - dropped
    for field in (graph.initializer, graph.value_info):
        for index in reversed(range(len(field))):
            if field[index].name not in defined:
                del field[index]
    return needed


class Names:
    """Makes names that no value or node of a model has."""

    def __init__(self, graph: GraphProto) -> None:
        self._taken = {name for each in graphs_in(graph) for name in names_defined(each)}
        self._taken |= {node.name for node in nodes_in(graph)}

    def copy(self) -> "Names":
        """For a variant of the model, whose names should not depend on the variants before it."""
        other = Names(GraphProto())
        other._taken = set(self._taken)
        return other

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            name = f"{wish}_{len(self._taken)}" if name == wish else f"{name}_"
        self._taken.add(name)
        return name


def normalized(source: ModelProto, least_opset: int, fed: Collection[str]) -> ModelProto:
    """The same model with functions inlined, nodes in order, and no name that two graphs both define."""
    model = copy_of(source)
    edit_graphs(model.graph, lambda graph: [graph.node[index] for index in execution_order(graph.node)])
    if model.functions:
        model = _inlined(model)
    if model.ir_version < _FIRST_IR_WITH_CONSTANTS:
        _drop_initialized_inputs(model.graph, fed)
        model.ir_version = _FIRST_IR_WITH_CONSTANTS
    _make_names_unique(model.graph, {}, set(), Names(model.graph))
    model = _at_opset(model, least_opset)
    _make_names_unique(model.graph, {}, set(), Names(model.graph))  # Those that onnx has added.
    prune(model.graph)
    return model


def _inlined(model: ModelProto) -> ModelProto:
    """onnx's inliner loses a function's default attributes and its imports, so both are settled first."""
    functions = {(f.domain, f.name, f.overload): f for f in copy_of(model).functions}
    model.ClearField("functions")
    overloads: dict[tuple[object, ...], str] = {}  # One for each function and set of attributes.

    def bind_calls(body: GraphProto | FunctionProto) -> None:
        for node in body.node:
            name = node.domain, node.op_type, node.overload
            if name not in functions:
                for inner in subgraphs(node):
                    bind_calls(inner)
                continue
            key = name, *(attribute.SerializeToString() for attribute in node.attribute)
            if key not in overloads:
                own = model.functions.add()
                own.CopyFrom(functions[name])
                own.overload = overloads[key] = str(len(overloads))
                bind_arguments(
                    own.node, {each.name: each for each in (*own.attribute_proto, *node.attribute)}, set()
                )
                _share_imports(model, own)
                bind_calls(own)
            node.overload = overloads[key]

    bind_calls(model.graph)
    try:
        return _with_nodes_of(onnx.inliner.inline_local_functions(model, convert_version=True), model)
    except (*_ONNX_FAILURES, onnx.checker.ValidationError) as error:
        raise UnsupportedError(f"onnx cannot inline the model's functions: {error}") from None


def _share_imports(model: ModelProto, function: FunctionProto) -> None:
    """A valid function may import another version than its model, if its operators are the same in both."""

    def revisions(domain: str, opset: int) -> list[int]:
        used = [node.op_type for node in nodes_in(function) if canonical_domain(node.domain) == domain]
        return [
            defs.get_schema(op, opset, domain).since_version for op in used if defs.has(op, opset, domain)
        ]

    for entry in function.opset_import:
        domain = canonical_domain(entry.domain)
        if (opset := opsets_of(model).get(domain)) is None:
            model.opset_import.append(entry)
        elif revisions(domain, opset) == revisions(domain, entry.version):
            entry.version = opset


def _drop_initialized_inputs(graph: GraphProto, fed: Collection[str]) -> None:
    constants = {tensor.name for tensor in graph.initializer}.difference(fed)
    kept = [value for value in graph.input if value.name not in constants]
    graph.ClearField("input")
    graph.input.extend(kept)


def _at_opset(model: ModelProto, least: int) -> ModelProto:
    opset = opsets_of(model).get("", least)
    if opset >= least:
        return model
    try:
        if opset < _SOFTMAX_ALONG_ONE_AXIS <= least:
            _count_last_axes_from_the_end(model)
        bare = copy_of(model)
        # onnx refuses declared shapes that are stale, and engines do not.
        for graph in graphs_in(bare.graph):
            graph.ClearField("value_info")
        raised = _with_nodes_of(onnx.version_converter.convert_version(bare, least), model)
    except _ONNX_FAILURES as error:
        raise UnsupportedError(
            f"this format needs opset {least}, and onnx cannot raise the model from opset {opset}: {error}"
        ) from None
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", least)])
    raised.ir_version = max(model.ir_version, needed)
    return raised


def _count_last_axes_from_the_end(model: ModelProto) -> None:
    """onnx wraps any other old Softmax in Flatten and Reshape, behind which no engine finds attention."""
    softmaxes = [node for node in nodes_in(model.graph) if is_standard(node, "Softmax", "LogSoftmax")]
    if not softmaxes:
        return
    newer = onnx.version_converter.convert_version(model, _RESHAPE_WITH_INFERRED_RANK)
    inferred = graphs_in(onnx.shape_inference.infer_shapes(newer, data_prop=True).graph)
    ranks = {v.name: len(v.type.tensor_type.shape.dim) for graph in inferred for v in graph.value_info}
    for node in softmaxes:
        for attribute in node.attribute:
            if attribute.name == "axis" and ranks.get(node.input[0]) == attribute.i + 1:
                attribute.i = -1


def _with_nodes_of(edited: ModelProto, model: ModelProto) -> ModelProto:
    """onnx's tools drop some metadata, and rename the dims that they infer, so only their nodes are taken."""
    for whole, part, field in (
        (model, edited, "opset_import"),
        (model, edited, "functions"),
        (model.graph, edited.graph, "node"),
        (model.graph, edited.graph, "initializer"),
    ):
        whole.ClearField(field)
        getattr(whole, field).extend(getattr(part, field))
    return model


def _make_names_unique(graph: GraphProto, outer: Mapping[str, str], seen: set[str], names: Names) -> None:
    own = {name: names.fresh(name) if name in seen else name for name in names_defined(graph)}
    seen.update(own)
    visible = {**outer, **own}
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = visible.get(value.name, value.name)
    for tensor in (*graph.initializer, *sparse):
        tensor.name = visible.get(tensor.name, tensor.name)
    for node in graph.node:
        node.input[:] = [visible.get(name, name) for name in node.input]
        node.output[:] = [visible.get(name, name) for name in node.output]
        for inner in subgraphs(node):
            _make_names_unique(inner, visible, seen, names)
