"""Reduces the data that users hand in to a NumPy array or a DLPack capsule, which the core can view."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sardonyx._dtypes import DType
from sardonyx._errors import InputError

# These have no dtype of their own to insist on.
_VALUE_TYPES = (int, float, complex, str, list, tuple, range, np.generic)
_MOST_AXES = 64  # NumPy's
_DLPACK_VERSION = (1, 1)
_DLPACK_CUDA = (2, 13)  # device and managed memory
# Our streams follow this one. It must be named: left to itself, PyTorch orders nothing.
_LEGACY_DEFAULT_STREAM = 1


def unwrap(data: Any, hint: DType | None) -> tuple[object, bool]:
    """An array or a capsule, and whether it holds bare values that should take the hinted dtype."""
    if isinstance(data, _VALUE_TYPES) or (isinstance(data, bytes) and hint is DType.string):
        return _array_of_values(data, hint), True
    if type(data).__name__ == "PyCapsule":
        return data, False
    if hasattr(data, "__dlpack__"):
        return _capsule_of(data), False
    if hasattr(data, "__array__") or hasattr(data, "__array_interface__"):
        return np.asanyarray(data), False  # The core looks for a mask.
    if isinstance(data, bytes | bytearray) and hint not in (None, DType.uint8):
        raise InputError(f"bytes could be uint8 values or the memory of {hint} values. Use np.frombuffer.")
    try:
        return np.asarray(memoryview(data)), False
    except TypeError:
        raise InputError(
            f"expected an array, a tensor, a scalar or a nested list, got {type(data).__name__}"
        ) from None


def refuse_masked(values: Any, subject: str = "the array") -> None:
    """Call it before `np.asarray`, which would bare the values under a mask."""
    if "numpy.ma" in sys.modules and _has_masked_values(values):
        raise InputError(f"{subject} has masked values. Use .filled(value).")


def as_array(values: Any, subject: str = "the array") -> NDArray[Any]:
    """NumPy's contiguous array of these values, with our errors."""
    try:
        array = np.asanyarray(values, order="C")
    except ValueError as error:
        raise InputError(
            f"{subject} must be a tensor, or a nested list that is not ragged: {error}"
        ) from None
    refuse_masked(values, subject)
    refuse_masked(array, subject)  # `__array__` may give one.
    return np.asarray(array)


def is_torch_tensor(data: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(data, torch.Tensor)


def plain_torch_tensor(tensor: Any) -> Any:
    """The same values as strided memory, without the flags that only PyTorch understands."""
    if tensor.is_nested or str(tensor.layout) != "torch.strided":
        raise InputError(
            f"expected a dense tensor, got {'a nested one' if tensor.is_nested else tensor.layout}"
        )
    if tensor.untyped_storage().device.type == "meta":
        raise InputError("the tensor has no data: it is a fake tensor, or on PyTorch's meta device")
    return tensor.detach().resolve_conj().resolve_neg()


def _capsule_of(producer: Any) -> object:
    if is_torch_tensor(producer):
        producer = plain_torch_tensor(producer)
        if producer.is_cuda:  # PyTorch exports from its current device only
            with sys.modules["torch"].cuda.device(producer.device):
                return _export(producer)
    return _export(producer)


def _export(producer: Any) -> object:
    try:
        on_cuda = hasattr(producer, "__dlpack_device__") and producer.__dlpack_device__()[0] in _DLPACK_CUDA
        ordering = {"stream": _LEGACY_DEFAULT_STREAM} if on_cuda else {}
        try:
            return producer.__dlpack__(max_version=_DLPACK_VERSION, **ordering)
        except TypeError:  # a producer from before DLPack 1.0
            return producer.__dlpack__(**ordering)
    except (BufferError, RuntimeError, TypeError) as error:
        raise InputError(f"the {type(producer).__name__} cannot be shared through DLPack: {error}") from error


def _array_of_values(values: Any, hint: DType | None) -> NDArray[Any]:
    refuse_masked(values, "an array in the list")
    try:
        array = np.asarray(values)
    except UnicodeError:  # str among bytes that are not ASCII
        return np.asarray(values, dtype=object)
    except ValueError as error:
        raise InputError(f"expected a nested list that is not ragged: {error}") from None
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"the items of the list do not make an array, so stack them first: {error}"
        ) from None
    kind = array.dtype.kind
    if kind in "SU":
        # NumPy would turn numbers among the strings into text, and drop trailing zero bytes.
        return np.asarray(values, dtype=object)
    if kind == "O":
        _check_objects(array, hint)
    if hint is None and kind == "f" and array.size and float(array.max()) >= 2**63:
        # Integers on both sides of 2^63 have no common dtype for NumPy but float64.
        objects = np.asarray(values, dtype=object)
        if all(isinstance(item, int) for item in objects.flat):
            return _exact_integers(objects, DType.uint64)
    if hint is None or hint is DType.string:
        return array
    if hint in (DType.int64, DType.uint64) and kind in "fO":
        return _exact_integers(np.asarray(values, dtype=object), hint)
    if kind == "O" and all(isinstance(item, int | float) for item in array.flat):
        try:
            array = array.astype(np.float64)
        except OverflowError:
            raise InputError(f"an integer is too large for {hint}") from None
    if hint in (DType.complex64, DType.complex128) and array.dtype.kind != "O":
        with np.errstate(over="ignore"):
            converted = array.astype(hint.numpy)
        if (np.isfinite(converted) != np.isfinite(array)).any():
            raise InputError(f"a value does not fit {hint}")
        return converted
    return array


def _has_masked_values(values: Any, depth: int = 0) -> bool:
    """NumPy drops the masks of a list's arrays. A list that starts with a number holds no arrays."""
    if not isinstance(values, list | tuple):
        return isinstance(values, np.ma.MaskedArray) and bool(np.ma.is_masked(values))
    is_nested = depth < _MOST_AXES and bool(values) and not isinstance(values[0], int | float | str)
    return is_nested and any(_has_masked_values(item, depth + 1) for item in values)


def _check_objects(objects: NDArray[Any], hint: DType | None) -> None:
    """Names the item that kept NumPy from finding a dtype."""
    for item in objects.flat:
        if not isinstance(item, int | float | complex | str | bytes | np.generic):
            raise InputError(f"expected numbers or strings in the list, got {type(item).__name__}")
        if hint is None and isinstance(item, int) and not -(2**63) <= item < 2**64:
            raise InputError("an integer does not fit 64 bits")


def _exact_integers(objects: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """NumPy makes float64 of a list that mixes large integers with others, which would round them."""
    try:
        integers = np.array([int(item) for item in objects.flat], dtype.numpy).reshape(objects.shape)
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"a value does not fit {dtype}: {error}") from None
    fractional = objects[integers.astype(object) != objects]
    if fractional.size:
        raise InputError(f"the value {fractional[0]} does not fit {dtype}")
    return integers
