import ml_dtypes
import numpy as np
import onnx
import pytest
from support.dtypes import (
    FLOAT8,
    NARROW_FLOATS,
    REAL,
    WIDE_INTEGERS,
    assert_identical,
    every_code,
    random_array,
)

import sardonyx as sx

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")

NARROW = [dtype for dtype in REAL if dtype.bits <= 16]
WITH_MANTISSA = [dtype for dtype in NARROW_FLOATS if dtype != "float8_e8m0fnu"]
NAN, INF = float("nan"), float("inf")


def assert_same_values(got, want):
    """The same bits, but for those of NaNs."""
    got, want = np.asarray(got), np.asarray(want)
    assert got.dtype == want.dtype
    nans = np.isnan(want.astype(np.float64))
    np.testing.assert_array_equal(np.isnan(got.astype(np.float64)), nans)
    unsigned = f"u{got.itemsize}"
    np.testing.assert_array_equal(got.view(unsigned)[~nans], want.view(unsigned)[~nans])


def magnitudes(dtype):
    values = every_code(dtype).astype(np.float64)
    return np.unique(np.abs(values[np.isfinite(values)]))


def rounding_boundaries(dtype):
    """Float32 values on and beside each value of a format and each point halfway between two."""
    values = magnitudes(dtype)
    values = np.append(values, 2 * values[-1] - values[-2])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [1e-45, 3.4e38, INF]]).astype(np.float32)
    near = np.concatenate(
        [points, np.nextafter(points, np.float32(0)), np.nextafter(points, np.float32(INF))]
    )
    return np.concatenate([near, -near, np.float32([NAN] * (dtype.bits >= 8))])


@pytest.mark.parametrize("wide", [sx.float32, sx.float64])
@pytest.mark.parametrize("narrow", NARROW)
def test_every_code_widens_as_in_ml_dtypes(narrow, wide):
    codes = every_code(narrow)
    assert_same_values(sx.Tensor(codes).astype(wide), codes.astype(wide.numpy))


@pytest.mark.parametrize("narrow", WITH_MANTISSA)
def test_every_boundary_rounds_as_in_ml_dtypes(narrow):
    x = rounding_boundaries(narrow)
    assert_same_values(sx.Tensor(x).astype(narrow, saturate=False), x.astype(narrow.numpy))


@pytest.mark.parametrize("narrow", FLOAT8)
def test_every_boundary_saturates_as_in_onnx(narrow):
    x = rounding_boundaries(narrow)
    assert_same_values(sx.Tensor(x).astype(narrow), onnx.numpy_helper.saturate_cast(x, narrow.numpy))


@pytest.mark.heavy
@pytest.mark.parametrize("narrow", [sx.float16, sx.bfloat16, *FLOAT8, sx.float8_e8m0fnu])
def test_codes_and_boundaries_agree_with_pytorch(narrow):
    import torch

    codes = sx.Tensor(every_code(narrow))
    assert_same_values(codes.astype("float32"), torch.from_dlpack(codes).float().numpy())
    x = rounding_boundaries(narrow)
    # PyTorch's releases differ on what overflow gives, and it rounds float32's subnormals to 2^-126.
    x = x[np.abs(x) <= magnitudes(narrow)[-1]]
    x = x[x >= 2.0**-126] if narrow == "float8_e8m0fnu" else x
    want = sx.Tensor(torch.from_numpy(x).to(getattr(torch, narrow)))
    assert_same_values(sx.Tensor(x).astype(narrow, round_mode="nearest"), want)


@pytest.mark.parametrize("source", NARROW)
def test_every_code_of_a_narrow_type_converts_to_each_float(source):
    codes = every_code(source)
    exact = codes.astype(np.float32)
    for dtype in WITH_MANTISSA:
        kept = ~np.isnan(exact) | (dtype.bits >= 8)
        assert_same_values(
            sx.Tensor(codes[kept]).astype(dtype, saturate=False), exact[kept].astype(dtype.numpy)
        )


@pytest.mark.parametrize("source", [dtype for dtype in REAL if "float" not in dtype])
def test_integers_wrap_as_in_numpy(source):
    x = random_array(source, (1000,))
    wide = x.astype(np.uint64 if source == "uint64" else np.int64)
    for dtype in REAL:
        if "float" not in dtype or dtype.bits >= 32:
            assert_identical(sx.Tensor(x).astype(dtype), wide.astype(dtype.numpy))


@pytest.mark.parametrize("narrow", WITH_MANTISSA)
def test_float64_is_rounded_once(narrow):
    values = magnitudes(narrow)
    halfway = (values[1:] + values[:-1]) / 2
    assert_identical(sx.Tensor(np.nextafter(halfway, 0)).astype(narrow), values[:-1].astype(narrow.numpy))
    assert_identical(sx.Tensor(np.nextafter(halfway, INF)).astype(narrow), values[1:].astype(narrow.numpy))


@pytest.mark.parametrize(("source", "power"), [("int32", 30), ("uint32", 31), ("int64", 62), ("uint64", 63)])
def test_integers_are_rounded_once(source, power):
    halfway = 2**power + 2 ** (power - 8)
    got = sx.Tensor([halfway - 1, halfway, halfway + 1], source).astype("bfloat16")
    assert got.numpy().astype(float).tolist() == [2**power, 2**power, 2**power + 2 ** (power - 7)]


@pytest.mark.parametrize("round_mode", ["up", "down", "nearest"])
@pytest.mark.parametrize("wide", [np.float32, np.float64])
def test_powers_of_two_round_as_in_onnx(wide, round_mode):
    x = rounding_boundaries(sx.float8_e8m0fnu)
    x = x[np.isfinite(x) & (x >= 0)].astype(wide)
    x = np.concatenate([x, np.nextafter(x, wide(0))])
    got = sx.Tensor(x).astype("float8_e8m0fnu", round_mode=round_mode)
    assert_identical(got, onnx.numpy_helper.to_float8e8m0(x, True, round_mode))


@pytest.mark.parametrize(
    ("dtype", "options", "values", "want"),
    [
        ("float8_e8m0fnu", {}, [0, NAN, INF, 1e300, 1e-300], [2**-127, NAN, 2.0**127, 2.0**127, 2**-127]),
        ("float8_e8m0fnu", {"saturate": False, "round_mode": "nearest"}, [0, INF, 1e300, 1e-300], [NAN] * 4),
        ("float4_e2m1fn", {"saturate": False}, [NAN, INF, -INF, 7, -0.0], [6, 6, -6, 6, -0.0]),
        ("float6_e3m2fn", {}, [NAN, -INF], [28, -28]),
        ("float16", {}, [65519.999, 65520, -1e300], [65504, INF, -INF]),
        ("bool", {}, [0.0, -0.0, 1e-320, 0.5, 256, NAN], [0, 0, 1, 1, 1, 1]),
        ("int4", {}, [7.9, -8.9, 8, -9, NAN, INF], [7, -8, 0, 0, 0, 0]),
        ("uint8", {}, [255.9, 300, -1, NAN], [255, 44, 255, 0]),
        ("int32", {}, [-1.9, 1e10, -INF, NAN], [-1, 2**31 - 1, -(2**31), 0]),
        ("uint64", {}, [2.0**63, 2.0**64, -1, NAN], [2**63, 2**64 - 1, 0, 0]),
    ],
)
def test_special_values(dtype, options, values, want):
    want = np.array(want, sx.DType(dtype).numpy)
    assert_same_values(sx.Tensor(np.array(values, float)).astype(dtype, **options), want)


@pytest.mark.parametrize("dtype", WIDE_INTEGERS)
def test_floats_truncate_toward_zero(dtype):
    x = np.linspace(max(np.iinfo(dtype.numpy).min, -1e9), min(np.iinfo(dtype.numpy).max, 1e9), 999)
    assert_identical(sx.Tensor(x).astype(dtype), x.astype(dtype.numpy))


def test_a_large_strided_tensor_is_converted_whole():
    x = np.random.default_rng(0).standard_normal((1001, 517), np.float32)
    for view in x, x.T, x[::-1, ::3], np.broadcast_to(x[0], x.shape):
        assert_identical(sx.Tensor(view).astype("bfloat16"), view.astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize("dtype", list(sx.DType))
def test_astype_copies_even_to_the_same_dtype(dtype):
    x = random_array(dtype)
    got = sx.Tensor(x).astype(dtype, saturate=False).numpy()
    assert not np.shares_memory(got, x)
    (assert_same_values if dtype == "float8_e5m2" else assert_identical)(got, x)


@pytest.mark.parametrize("source", [sx.bfloat16, sx.int4, sx.float64, sx.complex64, sx.complex128])
@pytest.mark.parametrize("dtype", [sx.complex64, sx.complex128])
def test_numbers_become_complex(source, dtype):
    values = [1, -2, 3 + (2j if source.startswith("complex") else 0)]
    assert_identical(sx.Tensor(values, source).astype(dtype), np.array(values, dtype.numpy))


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool", "string"])
def test_the_imaginary_part_is_never_dropped(dtype):
    with pytest.raises(sx.InputError, match="imaginary"):
        sx.Tensor(np.array([1j])).astype(dtype)


def test_an_unknown_rounding_mode_is_refused():
    with pytest.raises(sx.InputError, match=r"round_mode must be one of .* got 'even'"):
        sx.Tensor(1.0).astype("float8_e8m0fnu", round_mode="even")


def test_strings_convert_to_and_from_numbers():
    assert sx.Tensor(["1.5", "-INF"]).astype("float16").numpy().tolist() == [1.5, -INF]
    assert sx.Tensor([2**62 + 1, -3]).astype("string").numpy().tolist() == [str(2**62 + 1), "-3"]


@pytest.mark.parametrize("narrow", NARROW_FLOATS)
def test_cast_gives_what_astype_gives(dev, narrow):
    x = sx.Tensor(rounding_boundaries(narrow))
    for saturate in True, False:
        want = x.astype(narrow, saturate=saturate)
        assert_same_values(sx.ops.Cast(x, to=narrow, saturate=saturate, opset=28, target=dev), want)
        assert_same_values(x.to(dev).astype(narrow, saturate=saturate), want)
