"""Compare one model between two engines or two precisions, and find the first node that diverges."""

from .analysis import verify
from .report import Divergence, Report

__all__ = ["Divergence", "Report", "verify"]
