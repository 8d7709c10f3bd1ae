"""A stand-in for ONNX Runtime's Python interface: `import sardonyx.ort as onnxruntime`."""

import enum
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import TensorProto

from sardonyx._dtypes import DType
from sardonyx._errors import InputError, TargetError
from sardonyx._model import load
from sardonyx._read.sources import Source
from sardonyx._read.types import ValueInfo
from sardonyx._targets import targets

__version__ = "1.26.0"
"""The ONNX Runtime release whose interface this follows, for packages that compare versions."""

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

_Provider = str | tuple[str, Mapping[str, Any]]


class GraphOptimizationLevel(enum.IntEnum):
    """ORT_DISABLE_ALL is `optimize=False`; every other level is `optimize=True`."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Accepted, and without effect."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class _Options:
    """Takes any attribute, as ONNX Runtime has many that mean nothing here."""

    def __init__(self) -> None:
        self.log_severity_level = -1
        self.log_verbosity_level = 0
        self.logid = ""
        self._entries: dict[str, str] = {}


class SessionOptions(_Options):
    """`intra_op_num_threads` and `graph_optimization_level` take effect. The rest are accepted."""

    def __init__(self) -> None:
        super().__init__()
        self.intra_op_num_threads = 0
        self.inter_op_num_threads = 0
        self.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
        self.execution_mode = ExecutionMode.ORT_SEQUENTIAL
        self.enable_cpu_mem_arena = self.enable_mem_pattern = self.enable_mem_reuse = True
        self.enable_profiling = self.use_deterministic_compute = False
        self.optimized_model_filepath = ""

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        """Accepted: every plan is made with the real sizes in hand."""


class RunOptions(_Options):
    """Accepted, and without effect."""

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value


@dataclass(frozen=True)
class NodeArg:
    """An input or output, with its type as ONNX spells it: "tensor(float)"."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def get_available_providers() -> list[str]:
    has_cuda = any(target.name == "cuda" and target.available for target in targets())
    return [_CUDA, _CPU] if has_cuda else [_CPU]


def get_all_providers() -> list[str]:
    return [_CUDA, _CPU]


def get_device() -> str:
    return "GPU" if _CUDA in get_available_providers() else "CPU"


def set_default_logger_severity(level: int) -> None:
    """Accepted: Sardonyx logs nothing."""


class InferenceSession:
    """A loaded model. The first provider that Sardonyx has is used; CUDA raises if it cannot be."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[_Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        self._options = sess_options or SessionOptions()
        self._model = load(
            path_or_bytes,
            target=_target_for(providers, provider_options),
            threads=self._options.intra_op_num_threads or None,
            optimize=int(self._options.graph_optimization_level) != GraphOptimizationLevel.ORT_DISABLE_ALL,
        )
        self._names = [value.name for value in self._model.outputs]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them, as a list."""
        results = self._model.run(input_feed, output_names or None)
        return [results[name] for name in output_names or self._names]

    def get_inputs(self) -> list[NodeArg]:
        return [*map(_node_arg, self._model.inputs)]

    def get_outputs(self) -> list[NodeArg]:
        return [*map(_node_arg, self._model.outputs)]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [*map(_node_arg, self._model.overridable_inputs)]

    def get_modelmeta(self) -> ModelMetadata:
        proto = self._model._skeleton
        return ModelMetadata(
            proto.producer_name,
            proto.graph.name,
            proto.domain,
            proto.doc_string,
            proto.graph.doc_string,
            proto.model_version if proto.HasField("model_version") else 2**63 - 1,
            dict(self._model.metadata),
        )

    def get_providers(self) -> list[str]:
        return [_CPU] if self._model.target == "cpu" else [_CUDA, _CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        device = self._model.target.partition(":")[2]
        return {name: {"device_id": device} if name == _CUDA else {} for name in self.get_providers()}

    def get_session_options(self) -> SessionOptions:
        return self._options

    def set_providers(
        self,
        providers: Sequence[_Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        target = _target_for(providers, provider_options)
        if target != self._model.target:
            self._model = self._model._on(target)

    def disable_fallback(self) -> None:
        """Accepted: Sardonyx never falls back."""


def _target_for(providers: Sequence[_Provider] | None, options: Sequence[Mapping[str, Any]] | None) -> str:
    providers = [providers] if isinstance(providers, str) else providers or []
    if options and len(options) != len(providers):
        raise InputError(f"{len(providers)} providers need as many provider_options, got {len(options)}.")
    chosen = []
    for index, provider in enumerate(providers):
        name, settings = (
            (provider, options[index] if options else {}) if isinstance(provider, str) else provider
        )
        if name in (_CPU, _CUDA):
            chosen.append("cpu" if name == _CPU else f"cuda:{settings.get('device_id', 0)}")
        else:
            available = ", ".join(get_available_providers())
            message = f"Specified provider '{name}' is not in available provider names."
            warnings.warn(f"{message} Available providers: '{available}'", stacklevel=3)
    if chosen and chosen[0] != "cpu" and _CUDA not in get_available_providers():
        reason = next(target.detail for target in targets() if target.name == "cuda")
        raise TargetError(f"{_CUDA} cannot be used: {reason}")
    return chosen[0] if chosen else "cpu"


def _node_arg(value: ValueInfo) -> NodeArg:
    def element(name: str) -> str:
        return str(TensorProto.DataType.Name(DType(name).onnx)).lower() if name != "tensor" else "undefined"

    text = re.sub(r"(\w+)\[.*\]", lambda match: f"tensor({element(match[1])})", value.type)
    text = text.replace("sequence<", "seq<").replace(", ", ",").translate(str.maketrans("<>", "()"))
    return NodeArg(value.name, text, [] if "<" in value.type else list(value.shape or ()))
