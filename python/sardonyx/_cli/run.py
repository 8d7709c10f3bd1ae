"""`sardonyx run`: run a model once."""

import json
import time
import zipfile
from pathlib import Path
from typing import IO, Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from sardonyx._cli import options
from sardonyx._dtypes import DType
from sardonyx._errors import InputError
from sardonyx._files import replacing
from sardonyx._inputs import explaining_default_dims
from sardonyx._model import load
from sardonyx._self_check import SelfCheck
from sardonyx._self_check_cuda import CudaSelfCheck


def run(
    model: Annotated[
        str | None,
        typer.Argument(help="A file or hf://organization/repository/file.onnx. Default: a self-check."),
    ] = None,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            callback=options.expand_home,
            help="Save the outputs to an .npz file, or one to .npy.",
        ),
    ] = None,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    precision: options.Precision = None,
    matmul_precision: options.MatmulPrecision = None,
    as_json: options.AsJson = False,
) -> None:
    """Run a model. With none, check each fast path of the target on a small network."""
    if model is None and (inputs or dims):
        raise InputError("--input and --dim need a model; the self-check has inputs of its own.")
    options.check_outputs([output], options.files_read([model], inputs))
    on_cuda = target.strip().lower().startswith("cuda") and precision is None
    check = None if model is not None else CudaSelfCheck() if on_cuda else SelfCheck()
    start = time.perf_counter()
    loaded = load(
        check.model if check else str(model),
        target=target,
        threads=threads,
        precision=precision,
        matmul_precision=matmul_precision,
    )
    load_seconds = time.perf_counter() - start
    feeds = check.feeds if check else options.read_feeds(loaded.inputs, inputs, dims)
    start = time.perf_counter()
    made_up = [] if check or inputs else loaded.inputs
    with explaining_default_dims(made_up, options.parse_dims(dims)):
        results = loaded.run(feeds)
    report: dict[str, Any] = {
        "model": "self-check" if check else model,
        "target": loaded.target,
        "threads": loaded.threads,
        "load_ms": load_seconds * 1e3,
        "first_run_ms": (time.perf_counter() - start) * 1e3,
        "outputs": {name: _describe(value) for name, value in results.items()},
    }
    if check:
        start = time.perf_counter()
        again = loaded.run(feeds)
        report["run_ms"] = (time.perf_counter() - start) * 1e3
        coarsest = _coarsest(precision, matmul_precision)
        report["wrong"] = check.wrong_outputs(results, coarsest) or check.wrong_outputs(again, coarsest)
        if isinstance(check, CudaSelfCheck):
            report["wrong"] = report["wrong"] or check.wrong_outputs(check.replayed(loaded), coarsest)
            report["declined"] = check.declined(loaded)
        report["ok"] = not report["wrong"]
    if output:
        _save(output, results)
    typer.echo(json.dumps(report, indent=1) if as_json else _summary(report, results, made_up=not inputs))
    if not report.get("ok", True):
        raise typer.Exit(1)


def _coarsest(precision: str | None, matmul_precision: str | None) -> str | None:
    """The dtype whose rounding a run may show. TF32 has float16's digits."""
    if DType(precision or "float32") != DType.float32:
        return precision
    return {"tf32": "float16", "bfloat16": "bfloat16"}.get(str(matmul_precision).strip().lower())


def _describe(value: Any) -> dict[str, Any]:
    if isinstance(value, np.ndarray):
        return {"dtype": str(DType(value.dtype)), "shape": list(value.shape)}
    return {"type": type(value).__name__, "length": None if value is None else len(value)}


def _summary(report: dict[str, Any], results: dict[str, Any], made_up: bool) -> str:
    lines = [f"{Path(report['model']).name} on {report['target']}, {report['threads']} thread(s)"]
    times = f"load {report['load_ms']:.1f} ms, first run {report['first_run_ms']:.1f} ms"
    if "ok" in report:
        lines += [f"  {name}: {'WRONG' if name in report['wrong'] else 'ok'}" for name in results]
        lines += [f"  slower than it could be: {kernel}" for kernel in report.get("declined", [])]
        verdict = "OK: it matches" if report["ok"] else "FAILED: it differs from"
        lines += [f"{times}, then {report['run_ms']:.1f} ms a run", f"{verdict} NumPy's float64 results"]
        return "\n".join(lines)
    for name, value in results.items():
        if isinstance(value, np.ndarray):
            first = np.array2string(value.ravel()[:6], precision=5)[: -1 if value.size > 6 else None]
            lines.append(
                f"  {name}: {DType(value.dtype)}{list(value.shape)} {first}{' ...]' * (value.size > 6)}"
            )
        else:
            lines.append(f"  {name}: {str(value)[:100]}")
    return "\n".join([*lines, times + (", on random inputs" if made_up else "")])


def _save(path: Path, results: dict[str, Any]) -> None:
    """Not with numpy.savez, to which an output named "file" is an argument."""
    arrays: dict[str, Any] = {}
    for name, value in results.items():
        items = _entries(name, value)
        if not all(isinstance(item, np.ndarray) for item in items.values()):
            raise InputError(
                f"output {name!r} is not a tensor or a list of them, so an .npz file cannot hold it."
            )
        arrays |= items
    if path.suffix.lower() == ".npy":
        if len(arrays) != 1:
            raise InputError(f"an .npy file holds one array, and the outputs are {len(arrays)}. Use .npz.")
        with replacing(path) as saved:
            _write_array(saved, *arrays.values())
        return
    with replacing(path) as saved, zipfile.ZipFile(saved, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                _write_array(file, array)


def _entries(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, list):
        return {name: value}
    keys = list(value[0]) if value and isinstance(value[0], dict) else None
    if keys and all(list(row) == keys and all(type(x) is float for x in row.values()) for row in value):
        # ZipMap's, which has given its float32 as Python floats.
        rows = np.array([list(row.values()) for row in value])
        narrow = rows.astype(np.float32)
        is_exact = np.array_equal(narrow, rows, equal_nan=True)
        return {name: narrow if is_exact else rows, f"{name}.keys": np.array(keys)}
    return {f"{name}[{i}]": item for i, item in enumerate(value)}


def _write_array(file: IO[bytes], array: NDArray[Any]) -> None:
    if array.dtype.isbuiltin == 2:  # NumPy can read the types of ml_dtypes back only as plain bytes.
        array = array.view(f"V{array.itemsize}")
    np.save(file, array.astype(str) if array.dtype == object else array, allow_pickle=False)
