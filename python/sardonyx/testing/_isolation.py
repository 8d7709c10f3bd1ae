"""Run an engine in a child process, so that a crash or a hang is an outcome like any other."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from sardonyx._errors import Error, TargetError
from sardonyx.testing._peers import OutputCountError
from sardonyx.testing._targets import Target, smoke_test

# Importing an engine can take long on a cold disk, and is not charged to a job.
_START_SECONDS = 300.0
_LAST_WORDS = 900  # Characters of what an engine printed, and as many of the stack at its crash.
_LOG_TAIL = 1 << 16
_PR_SET_PDEATHSIG = 1


class Failure(Exception):
    """An engine gave no right answer: `outcome` is "wrong", "refused", "crashed" or "timeout".

    `error` is what Sardonyx's own targets raised.
    """

    def __init__(self, outcome: str, message: str, error: Error | None = None) -> None:
        message = message.encode(errors="backslashreplace").decode()  # Reports are UTF-8.
        super().__init__(outcome, message, error)
        self.outcome, self.message, self.error = outcome, message, error

    def __str__(self) -> str:
        return self.message


def attempt(
    target: Target, model: Any, feed_sets: Sequence[Mapping[str, Any]], options: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Load the model once and run it on each set of feeds, in this process."""
    try:
        with warnings.catch_warnings():
            # A user would get the right answer without that pass, but it is a fault all the same.
            warnings.filterwarnings("error", "the pass '.*' failed", RuntimeWarning)
            loaded = target.load(model, **options)
            # An engine may write to its inputs, and to the outputs of its last run.
            earlier = [_copied(loaded.run(_copied(feeds))) for feeds in feed_sets[:-1]]
            return [*earlier, loaded.run(_copied(feed_sets[-1]))]
    except OutputCountError as error:
        raise Failure("wrong", str(error)) from None
    except Exception as error:
        own = error if target.is_sardonyx and isinstance(error, Error) else None
        raise Failure("refused", f"{type(error).__name__}: {str(error).strip()}", own) from error


def _copied(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.copy() if hasattr(value, "copy") else value for name, value in values.items()}


class Worker:
    """A child process that holds one engine. It is started again after it has died or hung."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._start()

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.pipe, theirs = multiprocessing.Pipe()
        # A fork would inherit an engine's threads and GPU, and a spawn would run the user's script again.
        self._process = subprocess.Popen(
            [sys.executable, "-Pu", "-c", f"import {__name__} as m; m.serve({theirs.fileno()})"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=self._log,  # What an engine prints must not mix with a JSON report.
            stderr=self._log,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for the parent, which stops this group.
        )
        theirs.close()
        self._is_ready = False
        self._send(self.target, _START_SECONDS)

    def _send(self, message: object, seconds: float) -> None:
        self._log.truncate(0)
        self._seconds, self.deadline = seconds, time.monotonic() + seconds
        with contextlib.suppress(OSError):  # It died while idle, and `collect` says how.
            self.pipe.send(message)

    def wait_until_ready(self) -> None:
        """Raise TargetError unless the target can run."""
        if self.pipe.closed:
            self._start()
        if not self._is_ready:
            try:
                self.collect()
            except Failure as failure:
                raise TargetError(f"{self.target} is not available: {failure}") from None
            self._is_ready = True

    def submit(self, seconds: float, job: Callable[..., Any], *arguments: Any) -> None:
        """Start `job(target, *arguments)`, which may take this long."""
        self.wait_until_ready()
        self._send((job, arguments), seconds)

    def has_news(self) -> bool:
        return self.pipe.poll() or self._process.poll() is not None or time.monotonic() >= self.deadline

    def collect(self) -> Any:
        """Wait for the job's result. Raises a Failure."""
        while not self.has_news():
            self.pipe.poll(min(max(self.deadline - time.monotonic(), 0.0), 1.0))
        try:
            if self.pipe.poll():
                result = self.pipe.recv()
            elif self._process.poll() is None:
                result = Failure("timeout", f"no answer in {self._seconds:.3g} s")
            else:
                result = Failure("crashed", self._last_words())
        except (EOFError, OSError):
            result = Failure("crashed", self._last_words())
        if not isinstance(result, Failure):
            return result
        if result.outcome in ("crashed", "timeout"):
            self.close()
        raise result

    def call(self, seconds: float, job: Callable[..., Any], *arguments: Any) -> Any:
        self.submit(seconds, job, *arguments)
        return self.collect()

    def _last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode or 0
        cause = f"{signal.strsignal(-code)} (signal {-code})" if code < 0 else f"exited with status {code}"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL))
        printed, fatal, stack = self._log.read().decode(errors="replace").partition("Fatal Python error")
        return f"{cause}\n{printed[-_LAST_WORDS:]}{fatal}{stack[:_LAST_WORDS]}".strip()

    def close(self) -> None:
        if not self.pipe.closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self.pipe.close()
            self._log.close()


def serve(descriptor: int) -> None:
    """The child's side of a Worker."""
    if sys.platform == "linux":  # An engine that hangs must not outlive a parent that is killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable(all_threads=False)
    pipe: Connection[Any, Any] = Connection(descriptor)
    target = pipe.recv()
    if reason := target.unavailable:
        pipe.send(Failure("refused", reason))
        return
    was_healthy = smoke_test(target) is None
    pipe.send(None)
    while True:
        pipe.send(_answer(target, was_healthy, *pipe.recv()))


def _answer(target: Target, was_healthy: bool, job: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    try:
        return job(target, *arguments)
    except Failure as failure:
        # Some errors stay, as a GPU's do, and would have every later job refused.
        if failure.outcome == "refused" and was_healthy and smoke_test(target):
            return Failure("crashed", f"{failure}\nThe engine ran nothing after this.")
        return failure
