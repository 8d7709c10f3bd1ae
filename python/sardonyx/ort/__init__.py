"""A stand-in for ONNX Runtime's Python interface: `import sardonyx.ort as onnxruntime`.

For code that you cannot edit, set `sys.modules["onnxruntime"] = sardonyx.ort` before importing it.
"""

from importlib.machinery import PathFinder as _PathFinder

import sardonyx as _sardonyx
from sardonyx.ort import capi
from sardonyx.ort._binding import IOBinding
from sardonyx.ort._devices import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDevice,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtMemoryInfo,
    OrtMemType,
)
from sardonyx.ort._loading import set_global_thread_pool_sizes
from sardonyx.ort._metadata import ModelMetadata, NodeArg
from sardonyx.ort._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from sardonyx.ort._providers import get_all_providers, get_available_providers, get_device
from sardonyx.ort._runner import set_seed
from sardonyx.ort._session import InferenceSession
from sardonyx.ort._values import OrtValue, copy_tensors

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtDeviceVendorId",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "capi",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "has_collective_ops",
    "preload_dlls",
    "print_debug_info",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]

SessionIOBinding = IOBinding

package_name, cuda_version = "onnxruntime", ""
__version__ = version = "1.32.0"
"""The ONNX Runtime release whose interface this follows, for packages that compare versions."""

# Packages such as optimum import ONNX Runtime's Python tools (`onnxruntime.quantization`, `.transformers`).
# Where it is installed they are still found, behind our own `capi`, which keeps its engine from loading.
if (_installed := _PathFinder.find_spec("onnxruntime")) and _installed.submodule_search_locations:
    __path__ = [*__path__, *_installed.submodule_search_locations]


def get_version_string() -> str:
    """The same as `__version__`."""
    return __version__


def get_build_info() -> str:
    """Says what this really is."""
    return f"Sardonyx, standing in for ONNX Runtime {__version__}"


def print_debug_info() -> None:
    """Prints that, and which targets can run."""
    print(get_build_info(), *_sardonyx.targets(), sep="\n")


def has_collective_ops() -> bool:
    """False: a model runs on one device."""
    return False


def create_and_register_allocator(mem_info: OrtMemoryInfo, arena_cfg: OrtArenaCfg | None) -> None:
    """Accepted: each model keeps its own working memory."""


def create_and_register_allocator_v2(
    provider_type: str, mem_info: OrtMemoryInfo, options: dict[str, str], arena_cfg: OrtArenaCfg | None
) -> None:
    """Accepted, as the first version is."""


def set_default_logger_callback(callback: object, severity: int = 2) -> None:
    """Accepted: Sardonyx logs nothing."""


def set_default_logger_severity(level: int) -> None:
    """Accepted: Sardonyx logs nothing."""


def set_default_logger_verbosity(level: int) -> None:
    """Accepted: Sardonyx logs nothing."""


def enable_telemetry_events() -> None:
    """Accepted: Sardonyx sends nothing."""


def disable_telemetry_events() -> None:
    """Accepted: Sardonyx sends nothing."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Accepted: the CUDA target finds its own libraries."""
