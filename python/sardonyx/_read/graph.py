"""Hands a model's nodes to the engine's graph builder, with its functions inlined."""

import contextlib
import functools
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto, defs, helper

from sardonyx import _core
from sardonyx._custom import CustomOp, custom_function
from sardonyx._errors import Error, ModelError, UnsupportedError
from sardonyx._read import types
from sardonyx._read.attributes import as_python, read_attributes
from sardonyx._read.gradient import with_gradient_bodies
from sardonyx._read.operators import Operator, canonical_domain, find_operator
from sardonyx._read.python_operators import PYTHON_OPERATORS, Function
from sardonyx._read.sources import OpenModel
from sardonyx._read.types import require_text
from sardonyx._read.weights import Weights

# Real models nest a few levels, and expand to tens of thousands of nodes.
MAX_NESTING = 64
MAX_EXPANDED_NODES = 2_000_000

_FunctionKey = tuple[str, str, str]


@dataclass(frozen=True)
class _Scope:
    """What names and attribute references mean in the model's graph or in one call of a function."""

    opsets: Mapping[str, int]
    prefix: str = ""
    # What the engine calls each name that a function can see, innermost graph first. None outside functions.
    names: ChainMap[str, str] | None = None
    # A graph keeps the scope that it was written in.
    attributes: Mapping[str, tuple[AttributeProto, "_Scope"]] = field(default_factory=dict)
    path: str = ""
    depth: int = 0

    def rename(self, names: Iterable[str]) -> list[str]:
        names = require_text(*names)
        if self.names is None:
            return names
        try:
            return [name and self.names[name] for name in names]
        except KeyError as error:
            raise ModelError(f"nothing in the function defines {error.args[0]!r}") from None

    def bind(self, node: NodeProto) -> dict[str, tuple[AttributeProto, "_Scope"]]:
        bound = {}
        for attribute in node.attribute:
            entry = (
                self.attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else (attribute, self)
            )
            if entry:
                bound[attribute.name] = entry
        return bound


def opsets_of(proto: ModelProto | FunctionProto) -> dict[str, int]:
    opsets = {canonical_domain(entry.domain): entry.version for entry in proto.opset_import}
    if isinstance(proto, ModelProto) and proto.ir_version in (1, 2):  # From before opsets.
        opsets.setdefault("", 1)
    return opsets


def read_graph(model: ModelProto, weights: Weights, custom_ops: Sequence[CustomOp] = ()) -> _core.Graph:
    reader = _Reader(model, weights, custom_ops)
    reader.check_expansion(model.graph)
    return reader.graph(model.graph, _Scope(opsets_of(model)), is_subgraph=False)


def _names_defined(graph: GraphProto) -> Iterator[str]:
    yield from (value.name for value in graph.input)
    yield from (tensor.name for tensor in graph.initializer)
    yield from (sparse.values.name for sparse in graph.sparse_initializer)
    yield from (name for node in graph.node for name in node.output)


def _names_in(graph: GraphProto) -> Iterator[str]:
    """Those that it and its subgraphs define or read."""
    yield from _names_defined(graph)
    yield from (value.name for value in graph.output)
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _names_in(attribute.g)


class _Reader:
    def __init__(self, model: ModelProto, weights: Weights, custom_ops: Sequence[CustomOp]) -> None:
        self._functions = {(canonical_domain(f.domain), f.name, f.overload): f for f in model.functions}
        self._taken_names = set(_names_in(model.graph)) if model.functions else set()
        self._weights = weights
        self._custom_ops = {(canonical_domain(op.domain), op.name): op for op in custom_ops}
        self._calls = 0
        self._expanded = 0

    def check_expansion(self, graph: GraphProto) -> None:
        """Refuses recursion, and calls that multiply into too many nodes, without expanding any."""
        sizes: dict[_FunctionKey, int] = {}

        def size(nodes: Iterable[NodeProto], callers: tuple[_FunctionKey, ...]) -> int:
            total = 0
            for node in nodes:
                key = (canonical_domain(node.domain), node.op_type, node.overload)
                if key in callers:
                    raise ModelError(f"function {node.op_type!r} calls itself, which ONNX forbids")
                if len(callers) > MAX_NESTING:
                    raise UnsupportedError(f"functions may nest at most {MAX_NESTING} deep")
                if key in self._functions and key not in sizes:
                    sizes[key] = size(self._functions[key].node, (*callers, key))
                total += 1 + sizes.get(key, 0) + sum(size(a.g.node, callers) for a in node.attribute)
            return total

        if self._functions and (total := size(graph.node, ())) > MAX_EXPANDED_NODES:
            raise UnsupportedError(f"functions may expand to at most {MAX_EXPANDED_NODES} nodes, got {total}")

    def _fresh_names(self, prefix: str, names: Iterable[str]) -> dict[str, str]:
        """A name for each that is used nowhere else in the model, so that it neither hides nor is hidden."""
        fresh = {}
        for name in filter(None, require_text(*names)):
            candidate = prefix + name
            while candidate in self._taken_names:
                candidate += f"#{len(self._taken_names)}"
            self._taken_names.add(candidate)
            fresh[name] = candidate
        return fresh

    def graph(self, proto: GraphProto, scope: _Scope, is_subgraph: bool = True) -> _core.Graph:
        if scope.names is not None:
            own = self._fresh_names(scope.prefix, _names_defined(proto))
            scope = replace(scope, names=scope.names.new_child(own))
        builder = _core.GraphBuilder()
        for name in scope.rename(value.name for value in proto.input):
            builder.add_input(name)
        for tensor in proto.initializer:
            builder.add_initializer(scope.rename([tensor.name])[0], self._weights.dense(tensor))
        for sparse in proto.sparse_initializer:
            builder.add_initializer(scope.rename([sparse.values.name])[0], self._weights.sparse(sparse))
        for node in with_gradient_bodies(proto.node):
            self._node(builder, node, scope)
        for value in proto.output:
            builder.add_output(scope.rename([value.name])[0], types.declared_type(value.type))
        return builder.finish(is_subgraph)

    def _node(self, builder: _core.GraphBuilder, node: NodeProto, scope: _Scope) -> None:
        require_text(node.name, node.op_type, node.domain, *node.output)
        domain = canonical_domain(node.domain)
        # Exporters often leave out the import of a domain that has only ever had one version.
        opset = scope.opsets.get(domain, 1 if domain else 0)
        name = scope.path + (node.name or next(filter(None, node.output), ""))
        try:
            if scope.depth > MAX_NESTING:
                raise UnsupportedError(f"functions and subgraphs may nest at most {MAX_NESTING} deep")
            function = self._functions.get((domain, node.op_type, node.overload)) if self._functions else None
            if function is not None and (domain, node.op_type) not in self._custom_ops:
                self.inline(builder, function, node, name, scope)
            else:
                self._operator(builder, node, name, domain, opset, scope)
        except Error as error:
            if str(error).startswith("node '"):
                raise
            qualified = f"{domain}.{node.op_type}" if domain else node.op_type
            raise type(error)(f"node '{name}' ({qualified}, opset {opset}): {error}") from None

    def _operator(
        self, builder: _core.GraphBuilder, node: NodeProto, name: str, domain: str, opset: int, scope: _Scope
    ) -> None:
        inputs, outputs = scope.rename(node.input), scope.rename(node.output)
        custom = self._custom_ops.get((domain, node.op_type))
        if not custom and not 0 < opset < 2**31:
            raise ModelError("the model must import an opset of this domain, from 1 up")
        operator = None if custom else find_operator(domain, node.op_type, opset)

        bound = scope.bind(node)
        protos = {key: proto for key, (proto, _) in bound.items()}

        def subgraph(key: str, proto: GraphProto) -> _core.Graph:
            return self.graph(proto, replace(bound[key][1], depth=scope.depth + 1))

        attributes = read_attributes(protos, operator, self._weights, subgraph)

        function: Function | None = None
        expand = None
        if operator is None:
            assert custom is not None
            function = custom_function(custom, as_python(attributes), len(outputs), name)
            definition = _core.Definition(domain, node.op_type, min(opset, 2**31 - 1), 1, [])
        else:
            _check_count("inputs", inputs, operator.input_count)
            _check_count("outputs", outputs, operator.output_count)
            for index, formal in operator.required_inputs.items():
                if not inputs[index]:
                    raise ModelError(f"input {formal!r} is missing")
            definition = operator.definition
            if operator.function_of:
                expand = _expansion(operator, opset, node, protos, name)
            elif make := PYTHON_OPERATORS.get((domain, node.op_type)):
                _check_count("inputs", list(filter(None, inputs)), range(1, 2))
                function = make(as_python(attributes))
        builder.add_node(definition, name, inputs, outputs, attributes, expand, function)

    def inline(
        self, builder: _core.GraphBuilder, function: FunctionProto, call: NodeProto, name: str, scope: _Scope
    ) -> None:
        inputs, outputs = scope.rename(call.input), scope.rename(call.output)
        _check_count("inputs", inputs, range(len(function.input) + 1))
        _check_count("outputs", outputs, range(len(function.output) + 1))
        self._calls += 1
        self._expanded += len(function.node)
        if self._expanded > MAX_EXPANDED_NODES:  # Graphs passed as attributes escape the count beforehand.
            raise UnsupportedError(f"functions may expand to at most {MAX_EXPANDED_NODES} nodes")
        prefix = f"{function.name}#{self._calls}/"
        arguments = {formal: inputs[i] if i < len(inputs) else "" for i, formal in enumerate(function.input)}
        own = self._fresh_names(prefix, (output for node in function.node for output in node.output))
        if repeated := own.keys() & arguments.keys():
            raise ModelError(f"the function's input {min(repeated)!r} is defined twice")
        inner = _Scope(
            {**scope.opsets, **opsets_of(function)},
            prefix,
            ChainMap(own, arguments),
            path=f"{name}/",
            depth=scope.depth + 1,
        )
        defaults = {attribute.name: (attribute, inner) for attribute in function.attribute_proto}
        inner = replace(inner, attributes=defaults | scope.bind(call))
        for node in with_gradient_bodies(function.node):
            self._node(builder, node, inner)
        identity = _core.Definition("", "Identity", inner.opsets.get("", 1), 1, [])
        for result, output in zip(function.output, outputs, strict=False):
            if output:
                builder.add_node(identity, name, inner.rename([result]), [output], {}, None, None)


def _check_count(what: str, names: list[str], allowed: range) -> None:
    while len(names) > allowed.start and not names[-1] and len(names) not in allowed:
        names.pop()
    if len(names) not in allowed:
        low, high = allowed.start, allowed.stop - 1
        expected = f"{low}" if low == high else f"at least {low}" if high >= 2**30 else f"{low} to {high}"
        raise ModelError(f"it takes {expected} {what}, got {len(names)}")


def _expansion(
    operator: Operator, opset: int, node: NodeProto, attributes: Mapping[str, AttributeProto], name: str
) -> Callable[[Any], _core.Graph]:
    """For an operator without a lowering: a function from its input types to its schema's body."""
    schema: Any = operator.function_of
    call = helper.make_node(
        node.op_type,
        [f"input{i}" if given else "" for i, given in enumerate(node.input)],
        [f"output{i}" for i in range(len(node.output))],
        domain=node.domain,
    )
    defaults = {key: a.default_value for key, a in schema.attributes.items() if a.default_value.type}
    for key, attribute in (defaults | dict(attributes)).items():
        call.attribute.append(attribute)
        call.attribute[-1].name = key

    @functools.cache  # The engine relies on each graph staying alive.
    def expand(input_types: Sequence[tuple[int, int, int]]) -> _core.Graph:
        builder = _core.GraphBuilder()
        for i in range(len(call.input)):
            builder.add_input(f"input{i}")
        reader = _Reader(ModelProto(), Weights(OpenModel(ModelProto()), contextlib.ExitStack(), {}), [])
        body = _function_body(schema, opset, call, [_type_proto(*fields) for fields in input_types])
        reader.inline(builder, body, call, name, _Scope({schema.domain: opset}))
        for output in call.output:
            builder.add_output(output, types.declared_type(TypeProto()))
        return builder.finish(False)

    return expand


def _type_proto(kind: int, code: int, rank: int) -> TypeProto:
    if kind == types.SEQUENCE:
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(code, None))
    return helper.make_tensor_type_proto(code, [None] * rank) if kind == types.TENSOR else TypeProto()


def _function_body(
    schema: defs.OpSchema, opset: int, call: NodeProto, input_types: list[TypeProto]
) -> FunctionProto:
    loose: Any = schema
    versions = loose.context_dependent_function_opset_versions or loose.function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if loose.has_context_dependent_function:
        encoded = [proto.SerializeToString() for proto in input_types]
        body = loose.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), encoded
        )
    else:
        body = loose.get_function_with_opset_version(version)
    if not body:
        raise UnsupportedError("its schema has no function body for these inputs")
    return FunctionProto.FromString(body)
