"""Runs one node as a model of its own, and keeps the models that were used last."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from sardonyx._core import Tensor
from sardonyx._dtypes import DType
from sardonyx._model import Model, load

_CACHED_MODELS = 256
# With these two limits, what the cache holds stays within a few hundred megabytes.
_LARGEST_CACHED_ATTRIBUTES = 1 << 18  # bytes
_LARGEST_UNTRIMMED_RUN = 1 << 18  # elements of one input or output
# For subgraphs of a node from another domain.
_STANDARD_OPSET = 24


class Node(NamedTuple):
    domain: str
    op_type: str
    opset: int
    attributes: tuple[bytes, ...]  # serialized, so that a node is a key
    outputs: int


# An input is a tensor, a sequence of them, a map, or left out.
Input = Tensor | list[Tensor] | dict[Any, Any] | None
# A dtype for a tensor, one in a tuple for a sequence, two for a map.
_Type = DType | tuple[DType, ...] | None


def run_node(node: Node, inputs: Sequence[Input], target: str | None) -> list[Any]:
    if target is None:
        target = next((tensor.target for tensor in _tensors(inputs) if tensor.target != "cpu"), "cpu")
    cached = sum(map(len, node.attributes)) <= _LARGEST_CACHED_ATTRIBUTES
    model = (_load if cached else _load.__wrapped__)(node, tuple(map(_type_of, inputs)), str(target))
    feeds = {f"input{index}": value for index, value in enumerate(inputs) if value is not None}
    outputs = list(model.run(feeds, as_tensors=True).values())
    if any(math.prod(tensor.shape) > _LARGEST_UNTRIMMED_RUN for tensor in _tensors([*inputs, *outputs])):
        model._session.trim()  # Spare blocks stay, for the next result.
    return outputs


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, Tensor)]


def _type_of(value: Input) -> _Type:
    if isinstance(value, list):
        return (value[0].dtype,)
    if isinstance(value, dict):
        return DType(np.asarray(list(value)).dtype), Tensor(list(value.values())).dtype
    return None if value is None else value.dtype


def _type_proto(dtypes: DType | tuple[DType, ...]) -> onnx.TypeProto:
    if isinstance(dtypes, DType):
        return helper.make_tensor_type_proto(dtypes.onnx, None)
    if len(dtypes) == 1:
        return helper.make_sequence_type_proto(_type_proto(dtypes[0]))
    return helper.make_map_type_proto(dtypes[0].onnx, _type_proto(dtypes[1]))


@functools.lru_cache(maxsize=_CACHED_MODELS)
def _load(node: Node, types: tuple[_Type, ...], target: str) -> Model:
    names = ["" if dtypes is None else f"input{index}" for index, dtypes in enumerate(types)]
    outputs = [f"output{index}" for index in range(node.outputs)]
    proto = helper.make_node(node.op_type, names, outputs, name=node.op_type, domain=node.domain)
    proto.attribute.extend(map(onnx.AttributeProto.FromString, node.attributes))
    graph = helper.make_graph(
        [proto],
        node.op_type,
        [
            helper.make_value_info(name, _type_proto(dtypes))
            for name, dtypes in zip(names, types, strict=True)
            if dtypes
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    opsets = {"": _STANDARD_OPSET, node.domain: node.opset}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return load(helper.make_model(graph, opset_imports=imports), target=target)
