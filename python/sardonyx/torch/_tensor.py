"""PyTorch tensors as NumPy sees them without ml_dtypes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sardonyx._core import Tensor
from sardonyx._dtypes import DType
from sardonyx._errors import InputError
from sardonyx._foreign import is_torch_tensor, plain_torch_tensor

if TYPE_CHECKING:
    import torch


class TorchTensor:
    """A PyTorch tensor whose arrays have NumPy's own dtypes: uint16 for bfloat16, uint8 for the float8 types.

    Nothing is read until it is asked for, and arrays share the tensor's memory wherever they can.
    """

    __module__ = "sardonyx.torch"

    def __init__(self, tensor: torch.Tensor) -> None:
        if not is_torch_tensor(tensor):
            raise InputError(f"expected a torch.Tensor, got {type(tensor).__name__}")
        self._is_paired = str(tensor.dtype) == "torch.float4_e2m1fn_x2"
        self._dtype = DType.float4_e2m1fn if self._is_paired else DType(tensor.dtype)
        self._tensor = tensor

    @property
    def dtype(self) -> DType:
        """The type of the tensor's elements, which is not always that of its arrays."""
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis. Both halves of a float4_e2m1fn_x2 count, along the last."""
        shape = tuple(self._tensor.shape)
        return (*shape[:-1], 2 * math.prod(shape[-1:])) if self._is_paired else shape

    def numpy(self) -> NDArray[Any]:
        """The elements, or their bits where NumPy has no such dtype."""
        tensor = self._on_host()
        return (tensor if self._dtype.numpy.type.__module__ == "numpy" else tensor.bits()).numpy()

    def tobytes(self) -> bytes:
        """The elements in row-major order, as ONNX's raw_data."""
        return self._on_host().tobytes()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and (self._tensor.is_conj() or self._tensor.is_neg() or not self._tensor.is_cpu):
            raise InputError(
                "a conjugate or negative view, or a tensor on a device, cannot be had without a copy"
            )
        if copy is False and self._is_paired:
            raise InputError("the pairs of a float4_e2m1fn_x2 cannot be had apart without a copy")
        return np.asarray(self.numpy(), dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> object:
        return plain_torch_tensor(self._tensor).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    def __repr__(self) -> str:
        return f"TorchTensor({self._dtype}{list(self.shape)}, device={str(self._tensor.device)!r})"

    def _on_host(self) -> Tensor:
        return Tensor(plain_torch_tensor(self._tensor).cpu())
