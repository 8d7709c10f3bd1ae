"""`sardonyx conformance`: run a suite of cases on test targets."""

import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sardonyx._cli import options
from sardonyx._errors import InputError
from sardonyx._files import write_files, write_text

if TYPE_CHECKING:
    from sardonyx.testing._conformance.suites import Case
    from sardonyx.testing._conformance.verdicts import Run


def conformance(
    target: Annotated[
        list[str] | None,
        typer.Option("--target", "--targets", metavar="A,B", help="Test targets, with commas. Default: cpu."),
    ] = None,
    matrix: Annotated[
        bool, typer.Option("--matrix", help="Run every operator at every opset in every dtype.")
    ] = False,
    cases: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Run the cases in a folder with ONNX's test layout.")
    ] = None,
    pattern: Annotated[
        str | None, typer.Option("-k", metavar="PATTERN", help="Only names in which this regex is found.")
    ] = None,
    op: Annotated[str | None, typer.Option(metavar="A,B", help="Only these operators.")] = None,
    dtype: Annotated[str | None, typer.Option(metavar="A,B", help="Only these dtypes.")] = None,
    expectations: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Known failures, in TOML.")
    ] = None,
    update_expectations: Annotated[
        bool, typer.Option("--update-expectations", help="Make that file describe this run.")
    ] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page with a heat map.")] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    as_json: options.AsJson = False,
    timeout: Annotated[
        float, typer.Option(min=0.001, callback=options.refuse_nan, help="Seconds that one case may take.")
    ] = 120,
    jobs: Annotated[int, typer.Option("--jobs", "-j", min=1, help="Cases to run at once.")] = 1,
    threads: options.Threads = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="List every case, in full.")] = False,
) -> None:
    """Run onnx's test suite, or the operator matrix, on Sardonyx or on another engine."""
    from rich.console import Console

    from sardonyx.testing._conformance import reports, suites
    from sardonyx.testing._conformance.verdicts import Run
    from sardonyx.testing._expectations import read_expectations
    from sardonyx.testing._targets import parse_targets

    if matrix and cases:
        raise InputError("--matrix and --cases each name a suite: give one of them")
    if update_expectations and not expectations:
        raise InputError("--update-expectations needs --expectations FILE")
    for file in filter(None, (html, junit, expectations if update_expectations else None)):
        file.parent.mkdir(parents=True, exist_ok=True)  # Now, and not after a long run.
        if file.is_dir():
            raise InputError(f"{file} is a folder, and a file is to be written there")
    sys.path.append(str(Path.cwd()))  # For backend:some.module
    try:
        targets = parse_targets(target or ["cpu"])
        is_new = update_expectations and expectations and not expectations.exists()
        known = read_expectations(expectations) if expectations and not is_new else []
        suite = "matrix" if matrix else "folder" if cases else "onnx"
        if suite == "onnx" and not suites.archive_path().exists():
            typer.echo("Generating onnx's cases; later runs reuse them.", err=True)
        everything = (
            suites.matrix_cases() if matrix else suites.folder_cases(cases) if cases else suites.onnx_cases()
        )
        selected = _select(everything, pattern, op, dtype)
    except ValueError as error:
        raise InputError(str(error)) from None

    run = Run(suite, everything, targets, known)
    _execute(run, selected, jobs, timeout, threads, listed=None if as_json else "all" if verbose else "bad")
    if update_expectations and expectations:
        run.update_expectations(expectations)
        run = Run(suite, everything, targets, read_expectations(expectations), run.results)
    if html:
        write_text(html, reports.html(run))
    if junit:
        write_files({junit: reports.junit(run)})
    if as_json:
        typer.echo(json.dumps(run.to_dict(), indent=1))
    else:
        for each in targets:
            Console(soft_wrap=True).print(reports.summary_line(run, each))
        for entry in run.unmatched:
            typer.secho(f"The expectation {entry} matches no case.", fg="yellow")
    if not run.ok:
        raise typer.Exit(1)


def _select(cases: list["Case"], pattern: str | None, ops: str | None, dtypes: str | None) -> list["Case"]:
    from sardonyx.testing._axes import select_dtypes

    if pattern:
        try:
            # pytest's users write "a or b".
            search = re.compile(pattern.replace(" or ", "|"), re.IGNORECASE).search
        except re.error as error:
            raise ValueError(f"-k takes a regular expression, and {pattern!r} is not one: {error}") from None
        cases = [case for case in cases if search(case.name)]
    if ops:
        names = ops.lower().replace(",", " ").split()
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


def _execute(
    run: "Run", cases: list["Case"], jobs: int, timeout: float, threads: int | None, listed: str | None
) -> None:
    """Fill in the run's results under a progress bar, printing `listed` ones as they come."""
    from rich.console import Console

    from sardonyx._progress import progress_bar
    from sardonyx.testing._conformance.reports import result_line
    from sardonyx.testing._conformance.workers import check_available, run_cases

    for target in run.targets[1:]:  # The first shows at once whether it is available.
        check_available(target)
    out, bar = Console(soft_wrap=True), progress_bar()
    if out.is_terminal and bar.console.is_terminal:
        out = bar.console  # Lines then scroll above the bar.
    with bar:
        for target in run.targets:
            task = bar.add_task(target.name, total=len(cases))
            for result in run_cases(cases, target, jobs=jobs, timeout=timeout, threads=threads):
                run.results.append(result)
                bar.advance(task)
                if listed == "all" or (listed == "bad" and not run.is_good(result)):
                    out.print(result_line(run, result, verbose=listed == "all"), soft_wrap=True)
    run.results.sort(key=lambda result: (result.case.name, run.targets.index(result.target)))
