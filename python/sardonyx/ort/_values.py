"""OrtValue: a value that stays on the target between runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from sardonyx import _core
from sardonyx._core import Tensor
from sardonyx._dtypes import DTYPES_BY_ONNX_CODE, DType
from sardonyx._errors import InputError
from sardonyx._foreign import as_array
from sardonyx.ort._devices import OrtMemoryInfo, target_of

_SCALAR_NAMES = {int: "int64", float: "float", str: "string"}  # In the maps that ZipMap makes.


def element_name(dtype: DType) -> str:
    """As ONNX spells it in a type: "float" for float32."""
    return str(TensorProto.DataType.Name(dtype.onnx)).lower()


def dtype_of(element_type: Any) -> DType:
    """From NumPy's type, or a TensorProto code."""
    return DType(DTYPES_BY_ONNX_CODE.get(element_type, element_type))


def _packed_size(shape: Sequence[int], dtype: DType) -> int:
    return (math.prod(shape) * dtype.bits + 7) // 8


class OrtValue:
    """An input or a result. Once its memory has been seen, it is its own, and stays where it is.

    Until then a result may share its memory with others, as a key/value cache that grows in place does.
    """

    def __init__(self, ortvalue: Any, numpy_obj: object = None, session: object = None) -> None:
        self._value: Any = ortvalue._memory() if isinstance(ortvalue, OrtValue) else ortvalue
        self._is_settled = isinstance(ortvalue, OrtValue)

    @classmethod
    def _over(cls, memory: Tensor) -> OrtValue:
        value = cls(memory)
        value._is_settled = True
        return value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: NDArray[Any], /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """A contiguous array's own memory on the CPU, or else a copy."""
        return cls._over(Tensor(as_array(numpy_obj)))._on(target_of(device_type, device_id))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NDArray[Any], /, onnx_element_type: int) -> OrtValue:
        """The array's bits as another type, such as uint16 as bfloat16. Sub-byte types come packed."""
        dtype, data = dtype_of(onnx_element_type), as_array(data)
        if (
            dtype is DType.string
            or data.dtype.hasobject
            or (dtype.bits >= 8 and dtype.bits != data.itemsize * 8)
        ):
            raise InputError(f"an array of {data.dtype} cannot hold the bits of {dtype}.")
        if dtype.bits >= 8:
            return cls.ortvalue_from_numpy(data.view(dtype.numpy))
        packed = data.tobytes()[: _packed_size(data.shape, dtype)]
        return cls(_core.tensor_from_raw_data(dtype.onnx, list(data.shape), packed))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        """Zeros. The type is NumPy's, or a TensorProto code."""
        device = (memory_info.name, memory_info.device_id) if memory_info else (device_type, device_id)
        return cls.ortvalue_from_numpy(np.zeros(shape, dtype_of(element_type).numpy), *device)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """The memory of a contiguous tensor that has `__dlpack__`, or of a capsule."""
        tensor = Tensor(data)
        if not _core.is_dense(tensor):
            raise InputError("an OrtValue can share the memory of a contiguous tensor only.")
        return cls._over(tensor)

    def numpy(self) -> NDArray[Any]:
        """The elements on the host, without a copy if they are there."""
        return (self._memory() if self._target() == "cpu" else self._tensor()).numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self._memory().__array__(dtype, copy)

    def __dlpack__(self, **options: Any) -> object:
        return self._memory().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor().__dlpack_device__()

    def shape(self) -> list[int]:
        """The tensor's extents."""
        return list(self._tensor().shape)

    def data_type(self) -> str:
        """The type as ONNX spells it: "tensor(float)"."""
        if isinstance(self._value, list) and self._value:
            return f"seq({OrtValue(self._value[0]).data_type()})"
        if isinstance(self._value, dict) and self._value:
            key, item = next(iter(self._value.items()))
            inside = (
                f"tensor({name})" if (name := _SCALAR_NAMES.get(type(item))) else OrtValue(item).data_type()
            )
            return f"map({_SCALAR_NAMES[type(key)]},{inside})"
        return f"tensor({element_name(self._tensor().dtype)})"

    def element_type(self) -> int:
        """The TensorProto code of the tensor, or of a sequence's tensors."""
        tensor: Tensor = self._value[0] if self.is_tensor_sequence() and self._value else self._tensor()
        return tensor.dtype.onnx

    def tensor_size_in_bytes(self) -> int:
        """As in a file, where sub-byte types are packed."""
        return _packed_size(self.shape(), self._tensor().dtype)

    def device_name(self) -> str:
        """Where it is: "cpu" or "cuda"."""
        return self._target().partition(":")[0]

    def data_ptr(self) -> int:
        """The address of the elements on their device, in row-major order."""
        return _core.address_of(self._memory())

    def has_value(self) -> bool:
        """False for an empty optional."""
        return self._value is not None

    def is_tensor(self) -> bool:
        """False for a sequence, a map or an empty optional."""
        return isinstance(self._value, Tensor)

    def is_tensor_sequence(self) -> bool:
        """False for a sequence of maps."""
        return isinstance(self._value, list) and all(isinstance(item, Tensor) for item in self._value)

    def is_sparse_tensor(self) -> bool:
        """Never: sparse initializers are read as dense ones."""
        return False

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        """Overwrites the elements with as many others of the same type."""
        self._overwrite(data._tensor() if isinstance(data, OrtValue) else Tensor(data), may_reshape=True)

    def to_dlpack(self) -> object:
        """A capsule. ONNX Runtime has this on the value inside, which is `_ortvalue`."""
        return self.__dlpack__()

    def _overwrite(self, source: Tensor, may_reshape: bool) -> None:
        place = self._memory()
        if may_reshape and source.shape != place.shape and math.prod(source.shape) == math.prod(place.shape):
            source = Tensor(source.numpy().reshape(place.shape))
        if (source.dtype, source.shape) != (place.dtype, place.shape):
            raise InputError(
                f"expected {self.data_type()} of shape {self.shape()}, "
                f"got {OrtValue(source).data_type()} of shape {list(source.shape)}."
            )
        if place.dtype is DType.string:  # No view of strings can exist.
            self._value = source
        else:
            _core.overwrite(place, source)

    def _get_c_value(self) -> OrtValue:
        """Private in ONNX Runtime too, but PyTorch hands it to `from_dlpack`."""
        return self

    _ortvalue = property(_get_c_value)

    def _tensor(self) -> Tensor:
        if not isinstance(self._value, Tensor):
            raise InputError(f"expected an OrtValue that holds a tensor, got {type(self._value).__name__}.")
        return self._value

    def _memory(self) -> Tensor:
        if not self._is_settled:
            self._value, self._is_settled = _core.unshared(self._tensor()), True
        return self._tensor()

    def _target(self) -> str:
        return self._value.target if isinstance(self._value, Tensor) else "cpu"

    def _on(self, target: str) -> OrtValue:
        if not self.is_tensor() or self._target() == target:
            return self
        return OrtValue(self._tensor().to(target))


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Overwrites each value of `dst` with its counterpart, on any devices."""
    if len(src) != len(dst):
        raise InputError(f"{len(src)} sources need as many destinations, got {len(dst)}.")
    for source, place in zip(src, dst, strict=True):
        place.update_inplace(source)
