"""Made-up feeds, from a model's declared inputs."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.random import default_rng
from numpy.typing import NDArray

from sardonyx import _core
from sardonyx._dtypes import DType
from sardonyx._errors import InputError, OutOfMemoryError
from sardonyx._read.types import ValueInfo

_LARGEST_EXTENT = 1 << 48


def random_feeds(inputs: Sequence[ValueInfo], dims: Mapping[str, int] | None, seed: int) -> dict[str, Any]:
    generator = default_rng(seed)

    def draw(value: ValueInfo, shape: list[int], dtype: DType) -> NDArray[Any]:
        if dtype is DType.string:
            return np.array(generator.choice(["a", "b", "c"], shape), dtype=object)
        if "mask" in value.name.lower():  # A random one could hide every position.
            return np.ones(shape, dtype.numpy)
        if dtype.startswith(("int", "uint", "bool")):
            # Wider integers are most often indices, and no table has fewer than two rows.
            return np.asarray(
                generator.integers(0, 128 if dtype.bits == 8 and dtype != "bool" else 2, shape)
            ).astype(dtype.numpy)
        numbers = np.asarray(generator.standard_normal(shape))
        return np.asarray(abs(numbers) if dtype is DType.float8_e8m0fnu else numbers).astype(dtype.numpy)

    return _feeds(inputs, dims, draw)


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
