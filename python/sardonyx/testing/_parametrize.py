"""Helpers for test modules: shared parameters, running a file as a script, and unittest classes."""

from __future__ import annotations

import functools
import inspect
import itertools
import re
import sys
import unittest
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from sardonyx.testing._axes import flatten, select_opsets
from sardonyx.testing._targets import Target, current_selection

TestClass = TypeVar("TestClass", bound=type[unittest.TestCase])


class Point(NamedTuple):
    """Where one test lies on the axes that it uses."""

    target: Target | None = None
    opset: int | None = None
    dtype: str | None = None

    @property
    def id(self) -> str:
        return "-".join(filter(None, (self.target, f"opset{self.opset}" if self.opset else None, self.dtype)))


def parameter(*values: Any, ids: Sequence[str] | None = None) -> Any:
    """A pytest fixture that takes each value in turn: `size = parameter(1, 128)` at the top of a module."""
    import pytest

    @pytest.fixture(params=values, ids=ids)
    def each_value(request: pytest.FixtureRequest) -> Any:
        return request.param

    return each_value


def main() -> NoReturn:
    """Run the calling file under pytest with the plugin, passing on the command line's options."""
    import pytest

    caller = inspect.stack(context=0)[1].filename
    sys.exit(pytest.main(["-p", "sardonyx.testing.plugin", caller, *sys.argv[1:]]))


def require(target: Target, *, if_chosen: bool = True) -> None:
    """Skip the running test if its target cannot run, or fail it if targets are required."""
    __tracebackhide__ = True
    selection = current_selection()
    if if_chosen and selection.leaves_out(target):
        raise unittest.SkipTest(f"{target} is not among the targets chosen for this run")
    if reason := target.unavailable:
        raise (RuntimeError if selection.required else unittest.SkipTest)(
            f"{target} is not available: {reason}"
        )


def parametrize_class(
    targets: str | Iterable[str] | None = None, opsets: Iterable[int] | None = None
) -> Callable[[TestClass], TestClass]:
    """Repeat each test of a `unittest.TestCase` for every target and opset.

    `test_add` becomes `test_add_cpu_opset17` and so on, and finds `self.target`, `self.dev` and `self.opset`
    set, in `setUp` too. `targets` defaults to the run's own. It works under both unittest and pytest.
    """
    selection = current_selection()
    if isinstance(targets, str):
        targets = targets.split(",")
    chosen = selection.targets if targets is None else selection.narrow(flatten(targets))
    versions: Sequence[int | None] = [None] if opsets is None else select_opsets(list(opsets))
    points = [Point(target, opset) for target, opset in itertools.product(chosen, versions)]

    def decorate(cls: TestClass) -> TestClass:
        for name in unittest.TestLoader().getTestCaseNames(cls):
            method = getattr(cls, name)
            setattr(cls, name, None)  # Unlike deleting, this also hides a test that is inherited.
            if hasattr(method, "sardonyx_point"):  # From a base class that is itself parametrized.
                method = method.__wrapped__
                name = method.__name__
            for point in points:
                setattr(cls, name + "_" + re.sub(r"\W", "_", point.id), _at_point(method, point))
        cls.setUp = _with_point(cls.setUp)  # type: ignore[method-assign, assignment]
        return cls

    return decorate


def _at_point(method: Callable[..., Any], point: Point) -> Callable[..., Any]:
    @functools.wraps(method)
    def test(self: unittest.TestCase) -> Any:
        return method(self)

    test.__dict__["sardonyx_point"] = point
    return test


def _with_point(set_up: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(set_up)
    def with_point(self: Any) -> None:
        if point := getattr(getattr(self, self._testMethodName), "sardonyx_point", None):
            require(point.target)
            self.target, self.dev, self.opset = point.target, point.target.device, point.opset
        set_up(self)

    return with_point
