"""sx.argwhere."""

from typing import Any

from onnx import helper

from sardonyx._core import Tensor
from sardonyx._dtypes import DType, DTypeLike
from sardonyx._errors import InputError
from sardonyx._single_node import Node, run_node


def argwhere(x: Any, dtype: DTypeLike = "int64", target: str | None = None) -> Tensor:
    """The indices of the nonzero elements of `x`, a row for each, as `numpy.argwhere` gives them.

    `dtype` is int64 or int32. The work is done where `x` lies, unless `target` is given.
    """
    dtype, tensor = DType(dtype), Tensor(x)
    if dtype is not DType.int64 and dtype is not DType.int32:
        raise InputError(f"dtype must be int64 or int32, got {dtype}")
    if dtype is DType.int32 and max(tensor.shape, default=0) > 2**31:
        raise InputError(f"int32 cannot hold the indices of shape {tensor.shape}")
    attribute = helper.make_attribute("dtype", dtype.onnx).SerializeToString()
    result: Tensor = run_node(Node("sardonyx", "ArgWhere", 1, (attribute,), 1), [tensor], target)[0]
    return result
