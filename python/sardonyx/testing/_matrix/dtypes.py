"""The types that schemas name, as NumPy dtypes and as TypeProtos."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import onnx
from onnx import helper

Array: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]

STRING = np.dtype(object)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def code(dtype: DType) -> int:
    """The dtype's number in TensorProto."""
    return int(helper.np_dtype_to_tensor_dtype(dtype))


@functools.cache
def name_of(dtype: DType) -> str:
    return "string" if dtype == STRING else dtype.name


def is_float(dtype: DType) -> bool:
    return "float" in name_of(dtype)


def is_integer(dtype: DType) -> bool:
    return "int" in name_of(dtype)


def is_number(dtype: DType) -> bool:
    return is_float(dtype) or is_integer(dtype)


def bit_width(dtype: DType) -> int:
    if not is_number(dtype):
        return 8 * dtype.itemsize
    return int((ml_dtypes.finfo(dtype) if is_float(dtype) else ml_dtypes.iinfo(dtype)).bits)


def limits(dtype: DType) -> tuple[Any, Any]:
    """The lowest and highest finite value, as Python numbers."""
    if is_float(dtype):
        return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)
    return int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)


def wide(x: Array) -> Array:
    """The same values in the widest dtype of their kind, where the formulas do their arithmetic."""
    if is_float(x.dtype):
        return x.astype(np.float64)
    if is_integer(x.dtype) and x.dtype != np.uint64:
        return x.astype(np.int64)
    return x


def convert(values: Any, dtype: DType) -> Array:
    """As `astype`, but also between two narrow types, for which NumPy has no direct cast."""
    array = np.asarray(values, dtype if dtype == STRING else None)
    return array if array.dtype == dtype else wide(array).astype(dtype)


def zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    return np.full(shape, "", dtype) if dtype == STRING else np.zeros(shape, dtype)


@dataclass(frozen=True)
class ValueType:
    """A tensor, or a container of the type `inner`. `dtype` is that of the innermost elements."""

    kind: str
    dtype: DType
    inner: ValueType | None = None
    key: DType | None = None

    def __str__(self) -> str:
        if self.inner is None:
            return name_of(self.dtype)
        if self.key is not None:
            return f"map({name_of(self.key)},{self.inner})"
        return f"{self.kind}({self.inner})"

    def proto(self, shape: tuple[int, ...] | None = None) -> onnx.TypeProto:
        if self.inner is None:
            return helper.make_tensor_type_proto(code(self.dtype), shape)
        if self.key is not None:
            return helper.make_map_type_proto(code(self.key), self.inner.proto(()))
        if self.kind == "seq":
            return helper.make_sequence_type_proto(self.inner.proto())
        return helper.make_optional_type_proto(self.inner.proto())


def tensor(dtype: Any) -> ValueType:
    return ValueType("tensor", np.dtype(dtype))


@functools.cache
def parse(text: str) -> ValueType:
    """Reads a schema's spelling, such as `seq(tensor(float))` or `map(int64, string)`."""
    kind, _, rest = text.strip().partition("(")
    if not rest:
        return tensor(helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(kind.upper())))
    rest = rest.removesuffix(")")
    if kind == "tensor":
        return parse(rest)
    if kind == "map":
        key, inner = map(parse, rest.split(",", 1))
        return ValueType(kind, inner.dtype, inner, key.dtype)
    return ValueType(kind, parse(rest).dtype, parse(rest))
