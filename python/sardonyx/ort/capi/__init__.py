"""The modules that packages reach into for ONNX Runtime's errors and classes."""
