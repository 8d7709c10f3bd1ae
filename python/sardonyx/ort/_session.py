"""InferenceSession."""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sardonyx._errors import InputError
from sardonyx._read.sources import Source
from sardonyx.ort._binding import IOBinding
from sardonyx.ort._devices import OrtAllocatorType, OrtMemoryInfo, OrtMemType
from sardonyx.ort._metadata import ModelMetadata, NodeArg, metadata_of, node_arg
from sardonyx.ort._options import RunOptions, SessionOptions
from sardonyx.ort._providers import CPU, CUDA, Provider, choices_for
from sardonyx.ort._runner import Runner
from sardonyx.ort._values import OrtValue


class InferenceSession:
    """A loaded model, on the first of the providers that can be used.

    Its private attributes all have ONNX Runtime's names: packages read them, and subclasses avoid them.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        disabled_optimizers: Iterable[str] | None = None,
        enable_fallback: bool = True,
        read_config_from_model: bool = True,
        **kwargs: Any,
    ) -> None:
        """`disabled_optimizers` names rewrites of ONNX Runtime's, none of which is made here."""
        if kwargs:  # ONNX Runtime drops them, so programs have them.
            warnings.warn(
                f"InferenceSession has no argument {min(kwargs)!r}, which is ignored.", stacklevel=2
            )
        reads_config = (
            os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1" and int(read_config_from_model) == 1
        )
        options = sess_options or SessionOptions()
        if not isinstance(options, SessionOptions):
            raise TypeError(f"sess_options must be a SessionOptions, got {options!r}.")
        choices = choices_for(providers or options._providers, provider_options)
        self._sess = Runner(path_or_bytes, options, choices, reads_config)
        self._sess_options = self._sess.options
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._enable_fallback = bool(int(enable_fallback))
        self._inputs_meta = [*map(node_arg, self._sess.model.inputs)]
        # Before IR version 4 every weight had to be listed as an input.
        defaults = self._sess.model.overridable_inputs if self._sess.model._skeleton.ir_version >= 4 else []
        self._overridable_initializers = [*map(node_arg, defaults)]
        self._model_meta = metadata_of(self._sess.model)
        self.__describe_providers()

    def __describe_providers(self) -> None:
        kind, _, device = self._sess.model.target.partition(":")
        self._provider_options: dict[str, dict[str, str]] = (
            {CPU: {}} if kind == "cpu" else {CUDA: {"device_id": device}, CPU: {}}
        )
        self._providers = [*self._provider_options]

    @functools.cached_property
    def _outputs_meta(self) -> list[NodeArg]:
        return [*map(node_arg, self._sess.outputs)]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them, as a list. None leaves an input at its default."""
        return self._sess.run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`, but the results stay on the target, where a key/value cache grows in place."""
        return [
            *map(OrtValue, self._sess.run(output_names, input_dict_ort_values, run_options, as_tensors=True))
        ]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on another thread, and calls `callback(results, user_data, error)`. No error is ""."""
        feeds = dict(input_feed)

        def work() -> None:
            try:
                results, message = self._sess.run(output_names, feeds, run_options), ""
            except Exception as error:  # The caller is waiting, whatever went wrong.
                results, message = [], str(error) or repr(error)
            callback(results, user_data, message)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        """An empty binding, for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Runs on the bound inputs, and fills the bound outputs."""
        if not iobinding._places:
            raise InputError("the binding has no outputs. Call bind_output first.")
        shared = iobinding._shared_buffers()
        results = self._sess.run(
            [*iobinding._places], iobinding._feeds, run_options, as_tensors=True, shared=shared
        )
        iobinding._fill([*map(OrtValue, results)])

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """As OrtValue's own."""
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    def end_profiling(self) -> str:
        """Writes the profile and gives the file's name, or "" if `enable_profiling` was not set."""
        return self._sess.end_profiling()

    def get_profiling_start_time_ns(self) -> int:
        """The time since the epoch from which the profile counts."""
        return self._sess.profile_start_ns

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that must be fed."""
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which `run` gives them."""
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return self._overridable_initializers

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        """Where each input is best kept."""
        return [self.__memory_info()] * len(self._inputs_meta)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        """Where each output is made."""
        return [self.__memory_info()] * len(self._sess.model.outputs)

    def __memory_info(self) -> OrtMemoryInfo:
        kind, _, device = self._sess.model.target.partition(":")
        return OrtMemoryInfo(
            kind.title(), OrtAllocatorType.ORT_ARENA_ALLOCATOR, int(device or 0), OrtMemType.DEFAULT
        )

    def get_modelmeta(self) -> ModelMetadata:
        """The producer, the version and the `metadata_props`."""
        return self._model_meta

    def get_providers(self) -> list[str]:
        """The provider in use comes first."""
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """By provider. CUDA's has the `device_id`."""
        return self._provider_options

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with."""
        return self._sess_options

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Moves the model to another target."""
        self._sess.move(choices_for(providers, provider_options))
        self.__describe_providers()

    def disable_fallback(self) -> None:
        """Accepted: a run that fails is never tried again on another provider."""
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        """Accepted, and without effect."""
        self._enable_fallback = True
