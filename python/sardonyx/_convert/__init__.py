"""`convert`: a model in a narrower type, within an error that the user states."""

import math
import numbers
import os
from collections.abc import Iterable

from sardonyx._convert import data as data_sets
from sardonyx._convert.converter import LEAST_OPSETS, Converter
from sardonyx._convert.data import Feeds
from sardonyx._convert.judge import Metric
from sardonyx._convert.result import Conversion
from sardonyx._dtypes import DType, DTypeLike
from sardonyx._errors import InputError
from sardonyx._graphs import files_of
from sardonyx._model import Model, checked_options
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
    options = checked_options("cpu", threads, optimize=True)
    with open_model(source, base_dir) as opened:
        model, files = Model(opened, {}, options), files_of(opened)
    with progress_bar() as bar:
        limit = None if tolerance is None else float(tolerance)
        return Converter(model, DType(to), feeds, limit, metric, bar, files).run()
