"""Run cases in child processes, so that an engine that crashes or hangs costs one case."""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import signal
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from sardonyx._errors import TargetError
from sardonyx.testing._conformance.suites import Case
from sardonyx.testing._targets import Target, smoke_test

# Importing an engine can take long on a cold disk, and is not charged to a case.
_START_SECONDS = 300.0
_MESSAGE_LENGTH = 2000


@dataclass(frozen=True)
class Result:
    """How one case went on one target: "passed", "wrong", "refused", "crashed" or "timeout"."""

    case: Case
    target: Target
    outcome: str
    message: str
    seconds: float


def run_cases(
    cases: Sequence[Case], target: Target, *, jobs: int, timeout: float, threads: int | None
) -> Iterator[Result]:
    """Each case's result, in the order in which they finish."""
    waiting, workers = deque(cases), list[_Worker]()
    try:
        while waiting or workers:
            while len(workers) < min(jobs, len(waiting)):
                workers.append(_Worker(target, threads))
            patience = min(worker.deadline for worker in workers) - time.monotonic()
            wait([worker.pipe for worker in workers], min(max(patience, 0.0), 1.0))
            for worker in [worker for worker in workers if worker.has_news()]:
                result = worker.collect()
                if waiting and (result is None or result.outcome not in ("crashed", "timeout")):
                    worker.assign(waiting.popleft(), timeout)
                else:
                    workers.remove(worker)
                    worker.stop()
                if result:
                    yield result
    finally:
        for worker in workers:
            worker.stop()


def check_available(target: Target) -> None:
    """Raise TargetError unless the target can run. Its engine stays out of this process."""
    worker = _Worker(target, threads=1)
    try:
        while not worker.has_news():
            worker.pipe.poll(1.0)
        worker.collect()
    finally:
        worker.stop()


class _Worker:
    """The parent's end of one child process."""

    def __init__(self, target: Target, threads: int | None) -> None:
        context = multiprocessing.get_context("spawn")  # A fork would inherit an engine's threads and GPU.
        self.target = target
        self.case: Case | None = None
        self.started = time.monotonic()
        self.deadline = self.started + _START_SECONDS
        self.log = tempfile.NamedTemporaryFile(prefix="sardonyx-worker-")  # noqa: SIM115
        self.log_start = 0
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, target, threads, self.log.name))
        self.process.start()
        theirs.close()

    def assign(self, case: Case, timeout: float) -> None:
        self.case, self.started = case, time.monotonic()
        self.deadline = self.started + timeout
        self.log_start = self.log.seek(0, os.SEEK_END)
        try:
            self.pipe.send(case)
        except OSError:  # It died while idle; `collect` says how.
            self.process.join()

    def has_news(self) -> bool:
        return self.pipe.poll() or not self.process.is_alive() or time.monotonic() >= self.deadline

    def collect(self) -> Result | None:
        """The result of the case in hand, or None from a worker that has just started."""
        seconds = time.monotonic() - self.started
        try:
            if self.pipe.poll():
                outcome, message = self.pipe.recv()
            elif self.process.is_alive():
                outcome, message = "timeout", f"no answer in {self.deadline - self.started:.3g} s"
            else:
                outcome, message = "crashed", self._last_words()
        except (EOFError, OSError):
            outcome, message = "crashed", self._last_words()
        if self.case is not None:
            return Result(self.case, self.target, outcome, message[:_MESSAGE_LENGTH], seconds)
        if outcome != "ready":
            raise TargetError(f"{self.target} is not available: {message}")
        return None

    def _last_words(self) -> str:
        self.process.join(5)
        code = self.process.exitcode or 0
        cause = f"{signal.strsignal(-code)} (signal {-code})" if code < 0 else f"exited with status {code}"
        self.log.seek(self.log_start)
        return f"{cause}\n{self.log.read(_MESSAGE_LENGTH).decode(errors='replace')}".strip()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()
        self.log.close()


def _serve(pipe: Connection[Any, Any], target: Target, threads: int | None, log: str) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)  # What an engine prints must not mix with a JSON report.
    os.dup2(descriptor, 2)
    faulthandler.enable(all_threads=False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops us.
    if reason := target.unavailable:
        pipe.send(("unavailable", reason))
        return
    was_healthy = smoke_test(target) is None
    pipe.send(("ready", ""))
    while True:
        outcome, message = _run(pipe.recv(), target, threads)
        # Some errors stay, as a GPU's do, and would have every later case refused.
        if outcome == "refused" and was_healthy and smoke_test(target):
            outcome, message = "crashed", f"{message}\nThe engine ran nothing after this."
        pipe.send((outcome, message))


def _run(case: Case, target: Target, threads: int | None) -> tuple[str, str]:
    try:
        built = case.build()
    except Exception as error:
        return "crashed", f"the case could not be built: {type(error).__name__}: {error}"
    try:
        outputs = target.load(built.model, threads).run(built.feeds)
    except Exception as error:
        return "refused", f"{type(error).__name__}: {str(error).strip()}"
    try:
        built.check(outputs)
    except Exception as error:  # Outputs of the wrong kind can trip a check in any way.
        return "wrong", str(error).strip() or type(error).__name__
    return "passed", ""
