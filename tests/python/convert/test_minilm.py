"""The hub's MiniLM, judged in ONNX Runtime on text that the converter did not see."""

import onnx
import pytest
from samples import catalog, real_data
from support.convertible import assert_standard, convert, error_of
from support.real_models import load

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(
    ("to", "tolerance", "size", "kernel"),
    [
        pytest.param("float16", 0.005, 0.52, "MatMul (float16 weights", marks=pytest.mark.large),
        ("int8", 0.07, 0.30, "int8["),
        pytest.param("int4", 0.25, 0.24, "QuantizedMatMul (4-bit", marks=pytest.mark.large),
    ],
)
def test_minilm(to, tolerance, size, kernel):
    path, unseen = catalog.model_path("minilm"), real_data.sentences("unseen", 8)
    result = convert(path, to, real_data.sentences("seen", 16, batch=2), tolerance)
    assert_standard(result.model, onnx.load(path))
    assert result.size_ratio <= size
    assert error_of(result.model, path, unseen, "onnxruntime") <= tolerance
    explanation = load(result.model).explain(unseen[0])
    assert any(kernel in line for line in explanation.splitlines() if "MatMul" in line and "[cpu]" in line)
    assert "[cpu] Attention" in explanation
