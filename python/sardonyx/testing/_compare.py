"""Compare two values as ONNX sees them: structure, then dtype and shape, then elements."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from sardonyx._foreign import refuse_masked

Array = NDArray[Any]

# (rtol, atol). The 16-bit floats get two units in the last place. Every other dtype must be exact: one
# step of an 8-bit float is a wrong rounding, not noise.
TOLERANCES = {
    "float64": (1e-7, 1e-9),
    "float32": (1e-4, 1e-5),
    "float16": (2.0**-9, 1e-4),
    "bfloat16": (2.0**-6, 1e-3),
    "complex128": (1e-7, 1e-9),
    "complex64": (1e-4, 1e-5),
}


@dataclass(frozen=True)
class Mismatch:
    """How two values differ. The errors are infinite where the difference is not one of size."""

    message: str
    max_abs: float = math.inf
    max_rel: float = math.inf


def assert_close(
    actual: object,
    expected: object,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = True,
    check_dtype: bool = True,
    name: str = "",
) -> None:
    """Raise AssertionError unless `|actual - expected| <= atol + rtol * |expected|` everywhere.

    The values are arrays, tensors, scalars, None, or lists and dicts of them. Counts, dtypes and shapes must
    be equal; nothing is broadcast. Infinities must match in sign, and a NaN matches only a NaN. A tolerance
    left out follows from the dtype (the coarser one, with `check_dtype=False`). Python numbers have no dtype
    of their own, but a dict in `actual` that holds only float32 values, as ZipMap's, has that tolerance.
    `name` starts the message.
    """
    __tracebackhide__ = True
    if not all(tolerance is None or tolerance >= 0 for tolerance in (rtol, atol)):
        raise ValueError(f"tolerances must be zero or more, got rtol={rtol} and atol={atol}")
    comparison = Comparison(rtol, atol, equal_nan, check_dtype, rtol_for_integers=True)
    if mismatch := comparison.of(actual, expected, name):
        raise AssertionError(mismatch.message)


@dataclass(frozen=True)
class Comparison:
    """The rules of `assert_close`, for callers that want the mismatch as a value.

    `bound` is a further error that each element of a tensor may have. Where it is infinite, anything passes.
    """

    rtol: float | None = None
    atol: float | None = None
    equal_nan: bool = True
    check_dtype: bool = True
    bound: Array | None = None
    # One `rtol` for all of a model's outputs is meant for its floats. Token 30,523 is not near to 30,522.
    rtol_for_integers: bool = False
    in_float32_map: bool = False

    def of(self, actual: Any, expected: Any, path: str = "") -> Mismatch | None:
        """The first difference between two values, if there is one."""
        where = f"{path}: " if path else ""
        actual, expected = _unboxed(actual), _unboxed(expected)
        kinds = _kind(actual), _kind(expected)
        if set(kinds) == {"a sequence", "a tensor"} and any(map(_spells_a_tensor, (actual, expected))):
            kinds = "a tensor", "a tensor"
        if kinds[0] != kinds[1]:
            return Mismatch(f"{where}expected {kinds[1]}, got {kinds[0]}")
        if expected is None:
            return None
        if kinds[0] == "a tensor":
            return self._of_tensors(actual, expected, where)
        if kinds[0] == "a dict":
            if set(actual) != set(expected):
                return Mismatch(f"{where}expected the keys {list(expected)}, got {list(actual)}")
            items = [(key, f"{path}[{key!r}]" if path else repr(key)) for key in expected]
        else:
            if len(actual) != len(expected):
                return Mismatch(f"{where}expected {len(expected)} items, got {len(actual)}")
            items = [(index, f"{path}[{index}]") for index in range(len(expected))]
        rules = replace(self, in_float32_map=_is_float32_map(actual))
        return next(filter(None, (rules.of(actual[key], expected[key], label) for key, label in items)), None)

    def _of_tensors(self, actual: Any, expected: Any, where: str) -> Mismatch | None:
        got, want = to_numpy(actual), to_numpy(expected)
        typed = [array for array, value in ((got, actual), (want, expected)) if not _is_literal(value)]
        names = {dtype_name(array) for array in typed}
        if (
            got.shape != want.shape
            or (self.check_dtype and len(names) > 1)
            or (got.size and _is_text(got) != _is_text(want))
        ):
            return Mismatch(f"{where}expected {describe(want)}, got {describe(got)}")
        if not got.size:
            return None
        if _is_text(want):
            return _compare_text(got, want, where)
        floats = [a.dtype for a in typed if is_float(a.dtype)]
        if not typed and (is_float(got.dtype) or is_float(want.dtype)):
            floats = [np.dtype("float64")]
        if floats and self.in_float32_map:
            floats.append(np.dtype("float32"))
        coarsest = max(floats, key=lambda dtype: float(ml_dtypes.finfo(dtype).eps), default=None)
        rtol, atol = TOLERANCES.get("" if coarsest is None else coarsest.name, (0.0, 0.0))
        rtol, atol = rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol
        if not (floats or self.rtol_for_integers):
            rtol = 0.0
        return _compare_numbers(got, want, rtol, atol, self.bound, self.equal_nan, coarsest, where)


def to_numpy(value: Any) -> Array:
    """A tensor of any library as an array in native byte order."""
    if hasattr(value, "detach"):  # PyTorch, whose narrow floats have no way into NumPy.
        value = value.detach().cpu().resolve_conj().resolve_neg()
        if narrow := getattr(ml_dtypes, str(value.dtype).removeprefix("torch."), None):
            value = value.float().numpy().astype(narrow)
    elif hasattr(value, "numpy"):
        value = value.numpy()
    refuse_masked(value)
    array = np.asarray(value)
    if array.dtype.kind in "USf" and _is_literal(value):
        # NumPy would cut a text's last NULs, write a number as text, and round integers past int64.
        items = np.array(value, object)
        if array.dtype.kind != "f":
            return items
        if items.size and all(type(item) is int and item >= 0 for item in items.flat):
            return items.astype(np.uint64)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def dtype_name(array: Array) -> str:
    return "string" if _is_text(array) else array.dtype.name


def describe(array: Array) -> str:
    return f"{dtype_name(array)}{list(array.shape)}"


def is_float(dtype: np.dtype[Any]) -> bool:
    """True for real and complex floats, those of ml_dtypes included."""
    return "float" in dtype.name or "complex" in dtype.name


def widen(array: Array) -> Array:
    with np.errstate(invalid="ignore"):  # Signalling NaNs.
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _kind(value: object) -> str:
    if value is None:
        return "None"
    if isinstance(value, Mapping):
        return "a dict"
    return "a sequence" if isinstance(value, list | tuple) else "a tensor"


def _is_literal(value: object) -> bool:
    """True for Python scalars and nested lists of them."""
    if isinstance(value, list | tuple):
        return all(_is_literal(item) for item in value)
    return type(value) in (bool, int, float, complex, str, bytes)


def _spells_a_tensor(value: object) -> bool:
    """True for a list of Python scalars, or nested ones that are not ragged."""
    if not (isinstance(value, list | tuple) and _is_literal(value)):
        return False
    return not any(isinstance(item, list | tuple) for item in np.array(value, object).flat)


def _unboxed(value: Any) -> Any:
    """An array of objects that holds arrays, lists or dicts is a sequence, or with no axes, its one item."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        is_nested = any(isinstance(item, np.ndarray | list | tuple | Mapping) for item in value.flat)
        return value.tolist() if is_nested else value
    return value


def _is_float32_map(value: object) -> bool:
    """ZipMap gives its float32 values as Python floats."""
    if not isinstance(value, Mapping) or not all(type(item) is float for item in value.values()):
        return False
    numbers = np.array([*value.values()])
    with np.errstate(over="ignore"):
        return np.array_equal(numbers.astype(np.float32), numbers, equal_nan=True)


def _is_text(array: Array) -> bool:
    return array.dtype.kind in "OUST"


def _position(flat_index: int, shape: tuple[int, ...]) -> list[int]:
    return [int(index) for index in np.unravel_index(flat_index, shape)]


def _compare_text(got: Array, want: Array, where: str) -> Mismatch | None:
    gots, wants = (
        [s.decode(errors="surrogateescape") if isinstance(s, bytes) else s for s in array.ravel().tolist()]
        for array in (got, want)
    )
    wrong = [index for index in range(got.size) if gots[index] != wants[index]]
    if not wrong:
        return None
    first = wrong[0]
    return Mismatch(
        f"{where}{len(wrong)} of {got.size} elements of {describe(want)} differ; "
        f"first at {_position(first, got.shape)}: expected {wants[first]!r}, got {gots[first]!r}"
    )


def _distance(got: Array, want: Array) -> Array:
    """`|got - want|`, zero where the two are equal and never zero where integers differ."""
    if is_float(got.dtype) or is_float(want.dtype):
        got, want = widen(got), widen(want)
        return np.where(got == want, 0.0, np.abs(got - want))
    # float64 cannot tell large neighbours apart, so the halves are subtracted separately.
    (got_high, got_low), (want_high, want_low) = (
        (half.astype(np.float64) for half in divmod(a if a.dtype == np.uint64 else a.astype(np.int64), 2**32))
        for a in (got, want)
    )
    return np.asarray(np.abs((got_high - want_high) * 2.0**32 + (got_low - want_low)))


def _compare_numbers(
    got: Array,
    want: Array,
    rtol: float,
    atol: float,
    bound: Array | None,
    equal_nan: bool,
    float_type: np.dtype[Any] | None,
    where: str,
) -> Mismatch | None:
    shape, description = want.shape, describe(want)
    got, want = got.ravel(), want.ravel()
    with np.errstate(all="ignore"):
        error, size = _distance(got, want), np.abs(widen(want))
        allowed = atol + rtol * np.where(np.isfinite(size), size, 0.0)
        if equal_nan:
            error[np.isnan(widen(got)) & np.isnan(widen(want))] = 0.0
        if bound is not None:
            allowed = allowed + bound.ravel()
            error[allowed == math.inf] = 0.0
        wrong = ~(error <= allowed)
        if not wrong.any():
            return None
        error[np.isnan(error)] = math.inf
        excess = error / np.maximum(allowed, np.finfo(np.float32).tiny)
        worst = int(np.argmax(np.where(wrong, excess, -1.0)))
        relative = np.where(np.isinf(error), math.inf, np.where(size > 0, error / size, 0.0))
    message = (
        f"{where}{int(wrong.sum())} of {wrong.size} elements of {description} differ; "
        f"worst at {_position(worst, shape)}: expected {want[worst]!s}, got {got[worst]!s}"
    )
    if math.isfinite(error[worst]):
        message += f", off by {error[worst]:.3g}"
        if float_type is not None:
            message += f" ({float(error[worst]) / _unit_in_last_place(size[worst], float_type):.4g} ULPs)"
    rule = f"rtol={rtol:.3g}, atol={atol:.3g}" if bound is None else f"it may be off by {allowed[worst]:.3g}"
    return Mismatch(f"{message}; {rule}", float(error.max()), float(relative.max()))


def _unit_in_last_place(size: float, dtype: np.dtype[Any]) -> float:
    info = ml_dtypes.finfo(dtype)
    _, exponent = math.frexp(max(size, float(info.smallest_normal)))
    return math.ldexp(1.0, exponent - 1 - int(info.nmant))
