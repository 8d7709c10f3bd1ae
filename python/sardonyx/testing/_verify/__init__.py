"""Compare one model between two engines or two precisions, and find the first node that diverges."""

from sardonyx.testing._verify.analysis import verify
from sardonyx.testing._verify.findings import Divergence
from sardonyx.testing._verify.report import Report

__all__ = ["Divergence", "Report", "verify"]
