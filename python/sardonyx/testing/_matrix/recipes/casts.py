"""Operators that change the dtype."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from ..builder import AnyOf, Builder
from ..dtypes import (
    STRING,
    Array,
    DType,
    bit_width,
    code,
    convert,
    is_float,
    is_integer,
    limits,
    name_of,
    wide,
)
from ..formulas.casts import cast
from ..registry import recipe


def _has_nan(dtype: DType) -> bool:
    return is_float(dtype) and bit_width(dtype) >= 8


def _defined_values(b: Builder, source: DType, result: DType) -> Array:
    """Values of the source type whose cast the spec defines."""
    x = np.concatenate([b.spanning(80), b.data(40, low=-8, high=8)])
    if is_float(source):
        special = [0.5, 1, 1.5, 2.5, -1, -1.5, 0, 448, 464, 1e5, -1e5]
        special += [np.inf, -np.inf, np.nan] if _has_nan(source) and _has_nan(result) else []
        x = np.concatenate([x, convert(special, source)])
    values = wide(x)
    keep = np.ones(x.shape, bool) if _has_nan(result) else np.isfinite(values)
    if name_of(result) == "float8_e8m0fnu":
        keep = (values > 2.0**-126) & (values < 2.0**127)
    elif is_float(source) and is_integer(result):
        low, high = limits(result)
        keep &= (values >= low) & (values < high + 1)
        if bit_width(result) < 8:
            keep &= values == np.trunc(values)
    return np.asarray(x[keep])


def _spelled(x: Array) -> AnyOf:
    """The spec fixes no count of digits, so any spelling will do that reads back as the same number."""

    def holds(got: Array) -> bool:
        if is_float(x.dtype):
            return bool(np.allclose([float(text) for text in got], wide(x), rtol=1e-7, atol=0))
        numbers = [int({"true": 1, "false": 0}.get(text.lower(), text)) for text in got]
        return bool(numbers == wide(x).tolist())

    return AnyOf(np.array([str(value) for value in wide(x).tolist()], STRING), holds, f"the numbers {x}")


def _from_text(b: Builder, result: DType) -> tuple[Array, Array]:
    values = b.spanning(70, of="T2")
    texts = [repr(value) for value in (wide(values) * 1).tolist()]
    if name_of(result) in ("float64", "float32", "float16", "bfloat16"):
        texts += ["1e-2", "-2.5E3", "INF", "+inf", "-INF", "NaN"]
        values = convert([float(text) for text in texts], result)
    return np.array(texts, STRING), values


@recipe("Cast", "CastLike", valid=lambda types: types["T1"] != types["T2"])
def casts(b: Builder) -> None:
    source, result = b.dtype, b.dtype_of("T2")

    def add(x: Array, want: Any, **attributes: Any) -> None:
        if b.op_type == "CastLike":
            b.exact([x, b.spanning(2, of="T2")], want, **attributes)
        else:
            to = code(result) if b.version >= 6 else onnx.TensorProto.DataType.Name(code(result))
            b.exact([x], want, to=to, **attributes)

    if source == STRING:
        add(*_from_text(b, result))
    elif result == STRING:
        x = b.spanning(70)
        add(x, _spelled(x))
    else:
        x = _defined_values(b, source, result)
        variants: list[dict[str, Any]] = [{}]
        if name_of(result) == "float8_e8m0fnu":
            variants += [{"round_mode": "down"}, {"round_mode": "nearest", "saturate": 0}]
        elif name_of(result).startswith("float8"):
            variants += [{"saturate": 0}]
        for attributes in variants:
            add(x, cast(x, result, version=b.version, **attributes), **attributes)


@recipe("BitCast", valid=lambda types: bit_width(types["T1"].dtype) == bit_width(types["T2"].dtype))
def bit_cast(b: Builder) -> None:
    result = b.dtype_of("T2")
    # Only the patterns 0 and 1 are booleans.
    x = b.spanning(3, 5, 7, of="T2").view(b.dtype) if result == np.bool_ else b.spanning(3, 5, 7)
    b.exact([x], x.view(result), to=code(result))
