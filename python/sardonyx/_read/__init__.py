"""Reads ONNX files into the engine's operator graph."""
