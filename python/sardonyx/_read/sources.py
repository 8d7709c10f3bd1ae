"""Opens whatever `load` was given, and parses everything in it but the weights."""

import contextlib
import io
import math
import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from sardonyx import _core
from sardonyx._errors import InputError, ModelError, UnsupportedError
from sardonyx._files import user_path
from sardonyx._read import diagnosis, hub

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | onnx.ModelProto
# Bytes, or an open file's descriptor and size.
Bytes = bytes | tuple[int, int]

_TEXT_ERRORS = (text_format.ParseError, json_format.ParseError, onnx.parser.ParseError, UnicodeDecodeError)


@dataclass(frozen=True)
class OpenModel:
    skeleton: onnx.ModelProto  # Its large tensors refer to `data`, under the location "#".
    data: Bytes = b""
    folder: Path | None = None  # Where external data lies.
    path: Path | None = None  # The model's own file.
    remote: hub.HubFile | None = None  # At a commit.
    files: Mapping[str, bytes] = field(default_factory=dict)  # External data that is in memory, by location.


@contextlib.contextmanager
def open_model(
    source: Source, base_dir: str | os.PathLike[str] | None = None, revision: str | None = None
) -> Iterator[OpenModel]:
    remote = hub.parse(source, revision) if isinstance(source, str) and source.startswith("hf://") else None
    if revision is not None and remote is None:
        raise InputError("revision applies to an hf:// source only.")
    if isinstance(source, str) and source.lower().startswith(("http://", "https://")):
        raise InputError(
            f"'{source}' is a web address. Download it first, or use hf://organization/repository/file.onnx."
        )
    folder = None if base_dir is None else user_path(base_dir)

    if not isinstance(source, str | os.PathLike):
        data = _bytes_of(source)
        file_name = getattr(source, "name", None)
        named = Path(file_name) if isinstance(file_name, str) and os.path.isfile(file_name) else None
        folder = folder or (named.parent if named else None)
        yield OpenModel(_parse_binary(data, data[:512], "the data"), data, folder, named)
        return

    located = remote.fetched() if remote else contextlib.nullcontext((user_path(source), None))
    with located as (path, remote), _open_file(path, folder, remote) as opened:
        yield opened


@contextlib.contextmanager
def _open_file(path: Path, folder: Path | None, remote: hub.HubFile | None) -> Iterator[OpenModel]:
    if path.is_dir():
        raise ModelError(diagnosis.describe_folder(path))
    folder = folder or path.parent
    text_form = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    if text_form not in (None, "protobuf"):
        data = _from_text(path, text_form).SerializeToString()
        yield OpenModel(_parse_binary(data, b"\x08", f"'{path}'"), data, folder, path, remote)
        return
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        head = file.read(512)
        # A pipe cannot be read by position.
        contents: Bytes = (
            (file.fileno(), status.st_size) if stat.S_ISREG(status.st_mode) else head + file.read()
        )
        yield OpenModel(_parse_binary(contents, head, f"'{path}'"), contents, folder, path, remote)


def _bytes_of(source: Any) -> bytes:
    if isinstance(source, onnx.ModelProto):
        return _serialized(source)
    data = source.read() if hasattr(source, "read") and not isinstance(source, io.TextIOBase) else source
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(
            "the source must be a path, bytes, a file opened in binary mode or an onnx.ModelProto, "
            f"got {type(source).__name__}."
        )
    return bytes(data)


def _serialized(model: onnx.ModelProto) -> bytes:
    """The model's bytes. One initializer at a time where it is large, since protobuf stops at 2 GB."""
    if not any(math.prod(tensor.dims) > 1 << 16 for tensor in model.graph.initializer):
        return model.SerializeToString()

    def without(message: Any, left_out: str) -> bytes:
        fields = {each.name: value for each, value in message.ListFields() if each.name != left_out}
        return bytes(type(message)(**fields).SerializeToString())

    def header(number: int, length: int) -> bytes:
        groups = [(length >> shift) & 0x7F for shift in range(0, max(length.bit_length(), 1), 7)]
        return bytes([number << 3 | 2, *(group | 0x80 for group in groups[:-1]), groups[-1]])

    graph = [without(model.graph, "initializer")]
    for tensor in model.graph.initializer:
        encoded = tensor.SerializeToString()
        graph += [header(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(encoded)), encoded]
    start = header(onnx.ModelProto.GRAPH_FIELD_NUMBER, sum(map(len, graph)))
    return b"".join([without(model, "graph"), start, *graph])


def _from_text(path: Path, text_form: str) -> onnx.ModelProto:
    try:
        text = path.read_text(encoding="utf-8").removeprefix("\N{BYTE ORDER MARK}")
        return onnx.load_model_from_string(text, format=text_form)
    except _TEXT_ERRORS as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        # The parsers quote the line, which may be the whole file, between the place and the cause.
        reason = reason if len(reason) < 800 else f"{reason[:400]} [...] {reason[-300:]}"
        raise ModelError(f"'{path}' is not a model in ONNX's {text_form} format (UTF-8): {reason}") from None
    except (RecursionError, DecodeError):
        raise UnsupportedError(f"'{path}' nests its subgraphs or types too deeply") from None


def _parse_binary(data: Bytes, head: bytes, subject: str) -> onnx.ModelProto:
    try:
        skeleton = onnx.ModelProto.FromString(_core.model_skeleton(data))
        if skeleton.HasField("graph"):
            return skeleton
        reason = "this is not an ONNX model: it has no graph"
    except UnsupportedError as error:
        raise UnsupportedError(f"{subject}: {error}") from None
    except ModelError as error:
        reason = str(error)
    except DecodeError as error:
        reason = f"this is not an ONNX model, or it is damaged ({error})"
    raise ModelError(diagnosis.describe_file(subject, head, reason))
