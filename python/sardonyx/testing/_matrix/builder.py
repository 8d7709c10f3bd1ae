"""What a recipe writes a cell's model with: each call adds a node, its inputs and its right answer."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.defs import OpSchema

from . import data
from .compare import assert_matches, assert_same_form, tolerance
from .dtypes import Array, DType, ValueType, convert, parse, tensor, wide

# The default domain's opset in the models of other domains, for the nodes around the one under test.
_COMPANION_OPSET = 21
# From this IR version on, an initializer need not be a graph input.
_OLDEST_IR_VERSION = 4


@dataclass(frozen=True)
class MatrixCase:
    """A model, what to feed it and what must come out. `check(outputs)` raises AssertionError.

    Where the spec allows many answers, as for random operators, `expected` holds one of them.
    `tolerances` has each output's relative one, which is infinite there.
    """

    model: onnx.ModelProto
    feeds: dict[str, Any]
    expected: dict[str, Any]
    check: Callable[[Mapping[str, Any]], None]
    tolerances: dict[str, float]


@dataclass(frozen=True)
class Typed:
    """A value with its type, which a sequence, map or optional cannot tell by itself."""

    value: Any
    type: ValueType


@dataclass(frozen=True)
class AnyOf:
    """An output that the spec does not fix: any tensor of the example's form for which `holds` is true."""

    example: Array
    holds: Callable[[Array], Any]
    rule: str

    def check(self, got: Any, where: str) -> None:
        if not self.holds(wide(np.asarray(got))):
            raise AssertionError(f"{where}: expected {self.rule}, got {got!r}")


def subgraph(
    nodes: Sequence[onnx.NodeProto], inputs: Mapping[str, ValueType], outputs: Mapping[str, ValueType]
) -> onnx.GraphProto:
    def declare(values: Mapping[str, ValueType]) -> list[onnx.ValueInfoProto]:
        return [helper.make_value_info(name, type.proto()) for name, type in values.items()]

    return helper.make_graph(nodes, "body", declare(inputs), declare(outputs))


class Builder:
    """One cell under construction. `dtype` is that of the first input with a type variable."""

    def __init__(self, schema: OpSchema, types: Mapping[str, ValueType], seed: str) -> None:
        self.op_type, self.domain, self.version = schema.name, schema.domain, schema.since_version
        self.types = types
        self.dtype: DType = next(iter(types.values()), tensor(np.float32)).dtype
        self.rng = np.random.default_rng(zlib.crc32(seed.encode()))
        self._inputs, self._outputs, self._attributes = schema.inputs, schema.outputs, schema.attributes
        self._graph = onnx.GraphProto(name=schema.name)
        self._feeds: dict[str, Any] = {}
        self._expected: dict[str, Any] = {}
        self._checks: dict[str, Callable[[Any], None]] = {}
        self._tolerances: dict[str, float] = {}

    def has(self, name: str) -> bool:
        """Whether this version has an attribute, input or output of that name."""
        return name in self._attributes or any(each.name == name for each in [*self._inputs, *self._outputs])

    def known(self, **attributes: Any) -> dict[str, Any]:
        """Those of the arguments that this version has."""
        return {name: value for name, value in attributes.items() if self.has(name)}

    def axis(self, axis: int, rank: int) -> int:
        """The axis counted from the back, where the version allows that."""
        return axis - rank if self.version >= 11 else axis

    def dtype_of(self, variable: str | None) -> DType:
        return self.types[variable].dtype if variable and variable in self.types else self.dtype

    def data(self, *shape: int, low: float = -4, high: float = 4, of: str | None = None) -> Array:
        """Values in a range, in the dtype of the type variable `of`."""
        return data.between(self.rng, shape, self.dtype_of(of), low, high)

    def spanning(self, *shape: int, of: str | None = None) -> Array:
        return data.spanning(self.rng, shape, self.dtype_of(of))

    def feed(self, value: Array | Typed) -> str:
        """Adds a graph input, and returns its name."""
        typed = value if isinstance(value, Typed) else Typed(value, tensor(value.dtype))
        name = f"x{len(self._feeds)}"
        self._feeds[name] = typed.value
        self._graph.input.append(_declare(name, typed))
        return name

    def companion(self, op_type: str, inputs: Sequence[str], **attributes: Any) -> str:
        """Adds a default-domain node that is not under test, and returns the name of its output."""
        name = f"t{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def exact(self, inputs: Sequence[Any], outputs: Any, /, **arguments: Any) -> None:
        """As `node`, for an answer that has no rounding error to forgive."""
        self.node(inputs, outputs, slack=0, **arguments)

    def node(
        self,
        inputs: Sequence[Any],
        outputs: Any,
        /,
        *,
        slack: float = 1,
        computed_in: Any = None,
        **arguments: Any,
    ) -> None:
        """Adds a node of the operator under test.

        An input that is an array or `Typed` is fed, a list or number is an initializer, a string names
        an existing value and None is left out. A keyword is an attribute or, in the versions that
        made it one, an input. `outputs` is the right answer, or a tuple of them, in any precision.
        `slack` scales the tolerance, and `computed_in` is a dtype that the spec has the work done in.
        """
        node = onnx.NodeProto(op_type=self.op_type, domain=self.domain)
        node.name = f"{self.op_type}_{len(self._graph.node)}"
        operands = dict(enumerate(inputs))
        for name, value in arguments.items():
            if value is None:
                continue
            if name in self._attributes:
                node.attribute.append(_attribute(self._attributes[name], value))
            else:
                operands[[formal.name for formal in self._inputs].index(name)] = value
        given = [index for index, value in operands.items() if value is not None]
        for index in range(max(given, default=-1) + 1):
            node.input.append(self._input(operands.get(index), self._formal_type(self._inputs, index)))
        floor = 0.0 if computed_in is None else tolerance(np.dtype(computed_in))
        for index, want in enumerate(outputs if isinstance(outputs, tuple) else (outputs,)):
            node.output.append("" if want is None else f"y{len(self._expected)}")
            if want is not None:
                self._expect(node, index, want, slack, floor)
        self._graph.node.append(node)

    def finish(self) -> MatrixCase:
        opsets = [helper.make_opsetid(self.domain, self.version)]
        if self.domain:
            opsets.append(helper.make_opsetid("", _COMPANION_OPSET))
        ir_version = max(_OLDEST_IR_VERSION, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
        model = helper.make_model(self._graph, opset_imports=opsets, ir_version=ir_version)
        return MatrixCase(model, self._feeds, self._expected, self._check, self._tolerances)

    def _check(self, outputs: Mapping[str, Any]) -> None:
        for name, check in self._checks.items():
            if name not in outputs:
                raise AssertionError(f"output {name!r} is missing")
            check(outputs[name])

    def _formal_type(self, formals: Sequence[OpSchema.FormalParameter], index: int) -> ValueType | None:
        """None where a variadic parameter takes values of different types."""
        formal = formals[min(index, len(formals) - 1)]
        if not formal.is_homogeneous:
            return None
        return self.types.get(formal.type_str) or parse(formal.type_str)

    def _input(self, value: Any, type: ValueType | None) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        if isinstance(value, Typed):
            return self.feed(value)
        array = np.asarray(value) if type is None else convert(value, type.dtype)
        if not np.array_equal(wide(array), wide(np.asarray(value)), equal_nan=array.dtype != object):
            raise ValueError(f"the recipe for {self.op_type} gives an input that {type} cannot hold")
        if isinstance(value, np.ndarray | np.generic):
            return self.feed(array.copy())
        name = f"c{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def _expect(self, node: onnx.NodeProto, index: int, want: Any, slack: float, floor: float) -> None:
        name, type = node.output[index], self._formal_type(self._outputs, index)
        where = f"output {index} of {node.name}"
        free = want if isinstance(want, AnyOf) else None
        if not isinstance(want, Typed):
            array = free.example if free else want
            array = np.asarray(array) if type is None else convert(array, type.dtype)
            want = Typed(array.copy(), tensor(array.dtype))
        self._expected[name] = want.value
        self._graph.output.append(_declare(name, want))
        if free:
            self._checks[name] = functools.partial(_check_free, free, want.value, where)
            self._tolerances[name] = math.inf
        else:
            relative = self._tolerances[name] = slack * max(floor, tolerance(want.type.dtype))
            self._checks[name] = lambda got: assert_matches(got, want.value, relative, where)


def _check_free(free: AnyOf, example: Array, where: str, got: Any) -> None:
    assert_same_form(got, example, where)
    free.check(got, where)


def _declare(name: str, typed: Typed) -> onnx.ValueInfoProto:
    shape = typed.value.shape if typed.type.kind == "tensor" else None
    return helper.make_value_info(name, typed.type.proto(shape))


def _attribute(formal: OpSchema.Attribute, value: Any) -> onnx.AttributeProto:
    if formal.type == OpSchema.AttrType.TENSOR:
        value = numpy_helper.from_array(value)
    elif formal.type in (OpSchema.AttrType.FLOAT, OpSchema.AttrType.FLOATS):
        value = np.asarray(value).astype(np.float64).tolist()
    elif formal.type in (OpSchema.AttrType.INT, OpSchema.AttrType.INTS):
        value = np.asarray(value).astype(np.int64).tolist()
    elif isinstance(value, np.ndarray):
        value = value.tolist()
    return helper.make_attribute(formal.name, value)
