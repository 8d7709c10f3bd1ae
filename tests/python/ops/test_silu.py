"""x * sigmoid(x), as exporters spell SiLU out."""

import ml_dtypes
import numpy as np
import pytest
from support.text_models import text_model

import sardonyx as sx

pytestmark = pytest.mark.parametrize("product", ["Mul (x, s)", "Mul (s, x)"])


def silu(product, x, optimize=True):
    return sx.load(text_model(f"s = Sigmoid (x)  y = {product}", {"x": x}), optimize=optimize)(x)


def test_float32_has_the_bits_of_its_two_operators(product):
    x = np.concatenate([np.linspace(-110, 110, 4001), [np.inf, -np.inf, np.nan]]).astype(np.float32)
    np.testing.assert_array_equal(silu(product, x), silu(product, x, optimize=False))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_sixteen_bits_round_once(product, dtype):
    x = np.linspace(-12, 12, 999).astype(dtype)
    want = silu(product, x.astype(np.float32), optimize=False).astype(dtype)
    np.testing.assert_array_equal(silu(product, x).view(np.uint16), want.view(np.uint16))
