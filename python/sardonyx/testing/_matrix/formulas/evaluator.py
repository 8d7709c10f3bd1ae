"""onnx's evaluator in float64, for the operators whose spec is little more than that code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from ..dtypes import Array, is_float, wide


def evaluate(op_type: str, inputs: Sequence[Array], **attributes: Any) -> Array:
    """Runs the operator's newest version: the evaluator seldom knows what older ones meant."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and most cells do without it

    feeds = {f"x{index}": wide(x) if is_float(x.dtype) else x for index, x in enumerate(inputs)}
    node = helper.make_node(op_type, list(feeds), ["y"], **attributes)
    outputs: Any = ReferenceEvaluator(node).run(None, feeds)
    return np.asarray(outputs[0])
