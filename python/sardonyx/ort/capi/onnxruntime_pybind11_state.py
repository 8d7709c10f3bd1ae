"""ONNX Runtime's errors, as other names for those that Sardonyx raises in their place."""

import sys
from typing import Any

from sardonyx._errors import Error, InputError, ModelError, TargetError, UnsupportedError

Fail = RuntimeException = EngineError = ModelLoaded = ModelLoadCanceled = NotFound = Error
InvalidArgument = InputError
InvalidGraph = InvalidProtobuf = NoModel = ModelError
NoSuchFile = FileNotFoundError
NotImplemented = ModelRequiresCompilation = UnsupportedError
EPFail = DeviceReset = TargetError


def __getattr__(name: str) -> Any:
    """ONNX Runtime defines most of its public names here too."""
    package = sys.modules["sardonyx.ort"]
    if name not in getattr(package, "__all__", ()):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(package, name)
