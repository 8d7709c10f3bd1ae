import numpy as np
import pytest
from support.dtypes import NUMERIC, assert_identical, random_array

import sardonyx as sx

SHAPES = [
    *[(1,), (100,), (1, 1), (5, 3), (32, 64), (128, 65), (200, 500), (6, 5, 3), (1, 1, 1)],
    *[(1, 1, 1, 1), (6, 4, 5, 3), (1, 1, 1, 1, 1), (6, 4, 5, 3, 7)],
    *[(), (0,), (3, 0, 2)],
]


@pytest.mark.parametrize("index", ["int32", "int64"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_argwhere_equals_numpy(dev, shape, index):
    random = np.random.default_rng(0)
    for density in 0, 0.02, 0.5, 1:
        x = np.where(random.random(shape) < density, random.uniform(-2, -1, shape), 0).astype(np.float32)
        got = sx.argwhere(x, dtype=index, target=dev)
        assert got.target.startswith(dev)
        assert_identical(got, np.argwhere(x).astype(index))


@pytest.mark.parametrize("dtype", list(sx.DType))
def test_every_dtype_in_a_strided_view(dev, dtype):
    x = random_array(dtype, (9, 40))
    x[::2, ::3] = "" if dtype == "string" else 0
    x = x.T[::-1]
    with np.errstate(invalid="ignore"):
        want = np.argwhere(x.astype(complex) if dtype in NUMERIC else x)
    assert_identical(sx.argwhere(x, target=dev), want)


def test_negative_zero_is_zero_and_nan_is_not(dev):
    assert sx.argwhere([-0.0, np.nan, 5e-324, 0.0], target=dev).numpy().tolist() == [[1], [2]]


@pytest.mark.parametrize("density", [0.001, 0.3, 1])
@pytest.mark.parametrize("shape", [(300_007,), (37, 211, 63)], ids=str)
def test_a_tensor_that_several_threads_share(shape, density):
    x = np.random.default_rng(0).random(shape) < density
    assert_identical(sx.argwhere(x), np.argwhere(x))


def test_indices_that_cannot_be_had_are_refused():
    with pytest.raises(sx.InputError, match="int64 or int32, got float32"):
        sx.argwhere([1], dtype="float32")
    with pytest.raises(sx.InputError, match="int32 cannot hold"):
        sx.argwhere(np.broadcast_to(False, 2**31 + 1), dtype="int32")
