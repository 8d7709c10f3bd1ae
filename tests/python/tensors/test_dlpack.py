import ctypes
import time
import weakref

import numpy as np
import pytest
from support.dtypes import NUMERIC, assert_identical, random_array

import sardonyx as sx

IN_NUMPY = [dtype for dtype in NUMERIC if dtype.numpy.type.__module__ == "numpy"]
VERSION = (1, 1)


class Producer:
    """Offers nothing but DLPack."""

    def __init__(self, data):
        self.__dlpack__ = data.__dlpack__
        self.__dlpack_device__ = data.__dlpack_device__


class OldProducer:
    def __init__(self, data):
        self.data = data

    def __dlpack__(self, stream=None):
        return self.data.__dlpack__()


class Versioned(ctypes.Structure):
    """The start of DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.CFUNCTYPE(None, ctypes.c_void_p)),
        ("flags", ctypes.c_uint64),
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )


def python_function(name, result):
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


def capsule_of(data, /, **changes):
    capsule = sx.Tensor(data).__dlpack__(max_version=VERSION)
    address = python_function("PyCapsule_GetPointer", ctypes.c_void_p)(capsule, b"dltensor_versioned")
    header = Versioned.from_address(address)
    for field, value in changes.items():
        setattr(header, field, value)
    return capsule, header


@pytest.mark.parametrize("dtype", IN_NUMPY)
def test_numpy_shares_in_both_directions(dtype):
    whole = random_array(dtype)
    for x in whole, whole.T[1:], whole[0, 0, ...], whole[:0]:
        for back in np.from_dlpack(sx.Tensor(x)), sx.Tensor(Producer(x)), sx.Tensor(OldProducer(x)):
            assert_identical(back, x)
            assert np.shares_memory(np.asarray(back), x) or x.size == 0


@pytest.mark.parametrize("dtype", NUMERIC)
def test_every_numeric_dtype_makes_the_round_trip(dtype):
    x = random_array(dtype).T
    back = sx.Tensor(Producer(sx.Tensor(x))).numpy()
    assert_identical(back, x)
    assert np.shares_memory(back, x)


def test_packed_sub_byte_elements_are_unpacked():
    capsule, _ = capsule_of(np.uint8([0x21, 0xF3, 0]), code=0, bits=4)
    assert sx.Tensor(capsule).numpy().tolist() == [1, 2, 3]


def test_misaligned_memory_is_copied():
    x = np.arange(12, dtype=np.uint8)
    capsule, _ = capsule_of(x.view(np.uint32)[:2], data=x.ctypes.data + 1)
    back = sx.Tensor(capsule).numpy()
    assert back.flags.aligned
    assert back.tobytes() == x[1:9].tobytes()


def test_read_only_memory_stays_so():
    x = np.frombuffer(bytes(8), np.int32)
    assert not np.from_dlpack(sx.Tensor(x)).flags.writeable
    assert not sx.Tensor(Producer(x)).numpy().flags.writeable
    # The old capsule has no flag for it.
    assert not np.shares_memory(sx.Tensor(sx.Tensor(x).__dlpack__()).numpy(), x)
    with pytest.raises(BufferError, match="copy is needed"):
        sx.Tensor(x).__dlpack__(copy=False)


def test_copy_is_honoured():
    x = np.arange(4)[::-1]
    for copy, shared in (True, False), (None, False), (False, True):
        back = np.from_dlpack(sx.Tensor(x), copy=copy)
        assert_identical(back, x)
        assert np.shares_memory(back, x) == shared


def test_a_tensor_on_any_target_exports_to_the_cpu(dev):
    x = random_array(sx.float32)
    assert_identical(np.from_dlpack(sx.Tensor(x, target=dev), device="cpu"), x)


@pytest.mark.parametrize(
    "hold",
    [
        lambda x: np.from_dlpack(sx.Tensor(x)),
        lambda x: sx.Tensor(Producer(x)),
        lambda x: sx.Tensor(OldProducer(x)),
        lambda x: sx.Tensor(x).__dlpack__(),
        lambda x: sx.Tensor(x).__dlpack__(max_version=VERSION),
    ],
)
def test_memory_is_released_with_its_last_holder(hold):
    x = np.arange(4)
    alive, holder = weakref.ref(x), hold(x)
    del x
    assert alive() is not None
    del holder
    assert alive() is None


def test_a_consumer_may_release_memory_without_the_gil():
    x = np.arange(4)
    alive, (capsule, header) = weakref.ref(x), capsule_of(x)
    del x
    python_function("PyCapsule_SetName", ctypes.c_int)(capsule, b"used_dltensor_versioned")
    header.deleter(ctypes.addressof(header))  # ctypes releases the GIL for this call
    time.sleep(0)
    assert alive() is None


def test_a_capsule_is_consumed_once():
    capsule, _ = capsule_of([1, 2])
    sx.Tensor(capsule)
    with pytest.raises(sx.InputError, match="unused DLPack capsule"):
        sx.Tensor(capsule)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": (2, 0)}, "version 1, got 2"),
        ({"lanes": 4}, "4 lanes"),
        ({"code": 3}, "type code 3"),
        ({"device_type": 8}, "device type 8"),
        ({"data": None}, "no data"),
    ],
)
def test_a_foreign_capsule_that_cannot_be_read_is_refused(changes, message):
    with pytest.raises(sx.InputError, match=message):
        sx.Tensor(capsule_of([1, 2], **changes)[0])


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (sx.string, {"max_version": VERSION}, "strings"),
        (sx.int4, {}, "DLPack 1.1"),
        (sx.float32, {"dl_device": (8, 0)}, "device type 8"),
    ],
)
def test_an_impossible_export_is_a_buffer_error(dtype, options, message):
    with pytest.raises(BufferError, match=message):
        sx.Tensor(random_array(dtype)).__dlpack__(**options)
