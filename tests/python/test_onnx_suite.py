"""The whole of onnx's backend suite, at its own tolerances, through `sardonyx.backend`."""

import os
import tempfile
import warnings

import onnx.backend.test

import sardonyx.backend

# Cases whose stored answer the spec does not fix, each with the reason. They must fail.
UNSPECIFIED = {}

# The suite writes the light models' inputs under this folder.
os.environ.setdefault("ONNX_HOME", os.path.join(tempfile.gettempdir(), f"sardonyx-onnx-{os.getuid()}"))

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Its generators overflow and divide by zero on purpose.
    suite = onnx.backend.test.BackendTest(sardonyx.backend, __name__)
for name in UNSPECIFIED:
    suite.xfail(f"^{name}_(cpu|cuda)$")
globals().update(suite.test_cases)
