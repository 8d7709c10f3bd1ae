"""How far an output may be from its original's, by the types and the quantizers that lie on its way."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import onnx

from sardonyx._graphs import subgraphs
from sardonyx.testing._verify import operators
from sardonyx.testing._verify.graph import Graph
from sardonyx.testing._verify.measure import LIMITS, Gap, coarsest, float_types
from sardonyx.testing._verify.runs import ATOL_PER_RTOL
from sardonyx.testing._verify.sides import Setting

# Quantization is judged by the root mean square of its error. This much is a cosine of about 0.97.
_QUANTIZED_LIMIT = 0.25
# Stands among the names of dtypes for an operator that quantizes.
_QUANTIZER = "quantizer"
_HALVES: dict[int, str] = {onnx.TensorProto.FLOAT16: "float16", onnx.TensorProto.BFLOAT16: "bfloat16"}
_CODES = {"int8", "uint8", "int4", "uint4", "int2", "uint2", "float4_e2m1fn"}
_CODES |= {"float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"}


class Allowance(NamedTuple):
    is_quantized: bool
    limit: float
    atol: float

    def error(self, gap: Gap) -> float:
        return gap.rms if self.is_quantized and gap.scale else gap.max_rel


class Lineage:
    """The types that each value of one model has passed through."""

    def __init__(self, graph: Graph, values: Mapping[str, Any]) -> None:
        self._graph = graph
        self.types = {name: set(_stored_types([tensor])) for name, tensor in graph.initializers.items()}
        for name in graph.declared.keys() - graph.producer.keys():
            if name in values:
                self.types[name] = set(float_types([values[name]]))
        for index in graph.live:
            found = set(self._within(graph.nodes[index]))
            found.update(*(self.types.get(name, ()) for name in graph.reads[index]))
            for name in graph.writes[index]:
                self.types[name] = found.union(float_types([values[name]]))

    def _within(self, node: onnx.NodeProto) -> Iterator[str]:
        if operators.is_quantized(node):
            yield _QUANTIZER
        if node.op_type == "Cast":  # The values inside a body are not seen.
            yield from (_HALVES[each.i] for each in node.attribute if each.name == "to" and each.i in _HALVES)
        yield from _stored_types(attribute.t for attribute in node.attribute if attribute.HasField("t"))
        bodies: list[Any] = [*subgraphs(node), *filter(None, [self._graph.function(node)])]
        for body in bodies:
            yield from _stored_types(getattr(body, "initializer", ()))
            for inner in body.node:
                yield from self._within(inner)


def allowance_for(setting: Setting, edited: set[str], original: set[str]) -> Allowance:
    """Narrow weights that only one model has are codes, even if plain arithmetic restores them."""
    is_quantized = _QUANTIZER in edited | original or bool((edited ^ original) & _CODES)
    dtype = coarsest([*(edited | original) - _CODES, setting.subject.precision, setting.oracle.precision])
    limit = _QUANTIZED_LIMIT if is_quantized else LIMITS[dtype][1]
    return Allowance(
        is_quantized,
        limit if setting.rtol is None else setting.rtol,
        LIMITS[dtype][0] * ATOL_PER_RTOL if setting.atol is None else setting.atol,
    )


def _stored_types(tensors: Iterable[onnx.TensorProto]) -> Iterator[str]:
    codes = (tensor.data_type for tensor in tensors if math.prod(tensor.dims) > 1)
    return (onnx.helper.tensor_dtype_to_np_dtype(code).name for code in codes)
