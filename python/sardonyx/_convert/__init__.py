"""`convert`: a model in a narrower type, within an error that the user states."""

import math
import numbers
import os
from collections.abc import Iterable
from pathlib import Path

from sardonyx._convert import data as data_sets
from sardonyx._convert.converter import LEAST_OPSETS, Converter
from sardonyx._convert.data import Feeds
from sardonyx._convert.judge import Metric
from sardonyx._convert.result import Conversion
from sardonyx._dtypes import DType, DTypeLike
from sardonyx._errors import InputError
from sardonyx._model import load
from sardonyx._progress import progress_bar
from sardonyx._read.sources import Source, open_model

__all__ = ["Conversion", "convert"]


def convert(
    source: Source,
    to: DTypeLike,
    data: Iterable[Feeds] | None = None,
    tolerance: float | None = None,
    metric: Metric | None = None,
    *,
    threads: int | None = None,
    base_dir: str | os.PathLike[str] | None = None,
) -> Conversion:
    """Convert as much of a model as the tolerance allows, to standard ONNX.

    source: whatever `load` takes. It is never changed.
    to: "float16", "bfloat16", "float8_e4m3fn", "int8" or "int4".
    data: feeds of real input, of which a quarter is set aside to check the result. Without any, only
        weights are quantized, or floats narrowed, and no error is measured.
    tolerance: the largest relative L2 error of any float output. With None, only the nodes that overflow
        are left wider. If it cannot be met, this raises `ToleranceError`.
    metric: `metric(original, converted)` takes two dicts of outputs and returns a number. The tolerance then
        bounds how far its mean moves from that of `metric(original, original)`, so 0.02 allows a top-1
        agreement of 98%.
    threads, base_dir: as for `load`.
    """
    to = to.strip().lower() if isinstance(to, str) else to
    if not any(allowed == to for allowed in LEAST_OPSETS):
        raise InputError(f"to must be one of {', '.join(LEAST_OPSETS)}, got {to!r:.80}.")
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and 0 <= tolerance <= math.inf):
        raise InputError(f"tolerance must be None or a number from 0 up, got {tolerance!r}.")
    if metric is not None and not callable(metric):
        raise InputError(f"metric must be a function of two dicts of outputs, got {metric!r}.")
    if data is None and (tolerance is not None or metric is not None):
        raise InputError(
            "an error can be measured on real input only, so a tolerance or a metric needs data."
        )
    feeds = [] if data is None else data_sets.collect(data)
    model = load(source, threads=threads, base_dir=base_dir)
    files = files_of(source, base_dir, {location for location, *_ in model._weights})
    with progress_bar() as bar:
        limit = None if tolerance is None else float(tolerance)
        return Converter(model, DType(to), feeds, limit, metric, bar, files).run()


def files_of(source: Source, base_dir: str | os.PathLike[str] | None, locations: set[str]) -> list[Path]:
    """The model's own file and its external data, which a result must not be saved over."""
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    path = folder = None
    if isinstance(name, str | os.PathLike) and (
        str(name).startswith("hf://") or Path(name).expanduser().is_file()
    ):
        with open_model(name) as opened:
            path, folder = opened.path, opened.folder
    folder = Path(base_dir) if base_dir else folder
    beside = [folder / location.replace("\\", "/") for location in locations - {"#"}] if folder else []
    return [file.absolute() for file in (path, *beside) if file]
