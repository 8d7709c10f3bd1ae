"""A stand-in for ONNX Runtime's Python interface: `import sardonyx.ort as onnxruntime`.

For code that you cannot edit, set `sys.modules["onnxruntime"] = sardonyx.ort` before importing it.
"""

from importlib.machinery import PathFinder as _PathFinder

from sardonyx.ort._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from sardonyx.ort._session import (
    InferenceSession,
    ModelMetadata,
    NodeArg,
    get_all_providers,
    get_available_providers,
    get_device,
)
from sardonyx.ort._values import IOBinding, OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

__version__ = "1.26.0"
"""The ONNX Runtime release whose interface this follows, for packages that compare versions."""

# Packages such as optimum import ONNX Runtime's Python tools (`onnxruntime.quantization`, `.transformers`).
# Where it is installed they are still found, behind our own `capi`, which keeps its engine from loading.
if (_installed := _PathFinder.find_spec("onnxruntime")) and _installed.submodule_search_locations:
    __path__ = [*__path__, *_installed.submodule_search_locations]


def set_default_logger_severity(level: int) -> None:
    """Accepted: Sardonyx logs nothing."""


def set_default_logger_verbosity(level: int) -> None:
    """Accepted: Sardonyx logs nothing."""


def disable_telemetry_events() -> None:
    """Accepted: Sardonyx sends nothing."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Accepted: the CUDA target finds its own libraries."""
