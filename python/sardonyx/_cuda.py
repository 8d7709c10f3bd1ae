"""Finds NVIDIA's libraries for the engine."""

from sardonyx._imports import importing


def find_library(name: str) -> str:
    """Its path in a wheel, a conda environment or a toolkit; "" leaves it to the system's loader."""
    try:
        with importing():
            from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib
    except ImportError:
        return ""
    try:
        return load_nvidia_dynamic_lib(name).abs_path or ""
    except (DynamicLibNotFoundError, OSError, RuntimeError):
        return ""
