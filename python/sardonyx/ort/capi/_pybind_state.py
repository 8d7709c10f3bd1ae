"""Another name for onnxruntime_pybind11_state."""

from typing import Any

from sardonyx.ort.capi import onnxruntime_pybind11_state as _state


def __getattr__(name: str) -> Any:
    return getattr(_state, name)
