"""Operators that an optional Python library computes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

# From a node's input arrays to its output arrays.
Function = Callable[..., Sequence[Any]]

# Each makes a node's function from its attributes, at load.
PYTHON_OPERATORS: dict[tuple[str, str], Callable[[Mapping[str, Any]], Function]] = {}
