"""Finds what an operator means at an opset: its schema, and who computes it."""

import contextlib
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx
from onnx import AttributeProto, TensorProto, defs

from sardonyx import _core
from sardonyx._errors import UnsupportedError
from sardonyx._read.experimental_operators import experimental_schemas
from sardonyx._read.gradient import GRADIENT
from sardonyx._read.python_operators import PYTHON_OPERATORS
from sardonyx._read.vendor_operators import VENDOR_OPERATORS, advice_for

# The newest operator versions whose meaning the lowerings follow.
NEWEST_LOWERED = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}

_NEWEST_KNOWN = {"": defs.onnx_opset_version(), "ai.onnx.ml": defs.onnx_ml_opset_version()}
_LOWERED = frozenset(_core.registered_operators())
# ONNX Runtime took this into the default domain before ONNX did, and its optimiser still writes it so.
_ADOPTED_EARLY = {("", "LayerNormalization"): 17}
# Under autocast PyTorch exports float32 weights beside a narrower input, which the schema does not allow.
_TAKES_MIXED_FLOATS = {"LayerNormalization"}
_ANY_COUNT = range(2**31)
_SINGLE = defs.OpSchema.FormalParameterOption.Single


@dataclass(frozen=True)
class Operator:
    definition: _core.Definition
    version: int
    attribute_kinds: Mapping[str, int]
    defaults: Mapping[str, tuple[int, Any]] = field(default_factory=dict)
    required: frozenset[str] = frozenset()
    input_count: range = _ANY_COUNT
    output_count: range = _ANY_COUNT
    required_inputs: Mapping[int, str] = field(default_factory=dict)
    function_of: defs.OpSchema | None = None  # Set if it runs through this schema's function body.


def canonical_domain(domain: str) -> str:
    """The default domain has two names, and we use the empty one."""
    return "" if domain == "ai.onnx" else domain


def is_implemented(domain: str, op_type: str) -> bool:
    return (domain, op_type) in _LOWERED or (domain, op_type) in PYTHON_OPERATORS


@functools.lru_cache(maxsize=4096)
def find_operator(domain: str, op_type: str, opset: int) -> Operator:
    """Raises UnsupportedError, whose message does not name the node."""
    if opset > _NEWEST_KNOWN.get(domain, opset):
        raise UnsupportedError(
            f"onnx {onnx.__version__} knows opsets up to {_NEWEST_KNOWN[domain]}. Run `pip install -U onnx`"
        )
    if (domain, op_type) in VENDOR_OPERATORS:
        return _vendor_operator(domain, op_type, opset)
    if advice := advice_for(domain, op_type):
        raise UnsupportedError(advice)
    schema = _find_schema(domain, op_type, opset)
    is_lowered = is_implemented(domain, op_type) and schema.since_version <= NEWEST_LOWERED.get(domain, 0)
    if not (is_lowered or schema.has_function or schema.has_context_dependent_function):  # type: ignore[attr-defined]
        raise UnsupportedError(f"version {schema.since_version} of this operator is not implemented")
    attributes = schema.attributes
    kinds = {name: attribute.type.value for name, attribute in attributes.items()}  # type: ignore[attr-defined]
    if (domain, op_type) == GRADIENT:
        kinds["body"] = AttributeProto.GRAPH
    return Operator(
        _core.Definition(domain, op_type, opset, schema.since_version, _signature(schema)),
        schema.since_version,
        kinds,
        {
            name: (default.type, onnx.helper.get_attribute_value(default))
            for name, attribute in attributes.items()
            if (default := attribute.default_value).type
        },
        frozenset(name for name, attribute in attributes.items() if attribute.required),
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        {i: formal.name for i, formal in enumerate(schema.inputs) if formal.option == _SINGLE},
        None if is_lowered else schema,
    )


def _find_schema(domain: str, op_type: str, opset: int) -> defs.OpSchema:
    with contextlib.suppress(defs.SchemaError):
        return defs.get_schema(op_type, max(opset, _ADOPTED_EARLY.get((domain, op_type), 0)), domain)
    if not domain and op_type in experimental_schemas():
        return experimental_schemas()[op_type]
    if op_type == "ATen":
        raise UnsupportedError(
            "it calls a PyTorch function that ONNX does not define. Export the model without the ATen "
            "fallback, or register the operator with custom_ops="
        )
    if not defs.has(op_type, domain):
        raise UnsupportedError("there is no such operator. Register it with custom_ops=")
    history = [s for s in defs.get_all_schemas_with_history() if (s.domain, s.name) == (domain, op_type)]
    raise UnsupportedError(f"this operator first appears in opset {min(s.since_version for s in history)}")


def _vendor_operator(domain: str, op_type: str, opset: int) -> Operator:
    attributes = VENDOR_OPERATORS[domain, op_type]
    return Operator(
        _core.Definition(domain, op_type, opset, 1, []),
        1,
        {name: kind for name, kind, _, _ in attributes},
        {name: (kind, default) for name, kind, default, _ in attributes if default is not None},
        frozenset(name for name, _, _, is_required in attributes if is_required),
    )


def _signature(schema: defs.OpSchema) -> list[tuple[str, int, int, int, bool]]:
    variables = [constraint.type_param_str for constraint in schema.type_constraints]
    return [
        (
            formal.name,
            variables.index(formal.type_str)
            if formal.type_str in variables
            and formal.is_homogeneous
            and schema.name not in _TAKES_MIXED_FLOATS
            else -1,
            *_type_masks(frozenset(formal.types)),
        )
        for formal in schema.inputs
    ]


@functools.cache
def _type_masks(allowed: frozenset[str]) -> tuple[int, int, bool]:
    """The dtypes of the tensors and of the sequences in a constraint, and whether it has anything else."""
    masks = {"": 0, "seq(": 0}
    takes_other = False
    for text in allowed:
        takes_other |= text.startswith("optional") or "map(" in text
        if parts := re.fullmatch(r"(?:optional\()?(seq\(|)tensor\((\w+)\)+", text):
            masks[parts[1]] |= 1 << TensorProto.DataType.Value(parts[2].upper())
    return masks[""], masks["seq("], takes_other
