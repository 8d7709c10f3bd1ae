"""Made-up feeds, from a model's declared inputs."""

import contextlib
import math
import operator
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.random import Generator, default_rng
from numpy.typing import NDArray

from sardonyx import _core
from sardonyx._dtypes import DType
from sardonyx._errors import InputError, ModelError, OutOfMemoryError
from sardonyx._read.types import ValueInfo

_LARGEST_EXTENT = 1 << 48


# The least and the greatest value of some inputs, by name, or of all float inputs but masks.
Ranges = Sequence[float] | Mapping[str, Sequence[float]]


def random_feeds(
    inputs: Sequence[ValueInfo], dims: Mapping[str, int] | None, seed: int, ranges: Ranges | None = None
) -> dict[str, Any]:
    generator, bounds = default_rng(seed), _bounds(inputs, ranges)

    def draw(value: ValueInfo, shape: list[int], dtype: DType) -> NDArray[Any]:
        if dtype is DType.string:
            return np.array(generator.choice(["a", "b", "c"], shape), dtype=object)
        if value.name in bounds:
            return _uniform(generator, value.name, shape, dtype, *bounds[value.name])
        if _is_mask(value):
            return np.ones(shape, dtype.numpy)
        if dtype.startswith(("int", "uint", "bool")):
            # Wider integers are most often indices, and no table has fewer than two rows.
            return np.asarray(
                generator.integers(0, 128 if dtype.bits == 8 and dtype != "bool" else 2, shape)
            ).astype(dtype.numpy)
        numbers = np.asarray(generator.standard_normal(shape))
        return np.asarray(abs(numbers) if dtype is DType.float8_e8m0fnu else numbers).astype(dtype.numpy)

    return _feeds(inputs, dims, draw)


def _is_mask(value: ValueInfo) -> bool:
    """A random one could hide every position."""
    return "mask" in value.name.lower()


def _bounds(inputs: Sequence[ValueInfo], ranges: Ranges | None) -> dict[str, Sequence[float]]:
    if ranges is None:
        return {}
    if not isinstance(ranges, Mapping):
        plain = [value for value in inputs if not _is_mask(value)]
        floats = [value for value in plain if "float" in value.type]
        ranges = {value.name: ranges for value in floats or plain}
    names = [value.name for value in inputs]
    for name, bounds in ranges.items():
        if name not in names:
            raise InputError(f"the model has no input named {name!r}; it has {', '.join(names)}.")
        if np.shape(bounds) != (2,) or not -math.inf < bounds[0] <= bounds[1] < math.inf:
            raise InputError(f"a range must be two finite numbers, the lower first, got {bounds!r}.")
    return dict(ranges)


def _uniform(
    generator: Generator, name: str, shape: list[int], dtype: DType, low: float, high: float
) -> NDArray[Any]:
    if dtype.startswith(("int", "uint", "bool")):
        least, most = (
            (0, 1)
            if dtype == "bool"
            else (ml_dtypes.iinfo(dtype.numpy).min, ml_dtypes.iinfo(dtype.numpy).max)
        )
        if not least <= math.ceil(low) <= math.floor(high) <= min(most, 2**63 - 1):
            raise InputError(
                f"input {name!r} is {dtype}, which does not hold the range from {low:g} to {high:g}."
            )
        return np.asarray(generator.integers(math.ceil(low), math.floor(high), shape, endpoint=True)).astype(
            dtype.numpy
        )
    return np.asarray(generator.uniform(low, high, shape)).astype(dtype.numpy)


@contextlib.contextmanager
def explaining_default_dims(
    inputs: Sequence[ValueInfo], dims: Mapping[str, int] | None, refusal: type[Exception] = ModelError
) -> Iterator[None]:
    """Around a run on made-up feeds: a model that fails at sizes of 1 may be valid at others."""
    try:
        yield
    except (ModelError, InputError, refusal) as error:
        labels = (label for value in inputs for label in _labels(value) if isinstance(label, str))
        if not (unset := [label for label in dict.fromkeys(labels) if label not in (dims or {})]):
            raise
        options = " ".join(f"--dim {shlex.quote(f'{label}=N')}" for label in unset)
        raise InputError(
            f"the model does not run on random inputs whose dynamic dims are 1. Give sizes with {options}, "
            f"or real inputs with --input.\nAt these sizes: {error}"
        ) from error


def array_for(value: ValueInfo, data: Any) -> NDArray[Any]:
    """Bare values as an array of this input's dtype. What `Model.run` refuses is refused, in its words."""
    if data is None:
        raise InputError(f"input {value.name!r} must be {value.type}, got None.")
    try:
        array = _core.Tensor(data, value.dtype).numpy()
    except InputError as error:
        raise InputError(f"input {value.name!r} must be {value.type}: {error}") from None
    return np.array(data, object) if value.dtype is DType.string else array  # Bytes stay bytes.


def blank_feeds(inputs: Sequence[ValueInfo], dims: Mapping[str, int] | None) -> dict[str, Any]:
    """Feeds of the right types that take no memory."""

    def blank(_: ValueInfo, shape: list[int], dtype: DType) -> NDArray[Any]:
        return np.broadcast_to(np.array("" if dtype is DType.string else 1, dtype.numpy), shape)

    return _feeds(inputs, dims, blank)


def _feeds(
    inputs: Sequence[ValueInfo],
    dims: Mapping[str, int] | None,
    make: Callable[[ValueInfo, list[int], DType], NDArray[Any]],
) -> dict[str, Any]:
    dims = dims or {}
    labels = {value.name: _labels(value) for value in inputs}
    known = list(dict.fromkeys(label for each in labels.values() for label in each if isinstance(label, str)))
    for name, extent in dims.items():
        if name not in known:
            raise InputError(
                f"the model has no dim named {name!r}; it has {', '.join(known) or 'no dynamic ones'}."
            )
        if not hasattr(extent, "__index__") or extent < 0:
            raise InputError(f"dim {name!r} must be a whole number that is not negative, got {extent!r}.")
        if extent > _LARGEST_EXTENT:
            raise InputError(f"dim {name!r} is too large: a tensor may have at most 2^48 elements.")

    feeds: dict[str, Any] = {}
    for value in inputs:
        if value.dtype is None or "map<" in value.type:
            raise InputError(f"input {value.name!r} is {value.type}, so it cannot be made up. Pass feeds.")
        shape = [
            operator.index(dims.get(label, 1)) if isinstance(label, str) else label
            for label in labels[value.name]
        ]
        try:
            _core.element_count(shape)  # Refuses a shape past the limits.
            array = make(value, shape, value.dtype)
        except MemoryError as error:
            raise OutOfMemoryError(
                f"input {value.name!r} is too large as {value.dtype}{shape}: {error}"
            ) from None
        feeds[value.name] = [array] if "sequence<" in value.type else array
    return feeds


def _labels(value: ValueInfo) -> list[int | str]:
    """Each extent, or the key that sets it in `dims`."""
    shape = (None,) if value.shape is None else value.shape
    return [f"{value.name}[{axis}]" if dim is None else dim for axis, dim in enumerate(shape)]
