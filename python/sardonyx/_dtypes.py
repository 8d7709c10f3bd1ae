"""The element types."""

import builtins
import enum
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from sardonyx import _core
from sardonyx._errors import InputError


class DType(enum.StrEnum):
    """An element type. `DType(x)` takes, and the result equals, a name or a NumPy or PyTorch dtype."""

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

    if TYPE_CHECKING:

        def __new__(cls, value: object) -> Self: ...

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

    def __eq__(self, other: object) -> builtins.bool:
        return str.__eq__(self, other if isinstance(other, str) else _name_of(other))

    def __ne__(self, other: object) -> builtins.bool:
        return not self == other

    __hash__ = str.__hash__

    @classmethod
    def _missing_(cls, value: object) -> "DType":
        name = _name_of(value)
        if name not in cls.__members__:
            raise InputError(f"expected a dtype ({', '.join(cls)}), got {value!r}")
        return cls[name]


def _name_of(dtype: object) -> str:
    """Our name for a NumPy, ml_dtypes or PyTorch dtype, or else a text that names none."""
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    is_scalar_type = isinstance(dtype, type) and (issubclass(dtype, np.generic) or dtype in _PYTHON_TYPES)
    if not is_scalar_type and not isinstance(dtype, np.dtype):
        return ""
    try:
        described = np.dtype(cast(Any, dtype))
    except TypeError:  # a family of types, such as np.floating
        return ""
    return "string" if described.kind in "OSUT" else str(described.name)


# What an argument that names a dtype may be: see DType.
DTypeLike = Any

_PYTHON_TYPES = (bool, int, float, complex, str, object)
_BITS = {name: bits for name, _, bits in _core.dtype_table()}
_ONNX_CODES = {name: code for name, code, _ in _core.dtype_table()}
DTYPES_BY_ONNX_CODE = {dtype.onnx: dtype for dtype in DType}
