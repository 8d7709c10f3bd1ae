"""The suites: onnx's own cases, the operator x opset x dtype matrix, random graphs, and folders."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import os
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import ml_dtypes
import numpy as np
import onnx

from sardonyx._errors import InputError
from sardonyx._files import replacing
from sardonyx._graphs import fed_inputs, read_model
from sardonyx.testing._axes import DTYPE_GROUPS, DTYPE_NAMES
from sardonyx.testing._layout import DataSet, StoredCase, case_files, is_case_folder, model_name

if TYPE_CHECKING:
    from sardonyx.testing._random.generator import Outline

_ARCHIVE_FORMAT = 1
_MODELS = "(whole models)"
_ONNX_DATA = Path(onnx.__file__).parent / "backend" / "test" / "data"


class Runnable(Protocol):
    """A case that has been built."""

    @property
    def model(self) -> onnx.ModelProto: ...
    @property
    def data_sets(self) -> Sequence[DataSet]: ...
    def check(self, results: Sequence[Mapping[str, Any]]) -> None: ...


# Runs a part of a failed case, and gives its message if it fails in the same way.
Probe = Callable[[Runnable], str | None]
# From a failure's outcome and message, a more exact message and the least that fails.
Reducer = Callable[[str, str, Probe], tuple[str, StoredCase]]


@dataclass(frozen=True)
class Case:
    """What is known of a case before it is built. It is small, and crosses to the worker."""

    name: str
    op: str
    opset: int
    dtypes: tuple[str, ...]  # The first is the one that the case is about.
    build: Callable[[], Any] = dataclasses.field(compare=False)  # A StoredCase, unless there is a reducer.
    reduce: Reducer | None = dataclasses.field(default=None, compare=False)


def _op_label(domain: str, op_type: str) -> str:
    return op_type if domain in ("", "ai.onnx") else f"{domain}.{op_type}"


def matrix_cases() -> list[Case]:
    from sardonyx.testing import _matrix
    from sardonyx.testing._conformance.cells import CellCase, reduce_cell

    return [
        Case(
            cell.id,
            _op_label(cell.domain, cell.op_type),
            cell.version,
            (cell.dtype,),
            functools.partial(CellCase, cell),
            functools.partial(reduce_cell, cell),
        )
        for cell in _matrix.cells()
    ]


def random_cases(count: int, seed: int) -> list[Case]:
    """A graph depends on the seed and its number alone, so a longer run starts with a shorter one's."""
    from sardonyx.testing import _random

    outlines = [_random.outline(seed, number) for number in range(count)]
    return [
        Case(
            f"random-{seed}-{number:05}",
            outline.opening.__name__,
            outline.opset,
            (outline.dtype.name,),
            functools.partial(_build_random, outline),
            functools.partial(_reduce_random, outline),
        )
        for number, outline in enumerate(outlines)
    ]


def _build_random(outline: Outline) -> StoredCase:
    from sardonyx.testing import _random

    return _random.draw(outline).case()


def _reduce_random(outline: Outline, _: str, message: str, probe: Probe) -> tuple[str, StoredCase]:
    from sardonyx.testing import _random

    messages = [message]

    def fails(case: StoredCase) -> bool:
        messages.append(probe(case) or "")
        return bool(messages[-1])

    graph = _random.draw(outline)
    whole, least = graph.case().model.graph, _random.shrink(graph, fails).case()
    operators = " > ".join(node.op_type for node in least.model.graph.node)
    shrunk = f"Shrunk from {len(whole.node)} nodes to {len(least.model.graph.node)}:"
    last = next(filter(None, reversed(messages)))
    return f"{operators}: {last}\n{shrunk}\n{onnx.printer.to_text(least.model.graph)}", least


def folder_cases(root: Path) -> list[Case]:
    """The case in this folder, or those in the folders below it."""
    folders = list(_case_folders(root.resolve(), ())) if root.is_dir() else []
    if not folders:
        raise ValueError(f"{root} has no test case: expected model.onnx and test_data_set_0/ in or below it")
    return [
        Case(
            _text(folder.relative_to(root.resolve()).as_posix() if folder != root.resolve() else folder.name),
            *_classify(read_model(folder / model_name(folder), weights=False)),
            functools.partial(_read_folder, folder),
        )
        for folder in folders
    ]


def folder_files(root: Path) -> Iterator[Path]:
    """The files of those cases."""
    for folder in _case_folders(root.resolve(), ()):
        yield from case_files(folder)


def _text(name: str) -> str:
    """A file's name need not be UTF-8, and reports are."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _case_folders(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Links are followed, but not in circles."""
    if folder.is_dir() and os.access(folder, os.R_OK) and (real := folder.resolve()) not in above:
        if is_case_folder(folder) or (folder / "model.onnx").exists():
            yield folder
        for each in sorted(folder.iterdir()):
            yield from _case_folders(each, (*above, real))


def _read_folder(folder: Path) -> StoredCase:
    case = StoredCase.read(folder)
    if not all(data.expected for data in case.data_sets):
        raise InputError(f"a data set in {folder} has no output_0.pb, so nothing would be checked")
    return case


def onnx_cases() -> list[Case]:
    """All of `onnx.backend.test` that needs no download."""
    archive = archive_path()
    if not zipfile.is_zipfile(archive):
        _write_archive(archive)
    return [
        Case(name, op, opset, tuple(dtypes), functools.partial(_read_archived, archive, name))
        for name, op, opset, dtypes in json.loads(_open_archive(archive).read("index.json"))
    ]


def archive_path() -> Path:
    """Where onnx's cases are kept: it generates them on import, which takes a quarter of a minute."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("SARDONYX_CACHE_DIR") or caches / "sardonyx")
    # The expected values are computed with NumPy and ml_dtypes, and some depend on their versions.
    versions = "-".join(f"{module.__name__}-{module.__version__}" for module in (onnx, np, ml_dtypes))
    return folder / f"cases-{_ARCHIVE_FORMAT}-{versions}.zip"


@functools.cache
def _open_archive(path: Path) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


def _read_archived(archive: Path, name: str) -> StoredCase:
    return StoredCase.read(zipfile.Path(_open_archive(archive)) / name)


def _write_archive(path: Path) -> None:
    index = {}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as saved, zipfile.ZipFile(saved, "w") as archive:
            for name, case in _generate():
                index[name] = _classify(case.model)
                for file, content in case.files():
                    archive.writestr(f"{name}/{file}", content)
            # A case that expands an operator into its function body is about that operator.
            rows = [
                [name, index.get(name.partition("_expanded")[0], row)[0], *row[1:]]
                for name, row in sorted(index.items())
            ]
            archive.writestr("index.json", json.dumps(rows))
    except OSError as error:
        raise OSError(
            f"cannot keep onnx's cases in {path.parent} ({error}); set SARDONYX_CACHE_DIR"
        ) from None


def _generate() -> Iterator[tuple[str, StoredCase]]:
    from onnx.backend.test.loader import load_model_tests

    kinds = {"node"} | {folder.name for folder in _ONNX_DATA.iterdir() if folder.is_dir()} - {"light"}
    with warnings.catch_warnings(action="ignore"):
        tests = [test for kind in sorted(kinds) for test in load_model_tests(kind=kind)]
    for test in tests:
        if test.model is not None and test.data_sets:
            model, data_sets = test.model, test.data_sets
        elif test.model_dir:
            yield test.name, StoredCase.read(Path(test.model_dir))
            continue
        elif (file := _ONNX_DATA / "light" / f"light_{test.model_name}.onnx").is_file():
            # These make their weights on the fly, and their stored output is that for a ramp.
            model = onnx.load(file)
            shapes = [
                [d.dim_value or 1 for d in v.type.tensor_type.shape.dim] for v in fed_inputs(model.graph)
            ]
            inputs = [(np.arange(math.prod(s)).reshape(s) / math.prod(s)).astype(np.float32) for s in shapes]
            outputs = [
                onnx.numpy_helper.to_array(onnx.load_tensor(file.with_name(f"{file.stem}_output_0.pb")))
            ]
            data_sets = [(inputs, outputs)]
        else:
            continue
        named = [
            DataSet(_by_name(fed_inputs(model.graph), inputs), _by_name(model.graph.output, outputs))
            for inputs, outputs in data_sets
        ]
        yield test.name, StoredCase.of(model, named, rtol=test.rtol, atol=test.atol)


def _by_name(infos: Sequence[onnx.ValueInfoProto], values: Sequence[Any]) -> dict[str, Any]:
    return dict(zip((info.name for info in infos), values, strict=True))


def _classify(model: onnx.ModelProto) -> tuple[str, int, tuple[str, ...]]:
    """The operator, opset and dtypes under which a model is reported."""
    ops = {(node.domain, node.op_type) for node in model.graph.node}
    ops = ops - {("", "Constant")} or ops
    domain, op_type = ops.pop() if len(ops) == 1 else ("", _MODELS)
    versions = {entry.domain: entry.version for entry in model.opset_import}
    codes = [_element_type(value.type) for value in (*model.graph.input, *model.graph.output)]
    dtypes = list(dict.fromkeys(DTYPE_NAMES[code] for code in codes if code in DTYPE_NAMES)) or ["float32"]
    # A cast from float32 to float8 is a case about float8.
    dtypes.sort(key=lambda name: name in (*DTYPE_GROUPS["floats"], *DTYPE_GROUPS["ints"], "bool", "string"))
    return _op_label(domain, op_type), versions.get(domain, max(versions.values(), default=1)), tuple(dtypes)


def _element_type(type_: onnx.TypeProto) -> int:
    match type_.WhichOneof("value"):
        case "sequence_type" | "optional_type" as container:
            return _element_type(getattr(type_, container).elem_type)
        case "map_type":
            return _element_type(type_.map_type.value_type)
    return int(type_.tensor_type.elem_type)
