"""Test ONNX engines and models over targets, opsets and dtypes. Importing this needs no pytest."""

from sardonyx.testing._compare import assert_close
from sardonyx.testing._parametrize import main, parameter, parametrize_class
from sardonyx.testing._targets import Target, enabled_targets, get_target
from sardonyx.testing._verify import Divergence, Report, verify

__all__ = [
    "Divergence",
    "Report",
    "Target",
    "assert_close",
    "enabled_targets",
    "get_target",
    "main",
    "parameter",
    "parametrize_class",
    "verify",
]
