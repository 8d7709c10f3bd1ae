"""Times engines fairly: each in a process of its own, with equal threads, taking short turns."""

import contextlib
import math
import multiprocessing
import re
import resource
import statistics
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from sardonyx._errors import Error, InputError, TargetError
from sardonyx._model import Model
from sardonyx._progress import progress_bar
from sardonyx.testing._targets import get_target
from sardonyx.testing._verify.graph import Graph
from sardonyx.testing._verify.measure import float_types, is_all_nan, measure

# Short enough that a noisy neighbour slows every engine alike.
_TURN_SECONDS = 0.2
# Relative L2 error.
_TOLERANCES = {"float16": 2e-2, "bfloat16": 2e-2}


@dataclass(frozen=True)
class Engine:
    target: str
    precision: str | None = None
    threads: int | None = None  # In place of the comparison's own.
    matmul_precision: str | None = None

    def __str__(self) -> str:
        name = f"sardonyx {self.target}" if get_target(self.target).is_sardonyx else self.target
        products = self.matmul_precision and f"{self.matmul_precision} products"
        threads = f"threads={self.threads}" if self.threads else ""
        return " ".join(filter(None, [name, self.precision, products, threads]))


@dataclass(frozen=True)
class Result:
    engine: str
    median_ms: float
    best_ms: float
    first_result_ms: float  # From the start of loading.
    peak_memory_mb: float  # Resident, above what the process held once the engine was imported.
    error: float  # The largest relative L2 distance of an output from the first engine's.
    agrees: bool


def drawn_outputs(model: Model, feeds: Mapping[str, Any]) -> list[str]:
    """Those that depend on a random node. Each engine draws other numbers, even from one seed."""
    graph = Graph(model._skeleton)
    dropouts = [graph.nodes[index] for index in graph.live if graph.nodes[index].op_type == "Dropout"]
    modes = {name for node in dropouts for name in node.input[2:] if name}
    values = model.run(feeds, sorted(modes)) if modes else {}
    draws = graph.written(index for index in graph.live if graph.is_random(index, values))
    reached = {*draws, *graph.written(graph.dependents(draws))}
    return [name for name in graph.outputs if name in reached]


def compare(
    path: str,
    feeds: Mapping[str, Any],
    engines: Sequence[Engine],
    threads: int,
    seconds: float,
    narrowest: str = "float32",
    drawn: Collection[str] = (),
) -> list[Result]:
    """`narrowest` is the coarsest float that the model computes in. `drawn` outputs are not compared."""
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as cleanup:
        bar = cleanup.enter_context(progress_bar())
        pipes, firsts = [], []
        for engine in bar.track(engines, description="loading"):
            ours, theirs = context.Pipe()
            job = (theirs, engine, path, feeds, engine.threads or threads)
            process = context.Process(target=_serve, args=job, daemon=True)
            process.start()
            theirs.close()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            pipes.append(ours)
            outputs, first = _receive(ours, engine)
            firsts.append(({name: None if name in drawn else x for name, x in outputs.items()}, first))

        if len(engines) > 1 and (empty := [name for name, x in firsts[0][0].items() if is_all_nan(x)]):
            raise InputError(
                f"output {empty[0]!r} is all NaN, so the engines cannot be compared. Give other inputs."
            )

        times: list[list[float]] = [[] for _ in engines]
        peaks = [0.0] * len(engines)
        for _ in bar.track(range(max(3, round(seconds / _TURN_SECONDS))), description="timing"):
            for index, (engine, pipe) in enumerate(zip(engines, pipes, strict=True)):
                pipe.send(min(seconds, _TURN_SECONDS))
                turn, peaks[index] = _receive(pipe, engine)
                times[index] += turn

    results = []
    for engine, (outputs, first), runs, peak in zip(engines, firsts, times, peaks, strict=True):
        errors = _errors(outputs, firsts[0][0], narrowest)
        error, agrees = max(errors, default=(0, 0))[0], all(found <= allowed for found, allowed in errors)
        median, best = statistics.median(runs) * 1e3, min(runs) * 1e3
        results.append(Result(str(engine), median, best, first * 1e3, peak / 1e6, error, agrees))
    return results


def table(results: Sequence[Result]) -> str:
    lines = [
        f"{'engine':32}{'median ms':>11}{'best ms':>10}{'time ratio':>12}"
        f"{'first ms':>10}{'peak MB':>9}{'error':>9}"
    ]
    lines += [
        f"{r.engine:32}{r.median_ms:11.4g}{r.best_ms:10.4g}{r.median_ms / results[0].median_ms:12.2f}"
        f"{r.first_result_ms:10.0f}{r.peak_memory_mb:9.0f}{r.error:9.0e}{'' if r.agrees else '  DIFFERS'}"
        for r in results
    ]
    return "\n".join(lines)


def _receive(pipe: Connection, engine: Engine) -> Any:
    try:
        message = pipe.recv()
    except EOFError:
        raise Error(f"{engine} crashed.") from None
    if isinstance(message, Exception):
        raise message
    return message


def _serve(pipe: Connection, engine: Engine, path: str, feeds: Mapping[str, Any], threads: int) -> None:
    target = get_target(engine.target)
    options = {"precision": engine.precision, "matmul_precision": engine.matmul_precision}
    try:
        if reason := target.unavailable:  # This also imports the engine, which is not timed.
            raise TargetError(f"{engine} is not available: {reason}")
        baseline = _peak_memory()
        start = time.perf_counter()
        model = target.load(path, threads, **{name: value for name, value in options.items() if value})
        outputs = model.run(feeds)
        first = time.perf_counter() - start
        _wait_until_idle()
        pipe.send((outputs, first))
        run = getattr(model, "bare_run", model.run)
        while True:
            times = _take_turn(run, feeds, pipe.recv())
            _wait_until_idle()
            pipe.send((times, _peak_memory() - baseline))
    except EOFError:
        return
    except Exception as error:
        pipe.send(error if isinstance(error, Error) else Error(f"{engine}: {error}"))


def _take_turn(run: Any, feeds: Mapping[str, Any], seconds: float) -> list[float]:
    start = time.perf_counter()
    run(feeds)  # Wakes its threads and refills the caches.
    batch = range(100 if time.perf_counter() - start < 1e-3 else 1)  # Hides the clock's own cost.
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in batch:
            run(feeds)
        times.append((time.perf_counter() - start) / len(batch))
    return times


def _wait_until_idle() -> None:
    """Thread pools spin for a while after a run, and would do so on the next engine's time."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def _peak_memory() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux getrusage would count the parent's peak as the child's own.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _errors(got: Any, want: Any, narrowest: str) -> list[tuple[float, float]]:
    """For each output, the relative L2 error and what its dtype allows."""
    if got.keys() != want.keys():
        return [(math.inf, 0)]
    errors = []
    for name in want:
        types = [narrowest, *float_types([want[name]])]
        tolerance = max(2e-1 if "float8" in each else _TOLERANCES.get(each, 1e-4) for each in types)
        errors.append((measure(got[name], want[name], 0).rms, tolerance))
    return errors
