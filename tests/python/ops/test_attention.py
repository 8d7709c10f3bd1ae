"""What masks mean to Attention."""

import numpy as np
import onnx
import pytest
from support.one_node import one_node, run_node
from support.peers import assert_agrees, normal

import sardonyx as sx
from sardonyx.testing import assert_close

pytestmark = pytest.mark.targets("cpu", "cuda*")

QUERY, KEY, VALUE = normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 6)
# The first row is padded on the left, so its first causal queries see nothing; the second is all padding.
PADDING = np.array([[0, 0, 1, 1, 1], [0, 0, 0, 0, 0]], bool).reshape(2, 1, 1, 5).repeat(3, axis=2)


@pytest.mark.parametrize("extras", [{}, {"softcap": 2.0}, {"left_window_size": 0}])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(
    "mask", [PADDING, np.where(PADDING, 0.5, -np.inf).astype(np.float32)], ids=["bool", "float"]
)
def test_a_query_that_sees_no_key_gives_zeros(target, mask, causal, extras):
    assert_agrees(
        target, "reference", "Attention", [QUERY, KEY, VALUE, mask], opset=25, is_causal=causal, **extras
    )


def test_a_mask_does_not_hide_a_nan_in_the_data(target):
    query = QUERY.copy()
    query[0, 1, 2, 0] = np.nan
    y = run_node(target, "Attention", [query, KEY, VALUE, PADDING], opset=24)
    assert np.isnan(y[0, 1, 2]).all()
    assert np.isnan(y).sum() == y.shape[-1]


def test_a_scale_of_zero_averages_the_values(target):
    y = run_node(target, "Attention", [QUERY, KEY, VALUE], opset=23, scale=0.0)
    assert_close(y, VALUE.mean(2, keepdims=True).repeat(3, axis=2).repeat(2, axis=1))


def test_the_first_kind_of_scores_is_from_before_the_cap(target):
    scores = run_node(target, "Attention", [QUERY, KEY, VALUE], outputs=4, opset=24, scale=1.0, softcap=0.5)[
        3
    ]
    assert_close(scores, QUERY @ KEY.repeat(2, axis=1).swapaxes(2, 3))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("heads", "groups", "queries"), [(9, 3, 1), (16, 1, 1), (4, 2, 3), (5, 1, 1), (2, 2, 1)]
)
@pytest.mark.parametrize(("keys", "size"), [(129, 64), (400, 20)])
def test_few_queries_with_a_long_cache(target, keys, size, heads, groups, queries, dtype):
    """The keys are shared out in spans: here one is all hidden, and one has scores that dwarf the others."""
    query, key = normal(3, heads, queries, size).astype(dtype), normal(3, groups, keys, size).astype(dtype)
    value = key[..., ::-1].copy()
    mask = np.zeros((3, 1, queries, keys), dtype)
    mask[0, ..., :-20] = mask[1] = -np.inf
    mask[2, ..., 100:110] = 200
    y = run_node(target, "Attention", [query, key, value, mask], opset=24)

    key, value = (part.astype(np.float64).repeat(heads // groups, axis=1)[::2] for part in (key, value))
    scores = query[::2] @ key.swapaxes(2, 3) / np.sqrt(size) + mask[::2]
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    want = weights / weights.sum(-1, keepdims=True) @ value
    assert_close(y[::2], want.astype(dtype), rtol=0, atol=5e-5 if dtype == "float32" else 2e-3)
    assert not y[1].any()


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_cache_that_grows_in_place_gives_the_same_bits(target, dtype):
    """Its heads are interleaved in memory, and are then read together."""
    text = """<ir_version: 10, opset_import: ["": 24]>
        g (T[2, 6, 1, 16] q, T[2, 3, 1, 16] k, T[2, 3, n, 16] keys, T[2, 3, n, 16] values)
            => (T[2, 6, 1, 16] y, T[2, 3, m, 16] more_keys, T[2, 3, m, 16] more_values)
        { y, more_keys, more_values = Attention (q, k, k, "", keys, values) }"""
    model = sx.load(onnx.parser.parse_model(text.replace("T[", dtype.removesuffix("32") + "[")))
    shapes = {"q": (2, 6, 1, 16), "k": (2, 3, 1, 16), "keys": (2, 3, 125, 16), "values": (2, 3, 125, 16)}
    feeds = {name: normal(*shape, dtype=dtype, seed=len(name)) for name, shape in shapes.items()}
    for _ in range(5):
        want, got = model.run(feeds), model.run(feeds, as_tensors=True)
        assert got["y"].tobytes() == want["y"].tobytes()
        feeds |= {"keys": got["more_keys"], "values": got["more_values"]}


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("tokens", [1, 3, 70])
def test_sinks_that_are_not_ordinary(target, tokens):
    """Each spoils or silences its own head, and no other."""
    sinks = np.float32([0.5, -np.inf, 200, np.nan, np.inf, 0])
    query, key = normal(1, tokens, 6 * 8), normal(1, tokens, 3 * 8)
    value = key[..., ::-1].copy()
    lengths = [np.int32([tokens - 1]), np.array(tokens, np.int32)]
    inputs = [query, key, value, None, None, *lengths, None, None, None, None, sinks]
    model, feeds = one_node(
        "GroupQueryAttention", inputs, 3, domain="com.microsoft", num_heads=6, kv_num_heads=3
    )
    model.opset_import.add(domain="com.microsoft", version=1)

    query, key, value = (np.float64(x[0]).reshape(tokens, -1, 8).swapaxes(0, 1) for x in (query, key, value))
    scores = np.where(np.tri(tokens), query @ key.repeat(2, axis=0).swapaxes(1, 2) / np.sqrt(8), -np.inf)
    scores = np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (6, tokens, 1))], -1)
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
    want = (weights / weights.sum(-1, keepdims=True))[..., :-1] @ value.repeat(2, axis=0)
    got = target.run(model, feeds)["y0"].reshape(tokens, 6, 8).swapaxes(0, 1)
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("size", [3e37, 1e-36])
@pytest.mark.parametrize("queries", [1, 3, 16])
def test_a_mean_of_extreme_values_is_that_value(target, queries, size):
    inputs = [normal(1, 1, queries, 8), normal(1, 1, 512, 8), np.full((1, 1, 512, 8), size, np.float32)]
    np.testing.assert_allclose(run_node(target, "Attention", inputs, opset=23), size, rtol=1e-4)
