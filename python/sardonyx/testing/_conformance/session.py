"""One run of a suite, which writes what it finds as it goes: a run that is killed keeps its results."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import os
import re
import stat
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from sardonyx._errors import Error
from sardonyx._files import is_stream, write_text
from sardonyx._progress import progress_bar
from sardonyx.testing._conformance import reports
from sardonyx.testing._conformance.suites import Case
from sardonyx.testing._conformance.verdicts import Run
from sardonyx.testing._conformance.workers import Result, Runner
from sardonyx.testing._layout import StoredCase

# The reports are written again after this many times as long as writing them took, and half a second.
_PAUSE_PER_WRITE = 30


class JsonPrinter:
    """Prints a report. If stdout is a file that nothing else writes to, each replaces the one before."""

    def __init__(self) -> None:
        self._start: int | None = None
        with contextlib.suppress(OSError, ValueError):  # Either stream may have no descriptor.
            sys.stdout.flush()
            descriptor = sys.stdout.fileno()
            status, start = os.fstat(descriptor), os.lseek(descriptor, 0, os.SEEK_CUR)
            is_appended = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND
            is_shared = is_appended or os.path.samestat(status, os.fstat(sys.stderr.fileno()))
            if stat.S_ISREG(status.st_mode) and start == status.st_size and not is_shared:
                self._start = start

    def print(self, run: Run, in_passing: bool) -> None:
        if self._start is not None:
            text = reports.json_text(run)
            sys.stdout.buffer.seek(self._start)
            sys.stdout.buffer.write(text.encode())
            sys.stdout.buffer.flush()
            sys.stdout.buffer.truncate()
        elif not in_passing:
            print(reports.json_text(run), end="", flush=True)


@dataclass
class Session:
    """`listed` says which results are printed as they come: "all", "bad" or None."""

    run: Run
    html: Path | None
    junit: Path | None
    json_file: Path | None
    printer: JsonPrinter | None
    failures: Path | None
    listed: str | None
    cases_folder: Path | None = None
    _has_news: bool = True  # Even with no result, or an earlier run's reports might pass for this one's.
    _next_write: float = 0.0

    def execute(self, cases: Sequence[Case], jobs: int, timeout: float, threads: int | None) -> None:
        runners = [Runner(target, jobs, timeout, threads) for target in self.run.targets]
        for runner in runners[1:]:  # The first shows at once whether it is available.
            runner.check_available()
        out, bar = Console(soft_wrap=True), progress_bar()
        if out.is_terminal and bar.console.is_terminal:
            out = bar.console  # Lines then scroll above the bar.
        with bar:
            for runner in runners:
                task = bar.add_task(runner.target.name, total=len(cases))
                with contextlib.closing(runner):
                    for result in runner.results(cases):
                        if result:
                            self._record(result, runner, out)
                            bar.advance(task)
                        self._checkpoint()
        self.run.is_complete = True

    def _record(self, result: Result, runner: Runner, out: Console) -> None:
        run = self.run
        run.results.append(result)
        self._has_news = True
        is_good = run.is_good(result)
        if not is_good and result.outcome != "passed":
            least = None
            if result.case.reduce:
                self._checkpoint()  # Reducing may take long.
                message, least = result.case.reduce(result.outcome, result.message, runner.prober(result))
                result = run.results[-1] = dataclasses.replace(result, message=message)
                self._has_news = True
            self._save(result, least)
        if self.listed == "all" or (self.listed == "bad" and not is_good):
            out.print(reports.result_line(run, result, verbose=self.listed == "all"), soft_wrap=True)

    def _save(self, result: Result, least: StoredCase | None) -> None:
        if self.failures is None:
            return
        target = re.sub(r"[^\w.-]", "-", result.target) if len(self.run.targets) > 1 else ""
        folder = self.failures / target / result.case.name
        places = [self.cases_folder, self.cases_folder / result.case.name] if self.cases_folder else []
        if folder.exists() and any(folder.resolve().is_relative_to(place.resolve()) for place in places):
            return  # It is one of the cases that are being run.
        try:
            case = least or result.case.build()
        except (Error, OSError):
            return  # A folder that cannot be read, which its result says.
        case.save(folder)

    def _checkpoint(self) -> None:
        if self._has_news and (start := time.monotonic()) >= self._next_write:
            self.write_reports(in_passing=True)
            self._next_write = time.monotonic() + 0.5 + _PAUSE_PER_WRITE * (time.monotonic() - start)

    def write_reports(self, in_passing: bool = False) -> None:
        """`in_passing` leaves out pipes and devices, where a later report would not replace this one."""
        run = self.run
        if not in_passing:
            run.results.sort(key=lambda result: (result.case.name, run.targets.index(result.target)))
        if self.printer:
            self.printer.print(run, in_passing)
        writers = (self.html, reports.html), (self.junit, reports.junit), (self.json_file, reports.json_text)
        for file, render in writers:
            if file and not (in_passing and is_stream(file)):
                write_text(file, render(run))
        self._has_news = False
