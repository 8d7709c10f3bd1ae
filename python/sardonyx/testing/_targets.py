"""Test targets: our own targets and other engines by name, and which of them a run has asked for."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import onnx

from sardonyx._model import load
from sardonyx._targets import targets as own_targets
from sardonyx.testing import _peers
from sardonyx.testing._axes import glob_matches

_OWN = r"cpu|cuda(:\d+)?|cuda-sim"
_BUILT_IN = rf"{_OWN}|reference|onnxruntime(:cuda)?|openvino"
_BACKEND = r"(?i:backend):(?P<module>\w+(\.\w+)*)(:(?P<device>(?i:cpu|cuda(:\d+)?)))?"


class Runnable(Protocol):
    """A model that a test target has loaded."""

    def run(self, feeds: Mapping[str, Any], /) -> dict[str, Any]: ...


class Target(str):
    """An engine on a device. It is also its own name, so `target == "cpu"` works. See `get_target`."""

    @property
    def name(self) -> str:
        """As `get_target` takes it."""
        return str(self)

    @property
    def is_sardonyx(self) -> bool:
        """True for our own targets, whose names `sardonyx.load` accepts."""
        return re.fullmatch(_OWN, self) is not None

    @property
    def device(self) -> str:
        """Where the engine computes, as `sardonyx.Tensor` and PyTorch spell it."""
        if self.is_sardonyx:
            return self.name
        if backend := re.fullmatch(_BACKEND, self):
            return (backend["device"] or "cpu").lower()
        return "cuda" if self == "onnxruntime:cuda" else "cpu"

    @property
    def is_importable(self) -> bool:
        """False for a back end that only this process has, such as one written in a notebook."""
        backend = re.fullmatch(_BACKEND, self)
        module = sys.modules.get(backend["module"]) if backend else None
        return module is None or getattr(getattr(module, "__spec__", None), "has_location", False)

    @property
    def unavailable(self) -> str | None:
        """Why this target cannot run here, or None if it can."""
        return _probe(self)

    def load(self, model: Any, threads: int | None = None, **options: Any) -> Runnable:
        """Load a path, bytes or `onnx.ModelProto`.

        Only our own targets take `sardonyx.load`'s options, but OpenVINO takes `matmul_precision="bfloat16"`.
        """
        if self.is_sardonyx:
            return load(model, target=self.name, threads=threads, **options)
        if self == "openvino" and options == {"matmul_precision": "bfloat16"}:
            return _peers.OpenVino(model, threads, in_bfloat16=True)
        if options:
            raise ValueError(f"{', '.join(options)} applies to Sardonyx's own targets, not to {self.name!r}")
        if backend := re.fullmatch(_BACKEND, self):
            return _peers.Backend(model, backend["module"], self.device.upper())
        if self == "reference":
            return _peers.Reference(model)
        if self == "openvino":
            return _peers.OpenVino(model, threads)
        return _peers.OnnxRuntime(model, threads, cuda=self.device == "cuda")

    def run(self, model: Any, feeds: Mapping[str, Any] | None = None, **options: Any) -> dict[str, Any]:
        """Load the model and run it once. The outputs come by name, in the graph's order."""
        return self.load(model, **options).run(feeds or {})


def is_target_name(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(f"(?i:{_BUILT_IN})|{_BACKEND}", name.strip()) is not None


def get_target(name: str) -> Target:
    """The test target of this name, whether or not it can run here.

    Ours are "cpu", "cuda", "cuda:N" and "cuda-sim". Other engines are "reference", "onnxruntime",
    "onnxruntime:cuda", "openvino", and "backend:some.module" or "backend:some.module:cuda".
    """
    if not is_target_name(name):
        raise ValueError(
            f"unknown test target {name!r}: expected cpu, cuda, cuda:N, cuda-sim, reference, onnxruntime, "
            "onnxruntime:cuda, openvino or backend:some.module"
        )
    name = name.strip()
    if backend := re.fullmatch(_BACKEND, name):
        device = f":{backend['device'].lower()}" if backend["device"] else ""
        return Target(f"backend:{backend['module']}{device}")
    return Target(name.lower())


def parse_targets(names: str | Iterable[str]) -> list[Target]:
    """Targets from names that commas, semicolons or spaces separate, each once."""
    text = names if isinstance(names, str) else ",".join(names)
    targets = list(dict.fromkeys(get_target(name) for name in re.findall(r"[^,;\s]+", text)))
    if not targets:
        raise ValueError(f"expected at least one test target, got {text!r}")
    return targets


def target_matches(target: str, pattern: str) -> bool:
    """`cuda` covers `cuda:1` but not `cuda-sim`; `cuda*` covers all three."""
    target, pattern = target.lower(), pattern.lower()
    return glob_matches(target, pattern) or (pattern == "cuda" and target.startswith("cuda:"))


@functools.cache
def _probe(target: Target) -> str | None:
    if target.is_sardonyx:  # Asked and not tried, so that a fault of ours never passes for a skip.
        known = {info.name: info for info in own_targets()}
        info = known.get(target) or known["cuda"]
        if not info.available:
            return info.detail
        if target in known or target == "cuda:0":
            return None
    if backend := re.fullmatch(_BACKEND, target):  # One that is being written may not have Relu yet.
        return _failure(lambda: _peers.Backend.find(backend["module"], target.device.upper()))
    # Running for real is the only way to see a provider that is installed but falls back.
    return smoke_test(target)


def smoke_test(target: Target) -> str | None:
    """The error, if any, from running a model of one Relu."""
    text = '<ir_version: 8, opset_import: ["": 14]> probe (float[1] x) => (float[1] y) { y = Relu(x) }'
    return _failure(
        lambda: target.run(onnx.parser.parse_model(text), {"x": np.ones(1, "float32")}, threads=1)
    )


def _failure(action: Callable[[], object]) -> str | None:
    try:
        action()
    except Exception as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


def cuda_capability(device: int) -> tuple[int, int]:
    """The compute capability of a GPU that is known to be available."""
    driver, handle, parts = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), (ctypes.c_int(), ctypes.c_int())
    driver.cuInit(0)
    driver.cuDeviceGet(ctypes.byref(handle), device)
    for part, attribute in zip(parts, (75, 76), strict=True):  # COMPUTE_CAPABILITY_MAJOR and _MINOR
        driver.cuDeviceGetAttribute(ctypes.byref(part), attribute, handle)
    return parts[0].value, parts[1].value


@dataclass(frozen=True)
class Selection:
    """The targets that a test run has asked for."""

    targets: list[Target]
    explicit: bool  # Chosen for this run, as opposed to a project's or our default.
    required: bool

    @staticmethod
    def resolve(option: str | None = None, ini: str | None = None, required: bool = False) -> Selection:
        chosen = option or os.environ.get("SARDONYX_TARGETS", "").strip()
        return Selection(parse_targets(chosen or ini or "cpu,cuda"), bool(chosen), required)

    def narrow(self, patterns: Iterable[str]) -> list[Target]:
        """The selected targets that match, and any target that is named but matches none of them."""
        targets: list[Target] = []
        for pattern in patterns:
            matching = [target for target in self.targets if target_matches(target, pattern)]
            targets += matching or ([] if "*" in pattern else [get_target(pattern)])
        return list(dict.fromkeys(targets))

    def leaves_out(self, target: Target) -> bool:
        return self.explicit and target not in self.targets


# The plugin pushes a selection for each pytest session, and sessions nest under `pytester`.
selections: list[Selection] = []


def current_selection() -> Selection:
    return selections[-1] if selections else Selection.resolve()


def enabled_targets() -> list[Target]:
    """The test targets that this run has asked for and that are available."""
    return [target for target in current_selection().targets if not target.unavailable]
