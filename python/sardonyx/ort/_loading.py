"""Reads a model as SessionOptions change it, and writes it back."""

import contextlib
import copy
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import Message

from sardonyx import _core
from sardonyx._errors import Error, InputError, ModelError, TargetError, UnsupportedError
from sardonyx._files import refuse_to_replace, replacing
from sardonyx._graphs import files_of, subgraphs
from sardonyx._model import Model, checked_options
from sardonyx._read.sources import OpenModel, Source, open_model
from sardonyx._read.weights import Key, Weights, key_of
from sardonyx.ort._options import GraphOptimizationLevel, SessionOptions
from sardonyx.ort._values import OrtValue

# What protobuf can hold, less room for the graph.
_MOST_INLINE_BYTES = 2**31 - 2**27
_STORED_OPTIONS = (
    "enable_profiling",
    "execution_mode",
    "graph_optimization_level",
    "inter_op_num_threads",
    "intra_op_num_threads",
)

_global_threads = 0


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """The threads of later sessions whose options turn `use_per_session_threads` off."""
    global _global_threads
    _global_threads = intra_op_num_threads


def load_model(
    source: Source, options: SessionOptions, choice: Mapping[str, Any], reads_config: bool
) -> tuple[Model, SessionOptions]:
    """The model, and the options with what the file itself may add to them."""
    folder = options._entries.get("session.model_external_initializers_file_folder_path")
    with open_model(source, folder or None) as opened:
        if reads_config:
            options = _with_stored_options(options, opened.skeleton)
        threads = options.intra_op_num_threads if options.use_per_session_threads else _global_threads
        settings = checked_options(
            threads=threads if threads > 0 else None,
            optimize=int(options.graph_optimization_level) != GraphOptimizationLevel.ORT_DISABLE_ALL,
            **choice,
        )
        if settings["target"] == "cpu" and options._entries.get("session.disable_cpu_ep_fallback") == "1":
            raise TargetError(
                "the model would run on the CPU, which session.disable_cpu_ep_fallback forbids."
            )
        _fix_dimensions(opened.skeleton.graph, options)
        weights = _replace_initializers(opened.skeleton.graph, options)
        opened = replace(opened, files=options._files)
        model = Model(opened, weights, settings)
        if options._is_load_cancelled:
            raise Error("loading was canceled by set_load_cancellation_flag.")
        if options.optimized_model_filepath:
            with contextlib.ExitStack() as files:
                _save(opened, Weights(opened, files, dict(weights)), options)
    return model, copy.copy(options)


def _with_stored_options(options: SessionOptions, skeleton: onnx.ModelProto) -> SessionOptions:
    options = copy.copy(options)
    for entry in skeleton.metadata_props:
        if entry.key == "ort_config":
            try:
                stored = json.loads(entry.value).get("session_options", {})
                vars(options).update({name: int(stored[name]) for name in _STORED_OPTIONS if name in stored})
            except (ValueError, TypeError, AttributeError) as error:
                raise ModelError(f"ort_config must be a JSON object of session_options: {error}") from None
    return options


def _fix_dimensions(graph: onnx.GraphProto, options: SessionOptions) -> None:
    if not (options._dims_by_name or options._dims_by_denotation):
        return
    for value in (*graph.input, *graph.output):
        for dim in value.type.tensor_type.shape.dim:
            fixed = options._dims_by_name.get(
                dim.dim_param, options._dims_by_denotation.get(dim.denotation.lower())
            )
            if fixed is not None and dim.dim_value > 0 and dim.dim_value != fixed:
                raise InputError(
                    f"an axis of {value.name!r} is fixed at {dim.dim_value}, got an override of {fixed}."
                )
            if fixed is not None:
                dim.dim_value = fixed


def _replace_initializers(graph: onnx.GraphProto, options: SessionOptions) -> dict[Key, _core.Constant]:
    """Makes them external data that has been read already."""
    if not options._initializers:
        return {}
    constants = [*_constants_in(graph)]
    if missing := options._required_initializers - {name for name, _ in constants}:
        raise InputError(f"the model has no initializer named {min(missing)!r}.")
    weights = {}
    for name, tensor in constants:
        if (value := options._initializers.get(name)) is None:
            continue
        if tensor is None:
            raise UnsupportedError(f"{name!r} cannot be replaced, since it is not stored as a dense tensor.")
        if (value.element_type(), value.shape()) != (tensor.data_type, list(tensor.dims)):
            element = onnx.TensorProto.DataType.Name(tensor.data_type).lower()
            raise InputError(
                f"initializer {name!r} must be tensor({element}) "
                f"of shape {list(tensor.dims)}, got {value.data_type()} of shape {value.shape()}."
            )
        tensor.CopyFrom(_external(tensor, location=f"#{name}"))
        weights[key_of(tensor)] = _core.Constant(_core.copy_tensor(value._tensor()))
    return weights


def _constants_in(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto | None]]:
    """ONNX Runtime's initializers: Constant nodes count, as do subgraphs. None is any other storage."""
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    yield from ((sparse.values.name, None) for sparse in graph.sparse_initializer)
    for node in graph.node:
        for attribute in node.attribute if node.op_type == "Constant" else ():
            yield from ((name, attribute.t if attribute.HasField("t") else None) for name in node.output)
        for body in subgraphs(node):
            yield from _constants_in(body)


def _external(like: onnx.TensorProto, **entries: object) -> onnx.TensorProto:
    return onnx.TensorProto(
        name=like.name,
        data_type=like.data_type,
        dims=like.dims,
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[
            onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in entries.items()
        ],
    )


def _tensors_in(message: Message) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for item in [value] if isinstance(value, Message) else value:
                yield from _tensors_in(item)


def _save(opened: OpenModel, weights: Weights, options: SessionOptions) -> None:
    """Writes `optimized_model_filepath`. The passes work on primitives, so its nodes are the model's own."""
    path = Path(options.optimized_model_filepath)
    if path.suffix.lower() == ".ort" and options._entries.get("session.save_model_format") != "ONNX":
        raise UnsupportedError(f"'{path}' would be in ONNX Runtime's own format. Name a .onnx file.")
    proto = copy.deepcopy(opened.skeleton)
    tensors = [*_tensors_in(proto)]
    contents = [
        weights.dense(tensor).tensor() if tensor.data_location == tensor.EXTERNAL else None
        for tensor in tensors
    ]
    location = options._entries.get("session.optimized_model_external_initializers_file_name")
    if location and (
        os.path.isabs(location) or ".." in Path(location).parts or path.parent / location == path
    ):
        raise InputError(f"the data must be in another file under the folder of '{path}', got {location!r}.")
    least = int(options._entries.get("session.optimized_model_external_initializers_min_size_in_bytes", 1024))
    if (
        sum(OrtValue(each).tensor_size_in_bytes() for each in contents if each is not None)
        > _MOST_INLINE_BYTES
    ):
        location = location or f"{path.name}.data"
    # A model may take its own place, and then that of its data too.
    if not (opened.path and path.exists() and path.samefile(opened.path)):
        refuse_to_replace([path, path.parent / (location or path.name)], files_of(opened))

    with replacing(path) as file, replacing(path.parent / location if location else os.devnull) as data:
        offset = 0
        for tensor, stored in zip(tensors, contents, strict=True):
            whole = tensor if stored is None else stored.to_proto(tensor.name)
            if location and (size := len(whole.raw_data)) >= max(least, 1):
                data.write(whole.raw_data)
                whole = _external(whole, location=location, offset=offset, length=size)
                offset += size
            if whole is not tensor:
                tensor.CopyFrom(whole)
        file.write(proto.SerializeToString())
