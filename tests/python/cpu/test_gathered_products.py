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
    "columns and a residual": (
        GATHER + "m = MatMul (g, x) s = Add (m, x) y = Relu (s)",
        (5, 45, 45),
        (40,),
        (40, 45, 1),
        True,
    ),
    "a few rows each": (GATHER + "y = MatMul (x, g)", (5, 33, 47), (3, 7), (3, 1, 5, 33), True),
    "a large table for each": (
        "g = Gather <axis = 1> (w, i) y = MatMul (x, g)",
        (2, 5, 40, 33),
        (7,),
        (2, 7, 1, 40),
        True,
    ),
    "many tokens": (GATHER + "y = MatMul (x, g)", (5, 70, 200), (301,), (301, 1, 70), True),
    "one column each": (GATHER + "y = MatMul (x, g)", (5, 70, 1), (9,), (9, 3, 70), None),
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


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", ["columns", "turned"])
def test_a_tokens_bits_depend_on_no_other_token_and_no_thread(isa, name, dtype):
    w, x = RNG.standard_normal((5, 100, 64)).astype(dtype), RNG.standard_normal((90, 64)).astype(dtype)
    w[4, 7, 7], x[1, 3] = np.inf, np.nan
    x = x[:, :, None] if name == "columns" else x[:, None]
    source = model_of(CASES[name][0], {"w": w, "x": x, "i": np.zeros(90, np.int64)}, "w")
    alone, shared = (sx.load(source, threads=threads) for threads in (1, 3))
    for_each = [alone(x=x, i=np.full(90, expert)) for expert in range(5)]
    for i in (np.arange(90) % 5, RNG.integers(0, 5, 90), np.minimum(np.arange(90), 4)):
        np.testing.assert_array_equal(shared(x=x, i=i), np.stack(for_each)[i, np.arange(90)])


@pytest.mark.parametrize(
    ("axis", "scales"), [("1", (48,)), ("1, block_size = 16", (4, 3, 64)), ("2, block_size = 16", (4, 48, 4))]
)
def test_quantized_experts_are_dequantized_for_each_token_or_all_at_once(axis, scales):
    feeds = {"q": whole_numbers((4, 48, 64), np.int8), "s": whole_numbers(scales, np.float32) / 2}
    feeds |= {"x": whole_numbers((1, 64, 1), np.float32), "i": np.zeros(1, np.int64)}
    source = model_of(f"w = DequantizeLinear <axis = {axis}> (q, s) " + CASES["columns"][0], feeds, "qs")
    source.opset_import[0].version = 21
    for value in source.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "tokens"
    model, plain = sx.load(source), sx.load(source, optimize=False)
    for tokens in (2, 50, 4):
        feeds = {"x": whole_numbers((tokens, 64, 1), np.float32), "i": RNG.integers(0, 4, tokens)}
        np.testing.assert_array_equal(model(**feeds), plain(**feeds))
        assert ("Gather int8" in model.explain(feeds)) == (tokens <= 4)


def test_a_table_without_matrices_has_no_valid_index():
    feeds = {"w": np.ones((0, 8, 19), np.float32), "x": np.ones((2, 1, 8), np.float32), "i": np.array([0, 0])}
    with pytest.raises(sx.InputError, match="Gather"):
        sx.load(model_of(CASES["rows"][0], feeds, "w"))(**feeds)


@pytest.mark.parametrize("name", ["rows", "columns"])
def test_long_batches_take_no_memory_to_sort(name):
    w, x = whole_numbers((8, 3, 3), np.float32), whole_numbers((8, 50000, 3), np.float32)
    x, i = x if name == "rows" else x.swapaxes(1, 2).copy(), RNG.integers(0, 8, 8)
    model = sx.load(model_of(CASES[name][0], {"w": w, "x": x, "i": i}, "w"), memory_limit=6 << 20, threads=1)
    np.testing.assert_array_equal(model(x=x, i=i), x @ w[i] if name == "rows" else w[i] @ x)
