"""`sardonyx conformance`: run a suite of cases on test targets."""

import contextlib
import itertools
import re
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sardonyx import _core
from sardonyx._cli import options
from sardonyx._errors import InputError

if TYPE_CHECKING:
    from sardonyx.testing._conformance.suites import Case


def conformance(
    target: Annotated[
        list[str] | None,
        typer.Option("--target", "--targets", metavar="A,B", help="Test targets, with commas. Default: cpu."),
    ] = None,
    matrix: Annotated[
        bool, typer.Option("--matrix", help="Run every operator at every opset in every dtype.")
    ] = False,
    cases: Annotated[
        Path | None, options.folder("Run the cases in a folder with ONNX's test layout.")
    ] = None,
    random: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Run this many random graphs, and shrink those that fail."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For the random graphs.")] = 0,
    pattern: Annotated[
        str | None, typer.Option("-k", metavar="PATTERN", help="Only names in which this regex is found.")
    ] = None,
    op: Annotated[str | None, typer.Option(metavar="A,B", help="Only these operators.")] = None,
    dtype: Annotated[str | None, typer.Option(metavar="A,B", help="Only these dtypes.")] = None,
    expectations: Annotated[Path | None, options.file("Known failures, in TOML.")] = None,
    update_expectations: Annotated[
        bool, typer.Option("--update-expectations", help="Make that file describe this run.")
    ] = False,
    save_failures: Annotated[
        Path | None, options.folder("Write each unexpected failure as a folder for --cases.")
    ] = None,
    html: Annotated[Path | None, options.file("Write a page with a heat map.")] = None,
    junit: Annotated[Path | None, options.file("Write JUnit XML.")] = None,
    json_file: Annotated[Path | None, options.file("Write what --json prints.")] = None,
    as_json: options.AsJson = False,
    timeout: Annotated[
        float, typer.Option(min=0.001, callback=options.refuse_nan, help="Seconds that one case may take.")
    ] = 120,
    jobs: Annotated[int, typer.Option("--jobs", "-j", min=1, help="Cases to run at once.")] = 1,
    threads: options.Threads = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="List every case, in full.")] = False,
) -> None:
    """Run onnx's test suite, the operator matrix or random graphs, on Sardonyx or on another engine."""
    from rich.console import Console

    from sardonyx.testing._conformance import reports, suites
    from sardonyx.testing._conformance.session import JsonPrinter, Session
    from sardonyx.testing._conformance.verdicts import Run
    from sardonyx.testing._expectations import is_blank, read_expectations
    from sardonyx.testing._targets import parse_targets

    if sum(map(bool, (matrix, cases, random))) > 1:
        raise InputError("--matrix, --cases and --random each name a suite: give one of them")
    if update_expectations and not expectations:
        raise InputError("--update-expectations needs --expectations FILE")
    outputs = [html, junit, json_file, expectations if update_expectations else None]
    sources = [expectations] if expectations and not update_expectations else []
    options.check_outputs(outputs, itertools.chain(sources, suites.folder_files(cases) if cases else ()))
    for file in filter(None, outputs):
        file.parent.mkdir(parents=True, exist_ok=True)  # Now, and not after a long run.
    if save_failures:
        save_failures.mkdir(parents=True, exist_ok=True)
    sys.path.append(str(Path.cwd()))  # For backend:some.module
    try:
        targets = parse_targets(target or ["cpu"])
        is_new = update_expectations and expectations and is_blank(expectations)
        known = read_expectations(expectations) if expectations and not is_new else []
        if matrix:
            suite, everything = "matrix", suites.matrix_cases()
        elif cases:
            suite, everything = "folder", suites.folder_cases(cases)
        elif random:
            suite, everything = "random", suites.random_cases(random, seed)
        else:
            if not suites.archive_path().exists():
                typer.echo("Generating onnx's cases; later runs reuse them.", err=True)
            suite, everything = "onnx", suites.onnx_cases()
        selected = _select(everything, pattern, op, dtype)
    except ValueError as error:
        raise InputError(str(error)) from None

    run = Run(suite, everything, targets, known, is_complete=False)
    printer, listed = (JsonPrinter(), None) if as_json else (None, "all" if verbose else "bad")
    session = Session(run, html, junit, json_file, printer, save_failures, listed, cases)
    with _until_stopped():
        session.execute(selected, jobs, timeout, threads)
    if update_expectations and expectations:
        run.update_expectations(expectations)
        known = read_expectations(expectations)
        run = session.run = Run(suite, everything, targets, known, run.results, run.is_complete)
    session.write_reports()
    if not as_json:
        for each in targets:
            Console(soft_wrap=True).print(reports.summary_line(run, each))
        for entry in run.unmatched:
            typer.secho(f"The expectation {entry} matches no case.", fg="yellow")
    if not run.is_complete:
        typer.echo(f"Stopped after {len(run.results)} of {len(selected) * len(targets)} cases.", err=True)
        raise typer.Exit(128 + signal.SIGINT)
    if not run.ok:
        raise typer.Exit(1)


@contextlib.contextmanager
def _until_stopped() -> Iterator[None]:
    """Ctrl-C and SIGTERM end the block, and not the program."""
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, earlier)
        yield


def _select(cases: list["Case"], pattern: str | None, ops: str | None, dtypes: str | None) -> list["Case"]:
    from sardonyx.testing._axes import select_dtypes

    names = (ops or "").lower().replace(",", " ").split()
    known = {op_type.lower() for _, op_type in _core.registered_operators()}
    for name in names:
        if name.split(".")[-1] not in known | {case.op.lower().split(".")[-1] for case in cases}:
            raise ValueError(f"no case matches --op {name!r}: there is no such operator")
    if pattern:
        try:
            # pytest's users write "a or b".
            search = re.compile(pattern.replace(" or ", "|"), re.IGNORECASE).search
        except re.error as error:
            raise ValueError(f"-k takes a regular expression, and {pattern!r} is not one: {error}") from None
        cases = [case for case in cases if search(case.name)]
    if ops:
        cases = [
            case for case in cases if case.op.lower() in names or case.op.lower().split(".")[-1] in names
        ]
    if dtypes:
        wanted = set(select_dtypes(dtypes.replace(",", " ").split()))
        cases = [case for case in cases if wanted.intersection(case.dtypes)]
    if not cases:
        given = {"-k": pattern, "--op": ops, "--dtype": dtypes}
        raise ValueError("no case matches " + " ".join(f"{k} {v!r}" for k, v in given.items() if v))
    return cases
