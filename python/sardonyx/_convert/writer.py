"""The standard nodes that stand for each quantized form."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from sardonyx._convert import graphs, rounding
from sardonyx._convert.network import Network
from sardonyx._convert.readers import Reader

INTEGER_PRODUCT = "int8"
# ONNX Runtime rounds the activations that meet a DequantizeLinear's weights, so where they must stay floats,
# the weights are a Cast and a Mul.
FLOAT_PRODUCT = "int8 weights and float activations"
INT8, INT4, FLOAT8 = "int8 weights", "int4 weights", "float8_e4m3fn weights"


def matrix_order(rank: int, axis: int) -> list[int]:
    """The axes with the output channels last. A filter's input channels come just before, as in a patch."""
    others = [other for other in range(rank) if other != axis]
    return [*others[1:], others[0], axis] if axis == 0 else [*others, axis]


class Writer:
    """The nodes and the new weights of one graph."""

    def __init__(self, network: Network, names: graphs.Names) -> None:
        self.nodes: list[NodeProto] = []
        self.tensors: dict[str, TensorProto] = {}
        self._network, self._names = network, names
        self._dequantized: dict[str, str] = {}

    def _add(self, op_type: str, inputs: Sequence[str], wish: str, **attributes: Any) -> str:
        output = self._names.fresh(wish)
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def _ints(self, values: Sequence[int], wish: str) -> str:
        return self._add("Constant", [], f"{wish}_ints", value_ints=values)

    def weight(self, reader: Reader, form: str, tensors: Sequence[TensorProto]) -> str:
        codes = tensors[0].name
        if codes not in self._dequantized:
            self._dequantized[codes] = self._weight(reader, form, tensors)
        x = self._dequantized[codes]
        return self._add("Transpose", [x], x, perm=[1, 0]) if reader.is_transposed else x

    def _weight(self, reader: Reader, form: str, tensors: Sequence[TensorProto]) -> str:
        source = self._network.constants[reader.weight]
        dtype, shape = source.data_type, source.dims
        how = {"axis": reader.axis}
        if form == INT4:
            how = {"axis": 1 - reader.axis if len(shape) == 2 else 0, "block_size": rounding.BLOCK}
        wish = f"{reader.weight}_dequantized"
        given = TensorProto.FLOAT if dtype == TensorProto.DOUBLE else dtype  # By DequantizeLinear.
        if form == FLOAT_PRODUCT:
            along = [-1] + [1] * (len(shape) - reader.axis - 1)
            scales = self._add("Reshape", [tensors[1].name, self._ints(along, wish)], tensors[1].name)
            x = self._add("Mul", [self._add("Cast", [tensors[0].name], wish, to=dtype), scales], wish)
        else:
            inputs = [tensor.name for tensor in tensors]
            if tensors[1].data_type != given:
                inputs[1] = self._add("Cast", [inputs[1]], inputs[1], to=given)
            x = self._add("DequantizeLinear", inputs, wish, **how)
        if form == INT4 and len(shape) > 2:
            order = matrix_order(len(shape), reader.axis)
            x = self._add("Reshape", [x, self._ints([shape[axis] for axis in order], wish)], wish)
            x = self._add("Transpose", [x], wish, perm=np.argsort(order).tolist())
        return x if dtype == given else self._add("Cast", [x], wish, to=dtype)

    def activation(self, x: str, smoothing: TensorProto | None, fixed: Sequence[TensorProto] | None) -> str:
        if x not in self._dequantized:
            smooth = self._add("Mul", [x, smoothing.name], f"{x}_smoothed") if smoothing else x
            codes = self._names.fresh(f"{x}_codes")
            if fixed:
                parameters = [tensor.name for tensor in fixed]
                self.nodes.append(helper.make_node("QuantizeLinear", [smooth, *parameters], [codes]))
            else:
                parameters = [self._names.fresh(f"{x}_{role}") for role in ("scale", "zero_point")]
                self.nodes.append(helper.make_node("DynamicQuantizeLinear", [smooth], [codes, *parameters]))
            self._dequantized[x] = self._add("DequantizeLinear", [codes, *parameters], f"{x}_dequantized")
        return self._dequantized[x]

    def look_up(self, gather: NodeProto, reader: Reader, tensors: Sequence[TensorProto]) -> NodeProto:
        """Gathers bytes and scales, so that no engine dequantizes the whole table. Returns the last node."""
        result, dtype = gather.output[0], self._network.constants[reader.weight].data_type
        last = self._ints([-1], result)
        codes, scales = (
            self._add("Gather", [t.name, gather.input[1]], f"{t.name}_rows") for t in tensors[:2]
        )
        scales = self._add("Unsqueeze", [scales, last], scales)
        if dtype != tensors[1].data_type:
            scales = self._add("Cast", [scales], scales, to=dtype)
        return helper.make_node(
            "Mul", [self._add("Cast", [codes], codes, to=dtype), scales], [result], gather.name
        )
