"""Damaged copies of valid models either run or raise one of our errors. A crash or a hang fails the run."""

import copy
import os
import pickle
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from ops import test_microsoft as microsoft
from support.one_node import freeze, one_node
from support.peers import codes, normal

import sardonyx as sx
from sardonyx.testing import _matrix, _random
from sardonyx.testing._random.openings import OPENINGS

ROUNDS = int(os.environ.get("SARDONYX_MUTATIONS", "25"))  # For each operator.
SEED = os.environ.get("SARDONYX_MUTATION_SEED", "")
REPRO = os.environ.get("SARDONYX_MUTATION_REPRO")  # A file that gets each case before it runs.
DTYPES = ["bool", "int8", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64"]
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
HEADS, LENGTHS = normal(2, 3, 8), microsoft.i32([7, 2])
VENDOR_CASES = [
    *microsoft.FLOAT_CASES,
    *microsoft.QUANTIZED_CASES,
    microsoft.case(
        "Attention", HEADS, normal(8, 24), normal(24), LENGTHS, normal(2, 2, 2, 4, 4), outputs=2, num_heads=2
    ),
    microsoft.case(
        "MultiHeadAttention",
        *[HEADS, HEADS, HEADS, normal(24), LENGTHS, normal(1, 2, 3, 7), *normal(2, 2, 2, 4, 4)],
        outputs=3,
        num_heads=2,
    ),
    *(
        microsoft.case(
            "GroupQueryAttention",
            *microsoft.grouped_inputs(*step),
            *microsoft.ROTATION,
            outputs=3,
            num_heads=4,
            kv_num_heads=2,
            do_rotary=1,
            local_window_size=3,
        )
        for step in microsoft.STEPS.values()
    ),
    microsoft.case(
        "MatMulNBits",
        normal(2, 96),
        codes(5, 3, 16),
        normal(5, 3),
        codes(5, 2),
        K=96,
        N=5,
        bits=4,
        block_size=32,
    ),
]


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


def mutate_dtype(rng, model, feeds):
    def change(array):
        with np.errstate(all="ignore"):
            return array.astype(rng.choice(DTYPES)) if array.dtype.kind in "biuf" else array

    change_an_array(rng, model, feeds, change)
    for value in model.graph.input:
        if isinstance(feeds.get(value.name), np.ndarray) and value.type.HasField("tensor_type"):
            value.type.tensor_type.elem_type = sx.DType(feeds[value.name].dtype).onnx


MUTATIONS = [mutate_attribute, mutate_shape, mutate_element] * 2 + [mutate_wiring, mutate_dtype]


def survives(source, *runs, **options):
    """Whether it ran each set of feeds, as opposed to refusing one."""
    errors = []
    try:
        model = sx.load(source, threads=1, memory_limit=1 << 24, **options)
    except sx.Error as error:
        errors, runs = [error], []
    for feeds in runs:
        try:
            model.run(feeds)
        except sx.Error as error:
            errors.append(error)
    assert sx.Error not in map(type, errors), errors  # The bare class is for the engine's own faults.
    return not errors


def damage(name, draw):
    """`draw` gives a valid model and its feeds, which serve for five rounds."""
    rng = random.Random(name + SEED)
    for round_number in range(ROUNDS):
        if round_number % 5 == 0:
            valid, valid_feeds = draw(rng)
            assert survives(valid, valid_feeds)
        model, feeds = copy.deepcopy(valid), dict(valid_feeds)
        for value in model.graph.input:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
        for _ in range(rng.randint(1, 2)):
            rng.choice(MUTATIONS)(rng, model, feeds)
        # Damaged feeds also meet the plans that valid ones left; damaged constants are folded and packed.
        runs = [valid_feeds, feeds]
        if round_number % 3 == 0:
            runs = [freeze(model, feeds, keep=list(feeds)[: rng.randint(0, 1)])]
        if REPRO:
            Path(REPRO).write_bytes(pickle.dumps((model, runs, round_number % 4 != 0)))
        survives(model, *runs, optimize=round_number % 4 != 0)


@pytest.mark.timeout(120 + ROUNDS)
@pytest.mark.parametrize("op_type", CELLS)
def test_damaged_operators(op_type):
    def draw(rng):
        case = _matrix.build(rng.choice(CELLS[op_type]))
        return case.model, case.feeds

    damage(op_type, draw)


@pytest.mark.timeout(120 + ROUNDS)
@pytest.mark.parametrize("op_type", dict.fromkeys(case.id for case in VENDOR_CASES))
def test_damaged_operators_of_onnxruntime(op_type):
    def draw(rng):
        _, inputs, outputs, attributes = rng.choice([c for c in VENDOR_CASES if c.id == op_type]).values
        model, feeds = one_node(op_type, inputs, outputs, domain=microsoft.DOMAIN, **attributes)
        model.opset_import.add(domain=microsoft.DOMAIN, version=1)
        return model, feeds

    damage(op_type, draw)


@pytest.mark.timeout(120 + ROUNDS)
@pytest.mark.parametrize("opening", OPENINGS, ids=lambda opening: opening.__name__)
@pytest.mark.parametrize("steps", [1, 4, 8])
def test_damaged_graphs(opening, steps):
    def draw(rng):
        case = _random.draw(
            _random.outline(rng.randrange(2**32), opening=opening)._replace(steps=steps)
        ).case()
        return case.model, case.feeds

    damage(f"{steps} steps", draw)


@pytest.mark.timeout(120 + ROUNDS)
@pytest.mark.parametrize("op_type", ["Conv", "If", "Resize", "LabelEncoder", "Constant"])
def test_damaged_bytes(op_type):
    rng = random.Random(op_type + SEED)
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
