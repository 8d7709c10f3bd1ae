"""Damaged copies of valid models either run or raise one of our errors. A crash or a hang fails the run."""

import os
import random

import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx.testing import _matrix

ROUNDS = int(os.environ.get("SARDONYX_MUTATIONS", "25"))  # For each operator.
NUMBERS = [
    0,
    1,
    -1,
    2,
    -2,
    3,
    7,
    64,
    -100,
    2**16,
    2**31 - 1,
    2**31,
    -(2**31),
    2**40,
    2**62,
    2**63 - 1,
    -(2**63),
]
REALS = [0.0, -1.0, 0.5, 1e-30, 1e9, 1e30, float("inf"), float("nan")]
CELLS = {}
for cell in _matrix.cells():
    CELLS.setdefault(cell.op_type, []).append(cell)


def mutate_attribute(rng, model, feeds):
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    if not attributes:
        return mutate_shape(rng, model, feeds)
    attribute = rng.choice(attributes)
    values = attribute.ints or attribute.floats or attribute.strings
    if not values:
        attribute.i, attribute.f, attribute.s = rng.choice(NUMBERS), rng.choice(REALS), attribute.s[1:]
    elif attribute.strings or rng.random() < 0.3:
        values.pop() if rng.random() < 0.5 else values.append(values[0])
    else:
        values[rng.randrange(len(values))] = rng.choice(NUMBERS if attribute.ints else REALS)
    return None


def mutate_wiring(rng, model, feeds):
    node = rng.choice(model.graph.node)
    if node.input and node.op_type != "Loop":  # Without its trip count it would not end either.
        node.input[rng.randrange(len(node.input))] = rng.choice(["", *node.input])


def change_an_array(rng, model, feeds, change):
    names = [name for name, value in feeds.items() if isinstance(value, np.ndarray)]
    chosen = rng.choice([*names, *model.graph.initializer, None])
    if isinstance(chosen, str):
        feeds[chosen] = change(feeds[chosen].copy())
    elif chosen is not None:
        chosen.CopyFrom(
            onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(chosen).copy()), chosen.name)
        )


def mutate_shape(rng, model, feeds):
    def change(array):
        shape = list(array.shape)
        place = rng.randint(0, len(shape))
        shape[place : place + rng.randint(0, 1)] = rng.choice([[], [0], [1], [2], [5]])
        return np.resize(array, shape) if array.size else array

    change_an_array(rng, model, feeds, change)


def mutate_element(rng, model, feeds):
    if b"Loop" in model.SerializeToString():  # A huge trip count is valid, and would not end.
        return

    def change(array):
        if array.size and array.dtype.kind in "iuf":
            with np.errstate(all="ignore"):
                value = np.array(rng.choice(REALS if array.dtype.kind == "f" else NUMBERS)).astype(
                    array.dtype
                )
            array.flat[rng.randrange(array.size)] = value
        return array

    change_an_array(rng, model, feeds, change)


def survives(source, feeds, **options):
    """Whether it ran, as opposed to being refused."""
    try:
        sx.load(source, threads=1, memory_limit=1 << 24, **options).run(feeds)
    except sx.Error as error:
        assert type(error) is not sx.Error, error  # The bare class is for the engine's own faults.
        return False
    return True


@pytest.mark.timeout(120 + ROUNDS)
@pytest.mark.parametrize("op_type", CELLS)
def test_damaged_operators(op_type):
    rng = random.Random(op_type)
    for round_number in range(ROUNDS):
        if round_number % 5 == 0:
            case = _matrix.build(rng.choice(CELLS[op_type]))
            assert survives(case.model, case.feeds)
        model, feeds = onnx.ModelProto.FromString(case.model.SerializeToString()), dict(case.feeds)
        for value in model.graph.input:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
        for _ in range(rng.randint(1, 2)):
            rng.choice([mutate_attribute, mutate_shape, mutate_element] * 2 + [mutate_wiring])(
                rng, model, feeds
            )
        survives(model, feeds, optimize=round_number % 4 != 0)


@pytest.mark.timeout(120 + ROUNDS)
@pytest.mark.parametrize("op_type", ["Conv", "If", "Resize", "LabelEncoder", "Constant"])
def test_damaged_bytes(op_type):
    rng = random.Random(op_type)
    case = _matrix.build(CELLS[op_type][-1])
    case.model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(260, np.float32), "spare"))
    data = case.model.SerializeToString()
    places = [i for i in range(len(data)) if any(data[max(i - 2, 0) : i + 2])]
    ran = 0
    for _ in range(20 * ROUNDS):
        damaged = bytearray(data)
        damaged[rng.choice(places)] = rng.randrange(256)
        ran += survives(damaged, case.feeds)
    assert 0 < ran < 20 * ROUNDS
