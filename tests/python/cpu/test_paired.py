"""Products by Winograd's identity, which any AVX2 machine can be told to use."""

import ml_dtypes
import numpy as np
import pytest
from support.one_node import freeze, one_node

import sardonyx as sx
from sardonyx.testing._matrix.formulas import windows

ROWS, DEPTH, COLUMNS = 101, 264, 259


@pytest.fixture(autouse=True)
def pairing(monkeypatch):
    monkeypatch.setenv("SARDONYX_ISA", "avx2")
    monkeypatch.setenv("SARDONYX_PAIRING", "1")
    if not sx.targets()[0].available:
        pytest.skip("this machine has no avx2")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def powers_of_ten(count, most):
    return 10 ** np.random.default_rng(count).uniform(-most, most, count).astype(np.float32)


def run(op_type, x, *weights, paired=True, threads=2, **attributes):
    model, feeds = one_node(op_type, [x, *weights], **attributes)
    feeds = freeze(model, feeds, keep=["x0"])
    loaded = sx.load(model, threads=threads)
    assert ("paired" in loaded.explain(feeds)) == paired
    return loaded(x)


def error_of(got, a, b):
    """The largest, as a share of the root of each result's summed squares of products."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    return np.max(np.abs(got - a @ b) / np.sqrt(a**2 @ b**2))


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(96, 256, 256), (ROWS, DEPTH, COLUMNS), (531, 1000, 300), (98, 3080, 271)]
)
def test_any_shape_has_the_same_bits_at_any_thread_count(rows, depth, columns):
    a, b = normal(rows, depth), normal(depth, columns)
    first, *others = (run("MatMul", a, b, threads=threads) for threads in (1, 2, 7))
    assert error_of(first, a, b) < 3e-5
    assert all(np.array_equal(first, other) for other in others)


UNEVEN = {
    "even": lambda a, b: (a, b),
    "rows": lambda a, b: (a * powers_of_ten(ROWS, 7)[:, None], b),
    "columns": lambda a, b: (a, b * powers_of_ten(COLUMNS, 7)),
    "features": lambda a, b: (a * powers_of_ten(DEPTH, 3), b / powers_of_ten(DEPTH, 3)[:, None]),
    "positive inputs": lambda a, b: (np.abs(a), b),
    "positive weights": lambda a, b: (a, np.abs(b)),
    "sparse inputs": lambda a, b: (np.maximum(a - 1, 0), b),
}


@pytest.mark.parametrize("uneven", UNEVEN)
def test_the_error_stays_near_a_plain_product_s(uneven, monkeypatch):
    a, b = UNEVEN[uneven](normal(ROWS, DEPTH), normal(DEPTH, COLUMNS))
    paired = run("MatMul", a, b)
    monkeypatch.setenv("SARDONYX_PAIRING", "0")
    assert error_of(paired, a, b) < 3 * error_of(run("MatMul", a, b, paired=False), a, b)


def test_outliers_cost_little_of_their_row_s_size():
    a, b = normal(ROWS, DEPTH), normal(DEPTH, COLUMNS)
    a[::2, :2] = 1e4  # a pair, whose own product is the worst case
    a[1::2, 9] = 1e4
    want = a.astype(np.float64) @ b
    assert np.max(np.abs(run("MatMul", a, b) - want) / want.std(axis=1, keepdims=True)) < 1e-5


def test_zeros_and_small_whole_numbers_are_exact():
    a, b = np.round(3 * normal(ROWS, DEPTH)), np.ceil(np.abs(3 * normal(DEPTH, COLUMNS)))
    b[::3] *= -1
    a[5] = b[7] = b[:, 11] = 0
    got = run("MatMul", a, b)
    np.testing.assert_array_equal(got, a.astype(np.float64) @ b)
    assert not np.signbit(got[got == 0]).any()


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30, 1e-30, 1e-42])
@pytest.mark.parametrize("whole_row", [False, True])
def test_an_extreme_row_gives_what_a_plain_product_does(value, whole_row, monkeypatch):
    a, b = normal(300, DEPTH), normal(DEPTH, COLUMNS)
    a[290] *= 0
    a[290, slice(None) if whole_row else 8] = value
    got = run("MatMul", a, b)
    monkeypatch.setenv("SARDONYX_PAIRING", "0")
    np.testing.assert_array_equal(got, run("MatMul", a, b, paired=False))


def changed(b, where, value):
    b[where] = value
    return b


UNSUITABLE = {
    "selection": lambda b: np.eye(*b.shape, dtype=np.float32),
    "triangular": np.triu,
    "one sparse column": lambda b: changed(b, (slice(20, None), 258), 0),
    "one vanishing column": lambda b: changed(b, (slice(None), 3), 1e-35),
    "one vanishing row": lambda b: changed(b, 3, 1e-35),
    "huge": lambda b: b * np.float32(1e25),
    "infinite": lambda b: changed(b, (3, 4), np.inf),
    "nan": lambda b: changed(b, (3, 4), np.nan),
    "zero": np.zeros_like,
}


@pytest.mark.parametrize("weights", UNSUITABLE)
def test_weights_that_are_not_dense_and_finite_take_the_plain_product(weights):
    a, b = normal(ROWS, DEPTH), UNSUITABLE[weights](normal(DEPTH, COLUMNS))
    want = a.astype(np.float64) @ b
    largest = np.abs(b[np.isfinite(b)]).max()
    np.testing.assert_allclose(run("MatMul", a, b, paired=False), want, atol=2e-5 * largest)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("transposed", [0, 1])
def test_gemm_in_each_dtype_and_layout(dtype, transposed):
    a, b, c = (normal(*shape).astype(dtype) for shape in [(ROWS, DEPTH), (DEPTH, COLUMNS), (ROWS, COLUMNS)])
    stored = [np.ascontiguousarray(x.T) if transposed else x for x in (a, b)]
    got = run("Gemm", *stored, c, transA=transposed, transB=transposed)
    want = a.astype(np.float64) @ b.astype(np.float64) + c.astype(np.float64)
    np.testing.assert_allclose(
        got.astype(np.float64), want, rtol=float(ml_dtypes.finfo(dtype).eps), atol=1e-4
    )


@pytest.mark.parametrize(
    ("channels", "taps", "window"),
    [(256, 1, {}), (264, 1, {"strides": [2, 2]}), (72, 2, {"strides": [2, 2], "pads": [1, 1, 1, 1]})],
)
def test_convolutions_that_are_one_product(channels, taps, window):
    x, w, bias = normal(2, channels, 15, 17), normal(COLUMNS, channels, taps, taps), normal(COLUMNS)
    want = windows.conv(x.astype(np.float64), w.astype(np.float64), **window) + bias[:, None, None]
    np.testing.assert_allclose(run("Conv", x, w, bias, **window), want, atol=2e-4)


def test_a_setting_that_is_not_a_flag_is_refused(monkeypatch):
    monkeypatch.setenv("SARDONYX_PAIRING", "yes")
    with pytest.raises(sx.TargetError, match="SARDONYX_PAIRING must be 0 or 1, got 'yes'"):
        run("MatMul", normal(ROWS, DEPTH), normal(DEPTH, COLUMNS))
