"""`sardonyx verify`: compare a model between two engines or precisions."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer


def verify(
    model: Annotated[str, typer.Argument(help="A model, or a folder that --repro wrote.")],
    target: Annotated[str, typer.Option(help="The test target to check.")] = "cpu",
    against: Annotated[
        str, typer.Option(help="A test target, or a precision such as float64.")
    ] = "reference",
    precision: Annotated[str | None, typer.Option(help="Run the target in this float type.")] = None,
    inputs: Annotated[
        list[str] | None, typer.Option("--input", help="NAME=FILE.npy or FILE.npz. Default: random.")
    ] = None,
    dims: Annotated[list[str] | None, typer.Option("--dim", help="NAME=SIZE, for random inputs.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="For random inputs.")] = 0,
    rtol: Annotated[float | None, typer.Option(help="The relative error allowed. Default: by dtype.")] = None,
    atol: Annotated[float | None, typer.Option(help="Differences up to this do not count.")] = None,
    repro: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the smallest failing subgraph, with its data.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report as a page.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    threads: Annotated[int | None, typer.Option(min=1, help="Threads for each side.")] = None,
) -> None:
    """Compare every value of a model with another engine's, and name the first node that diverges."""
    from .. import testing
    from ..testing._graphs import fed_inputs, read_model
    from ..testing._layout import read_values

    sys.path.append(str(Path.cwd()))  # For backend:some.module
    is_case = Path(model).is_dir()
    proto = read_model(Path(model, "model.onnx") if is_case else model)
    feeds = read_values(Path(model, "test_data_set_0"), "input", fed_inputs(proto.graph)) if is_case else None
    report = testing.verify(
        proto, feeds, target, against, precision, rtol=rtol, atol=atol, seed=seed, threads=threads
    )
    typer.echo(json.dumps(report.to_dict(), indent=1) if as_json else str(report))
    if html:
        report.save_html(html)
    if repro and not report.ok:
        report.save_repro(repro)
        typer.echo(f"The repro is in {repro}.", err=as_json)
    if not report.ok:
        raise typer.Exit(1)
