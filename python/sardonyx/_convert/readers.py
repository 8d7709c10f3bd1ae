"""Finds the nodes that multiply by a weight or look rows up in one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import NodeProto, helper

from sardonyx._convert import graphs
from sardonyx._convert.network import Array, Network, is_wide_float

# Shorter rows would gain little beside their scales.
_LEAST_TABLE_ROW = 8
# A Hessian of this size takes 1 GB.
_LARGEST_HESSIAN = 16384
_PATCHES_PER_RUN = 1024


@dataclass(frozen=True)
class Factor:
    """The computed input of a product, and how the rows that meet the weight lie in it."""

    name: str
    is_transposed: bool = False
    kernel: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()

    def rows(self, x: Array) -> Array:
        if not self.kernel:
            return x.T if self.is_transposed else x.reshape(-1, x.shape[-1])
        # Any padding and stride give patches of much the same kind, so a sample of all windows will do.
        reach = [(size - 1) * step for size, step in zip(self.kernel, self.dilations, strict=True)]
        x = np.pad(np.moveaxis(x, 1, -1), [(0, 0), *((r // 2, r - r // 2) for r in reach), (0, 0)])
        windows: Any = sliding_window_view(x, [r + 1 for r in reach], tuple(range(1, x.ndim - 1)))
        places = windows.shape[: x.ndim - 1]
        count = int(np.prod(places))
        chosen = np.random.default_rng(0).choice(count, min(count, _PATCHES_PER_RUN), replace=False)
        taps = (slice(None, None, step) for step in self.dilations)
        patches: Array = windows[np.unravel_index(chosen, places)][..., *taps]
        return np.moveaxis(patches, 1, -1).reshape(len(chosen), -1)


@dataclass(frozen=True)
class Reader:
    node: NodeProto
    index: int  # Of the weight among the node's inputs.
    weight: str
    axis: int  # Of the weight's output channels.
    is_transposed: bool  # The node reads the weight through a Transpose.
    factor: Factor | None  # Input 0, if the product has an integer form.
    has_rows: bool  # The factor's rows meet all of the weight, which they do not in a grouped Conv.

    @property
    def takes_rows(self) -> bool:
        """It looks up whole output channels in a table."""
        return self.node.op_type == "Gather" and self.axis == 0 and not self.is_transposed


def find_readers(network: Network) -> list[Reader]:
    """Exporters write tied embeddings twice, so the readers of a copy of a table are led to the table."""
    readers = list(_readers(network))
    tables = dict.fromkeys(reader.weight for reader in readers if reader.takes_rows)
    for table in tables:
        dims = network.constants[table].dims
        for at, reader in enumerate(readers):
            is_flipped, tensor = reader.axis == 1, network.constants[reader.weight]
            if reader.weight in tables or tensor.dims[:: -1 if is_flipped else 1] != dims[:]:
                continue
            rows, copy = network.array(table), network.array(reader.weight)
            if rows.dtype == copy.dtype and np.array_equal(rows, copy.T if is_flipped else copy):
                is_transposed = reader.is_transposed != is_flipped
                readers[at] = replace(reader, weight=table, axis=0, is_transposed=is_transposed)
    return readers


def _readers(network: Network) -> Iterator[Reader]:
    firsts = network.fold_weights()
    transposed = {
        node.output[0]: node.input[0]
        for node in network.nodes
        if graphs.is_standard(node, "Transpose") and attribute_of(node, "perm", [1, 0]) == [1, 0]
    }
    for node in network.nodes:
        for index, name in enumerate(node.input):
            weight = transposed.get(name, name)
            tensor = network.constants.get(weight)
            if (
                tensor is None
                or len(tensor.dims) < 2
                or 0 in tensor.dims
                or not is_wide_float(tensor.data_type)
            ):
                continue
            is_transposed = name != weight
            shape = tuple(tensor.dims[:: -1 if is_transposed else 1])
            axis = _channel_axis(node, index, shape)
            if axis is None or (is_transposed and len(shape) > 2):
                continue
            is_computed = transposed.get(node.input[0], node.input[0]) not in network.constants
            factor = _factor(node, shape) if index == 1 and is_computed else None
            has_rows = (
                attribute_of(node, "group", 1) == 1 and np.prod(shape) <= _LARGEST_HESSIAN * shape[axis]
            )
            axis = 1 - axis if is_transposed else axis
            weight = firsts.get(weight, weight)
            yield Reader(node, index, weight, axis, is_transposed, factor, bool(factor and has_rows))


def attribute_of(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def _channel_axis(node: NodeProto, index: int, shape: Sequence[int]) -> int | None:
    match (node.op_type if graphs.is_standard(node, node.op_type) else "", index):
        case ("MatMul", 0):
            return len(shape) - 2
        case ("MatMul", 1) | ("Einsum", _):
            return len(shape) - 1
        case ("Gemm", 0):
            return int(bool(attribute_of(node, "transA", 0)))
        case ("Gemm", 1):
            return int(not attribute_of(node, "transB", 0))
        case ("Conv", 1):
            return 0
        case ("ConvTranspose", 1) | ("LSTM" | "GRU" | "RNN", 1 | 2):
            return 1
        case ("Gather", 0) if len(shape) <= 3 and attribute_of(node, "axis", 0) in (0, -len(shape)):
            # Embeddings, or the matrices of a mixture of experts.
            return len(shape) - 2 if shape[-1] >= _LEAST_TABLE_ROW else None
    return None


def _factor(node: NodeProto, shape: tuple[int, ...]) -> Factor | None:
    if node.op_type == "Conv":
        dilations = attribute_of(node, "dilations", [1] * len(shape[2:]))
        return Factor(node.input[0], kernel=shape[2:], dilations=tuple(dilations))
    if node.op_type in ("MatMul", "Gemm") and len(shape) == 2:
        return Factor(node.input[0], bool(attribute_of(node, "transA", 0)))
    return None
