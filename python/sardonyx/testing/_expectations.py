"""The expectations file: which cases are known to fail on which targets, and why."""

from __future__ import annotations

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from sardonyx.testing._axes import glob_matches, select_dtypes, select_opsets
from sardonyx.testing._targets import get_target, target_matches

FORMAT_VERSION = 1
SUITES = ("onnx", "matrix", "random", "folder", "pytest")
FAILURES = ("wrong", "refused", "crashed", "timeout")


@dataclass(frozen=True)
class Expectation:
    """One `[[expect]]` table. A field left out puts no limit on what the entry covers."""

    pattern: str
    reason: str
    targets: tuple[str, ...] | None = None
    opsets: tuple[int, ...] | None = None
    dtypes: tuple[str, ...] | None = None
    suite: str | None = None
    outcome: str | None = None

    def concerns(self, suite: str, target: str | None) -> bool:
        return self.suite in (None, suite) and (
            self.targets is None
            or (target is not None and any(target_matches(target, pattern) for pattern in self.targets))
        )

    def covers(self, name: str, opset: int | None, dtypes: Iterable[str]) -> bool:
        return (
            glob_matches(name, self.pattern)
            and (self.opsets is None or opset in self.opsets)
            and (self.dtypes is None or not set(self.dtypes).isdisjoint(dtypes))
        )

    def allows(self, outcome: str) -> bool:
        return outcome != "passed" and self.outcome in (None, outcome)

    def __str__(self) -> str:
        return repr(self.pattern) + (f" on {', '.join(self.targets)}" if self.targets else "")


def is_blank(path: Path) -> bool:
    """Whether there is no file yet, or an empty one."""
    return not path.exists() or path.stat().st_size == 0


def read_expectations(path: Path) -> list[Expectation]:
    """The entries of a file, in order. A mistake in it is a ValueError that says where."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not UTF-8 TOML: {error}") from None
    if (version := document.pop("version", None)) != FORMAT_VERSION:
        found = "none" if version is None else f"version = {version!r}"
        raise ValueError(f"{path}: expected 'version = {FORMAT_VERSION}' at the top, got {found}")
    tables = document.pop("expect", [])
    if document or not isinstance(tables, list):
        raise ValueError(
            f"{path}: expected [[expect]] tables, got the key {next(iter(document), 'expect')!r}"
        )
    entries = []
    for number, table in enumerate(tables, 1):
        try:
            entries.append(_parse_entry(table))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}, entry {number}: {error}") from None
    return entries


def _parse_entry(table: Any) -> Expectation:
    keys = [field.name for field in fields(Expectation)]
    if not isinstance(table, dict):
        raise ValueError(f"expected a table, got {table!r}")
    if unknown := [key for key in table if key not in keys]:
        raise ValueError(f"unknown key {unknown[0]!r}: expected {', '.join(keys)}")
    for key in ("pattern", "reason"):
        if not isinstance(table.get(key), str) or not table[key].strip():
            raise ValueError(f"{key!r} must be given, as text")
    for key, choices in (("suite", SUITES), ("outcome", FAILURES)):
        if key in table and table[key] not in choices:
            raise ValueError(f"{key!r} must be one of {', '.join(choices)}, got {table[key]!r}")
    entry = dict(table)
    if (targets := table.get("targets")) is not None:
        names = targets if isinstance(targets, list) else [targets]
        entry["targets"] = tuple(name if "*" in str(name) else get_target(name).name for name in names)
    if (opsets := table.get("opsets")) is not None:
        if isinstance(opsets, dict) and not set(opsets) <= {"min", "max"}:
            raise ValueError(f"'opsets' must be a list or a table of min and max, got {opsets!r}")
        entry["opsets"] = tuple(
            select_opsets(**opsets) if isinstance(opsets, dict) else select_opsets(opsets)
        )
    if "dtypes" in table:
        entry["dtypes"] = tuple(select_dtypes(table["dtypes"]))
    return Expectation(**entry)
