"""Keep a large model's weights, and most of its values, on disk."""

from __future__ import annotations

import contextlib
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import onnx

from sardonyx._graphs import external_tensors, files_of, read_model, refer_to, stored_bytes, whole_model
from sardonyx._read.sources import open_model
from sardonyx._read.weights import Weights
from sardonyx.testing._peers import widely_readable
from sardonyx.testing._verify.measure import tensors

# Of one model's weights, and of the values of one run.
MOST_BYTES_IN_MEMORY = 128 << 20

_WEIGHTS = "weights.bin"
# Engines want shapes and the like in the model itself.
_LARGEST_INLINE_TENSOR = 1024
_PAGE = 4096


class Scratch:
    """A folder with the weights of large models, in which any part of them can be saved for an engine."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.source_files: list[Path] = []

    def open(self, source: Any) -> onnx.ModelProto:
        """Whatever `sardonyx.load` takes. The weights of a large model are references into this folder."""
        with open_model(source) as opened, contextlib.ExitStack() as files:
            self.source_files += files_of(opened)
            model = opened.skeleton
            large = list(external_tensors(model))
            if sum(map(stored_bytes, large)) <= MOST_BYTES_IN_MEMORY:
                return whole_model(opened)
            file = files.enter_context((self.folder / _WEIGHTS).open("ab"))
            for tensor in large:
                with contextlib.ExitStack() as sources:
                    data = Weights(opened, sources, {}).dense(tensor).tensor()
                raw: Any = data.numpy().reshape(-1).view("uint8") if data.dtype.bits >= 8 else data.tobytes()
                if len(raw) <= _LARGEST_INLINE_TENSOR:
                    tensor.raw_data = bytes(raw)
                    tensor.ClearField("data_location")
                    tensor.ClearField("external_data")
                else:
                    file.write(bytes(-file.tell() % _PAGE))
                    tensor.CopyFrom(refer_to(tensor, _WEIGHTS, file.tell(), len(raw)))
                    file.write(raw)
                del data, raw  # Before the next is read.
            return model

    def source(self, model: onnx.ModelProto) -> onnx.ModelProto | Path:
        """What to give an engine. It holds until the next call."""
        if not (self.folder / _WEIGHTS).exists():
            return model
        (path := self.folder / "model.onnx").write_bytes(widely_readable(model))
        return path

    def standalone(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """With its weights inside it."""
        return read_model(self.source(model))

    def array(self, tensor: onnx.TensorProto) -> Any:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:  # onnx would leave the data in it.
            tensor = onnx.TensorProto.FromString(tensor.SerializeToString())
        return onnx.numpy_helper.to_array(tensor, str(self.folder))


class Values(Mapping[str, Any]):
    """Values by name. Those for which there is no room are in a temporary file."""

    def __init__(self) -> None:
        self._held: dict[str, Any] = {}
        self._offsets: dict[str, int] = {}
        self._room = MOST_BYTES_IN_MEMORY
        self._file: IO[bytes] | None = None

    def add(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if (size := sum(array.nbytes for array in tensors(value))) <= self._room:
                self._held[name] = value
                self._room -= size
                continue
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._offsets[name] = self._file.seek(0, os.SEEK_END)
            pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)

    def __getitem__(self, name: str) -> Any:
        if self._file is None or name not in self._offsets:
            return self._held[name]
        self._file.seek(self._offsets[name])
        return pickle.load(self._file)

    def __contains__(self, name: object) -> bool:
        return name in self._held or name in self._offsets

    def __iter__(self) -> Iterator[str]:
        return iter(self._held.keys() | self._offsets.keys())

    def __len__(self) -> int:
        return len(self._held) + len(self._offsets)
