"""`sardonyx verify`: compare a model between two engines or precisions."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from sardonyx._cli import options
from sardonyx._errors import InputError
from sardonyx._files import user_path
from sardonyx._read.types import value_info


def verify(
    model: Annotated[
        str, typer.Argument(help="A file, an hf:// address, or a folder in ONNX's test layout.")
    ],
    target: Annotated[str, typer.Option(help="The test target to check.")] = "cpu",
    against: Annotated[
        str | None, typer.Option(help="A test target, or a precision such as float64. Default: reference.")
    ] = None,
    original: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="The model that this one was made from. --against defaults to --target."
        ),
    ] = None,
    precision: options.Precision = None,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    seed: Annotated[int, typer.Option(min=0, help="For random inputs.")] = 0,
    runs: Annotated[int, typer.Option(min=1, help="How many sets of random inputs.")] = 1,
    ranges: Annotated[
        list[str] | None, typer.Option("--range", metavar="[NAME=]LOW:HIGH", help="For random inputs.")
    ] = None,
    rtol: Annotated[float | None, typer.Option(help="The relative error allowed. Default: by dtype.")] = None,
    atol: Annotated[float | None, typer.Option(help="Differences up to this do not count.")] = None,
    repro: Annotated[
        Path | None, options.folder("Write the smallest failing subgraph, with its data.")
    ] = None,
    html: Annotated[Path | None, options.file("Write the report as a page.")] = None,
    timeout: Annotated[
        float | None,
        typer.Option(help="Seconds after which a run has hung. Default: 60, and 2 for each node."),
    ] = None,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare a model with another engine or with its original, and name the first node that diverges."""
    from sardonyx import testing
    from sardonyx._graphs import fed_inputs, read_model
    from sardonyx.testing._layout import check_folder, is_case_folder, model_name

    sys.path.append(str(Path.cwd()))  # For backend:some.module
    options.check_outputs([html], options.files_read([model, original], inputs))
    if repro:
        check_folder(repro, options.files_read([model, original], inputs))
    feeds = None
    if inputs:
        if dims or ranges or runs > 1:
            raise InputError(
                "--dim, --range and --runs are for random inputs, so they cannot be used with --input."
            )
        folder = user_path(model)
        source = folder / model_name(folder) if is_case_folder(folder) else model
        graph = read_model(source, weights=False).graph
        feeds = options.read_feed_sets([value_info(value) for value in fed_inputs(graph)], inputs)
    report = testing.verify(
        model,
        feeds,
        target,
        against,
        precision,
        original=original,
        rtol=rtol,
        atol=atol,
        dims=options.parse_dims(dims),
        seed=seed,
        runs=runs,
        input_range=options.parse_ranges(ranges),
        threads=threads,
        timeout=timeout,
    )
    typer.echo(json.dumps(report.to_dict(), indent=1) if as_json else str(report))
    if html:
        report.save_html(html)
    if repro and not report.ok:
        report.save_repro(repro)
        typer.echo(f"The repro is in {repro}.", err=as_json)
    if not report.ok:
        raise typer.Exit(1)
