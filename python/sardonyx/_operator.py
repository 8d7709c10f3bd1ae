"""Turns a call of sx.ops.<Operator> into a node, as the operator's schema directs."""

import difflib
import functools
import numbers
import operator
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import onnx
from onnx import AttributeProto, helper
from onnx.defs import OpSchema

from sardonyx._core import Tensor
from sardonyx._dtypes import DTYPES_BY_ONNX_CODE, DType
from sardonyx._errors import InputError
from sardonyx._single_node import Input, Node, run_node

# Fixed for good, so that a new release of onnx changes the meaning of no call.
_DEFAULT_OPSETS = {"": 24, "ai.onnx.ml": 5}
_VARIADIC = OpSchema.FormalParameterOption.Variadic
_SINGLE = OpSchema.FormalParameterOption.Single
_TYPE_NAMES = {
    dtype: f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"
    for code, dtype in DTYPES_BY_ONNX_CODE.items()
    if code in onnx.TensorProto.DataType.values()
}
# How the names of the attributes that hold a dtype end.
_DTYPE_ATTRIBUTES = ("to", "type", "precision")
# Keeps a slip in `outputs` from building a node of gigabytes.
_MOST_OUTPUTS = 1 << 16
# What a scalar or a list becomes when its own dtype is not allowed, in order of preference.
_FALLBACK_DTYPES = (DType.float32, DType.int64, DType.int32, DType.float64, DType.uint8, DType.bool)


@functools.cache
def schemas_by_name() -> dict[str, list[OpSchema]]:
    """The versions of each of ONNX's own operators, oldest first."""
    found: dict[str, list[OpSchema]] = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version):
        if not schema.domain or schema.domain.startswith("ai.onnx"):
            found.setdefault(schema.name, []).append(schema)
    return found


@functools.cache
def operator_named(name: str) -> "Operator":
    versions = schemas_by_name().get(name)
    if versions is None:
        close = difflib.get_close_matches(name.title(), schemas_by_name(), n=1)
        raise AttributeError(f"ONNX has no operator {name!r}" + "".join(f". Use {item}." for item in close))
    return Operator(versions)


class Operator:
    def __init__(self, versions: list[OpSchema]) -> None:
        self.__name__ = versions[0].name
        self._versions = versions
        self._signatures: dict[int, _Signature] = {}
        domain = versions[0].domain
        self.newest_opset = onnx.defs.C.schema_version_map()[domain][1]
        self._default_opset = max(_DEFAULT_OPSETS.get(domain, 1), versions[0].since_version)
        # An operator that was withdrawn keeps its last meaning.
        while (
            self._schema(self._default_opset).deprecated and self._default_opset > versions[0].since_version
        ):
            self._default_opset -= 1
        self.__doc__ = self._schema(self._default_opset).doc

    def __repr__(self) -> str:
        return f"<sardonyx.ops.{self.__name__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return operator_named, (self.__name__,)

    def __call__(
        self,
        *inputs: Any,
        opset: int | None = None,
        target: str | None = None,
        outputs: int | None = None,
        **named: Any,
    ) -> Any:
        opset = self._default_opset if opset is None else opset
        try:
            if opset not in self._signatures:
                self._signatures[opset] = _Signature(self._schema(opset))
            signature = self._signatures[opset]
            given, attributes = signature.sort_arguments(inputs, named)
            values = signature.convert_inputs(given)
            count = signature.output_count(outputs, values, attributes)
            serialized = tuple(signature.attribute(name, value) for name, value in sorted(attributes.items()))
        except InputError as error:
            raise InputError(f"{self.__name__} (opset {opset}): {error}") from None
        results = run_node(
            Node(signature.domain, self.__name__, int(opset), serialized, count), values, target
        )
        return results[0] if count == 1 else tuple(results)

    def _schema(self, opset: int) -> OpSchema:
        first = self._versions[0].since_version
        if not isinstance(opset, numbers.Integral) or not first <= int(opset) <= self.newest_opset:
            raise InputError(f"opset must be an integer from {first} to {self.newest_opset}")
        return [schema for schema in self._versions if schema.since_version <= opset][-1]


class _Parameter:
    """One formal input, copied out of its schema, whose properties are slow to read."""

    def __init__(self, formal: OpSchema.FormalParameter) -> None:
        self.name = formal.name
        self.required = formal.option == _SINGLE
        self.variadic = formal.option == _VARIADIC
        # Inputs of one group share their dtype.
        self.group = formal.type_str if formal.is_homogeneous else None
        types = formal.types
        self.dtypes = {dtype for dtype, name in _TYPE_NAMES.items() if name in types}
        self.takes_sequences = any("seq(" in name for name in types)

    def is_sequence(self, value: Any) -> bool:
        if not self.takes_sequences or not isinstance(value, list | tuple):
            return False
        return not self.dtypes or any(not _is_bare(item) for item in value)

    def dtype_for(self, value: Any) -> DType | None:
        """For a scalar or a list that has no other input to follow."""
        natural = Tensor(value)
        if 0 in natural.shape and DType.int64 in self.dtypes:
            return DType.int64
        if natural.dtype in self.dtypes:
            return natural.dtype
        return next((dtype for dtype in _FALLBACK_DTYPES if dtype in self.dtypes), None)


def _is_bare(value: Any) -> bool:
    return isinstance(value, int | float | complex | str | list | tuple | range)


class _Signature:
    """The inputs, attributes and outputs of one version of an operator."""

    def __init__(self, schema: OpSchema) -> None:
        self.domain = schema.domain
        self._name = schema.name
        self._inputs = [_Parameter(formal) for formal in schema.inputs]
        self._positions = {parameter.name: index for index, parameter in enumerate(self._inputs)}
        self._input_range = (schema.min_input, schema.max_input)
        self._output_range = (max(schema.min_output, 1), min(schema.max_output, _MOST_OUTPUTS))
        self._attribute_types = {
            name: int(cast(Any, attribute.type)) for name, attribute in schema.attributes.items()
        }
        self._required = [name for name, attribute in schema.attributes.items() if attribute.required]

    def sort_arguments(
        self, inputs: Sequence[Any], named: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        given, attributes = list(inputs), {}
        for name, value in named.items():
            if name in self._attribute_types:
                if value is not None:
                    attributes[name] = value
            elif name in self._positions:
                position = self._positions[name]
                if position < len(inputs):
                    raise InputError(f"input {name!r} is given twice")
                given += [None] * (position + 1 - len(given))
                given[position] = value
            else:
                known = ", ".join([*self._positions, *sorted(self._attribute_types)])
                raise InputError(f"expected one of the inputs and attributes ({known}), got {name!r}")
        while given and given[-1] is None:
            given.pop()
        for position, parameter in enumerate(self._inputs):
            if parameter.required and (position >= len(given) or given[position] is None):
                raise InputError(f"input {parameter.name!r} is required")
        _check_count("inputs", len(given), *self._input_range)
        for name in self._required:
            if name not in attributes:
                raise InputError(f"attribute {name!r} is required")
        return given, attributes

    def convert_inputs(self, given: list[Any]) -> list[Input]:
        parameters = [self._inputs[min(index, len(self._inputs) - 1)] for index in range(len(given))]
        values: list[Input] = [None] * len(given)
        group_dtypes: dict[str | None, DType] = {}
        # Arrays go first, and then floats, so that the others can take their dtype.
        for index in sorted(range(len(given)), key=lambda index: _firmness(given[index]), reverse=True):
            parameter, value = parameters[index], given[index]
            try:
                values[index] = converted = _convert_input(
                    parameter, value, group_dtypes.get(parameter.group)
                )
            except InputError as error:
                raise InputError(f"input {parameter.name!r}: {error}") from None
            if isinstance(converted, Tensor) and parameter.group:
                group_dtypes.setdefault(parameter.group, converted.dtype)
        return values

    def output_count(self, asked: int | None, inputs: list[Input], attributes: dict[str, Any]) -> int:
        if asked is not None:
            _check_count("outputs", asked, *self._output_range)
        if self._name == "Split":
            return self._split_count(asked, inputs, attributes)
        if asked is not None:
            return asked
        body = attributes.get("body", attributes.get("then_branch"))
        if isinstance(body, onnx.GraphProto):
            return len(body.output) - (self._name == "Loop")  # a loop's first is its condition
        return (
            3
            if self._name == "BatchNormalization" and attributes.get("training_mode")
            else self._output_range[0]
        )

    def _split_count(self, asked: int | None, inputs: list[Input], attributes: dict[str, Any]) -> int:
        sizes: Any = inputs[1] if len(inputs) > 1 else attributes.get("split")
        count = asked or (attributes.get("num_outputs") if sizes is None else np.size(sizes))
        if count is None:
            raise InputError("expected the sizes of the parts in `split`, or their number in `outputs`")
        _check_count("outputs", count, *self._output_range)
        if sizes is None and "num_outputs" in self._attribute_types:
            attributes.setdefault("num_outputs", count)
        return int(count)

    def attribute(self, name: str, value: Any) -> bytes:
        kind: Any = self._attribute_types[name]
        try:
            proto = helper.make_attribute(name, _attribute_value(name, kind, value), attr_type=kind)
        except (TypeError, ValueError, OverflowError) as error:
            expected = AttributeProto.AttributeType.Name(kind).lower()
            detail = error if isinstance(error, InputError) else f"got {value!r:.80}"
            raise InputError(f"attribute {name!r} must be of type {expected}: {detail}") from None
        return proto.SerializeToString()


def _check_count(what: str, count: Any, fewest: int, most: int) -> None:
    if not isinstance(count, numbers.Integral) or not fewest <= int(count) <= most:
        expected = (
            str(fewest)
            if fewest == most
            else f"at least {fewest}"
            if most >= 2**31 - 1
            else f"{fewest} to {most}"
        )
        raise InputError(f"the number of {what} must be {expected}, got {count!r}")


def _firmness(value: Any) -> int:
    """How much say an input has in the dtype of its group."""
    if not _is_bare(value):
        return 2
    if isinstance(value, list | tuple):
        return min(max(map(_firmness, value), default=0), 1)
    return int(isinstance(value, float))


def _convert_input(parameter: _Parameter, value: Any, group_dtype: DType | None) -> Input:
    if isinstance(value, dict) and not value:
        raise InputError("an empty dict does not say the dtypes of a map")
    if value is None or isinstance(value, dict):
        return value
    if parameter.is_sequence(value):
        if not value:
            raise InputError("an empty list does not say the dtype of a sequence")
        return [Tensor(item) for item in value]
    if (
        parameter.variadic
        and isinstance(value, list | tuple)
        and any(getattr(item, "shape", ()) for item in value)
    ):
        raise InputError(
            "expected each tensor as an argument of its own, got a list of them. Write *tensors."
        )
    return Tensor(value, group_dtype or parameter.dtype_for(value)) if _is_bare(value) else Tensor(value)


def _attribute_value(name: str, kind: int, value: Any) -> Any:
    if kind == AttributeProto.INT:
        if name.endswith(_DTYPE_ATTRIBUTES) and not isinstance(value, numbers.Integral):
            return DType(value).onnx
        return int(value) if isinstance(value, np.bool_) else int(operator.index(value))
    if kind == AttributeProto.FLOAT:
        return _real(value)
    if kind == AttributeProto.INTS:
        return [operator.index(item) for item in np.atleast_1d(value)]
    if kind == AttributeProto.FLOATS:
        return [_real(item) for item in np.atleast_1d(value)]
    if kind == AttributeProto.STRINGS:
        return [value] if isinstance(value, str | bytes) else list(value)
    if kind == AttributeProto.TENSOR and not isinstance(value, onnx.TensorProto):
        return Tensor(value).to_proto()
    return value


def _real(value: Any) -> float:
    if isinstance(value, str | bytes):
        raise TypeError
    return float(value)
