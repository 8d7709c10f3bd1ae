"""`sardonyx verify`: compare a model between two engines or precisions."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from sardonyx._cli import options
from sardonyx._read.types import value_info


def verify(
    model: Annotated[str, typer.Argument(help="A file, an hf:// address, or a folder that --repro wrote.")],
    target: Annotated[str, typer.Option(help="The test target to check.")] = "cpu",
    against: Annotated[
        str, typer.Option(help="A test target, or a precision such as float64.")
    ] = "reference",
    precision: options.Precision = None,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    seed: Annotated[int, typer.Option(min=0, help="For random inputs.")] = 0,
    rtol: Annotated[float | None, typer.Option(help="The relative error allowed. Default: by dtype.")] = None,
    atol: Annotated[float | None, typer.Option(help="Differences up to this do not count.")] = None,
    repro: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the smallest failing subgraph, with its data.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report as a page.")] = None,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare every value of a model with another engine's, and name the first node that diverges."""
    from sardonyx import testing
    from sardonyx.testing._graphs import fed_inputs, read_model
    from sardonyx.testing._layout import read_values

    sys.path.append(str(Path.cwd()))  # For backend:some.module
    data_set = Path(model, "test_data_set_0")
    proto = read_model(Path(model, "model.onnx") if data_set.is_dir() else model)
    declared = fed_inputs(proto.graph)
    if data_set.is_dir() and not (inputs or dims):
        feeds = read_values(data_set, "input", declared)
    else:
        feeds = options.read_feeds([value_info(value) for value in declared], inputs, dims, seed)
    report = testing.verify(proto, feeds, target, against, precision, rtol=rtol, atol=atol, threads=threads)
    typer.echo(json.dumps(report.to_dict(), indent=1) if as_json else str(report))
    if html:
        report.save_html(html)
    if repro and not report.ok:
        report.save_repro(repro)
        typer.echo(f"The repro is in {repro}.", err=as_json)
    if not report.ok:
        raise typer.Exit(1)
