"""The attention family."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import helper

from ..builder import Builder, subgraph
from ..dtypes import Array, code, tensor, wide
from ..formulas.scalar import softmax
from ..registry import recipe


def _packed(x: Array) -> Array:
    """From [batch, head, position, feature] to [batch, position, head * feature]."""
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


def _shared(x: Array, heads: int) -> Array:
    return wide(x).repeat(heads // x.shape[1], 1)


def _scores(q: Array, k: Array, scale: float | None = None) -> Array:
    return np.asarray(wide(q) @ _shared(k, q.shape[1]).swapaxes(2, 3) * (scale or q.shape[-1] ** -0.5))


def _attend(scores: Array, v: Array, visible: Any = True) -> Array:
    """A query that sees no key gives zeros."""
    return np.asarray(
        np.nan_to_num(softmax(np.where(visible, scores, -np.inf))) @ _shared(v, scores.shape[1])
    )


def _heads(b: Builder, value_type: str | None = None) -> tuple[Array, Array, Array]:
    """Four query heads on two key heads, 3 queries and 7 keys. The default scale, 1/4, is exact."""
    q, k = b.data(2, 4, 3, 16, low=-1, high=1), b.data(2, 2, 7, 16, low=-2, high=2)
    return q, k, b.data(2, 2, 7, 5, of=value_type)


@recipe("Attention")
def attention(b: Builder) -> None:
    q, k, v = _heads(b, "T2")
    # The spec lets scores and probabilities be rounded to the inputs' types.
    coarsest = min(b.dtype, v.dtype, key=lambda dtype: (dtype.itemsize, dtype.name))
    rounding: dict[str, Any] = {"slack": 3, "computed_in": coarsest}
    ahead = np.arange(7) - np.arange(3)[:, None]  # how far each key lies after each query

    mask = b.data(3, 7, low=-2, high=2, of="U")
    scores, capped = _scores(q, k), 1.5 * np.tanh(_scores(q, k, 0.5625) / 1.5)
    masked = _attend(scores, v, mask) if mask.dtype == np.bool_ else _attend(scores + wide(mask), v)
    b.node([q, k, v, mask], masked, **rounding)

    inputs = [_packed(q), _packed(k[:, :, 4:]), _packed(v[:, :, 4:]), None, k[:, :, :4], v[:, :, :4]]
    outputs = (_packed(_attend(capped, v, ahead <= 4)), k, v, softmax(np.where(ahead <= 4, capped, -np.inf)))
    settings = {"scale": 0.5625, "softcap": 1.5, "is_causal": 1, "qk_matmul_output_mode": 3}
    precision = code(np.dtype(np.float64 if b.dtype == np.float64 else np.float32))
    b.node(
        inputs, outputs, q_num_heads=4, kv_num_heads=2, softmax_precision=precision, **settings, **rounding
    )

    if b.has("nonpad_kv_seqlen"):
        lengths = np.array([6, 2])
        want = _attend(scores, v, ahead <= lengths[:, None, None, None] - 3)
        b.node([q, k, v], want, nonpad_kv_seqlen=lengths, is_causal=1, **rounding)
    if b.has("left_window_size"):
        want = _attend(scores, v, (ahead >= -1) & (ahead <= 2))
        b.node([q, k, v], want, left_window_size=1, right_window_size=2, **rounding)


@recipe("FlexAttention", domain="ai.onnx.preview")
def flex_attention(b: Builder) -> None:
    q, k, v = _heads(b)
    b.node([q, k, v], _attend(_scores(q, k), v), slack=3)
    inner = tensor(np.float64 if b.dtype == np.float64 else np.float32)
    graphs = {
        name: subgraph(
            [helper.make_node(op_type, ["before"], ["after"])], {"before": inner}, {"after": inner}
        )
        for name, op_type in [("score_mod", "Tanh"), ("prob_mod", "Sqrt")]
    }
    want = np.sqrt(softmax(np.tanh(_scores(q, k, 0.5)))) @ _shared(v, 4)
    settings: dict[str, Any] = {"scale": 0.5, "softmax_precision": code(inner.dtype), **graphs}
    b.node([q, k, v], want, slack=3, **settings)


@recipe("RotaryEmbedding")
def rotary_embedding(b: Builder) -> None:
    def rotate(first: slice, second: slice, cosines: Array, sines: Array) -> Array:
        y, cos, sin = wide(x), wide(cosines)[:, None], wide(sines)[:, None]
        real, imaginary = y[..., first].copy(), y[..., second].copy()
        y[..., first], y[..., second] = cos * real - sin * imaginary, sin * real + cos * imaginary
        return y

    x, positions = b.data(2, 3, 5, 8), b.rng.integers(0, 9, (2, 5))
    cos, sin = b.data(9, 4, low=-1, high=1), b.data(9, 4, low=-1, high=1)
    cosines, sines = cos[positions], sin[positions]
    # The spec's body rounds both products before it adds them.
    b.node([x, cos, sin, positions], rotate(slice(4), slice(4, 8), cosines, sines), slack=2)
    partial = [cosines[..., :2], sines[..., :2]]
    want = _packed(rotate(slice(0, 4, 2), slice(1, 4, 2), *partial))
    b.node([_packed(x), *partial], want, interleaved=1, num_heads=3, rotary_embedding_dim=4, slack=2)


@recipe("LinearAttention")
def linear_attention(b: Builder) -> None:
    steps, depth, width = 5, 4, 3

    def add(rule: str, query_heads: int, value_heads: int, scale: float | None, decays: int = 1) -> None:
        q, k = (b.data(2, heads, steps, depth, low=-0.7, high=0.7) for heads in (query_heads, 2))
        v = b.data(2, value_heads, steps, width)
        decay = b.data(2, value_heads, steps, decays, low=-1, high=0) if "gated" in rule else None
        beta = b.data(2, value_heads, steps, 1, low=0, high=1) if "delta" in rule else None
        # Without a past state, the state has the type of the query.
        fresh = rule == "linear" and b.dtype_of("S") == b.dtype
        past = None if fresh else b.data(2, value_heads, depth, width, of="S")

        state, history = np.zeros((2, value_heads, depth, width)) if past is None else wide(past), []
        for time in range(steps):
            key, update = _shared(k, value_heads)[:, :, time, :, None], wide(v)[:, :, time, None]
            if decay is not None:
                state = state * np.exp(wide(decay)[:, :, time, :, None])
            if beta is not None:
                update = wide(beta)[:, :, time, None] * (update - (state * key).sum(2, keepdims=True))
            state = state + key * update
            history.append(state)
        states, heads = np.stack(history, 2), max(query_heads, value_heads)
        y = np.einsum("bhtk,bhtkv->bhtv", _shared(q, heads), _shared(states, heads)) * (scale or depth**-0.5)

        outputs = (_packed(y), state) + (states.swapaxes(1, 2),) * b.has("states")
        inputs = [*map(_packed, (q, k, v)), past, *(x if x is None else _packed(x) for x in (decay, beta))]
        counts: dict[str, Any] = {"q_num_heads": query_heads, "kv_num_heads": 2, "chunk_size": 2}
        counts["v_num_heads"] = value_heads if value_heads != 2 else None
        b.node(inputs, outputs, update_rule=rule, scale=scale, **counts)

    add("linear", 2, 2, None)
    add("gated", 4, 2, 0.75, decays=depth)
    add("delta", 2, 2, 0.75)
    add("gated_delta", 2, 4 if b.has("v_num_heads") else 2, None)
