"""The pytest plugin. Enable it with `pytest_plugins = ["sardonyx.testing.plugin"]` or `-p`."""

from __future__ import annotations

import dataclasses
import itertools
import unittest
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

import pytest

from sardonyx.testing import _targets
from sardonyx.testing._axes import NEWEST_OPSET, flatten, select_dtypes, select_opsets
from sardonyx.testing._expectations import Expectation, read_expectations
from sardonyx.testing._parametrize import Point, require
from sardonyx.testing._targets import (
    Selection,
    Target,
    current_selection,
    get_target,
    is_target_name,
    target_matches,
)

__all__: list[str] = []

_MARKS = (
    "targets(*names): run on these test targets only",
    "exclude_targets(*names): do not run on these test targets",
    "known_failing_targets(*names, reason=): must fail on these test targets",
    "opsets(*opsets, min=, max=): the values of the opset fixture",
    "dtypes(*names): the values of the dtype fixture; also 'floats', 'ints' and 'all'",
    "requires_cuda(min_capability=None): skip without a CUDA GPU of this compute capability",
)
_SCOPES: tuple[Any, ...] = ("function", "class", "module", "package", "session")
_POINT = pytest.StashKey[Point]()
_MISSING = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("sardonyx")
    group.addoption("--targets", dest="sardonyx_targets", metavar="A,B", help="the test targets to run on")
    group.addoption(
        "--require-targets", action="store_true", help="fail, not skip, where a target is not available"
    )
    group.addoption(
        "--expectations", dest="sardonyx_expectations", metavar="FILE", help="a TOML file of known failures"
    )
    parser.addini("sardonyx_targets", "the default test targets", type="args")
    parser.addini("sardonyx_expectations", "the default file of known failures")


def pytest_configure(config: pytest.Config) -> None:
    for mark in _MARKS:
        config.addinivalue_line("markers", mark)
    path = config.getoption("sardonyx_expectations")
    if not path and (ini := config.getini("sardonyx_expectations")):
        path = config.rootpath / ini
    try:
        selection = Selection.resolve(
            config.getoption("sardonyx_targets"),
            ",".join(config.getini("sardonyx_targets")),
            config.getoption("require_targets"),
        )
        expectations = read_expectations(Path(path)) if path else []
    except (OSError, ValueError) as error:
        raise pytest.UsageError(str(error)) from None
    _targets.selections.append(selection)
    config.add_cleanup(lambda: _targets.selections.remove(selection))
    config.pluginmanager.register(_Session(expectations), "sardonyx-session")


# The scope lets any fixture ask for these. How long a value lives is set for each test, by `_widest_scope`.
@pytest.fixture(scope="session")
def target(request: pytest.FixtureRequest) -> Target:
    """Each test target in turn: `target.run(model, feeds)`, `target.load(model)`, `target.name`."""
    return get_target(_parameter(request))


@pytest.fixture
def dev(request: pytest.FixtureRequest) -> str:
    """The test target's device, as `sardonyx.Tensor` and PyTorch spell it."""
    name = request.param if hasattr(request, "param") else request.getfixturevalue("target")
    return get_target(name).device


@pytest.fixture(scope="session")
def opset(request: pytest.FixtureRequest) -> int:
    """Each opset of the `opsets` mark in turn; without the mark, the newest."""
    return int(_parameter(request))


@pytest.fixture(scope="session")
def dtype(request: pytest.FixtureRequest) -> str:
    """The name of each dtype of the `dtypes` mark in turn; without the mark, "float32"."""
    return str(_parameter(request))


def _parameter(request: pytest.FixtureRequest) -> Any:
    if not hasattr(request, "param"):
        pytest.fail(
            f"name {request.fixturename!r} among the arguments of the test or a fixture", pytrace=False
        )
    return request.param


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None]:
    # Going last shows what the project parametrizes itself, by whatever means. pytest has no public way
    # to ask that, or to put the ids of a later parametrization first.
    yield
    calls = metafunc._calls
    taken = calls[0].params if calls else {}
    names = [
        name for name in ("target", "dev", "opset", "dtype") if name not in taken and _is_ours(metafunc, name)
    ]
    if "dev" in names and "target" in taken and all(is_target_name(c.params["target"]) for c in calls):
        names.remove("dev")  # It follows the project's own list of targets.
    if not names:
        return
    try:
        points = _points(metafunc.definition, names)
    except (TypeError, ValueError) as error:
        raise pytest.fail.Exception(f"{metafunc.definition.nodeid}: {error}", pytrace=False) from None
    rows = [[getattr(point, "target" if name == "dev" else name) for name in names] for point in points]
    metafunc.parametrize(
        names, rows, ids=[point.id for point in points], indirect=True, scope=_widest_scope(metafunc, names)
    )
    metafunc._calls = [
        dataclasses.replace(call, _idlist=[*call._idlist[-1:], *call._idlist[:-1]])
        for call in metafunc._calls
    ]


def _is_ours(owner: Any, name: str) -> bool:
    """Whether a test gets this name from the plugin, directly or through fixtures that extend it."""
    info = owner.definition._fixtureinfo if isinstance(owner, pytest.Metafunc) else owner._fixtureinfo
    for fixture in reversed(info.name2fixturedefs.get(name, ())):
        if fixture.func.__module__ == __name__:
            return True
        if name not in fixture.argnames:
            break
    return False


def _widest_scope(metafunc: pytest.Metafunc, names: list[str]) -> Any:
    """A module's fixture that loads a model per target needs the target to live as long as it does."""
    fixtures = [overrides[-1] for overrides in metafunc.definition._fixtureinfo.name2fixturedefs.values()]
    scopes = [fixture.scope for fixture in fixtures if not set(names).isdisjoint(fixture.argnames)]
    return max(scopes, key=_SCOPES.index, default="function")


def _patterns(mark: pytest.Mark) -> list[str]:
    return [name if "*" in str(name) else get_target(name) for name in flatten(mark.args)]


def _names_target(mark: pytest.Mark, target: str) -> bool:
    return any(target_matches(target, pattern) for pattern in _patterns(mark))


def _points(node: pytest.Item, names: Iterable[str]) -> list[Point]:
    axes: dict[str, list[Any]] = {"target": [None], "opset": [None], "dtype": [None]}
    if "target" in names or "dev" in names:
        selection, only = current_selection(), node.get_closest_marker("targets")
        axes["target"] = [
            target
            for target in (selection.narrow(_patterns(only)) if only else selection.targets)
            if not any(_names_target(mark, target) for mark in node.iter_markers("exclude_targets"))
        ]
    if "opset" in names:
        mark = node.get_closest_marker("opsets")
        axes["opset"] = select_opsets(*mark.args, **mark.kwargs) if mark else [NEWEST_OPSET]
    if "dtype" in names:
        mark = node.get_closest_marker("dtypes")
        axes["dtype"] = select_dtypes(*mark.args) if mark else ["float32"]
    return [Point(*values) for values in itertools.product(*axes.values())]


def _point_of(item: pytest.Item) -> Point:
    if point := getattr(getattr(item, "function", None), "sardonyx_point", None):
        return Point(*point)
    params = item.callspec.params if hasattr(item, "callspec") else {}
    names = [params[name] for name in ("target", "dev") if name in params and _is_ours(item, name)]
    if not names and "target" in params and _is_ours(item, "dev"):
        names = [params["target"]]
    target = get_target(names[0]) if names and is_target_name(names[0]) else None
    return Point(target, params.get("opset"), str(params["dtype"]) if "dtype" in params else None)


def _rules_out(item: pytest.Item, point: Point) -> bool:
    """Whether marks exclude a test that `parametrize_class` made without seeing them."""
    opsets = item.get_closest_marker("opsets")
    if opsets and point.opset and point.opset not in select_opsets(*opsets.args, **opsets.kwargs):
        return True
    only = item.get_closest_marker("targets")
    return (only is not None and not _names_target(only, point.target or "")) or any(
        _names_target(mark, point.target or "") for mark in item.iter_markers("exclude_targets")
    )


def _require_cuda(point: Point, min_capability: Any = None) -> None:
    __tracebackhide__ = True
    device = point.target.device if point.target and point.target.device.startswith("cuda:") else "cuda"
    if reason := get_target(device).unavailable:
        raise (RuntimeError if current_selection().required else unittest.SkipTest)(f"needs CUDA: {reason}")
    if min_capability is None:
        return
    needed = (
        ".".join(map(str, min_capability)) if isinstance(min_capability, tuple | list) else min_capability
    )
    found = "{}.{}".format(*_targets.cuda_capability(int(device.partition(":")[2] or 0)))
    if float(found) < float(needed):
        raise unittest.SkipTest(f"needs compute capability {needed}, and the GPU has {found}")


class _Session:
    """Applies known failures and keeps the tally. All that it counts travels on reports, for pytest-xdist."""

    def __init__(self, expectations: list[Expectation]) -> None:
        self.expectations = expectations
        self.tally: dict[str, Counter[str]] = defaultdict(Counter)
        self.skip_reasons: dict[str, str] = {}
        self.unmatched: list[str] = []

    @pytest.hookimpl(tryfirst=True)  # Before -k deselects anything.
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        used: set[Expectation] = set()
        for item in items:
            point = item.stash[_POINT] = _point_of(item)
            try:
                reasons = self._marked_failures(item, point)
            except (TypeError, ValueError) as error:
                raise pytest.UsageError(f"{item.nodeid}: {error}") from None
            entries = self._entries(item, point)
            used.update(entries)
            for reason in reasons + [entry.reason for entry in entries]:
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
        targets = {item.stash[_POINT].target for item in items}
        self.unmatched = [
            str(entry)
            for entry in self.expectations
            if entry not in used and any(entry.concerns("pytest", target) for target in targets)
        ]
        if hasattr(config, "workeroutput"):
            config.workeroutput["sardonyx_unmatched"] = self.unmatched

    @staticmethod
    def _marked_failures(item: pytest.Item, point: Point) -> list[str]:
        return [
            mark.kwargs.get("reason") or f"known to fail on {point.target}"
            for mark in item.iter_markers("known_failing_targets")
            if point.target and _names_target(mark, point.target)
        ]

    def _entries(self, item: pytest.Item, point: Point) -> list[Expectation]:
        names = (item.nodeid, item.nodeid.partition("[")[0], item.name, item.name.partition("[")[0])
        return [
            entry
            for entry in self.expectations
            if entry.concerns("pytest", point.target)
            and any(entry.covers(name, point.opset, [point.dtype or ""]) for name in names)
        ]

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self.unmatched = getattr(node, "workeroutput", {}).get("sardonyx_unmatched", self.unmatched)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        point = item.stash.get(_POINT, Point())
        try:
            if hasattr(getattr(item, "function", None), "sardonyx_point") and _rules_out(item, point):
                raise unittest.SkipTest("excluded by a mark")
            if point.target:
                own_list = "target" in getattr(item, "fixturenames", ()) and not _is_ours(item, "target")
                require(point.target, if_chosen=not own_list)
            for mark in item.iter_markers("requires_cuda"):
                _require_cuda(point, *mark.args, **mark.kwargs)
        except unittest.SkipTest as skip:
            raise pytest.skip.Exception(str(skip), _use_item_location=True) from None
        except RuntimeError as error:
            item.stash[_MISSING] = True
            raise pytest.fail.Exception(str(error), pytrace=False) from None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if item.stash.get(_MISSING, False) and hasattr(report, "wasxfail"):
            # A known failure is no excuse for a required target that is missing.
            del report.wasxfail
            report.outcome = "failed"
        if target := item.stash.get(_POINT, Point()).target:
            report.sardonyx_target = target.name
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        name = getattr(report, "sardonyx_target", None)
        if name is None or (report.passed and report.when != "call"):
            return
        outcome = "expected" if report.skipped and hasattr(report, "wasxfail") else report.outcome
        self.tally[name][outcome] += 1
        skip_message = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
        if reason := skip_message.partition(" is not available: ")[2]:
            self.skip_reasons[name] = reason

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.tally:
            terminalreporter.section("test targets")
            names = dict.fromkeys([*current_selection().targets, *sorted(self.tally)])
            for name in names:
                counts = self.tally[name]
                line = ", ".join(
                    f"{counts[kind]} {kind}" for kind in ("passed", "failed", "expected", "skipped")
                )
                unused = counts.total() == counts["skipped"]
                if unused:
                    line += (
                        f" (never used: {self.skip_reasons[name]})"
                        if name in self.skip_reasons
                        else " (never used)"
                    )
                terminalreporter.line(
                    f"{name:<{max(map(len, names))}}  {line}", red=counts["failed"] > 0, yellow=unused
                )
        for entry in self.unmatched:
            terminalreporter.line(f"The expectation {entry} matches no collected test.", yellow=True)
