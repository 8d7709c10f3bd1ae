"""Compare a model between two engines or precisions, or with its original, and find where they diverge."""

from sardonyx.testing._verify.api import verify
from sardonyx.testing._verify.findings import Divergence
from sardonyx.testing._verify.report import Report

__all__ = ["Divergence", "Report", "verify"]
