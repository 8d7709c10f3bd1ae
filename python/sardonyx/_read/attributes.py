"""A node's attributes, checked against its operator and in the engine's form."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto

from sardonyx import _core
from sardonyx._errors import ModelError, UnsupportedError
from sardonyx._read.operators import Operator
from sardonyx._read.types import declared_type
from sardonyx._read.weights import Weights

# By name: an AttributeProto.AttributeType, and the value.
Attributes = dict[str, tuple[int, Any]]

_FIELDS = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.GRAPH: "g",
    AttributeProto.SPARSE_TENSOR: "sparse_tensor",
    AttributeProto.TYPE_PROTO: "tp",
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
    AttributeProto.STRINGS: "strings",
}
_LISTS = (AttributeProto.FLOATS, AttributeProto.INTS, AttributeProto.STRINGS)
# `alpha=2` means the same as `alpha=2.0`.
_WIDENINGS = {(AttributeProto.INT, AttributeProto.FLOAT), (AttributeProto.INTS, AttributeProto.FLOATS)}


def read_attributes(
    given: Mapping[str, AttributeProto],
    operator: Operator | None,
    weights: Weights,
    read_graph: Callable[[str, GraphProto], _core.Graph],
) -> Attributes:
    """Without an operator, as for a user's own, any attribute is accepted."""
    attributes: Attributes = dict(operator.defaults) if operator else {}
    for name, proto in given.items():
        expected = operator.attribute_kinds.get(name) if operator else proto.type
        if expected is None:
            known = ", ".join(sorted(operator.attribute_kinds)) if operator else ""
            raise ModelError(f"it has no attribute {name!r}; it takes {known or 'none'}")
        kind: Any = proto.type or expected  # The first IR version left the type out.
        if kind not in _FIELDS:
            raise UnsupportedError(f"attribute {name!r} has the type {_name(kind)}, which cannot be read")
        value = getattr(proto, _FIELDS[kind])
        is_empty_list = kind in _LISTS and expected in _LISTS and not value
        if kind != expected and not is_empty_list and (kind, expected) not in _WIDENINGS:
            raise ModelError(f"attribute {name!r} must be {_name(expected)}, got {_name(kind)}")

        if kind in _LISTS:
            # A forest has millions of numbers, and an array needs no object for each.
            value = value[:] if expected == AttributeProto.STRINGS else np.asarray(value)
        elif kind == AttributeProto.TENSOR:
            value = weights.dense(value)
        elif kind == AttributeProto.SPARSE_TENSOR:
            value, expected = weights.sparse(value), AttributeProto.TENSOR
        elif kind == AttributeProto.GRAPH:
            value = read_graph(name, value)
        elif kind == AttributeProto.TYPE_PROTO:
            value = declared_type(value)
        attributes[name] = (expected, value)

    if operator and (missing := operator.required - attributes.keys()):
        raise ModelError(f"attribute {min(missing)!r} is missing")
    attributes.pop("consumed_inputs", None)  # A hint about memory, from before opset 6.
    return attributes


def as_python(attributes: Attributes) -> dict[str, Any]:
    """The values as a Python operator gets them: numbers, str, lists and arrays."""

    def convert(kind: int, value: Any) -> Any:
        if kind == AttributeProto.STRINGS:
            return [convert(AttributeProto.STRING, item) for item in value]
        if isinstance(value, np.ndarray):
            return value.tolist()
        if isinstance(value, bytes):
            return value.decode("utf-8", "surrogateescape")
        return value.tensor().numpy() if kind == AttributeProto.TENSOR else value

    return {name: convert(*entry) for name, entry in attributes.items()}


def _name(kind: Any) -> str:
    return str(AttributeProto.AttributeType.Name(kind))
