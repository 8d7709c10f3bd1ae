"""Feeds in any form that `Model.run` takes, as the NumPy arrays that every engine takes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from sardonyx._errors import InputError
from sardonyx._graphs import fed_inputs, with_initializers
from sardonyx._inputs import array_for
from sardonyx._read.types import ValueInfo, value_info
from sardonyx.testing._compare import describe, dtype_name, to_numpy


def prepare_feeds(graph: onnx.GraphProto, feeds: Any) -> dict[str, Any]:
    declared = {value.name: value for value in graph.input}
    required = [value.name for value in fed_inputs(graph)]
    if not isinstance(feeds, Mapping):
        raise InputError(f"feeds must be a dict with the keys {required}, got a {type(feeds).__name__}")
    if not set(required) <= set(feeds) <= set(declared):
        raise InputError(f"expected the inputs {required}, got {list(feeds)}")
    prepared = {
        name: _prepare(value_info(declared[name]), value, declared[name].type)
        for name, value in feeds.items()
    }
    for name, value in prepared.items():
        _check_shape(name, value, declared[name].type.tensor_type)
    return prepared


def with_defaults(
    graph: onnx.GraphProto, feed_sets: Sequence[Mapping[str, Any]], read: Callable[[Any], Any]
) -> list[dict[str, Any]]:
    """Where some sets override an initializer, the others get its value, so that all feed the same inputs."""
    fed = {name for feeds in feed_sets for name in feeds}
    defaults = {tensor.name: read(tensor) for tensor in graph.initializer if tensor.name in fed}
    return [{**defaults, **feeds} for feeds in feed_sets]


def without_defaults(model: onnx.ModelProto, feed_sets: Sequence[Mapping[str, Any]]) -> onnx.ModelProto:
    """An input that overrides its initializer becomes a plain one, as `onnx.backend` and repros need."""
    fed = {value.name for value in model.graph.input if all(value.name in feeds for feeds in feed_sets)}
    kept = [tensor for tensor in model.graph.initializer if tensor.name not in fed]
    return model if len(kept) == len(model.graph.initializer) else with_initializers(model, kept)


def _check_shape(name: str, value: Any, declared: onnx.TypeProto.Tensor) -> None:
    """Some engines do not look, and the one that does would be blamed."""
    sizes = [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in declared.shape.dim]
    if declared.HasField("shape") and (
        len(sizes) != np.ndim(value)
        or any(
            isinstance(size, int) and size != got for size, got in zip(sizes, np.shape(value), strict=True)
        )
    ):
        raise InputError(f"input {name!r} must have the shape {sizes}, got {list(np.shape(value))}")


def _prepare(info: ValueInfo, value: Any, declared: onnx.TypeProto) -> Any:
    match declared.WhichOneof("value"):
        case "optional_type" if value is not None:
            return _prepare(info, value, declared.optional_type.elem_type)
        case "sequence_type":
            if not isinstance(value, Iterable):
                got = "None." if value is None else f"{type(value).__name__}. Pass a list."
                raise InputError(f"input {info.name!r} must be {info.type}, got {got}")
            return [_prepare(info, item, declared.sequence_type.elem_type) for item in value]
        case "tensor_type" if declared.tensor_type.elem_type:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type)
        case _:
            return value
    holds_objects = isinstance(value, np.ndarray) and value.dtype.hasobject and not dtype.hasobject
    if holds_objects or isinstance(value, list | tuple | None):
        return array_for(info, value)
    given, wanted = to_numpy(value), dtype_name(np.empty(0, dtype))
    if dtype_name(given) == wanted:
        return given.astype(dtype, copy=False)
    if not hasattr(value, "dtype") and "string" not in (wanted, dtype_name(given)):
        converted = given.astype(dtype)
        if "float" in wanted or np.array_equal(converted, given):
            return converted
    raise InputError(f'input {info.name!r} must be {wanted}, got {describe(given)}. Use .astype("{wanted}").')
