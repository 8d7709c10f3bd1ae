"""Reads a model's tensors, wherever they lie, once each, into the engine's own memory."""

import contextlib
import os
import posixpath
import stat
from pathlib import Path, PurePosixPath

import numpy as np
from onnx import SparseTensorProto, TensorProto

from sardonyx import _core
from sardonyx._dtypes import DTYPES_BY_ONNX_CODE
from sardonyx._errors import ModelError, UnsupportedError
from sardonyx._files import link_chain
from sardonyx._proto import tensor_from_proto
from sardonyx._read import hub
from sardonyx._read.sources import Bytes, OpenModel
from sardonyx._read.types import require_text

# Location, offset, length (-1 if it is not given), dtype and shape.
Key = tuple[str, int, int, int, tuple[int, ...]]

# A few bytes of a sparse tensor may stand for any size.
_LARGEST_SPARSE_ELEMENTS = 1 << 31


def key_of(external: TensorProto) -> Key:
    entries = {entry.key: entry.value for entry in external.external_data}
    numbers = _number(entries, "offset", 0), _number(entries, "length", -1)
    return require_text(entries.get("location", ""))[0], *numbers, external.data_type, tuple(external.dims)


class Weights:
    def __init__(
        self,
        model: OpenModel,
        files: contextlib.ExitStack,
        known: dict[Key, _core.Constant],
        threads: int = 0,
    ) -> None:
        self._model = model
        self._files = files
        self._sources: dict[str, Bytes] = {**model.files, "#": model.data}
        self._known = known
        self._threads = threads

    def dense(self, proto: TensorProto) -> _core.Constant:
        if proto.data_location != TensorProto.EXTERNAL:
            return _core.Constant(tensor_from_proto(proto))
        try:
            key = key_of(proto)
            if key not in self._known:
                self._known[key] = self._read(*key)
            return self._known[key]
        except ModelError as error:
            raise type(error)(f"tensor {proto.name!r}: {error}") from None

    def sparse(self, proto: SparseTensorProto) -> _core.Constant:
        subject, shape = f"sparse tensor {proto.values.name!r}", proto.dims[:]
        size = _core.element_count(shape)
        if size > _LARGEST_SPARSE_ELEMENTS:
            raise UnsupportedError(f"{subject} may have at most 2^31 elements, got shape {shape}")
        values = self.dense(proto.values).tensor().numpy()
        indices = self.dense(proto.indices).tensor().numpy() if values.size else np.zeros(0, np.int64)
        if indices.dtype.kind != "i" or indices.shape not in (values.shape, (values.size, len(shape))):
            raise ModelError(
                f"{subject}: {values.size} values need int64 indices of shape [{values.size}] or "
                f"[{values.size}, {len(shape)}], got {indices.dtype}{list(indices.shape)}"
            )
        if np.any((indices < 0) | (indices >= (size if indices.ndim == 1 else np.array(shape)))):
            raise ModelError(f"{subject} has an index outside its shape {shape}")
        dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)] = values
        return _core.Constant(dense)

    def _read(
        self, location: str, offset: int, length: int, code: int, dims: tuple[int, ...]
    ) -> _core.Constant:
        if location not in self._sources:
            self._sources[location] = self._open(location)
        if length <= 0 and code in DTYPES_BY_ONNX_CODE:  # Some writers leave it open with a 0.
            length = (_core.element_count(list(dims)) * DTYPES_BY_ONNX_CODE[code].bits + 7) // 8
        try:
            return _core.read_constant(
                self._sources[location], code, list(dims), offset, max(length, 0), self._threads
            )
        except ModelError as error:
            if location == "#":
                raise
            raise ModelError(f"external data {location!r}: {error}") from None

    def _open(self, location: str) -> Bytes:
        # Exporters on Windows write backslashes. "s/.." is dropped as text, wherever "s" may lead.
        relative = PurePosixPath(posixpath.normpath(location.replace("\\", "/")))
        if not location or "\0" in location or relative.is_absolute() or ".." in relative.parts:
            raise ModelError(f"external data must lie under the model's folder, got {location!r}")
        folder = self._model.folder
        if folder is None:
            raise ModelError(
                f"its data is in the file {location!r}. Pass base_dir=, or load the model by path"
            )
        path = folder / relative
        if self._model.remote and not os.path.exists(path):
            path = self._model.remote.beside(str(relative)).download()
        try:
            target = path.resolve(strict=True)
            if not _lies_with_model(path, folder, self._model.path):
                raise ModelError(
                    f"external data must lie under the model's folder, but {location!r} links to '{target}'"
                )
            if not stat.S_ISREG(target.stat().st_mode):
                raise ModelError(f"external data '{path}' is not a regular file")
            file = self._files.enter_context(target.open("rb"))
        except FileNotFoundError:
            raise MissingDataError(f"its external data file '{path}' is missing") from None
        except (OSError, RuntimeError) as error:  # A loop of links is a RuntimeError before Python 3.13.
            raise ModelError(f"cannot open its external data file '{path}': {error}") from None
        return file.fileno(), os.fstat(file.fileno()).st_size


class MissingDataError(ModelError, FileNotFoundError):
    """The model is incomplete because a file is missing, so it is both errors."""


def _lies_with_model(data: Path, folder: Path, model: Path | None) -> bool:
    """Links may lead into the folder, to where the model's own links do, or to their blobs in a hub cache."""
    homes = [folder.resolve(), *(link.parent for link in (link_chain(model) if model else ()))]
    chain = link_chain(data)
    return any(data.resolve().is_relative_to(home) or hub.is_blob_of(home, chain) for home in homes)


def _number(entries: dict[str, str], key: str, default: int) -> int:
    text = entries.get(key, "").strip()
    if text and not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise ModelError(f"the {key} of its external data must be a number of bytes, got {text!r}")
    return int(text) if text else default
