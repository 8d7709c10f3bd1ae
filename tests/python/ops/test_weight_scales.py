"""Where few rows meet the codes themselves, extreme scales must give what dequantizing first would."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper
from support.text_models import text_model

import sardonyx as sx

pytestmark = pytest.mark.targets("cpu", "cuda", "cuda-sim")


def product(target, body, x, **weights):
    model = text_model(body, {"x": x})
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return sx.load(model, target=target)(x)


@pytest.mark.parametrize("rows", [1, 17])
@pytest.mark.parametrize(("number", "code", "scale"), [(1.2e30, 57344, 1e-6), (1e-41, 2.0**-16, 1e10)])
def test_float8_terms_neither_overflow_nor_vanish(target, rows, number, code, scale):
    x = np.full((rows, 8192), number, np.float32)
    codes = np.full((8192, 16), code).astype(ml_dtypes.float8_e5m2)
    got = product(
        target, "w = DequantizeLinear (q, s) y = MatMul (x, w)", x, q=codes, s=np.array(scale, np.float32)
    )
    np.testing.assert_allclose(got, float(x[0, 0]) * code * scale * 8192, rtol=8192 * 2.0**-24)


@pytest.mark.parametrize("rows", [1, 17])
@pytest.mark.parametrize("level", [0, 4])
def test_an_infinite_scale_on_a_zero_weight_is_nan(target, rows, level):
    scales = np.ones((16, 1), np.float32)
    scales[5] = np.inf
    attributes = f"K = 32, N = 16, bits = 4, block_size = 32, accuracy_level = {level}"
    body = f"y = com.microsoft.MatMulNBits <{attributes}> (x, q, s)"
    got = product(
        target, body, np.ones((rows, 32), np.float32), q=np.full((16, 1, 16), 0x98, np.uint8), s=scales
    )
    np.testing.assert_allclose(got, np.tile(np.where(np.arange(16) == 5, np.nan, 16), (rows, 1)), rtol=1e-6)
