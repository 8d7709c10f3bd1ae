"""Groups of dtypes, and arrays that hold telling values of them."""

import numpy as np

import sardonyx as sx

NUMERIC = [dtype for dtype in sx.DType if dtype != "string"]
REAL = [dtype for dtype in NUMERIC if not dtype.startswith("complex")]
NARROW_FLOATS = [dtype for dtype in REAL if "float" in dtype and dtype.bits <= 16]
FLOAT8 = [sx.float8_e4m3fn, sx.float8_e4m3fnuz, sx.float8_e5m2, sx.float8_e5m2fnuz]
WIDE_INTEGERS = [dtype for dtype in REAL if "int" in dtype and dtype.bits >= 8]
TORCH_DTYPES = [
    *(sx.bfloat16, sx.bool, sx.complex64, sx.complex128, sx.float16, sx.float32, sx.float64),
    *FLOAT8,
    *WIDE_INTEGERS,
]


def every_code(dtype):
    """Each bit pattern of a dtype of 16 bits or fewer."""
    count = 2 if dtype == "bool" else 2**dtype.bits
    return np.arange(count).astype(f"u{dtype.numpy.itemsize}").view(dtype.numpy)


def random_array(dtype, shape=(3, 5)):
    """Random bits, so NaNs and subnormals too."""
    random, size = np.random.default_rng(0), int(np.prod(shape))
    if dtype == "string":
        texts = ["", "a", "zwölf", "<b>", "日本語", "nul\0inside"]
        return random.choice(np.array(texts, object), size).reshape(shape)
    if dtype.bits <= 16:
        return random.choice(every_code(dtype), size).reshape(shape)
    return random.integers(0, 256, size * dtype.bits // 8, np.uint8).view(dtype.numpy).reshape(shape)


def assert_identical(got, want):
    """The same dtype, shape and bits."""
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert got.tolist() == want.tolist() if want.dtype == object else got.tobytes() == want.tobytes()
