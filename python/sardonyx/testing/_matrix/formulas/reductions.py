"""The Reduce operators, by name."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..dtypes import Array, is_float, is_integer, limits, wide
from .scalar import truncated_quotient

REDUCTIONS = tuple(
    f"Reduce{name}"
    for name in ("Sum", "SumSquare", "L1", "L2", "Mean", "Prod", "Max", "Min", "LogSum", "LogSumExp")
)


def reduce(
    op_type: str,
    x: Array,
    axes: Sequence[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Array:
    """With no axis to reduce, what is done to each element before and after still applies."""
    chosen = tuple(int(axis) for axis in (() if axes is None else axes))
    chosen = chosen or (() if noop_with_empty_axes else tuple(range(x.ndim)))
    over: dict[str, Any] = {"axis": chosen, "keepdims": bool(keepdims)}
    low, high = (-np.inf, np.inf) if is_float(x.dtype) else limits(x.dtype) if is_integer(x.dtype) else (0, 1)
    x = wide(x)
    count = np.array(math.prod(x.shape[axis] for axis in chosen), x.dtype)
    mean = np.divide if is_float(x.dtype) else truncated_quotient
    formulas = {
        "ReduceSum": lambda: x.sum(**over),
        "ReduceSumSquare": lambda: np.sum(x * x, **over),
        "ReduceL1": lambda: np.abs(x).sum(**over),
        "ReduceL2": lambda: np.sqrt(np.sum(x * x, **over)),
        "ReduceMean": lambda: mean(x.sum(**over), count),
        "ReduceProd": lambda: x.prod(**over),
        "ReduceMax": lambda: x.max(initial=low, **over),
        "ReduceMin": lambda: x.min(initial=high, **over),
        "ReduceLogSum": lambda: np.log(x.sum(**over)),
        "ReduceLogSumExp": lambda: np.logaddexp.reduce(x.astype(np.float64), **over),
    }
    return np.asarray(formulas[op_type]())  # type: ignore[no-untyped-call]
