"""The methods of sx.Tensor that are written in Python. Importing this module adds them to the class."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto

from sardonyx import _core, _tensor_text
from sardonyx._core import Tensor
from sardonyx._dtypes import DType, DTypeLike
from sardonyx._errors import InputError, ModelError, UnsupportedError
from sardonyx._operator import operator_named
from sardonyx._proto import tensor_from_proto, tensor_to_proto
from sardonyx._read.sources import OpenModel
from sardonyx._read.weights import Weights

_PICKLE_VERSION = 1
_ROUND_MODES = ("up", "down", "nearest")  # in the order of the core's RoundMode
_COMPONENTS = {DType.complex64: DType.float32, DType.complex128: DType.float64}

Function = TypeVar("Function", bound=Callable[..., Any])


def _method(function: Function) -> Function:
    setattr(Tensor, function.__name__, function)
    function.__qualname__ = f"Tensor.{function.__name__}"
    return function


@_method
def astype(self: Tensor, dtype: DTypeLike, saturate: bool = True, round_mode: str = "up") -> Tensor:
    """A copy in another dtype, on the same target, by the rules of ONNX's Cast.

    `saturate` says whether a value past the range of an 8-bit float becomes its largest one, or else NaN
    or infinity. `round_mode` is for float8_e8m0fnu: "up", "down" or "nearest".
    """
    source, dtype = self.dtype, DType(dtype)
    if round_mode not in _ROUND_MODES:
        raise InputError(f"round_mode must be one of {_ROUND_MODES}, got {round_mode!r}")
    # Casting float8_e5m2 to itself still saturates its infinities.
    if source is dtype and source is not DType.float8_e5m2:
        return _core.copy_tensor(self)
    if source in _COMPONENTS or dtype in _COMPONENTS:
        return _to_complex(self, dtype)
    if self.target == "cpu" and source is not DType.string and dtype is not DType.string:
        return _core.convert_tensor(self, dtype.onnx, bool(saturate), _ROUND_MODES.index(round_mode))

    cast = operator_named("Cast")
    result: Tensor = cast(
        self, to=dtype, saturate=bool(saturate), round_mode=round_mode, opset=cast.newest_opset
    )
    return result


def _to_complex(tensor: Tensor, dtype: DType) -> Tensor:
    if dtype not in _COMPONENTS:
        raise InputError(
            f"converting {tensor.dtype} to {dtype} would lose the imaginary part. Use .numpy().real or abs()."
        )
    if tensor.dtype not in _COMPONENTS:
        tensor = tensor.astype(_COMPONENTS[dtype])
    with np.errstate(over="ignore", invalid="ignore"):
        return Tensor(tensor.numpy().astype(dtype.numpy, order="C"), target=tensor.target)


@_method
def to_proto(self: Tensor, name: str = "") -> TensorProto:
    """An `onnx.TensorProto` that holds a copy of the elements."""
    return tensor_to_proto(self, name)


def from_proto(proto: TensorProto, base_dir: str | os.PathLike[str] | None = None) -> Tensor:
    """Reads an `onnx.TensorProto`, whichever field holds its elements. External data needs `base_dir`."""
    if not isinstance(proto, TensorProto):
        raise InputError(f"expected an onnx.TensorProto, got {type(proto).__name__}")
    try:
        if proto.data_location == proto.EXTERNAL and not proto.raw_data:
            if base_dir is None:
                raise ValueError(f"tensor {proto.name!r} keeps its data in an external file. Pass base_dir.")
            with contextlib.ExitStack() as files:
                weights = Weights(OpenModel(ModelProto(), folder=Path(base_dir)), files, {})
                return _core.copy_tensor(weights.dense(proto).tensor())  # A constant is read-only.
        return tensor_from_proto(proto)
    except (ModelError, ValueError) as error:
        raise InputError(str(error)) from None


@_method
def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
    if self.target == "cpu" and self.dtype is not DType.string:
        return np.asarray(self.numpy(), dtype=dtype, copy=copy)
    if copy is False:
        raise InputError(f"a tensor of {self.dtype} on {self.target} cannot become an array without a copy")
    return np.asarray(self.numpy(), dtype=dtype)


@_method
def __len__(self: Tensor) -> int:
    if not self.shape:
        raise TypeError("a tensor without axes has no length")
    return self.shape[0]


@_method
def __bool__(self: Tensor) -> bool:
    return bool(self.numpy())


# Without these, int() and float() would read the tensor's bytes as digits.
@_method
def __int__(self: Tensor) -> int:
    return int(_only_number(self))


@_method
def __float__(self: Tensor) -> float:
    return float(_only_number(self))


def _only_number(tensor: Tensor) -> Any:
    if math.prod(tensor.shape) != 1 or tensor.dtype is DType.string:
        raise TypeError(f"expected a tensor of one number, got {tensor.dtype}{list(tensor.shape)}")
    return tensor.numpy().item()


@_method
def __reduce__(self: Tensor) -> tuple[Any, ...]:
    # NumPy pickles its own dtypes without a copy, out of band where the protocol allows.
    array = self.numpy()
    if array.dtype.type.__module__ != "numpy":
        array = array.view(f"u{array.itemsize}")
    return _unpickle, (_PICKLE_VERSION, array, self.dtype.value, self.target)


def _unpickle(version: int, *state: Any) -> Tensor:
    """Pickles refer to this function by its module and name."""
    if version != _PICKLE_VERSION:
        raise UnsupportedError(f"expected a tensor pickled in format {_PICKLE_VERSION}, got format {version}")
    array, name, target = state
    return Tensor(array if name == "string" else array.view(DType(name).numpy), target=target)


for _name, _function in {
    "from_proto": staticmethod(from_proto),
    "__repr__": _tensor_text.as_text,
    "_repr_html_": _tensor_text.as_html,
}.items():
    setattr(Tensor, _name, _function)
