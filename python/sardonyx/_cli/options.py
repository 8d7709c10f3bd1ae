"""The options that several commands take, and the feeds that they describe."""

import itertools
import math
import os
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from sardonyx import _inputs
from sardonyx._errors import InputError
from sardonyx._files import is_stream, link_chain, refuse_to_replace, user_path
from sardonyx._model import MAX_THREADS
from sardonyx._read.sources import open_model
from sardonyx._read.types import ValueInfo

_MOST_DIGITS = 100  # Past any size, and short of what int() refuses.

ModelArgument = Annotated[str, typer.Argument(help="A file, or hf://organization/repository/file.onnx.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar="FILE", help="NAME=FILE.npy or FILE.npz. Default: random inputs."),
]
Dims = Annotated[
    list[str] | None, typer.Option("--dim", metavar="NAME=SIZE", help="For random inputs. Default: 1.")
]
Target = Annotated[str, typer.Option(help="Where to run: see `sardonyx targets`.")]
Threads = Annotated[
    int | None, typer.Option(min=1, max=MAX_THREADS, help="Default: all the cores that may be used.")
]
Precision = Annotated[
    str | None, typer.Option(help="Compute the floats in float64, float32, float16 or bfloat16.")
]
MatmulPrecision = Annotated[
    str | None, typer.Option(help="Let the factors of float32 products be rounded to tf32 or bfloat16.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def refuse_nan(number: float) -> float:
    """A range lets it through."""
    if math.isnan(number):
        raise typer.BadParameter("nan is not a number.")
    return number


def expand_home(path: Path | None) -> Path | None:
    """A shell leaves the ~ of --output=~/file."""
    return path and user_path(path)


def file(description: str) -> Any:
    return typer.Option(metavar="FILE", callback=expand_home, help=description)


def folder(description: str) -> Any:
    return typer.Option(metavar="DIR", callback=expand_home, help=description)


def check_outputs(outputs: Iterable[Path | None], sources: Iterable[Path]) -> None:
    """Refuses, before any work, outputs that would take the place of a source or of one another."""
    paths = [path for path in outputs if path]
    refuse_to_replace(paths, sources)
    for path, other in itertools.combinations(paths, 2):
        if link_chain(path)[-1] == link_chain(other)[-1] and not is_stream(path):
            raise InputError(f"two outputs cannot both be written to '{path}'.")
    for path in paths:
        if os.path.isdir(path):
            raise InputError(f"'{path}' is a folder. Give the name of a file to write.")
        if any(link.parts[-2:] == ("fd", "1") for link in link_chain(path)):
            sys.stdout = sys.stderr  # What the command prints would spoil that output.


def files_read(models: Iterable[str | None], inputs: Sequence[str] | None) -> Iterator[Path]:
    """Those of the models, which may be folders in ONNX's test layout, and those of --input."""
    from sardonyx._graphs import files_of
    from sardonyx.testing._layout import case_files, is_case_folder, model_name

    yield from (_named_file(entry)[1] for entry in inputs or ())
    for path in map(user_path, filter(None, models)):
        if is_case_folder(path):
            yield from case_files(path)
            path /= model_name(path)
        if os.path.isfile(path):  # A pipe can be read only once.
            with open_model(path) as opened:
                yield from files_of(opened)


def parse_dims(entries: Sequence[str] | None) -> dict[str, int]:
    dims = {}
    for entry in (part for text in entries or () for part in text.split(",")):
        name, _, size = (part.strip() for part in entry.rpartition("="))
        if not name or not size.isdecimal():
            raise InputError(f"--dim takes NAME=SIZE, such as batch=4, got {entry!r}.")
        if len(size) > _MOST_DIGITS:
            raise InputError(
                f"--dim {name} is too large: a size may have {_MOST_DIGITS} digits, got {len(size)}."
            )
        dims[name] = int(size)
    return dims


def read_feeds(
    declared: Sequence[ValueInfo], inputs: Sequence[str] | None, dims: Sequence[str] | None
) -> dict[str, Any]:
    """The arrays in the files of --input; without any, random ones with the sizes of --dim."""
    if not inputs:
        return _inputs.random_feeds(declared, parse_dims(dims), seed=0)
    if dims:
        raise InputError("--dim sizes random inputs, so it cannot be used with --input.")
    first, *others = read_feed_sets(declared, inputs)
    if others:
        raise InputError(f"input {min(first.keys() & others[0].keys())!r} is given twice.")
    return first


def read_feed_sets(declared: Sequence[ValueInfo], inputs: Sequence[str]) -> list[dict[str, Any]]:
    """The arrays in the files of --input. A name that comes again starts another set."""
    sets: list[dict[str, Any]] = [{}]
    for entry in inputs:
        name, file = _named_file(entry)
        contents = _load(file)
        if isinstance(contents, dict) and name:
            raise InputError(f"'{file}' names its own arrays: pass --input {file}")
        if not isinstance(contents, dict):
            if not name and len(declared) != 1:
                raise InputError(f"the model has {len(declared)} inputs: pass --input NAME={file}")
            contents = {name or declared[0].name: contents}
        if sets[-1].keys() & contents.keys():
            sets.append({})
        sets[-1] |= contents
    for feeds, value in itertools.product(sets, declared):
        # NumPy's files do not record the types of ml_dtypes, only their width.
        array = feeds.get(value.name)
        is_opaque = array is not None and array.dtype.kind == "V"
        if is_opaque and value.dtype and feeds[value.name].itemsize == value.dtype.numpy.itemsize:
            feeds[value.name] = feeds[value.name].view(value.dtype.numpy)
    return sets


def parse_ranges(entries: Sequence[str] | None) -> _inputs.Ranges | None:
    """Each is LOW:HIGH or NAME=LOW:HIGH, and a comma may stand for the colon."""
    ranges = {}
    for entry in entries or ():
        name, _, bounds = entry.rpartition("=")
        try:
            low, high = map(float, bounds.replace(",", ":").split(":"))
        except ValueError:
            raise InputError(
                f"--range takes LOW:HIGH or NAME=LOW:HIGH, such as 0:255, got {entry!r}."
            ) from None
        ranges[name.strip()] = low, high
    if "" in ranges and len(ranges) > 1:
        raise InputError("--range with no name is for all inputs, so it cannot be used with named ones.")
    return ranges.get("") or ranges or None


def _named_file(entry: str) -> tuple[str, Path]:
    name, _, file = ("", "", entry) if os.path.isfile(entry) or "=" not in entry else entry.partition("=")
    return name.strip(), user_path(file.strip())


def _load(path: Path) -> Any:
    try:
        contents = np.load(path, allow_pickle=False)
        if isinstance(contents, np.ndarray):
            return contents
        with contents:
            arrays = dict(contents)
    except (ValueError, EOFError, OverflowError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        reason = "it is another kind of file, or holds Python objects" if "pickle" in str(error) else error
        raise InputError(f"'{path}' is not a readable .npy or .npz file: {reason}.") from None
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise InputError(f"'{path}' is not an .npz file: its member {name!r} is not an array.")
    return arrays
