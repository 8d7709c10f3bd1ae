"""The sweep itself: it leaves nothing out, its models are valid, and its checks notice a wrong answer."""

import collections
import dataclasses
import pickle

import numpy as np
import onnx
import pytest
from support.cells import cells_by_operator, ordinary_cell, schema_of

from sardonyx.testing import _matrix
from sardonyx.testing._matrix.dtypes import STRING, convert, is_float, wide


def test_every_allowed_type_of_every_schema_has_a_cell():
    covered = collections.defaultdict(set)
    for cell in _matrix.cells():
        covered[cell.domain, cell.op_type, cell.version].update(cell.types)
    for schema in onnx.defs.get_all_schemas_with_history():
        key = (schema.domain, schema.name, schema.since_version)
        assert key in covered
        used = {formal.type_str for formal in schema.inputs + schema.outputs}
        constraints = [each for each in schema.type_constraints if each.type_param_str in used]
        assert covered[key] == {(c.type_param_str, t) for c in constraints for t in c.allowed_type_strs}, key


def test_ids_are_unique_and_readable():
    ids = {cell.id for cell in _matrix.cells()}
    assert len(ids) == len(_matrix.cells())
    assert {"Gather-13-bfloat16-int64", "ai.onnx.ml.ZipMap-1-seq(map(int64,float32))"} <= ids


def test_a_cell_builds_the_same_case_after_pickling():
    cell = ordinary_cell("Conv")
    first, second = _matrix.build(cell), _matrix.build(pickle.loads(pickle.dumps(cell)))
    assert first.model == second.model
    np.testing.assert_equal(first.feeds, second.feeds)


def test_an_operator_without_a_recipe_is_an_error():
    with pytest.raises(NotImplementedError, match="Unheard-"):
        _matrix.build(dataclasses.replace(ordinary_cell("Abs"), op_type="Unheard"))


def unused_parameters(cells):
    schema = schema_of(cells[0])
    # consumed_inputs was a hint about memory, and has no meaning to check.
    unused = {*schema.attributes, *(formal.name for formal in schema.inputs)} - {"consumed_inputs"}
    for cell in cells:
        for node in _matrix.build(cell).model.graph.node:
            unused -= {attribute.name for attribute in node.attribute}
            unused -= {formal.name for formal, name in zip(schema.inputs, node.input, strict=False) if name}
        if not unused:
            break
    return unused


# Probabilities for SVMClassifier are checked against scikit-learn instead.
LEFT_OUT = {"SVMClassifier": {"prob_a", "prob_b"}}


@pytest.mark.parametrize("op_type", cells_by_operator())
def test_each_version_is_valid_and_uses_every_attribute_and_input(op_type):
    versions = collections.defaultdict(list)
    for cell in cells_by_operator()[op_type]:
        versions[cell.version].append(cell)
    for version, cells in versions.items():
        assert unused_parameters(cells) == LEFT_OUT.get(op_type, set()), version
        if not schema_of(cells[0]).deprecated:
            cell = max(cells, key=lambda cell: cell.id.count("float32"))
            # onnx's own body for MeanVarianceNormalization fails its type inference.
            onnx.checker.check_model(_matrix.build(cell).model, op_type != "MeanVarianceNormalization")


def spoiled(value):
    if value is None or (isinstance(value, np.ndarray) and not value.size):
        return np.zeros(1)
    if isinstance(value, list):
        return [*value, np.zeros(1)]
    if value.dtype == STRING:
        return value + "1"
    return convert(2 * wide(value) + 1, value.dtype) if is_float(value.dtype) else ~value


@pytest.mark.parametrize("op_type", cells_by_operator())
def test_check_accepts_the_answer_and_notices_a_change_in_any_output(op_type):
    case = _matrix.build(ordinary_cell(op_type))
    case.check(case.expected)
    assert case.expected
    for name, value in case.expected.items():
        with pytest.raises(AssertionError):
            case.check(case.expected | {name: spoiled(value)})


@pytest.mark.parametrize(
    ("dtype", "error"), [("float64", 1e-13), ("float32", 1e-5), ("float16", 3e-3), ("bfloat16", 2e-2)]
)
def test_tolerance_is_tight(dtype, error):
    case = _matrix.build(next(cell for cell in _matrix.cells() if cell.id == f"Tanh-13-{dtype}"))
    assert all(is_float(y.dtype) for y in case.expected.values())
    with pytest.raises(AssertionError, match="elements are wrong"):
        case.check({name: convert(wide(y) * (1 + error), y.dtype) for name, y in case.expected.items()})
