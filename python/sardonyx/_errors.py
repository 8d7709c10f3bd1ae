"""The errors that Sardonyx raises."""

import builtins
from typing import Any


class Error(Exception):
    """The base of every error that Sardonyx raises."""

    __module__ = "sardonyx"


class ModelError(Error):
    """The file is not a valid model."""

    __module__ = "sardonyx"


class UnsupportedError(Error):
    """The model is valid, but needs something that Sardonyx does not have, or is past a limit."""

    __module__ = "sardonyx"


class InputError(Error, ValueError):
    """A feed or an argument is not what was expected."""

    __module__ = "sardonyx"


class TargetError(Error):
    """The target is unknown or unavailable, or its device failed."""

    __module__ = "sardonyx"


class OutOfMemoryError(Error, MemoryError):
    """Memory ran out, or a run needed more than its `memory_limit`."""

    __module__ = "sardonyx"


class TimeoutError(Error, builtins.TimeoutError):
    """A run took longer than its `timeout`."""

    __module__ = "sardonyx"


class ToleranceError(Error):
    """No conversion is within the tolerance. `best` is the `Conversion` with the least error."""

    __module__ = "sardonyx"

    def __init__(self, message: str, best: Any = None) -> None:
        super().__init__(message)
        self.best = best

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args  # A conversion's weights are the engine's, and cannot be pickled.
