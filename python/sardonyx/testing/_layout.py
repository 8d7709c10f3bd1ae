"""ONNX's layout of a test case: `model.onnx`, `data.json`, and `test_data_set_N/` with a file per value."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from sardonyx._errors import InputError
from sardonyx._files import refuse_to_replace, write_files
from sardonyx._graphs import fed_inputs, read_model, refer_to, stored_bytes, with_initializers
from sardonyx.testing._compare import TOLERANCES, Comparison

# What onnx's runner uses for a case that states no tolerance.
DEFAULT_RTOL, DEFAULT_ATOL = 1e-3, 1e-7
ORIGINAL = "original.onnx"

# Protobuf stops at 2 GB.
_LARGEST_INLINE_WEIGHTS = 3 << 29
_CASE_FILES = re.compile(
    r"test_data_set_\d+/(input|output|bound)_\d+\.pb|(model|original)\.onnx(\.data)?|data\.json"
)


class DataSet(NamedTuple):
    """The values of one run. An output's bound is an error that each element may have on top of `atol`."""

    feeds: dict[str, Any]
    expected: dict[str, Any]
    bounds: Mapping[str, Any] = {}


@dataclass(frozen=True)
class StoredCase:
    """A model with inputs, the outputs that they should give, and how closely.

    The first data set is given field by field. `later` ones run after it, on the same loaded model.
    """

    model: onnx.ModelProto
    feeds: dict[str, Any]
    expected: dict[str, Any]
    rtol: float = DEFAULT_RTOL
    atol: float = DEFAULT_ATOL
    bounds: Mapping[str, Any] = field(default_factory=dict)
    later: Sequence[DataSet] = ()
    original: onnx.ModelProto | None = None  # What `model` was made from, where `verify` compared the two.
    verify_options: Mapping[str, Any] = field(default_factory=dict)  # Those that a repro's verdict needs.

    @staticmethod
    def of(model: onnx.ModelProto, data_sets: Sequence[DataSet], **fields: Any) -> StoredCase:
        first, *later = data_sets
        return StoredCase(model, first.feeds, first.expected, bounds=first.bounds, later=later, **fields)

    @property
    def data_sets(self) -> list[DataSet]:
        return [DataSet(self.feeds, self.expected, self.bounds), *self.later]

    def mismatch(self, data: DataSet, name: str, actual: Any) -> str | None:
        """How an output differs from the one that a data set holds, if it does."""
        want, rtol = data.expected[name], self.rtol
        if getattr(want, "dtype", None) == "bfloat16" and name not in data.bounds:
            rtol = max(rtol, TOLERANCES["bfloat16"][0])  # onnx's runner allows it two ULPs as well.
        found = Comparison(rtol, self.atol, bound=data.bounds.get(name)).of(actual, want, repr(name))
        return found.message if found else None

    def check(self, results: Sequence[Mapping[str, Any]]) -> None:
        """Raise AssertionError unless these are the outputs of each data set."""
        for number, (data, outputs) in enumerate(zip(self.data_sets, results, strict=True)):
            for name in data.expected:
                if message := self.mismatch(data, name, outputs[name]):
                    raise AssertionError(f"data set {number}: {message}" if self.later else message)

    def files(self) -> Iterator[tuple[str, bytes]]:
        """Each file's relative path and content."""
        graph = self.model.graph
        yield from _model_files("model.onnx", self.model)
        if self.original is not None:
            yield from _model_files(ORIGINAL, self.original)
        options = {"verify": dict(self.verify_options)} if self.verify_options else {}
        yield "data.json", json.dumps({"rtol": self.rtol, "atol": self.atol, **options}).encode()
        for number, data in enumerate(self.data_sets):
            for side, infos, values in (
                ("input", fed_inputs(graph), data.feeds),
                ("output", graph.output, data.expected),
                ("bound", graph.output, data.bounds),
            ):
                for index, info in enumerate(infos):
                    if info.name in values:
                        yield f"test_data_set_{number}/{side}_{index}.pb", _encode(values[info.name], info)

    def save(self, folder: Path, sources: Iterable[Path] = ()) -> None:
        """It takes the place of an earlier case, unless that has one of the `sources`."""
        check_folder(folder, sources)
        files = {folder / name: content for name, content in self.files()}
        for number in range(len(self.data_sets)):
            (folder / f"test_data_set_{number}").mkdir(parents=True, exist_ok=True)
        write_files(files)
        # Runners count files and data sets, so none of an earlier case may stay.
        for stale in set(case_files(folder)) - files.keys():
            stale.unlink()
        for data_set in _data_set_folders(folder)[len(self.data_sets) :]:
            if not any(data_set.iterdir()):
                (folder / data_set.name).rmdir()

    @staticmethod
    def read(folder: Traversable, weights: bool = True) -> StoredCase:
        """A data set may lack its outputs, and then expects none."""
        file, settings = folder / model_name(folder), _read_settings(folder / "data.json")
        model = read_model(file if isinstance(file, Path) else file.read_bytes(), weights)
        inputs, outputs = fed_inputs(model.graph), model.graph.output
        data_sets = [
            DataSet(
                _read_values(each, "input", inputs),
                _read_values(each, "output", outputs, optional=not (each / "output_0.pb").is_file()),
                _read_values(each, "bound", outputs, optional=True),
            )
            for each in _data_set_folders(folder)
        ]
        if not data_sets:
            raise InputError(f"{folder} has no test_data_set_0/ beside its model")
        return StoredCase.of(
            model,
            data_sets,
            rtol=settings.get("rtol", DEFAULT_RTOL),
            atol=settings.get("atol", DEFAULT_ATOL),
            verify_options=settings.get("verify", {}),
        )


def is_case_folder(path: Path) -> bool:
    return path.is_dir() and bool(_data_set_folders(path))


def case_files(folder: Path) -> list[Path]:
    """The files there that have the names of a case's."""
    found = [*folder.glob("*"), *folder.glob("test_data_set_*/*")]
    return [file for file in found if _CASE_FILES.fullmatch(file.relative_to(folder).as_posix())]


def check_folder(folder: Path, sources: Iterable[Path]) -> None:
    """Refuses one in which a case would take the place of a source, or of files that are no case."""
    files = case_files(folder)
    refuse_to_replace(files, sources)
    if files and not (is_case_folder(folder) and model_name(folder) == "model.onnx"):
        raise InputError(
            f"'{min(files)}' is no part of a test case with a model.onnx, so it is not written over. "
            "Use another folder."
        )


def model_name(folder: Traversable) -> str:
    """The model zoo's archives name a model after itself."""
    if (folder / "model.onnx").is_file():
        return "model.onnx"
    names = {each.name for each in folder.iterdir() if re.fullmatch(r"[^.].*\.onnx", each.name)} - {ORIGINAL}
    return names.pop() if len(names) == 1 else "model.onnx"


def _data_set_folders(folder: Traversable) -> list[Traversable]:
    found = [each for each in folder.iterdir() if re.fullmatch(r"test_data_set_\d+", each.name)]
    return sorted(found, key=lambda each: int(each.name.rpartition("_")[2]))


def _model_files(name: str, model: onnx.ModelProto) -> Iterator[tuple[str, bytes]]:
    if sum(map(stored_bytes, model.graph.initializer)) > _LARGEST_INLINE_WEIGHTS:
        data, tensors = bytearray(), []
        for tensor in model.graph.initializer:
            raw = tensor.raw_data
            tensors.append(
                refer_to(tensor, f"{name}.data", len(data), len(raw)) if len(raw) > 1024 else tensor
            )
            data += raw
        model = with_initializers(model, tensors)
        yield f"{name}.data", bytes(data)
    yield name, model.SerializeToString()


def _read_settings(file: Traversable) -> dict[str, Any]:
    try:
        settings = dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (TypeError, ValueError) as error:
        raise InputError(f"{file} does not hold a JSON object: {error}") from None
    for key in ("rtol", "atol"):
        if not (isinstance(value := settings.get(key, 0), int | float) and value >= 0):
            raise InputError(f"{file}: {key} must be a number, zero or more, got {json.dumps(value)}")
    return settings


def _read_values(
    folder: Traversable, side: str, infos: Sequence[onnx.ValueInfoProto], optional: bool = False
) -> dict[str, Any]:
    """By place, unless the files hold tensors that have the model's names in another order."""
    if (extra := folder / f"{side}_{len(infos)}.pb").is_file():
        raise InputError(f"{extra} is one too many: the model has {[info.name for info in infos]}")
    values, named = {}, {}
    for index, info in enumerate(infos):
        file = folder / f"{side}_{index}.pb"
        try:
            if not optional or file.is_file():
                name, value = _decode(file.read_bytes(), info)
                values[info.name] = named[name] = value
        except (DecodeError, TypeError, ValueError) as error:
            raise InputError(f"{file} does not hold a value for {side} {info.name!r}: {error}") from None
    return {name: named[name] for name in values} if named.keys() == values.keys() else values


def _encode(value: Any, info: onnx.ValueInfoProto) -> bytes:
    proto: Any
    if info.type.HasField("optional_type"):
        proto = numpy_helper.from_optional(value, info.name)
    elif isinstance(value, list):
        proto = numpy_helper.from_list(value, info.name)
    elif isinstance(value, dict):
        proto = numpy_helper.from_dict(value, info.name)
    elif isinstance(value, onnx.TensorProto):
        proto = value
    else:
        proto = numpy_helper.from_array(np.asarray(value), info.name)
    return bytes(proto.SerializeToString())


def _decode(data: bytes, info: onnx.ValueInfoProto) -> tuple[str, Any]:
    """The value, and the name that a tensor gives itself."""
    match info.type.WhichOneof("value"):
        case "optional_type":
            return info.name, numpy_helper.to_optional(onnx.OptionalProto.FromString(data))
        case "sequence_type":
            return info.name, numpy_helper.to_list(onnx.SequenceProto.FromString(data))
        case "map_type":
            return info.name, numpy_helper.to_dict(onnx.MapProto.FromString(data))
    tensor = onnx.TensorProto.FromString(data)
    return tensor.name, numpy_helper.to_array(tensor).copy()
