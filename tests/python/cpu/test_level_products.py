"""MatMulBnb4, whose codes index a table of levels in registers."""

import numpy as np
import onnx
import pytest
from support.peers import codes, normal
from support.text_models import text_model

import sardonyx as sx


def bnb4(x, packed, scales, **attributes):
    listed = ", ".join(f"{name} = {value}" for name, value in attributes.items())
    model = text_model(f"y = com.microsoft.MatMulBnb4 <{listed}> (x, q, s)", {"x": x}, dynamic=True)
    model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (packed, scales), "qs"))
    return model


def weights_of(packed, scales, **attributes):
    """[K, N], by the lowering that gathers each level."""
    identity = np.eye(attributes["N"], dtype=np.float32)
    model = sx.load(bnb4(identity, packed, scales, transB=0, **attributes))
    assert "QuantizedMatMul" not in model.explain({"x": identity})
    return model(identity).T.astype(np.float64)


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize(
    ("depth", "block", "is_packed"),
    [(128, 64, True), (96, 64, True), (40, 16, True), (16, 256, True), (36, 16, False), (33, 16, False)],
)
def test_blocks_that_end_anywhere_in_a_row(isa, quant_type, depth, block, is_packed):
    count = depth * 69
    factor = codes(-(-count // 2)), normal(-(-count // block))
    attributes = {"K": depth, "N": 69, "block_size": block, "quant_type": quant_type}
    weights = weights_of(*factor, **attributes)
    model = sx.load(bnb4(normal(1, 1, depth), *factor, **attributes))
    for rows in (0, 1, 3, 40):
        x = normal(2, rows, depth)
        assert (np.abs(model(x) - x @ weights) <= 1e-5 * (np.abs(x) @ np.abs(weights))).all()
    assert ("QuantizedMatMul" in model.explain({"x": x})) == is_packed


@pytest.mark.parametrize("rows", [1, 17])
@pytest.mark.parametrize("element", [0, 1, 3e38, np.inf, np.nan])
def test_one_element_meets_each_level_alone(isa, rows, element):
    factor = (np.arange(256) // 8).astype(np.uint8), np.ones(32, np.float32)
    attributes = {"K": 16, "N": 32, "block_size": 16, "quant_type": 1}
    x = np.zeros((rows, 16), np.float32)
    x[:, 5] = element
    with np.errstate(invalid="ignore"):
        want = x[:, 5:6] * weights_of(*factor, **attributes)[5].astype(np.float32)
    np.testing.assert_array_equal(sx.load(bnb4(x, *factor, **attributes))(x), want)
