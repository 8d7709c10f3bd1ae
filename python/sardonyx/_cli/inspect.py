"""`sardonyx inspect`: describe a model without reading its weights."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import onnx
import typer

from sardonyx._cli import options
from sardonyx._dtypes import DTYPES_BY_ONNX_CODE
from sardonyx._errors import UnsupportedError
from sardonyx._read.graph import opsets_of
from sardonyx._read.operators import canonical_domain, find_operator
from sardonyx._read.sources import open_model
from sardonyx._read.types import value_info


def inspect(model: options.ModelArgument, as_json: options.AsJson = False) -> None:
    """Show a model's inputs, outputs, operators and weights, and anything that cannot be run."""
    with open_model(model) as opened:
        report = _describe(opened.skeleton)
    if as_json:
        typer.echo(json.dumps(report, indent=1))
        return
    opsets = ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in report["opsets"].items())
    producer = report["producer"] or "an unnamed tool"
    sections = {
        "inputs": [f"{value['name']}: {value['type']}" for value in report["inputs"]],
        "outputs": [f"{value['name']}: {value['type']}" for value in report["outputs"]],
        f"weights ({report['weight_bytes'] / 1e6:.1f} MB)": [
            f"{n:,} {dtype}" for dtype, n in report["weights"].items()
        ],
        f"operators ({report['nodes']} nodes)": [f"{n:6} {name}" for name, n in report["operators"].items()],
        "metadata": [f"{key}: {value[:100]}" for key, value in report["metadata"].items()],
        "unsupported": [f"{name}: {reason}" for name, reason in report["unsupported"].items()],
    }
    typer.echo(f"{model}: IR {report['ir_version']}, opsets {opsets}, made by {producer}")
    for title, lines in sections.items():
        if lines:
            typer.echo("\n  ".join([title, *lines]))


def _bodies(body: Any) -> Iterator[Any]:
    """A graph or function, and every subgraph in it."""
    yield body
    for attribute in (attribute for node in body.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from _bodies(attribute.g)


def _describe(model: onnx.ModelProto) -> dict[str, Any]:
    local = {(canonical_domain(function.domain), function.name) for function in model.functions}
    operators: Counter[str] = Counter()
    weights: Counter[Any] = Counter()
    unsupported = {}
    for root in (model.graph, *model.functions):
        opsets = opsets_of(model) | (opsets_of(root) if isinstance(root, onnx.FunctionProto) else {})
        for body in _bodies(root):
            tensors = [a.t for node in body.node for a in node.attribute if a.HasField("t")]
            for tensor in (*getattr(body, "initializer", ()), *tensors):
                if tensor.data_type in DTYPES_BY_ONNX_CODE:
                    weights[DTYPES_BY_ONNX_CODE[tensor.data_type]] += math.prod(tensor.dims)
            for node in body.node:
                domain = canonical_domain(node.domain)
                name = f"{domain}.{node.op_type}" if domain else node.op_type
                operators[name] += 1
                try:
                    if (domain, node.op_type) not in local:
                        find_operator(domain, node.op_type, min(max(opsets.get(domain, 1), 1), 2**31 - 1))
                except UnsupportedError as error:
                    unsupported[name] = str(error)

    initialized = {tensor.name for tensor in model.graph.initializer}
    return {
        "ir_version": model.ir_version,
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "opsets": opsets_of(model),
        "inputs": [vars(value_info(value)) for value in model.graph.input if value.name not in initialized],
        "outputs": [vars(value_info(value)) for value in model.graph.output],
        "nodes": operators.total(),
        "operators": dict(operators.most_common()),
        "weights": dict(weights.most_common()),
        "weight_bytes": sum(count * dtype.bits // 8 for dtype, count in weights.items()),
        "metadata": {entry.key: entry.value for entry in model.metadata_props},
        "unsupported": unsupported,
    }
