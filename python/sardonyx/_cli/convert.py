"""`sardonyx convert`: write a model in a narrower type."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from sardonyx._cli import options
from sardonyx._errors import ToleranceError
from sardonyx._read.sources import open_model
from sardonyx._read.types import ValueInfo, value_info

# A file's samples go into at least so many feeds, so that there are some to set aside.
_LEAST_FEEDS = 8
_LARGEST_BATCH = 8


def convert(
    model: options.ModelArgument,
    output: Annotated[
        Path,
        typer.Argument(
            callback=options.expand_home, help="The file to write. Past 2 GB, weights go beside it."
        ),
    ],
    to: Annotated[str, typer.Option(help="float16, bfloat16, float8_e4m3fn, int8 or int4.")],
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="FILE.npz of real input, with the samples along the first axis."),
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(help="The largest relative L2 error of an output. It needs --data.")
    ] = None,
    html: Annotated[Path | None, options.file("Write the report as a page.")] = None,
    threads: options.Threads = None,
) -> None:
    """Convert as much of a model to a narrower type as the tolerance allows."""
    from sardonyx import _convert
    from sardonyx._graphs import fed_inputs, files_of

    with open_model(model) as opened:
        declared = [value_info(value) for value in fed_inputs(opened.skeleton.graph)]
        options.check_outputs([output, html], [*files_of(opened), *options.files_read([], data)])
    files = [options.read_feeds(declared, [file], None) for file in data or ()]
    feeds = [each for arrays in files for each in _feeds_in(arrays, declared)]
    try:
        result = _convert.convert(model, to, feeds if data else None, tolerance, threads=threads)
    except ToleranceError as error:
        typer.echo(f"ToleranceError: {error} Nothing was written.", err=True)
        raise typer.Exit(1) from None
    result.save(output)
    if html:
        result.save_html(html)
    typer.echo(str(result))


def _feeds_in(arrays: Mapping[str, Any], declared: Sequence[ValueInfo]) -> list[Mapping[str, Any]]:
    """Whole feeds that are stacked on an extra axis, or else batches along the first, or else one feed."""
    from sardonyx._convert.data import batches

    shapes = {value.name: value.shape for value in declared if value.shape is not None}
    lengths = {array.shape[:1] for array in arrays.values()}
    if arrays.keys() != shapes.keys() or len(lengths) != 1 or lengths & {(), (0,)}:
        return [arrays]
    (length,) = lengths.pop()
    if all(array.ndim == len(shapes[name]) + 1 for name, array in arrays.items()):
        return [{name: array[index, ...] for name, array in arrays.items()} for index in range(length)]
    firsts = {shape[0] if shape else None for shape in shapes.values()}
    if len(firsts) == 1 and isinstance(size := firsts.pop(), int) and size > 0:
        if length > size and length % size:
            typer.echo(
                f"The last {length % size} samples do not fill a batch of {size}, and are not used.", err=True
            )
        starts = range(0, max(length - size + 1, 1), size)
        return [{name: array[at : at + size] for name, array in arrays.items()} for at in starts]
    return [*batches(declared, arrays, max(_LEAST_FEEDS, length // _LARGEST_BATCH))] or [arrays]
