"""Tensors to and from ONNX's TensorProto."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from sardonyx._core import Tensor, element_count, tensor_from_raw_data
from sardonyx._dtypes import DTYPES_BY_ONNX_CODE, DType
from sardonyx._errors import ModelError, UnsupportedError

# The field that holds a dtype's elements when raw_data does not. All others use int32_data.
_FIELDS = {
    DType.float32: ("float_data", np.float32),
    DType.complex64: ("float_data", np.float32),
    DType.float64: ("double_data", np.float64),
    DType.complex128: ("double_data", np.float64),
    DType.int64: ("int64_data", np.int64),
    DType.uint32: ("uint64_data", np.uint64),
    DType.uint64: ("uint64_data", np.uint64),
    DType.string: ("string_data", np.object_),
}


def tensor_from_proto(proto: TensorProto) -> Tensor:
    """Copies the elements out of whichever field holds them. External data must have been loaded."""
    try:
        raw_data = proto.raw_data
        if raw_data and not proto.HasField("segment"):
            return tensor_from_raw_data(proto.data_type, proto.dims[:], raw_data)
        return _from_typed_field(proto)
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"tensor {proto.name!r}: {error}" if proto.name else str(error)) from None


def tensor_to_proto(tensor: Tensor, name: str) -> TensorProto:
    proto = TensorProto(data_type=tensor.dtype.onnx, dims=tensor.shape, name=name or None)
    if tensor.dtype is DType.string:
        proto.string_data.extend(text.encode("utf-8", "surrogateescape") for text in tensor.numpy().flat)
    else:
        proto.raw_data = tensor.tobytes()
    return proto


def _from_typed_field(proto: TensorProto) -> Tensor:
    if proto.HasField("segment"):
        raise UnsupportedError("a tensor that is split into segments cannot be read")
    dims = proto.dims[:]
    dtype = DTYPES_BY_ONNX_CODE.get(proto.data_type)
    if dtype is None:
        raise ModelError(f"expected an ONNX element type from 1 to {len(DType)}, got {proto.data_type}")

    field, storage = _FIELDS.get(dtype, ("int32_data", np.int32))
    entries = getattr(proto, field)
    expected = _entry_count(dtype, element_count(dims))
    if len(entries) != expected:
        if entries:
            raise ModelError(f"{dtype}{dims} takes {expected} entries in {field}, got {len(entries)}")
        if proto.data_location == TensorProto.EXTERNAL:
            raise ModelError(
                f"{dtype}{dims} has no data here: it lies in an external file that is not loaded"
            )
        raise ModelError(f"{dtype}{dims} has no data: raw_data and {field} are both empty")

    if dtype is DType.string:
        return Tensor(np.array(entries[:], dtype=object).reshape(dims))
    values = np.array(entries, dtype=storage)
    if field == "int32_data" or dtype is DType.uint32:
        values = _narrowed(values, dtype, field)
    if dtype.bits == 6:
        return Tensor(values.view(dtype.numpy).reshape(dims))
    return tensor_from_raw_data(dtype.onnx, dims, values.tobytes())


def _entry_count(dtype: DType, elements: int) -> int:
    if dtype in (DType.complex64, DType.complex128):
        return 2 * elements
    # These are packed into a byte for each entry; the 6-bit floats are not.
    return (elements * dtype.bits + 7) // 8 if dtype.bits in (2, 4) else elements


def _narrowed(values: NDArray[Any], dtype: DType, field: str) -> NDArray[Any]:
    """Cuts entries down to the width of an element, or of a byte of packed ones."""
    if dtype is DType.bool:
        return values.astype(bool)
    bits = 8 if dtype.bits in (2, 4) else dtype.bits
    if dtype.bits >= 8 and dtype.numpy.kind in "iu":
        lowest, highest = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    else:
        # Some writers extend the sign of a bit pattern.
        lowest, highest = 0 if bits == 6 else -(2 ** (bits - 1)), 2**bits - 1
    outside = values[(values < lowest) | (values > highest)]
    if outside.size:
        raise ModelError(f"{field} of {dtype} must lie in [{lowest}, {highest}], got {outside[0]}")
    return values.astype(f"u{max(bits // 8, 1)}")
