"""Other ONNX engines behind the `run(feeds) -> dict` of our own models."""

from __future__ import annotations

import ctypes
import importlib
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import onnx

from sardonyx._dtypes import DTYPES_BY_ONNX_CODE
from sardonyx._foreign import refuse_masked
from sardonyx._graphs import fed_inputs, read_model
from sardonyx._inputs import array_for
from sardonyx._read.sources import open_model
from sardonyx._read.types import ValueInfo, value_info

Values = Mapping[str, Any]

# `onnx.helper.make_model` stamps the newest IR version, which peers refuse for months after a release.
_WIDELY_READ_IR_VERSION = 10

# ONNX Runtime's `run` takes and gives none of these; they cross as raw bytes.
_NARROW_TYPES = ("(bfloat16", "(float8", "(float6", "(float4", "int4)", "int2)")


# OpenVINO's own arrays hold the bits of these as some other type.
_OPENVINO_NARROW_TYPES = {
    "bf16": onnx.TensorProto.BFLOAT16,
    "f8e4m3": onnx.TensorProto.FLOAT8E4M3FN,
    "f8e5m2": onnx.TensorProto.FLOAT8E5M2,
    "f8e8m0": onnx.TensorProto.FLOAT8E8M0,
    "f4e2m1": onnx.TensorProto.FLOAT4E2M1,
    "i4": onnx.TensorProto.INT4,
    "u4": onnx.TensorProto.UINT4,
    "u2": onnx.TensorProto.UINT2,
}


class OutputCountError(AssertionError):
    """The engine ran, and did not give one value for each output of the model."""


def _named(names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    if len(values) != len(names):
        raise OutputCountError(f"expected {len(names)} outputs, got {len(values)}")
    return dict(zip(names, values, strict=True))


def _from_raw(data_type: int, shape: Sequence[int], data: bytes) -> Any:
    return onnx.numpy_helper.to_array(onnx.TensorProto(data_type=data_type, dims=shape, raw_data=data))


def _path_or_bytes(source: Any) -> str | bytes:
    """A file stays a file, so that the peer finds its external data and is not held to protobuf's 2 GB."""
    if isinstance(source, str | os.PathLike) and os.path.isfile(source):
        return os.fspath(source)
    return widely_readable(read_model(source))


def widely_readable(model: onnx.ModelProto) -> bytes:
    needed = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    stamp = onnx.ModelProto(ir_version=min(model.ir_version, max(needed, _WIDELY_READ_IR_VERSION)))
    # Of two values for one protobuf field the last counts.
    return bytes(model.SerializeToString() + stamp.SerializeToString())


def _tensors_among(inputs: Iterable[onnx.ValueInfoProto]) -> list[ValueInfo]:
    return [value_info(each) for each in inputs if each.type.tensor_type.elem_type in DTYPES_BY_ONNX_CODE]


def _as_arrays(feeds: Values, tensors: Iterable[ValueInfo] = ()) -> dict[str, Any]:
    """NumPy's scalars become arrays, as do lists for `tensors`, in the byte order that engines assume."""
    for name, value in feeds.items():
        refuse_masked(value, repr(name))
    listed = [each for each in tensors if isinstance(feeds.get(each.name), list | tuple)]
    feeds = {**feeds, **{each.name: array_for(each, feeds[each.name]) for each in listed}}
    return {
        name: np.asarray(v, v.dtype.newbyteorder("=") if not v.dtype.isnative else None)
        if isinstance(v, np.generic | np.ndarray)
        else v
        for name, v in feeds.items()
    }


class Reference:
    """onnx's own evaluator."""

    def __init__(self, source: Any) -> None:
        from onnx.reference import ReferenceEvaluator

        model = read_model(source)
        self._evaluator = ReferenceEvaluator(model)
        self._fed = _tensors_among(model.graph.input)
        self._types = {output.name: output.type for output in model.graph.output}

    def run(self, feeds: Values) -> dict[str, Any]:
        with np.errstate(all="ignore"):
            values: Any = self._evaluator.run(None, _as_arrays(feeds, self._fed))
        outputs = _named(self._evaluator.output_names, values).items()
        return _as_arrays({name: self._unwrap(value, self._types[name]) for name, value in outputs})

    @staticmethod
    def _unwrap(value: Any, declared: onnx.TypeProto) -> Any:
        """The evaluator's Optional puts its element in a list; everywhere else an optional is the element."""
        if not (declared.HasField("optional_type") and isinstance(value, list) and len(value) == 1):
            return value
        holds_sequence = declared.optional_type.elem_type.HasField("sequence_type")
        return value if holds_sequence and isinstance(value[0], np.ndarray) else value[0]


class OnnxRuntime:
    """ONNX Runtime on one execution provider, without TF32."""

    def __init__(self, source: Any, threads: int | None, cuda: bool) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        if onnxruntime is sys.modules.get("sardonyx.ort"):
            raise RuntimeError("sardonyx.ort has taken its place in this process")
        provider = "CUDAExecutionProvider" if cuda else "CPUExecutionProvider"
        if provider not in onnxruntime.get_available_providers():
            raise RuntimeError(f"this build of onnxruntime has no {provider}")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Errors arrive as exceptions.
        options.intra_op_num_threads = threads or 0
        self._session = onnxruntime.InferenceSession(
            _path_or_bytes(source), options, providers=[(provider, {"use_tf32": "0"} if cuda else {})]
        )
        self._session.disable_fallback()
        if (chosen := self._session.get_providers()[0]) != provider:
            raise RuntimeError(f"onnxruntime fell back from {provider} to {chosen}")
        outputs = self._session.get_outputs()
        self._names = [output.name for output in outputs]
        self._narrow = any(
            narrow in value.type for value in self._session.get_inputs() + outputs for narrow in _NARROW_TYPES
        )
        codes = {f"tensor({name.lower()})": code for name, code in onnx.TensorProto.DataType.items()}
        self._fed = _tensors_among(
            onnx.helper.make_tensor_value_info(value.name, codes.get(value.type, 0), value.shape)
            for value in self._session.get_inputs()
        )

    def run(self, feeds: Values) -> dict[str, Any]:
        feeds = _as_arrays(feeds, self._fed)
        if self._narrow:
            wrapped = {name: self._wrap(np.asarray(value)) for name, value in feeds.items()}
            values = [self._unwrap(value) for value in self._session.run_with_ort_values(None, wrapped)]
        else:
            values = self._session.run(None, feeds)
        return _named(self._names, values)

    def bare_run(self, feeds: Values) -> Any:
        """The call that a user would make, without this class's own work: for timing."""
        return self.run(feeds) if self._narrow else self._session.run(None, feeds)

    @staticmethod
    def _wrap(array: Any) -> Any:
        from onnxruntime import OrtValue

        tensor = onnx.numpy_helper.from_array(array)
        value = OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
        ctypes.memmove(
            value.data_ptr(), tensor.raw_data, min(len(tensor.raw_data), value.tensor_size_in_bytes())
        )
        return value

    @staticmethod
    def _unwrap(value: Any) -> Any:
        if not any(narrow in value.data_type() for narrow in _NARROW_TYPES):
            return value.numpy()
        data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        return _from_raw(value.element_type(), value.shape(), data)


def _import_openvino() -> ModuleType:
    """Import OpenVINO without its model converter, which sends a usage report when it is imported."""
    converter = "openvino.tools.ovc"
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules[converter] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[converter]


class OpenVino:
    """OpenVINO on the CPU. Left alone it computes in bfloat16 where the CPU has that, so it is told which."""

    def __init__(self, source: Any, threads: int | None, in_bfloat16: bool = False) -> None:
        core = _import_openvino().Core()
        config: dict[str, Any] = {
            "INFERENCE_PRECISION_HINT": "bf16" if in_bfloat16 else "f32",
            "EXECUTION_MODE_HINT": "ACCURACY",
            "PERFORMANCE_HINT": "LATENCY",
        }
        if threads:
            config["INFERENCE_NUM_THREADS"] = threads
        model = _path_or_bytes(source)
        compiled = core.compile_model(core.read_model(model), "CPU", config)
        self._request = compiled.create_infer_request()
        types = {name: port.element_type for port in compiled.inputs for name in port.names}
        self._narrow_inputs = {n: t for n, t in types.items() if t.get_type_name() in _OPENVINO_NARROW_TYPES}
        results = enumerate(port.element_type.get_type_name() for port in compiled.outputs)
        self._narrow_outputs = {
            i: _OPENVINO_NARROW_TYPES[t] for i, t in results if t in _OPENVINO_NARROW_TYPES
        }
        # OpenVINO keeps the outputs' order, but merges their names with those of values it removed.
        with open_model(model) as opened:  # Not onnx.load, whose time and memory would count as OpenVINO's.
            graph = opened.skeleton.graph
        self._fed = _tensors_among(graph.input)
        self._unused = {value.name for value in fed_inputs(graph)} - types.keys()
        self._names = [output.name for output in graph.output]

    def run(self, feeds: Values) -> dict[str, Any]:
        used = {
            name: value for name, value in _as_arrays(feeds, self._fed).items() if name not in self._unused
        }
        for name in self._narrow_inputs.keys() & used.keys():
            tensor = _import_openvino().Tensor(self._narrow_inputs[name], list(used[name].shape))
            if data := onnx.numpy_helper.from_array(used[name]).raw_data:
                ctypes.memmove(tensor.data.ctypes.data, data, min(len(data), tensor.byte_size))
            used[name] = tensor
        values = list(self._request.infer(used, share_inputs=True).to_tuple())
        for index, narrow in self._narrow_outputs.items():
            shape = list(self._request.get_output_tensor(index).shape)
            values[index] = _from_raw(narrow, shape, values[index].tobytes())
        return _named(self._names, values)


class Backend:
    """Any module with the `onnx.backend` interface."""

    def __init__(self, source: Any, module: str, device: str) -> None:
        model = read_model(source)
        self._prepared = self.find(module, device).prepare(model, device)
        self._fed = _tensors_among(model.graph.input)
        self._inputs = [value.name for value in fed_inputs(model.graph)]
        self._names = [output.name for output in model.graph.output]
        self._tensors = [output.name for output in model.graph.output if output.type.HasField("tensor_type")]

    @staticmethod
    def find(module: str, device: str) -> Any:
        backend = importlib.import_module(module)
        if not hasattr(backend, "prepare"):
            raise RuntimeError(f"module {module!r} has no prepare(model, device)")
        if hasattr(backend, "supports_device") and not backend.supports_device(device):
            raise RuntimeError(f"module {module!r} does not support the device {device}")
        return backend

    def run(self, feeds: Values) -> dict[str, Any]:
        if set(feeds) != set(self._inputs):
            raise ValueError(f"expected the inputs {self._inputs}, got {list(feeds)}")
        feeds = _as_arrays(feeds, self._fed)
        values = self._prepared.run([feeds[name] for name in self._inputs])
        if isinstance(values, Mapping):
            if set(values) != set(self._names):
                raise OutputCountError(f"expected the outputs {self._names}, got {list(values)}")
            values = [values[name] for name in self._names]
        elif values is None or hasattr(values, "dtype"):  # An array's rows are not the outputs.
            raise OutputCountError(f"expected a list of the outputs, got {type(values).__name__}")
        outputs = _as_arrays(_named(self._names, values))
        for name in self._tensors:
            if isinstance(outputs[name], list | tuple | None):
                raise OutputCountError(f"{name!r}: expected a tensor, got {type(outputs[name]).__name__}")
        return outputs
