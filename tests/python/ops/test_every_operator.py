"""Rules that hold for all operators, checked on variations of the sweep's cases."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.cells import cells_by_operator, check_all, newest_cells, ordinary_cell, schema_of, single_nodes
from support.one_node import freeze

import sardonyx as sx
from sardonyx.testing import _matrix
from sardonyx.testing._matrix.dtypes import code, parse

pytestmark = pytest.mark.targets("cpu", "cuda*")

OPERATORS = list(cells_by_operator())


def some_cells(op_type):
    """The newest version in a wide and a narrow float and in the widest integer, where it has them."""
    wanted = {cell.dtype: cell for cell in reversed(newest_cells(op_type))}
    return list({ordinary_cell(op_type), *(wanted[d] for d in ("float16", "int64") if d in wanted)})


@pytest.mark.parametrize("op_type", OPERATORS)
def test_without_the_optimiser(target, op_type):
    check_all(
        some_cells(op_type), lambda case: case.check(target.run(case.model, case.feeds, optimize=False))
    )


@pytest.mark.parametrize("op_type", OPERATORS)
def test_with_constant_inputs(target, op_type):
    """The work is then done by constant folding."""
    check_all(
        some_cells(op_type), lambda case: case.check(target.run(case.model, freeze(case.model, case.feeds)))
    )


@pytest.mark.parametrize("op_type", OPERATORS)
def test_with_constant_weights_and_dynamic_shapes(target, op_type):
    def check(case):
        feeds = freeze(
            case.model, case.feeds, keep=[name for n in case.model.graph.node for name in n.input[:1]]
        )
        for value in case.model.graph.input:
            if value.type.HasField("tensor_type"):
                for dim in value.type.tensor_type.shape.dim:
                    dim.Clear()
        loaded = target.load(case.model)
        case.check(loaded.run(feeds))
        case.check(loaded.run(feeds))  # from the cached plan

    check_all(some_cells(op_type), check)


def has_axis(op_type):
    schema = schema_of(ordinary_cell(op_type))
    return bool({"axis", "axes"} & {*schema.attributes, *(formal.name for formal in schema.inputs)})


def change_axes(case, schema, change):
    """Replaces each axis that a node names by `change(axis, rank)`. Returns the nodes that name one."""
    changed, graph = [], case.model.graph
    for node in graph.node:
        # These count the axes of their output.
        counted = node.op_type in ("Unsqueeze", "OneHot", "ConcatFromSequence")
        rank = (case.expected[node.output[0]] if counted else case.feeds[node.input[0]]).ndim
        for attribute in node.attribute:
            if attribute.name == "axis":
                attribute.i = change(attribute.i, rank)
            elif attribute.name == "axes":
                attribute.ints[:] = [change(axis, rank) for axis in attribute.ints]
            changed += [node] * (attribute.name in ("axis", "axes"))
        for formal, name in zip(schema.inputs, node.input, strict=False):
            if name and formal.name in ("axis", "axes"):
                changed.append(node)
                if name in case.feeds:
                    case.feeds[name] = np.asarray(change(case.feeds[name], rank), case.feeds[name].dtype)
                for tensor in graph.initializer:
                    if tensor.name == name:
                        axes = numpy_helper.to_array(tensor)
                        tensor.CopyFrom(
                            numpy_helper.from_array(np.asarray(change(axes, rank), axes.dtype), name)
                        )
    return changed


@pytest.mark.parametrize("op_type", list(filter(has_axis, OPERATORS)))
def test_axes_count_from_either_end(target, op_type):
    cell = ordinary_cell(op_type)
    case = _matrix.build(cell)
    assert change_axes(case, schema_of(cell), lambda axis, rank: axis + rank - 2 * rank * (axis >= 0))
    case.check(target.run(case.model, case.feeds))


@pytest.mark.parametrize("beyond", [1, -1, 2**32], ids=["above", "below", "far"])
@pytest.mark.parametrize("op_type", list(filter(has_axis, OPERATORS)))
def test_an_axis_out_of_range_names_the_node(target, op_type, beyond):
    cell = ordinary_cell(op_type)
    case = _matrix.build(cell)
    changed = change_axes(case, schema_of(cell), lambda axis, rank: 0 * axis + beyond * (rank + 1))
    with pytest.raises(sx.Error, match="|".join(f"'{node.name}'" for node in changed)):
        target.run(case.model, case.feeds)


def forbidden_dtype(op_type):
    """One that the first input must not have. A near miss is the likeliest to slip through."""
    formals = schema_of(ordinary_cell(op_type)).inputs
    allowed = {str(parse(type)) for type in formals[0].types} if formals else set()
    if not any("(" not in name for name in allowed):
        return None
    return next((np.dtype(d) for d in ("float32", "int16", "bool", "complex64") if d not in allowed), None)


@pytest.mark.parametrize(
    "op_type", [op_type for op_type in OPERATORS if forbidden_dtype(op_type) is not None]
)
def test_a_forbidden_dtype_names_the_node(target, op_type):
    case, dtype = _matrix.build(ordinary_cell(op_type)), forbidden_dtype(op_type)
    node = next(node for node in case.model.graph.node if node.op_type == op_type)
    formals = schema_of(ordinary_cell(op_type)).inputs
    # All inputs of the same type variable change, or it would be their disagreement that is refused.
    alike = [
        n
        for i, n in enumerate(node.input)
        if formals[min(i, len(formals) - 1)].type_str == formals[0].type_str
    ]
    for value in case.model.graph.input:
        if value.name in alike:
            value.type.tensor_type.elem_type = code(dtype)
            case.feeds[value.name] = np.ones(case.feeds[value.name].shape, dtype)
    with pytest.raises(sx.Error, match=f"'{op_type}_"):
        target.run(case.model, case.feeds)


def with_an_empty_batch(op_type):
    """Nodes whose first axis is emptied, with the outputs that onnx's shape inference then says are empty."""
    for model, feeds in single_nodes(_matrix.build(ordinary_cell(op_type))):
        node = model.graph.node[0]
        first = feeds.get(node.input[0]) if node.input else None
        if not isinstance(first, np.ndarray) or not first.ndim:
            continue
        for value in model.graph.input:
            x, position = feeds[value.name], list(node.input).index(value.name)
            batched = (
                position in BATCHED_INPUTS[op_type] if op_type in BATCHED_INPUTS else x.ndim >= first.ndim
            )
            if batched and x.shape[:1] == first.shape[:1]:
                feeds[value.name] = x[:0]
                value.type.tensor_type.shape.dim[0].dim_value = 0
        try:
            inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.output
        except onnx.shape_inference.InferenceError:
            continue
        types = {value.name: value.type.tensor_type for value in inferred}
        dims = [dim for type in types.values() for dim in type.shape.dim]
        shapes = {name: tuple(dim.dim_value for dim in type.shape.dim) for name, type in types.items()}
        if all(dim.HasField("dim_value") for dim in dims) and all(0 in shape for shape in shapes.values()):
            dtypes = {name: helper.tensor_dtype_to_np_dtype(type.elem_type) for name, type in types.items()}
            yield model, feeds, {name: (dtypes[name], shapes[name]) for name in types}


# Elsewhere, the inputs with a batch axis are those of the first one's rank and length.
BATCHED_INPUTS = {
    "Attention": range(7),
    "Conv": [0],
    "ConvInteger": [0],
    "ConvTranspose": [0],
    "DeformConv": [0, 2, 4],
    "DequantizeLinear": range(3),
    "GRU": [0, 4, 5],
    "GroupedMatMul": [0, 2],
    "LSTM": [0, 4, 5, 6],
    "NegativeLogLikelihoodLoss": [0, 1],
    "QLinearConv": [0],
    "QuantizeLinear": range(3),
    "RNN": [0, 4, 5],
    "ReverseSequence": [0, 1],
    "RotaryEmbedding": range(4),
    "SoftmaxCrossEntropyLoss": [0, 1],
    "TensorScatter": range(3),
}


def test_an_empty_batch_gives_empty_outputs(target):
    failures, covered = [], set()
    for op_type in OPERATORS:
        for model, feeds, want in with_an_empty_batch(op_type):
            covered.add(op_type)
            try:
                got = {name: (y.dtype, y.shape) for name, y in target.run(model, feeds).items()}
            except sx.Error as error:
                got = error
            if got != want:
                failures.append(f"{model.graph.name}: expected {want}, got {got}")
    assert not failures, "\n".join(failures)
    assert len(covered) > 140
