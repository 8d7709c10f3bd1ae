"""Where ONNX Runtime defines these classes, and where some packages import them from."""

from sardonyx.ort._binding import IOBinding
from sardonyx.ort._devices import OrtDevice
from sardonyx.ort._session import InferenceSession
from sardonyx.ort._values import OrtValue

Session = InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue", "Session"]
