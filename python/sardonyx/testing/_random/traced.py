"""A graph that is evaluated, at several input sizes, while it is being built.

A node that is invalid at any of the sizes is turned down, so whoever builds need not reason about shapes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .._layout import DataSet, StoredCase
from .._matrix.dtypes import Array, DType, code, convert, is_float, limits, parse, wide
from .rounding import Bounded, Unsuitable, rounding
from .rules import RULES

MOST_ELEMENTS = 30_000
MOST_AXES = 5

_RESULT_DTYPES: dict[str, DType] = {
    **dict.fromkeys(["Less", "Equal", "GreaterOrEqual", "IsNaN"], np.dtype(np.bool_)),
    **dict.fromkeys(["Shape", "ArgMax"], np.dtype(np.int64)),
}
# The input whose dtype the result has, where that is not the first.
_TYPED_BY = {"Where": 1, "QuantizeLinear": 2, "DequantizeLinear": 1}


@dataclass(eq=False)
class Value:
    """A fed input, a constant, or the result of a node."""

    name: str
    dtype: DType
    runs: list[Bounded]
    is_fed: bool = False
    op_type: str = ""
    inputs: Sequence[Value] = ()
    attributes: dict[str, Any] = field(default_factory=dict)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [run.value.shape for run in self.runs]

    @property
    def rank(self) -> int:
        return self.runs[0].value.ndim

    @functools.cached_property
    def is_finite(self) -> bool:
        return all(np.isfinite(run.value).all() for run in self.runs)

    @property
    def vagueness(self) -> float:
        """The mean error bound as a share of the mean size. From about 1 on, any answer would pass."""
        errors = sum(float(run.error.sum()) for run in self.runs if run.error is not None)
        sizes = (np.abs(run.value) + 0.01 for run in self.runs)
        return errors and errors / (sum(float(size.sum(where=np.isfinite(size))) for size in sizes) or 1)

    def size(self, axis: int) -> int:
        """The length of an axis, which must be the same in every run."""
        sizes = {shape[axis] for shape in self.shapes}
        if len(sizes) > 1:
            raise Unsuitable
        return sizes.pop()

    def array(self, run: int) -> Array:
        """In its own dtype."""
        return np.array(convert(self.runs[run].value, self.dtype), order="C")


@functools.cache
def allowed_dtypes(op_type: str, index: int, opset: int) -> set[DType]:
    if not onnx.defs.has(op_type, opset):
        return set()
    formals = onnx.defs.get_schema(op_type, opset).inputs
    return {parse(type).dtype for type in formals[min(index, len(formals) - 1)].types}


def ancestors(values: Iterable[Value]) -> list[Value]:
    """These and all that they depend on, each after its inputs."""
    found: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in found:
            for each in value.inputs:
                visit(each)
            found[value] = None

    for value in values:
        visit(value)
    return list(found)


class TracedGraph:
    """`strict` holds an engine to Sardonyx's own promises: see `Rounding`."""

    def __init__(self, runs: int, opset: int, strict: bool = False) -> None:
        self.runs, self.opset, self.strict = runs, opset, strict
        self.inputs: list[Value] = []
        self.results: list[Value] = []
        self.outputs: list[Value] = []
        self._constants = 0

    def input(self, arrays: Sequence[Array]) -> Value:
        """With an array for each run."""
        runs = [Bounded(wide(array)) for array in arrays]
        self.inputs.append(Value(f"x{len(self.inputs)}", arrays[0].dtype, runs, is_fed=True))
        return self.inputs[-1]

    def constant(self, array: Any, dtype: Any = np.int64) -> Value:
        self._constants += 1
        run = Bounded(wide(convert(array, np.dtype(dtype))))
        return Value(f"c{self._constants - 1}", np.dtype(dtype), [run] * self.runs)

    def add(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        """Add a node, or raise Unsuitable."""
        if any(x.dtype not in allowed_dtypes(op_type, index, self.opset) for index, x in enumerate(inputs)):
            raise Unsuitable
        dtype = _RESULT_DTYPES.get(op_type, inputs[_TYPED_BY.get(op_type, 0)].dtype)
        if op_type == "Cast":
            dtype = helper.tensor_dtype_to_np_dtype(attributes["to"])
        rule = functools.partial(RULES[op_type], rounding(dtype, self.strict), **attributes)
        try:
            with np.errstate(all="ignore"):
                runs = [_settled(rule(*each), dtype) for each in zip(*(x.runs for x in inputs), strict=True)]
        except (ValueError, IndexError, TypeError) as error:  # NumPy's words for shapes that do not fit.
            raise Unsuitable from error
        value = Value(f"v{len(self.results)}", dtype, runs, False, op_type, inputs, attributes)
        if not value.is_finite and all(x.is_finite for x in inputs):
            raise Unsuitable
        self.results.append(value)
        return value

    def unused(self) -> list[Value]:
        used = {each for value in self.results for each in value.inputs}
        return [value for value in self.results if value not in used]

    def case(self, outputs: Sequence[Value] | None = None) -> StoredCase:
        """The part of the graph that gives these outputs, with a data set for each run."""
        outputs = self.outputs if outputs is None else outputs
        values = ancestors(outputs)
        fed, labels = [value for value in values if value.is_fed], dict[tuple[int, ...], str]()

        def dims(value: Value) -> list[int | str]:
            """Axes that are equal in every run share a name."""
            return [
                sizes[0] if len(set(sizes)) == 1 else labels.setdefault(sizes, f"d{len(labels)}")
                for sizes in zip(*value.shapes, strict=True)
            ]

        graph = helper.make_graph(
            [
                helper.make_node(
                    v.op_type, [x.name for x in v.inputs], [v.name], f"{v.name}_node", **v.attributes
                )
                for v in values
                if v.op_type
            ],
            "random",
            [helper.make_tensor_value_info(v.name, code(v.dtype), dims(v)) for v in fed],
            [helper.make_tensor_value_info(v.name, code(v.dtype), [None] * v.rank) for v in outputs],
            [numpy_helper.from_array(v.array(0), v.name) for v in values if not (v.op_type or v.is_fed)],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets)
        )
        return StoredCase.of(
            model, [_data_set(fed, outputs, run) for run in range(self.runs)], rtol=0, atol=0
        )


def _settled(result: Bounded, dtype: DType) -> Bounded:
    """With an error for each element, or with none at all."""
    value = np.asarray(result.value)
    if value.size > MOST_ELEMENTS or value.ndim > MOST_AXES:
        raise Unsuitable
    if result.error is None or not np.any(result.error):
        return Bounded(value)
    error = np.asarray(result.error + np.zeros(value.shape))
    reach = np.abs(value) + error
    if not np.isfinite(reach).all():
        error = np.where(np.isfinite(value), np.where(np.isnan(error), math.inf, error), 0.0)
    if is_float(dtype) and reach.max(initial=0, where=np.isfinite(reach)) > limits(dtype)[1]:
        raise Unsuitable
    return Bounded(value, error)


def _data_set(fed: Sequence[Value], outputs: Sequence[Value], run: int) -> DataSet:
    expected, bounds = {value.name: value.array(run) for value in outputs}, {}
    for value in outputs:
        exact, error = value.runs[run]
        if error is not None:
            with np.errstate(invalid="ignore"):  # The stored answer is itself rounded.
                lost = np.abs(wide(expected[value.name]) * 1.0 - exact)
            error = np.asarray(error + np.nan_to_num(lost))
        bounds[value.name] = np.zeros(exact.shape) if error is None else error
    return DataSet({value.name: value.array(run) for value in fed}, expected, bounds)
