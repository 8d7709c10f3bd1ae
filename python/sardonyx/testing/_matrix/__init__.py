"""The sweep over every operator, version and allowed dtype of the installed onnx.

`cells()` lists what the schemas allow, and `build(cell)` makes a model, its feeds and the right answer.
The answers come from NumPy and onnx's evaluator, never from the engine under test.
"""

from . import recipes as recipes  # importing them fills the registry
from .builder import MatrixCase
from .registry import Cell, build, cells

__all__ = ["Cell", "MatrixCase", "build", "cells"]
