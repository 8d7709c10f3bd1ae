"""Sardonyx: an ONNX engine for every operator, opset and dtype."""
