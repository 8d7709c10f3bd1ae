"""The element types."""

import enum
from typing import Any

import numpy as np

from sardonyx import _core
from sardonyx._errors import InputError


class DType(enum.StrEnum):
    """An element type. It equals its name, and `DType(x)` also takes a NumPy, ml_dtypes or PyTorch dtype."""

    __module__ = "sardonyx"

    bool = enum.auto()
    int2 = enum.auto()
    int4 = enum.auto()
    int8 = enum.auto()
    int16 = enum.auto()
    int32 = enum.auto()
    int64 = enum.auto()
    uint2 = enum.auto()
    uint4 = enum.auto()
    uint8 = enum.auto()
    uint16 = enum.auto()
    uint32 = enum.auto()
    uint64 = enum.auto()
    float4_e2m1fn = enum.auto()
    float6_e2m3fn = enum.auto()
    float6_e3m2fn = enum.auto()
    float8_e4m3fn = enum.auto()
    float8_e4m3fnuz = enum.auto()
    float8_e5m2 = enum.auto()
    float8_e5m2fnuz = enum.auto()
    float8_e8m0fnu = enum.auto()
    float16 = enum.auto()
    bfloat16 = enum.auto()
    float32 = enum.auto()
    float64 = enum.auto()
    complex64 = enum.auto()
    complex128 = enum.auto()
    string = enum.auto()

    @property
    def bits(self) -> int:
        """The width of an element in an ONNX file; 0 for strings."""
        return _BITS[self]

    @property
    def onnx(self) -> int:
        """The value of `onnx.TensorProto.DataType` that stands for it."""
        return _ONNX_CODES[self]

    @property
    def numpy(self) -> np.dtype[Any]:
        """The dtype of its NumPy arrays: one of ml_dtypes for the narrow types, `object` for strings."""
        return np.dtype(object if self is DType.string else self.value)

    def __repr__(self) -> str:
        return f"sardonyx.{self}"

    @classmethod
    def _missing_(cls, value: Any) -> "DType":
        if type(value).__module__ == "torch":
            name = str(value).removeprefix("torch.")
        elif isinstance(value, np.dtype | type):
            dtype = np.dtype(value)
            is_text = dtype.kind in "SUT" or value is object or value is np.object_ or value is _OBJECT
            name = "string" if is_text else dtype.name
        else:
            name = ""
        if name not in cls.__members__:
            raise InputError(f"expected a dtype ({', '.join(cls)}), got {value!r}")
        return cls[name]


# What an argument that names a dtype may be: see DType.
DTypeLike = Any

_OBJECT = np.dtype(object)
_BITS = {name: bits for name, _, bits in _core.dtype_table()}
_ONNX_CODES = {name: code for name, code, _ in _core.dtype_table()}
DTYPES_BY_ONNX_CODE = {dtype.onnx: dtype for dtype in DType}
