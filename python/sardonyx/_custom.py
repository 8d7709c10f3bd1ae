"""Operators that the user computes in Python."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sardonyx._dtypes import DType, DTypeLike
from sardonyx._errors import Error, InputError, ModelError
from sardonyx._foreign import refuse_masked


@dataclass(frozen=True)
class CustomOp:
    """An operator for `load(custom_ops=)`. It takes the place of any other of the same domain and name.

    `fn` gets a node's inputs as NumPy arrays (None for an absent one), and as keywords those of the node's
    attributes that it has parameters for. It returns an array, or a tuple with one for each of
    `output_dtypes`. It runs on the host, whatever the target.
    """

    __module__ = "sardonyx"

    domain: str
    name: str
    fn: Callable[..., Any]
    output_dtypes: Sequence[DTypeLike]

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise InputError(f"fn must be callable, got {type(self.fn).__name__}.")
        given = self.output_dtypes if isinstance(self.output_dtypes, list | tuple) else [self.output_dtypes]
        object.__setattr__(self, "output_dtypes", tuple(DType(dtype) for dtype in given))


def custom_function(
    op: CustomOp, attributes: Mapping[str, Any], outputs: int, node: str
) -> Callable[..., list[Any]]:
    if outputs > len(op.output_dtypes):
        raise ModelError(f"it has {outputs} outputs, but its CustomOp declares {len(op.output_dtypes)}")
    keywords = _accepted(op.fn, attributes)
    subject = f"node '{node}' ({op.domain}.{op.name})"

    def function(*inputs: Any) -> list[Any]:
        # Copies both ways: `fn` may write to its arguments, and may keep what it returns.
        try:
            returned = op.fn(*(x.copy() if isinstance(x, np.ndarray) else x for x in inputs), **keywords)
        except Exception as error:
            error.add_note(f"in the function of {subject}")
            raise
        results = returned if isinstance(returned, tuple | list) else [returned]
        if len(results) != len(op.output_dtypes):
            raise Error(
                f"{subject}: its function must return {len(op.output_dtypes)} arrays, got {len(results)}"
            )
        for result in results:
            refuse_masked(result, f"{subject}: a result of its function")
        arrays = [np.array(result) for result in results]
        for array, dtype in zip(arrays, op.output_dtypes, strict=True):
            if DType(array.dtype) is not dtype:
                raise Error(
                    f"{subject}: its function must return {dtype}, got {array.dtype}{list(array.shape)}"
                )
        return arrays

    return function


def _accepted(fn: Callable[..., Any], attributes: Mapping[str, Any]) -> Mapping[str, Any]:
    if not attributes or isinstance(fn, np.ufunc):
        return {}
    try:
        parameters = inspect.signature(fn).parameters
    except ValueError:  # A built-in function need not have one.
        return {}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return attributes
    return {name: value for name, value in attributes.items() if name in parameters}
