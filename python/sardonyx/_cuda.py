"""Finds NVIDIA's libraries for the engine, which imports this when it first needs one."""


def find_library(name: str) -> str:
    """Its path in a wheel, a conda environment or a toolkit; "" leaves it to the system's loader."""
    try:
        from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib
    except ImportError:
        return ""
    try:
        return load_nvidia_dynamic_lib(name).abs_path or ""
    except (DynamicLibNotFoundError, OSError, RuntimeError):
        return ""
