"""onnx's evaluator in float64, for the operators whose spec is little more than that code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from ..dtypes import Array, is_float, wide


def evaluate(
    op_type: str, inputs: Sequence[Array | None], outputs: int = 1, domain: str = "", **attributes: Any
) -> tuple[Array, ...]:
    """Runs the operator's newest version: the evaluator seldom knows what older ones meant."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and most cells do without it

    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    node = helper.make_node(op_type, names, [f"y{i}" for i in range(outputs)], domain=domain, **attributes)
    opsets = {"": onnx.defs.onnx_opset_version(), domain: onnx.defs.get_schema(op_type, domain).since_version}
    feeds = {
        n: wide(x) if is_float(x.dtype) else x for n, x in zip(names, inputs, strict=True) if x is not None
    }
    declared = [[helper.make_empty_tensor_value_info(name) for name in each] for each in (feeds, node.output)]
    graph = helper.make_graph([node], op_type, declared[0], declared[1])
    return tuple(ReferenceEvaluator(graph, opsets=opsets).run(None, feeds))  # type: ignore[arg-type]
