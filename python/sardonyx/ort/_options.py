"""ONNX Runtime's options. One that would change a result or write a file takes effect, or raises."""

import enum
import os
from collections.abc import Mapping, Sequence
from typing import Any, SupportsIndex, SupportsInt

from sardonyx._errors import InputError, UnsupportedError
from sardonyx.ort._values import OrtValue

# Configuration entries that cannot be honoured, with the values that ask for nothing.
_REFUSED_ENTRIES = {
    "ep.context_enable": ("0",),
    "optimization.enable_gelu_approximation": ("0",),
    "session.collect_node_memory_stats_to_file": ("",),
    "session.debug_layout_transformation": ("0",),
    "session.save_external_prepacked_constant_initializers": ("0",),
    "session.save_model_format": ("", "ONNX"),
    "session.set_denormal_as_zero": ("0",),
}


class _Named(enum.IntEnum):
    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


class GraphOptimizationLevel(_Named):
    """ORT_DISABLE_ALL is `optimize=False`; every other level is `optimize=True`."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(_Named):
    """Accepted, and without effect."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(_Named):
    """Accepted, and without effect."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _like(old: object, new: object, name: str) -> object:
    """An option keeps its kind: "0" from the environment must not turn a flag on."""
    if isinstance(old, bool):
        if new is None or isinstance(new, SupportsInt):
            return bool(new)
    elif isinstance(new, SupportsIndex if isinstance(old, SupportsIndex) else (str, os.PathLike)):
        return new
    raise TypeError(f"{name} must be a value such as {old!r}, got {new!r}.")


class _Options:
    """Setting an attribute that ONNX Runtime does not have is an AttributeError, as it is there."""

    def __init__(self) -> None:
        self.log_severity_level = -1
        self.log_verbosity_level = 0
        self.logid = ""
        self._entries: dict[str, str] = {}

    def __setattr__(self, name: str, value: object) -> None:
        is_ours = type(self) in (SessionOptions, RunOptions)  # A subclass may add its own.
        if is_ours and "_is_complete" in vars(self) and name not in vars(self):
            raise AttributeError(f"{type(self).__name__} has no option {name!r}.")
        if is_ours and name in vars(self) and not name.startswith("_"):
            value = _like(vars(self)[name], value, name)
        super().__setattr__(name, value)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} has no configuration entry {key!r}.")
        return self._entries[key]


class SessionOptions(_Options):
    """Those that only tune ONNX Runtime's memory, threads and logs are accepted, and without effect."""

    def __init__(self) -> None:
        super().__init__()
        self.intra_op_num_threads = 0
        self.inter_op_num_threads = 0
        self.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
        self.execution_mode = ExecutionMode.ORT_SEQUENTIAL
        self.execution_order = ExecutionOrder.DEFAULT
        self.enable_cpu_mem_arena = self.enable_mem_pattern = self.enable_mem_reuse = True
        self.use_per_session_threads = True
        self.enable_profiling = self.use_deterministic_compute = False
        self.optimized_model_filepath = ""
        self.profile_file_prefix = "onnxruntime_profile_"
        self._dims_by_name: dict[str, int] = {}
        self._dims_by_denotation: dict[str, int] = {}
        self._initializers: dict[str, OrtValue] = {}
        self._required_initializers: set[str] = set()
        self._files: dict[str, bytes] = {}
        self._providers: list[tuple[str, Mapping[str, Any]]] = []
        self._is_load_cancelled = False
        self._is_complete = True

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Raises for an entry that would change a result or write a file, unless it takes effect."""
        if key in _REFUSED_ENTRIES and value not in _REFUSED_ENTRIES[key]:
            raise UnsupportedError(f"the configuration entry {key}={value} is not supported. Leave it out.")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """What `add_session_config_entry` was given."""
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        """Fixes the extent of the inputs' axes that have this name."""
        self._dims_by_name[name] = value

    def add_free_dimension_override_by_denotation(self, denotation: str, value: int) -> None:
        """The same by denotation, such as DATA_BATCH."""
        self._dims_by_denotation[denotation.lower()] = value

    def add_initializer(self, name: str, ort_value: OrtValue) -> None:
        """Takes the place of the model's initializer of this name, if it has one."""
        if name in self._initializers:
            raise InputError(f"an initializer named {name!r} has already been added.")
        self._initializers[name] = ort_value

    def add_external_initializers(self, names: Sequence[str], ort_values: Sequence[OrtValue]) -> None:
        """Take the place of initializers that the model must have, and whose files need not exist."""
        for name, value in zip(names, ort_values, strict=True):
            self.add_initializer(name, value)
        self._required_initializers.update(names)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str | os.PathLike[str]], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """The contents of external data files, by their locations in the model."""
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[os.fspath(name)] = bytes(memoryview(buffer).cast("B")[:length])

    def add_provider(self, provider_name: str, provider_options: Mapping[str, Any]) -> None:
        """For a session that is given no `providers`."""
        self._providers.append((provider_name, provider_options))

    def has_providers(self) -> bool:
        """Whether `add_provider` has been called."""
        return bool(self._providers)

    def set_load_cancellation_flag(self, value: bool) -> None:
        """While it is set, making a session fails."""
        self._is_load_cancelled = value

    def register_custom_ops_library(self, library_path: str) -> None:
        """Raises: such a library is compiled against ONNX Runtime."""
        raise UnsupportedError(
            f"'{library_path}' is a library for ONNX Runtime. Use sardonyx.load with custom_ops."
        )


class RunOptions(_Options):
    """Setting `terminate`, from any thread, stops the runs that were given these options."""

    def __init__(self) -> None:
        super().__init__()
        self.terminate = self.only_execute_path_to_fetches = False
        self._is_complete = True

    def add_run_config_entry(self, key: str, value: str) -> None:
        """memory.enable_memory_arena_shrinkage gives working memory back after the run."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """What `add_run_config_entry` was given."""
        return self._entry(key)
