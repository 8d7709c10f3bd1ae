"""Functions of one element or one row that several operators share."""

from __future__ import annotations

import math

import numpy as np

from ..dtypes import Array


def erf(x: Array) -> Array:
    return np.asarray(np.vectorize(math.erf, otypes=[np.float64])(x))


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def gelu(x: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
    return np.asarray(x / 2 * (1 + erf(x / math.sqrt(2))))


def log_softmax(x: Array, axis: int = -1) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))


def softmax(x: Array, axis: int = -1) -> Array:
    return np.asarray(np.exp(log_softmax(x, axis)))


def truncated_quotient(a: Array, b: Array) -> Array:
    """Integer division as C does it, with no trip through floating point."""
    return np.asarray((a - np.fmod(a, b)) // b)


def single(value: float) -> float:
    """The value that a float attribute really holds."""
    return float(np.float32(value))
