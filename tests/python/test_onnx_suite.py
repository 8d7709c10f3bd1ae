"""The whole of onnx's backend suite, at its own tolerances, through `sardonyx.backend`."""

import functools
import os
import tempfile
import warnings

import numpy as np
import onnx.backend.test
import pytest
from onnx.backend.test.loader import load_model_tests

import sardonyx.backend

# Cases whose stored answer the spec does not fix, each with the reason. They must fail.
DRAWS = [f"test_bernoulli{kind}{form}" for kind in ("", "_double", "_seed") for form in ("", "_expanded")]
UNSPECIFIED = {
    **dict.fromkeys(DRAWS, "one draw of NumPy's generator; ops/test_random.py checks the distribution"),
    **dict.fromkeys(
        ["test_dft_inverse", "test_dft_inverse_opset19"],
        "it stores NumPy's rounding error, 1.9e-7, where the answer is 0; see test_inverse_transform",
    ),
    "test_loop16_seq_none": "the runner cannot compare scalars in a sequence; see test_loop_over_an_optional",
    "test_attention_4d_causal_fp16_expanded": "its Softmax rounds to float16 after every step",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts as padding what ceil_mode adds past the input; PyTorch and ONNX Runtime do not"
    ),
}

# The suite writes the light models' inputs under this folder.
os.environ.setdefault("ONNX_HOME", os.path.join(tempfile.gettempdir(), f"sardonyx-onnx-{os.getuid()}"))

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Its generators overflow and divide by zero on purpose.
    suite = onnx.backend.test.BackendTest(sardonyx.backend, __name__)
for name in UNSPECIFIED:
    suite.xfail(f"^{name}_(cpu|cuda)$")
cases = suite.test_cases
globals().update(cases)


def repeatedly(test):
    @functools.wraps(test)
    def run(self):
        for _ in range(10):
            test(self)

    return run


# A fresh draw now and then equals the stored one, but not ten times in a row.
for name in [f"{draw}_{device}" for draw in DRAWS for device in ("cpu", "cuda")]:
    setattr(
        cases["OnnxBackendNodeModelTest"], name, repeatedly(getattr(cases["OnnxBackendNodeModelTest"], name))
    )


def run_case(name):
    case = next(case for case in load_model_tests(kind="node") if case.name == name)
    inputs, outputs = case.data_sets[0]
    return inputs[0], sardonyx.backend.prepare(case.model).run(inputs)[0], outputs[0]


@pytest.mark.parametrize("name", ["test_dft_inverse", "test_dft_inverse_opset19"])
def test_inverse_transform(name):
    x, got, _ = run_case(name)
    np.testing.assert_allclose(got @ [1, 1j], np.fft.ifft(x.astype(np.float64) @ [1, 1j], axis=1), rtol=1e-5)


def test_loop_over_an_optional():
    _, got, want = run_case("test_loop16_seq_none")
    for item, expected in zip(got, want, strict=True):
        np.testing.assert_array_equal(item, expected, strict=True)
