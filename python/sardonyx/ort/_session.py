"""InferenceSession, and the providers that it can run on."""

import os
import re
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sardonyx._dtypes import DType
from sardonyx._errors import Error, InputError, TargetError
from sardonyx._model import load
from sardonyx._read.sources import Source
from sardonyx._read.types import ValueInfo
from sardonyx._targets import targets
from sardonyx.ort._options import GraphOptimizationLevel, RunOptions, SessionOptions
from sardonyx.ort._values import IOBinding, OrtValue, element_name

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

_Provider = str | tuple[str, Mapping[str, Any]]


@dataclass(frozen=True)
class NodeArg:
    """An input or output, with its type as ONNX spells it: "tensor(float)"."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """What the file says about itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def get_available_providers() -> list[str]:
    """The providers that can run on this machine, the fastest first."""
    has_cuda = any(target.name == "cuda" and target.available for target in targets())
    return [_CUDA, _CPU] if has_cuda else [_CPU]


def get_all_providers() -> list[str]:
    """The providers that Sardonyx has, whether or not they can run here."""
    return [_CUDA, _CPU]


def get_device() -> str:
    """GPU if CUDA can be used, and otherwise CPU."""
    return "GPU" if _CUDA in get_available_providers() else "CPU"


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
        # Private in ONNX Runtime too, but optimum and kokoro-onnx read it.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._names = [value.name for value in self._model.outputs]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them, as a list."""
        return self._run(output_names, input_feed, as_tensors=False)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`, but the results stay on the target, where a key/value cache grows in place."""
        return [*map(OrtValue, self._run(output_names, input_dict_ort_values, as_tensors=True))]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on another thread, and calls `callback(results, user_data, error)`. No error is ""."""

        def work() -> None:
            try:
                results, message = self.run(output_names, input_feed), ""
            except Error as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        """An empty binding, for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Runs on the bound inputs, and fills the bound outputs."""
        if not iobinding._places:
            raise InputError("the binding has no outputs. Call bind_output first.")
        iobinding._fill(self.run_with_ort_values([*iobinding._places], iobinding._feeds))

    def _run(self, names: Sequence[str] | None, feeds: Mapping[str, Any], as_tensors: bool) -> list[Any]:
        feeds = {name: feed._value if type(feed) is OrtValue else feed for name, feed in feeds.items()}
        results = self._model.run(feeds, names or None, as_tensors)
        return [results[name] for name in names or self._names]

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that must be fed."""
        return [*map(_node_arg, self._model.inputs)]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which `run` gives them."""
        return [*map(_node_arg, self._model.outputs)]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return [*map(_node_arg, self._model.overridable_inputs)]

    def get_modelmeta(self) -> ModelMetadata:
        """The producer, the version and the `metadata_props`."""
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
        """The provider in use comes first."""
        return [_CPU] if self._model.target == "cpu" else [_CUDA, _CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """By provider. CUDA's has the `device_id`."""
        device = self._model.target.partition(":")[2]
        return {name: {"device_id": device} if name == _CUDA else {} for name in self.get_providers()}

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with."""
        return self._options

    def set_providers(
        self,
        providers: Sequence[_Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Moves the model to another target."""
        target = _target_for(providers, provider_options)
        if target != self._model.target:
            self._model = self._model._on(target)

    def disable_fallback(self) -> None:
        """Accepted: Sardonyx never falls back."""

    def enable_fallback(self) -> None:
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
        return element_name(DType(name)) if name != "tensor" else "undefined"

    text = re.sub(r"(\w+)\[.*\]", lambda match: f"tensor({element(match[1])})", value.type)
    text = text.replace("sequence<", "seq<").replace(", ", ",").translate(str.maketrans("<>", "()"))
    return NodeArg(value.name, text, [] if "<" in value.type else list(value.shape or ()))
