"""Quantized operators. Scales are powers of two, so every precision gives one answer, even at ties."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..builder import Builder
from ..dtypes import Array, DType, code, convert, is_float, is_integer, limits, name_of, wide
from ..formulas.casts import cast
from ..formulas.evaluator import evaluate
from ..formulas.windows import conv
from ..registry import recipe
from .windows import CONVOLUTIONS


def _quantize(quotient: Array, zero_point: Any, dtype: DType, saturate: bool = True) -> Array:
    if is_float(dtype):
        return cast(quotient, dtype, saturate)
    return np.asarray(np.clip(np.rint(quotient) + zero_point, *limits(dtype)))


def _zero_point(b: Builder, variable: str, *shape: int) -> Array:
    """The spec wants it zero for floats and for int32."""
    dtype = b.dtype_of(variable)
    if is_float(dtype) or dtype == np.int32:
        return np.zeros(shape)
    low, high = limits(dtype)
    middle = (low + high + 1) // 2
    return wide(b.data(*shape, low=middle - 9, high=middle + 9, of=variable))


def _granularities(b: Builder, quantized: str, whole: bool) -> Iterator[tuple[Any, ...]]:
    """For data of shape [3, 5, 7]: scale, zero point, the two spread over the data, and attributes."""
    forms: list[tuple[tuple[int, ...], dict[str, int]]] = [((), {})]
    if b.has("axis"):
        forms += [((5,), {}), ((3,), {"axis": -3})]
    if b.has("block_size"):
        forms += [((3, 5, 2), {"axis": 2, "block_size": 4})]
    for shape, attributes in forms:
        scale = np.asarray(2.0 ** b.rng.integers(0 if whole else -2, 3, shape))
        zero_point = _zero_point(b, quantized, *shape)
        if "block_size" in attributes:
            spread = [each.repeat(4, 2)[..., :7] for each in (scale, zero_point)]
        else:
            spread = [each.reshape(-1, *[1] * (2 if attributes else 1)) for each in (scale, zero_point)]
        yield scale, zero_point, *spread, attributes


@recipe("QuantizeLinear")
def quantize_linear(b: Builder) -> None:
    result = "T3" if b.version >= 23 else "T2"
    dtype = b.dtype_of(result)
    # What a division in int32 does with a remainder is not in the spec, so there is none.
    whole = is_integer(b.dtype) or (b.version >= 23 and is_integer(b.dtype_of("T2")))
    for scale, zero_point, scales, zero_points, attributes in _granularities(b, result, whole):
        quotient = b.rng.integers(-40, 40, (3, 5, 7)) * b.rng.choice(
            [1, 8] if whole else [0.125, 0.5, 16], (3, 5, 7)
        )
        x = quotient * scales
        b.exact([x, scale, zero_point], _quantize(quotient, zero_points, dtype), **attributes)
    if name_of(dtype).startswith("float8"):
        b.exact([x, scale, zero_point], _quantize(quotient, 0, dtype, False), saturate=0, **attributes)
    if b.has("output_dtype") or dtype == np.uint8:
        settings = b.known(output_dtype=code(dtype), precision=code(np.dtype(np.float32)))
        b.exact([x, scale], _quantize(quotient, 0, dtype), **settings, **attributes)


@recipe("DequantizeLinear")
def dequantize_linear(b: Builder) -> None:
    x = b.data(3, 5, 7, low=-8000, high=8000)  # times any scale, within float16's range
    result = {"output_dtype": code(b.dtype_of("T3"))} if b.has("output_dtype") else {}
    if b.dtype_of("T2") == b.dtype_of("T3"):
        result = {}
    for scale, zero_point, scales, zero_points, attributes in _granularities(b, "T1", False):
        b.exact([x, scale, zero_point], (wide(x) - zero_points) * scales, **attributes, **result)
    b.exact([x, scale], wide(x) * scales, **attributes, **result)


@recipe("DynamicQuantizeLinear")
def dynamic_quantize_linear(b: Builder) -> None:
    for low in (-100, 0, -255):
        steps = b.rng.integers(2 * low + 1, 2 * (low + 255), (3, 5, 7)) / 2
        # The range always takes in zero, so an end that lies there need not be in the data.
        steps.flat[:2] = [low or 1, low + 255 or -1]
        b.exact([steps / 16], (np.rint(steps) - low, 1 / 16, -low))


def _codes(b: Builder, variable: str, *shape: int) -> Array:
    """Quantized data. Floats are small halves, whose products add up exactly."""
    dtype = b.dtype_of(variable)
    return (
        convert(b.rng.integers(-4, 5, shape) / 2, dtype)
        if is_float(dtype)
        else b.spanning(*shape, of=variable)
    )


def _output_scale(exact: Array, dtype: DType) -> float:
    """Such that the largest results saturate."""
    return float(2.0 ** math.floor(math.log2(np.abs(exact).max() / min(limits(dtype)[1], 127))))


@recipe("MatMulInteger", "QLinearMatMul")
def quantized_matmul(b: Builder) -> None:
    for left, right, columns in [((7, 67), (67, 19), (19,)), ((2, 3, 5), (5, 4), ())]:
        x, y = _codes(b, "T1", *left), _codes(b, "T2", *right)
        x_zero, y_zero = _zero_point(b, "T1"), _zero_point(b, "T2", *columns)
        product = (wide(x) - x_zero) @ (wide(y) - y_zero)
        if b.op_type == "MatMulInteger":
            b.exact([x, y, x_zero, y_zero], product)
            b.exact([x, y], wide(x) @ wide(y))
            continue
        y_scale, dtype = np.asarray(2.0 ** b.rng.integers(-3, -1, columns)), b.dtype_of("T3")
        exact = product * 0.5 * y_scale
        scale, zero = _output_scale(exact, dtype), _zero_point(b, "T3")
        b.exact([x, 0.5, x_zero, y, y_scale, y_zero, scale, zero], _quantize(exact / scale, zero, dtype))


@recipe("ConvInteger", "QLinearConv")
def quantized_conv(b: Builder) -> None:
    for input_shape, weight_shape, attributes in CONVOLUTIONS:
        x, w, filters = _codes(b, "T1", *input_shape), _codes(b, "T2", *weight_shape), weight_shape[0]
        x_zero, w_zero = _zero_point(b, "T1"), _zero_point(b, "T2")
        if b.op_type == "ConvInteger":
            b.exact(
                [x, w, x_zero, w_zero], conv(wide(x) - x_zero, wide(w) - w_zero, **attributes), **attributes
            )
            continue
        bias, w_scale = b.rng.integers(-9000, 9000, filters), 2.0 ** b.rng.integers(-3, -1, filters)
        exact = conv(wide(x) - x_zero, wide(w) - w_zero, bias, **attributes)
        exact = exact * 0.5 * w_scale.reshape(-1, *[1] * (x.ndim - 2))
        scale, zero = _output_scale(exact, b.dtype_of("T3")), _zero_point(b, "T3")
        want = _quantize(exact / scale, zero, b.dtype_of("T3"))
        b.exact([x, 0.5, x_zero, w, w_scale, w_zero, scale, zero, bias], want, **attributes)


def _pack(row: list[int], radix: int, group_size: int, word_bits: int) -> list[int]:
    width = (radix**group_size - 1).bit_length()
    stream = sum(c * radix ** (i % group_size) << i // group_size * width for i, c in enumerate(row))
    words = math.ceil(math.ceil(len(row) / group_size) * width / word_bits)
    return [stream >> index * word_bits & (1 << word_bits) - 1 for index in range(words)]


@recipe("Pack", "Unpack")
def packing(b: Builder) -> None:
    storage = b.dtype_of("TStorage")
    variants: list[dict[str, Any]] = [{"bits": 3}, {"radix": 3, "group_size": 5}]
    variants.append({"radix": 11, "group_size": 17, "axis": 0})
    for attributes in variants:
        radix, group_size = attributes.get("radix", 8), attributes.get("group_size", 1)
        codes = b.rng.integers(0, radix, (3, 37))
        words = np.array([_pack(row, radix, group_size, 8 * storage.itemsize) for row in codes.tolist()])
        if "axis" in attributes:
            codes, words = codes.T, words.T
        if b.op_type == "Pack":
            b.exact([codes], words, output_type=code(storage), **attributes)
        else:
            b.exact([words, np.array(37)], codes, **attributes)


# Elements and bytes in a block.
_BLOCK_FORMATS = {
    "q4_0": (32, 18),
    "q4_1": (32, 20),
    "q5_0": (32, 22),
    "q5_1": (32, 24),
    "q8_0": (32, 34),
    "q8_1": (32, 36),
    "q2_k": (256, 84),
    "q3_k": (256, 110),
    "q4_k": (256, 144),
    "q5_k": (256, 176),
    "q6_k": (256, 210),
    "q8_k": (256, 292),
    "iq2_xxs": (256, 66),
    "iq2_xs": (256, 74),
    "iq3_xxs": (256, 98),
    "iq1_s": (256, 50),
    "iq4_nl": (32, 18),
    "iq3_s": (256, 110),
    "iq2_s": (256, 82),
    "iq4_xs": (256, 136),
    "iq1_m": (256, 56),
    "tq1_0": (256, 54),
    "tq2_0": (256, 66),
    "mxfp4": (32, 17),
    "nvfp4": (64, 36),
    "q1_0": (128, 18),
    "q2_0": (64, 18),
}


@recipe("DequantizePacked")
def dequantize_packed(b: Builder) -> None:
    for name, (elements, size) in _BLOCK_FORMATS.items():
        attributes: dict[str, Any] = {"format": f"gguf:{name}", "shape": [2, elements]}
        x = b.rng.integers(0, 256, 2 * size, np.uint8)
        want = evaluate("DequantizePacked", [x], **attributes)
        b.exact([x], want, output_dtype=code(b.dtype), **attributes)
