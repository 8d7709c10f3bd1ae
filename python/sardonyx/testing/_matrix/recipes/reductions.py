"""Operators that reduce, scan, rank or normalise along axes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..builder import Builder
from ..dtypes import Array, convert, is_float, is_integer, limits, wide
from ..formulas.reductions import REDUCTIONS, reduce
from ..formulas.scalar import log_softmax, softmax
from ..registry import recipe

SHAPE = (3, 5, 7)


def _factors(b: Builder) -> Array:
    """Their product stays in range however many are taken, and in int64 needs more bits than a double has."""
    sign = b.rng.choice([-1, 1] if limits(b.dtype)[0] else [1], SHAPE)
    if is_float(b.dtype):
        return convert(sign * np.exp(b.rng.uniform(-0.3, 0.3, SHAPE)), b.dtype)
    x = convert(sign, b.dtype)
    x[0, 0, :2] = b.data(2, low=100, high=math.isqrt(limits(b.dtype)[1]) // 16)
    x[1, 2, 3], x[2, 2, 5], x[1, 4, 3] = 3, 5, 7
    return x


def _terms(b: Builder) -> Array:
    bound = limits(b.dtype)[1] // math.prod(SHAPE) if is_integer(b.dtype) else 4
    match b.op_type:
        case "ReduceMax" | "ReduceMin":
            return b.spanning(*SHAPE)
        case "ReduceProd" | "CumProd":
            return _factors(b)
        case "ReduceLogSum":
            return b.data(*SHAPE, low=1, high=9)
        case "ReduceL2" | "ReduceLogSumExp":
            bound = 4
        case "ReduceSumSquare" if is_integer(b.dtype):
            bound = math.isqrt(bound)
    # Off centre, so that the total is not all cancellation.
    return b.data(*SHAPE, low=-(bound // 2), high=bound)


@recipe(*REDUCTIONS)
def reduction(b: Builder) -> None:
    x = _terms(b)
    variants: list[dict[str, Any]] = [{}, {"axes": np.array([b.axis(2, 3)])}, {"axes": [0, 1], "keepdims": 0}]
    if b.has("noop_with_empty_axes") and not (b.op_type == "ReduceLogSumExp" and is_integer(b.dtype)):
        variants.append({"noop_with_empty_axes": 1})
    slack = 0 if b.op_type in ("ReduceMax", "ReduceMin") else 1
    for attributes in variants:
        b.node([x], reduce(b.op_type, x, **attributes), slack=slack, **attributes)


def _with_ties(b: Builder, *shape: int) -> Array:
    pool = b.spanning(8)
    if is_integer(b.dtype):
        pool[:4] = pool[4:] ^ 1  # neighbours that a float cannot tell apart
    return b.rng.choice(pool, shape)


@recipe("ArgMax", "ArgMin")
def arg_extreme(b: Builder) -> None:
    x, find = _with_ties(b, 3, 4, 70), np.argmax if b.op_type == "ArgMax" else np.argmin
    b.exact([x], find(wide(x), 0, keepdims=True))
    b.exact([x], find(wide(x), 2), axis=b.axis(2, 3), keepdims=0)
    if b.has("select_last_index"):
        b.exact([x], 3 - find(wide(x)[:, ::-1], 1, keepdims=True), axis=1, select_last_index=1)


@recipe("TopK")
def top_k(b: Builder) -> None:
    def add(x: Array, k: int, along: int, descending: bool, **attributes: Any) -> None:
        ranks = np.unique(wide(x), return_inverse=True)[1].reshape(x.shape)
        order = np.argsort(-ranks if descending else ranks, along, kind="stable").take(range(k), along)
        count: dict[str, Any] = {"k": k} if b.has("k") else {"K": np.array([k])}
        b.exact([x], (np.take_along_axis(x, order, along), order), **count, **attributes)

    add(_with_ties(b, 3, 70), 20, -1, True)
    add(b.spanning(6, 4), 3, 0, not b.has("largest"), axis=0, **b.known(largest=0, sorted=1))


@recipe("CumSum", "CumProd")
def cumulative(b: Builder) -> None:
    x = _terms(b)
    scan, identity = (np.cumsum, 0) if b.op_type == "CumSum" else (np.cumprod, 1)
    b.node([x, np.array(-1)], scan(wide(x), -1))
    shifted = np.insert(wide(x)[:, :0:-1], 0, identity, 1)
    b.node([x, 1], scan(shifted, 1)[:, ::-1], exclusive=1, reverse=1)


@recipe("LogCumSumExp")
def log_cum_sum_exp(b: Builder) -> None:
    x, large = b.data(*SHAPE), b.data(2, 70, low=-200, high=800)
    x[0, 0] = -np.inf
    b.node([x], np.logaddexp.accumulate(wide(x), 0))
    b.node([large], np.logaddexp.accumulate(wide(large), -1), axis=-1)


def _hardmax(x: Array, axis: int) -> Array:
    return np.asarray(np.indices(x.shape)[axis] == x.argmax(axis, keepdims=True))


@recipe("Softmax", "LogSoftmax", "Hardmax")
def softmax_family(b: Builder) -> None:
    formula = {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": _hardmax}[b.op_type]
    # The second range overflows exp unless the maximum is taken out first.
    for axis, x in [(None, b.data(3, 2, 70)), (b.axis(1, 3), b.data(*SHAPE, low=796, high=804))]:
        if b.version >= 13:
            want = formula(wide(x), -1 if axis is None else axis)
        else:
            want = formula(wide(x).reshape(3, -1), 1).reshape(x.shape)
        b.node([x], want, axis=axis)


@recipe("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(b: Builder) -> None:
    x, labels, weights = b.data(*SHAPE, high=1), b.rng.integers(0, 5, (3, 7)), b.data(5, low=0.5, high=2)
    with_softmax = b.op_type == "SoftmaxCrossEntropyLoss"
    log_probabilities = log_softmax(wide(x), 1) if with_softmax else wide(x)
    losses = -np.take_along_axis(log_probabilities, labels[:, None], 1)[:, 0]
    counted = wide(weights)[labels] * (labels != 2)
    b.node([x, labels], (losses.mean(), log_probabilities) if with_softmax else losses.mean())
    b.node([x, labels, weights], (losses * counted).sum() / counted.sum(), ignore_index=2)
    b.node([x, labels, weights], losses * wide(weights)[labels], reduction="none")
    ignored = np.where(labels == 2, -100, labels)
    b.node([x, ignored], losses[labels != 2].sum(), reduction="sum", ignore_index=-100)
