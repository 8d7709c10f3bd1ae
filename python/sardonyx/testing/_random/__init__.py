"""Random graphs, each with its float64 result and a bound on how far a right answer may lie from it."""

from .generator import draw, outline
from .shrinking import shrink

__all__ = ["draw", "outline", "shrink"]
