"""Hold results against the expectations, and bring the expectations file up to date."""

from __future__ import annotations

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from sardonyx._files import write_text
from sardonyx.testing._conformance.suites import Case
from sardonyx.testing._conformance.workers import Result
from sardonyx.testing._expectations import FAILURES, FORMAT_VERSION, Expectation, is_blank
from sardonyx.testing._targets import Target

REPORT_VERSION = 1
STATUSES = ("passed", *FAILURES, "expected", "fixed")
_REASON_LENGTH = 200


@dataclass
class Run:
    """The results of one suite on some targets, with the expectations that apply to them."""

    suite: str
    cases: Sequence[Case]  # All of the suite, whatever was selected.
    targets: Sequence[Target]
    expectations: Sequence[Expectation]
    results: list[Result] = field(default_factory=list)
    is_complete: bool = True  # False while cases are still to run, and for good if the run is stopped.

    def __post_init__(self) -> None:
        ordered = sorted(self.cases, key=lambda case: case.name)
        self._covered = {entry: _covered_cases(entry, ordered) for entry in self.expectations}
        self._entries: dict[tuple[str, str], list[Expectation]] = defaultdict(list)
        for entry, cases in self._covered.items():
            for target in self._concerned(entry):
                for case in cases:
                    self._entries[target, case.name].append(entry)

    def _concerned(self, entry: Expectation) -> list[Target]:
        return [target for target in self.targets if entry.concerns(self.suite, target)]

    def entries(self, result: Result) -> list[Expectation]:
        return self._entries.get((result.target, result.case.name), [])

    def status(self, result: Result) -> str:
        """The outcome, or "expected" for a known failure, or "fixed" for a known failure that passes."""
        entries = self.entries(result)
        if result.outcome == "passed":
            return "fixed" if entries else "passed"
        return "expected" if any(entry.allows(result.outcome) for entry in entries) else result.outcome

    def explanation(self, result: Result) -> str:
        status, entries = self.status(result), self.entries(result)
        if status == "fixed":
            return f"passes, but {entries[0]} expects it to fail: {entries[0].reason}"
        if status == "expected":
            return next(entry.reason for entry in entries if entry.allows(result.outcome))
        return result.message + (f"\n(it was expected to be {entries[0].outcome})" if entries else "")

    def is_good(self, result: Result) -> bool:
        return self.status(result) in ("passed", "expected")

    @property
    def ok(self) -> bool:
        return self.is_complete and all(map(self.is_good, self.results))

    @property
    def unmatched(self) -> list[Expectation]:
        return [entry for entry, cases in self._covered.items() if not cases and self._concerned(entry)]

    def counts(self, target: str) -> dict[str, int]:
        counts = Counter(self.status(result) for result in self.results if result.target == target)
        return {status: counts[status] for status in STATUSES}

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": REPORT_VERSION,
            "suite": self.suite,
            "onnx": onnx.__version__,
            "ok": self.ok,
            "complete": self.is_complete,
            "summary": {target.name: self.counts(target) for target in self.targets},
            "unmatched_expectations": [str(entry) for entry in self.unmatched],
            "results": [
                {
                    "name": result.case.name,
                    "target": result.target.name,
                    "op": result.case.op,
                    "opset": result.case.opset,
                    "dtype": result.case.dtypes[0],
                    "outcome": result.outcome,
                    "status": self.status(result),
                    "message": self.explanation(result),
                    "seconds": round(result.seconds, 4),
                }
                for result in self.results
            ],
        }

    def update_expectations(self, path: Path) -> None:
        """Make the file describe this run. Entries that still hold stay as written, comments included."""
        import tomlkit
        from tomlkit.items import Array

        document = tomlkit.parse(
            f"version = {FORMAT_VERSION}\n" if is_blank(path) else path.read_text(encoding="utf-8-sig")
        )
        stale: dict[Expectation, set[str]] = defaultdict(set)
        for result in self.results:
            for entry in self.entries(result):
                if not entry.allows(result.outcome) and not self.is_good(result):
                    stale[entry].add(result.target)
        for entry in self.unmatched:
            if entry.suite == self.suite:  # Any other may be meant for another suite.
                stale[entry].update(self._concerned(entry))

        rows: dict[tuple[str, Case], tuple[str | None, str]] = {}
        results = {(result.target.name, result.case.name): result for result in self.results}
        tables: Any = document.get("expect", [])
        for index, entry in reversed(list(enumerate(self.expectations))):
            if entry not in stale:
                continue
            others = [name for name in entry.targets or () if name not in stale[entry]]
            if stale[entry] <= set(entry.targets or ()) and others:
                tables[index]["targets"], released = others, sorted(stale[entry])
            else:
                del tables[index]
                released = [target.name for target in self._concerned(entry)]
            # What the entry still rightly covered, or covered outside this run, keeps its reason.
            for target in released:
                for case in self._covered[entry]:
                    known = results.get((target, case.name))
                    if known is None or entry.allows(known.outcome):
                        rows[target, case] = entry.outcome, entry.reason
        for result in self.results:
            if self.status(result) in FAILURES:
                reason = result.message.partition("\n")[0][:_REASON_LENGTH] or result.outcome
                rows[result.target.name, result.case] = result.outcome, reason
        added = []
        for table in self._tables(rows):
            if isinstance(tables, Array):  # TOML lets no [[expect]] follow `expect = [...]`.
                tables.multiline(True).append(table)
            else:
                added.append(f"[[expect]]\n{tomlkit.dumps(table)}")
        write_text(path, "\n".join([tomlkit.dumps(document).rstrip() + "\n", *added]))

    def _tables(self, rows: dict[tuple[str, Case], tuple[str | None, str]]) -> list[dict[str, Any]]:
        """An entry per case; in the matrix, one for all the dtypes of an operator that fail alike."""
        alike: dict[tuple[str, int, str], list[Case]] = defaultdict(list)
        for case in self.cases:
            alike[case.op, case.opset, case.dtypes[0]].append(case)
        outcomes = {key: outcome for key, (outcome, _) in rows.items()}
        tables: dict[tuple[str, str, str], dict[str, Any]] = {}
        for (target, case), (outcome, reason) in rows.items():
            siblings = alike[case.op, case.opset, case.dtypes[0]]
            grouped = self.suite == "matrix" and all(
                outcomes.get((target, c), "") == outcome for c in siblings
            )
            pattern = f"{case.op}-{case.opset}-*" if grouped else case.name
            table = tables.setdefault(
                (target, pattern, outcome or ""),
                {"pattern": pattern, "suite": self.suite, "targets": [target], "dtypes": []}
                | {"outcome": outcome, "reason": reason},
            )
            if grouped and case.dtypes[0] not in table["dtypes"]:
                table["dtypes"].append(case.dtypes[0])
        return [{key: value for key, value in tables[key].items() if value} for key in sorted(tables)]


def _covered_cases(entry: Expectation, ordered: Sequence[Case]) -> list[Case]:
    """Only names that start as the pattern does are tried, since a file can hold an entry per case."""
    prefix = re.split(r"[*?]", entry.pattern)[0]
    start = bisect.bisect_left(ordered, prefix, key=lambda case: case.name)
    stop = bisect.bisect_right(ordered, prefix, key=lambda case: case.name[: len(prefix)])
    return [case for case in ordered[start:stop] if entry.covers(case.name, case.opset, case.dtypes)]
