import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.dtypes import NUMERIC, assert_identical, random_array

import sardonyx as sx

SHAPES = [(), (0, 3), (1,), (3, 5), (2, 3, 7)]


@pytest.mark.parametrize("dtype", NUMERIC)
def test_raw_data_is_what_onnx_writes(dtype):
    for shape in SHAPES:
        x = random_array(dtype, shape).T
        proto = numpy_helper.from_array(x, "x")
        assert sx.Tensor(x).tobytes() == proto.raw_data
        assert sx.Tensor(x).to_proto("x") == proto
        assert_identical(sx.Tensor.from_proto(proto), x)


@pytest.mark.parametrize("dtype", list(sx.DType))
def test_typed_fields_are_read_as_onnx_reads_them(dtype):
    for shape in SHAPES:
        x = random_array(dtype, shape)
        with np.errstate(invalid="ignore"):
            proto = helper.make_tensor("x", dtype.onnx, shape, x.ravel())
            assert not proto.raw_data
            assert_identical(sx.Tensor.from_proto(proto), numpy_helper.to_array(proto))


def test_strings_are_written_to_string_data():
    x = random_array(sx.string).T
    assert sx.Tensor(x).to_proto("x") == numpy_helper.from_array(x, "x")
    with pytest.raises(sx.InputError, match="no raw bytes"):
        sx.Tensor(x).tobytes()


def test_bit_patterns_may_be_sign_extended():
    proto = TensorProto(data_type=TensorProto.FLOAT16, dims=[2], int32_data=[0xBC00, 0xBC00 - 0x10000])
    assert sx.Tensor.from_proto(proto).numpy().tolist() == [-1, -1]


def test_external_data_is_read_from_base_dir(tmp_path):
    x = np.arange(6, dtype=np.int16)
    (tmp_path / "weights").write_bytes(b"..." + x.tobytes() + b"...")
    proto = numpy_helper.from_array(x, "x")
    onnx.external_data_helper.set_external_data(proto, "weights", offset=3, length=x.nbytes)
    proto.ClearField("raw_data")
    assert_identical(sx.Tensor.from_proto(proto, tmp_path), x)
    assert not proto.raw_data
    with pytest.raises(sx.InputError, match="base_dir"):
        sx.Tensor.from_proto(proto)


@pytest.mark.parametrize(
    ("dtype", "dims", "fields", "message"),
    [
        ("float32", [2], {"raw_data": bytes(7)}, r"tensor 'w': float32\[2\] takes 8 bytes, got 7"),
        ("int4", [3], {"raw_data": bytes(3)}, "takes 2 bytes, got 3"),
        ("uint8", [2**40], {"raw_data": bytes(1)}, "got 1"),
        ("float32", [2], {"float_data": [1]}, "takes 2 entries in float_data, got 1"),
        ("complex64", [2], {"float_data": [1, 2]}, "takes 4 entries"),
        ("float32", [2], {}, "has no data"),
        ("float32", [2], {"int64_data": [1, 2]}, "has no data"),
        ("string", [], {}, "has no data"),
        ("string", [1], {"raw_data": b"12345678"}, "no form as raw bytes"),
        ("int8", [-1], {"int32_data": [1]}, "negative"),
        ("int8", [1], {"int32_data": [300]}, r"\[-128, 127\], got 300"),
        ("uint32", [1], {"uint64_data": [2**32]}, "got 4294967296"),
        ("float6_e2m3fn", [1], {"int32_data": [64]}, "got 64"),
        (None, [1], {"raw_data": b"1"}, "element type"),
        (None, [1], {}, "element type"),
    ],
)
def test_a_malformed_proto_is_refused(dtype, dims, fields, message):
    proto = TensorProto(name="w", data_type=dtype and sx.DType(dtype).onnx, dims=dims, **fields)
    with pytest.raises(sx.InputError, match=message):
        sx.Tensor.from_proto(proto)


def test_segments_are_unsupported():
    proto = numpy_helper.from_array(np.zeros(2))
    proto.segment.end = 1
    with pytest.raises(sx.UnsupportedError, match="segments"):
        sx.Tensor.from_proto(proto)
