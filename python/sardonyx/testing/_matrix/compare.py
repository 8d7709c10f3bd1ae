"""How near an output must be to the right answer."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from .dtypes import Array, DType, is_float, name_of, wide

# In units of the dtype's epsilon. Narrower floats are computed in float32 and rounded once, so they may
# land on a neighbour of the right value and no further.
_EPSILONS = {"float64": 64, "float32": 16}


def tolerance(dtype: DType) -> float:
    """The relative error that one operator may make in this dtype."""
    if not is_float(dtype):
        return 0.0
    return _EPSILONS.get(name_of(dtype), 1) * float(ml_dtypes.finfo(dtype).eps)


def assert_same_form(got: Any, want: Array, where: str) -> None:
    if not isinstance(got, np.ndarray | np.generic):
        raise AssertionError(f"{where}: expected a tensor, got {type(got).__name__}")
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        raise AssertionError(
            f"{where}: expected {name_of(want.dtype)}{list(want.shape)}, "
            f"got {name_of(got.dtype)}{list(got.shape)}"
        )


def assert_matches(got: Any, want: Any, relative: float, where: str) -> None:
    """Compares tensors, sequences, maps and optionals; `relative` is 0 where the answer is exact.

    The error is measured against the element or the tensor's mean magnitude, whichever is larger,
    because a sum that cancels keeps the absolute error of its terms.
    """
    if isinstance(want, list):
        if not isinstance(got, list) or len(got) != len(want):
            raise AssertionError(f"{where}: expected a sequence of {len(want)}, got {got!r}")
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_matches(pair[0], pair[1], relative, f"{where}[{index}]")
    elif want is None or isinstance(want, dict):
        if type(got) is not type(want) or got != want:
            raise AssertionError(f"{where}: expected {want!r}, got {got!r}")
    else:
        assert_same_form(got, want, where)
        _assert_elements(wide(np.asarray(got)), wide(want), relative, where)


def allowed_error(want: Array, relative: float) -> Array:
    """For each element of a float tensor."""
    size = np.abs(np.where(np.isfinite(want), want, 0))
    return np.asarray(relative * np.maximum(size, size.mean() if size.size else 0))


def _assert_elements(got: Array, want: Array, relative: float, where: str) -> None:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        right = (got == want) | ((got != got) & (want != want))
    if relative and is_float(want.dtype) and not right.all():
        with np.errstate(invalid="ignore"):
            right |= np.isfinite(want) & (np.abs(got - want) <= allowed_error(want, relative))
    if not np.all(right):
        wrong = np.argwhere(~np.asarray(right))
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{where}: {len(wrong)} of {want.size} elements are wrong (relative tolerance {relative:.2g}); "
            f"at {list(first)} expected {want.item(first)!r}, got {got.item(first)!r}"
        )
