"""Where ONNX Runtime defines these classes, and where some packages import them from."""

from sardonyx.ort import InferenceSession, IOBinding, OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
