"""Execution providers, and the targets that they stand for."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from sardonyx._errors import InputError, UnsupportedError
from sardonyx._targets import targets

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

Provider = str | tuple[str, Mapping[str, Any]]


def get_available_providers() -> list[str]:
    """The providers that can run on this machine, the fastest first."""
    has_cuda = any(target.name == "cuda" and target.available for target in targets())
    return [CUDA, CPU] if has_cuda else [CPU]


def get_all_providers() -> list[str]:
    """The providers that Sardonyx has, whether or not they can run here."""
    return [CUDA, CPU]


def get_device() -> str:
    """GPU if CUDA can be used, and otherwise CPU."""
    return "GPU" if CUDA in get_available_providers() else "CPU"


def warn_unavailable(name: str, reason: str = "") -> None:
    """In ONNX Runtime's words, which programs filter by."""
    available = ", ".join(get_available_providers())
    message = f"Specified provider '{name}' is not in available provider names."
    warnings.warn(f"{message} Available providers: '{available}'. {reason}".rstrip(), stacklevel=4)


def choices_for(
    providers: Sequence[Provider] | None, options: Sequence[Mapping[str, Any]] | None
) -> list[dict[str, Any]]:
    """The options of `load` for each provider that Sardonyx has, in the order of preference."""
    providers = [providers] if isinstance(providers, str) else providers or []
    if options and isinstance(options, Mapping):
        raise InputError(f"provider_options must be a list with a dict for each provider, got {options!r}.")
    if options and len(options) != len(providers):
        raise InputError(f"{len(providers)} providers need as many provider_options, got {len(options)}.")
    cpu = {"target": "cpu", "matmul_precision": "float32"}
    choices = []
    for index, provider in enumerate(providers):
        name, settings = (
            (provider, options[index] if options else {}) if isinstance(provider, str) else provider
        )
        if name in (CPU, CUDA):
            choices.append(cpu if name == CPU else _cuda_choice(settings))
        else:
            warn_unavailable(name)
    return choices or [cpu]


def _cuda_choice(settings: Mapping[str, Any]) -> dict[str, Any]:
    # 0 and 1 are both the legacy default stream, which ours follow. Without a GPU, the next provider runs.
    if str(settings.get("user_compute_stream", 0)) not in ("0", "1") and CUDA in get_available_providers():
        raise UnsupportedError(
            "user_compute_stream is not supported. Synchronize that stream before each run."
        )
    allows_tf32 = str(settings.get("use_tf32")).lower() in ("1", "true")
    return {
        "target": f"cuda:{settings.get('device_id', 0)}",
        "matmul_precision": "tf32" if allows_tf32 else "float32",
    }
