"""Schemas of the experimental operators of opsets 1 to 9, which onnx has dropped or given a later version."""

import functools
from typing import Any

from onnx import defs, helper

_Kind = defs.OpSchema.AttrType
_FLOATS = ["float16", "float", "double"]
_INTEGERS = ["int32", "int64"]
_NUMBERS = [*_FLOATS, *_INTEGERS, "int8", "int16", "uint8", "uint16", "uint32", "uint64", "bool"]
_TYPES = {
    "T": _FLOATS,
    "Index": _INTEGERS,
    "Count": _FLOATS + _INTEGERS,
    "Any": [*_NUMBERS, "complex64", "complex128", "string"],
}
_FILL = {"shape": _Kind.INTS, "extra_shape": _Kind.INTS, "input_as_shape": 0}
_SCALED = {"alpha": _Kind.FLOAT, "beta": _Kind.FLOAT}

# The inputs, where `?` marks an optional one, and each attribute's default or else its type.
_OPERATORS: dict[str, tuple[str, dict[str, Any]]] = {
    "Affine": ("X:T", {"alpha": 1.0, "beta": 0.0}),
    "ConstantFill": ("input:Any?", {**_FILL, "dtype": 1, "value": 0.0}),
    "ConstantLike": ("input:Any?", {"shape": _Kind.INTS, "dtype": _Kind.INT, "value": 0.0}),
    "Crop": ("input:T", {"border": _Kind.INTS, "scale": _Kind.INTS}),
    "DynamicSlice": ("data:Any starts:Index ends:Index axes:Index?", {}),
    "Embedding": ("input:Index", {"input_dim": _Kind.INT, "output_dim": _Kind.INT, "weights": _Kind.TENSOR}),
    "FC": ("X:T W:T B:T", {"axis": 1, "axis_w": 1}),
    "GRUUnit": ("hidden_prev:T gates:T seq_lengths:Count t:Count", {"drop_states": 0}),
    "GivenTensorFill": ("shape:Count?", {**_FILL, "values": _Kind.FLOATS}),
    "ImageScaler": ("input:T", {"bias": _Kind.FLOATS, "scale": 1.0}),
    "MeanVarianceNormalization": ("input:T", {"across_channels": 0, "normalize_variance": 1}),
    "ParametricSoftplus": ("X:T", _SCALED),
    "Scale": ("input:T", {"scale": 1.0}),
    "ScaledTanh": ("input:T", _SCALED),
    "ThresholdedRelu": ("X:T", {"alpha": 1.0}),
}


@functools.cache
def experimental_schemas() -> dict[str, defs.OpSchema]:
    """By operator, all in the default domain and at version 1."""
    return {name: _schema(name, *entry) for name, entry in _OPERATORS.items()}


def _schema(name: str, inputs: str, attributes: dict[str, Any]) -> defs.OpSchema:
    schema: Any = defs.OpSchema  # onnx's stubs leave out the constructors.
    formals = []
    for entry in inputs.split():
        formal, variable = entry.removesuffix("?").split(":")
        option = getattr(schema.FormalParameterOption, "Optional" if entry.endswith("?") else "Single")
        formals.append(schema.FormalParameter(formal, variable, param_option=option))
    variables = sorted({formal.type_str for formal in formals})
    built: defs.OpSchema = schema(
        name,
        "",
        1,
        inputs=formals,
        outputs=[schema.FormalParameter("output", formals[0].type_str)],
        type_constraints=[(each, [f"tensor({dtype})" for dtype in _TYPES[each]], "") for each in variables],
        attributes=[
            schema.Attribute(key, entry, required=False)
            if isinstance(entry, _Kind)
            else schema.Attribute(key, helper.make_attribute(key, entry))
            for key, entry in {**attributes, "consumed_inputs": _Kind.INTS}.items()
        ],
    )
    return built
