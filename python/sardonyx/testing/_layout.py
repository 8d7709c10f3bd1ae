"""ONNX's layout of a test case: `model.onnx`, `data.json`, and `test_data_set_0/` with a file per value."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from sardonyx._errors import InputError
from sardonyx.testing._graphs import fed_inputs, read_model

# What onnx's runner uses for a case that states no tolerance.
DEFAULT_RTOL, DEFAULT_ATOL = 1e-3, 1e-7


@dataclass(frozen=True)
class StoredCase:
    """A model with inputs, the outputs that they should give, and how closely."""

    model: onnx.ModelProto
    feeds: dict[str, Any]
    expected: dict[str, Any]
    rtol: float = DEFAULT_RTOL
    atol: float = DEFAULT_ATOL

    def files(self) -> Iterator[tuple[str, bytes]]:
        """Each file's relative path and content."""
        graph = self.model.graph
        yield "model.onnx", self.model.SerializeToString()
        yield "data.json", json.dumps({"rtol": self.rtol, "atol": self.atol}).encode()
        for side, infos, values in (
            ("input", fed_inputs(graph), self.feeds),
            ("output", graph.output, self.expected),
        ):
            for index, info in enumerate(infos):
                yield f"test_data_set_0/{side}_{index}.pb", _encode(values[info.name], info)

    @staticmethod
    def read(folder: Traversable) -> StoredCase:
        file, settings = folder / "model.onnx", folder / "data.json"
        model = read_model(file if isinstance(file, Path) else file.read_bytes())
        tolerances = json.loads(settings.read_bytes()) if settings.is_file() else {}
        return StoredCase(
            model,
            read_values(folder / "test_data_set_0", "input", fed_inputs(model.graph)),
            read_values(folder / "test_data_set_0", "output", model.graph.output),
            tolerances.get("rtol", DEFAULT_RTOL),
            tolerances.get("atol", DEFAULT_ATOL),
        )


def read_values(folder: Traversable, side: str, infos: Sequence[onnx.ValueInfoProto]) -> dict[str, Any]:
    """The inputs or the outputs of one data set, by name."""
    values = {}
    for index, info in enumerate(infos):
        file = folder / f"{side}_{index}.pb"
        try:
            values[info.name] = _decode(file.read_bytes(), info)
        except (DecodeError, TypeError, ValueError) as error:
            raise InputError(f"{file} does not hold a value for {side} {info.name!r}: {error}") from None
    return values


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


def _decode(data: bytes, info: onnx.ValueInfoProto) -> Any:
    match info.type.WhichOneof("value"):
        case "optional_type":
            return numpy_helper.to_optional(onnx.OptionalProto.FromString(data))
        case "sequence_type":
            return numpy_helper.to_list(onnx.SequenceProto.FromString(data))
        case "map_type":
            return numpy_helper.to_dict(onnx.MapProto.FromString(data))
    return numpy_helper.to_array(onnx.TensorProto.FromString(data)).copy()
