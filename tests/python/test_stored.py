"""What a release has written keeps opening. Each folder in stored/ is named for the commit that wrote it."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from sardonyx.testing._expectations import Expectation, read_expectations

STORED = Path(__file__).parent / "stored" / "6687d79"


@pytest.fixture
def pickled():
    return pickle.loads((STORED / "model_and_tensors.pickle").read_bytes())


def test_a_pickled_model(pickled):
    model, x = pickled["model"], pickled["x"]
    assert [str(value) for value in model.inputs + model.outputs] == [
        "x: float32[n, 32]",
        "y: float32[n, 40]",
    ]
    assert (model.target, model.threads, model.opsets) == ("cpu", 1, {"": 21})
    w, v = model.run({"x": x}, ["w", "v"]).values()
    assert (w.dtype.name, w.shape, v.dtype.name, v.shape) == ("float32", (32, 16), "bfloat16", (16, 40))
    for copy in (model, pickle.loads(pickle.dumps(model))):
        for want in (pickled["y"], x.astype(np.float64) @ w @ v.astype(np.float64)):
            np.testing.assert_allclose(copy(x), want, rtol=1e-5, atol=1e-4)


def test_pickled_tensors(pickled):
    assert [(tensor.dtype, tensor.target, tensor.numpy().tolist()) for tensor in pickled["tensors"]] == [
        (dtype, "cpu", [1, -2, 3]) for dtype in ("bfloat16", "float8_e4m3fn", "int4")
    ]


def test_an_expectations_file():
    reason = "The stored imaginary parts are rounding error."
    assert read_expectations(STORED / "expectations.toml") == [
        Expectation("test_dft_inverse", reason, targets=("cpu",), suite="onnx", outcome="wrong")
    ]
