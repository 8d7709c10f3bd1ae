"""Picks cells of the sweep, and takes their models apart."""

import collections
import functools

import onnx
import pytest
from onnx import helper

from sardonyx.testing import _matrix


@functools.cache
def cells_by_operator():
    found = collections.defaultdict(list)
    for cell in _matrix.cells():
        found[cell.op_type].append(cell)
    return dict(found)


def schema_of(cell):
    return onnx.defs.get_schema(cell.op_type, cell.version, cell.domain)


def newest_cells(op_type):
    cells = cells_by_operator()[op_type]
    return [cell for cell in cells if cell.version == cells[-1].version]


def ordinary_cell(op_type):
    """The newest version, with as much float32 as it allows."""
    return max(newest_cells(op_type), key=lambda cell: cell.id.count("-float32"))


def single_nodes(case):
    """Each node of a case as a model of its own, with its feeds."""
    for node in case.model.graph.node:
        graph = case.model.graph
        inputs = [value for value in graph.input if value.name in node.input]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        constants = [tensor for tensor in graph.initializer if tensor.name in node.input]
        model = helper.make_model(
            helper.make_graph([node], node.name, inputs, outputs, constants),
            opset_imports=case.model.opset_import,
            ir_version=case.model.ir_version,
        )
        yield model, {value.name: case.feeds[value.name] for value in inputs}


def check_all(cells, check):
    """Fails with every cell that fails: which versions and dtypes do is the best clue to why."""
    failures = []
    for cell in cells:
        try:
            check(_matrix.build(cell))
        except Exception as error:
            failures.append(f"{cell.id}: {type(error).__name__}: {error}")
    if failures:
        pytest.fail(f"{len(failures)} of {len(cells)} cells fail:\n" + "\n".join(failures), pytrace=False)
