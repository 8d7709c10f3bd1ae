"""The two sides of a comparison, and what else its parts share."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx
from rich.progress import Progress

from sardonyx._errors import InputError, TargetError
from sardonyx.testing._axes import select_dtypes
from sardonyx.testing._compare import to_numpy
from sardonyx.testing._isolation import Failure, Worker, attempt
from sardonyx.testing._targets import Target, get_target
from sardonyx.testing._verify.measure import PRECISIONS
from sardonyx.testing._verify.storage import Scratch

# The default timeout. An engine that compiles its kernels takes about a second for each.
_SECONDS, _SECONDS_PER_NODE = 60, 2


class Wrapper(NamedTuple):
    """Puts a model's nodes inside a body, and takes the wrapping off each output."""

    wrap: Callable[[onnx.ModelProto], onnx.ModelProto]
    unwrap: Callable[[Any], Any]


class SideFailure(TargetError):
    """One side refused a model, crashed, hung, or gave the wrong number of outputs."""

    def __init__(self, side: Side, failure: Failure) -> None:
        super().__init__(f"{side} cannot run the model: {failure.message.partition(chr(10))[0]}")
        self.side, self.failure = side, failure


@dataclass(frozen=True)
class Side:
    """A test target, perhaps at a precision of its own. Without a worker it runs in this process."""

    target: Target
    options: Mapping[str, Any]
    scratch: Scratch
    timeout: float | None
    worker: Worker | None
    wrappers: tuple[Wrapper, ...] = ()  # From the innermost.

    @property
    def precision(self) -> str | None:
        return self.options.get("precision")

    def __str__(self) -> str:
        return f"{self.target} in {self.precision}" if self.precision else self.target.name

    def run(self, model: onnx.ModelProto, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return self.run_all(model, [feeds])[0]

    def run_all(self, model: onnx.ModelProto, feed_sets: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """The outputs for each set, from one loaded model. Raises a SideFailure."""
        wrapped = functools.reduce(lambda inner, wrapper: wrapper.wrap(inner), self.wrappers, model)
        arguments = self.scratch.source(wrapped), feed_sets, self.options
        seconds = self.timeout or _SECONDS + _SECONDS_PER_NODE * len(model.graph.node)
        try:
            if self.worker:
                results = self.worker.call(seconds, _plain_attempt, *arguments)
            else:
                results = _plain_attempt(self.target, *arguments)
        except Failure as failure:
            raise SideFailure(self, failure) from failure
        names = [
            (inner.name, outer.name)
            for inner, outer in zip(model.graph.output, wrapped.graph.output, strict=True)
        ]
        return [{inner: self._unwrap(outputs[outer]) for inner, outer in names} for outputs in results]

    def _unwrap(self, value: Any) -> Any:
        return functools.reduce(lambda outer, wrapper: wrapper.unwrap(outer), reversed(self.wrappers), value)


def _plain_attempt(target: Target, *arguments: Any) -> list[dict[str, Any]]:
    return [
        {name: _plain(value) for name, value in outputs.items()} for outputs in attempt(target, *arguments)
    ]


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, dict) else to_numpy(value)


@dataclass(frozen=True)
class Engines:
    """Starts sides, and stops their processes when `stack` closes."""

    stack: contextlib.ExitStack
    scratch: Scratch
    threads: int | None
    timeout: float | None
    isolate: bool

    def side(self, name: str, precision: Any = None, **options: Any) -> Side:
        try:
            target = get_target(name)
            precisions = [] if precision is None else select_dtypes(precision)
        except ValueError as error:
            raise InputError(str(error)) from None
        if precision is not None:
            if len(precisions) != 1 or precisions[0] not in PRECISIONS:
                raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
            if not target.is_sardonyx:
                raise InputError(f"precision applies to Sardonyx's own targets, not to {target.name!r}")
            options["precision"] = precisions[0]
        worker = None
        # onnx's evaluator is NumPy: it does not crash, and is so slow that it would pass for hung.
        if self.isolate and target != "reference" and target.is_importable:
            worker = self.stack.enter_context(contextlib.closing(Worker(target)))
        elif reason := target.unavailable:
            raise TargetError(f"{target} is not available: {reason}")
        return Side(target, options | {"threads": self.threads}, self.scratch, self.timeout, worker)


@dataclass(frozen=True)
class Setting:
    """`subject` is checked against `oracle`. `yardstick` starts a side in float64."""

    subject: Side
    oracle: Side
    yardstick: Callable[[], Side]
    rtol: float | None
    atol: float | None
    scratch: Scratch
    bar: Progress

    def quiet(self) -> Setting:
        """For the examination of a part, which shows no progress of its own."""
        return dataclasses.replace(self, bar=Progress(disable=True))
