"""Each test that takes `ort` runs on the stand-in and on ONNX Runtime, the oracle for the interface."""

import importlib

import pytest


@pytest.fixture(params=["sardonyx.ort", "onnxruntime"])
def ort(request):
    return importlib.import_module(request.param)


@pytest.fixture
def errors(ort):
    return ort.capi.onnxruntime_pybind11_state
