import array
import copy
import gc
import pickle
import subprocess
import sys
import weakref

import ml_dtypes
import numpy as np
import onnx
import pytest
from support.dtypes import NUMERIC, assert_identical, random_array

import sardonyx as sx

VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, ::-2],
    "broadcast": lambda x: np.broadcast_to(x[:1], (4, 5)),
    "scalar": lambda x: x[1, 2, ...],
    "empty": lambda x: x[:0],
}


def test_the_dtypes_are_those_of_onnx():
    assert {dtype.onnx for dtype in sx.DType} >= set(onnx.TensorProto.DataType.values()) - {0}
    for dtype in sx.DType:
        assert getattr(sx, str(dtype)) is dtype
        assert onnx.helper.tensor_dtype_to_np_dtype(dtype.onnx) == dtype.numpy
        for spelling in dtype, dtype.name, dtype.numpy, dtype.numpy.type:
            assert sx.DType(spelling) is dtype
            assert dtype == spelling
        assert pickle.loads(pickle.dumps(dtype)) is dtype
    assert sx.float32 != np.float64
    assert sx.DType(np.dtype(">i4")) is sx.int32


@pytest.mark.parametrize(
    "name", ["float", "Float32", 1, None, np.longdouble, np.floating, list, [], np.dtype("M8")]
)
def test_what_is_not_a_dtype_is_refused(name):
    with pytest.raises(sx.InputError, match="expected a dtype"):
        sx.DType(name)


@pytest.mark.parametrize("dtype", NUMERIC)
def test_arrays_are_shared_in_any_layout(dtype):
    for view in VIEWS.values():
        x = view(random_array(dtype))
        tensor = sx.Tensor(x)
        assert (tensor.dtype, tensor.shape, tensor.target) == (dtype, x.shape, "cpu")
        for back in tensor.numpy(), np.asarray(tensor), sx.Tensor(tensor).numpy():
            assert_identical(back, x)
            assert np.shares_memory(back, x) or x.size == 0
            assert back.flags.writeable == x.flags.writeable


@pytest.mark.parametrize(
    "x",
    [
        np.arange(6, dtype=">f4").reshape(2, 3).T,
        np.frombuffer(bytes(range(33)), np.int64, offset=1),
        np.array([(1, 2.5), (3, 4.5)], "u1,f4")["f1"],
        np.array([(1, 2j), (3, 4j)], "f4,c8")["f1"],
        np.arange(3, dtype=np.longlong),
    ],
    ids=["big-endian", "misaligned", "field", "half-step", "longlong"],
)
def test_awkward_layouts_keep_their_values(x):
    back = sx.Tensor(x).numpy()
    assert back.dtype == x.dtype.newbyteorder("=")
    assert back.flags.aligned
    np.testing.assert_array_equal(back, x)


@pytest.mark.parametrize("kind", [object, str, np.dtypes.StringDType(), bytes])
def test_every_kind_of_string_array_comes_back_as_str(kind):
    back = sx.Tensor(np.array([["a", ""], ["bc", "a"]], kind).T).numpy()
    assert_identical(back, np.array([["a", "bc"], ["", "a"]], object))


def test_bytes_that_are_not_utf8_survive():
    tensor = sx.Tensor([b"\xff\0", "é"])
    assert list(sx.Tensor(tensor.numpy()).to_proto().string_data) == [b"\xff\0", "é".encode()]


@pytest.mark.parametrize(
    ("data", "dtype", "want"),
    [
        (3, None, np.int64(3)),
        (np.float16(3), None, np.float16(3)),
        ([[1.5], [2]], None, np.array([[1.5], [2]])),
        ([True, False], "float16", np.float16([1, 0])),
        ((1.0, 255), "uint8", np.uint8([1, 255])),
        ([1, 2**64 - 1], "uint64", np.uint64([1, 2**64 - 1])),
        ([1, 2**64 - 1], None, np.uint64([1, 2**64 - 1])),
        ([2**60 + 1, 1.0], "int64", np.int64([2**60 + 1, 1])),
        (10**30, "float32", np.float32(1e30)),
        ([0.1, -np.inf], "bfloat16", np.array([0.1, -np.inf], ml_dtypes.bfloat16)),
        ([-8, 7], "int4", np.array([-8, 7], ml_dtypes.int4)),
        ([[], []], "int8", np.zeros((2, 0), np.int8)),
        ([], "string", np.array([], object)),
        ("ab\0", None, np.array("ab\0", object)),
        ([1, 2], "complex64", np.complex64([1, 2])),
        (np.array([1.5, 300]), "float16", np.float16([1.5, 300])),
        (b"ab", None, np.uint8([97, 98])),
        ([sx.Tensor([1, 2]), sx.Tensor([3, 4])], "int8", np.int8([[1, 2], [3, 4]])),
    ],
)
def test_values_take_the_dtype(data, dtype, want):
    assert_identical(sx.Tensor(data, dtype), want)


@pytest.mark.parametrize(
    ("data", "dtype", "message"),
    [
        ([[1, 2], [3]], None, "ragged"),
        ([1, "a"], None, "str or bytes, got int"),
        ([1, None], None, "NoneType"),
        (None, None, "expected an array.* got NoneType"),
        ({1: 2}, None, "got dict"),
        (2**64, None, "does not fit 64 bits"),
        ([1, 2**63 + 1], "int64", "does not fit int64"),
        ([2.0**63], "int64", "does not fit int64"),
        ([256], "uint8", "256 does not fit uint8"),
        ([-1], "uint64", "-1 does not fit uint64"),
        ([8], "int4", "8 does not fit int4"),
        ([1.5], "int32", "1.5 does not fit int32"),
        ([1.5], "int64", "1.5 does not fit int64"),
        ([np.nan], "int8", "does not fit int8"),
        ([2], "bool", "2 does not fit bool"),
        ([1e5], "float16", "does not fit float16"),
        ([7], "float4_e2m1fn", "does not fit float4"),
        ([-1], "float8_e8m0fnu", "does not fit float8"),
        ([1e300j], "complex64", "does not fit complex64"),
        ([1j], "float32", "float32, got complex128"),
        (np.array([1j]), "float32", "imaginary"),
        (["1"], "int64", "int64, got string"),
        (b"abcd", "float32", "frombuffer"),
        (["\ud800"], None, "not valid Unicode"),
        (np.zeros(2, "M8[s]"), None, "datetime64"),
        (np.zeros(2, "f4,f4"), None, "element types"),
        (np.ma.array([1, 2], mask=[0, 1]), None, "masked"),
        ([[[3, 4], np.ma.array([1, 2], mask=[0, 1])]], None, "masked"),
        (np.array([1.0, 2.0], object), "float32", "astype"),
    ],
)
def test_lossy_or_impossible_data_is_refused(data, dtype, message):
    with pytest.raises(sx.InputError, match=message):
        sx.Tensor(data, dtype)


def test_too_many_axes_are_refused():
    with pytest.raises(sx.UnsupportedError, match="at most 32 axes"):
        sx.Tensor(np.zeros((1,) * 33))


@pytest.mark.parametrize(
    "hold",
    [
        sx.Tensor,
        lambda x: sx.Tensor(x).numpy(),
        lambda x: memoryview(sx.Tensor(x)),
        lambda x: sx.Tensor(x).bits(),
    ],
)
def test_memory_lives_as_long_as_any_holder(hold):
    x = np.arange(1000, dtype=np.uint32)
    alive, holder = weakref.ref(x), hold(x)
    del x
    gc.collect()
    assert alive() is not None
    assert np.asarray(holder)[-1] == 999
    del holder
    assert alive() is None


@pytest.mark.parametrize("source", [sx.float32, sx.bfloat16])
def test_array_honours_dtype_and_copy(source):
    x = np.array([1.5, 2], source.numpy)
    tensor = sx.Tensor(x)
    assert np.shares_memory(np.array(tensor, copy=False), x)
    assert np.shares_memory(tensor.__array__(source.numpy, copy=False), x)
    assert not np.shares_memory(np.array(tensor), x)
    assert not np.shares_memory(tensor.__array__(copy=True), x)
    assert_identical(tensor.__array__(np.float64), np.array([1.5, 2]))
    with pytest.raises(ValueError, match="copy"):
        tensor.__array__(np.float64, copy=False)


def test_strings_cannot_become_an_array_without_a_copy():
    with pytest.raises(ValueError, match="without a copy"):
        np.array(sx.Tensor(["a"]), copy=False)


def test_the_buffer_protocol_shares_in_both_directions():
    values = array.array("h", [1, 2, 3, 4])
    view = memoryview(sx.Tensor(memoryview(values)[::2]))
    assert (view.format, view.shape, view.strides, view.readonly) == ("h", (2,), (4,), False)
    view[1] = 9
    assert values.tolist() == [1, 2, 9, 4]
    assert memoryview(sx.Tensor(b"ab")).readonly


@pytest.mark.parametrize("dtype", [sx.bfloat16, sx.float8_e5m2, sx.int4, sx.string])
def test_the_buffer_protocol_refuses_what_it_cannot_describe(dtype):
    with pytest.raises(BufferError, match=f"no format for {dtype}"):
        memoryview(sx.Tensor(random_array(dtype)))


@pytest.mark.parametrize("dtype", NUMERIC)
def test_bits_are_the_same_memory(dtype):
    x = random_array(dtype).T
    bits = sx.Tensor(x).bits().numpy()
    assert bits.dtype == f"u{min(x.itemsize, 8)}"
    assert bits.tobytes() == x.tobytes()
    assert np.shares_memory(bits, x)


@pytest.mark.parametrize("dtype", list(sx.DType))
def test_tensors_pickle(dtype):
    for view in VIEWS.values():
        x = view(random_array(dtype))
        for protocol in 2, 5:
            assert_identical(pickle.loads(pickle.dumps(sx.Tensor(x), protocol)), x)
        assert not np.shares_memory(copy.deepcopy(sx.Tensor(x)).numpy(), x)


def test_a_pickle_of_another_format_is_refused():
    restore, (version, *state) = sx.Tensor(1).__reduce__()
    with pytest.raises(sx.UnsupportedError, match="format 1, got format 2"):
        restore(version + 1, *state)


@pytest.mark.parametrize("dtype", list(sx.DType))
def test_tensors_go_to_a_target_and_back(dev, dtype):
    for view in VIEWS.values():
        x = view(random_array(dtype))
        there = sx.Tensor(x, target=dev)
        assert there.target.startswith(dev)
        assert_identical(there.to("CPU"), x)
        assert_identical(there.numpy(), x)
        assert pickle.loads(pickle.dumps(there)).target == there.target


def test_an_unknown_target_is_refused():
    with pytest.raises(sx.TargetError, match="got 'tpu'"):
        sx.Tensor(1).to("tpu")


def test_length_and_truth_are_those_of_arrays():
    assert len(sx.Tensor(np.zeros((3, 0)))) == 3
    assert sx.Tensor([1.0])
    assert not sx.Tensor(0, "bfloat16")
    with pytest.raises(ValueError, match="ambiguous"):
        bool(sx.Tensor([1, 2]))


@pytest.mark.parametrize(
    ("tensor", "text"),
    [
        (sx.Tensor(1.5, "bfloat16"), "Tensor(1.5, dtype=bfloat16)"),
        (sx.Tensor([[1, -2], [3, 4]], "int8"), "Tensor([[ 1, -2],\n        [ 3,  4]], dtype=int8)"),
        (sx.Tensor(["a"]), "Tensor(['a'], dtype=string)"),
        (sx.Tensor([[]], "int4"), "Tensor([], shape=(1, 0), dtype=int4)"),
        (
            sx.Tensor(np.broadcast_to(7, 2**40)),
            f"Tensor([7, 7, 7, ..., 7, 7, 7], shape=({2**40},), dtype=int64)",
        ),
    ],
    ids=range(5),
)
def test_repr(tensor, text):
    assert repr(tensor) == text


@pytest.mark.parametrize("dtype", list(sx.DType))
def test_every_dtype_prints(dtype):
    for view in VIEWS.values():
        x = view(random_array(dtype))
        assert repr(sx.Tensor(x)).endswith(f"dtype={dtype})")
        assert sx.Tensor(x)._repr_html_().count("<td>") == x.size


def test_html_is_bounded_and_escaped():
    page = sx.Tensor(np.full((20, 20, 20), "<script>" * 20, object))._repr_html_()
    assert "string[20, 20, 20]" in page
    assert "<th>19, 19</th>" in page
    assert "<script>" not in page
    assert page.count("<td>") == 11 * 11


def test_importing_loads_neither_torch_nor_pytest():
    script = """if True:
        import sys, sardonyx, sardonyx.torch
        assert not {"torch", "pytest"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_int_and_float_give_the_number_and_do_not_read_bytes_as_digits():
    assert (int(sx.Tensor(np.uint8(55))), float(sx.Tensor(np.int8([49])))) == (55, 49.0)
    assert (int(sx.Tensor(2**62 + 1)), float(sx.Tensor(1.5, "bfloat16"))) == (2**62 + 1, 1.5)
    with pytest.raises(TypeError, match=r"one number, got uint8\[3\]"):
        int(sx.Tensor(np.uint8([49, 50, 51])))
