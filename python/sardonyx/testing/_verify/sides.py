"""The two sides of a comparison, and the feeds that both are given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from sardonyx._errors import Error, InputError, TargetError
from sardonyx.testing._axes import select_dtypes
from sardonyx.testing._compare import describe, dtype_name, to_numpy
from sardonyx.testing._graphs import fed_inputs
from sardonyx.testing._targets import Target, get_target
from sardonyx.testing._verify.measure import LIMITS


@dataclass(frozen=True)
class Side:
    """A test target, perhaps at a precision of its own."""

    target: Target
    precision: str | None
    threads: int | None

    @staticmethod
    def of(name: str, precision: Any, threads: int | None) -> Side:
        try:
            target = get_target(name)
            precisions = [None] if precision is None else select_dtypes(precision)
        except ValueError as error:
            raise InputError(str(error)) from None
        if precision is not None and (len(precisions) > 1 or precisions[0] not in LIMITS):
            raise InputError(f"precision must be one of {', '.join(LIMITS)}, got {precision!r}")
        if precision is not None and not target.is_sardonyx:
            raise InputError(f"precision applies to Sardonyx's own targets, not to {target.name!r}")
        if reason := target.unavailable:
            raise TargetError(f"{target} is not available: {reason}")
        return Side(target, precisions[0], threads)

    def __str__(self) -> str:
        return f"{self.target} in {self.precision}" if self.precision else self.target.name

    def run(self, model: onnx.ModelProto, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs. Whatever another engine raises becomes a TargetError."""
        options = {"precision": self.precision} if self.precision else {}
        try:
            outputs = self.target.run(model, feeds, threads=self.threads, **options)
            return {value.name: _plain(outputs[value.name]) for value in model.graph.output}
        except Error:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise TargetError(f"{self} cannot run the model: {type(error).__name__}: {reason}") from error


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, dict) else to_numpy(value)


def prepare_feeds(graph: onnx.GraphProto, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Feeds in any form that `Model.run` takes, as the NumPy arrays that every engine takes."""
    declared = {value.name: value.type for value in graph.input}
    required = [value.name for value in fed_inputs(graph)]
    if not isinstance(feeds, Mapping):
        raise InputError(f"feeds must be a dict with the keys {required}, got a {type(feeds).__name__}")
    if not set(required) <= set(feeds) <= set(declared):
        raise InputError(f"expected the inputs {required}, got {list(feeds)}")
    return {name: _prepare(name, value, declared[name]) for name, value in feeds.items()}


def _prepare(name: str, value: Any, declared: onnx.TypeProto) -> Any:
    match declared.WhichOneof("value"):
        case "optional_type" if value is not None:
            return _prepare(name, value, declared.optional_type.elem_type)
        case "sequence_type":
            return [_prepare(name, item, declared.sequence_type.elem_type) for item in value]
        case "tensor_type" if declared.tensor_type.elem_type:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type)
        case _:
            return value
    given, wanted = to_numpy(value), dtype_name(np.empty(0, dtype))
    if dtype_name(given) == wanted:
        return given.astype(dtype, copy=False)
    if not hasattr(value, "dtype") and "string" not in (wanted, dtype_name(given)):
        converted = given.astype(dtype)
        if "float" in wanted or np.array_equal(converted, given):
            return converted
    raise InputError(f'input {name!r} must be {wanted}, got {describe(given)}. Use .astype("{wanted}").')
