"""Run cases in child processes, so that an engine that crashes or hangs costs one case."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait

from sardonyx.testing._conformance.suites import Case, Runnable
from sardonyx.testing._isolation import Failure, Worker, attempt
from sardonyx.testing._targets import Target

_MESSAGE_LENGTH = 2000
# A part of a case that hangs is given a second, plus this many times what the slowest answer took.
_PATIENCE = 10


@dataclass(frozen=True)
class Result:
    """How one case went on one target: "passed", "wrong", "refused", "crashed" or "timeout"."""

    case: Case
    target: Target
    outcome: str
    message: str
    seconds: float


class Runner:
    """The processes in which one target runs its cases."""

    def __init__(self, target: Target, jobs: int, timeout: float, threads: int | None) -> None:
        self.target, self._jobs, self._timeout, self._threads = target, jobs, timeout, threads
        self._workers: list[Worker] = []
        self._busy: dict[Worker, tuple[Case, float]] = {}
        self._slowest = 0.0

    def check_available(self) -> None:
        """Raise TargetError unless the target can run. Its engine stays out of this process."""
        with contextlib.closing(Worker(self.target)) as worker:
            worker.wait_until_ready()

    def results(self, cases: Sequence[Case]) -> Iterator[Result | None]:
        """Each case's result, in the order in which they finish, and None after a second without one."""
        waiting = deque(cases)
        self._workers += [Worker(self.target) for _ in range(min(self._jobs, len(cases)))]
        while waiting or self._busy:
            for worker in self._idle()[: len(waiting)]:
                worker.submit(self._timeout, _build_and_judge, waiting[0], self._threads)
                self._busy[worker] = waiting.popleft(), time.monotonic()
            patience = min(worker.deadline for worker in self._busy) - time.monotonic()
            wait([worker.pipe for worker in self._busy], min(max(patience, 0.0), 1.0))
            finished = [self._collect(worker) for worker in list(self._busy) if worker.has_news()]
            yield from finished
            if not finished:
                yield None

    def _idle(self) -> list[Worker]:
        return [worker for worker in self._workers if worker not in self._busy]

    def _collect(self, worker: Worker) -> Result:
        case, started = self._busy.pop(worker)
        try:
            seconds = worker.collect()
        except Failure as failure:
            message = failure.message[:_MESSAGE_LENGTH]
            return Result(case, self.target, failure.outcome, message, time.monotonic() - started)
        self._slowest = max(self._slowest, seconds)
        return Result(case, self.target, "passed", "", seconds)

    def prober(self, result: Result) -> Callable[[Runnable], str | None]:
        """A function that runs a part of the case, and gives its message if it fails in the same way."""

        def probe(part: Runnable) -> str | None:
            # While `results` waits at a result, the worker that gave it is idle.
            seconds = self._timeout
            if result.outcome == "timeout" and self._slowest:
                seconds = min(seconds, 1 + _PATIENCE * self._slowest)
            try:
                self._slowest = max(self._slowest, self._idle()[0].call(seconds, _judge, part, self._threads))
            except Failure as failure:
                return failure.message[:_MESSAGE_LENGTH] if failure.outcome == result.outcome else None
            return None

        return probe

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


def _build_and_judge(target: Target, case: Case, threads: int | None) -> float:
    try:
        built = case.build()
    except Exception as error:
        raise Failure("crashed", f"the case could not be built: {type(error).__name__}: {error}") from None
    return _judge(target, built, threads)


def _judge(target: Target, case: Runnable, threads: int | None) -> float:
    """The seconds that the engine took. Raises a Failure."""
    start = time.monotonic()
    results = attempt(target, case.model, [data.feeds for data in case.data_sets], {"threads": threads})
    seconds = time.monotonic() - start
    try:
        case.check(results)
    except Exception as error:  # Outputs of the wrong kind can trip a check in any way.
        raise Failure("wrong", str(error).strip() or type(error).__name__) from None
    return seconds
