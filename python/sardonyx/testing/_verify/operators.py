"""What is known of particular operators: why two right engines may give them different results."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from sardonyx.testing._compare import is_float, widen

# Runs the node on the oracle, with a change made to some of its inputs.
Rerun = Callable[[Mapping[str, Callable[[Any], Any]]], dict[str, Any]]

_SUMS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "FusedMatMul", "Sum", "Mean", "CumSum"}
_SUMS |= {"ReduceSum", "ReduceMean", "AveragePool", "GlobalAveragePool", "BatchNormalization"}
_RESAMPLERS = {"Resize", "Upsample", "GridSample", "RoiAlign"}
_STEPWISE = {"TopK", "Floor", "Ceil", "Round", "Sign", "Mod"}
_QUANTIZING_INSIDE = {"DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "QAttention"}
# The input that is the scale of the result's codes. The zero point follows it.
_OUTPUT_SCALES = {
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    "QGemm": 7,
    **dict.fromkeys(["QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"], 6),
    **dict.fromkeys(
        ["QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu", "QLinearSigmoid"], 3
    ),
}

# The manual's rule for a sum: this many roundings at the size of its terms.
_SUM_ROUNDINGS = 1024
# A quotient this near to half-way between two codes, relative to its size, may be rounded to either.
_TIE_WIDTH = 2e-4


def inner_type(node: onnx.NodeProto) -> str | None:
    """The type to which the node may round its inputs, whatever their own."""
    if node.op_type == "MatMulNBits":
        level = next((each.i for each in node.attribute if each.name == "accuracy_level"), 0)
        return {2: "float16", 3: "bfloat16", 4: "int8"}.get(level)
    return "int8" if node.op_type in _QUANTIZING_INSIDE else None


def is_quantizer(node: onnx.NodeProto) -> bool:
    return node.op_type.startswith(("QLinear", "QGemm", "QuantizeLinear", "DynamicQuantizeLinear"))


def is_quantized(node: onnx.NodeProto) -> bool:
    return is_quantizer(node) or any(word in node.op_type for word in ("uantize", "Integer", "NBits", "Bnb4"))


def output_grid(node: onnx.NodeProto) -> list[str]:
    """The names of the scale and the zero point of the node's codes, as far as it has them."""
    index = _OUTPUT_SCALES.get(node.op_type, len(node.input))
    return [name for name in node.input[index : index + 2] if name]


def is_decision(node: onnx.NodeProto, reads_floats: bool, writes_others: bool) -> bool:
    """Whether the last bit of an input can change the result by a whole step."""
    if node.op_type in ("Shape", "Size") or any(each.HasField("g") for each in node.attribute):
        return False
    return reads_floats and (writes_others or node.op_type in _STEPWISE or inner_type(node) == "int8")


def in_order_of(node: onnx.NodeProto, actual: Mapping[str, Any], expected: dict[str, Any]) -> dict[str, Any]:
    """The oracle's answer in the subject's order, where the spec leaves the order open."""
    attributes = {each.name: each.i for each in node.attribute}
    if node.op_type != "TopK" or attributes.get("sorted", 1):
        return expected
    key, axis = list(expected)[-1], attributes.get("axis", -1)  # The indices, if anything reads them.
    if np.shape(actual[key]) != expected[key].shape:
        return expected
    ranks = np.argsort(np.argsort(actual[key], axis), axis)
    order = np.take_along_axis(np.argsort(expected[key], axis), ranks, axis)
    return {name: np.take_along_axis(value, order, axis) for name, value in expected.items()}


def slack(
    node: onnx.NodeProto, first: Any, expected: Mapping[str, Any], working: str, rerun: Rerun
) -> dict[str, Any]:
    """For each output, the error that its elements may have beyond the limit. `first` is the first input."""
    name = node.output[0]
    if not isinstance(want := expected.get(name), np.ndarray):
        return {}
    roundoff = 2.0**-53 if working == "float64" else 2.0**-24

    def spread(*results: Mapping[str, Any]) -> Any:
        return np.max([np.abs(widen(result[name]) - widen(want)) for result in results], axis=0)

    if is_quantizer(node) and not is_float(want.dtype):
        if not (grid := output_grid(node)):
            return {
                each: 1 for each in node.output if each in expected and not is_float(expected[each].dtype)
            }
        return {name: spread(*(rerun({grid[0]: _scaled_by(sign)}) for sign in (-1, 1)))}
    if not is_float(want.dtype):
        return {}
    if node.op_type in _SUMS:
        changes: dict[str, Callable[[Any], Any]] = dict.fromkeys(node.input, _magnitudes)
        if node.op_type == "BatchNormalization":  # Its mean is subtracted.
            changes[node.input[3]] = lambda mean: -abs(mean)
        terms = np.abs(widen(rerun(changes)[name]))
        return {name: _SUM_ROUNDINGS * roundoff * np.where(np.isfinite(terms), terms, 0)}
    if node.op_type in ("DFT", "STFT"):  # Every bin has the roundings of the loudest.
        return {name: 16 * roundoff * np.abs(widen(want)).max(initial=0, where=np.isfinite(want))}
    if node.op_type in _RESAMPLERS and first.size:
        # Positions are computed in float32, and an error in one moves the result towards a neighbour.
        longest, values = max(*first.shape[-3:], *want.shape[-3:]), widen(first)
        return {name: 4 * 2.0**-24 * longest * np.abs(values).max(initial=0, where=np.isfinite(values))}
    if "Normalization" in node.op_type or "Softmax" in node.op_type:
        # These subtract numbers that may be nearly equal. What a few roundings of the input do, they may do.
        noise = 1 + 8 * roundoff * np.random.default_rng(0).uniform(-1, 1, first.shape)
        moved = spread(rerun({node.input[0]: lambda x: (x * noise).astype(x.dtype)}))
        return {name: 4 * moved.max(-1, keepdims=True, initial=0, where=np.isfinite(moved))}
    return {}


def _magnitudes(value: Any) -> Any:
    return np.asarray(abs(value)) if is_float(value.dtype) else value


def _scaled_by(sign: int) -> Callable[[Any], Any]:
    def scaled(scale: Any) -> Any:
        width = max(_TIE_WIDTH, float(ml_dtypes.finfo(scale.dtype).eps))
        return np.asarray(widen(scale) * (1 + sign * width)).astype(scale.dtype)

    return scaled
