"""The standard nodes that stand for each quantized form."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from sardonyx._convert import graphs, rounding
from sardonyx._convert.network import Network
from sardonyx._convert.readers import Factor, Reader, attribute_of
from sardonyx._read.graph import opsets_of

INTEGER_PRODUCT = "int8"
# ONNX Runtime rounds the activations that meet a DequantizeLinear's weights, so where they must stay floats,
# the weights are a Cast and a Mul.
FLOAT_PRODUCT = "int8 weights and float activations"
INT8, INT4, FLOAT8 = "int8 weights", "int4 weights", "float8_e4m3fn weights"

_AXES_AS_INPUT = 18  # ReduceMax's opset.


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
        self._factors: dict[Factor, tuple[str, str]] = {}

    def _add(self, op_type: str, inputs: Sequence[str], wish: str, **attributes: Any) -> str:
        output = self._names.fresh(wish)
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def _ints(self, values: Sequence[int], wish: str) -> str:
        return self._add("Constant", [], f"{wish}_ints", value_ints=values)

    def weight(self, reader: Reader, form: str, tensors: Sequence[TensorProto], is_table: bool) -> str:
        codes, source = tensors[0].name, self._network.constants[reader.weight]
        if codes not in self._dequantized:
            # ONNX Runtime would run a table's DequantizeLinear whole each time, but folds arithmetic.
            if form == INT4 and is_table and source.dims[1] % rounding.BLOCK == 0:
                self._dequantized[codes] = self._spelled_in_blocks(source, tensors)
            elif form == FLOAT_PRODUCT:
                self._dequantized[codes] = self._spelled_along(reader.axis, source, tensors)
            else:
                self._dequantized[codes] = self._dequantize_linear(reader.axis, form, source, tensors)
        x = self._dequantized[codes]
        return self._add("Transpose", [x], x, perm=[1, 0]) if reader.is_transposed else x

    def _reshape(self, x: str, shape: Sequence[int]) -> str:
        return self._add("Reshape", [x, self._ints(shape, x)], x)

    def _cast(self, tensor: TensorProto, dtype: int) -> str:
        x = tensor.name
        return x if tensor.data_type == dtype else self._add("Cast", [x], x, to=dtype)

    def _spelled_along(self, axis: int, source: TensorProto, tensors: Sequence[TensorProto]) -> str:
        scales = self._reshape(tensors[1].name, [-1] + [1] * (len(source.dims) - axis - 1))
        return self._add("Mul", [self._cast(tensors[0], source.data_type), scales], tensors[0].name)

    def _spelled_in_blocks(self, source: TensorProto, tensors: Sequence[TensorProto]) -> str:
        codes, scales, zero_points = (
            self._reshape(self._cast(tensor, source.data_type), [*tensors[1].dims, -1]) for tensor in tensors
        )
        centred = self._add("Sub", [codes, zero_points], codes)
        return self._reshape(self._add("Mul", [centred, scales], codes), source.dims[:])

    def _dequantize_linear(
        self, axis: int, form: str, source: TensorProto, tensors: Sequence[TensorProto]
    ) -> str:
        dtype, shape, wish = source.data_type, source.dims, f"{tensors[0].name}_dequantized"
        how = {"axis": axis}
        if form == INT4:
            how = {"axis": 1 - axis if len(shape) == 2 else 0, "block_size": rounding.BLOCK}
        scales = self._cast(tensors[1], TensorProto.FLOAT if dtype == TensorProto.DOUBLE else dtype)
        x = self._add(
            "DequantizeLinear", [tensors[0].name, scales, *(t.name for t in tensors[2:])], wish, **how
        )
        if form == INT4 and len(shape) > 2:
            order = matrix_order(len(shape), axis)
            x = self._reshape(x, [shape[each] for each in order])
            x = self._add("Transpose", [x], wish, perm=np.argsort(order).tolist())
        return self._add("Cast", [x], wish, to=dtype) if dtype == TensorProto.DOUBLE else x

    def integer_product(
        self,
        node: NodeProto,
        reader: Reader,
        smoothing: TensorProto | None,
        fixed: Sequence[TensorProto] | None,
    ) -> NodeProto:
        """Quantizes input 0 in a `fixed` range, or else in each row's own. Returns the last node."""
        assert reader.factor
        if reader.factor not in self._factors:
            x, peaks = node.input[0], ""
            x = self._add("Mul", [x, smoothing.name], f"{x}_smoothed") if smoothing else x
            if fixed:
                parameters = [tensor.name for tensor in fixed]
            else:
                peaks, *parameters = self._dynamic_range(x, reader.factor)
                x = self._add("Div", [x, peaks], f"{x}_levelled")
            codes = self._add("QuantizeLinear", [x, *parameters], f"{x}_codes")
            self._factors[reader.factor] = self._add("DequantizeLinear", [codes, *parameters], codes), peaks
        node.input[0], peaks = self._factors[reader.factor]
        return self._scaled_back(node, reader.factor, peaks) if peaks else node

    def _scalar(self, value: float, wish: str) -> str:
        return self._add("Constant", [], f"{wish}_number", value_float=value)

    def _dynamic_range(self, x: str, factor: Factor) -> list[str]:
        """The peak of each row or image, and the scale and zero point for x over these peaks.

        With one range for all rows, the error would grow with the batch, past what was measured.
        """
        axes = [*range(1, 2 + len(factor.kernel))] if factor.kernel else [0 if factor.is_transposed else -1]
        if opsets_of(self._network.skeleton)[""] < _AXES_AS_INPUT:
            ends = [self._add(op, [x], f"{x}_{op}", axes=axes) for op in ("ReduceMin", "ReduceMax")]
        else:
            ends = [self._add(op, [x, self._ints(axes, x)], f"{x}_{op}") for op in ("ReduceMin", "ReduceMax")]
        least = self._scalar(rounding.LEAST_SCALE, x)
        peaks = self._add("Max", [self._add("Neg", ends[:1], ends[0]), ends[1], least], f"{x}_peaks")
        levelled = self._add(
            "Div", [self._add("Concat", ends, f"{x}_ends", axis=axes[0]), peaks], f"{x}_ends"
        )
        outputs = [self._names.fresh(f"{x}_{role}") for role in ("end_codes", "scale", "zero_point")]
        self.nodes.append(helper.make_node("DynamicQuantizeLinear", [levelled], outputs))
        return [peaks, *outputs[1:]]

    def _scaled_back(self, node: NodeProto, factor: Factor, peaks: str) -> NodeProto:
        """The bias must not be scaled, so it moves out of the node."""
        result, bias = node.output[0], "".join(node.input[2:])
        del node.input[2:]
        node.output[0] = self._names.fresh(f"{result}_levelled")
        self.nodes.append(node)
        factors = [node.output[0], self._add("Transpose", [peaks], peaks) if factor.is_transposed else peaks]
        if not bias:
            return helper.make_node("Mul", factors, [result])
        if factor.kernel:
            bias = self._reshape(bias, [-1] + [1] * len(factor.kernel))
        elif (beta := attribute_of(node, "beta", 1.0)) != 1:
            bias = self._add("Mul", [bias, self._scalar(beta, bias)], bias)
        return helper.make_node("Add", [self._add("Mul", factors, result), bias], [result])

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
