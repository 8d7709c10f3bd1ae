"""OrtValue and IOBinding: values that stay on the target between runs."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from sardonyx._core import Tensor
from sardonyx._dtypes import DTYPES_BY_ONNX_CODE, DType
from sardonyx._errors import InputError, UnsupportedError


def element_name(dtype: DType) -> str:
    """As ONNX spells it in a type: "float" for float32."""
    return str(TensorProto.DataType.Name(dtype.onnx)).lower()


def _dtype(element_type: Any) -> DType:
    return DType(DTYPES_BY_ONNX_CODE.get(element_type, element_type))


def _target(device_type: str, device_id: int) -> str:
    return "cpu" if device_type == "cpu" else f"{device_type}:{device_id}"


class OrtValue:
    """An input or a result. On the CPU it shares the memory of the array that it was made from."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: NDArray[Any], /, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """The array itself on the CPU, or a copy of it on a GPU."""
        return cls(numpy_obj)._on(_target(device_type, device_id))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """Zeros. The type is NumPy's, or a TensorProto code."""
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type).numpy), device_type, device_id)

    def numpy(self) -> NDArray[Any]:
        """The elements on the host, without a copy if they are there."""
        return np.asarray(self._tensor())

    def shape(self) -> list[int]:
        """The tensor's extents."""
        return list(self._tensor().shape)

    def data_type(self) -> str:
        """The tensor's type as ONNX spells it: "tensor(float)"."""
        return f"tensor({element_name(DType(self._tensor().dtype))})"

    def element_type(self) -> int:
        """The tensor's TensorProto code."""
        return DType(self._tensor().dtype).onnx

    def device_name(self) -> str:
        """Where it is: "cpu" or "cuda"."""
        return self._target().partition(":")[0]

    def data_ptr(self) -> int:
        """The address of a CPU tensor's elements, in row-major order."""
        if self._target() != "cpu":
            raise UnsupportedError("only a value on the CPU has a data_ptr. Use bind_ortvalue_input.")
        self._value = np.asarray(self.numpy(), order="C")  # A cache that grew in place has another order.
        return int(self._value.ctypes.data)

    def has_value(self) -> bool:
        """False for an empty optional."""
        return self._value is not None

    def is_tensor(self) -> bool:
        """False for a sequence, a map or an empty optional."""
        return isinstance(self._value, np.ndarray | Tensor)

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        """Takes on other elements of the same shape and type."""
        source = data if isinstance(data, OrtValue) else OrtValue(data)
        if (source.data_type(), source.shape()) != (self.data_type(), self.shape()):
            raise InputError(
                f"expected {self.data_type()} of shape {self.shape()}, "
                f"got {source.data_type()} of shape {source.shape()}."
            )
        if isinstance(self._value, np.ndarray):
            self._value[...] = source.numpy()
        else:  # A Tensor never changes: a cache that grew from it may share its memory.
            self._value = Tensor(source.numpy().copy(), target=self._target())

    def _tensor(self) -> Any:
        if not self.is_tensor():
            raise InputError(f"expected an OrtValue that holds a tensor, got {type(self._value).__name__}.")
        return self._value

    def _target(self) -> str:
        return self._value.target if isinstance(self._value, Tensor) else "cpu"

    def _on(self, target: str) -> OrtValue:
        if not self.is_tensor() or self._target() == target:
            return self
        return OrtValue(Tensor(self._value).to(target))


def _at_address(device_type: str, element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    if device_type != "cpu":
        raise UnsupportedError(
            f"only CPU memory can be bound by address, got {device_type}. Bind an OrtValue."
        )
    dtype = _dtype(element_type)
    if dtype is DType.string or dtype.bits < 8:
        raise UnsupportedError(f"elements of {dtype} cannot be bound by address. Bind an OrtValue.")
    size = math.prod(shape) * dtype.numpy.itemsize
    if size == 0:
        return OrtValue.ortvalue_from_shape_and_type(shape, dtype)
    if not address:
        raise InputError(f"expected the address of {size} bytes, got {address!r}.")
    memory = np.ctypeslib.as_array((ctypes.c_byte * size).from_address(address))
    return OrtValue(memory.view(dtype.numpy).reshape(shape))


class IOBinding:
    """The inputs and outputs of `run_with_iobinding`. Results are copied into bound memory."""

    def __init__(self, session: object) -> None:
        self._feeds: dict[str, OrtValue] = {}
        self._places: dict[str, OrtValue | str] = {}  # A value to fill, or the target for a new one.
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        """Each run reads the array as it then is."""
        self._feeds[name] = OrtValue(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Each run reads the value as it then is."""
        self._feeds[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds CPU memory, which the caller keeps alive."""
        self._feeds[name] = _at_address(device_type, element_type, shape, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Asks for an output: in new memory on that device, or in the CPU memory at `buffer_ptr`."""
        if buffer_ptr is None:
            self._places[name] = _target(device_type, device_id)
        elif element_type is None or shape is None:
            raise InputError(f"output {name!r} is bound by address, so it needs an element_type and a shape.")
        else:
            self._places[name] = _at_address(device_type, element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Asks for an output in this value, which must have its shape and type."""
        self._places[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """The last run's results, in the order in which they were bound."""
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[NDArray[Any]]:
        """The same as new arrays."""
        return [result.numpy().copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        """Forgets every input."""
        self._feeds = {}

    def clear_binding_outputs(self) -> None:
        """Forgets every output."""
        self._places, self._results = {}, []

    def synchronize_inputs(self) -> None:
        """Accepted: a run waits for its inputs."""

    def synchronize_outputs(self) -> None:
        """Accepted: a run has finished when it returns."""

    def _fill(self, results: Sequence[OrtValue]) -> None:
        self._results = []
        for (name, place), result in zip(self._places.items(), results, strict=True):
            if isinstance(place, str):
                self._results.append(result._on(place))
                continue
            try:
                place.update_inplace(result)
            except InputError as error:
                raise InputError(f"output {name!r} does not fit the memory bound to it: {error}") from None
            self._results.append(place)
