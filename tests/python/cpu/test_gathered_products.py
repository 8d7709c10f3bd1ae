"""A product reads gathered matrices where they lie, as for a mixture of experts."""

import numpy as np
import pytest
from onnx import numpy_helper
from support.text_models import text_model

import sardonyx as sx

RNG = np.random.default_rng(0)
GATHER = "g = Gather (w, i) "
TURNED = GATHER + "t = Transpose <perm = [0, 2, 1]> (g) "
# The body, the shapes of w, i and x, and whether the Gather is absorbed.
CASES = {
    "columns": (GATHER + "y = MatMul (g, x)", (5, 37, 64), (9,), (9, 64, 1), True),
    "rows": (GATHER + "y = MatMul (x, g)", (5, 37, 70), (9,), (9, 1, 37), True),
    "many rows": (GATHER + "m = MatMul (x, g) y = Relu (m)", (5, 300, 70), (3,), (3, 41, 300), True),
    "turned": (TURNED + "y = MatMul (x, t)", (5, 37, 64), (9,), (9, 2, 64), True),
    "two batch axes": (GATHER + "y = MatMul (x, g)", (5, 8, 19), (3, 2), (3, 1, 4, 8), True),
    "one x for all": (GATHER + "y = MatMul (g, x)", (5, 30, 8), (4,), (8, 19), True),
    "a table for each": (
        "g = Gather <axis = 1> (w, i) y = MatMul (x, g)",
        (2, 5, 8, 19),
        (3,),
        (2, 3, 1, 8),
        True,
    ),
    "both gathered": (GATHER + "h = Gather (x, i) y = MatMul (h, g)", (5, 8, 19), (7,), (5, 3, 8), True),
    "no depth": (GATHER + "y = MatMul (x, g)", (5, 0, 19), (3,), (3, 2, 0), None),
    "no tokens": (GATHER + "y = MatMul (x, g)", (5, 8, 19), (0,), (0, 2, 8), None),
    "rows of a table": (GATHER + "y = MatMul (g, x)", (5, 8), (3, 4), (3, 8, 19), False),
    "columns of a table": (
        "g = Gather <axis = 2> (w, i) y = MatMul (x, g)",
        (3, 8, 5),
        (19,),
        (3, 2, 8),
        False,
    ),
    "read twice": (GATHER + "m = MatMul (x, g) y = Add (m, g)", (5, 8, 19), (3,), (3, 8, 8), False),
    "by itself": (GATHER + "y = MatMul (g, g)", (5, 8, 8), (3,), (1,), False),
}


def whole_numbers(shape, dtype):
    return RNG.integers(-3, 4, shape).astype(dtype)


def model_of(body, feeds, constants=()):
    model = text_model(body, {name: value for name, value in feeds.items() if name not in constants})
    model.graph.initializer.extend(numpy_helper.from_array(feeds.pop(name), name) for name in constants)
    return model


@pytest.mark.parametrize("constants", ["", "w", "wx"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
@pytest.mark.parametrize("name", CASES)
def test_it_gives_what_the_copy_would(isa, name, dtype, constants):
    body, table, tokens, other, is_absorbed = CASES[name]
    feeds = {"w": whole_numbers(table, dtype), "x": whole_numbers(other, dtype)}
    feeds["i"] = RNG.integers(-5, 5, tokens).astype(np.int32 if constants else np.int64)
    source = model_of(body, feeds, constants)
    model, plain = sx.load(source), sx.load(source, optimize=False)
    for indices in (feeds["i"], -1 - feeds["i"]):
        feeds["i"] = indices
        np.testing.assert_array_equal(model(**feeds), plain(**feeds), strict=True)
    assert is_absorbed is None or ("GatheredMatMul" in model.explain(feeds)) == is_absorbed


@pytest.mark.parametrize("index", [5, -6, 2**62])
def test_a_bad_index_is_the_gathers_error(index):
    feeds = {
        "w": np.ones((5, 8, 19), np.float32),
        "x": np.ones((2, 1, 8), np.float32),
        "i": np.array([0, index]),
    }
    model = sx.load(model_of(CASES["rows"][0], feeds, "w"))
    with pytest.raises(sx.InputError, match=rf"Gather.*from -5 to 4, got {index}"):
        model(**feeds)


def test_memory_does_not_grow_by_a_matrix_for_each_token():
    w = whole_numbers((4, 256, 256), np.float32)
    w[3] = np.nan  # No token chooses it.
    x, i = whole_numbers((500, 1, 256), np.float32), RNG.integers(0, 3, 500)
    model = sx.load(model_of(CASES["rows"][0], {"w": w, "x": x, "i": i}, "w"), memory_limit=4 << 20)
    np.testing.assert_array_equal(model(x=x, i=i), x @ w[i])
