"""assert_close: what it accepts, and what its messages say."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest

from sardonyx.testing import assert_close
from sardonyx.testing._layout import StoredCase

f32, nan, inf = np.float32, np.nan, np.inf


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (f32([1.00001, 0]), f32([1, 1e-6])),
        (f32([nan, inf, -inf, -0.0]), f32([nan, inf, -inf, 0])),
        (np.float16([1.001]), np.float16([1])),
        (f32([1, 2]).astype(">f4"), f32([1, 2])),
        (f32([[0.1, 2]]), [[0.1, 2]]),
        (f32(0.1), 0.1),
        (np.zeros((0, 3), "int8"), np.zeros((0, 3), "int8")),
        (np.array(["é", "b"], object), np.array(["é".encode(), b"b"])),
        ([f32([1]), None, {"a": 1.0}], (f32([1]), None, {"a": 1.0})),
        (np.complex64([1 + 1j]), np.complex64([1 + 1.00001j])),
        (np.uint64([2**64 - 1]), np.uint64([2**64 - 1])),
    ],
)
def test_accepts(actual, expected):
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (f32([1]), np.float64([1]), "expected float64[1], got float32[1]"),
        (f32([1, 1]), f32([1]), "expected float32[1], got float32[2]"),
        (f32(1), f32([1]), "expected float32[1], got float32[]"),
        ([f32([1])], [f32([1])] * 2, "expected 2 items, got 1"),
        (f32([[1]]), [f32([1])], "expected a sequence, got a tensor"),
        (None, f32([1]), "expected a tensor, got None"),
        ({"a": 1}, {"b": 1}, "expected the keys ['b'], got ['a']"),
        ({"y": [f32(1), f32(2)]}, {"y": [f32(1), f32(3)]}, "'y'[1]: 1 of 1 elements"),
        (
            f32([[1, 2.5], [3.1, 4]]),
            f32([[1, 2], [3, 4]]),
            "worst at [0, 1]: expected 2.0, got 2.5, off by 0.5",
        ),
        (f32([1001, 0.5]), f32([1000, 0.25]), "worst at [1]"),
        (np.float16([1 + 8 / 1024]), np.float16([1]), "(8 ULPs)"),
        (f32([9, nan]), f32([1, 1]), "worst at [1]: expected 1.0, got nan"),
        (f32([1]), f32([nan]), "expected nan, got 1.0"),
        (f32([inf]), f32([-inf]), "expected -inf, got inf"),
        (f32([3e38]), f32([inf]), "expected inf, got 3e+38"),
        (np.int64([2**62 + 1]), np.int64([2**62]), "off by 1;"),
        (np.int64([-(2**63)]), np.int64([2**63 - 1]), "off by 1.84e+19"),
        (np.uint8([0]), np.uint8([255]), "off by 255"),
        (np.array([True]), np.array([False]), "expected False, got True"),
        (np.array(["a", "b"], object), np.array(["a", "c"], object), "first at [1]: expected 'c', got 'b'"),
        (np.array(["1"], object), [1], "expected int64[1], got string[1]"),
        (np.complex64([1 + 1j]), np.complex64([1 - 1j]), "off by 2"),
        (f32([1.125]).astype(ml_dtypes.float8_e4m3fn), f32([1]).astype(ml_dtypes.float8_e4m3fn), "(1 ULPs)"),
    ],
)
def test_refuses(actual, expected, message):
    with pytest.raises(AssertionError, match=re.escape(message)):
        assert_close(actual, expected)


@pytest.mark.dtypes("all")
def test_every_dtype_tells_one_from_zero_or_two(dtype):
    kind = object if dtype == "string" else np.dtype(dtype)
    one, other = (np.array([value]).astype(kind) for value in (1, 2 if "e8m0" in dtype else 0))
    assert_close(one, one.copy())
    with pytest.raises(AssertionError, match="1 of 1 elements"):
        assert_close(one, other)


def test_options():
    assert_close(f32([1.1]), f32([1]), rtol=0.2)
    assert_close(np.int32([5]), np.int32([4]), atol=1)
    assert_close(np.float16([0.1]), np.float64([0.1]), check_dtype=False)
    with pytest.raises(AssertionError, match=r"^logits: "):
        assert_close(f32([1.000001]), f32([1]), rtol=0, atol=0, name="logits")
    with pytest.raises(AssertionError, match="expected nan, got nan"):
        assert_close(f32([nan]), f32([nan]), equal_nan=False)
    with pytest.raises(ValueError, match="zero or more"):
        assert_close(1, 1, rtol=-1)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [("a\0", "a"), (np.array(["1", "a"], object), [1, "a"]), (np.uint64([2**63 + 1, 1]), [2**63 + 500, 1])],
)
def test_python_values_are_compared_as_they_were_written(actual, expected):
    with pytest.raises(AssertionError):
        assert_close(actual, expected)


def test_a_stored_case_has_no_relative_tolerance_for_integers():
    case = StoredCase(onnx.ModelProto(), {}, {"token": np.int64([30522]), "score": np.float32([30522])})
    case.check([{"token": np.int64([30522]), "score": np.float32([30523])}])
    with pytest.raises(AssertionError, match="expected 30522, got 30523"):
        case.check([{"token": np.int64([30523]), "score": np.float32([30522])}])


@pytest.mark.parametrize("kind", [float, np.float64, f32])
def test_a_map_of_float32_values_has_their_tolerance(kind):
    zipped = [{"a": float(f32(0.3)), "b": float(f32(0.7))}]
    assert_close(zipped, [{"a": kind(0.300001), "b": kind(0.7)}])
    with pytest.raises(AssertionError, match=r"rtol=0\.0001"):
        assert_close(zipped, [{"a": kind(0.301), "b": kind(0.7)}])


def test_a_map_of_other_floats_has_that_of_float64():
    with pytest.raises(AssertionError, match="rtol=1e-07"):
        assert_close({"a": 0.5, "b": 0.7}, {"a": 0.500001, "b": 0.7})


def test_ragged_values():
    rows = [f32([1, 2]), f32([3])]
    assert_close(np.array(rows, object), rows)
    assert_close(np.array({"y": rows}), {"y": np.array(rows, object)})
    with pytest.raises(AssertionError, match=re.escape("[1]: 1 of 1 elements of float32[1] differ")):
        assert_close(np.array(rows, object), np.array([rows[0], f32([4])], object))
    for ragged in ([[1, 2], [3]], rows, np.array(rows, object)):
        for tensor in (f32([[1, 2], [3, 4]]), 1.0):
            with pytest.raises(AssertionError, match="expected a sequence, got a tensor"):
                assert_close(tensor, ragged)
