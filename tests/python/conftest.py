import os

import pytest

import sardonyx as sx

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

pytest_plugins = ["sardonyx.testing.plugin", "pytester"]


def pytest_addoption(parser):
    parser.addoption("--heavy", action="store_true", help="also run the tests marked heavy")
    parser.addoption("--large", action="store_true", help="also run the tests marked large")


def pytest_collection_modifyitems(config, items):
    for mark in ("heavy", "large"):
        for item in items:
            if item.get_closest_marker(mark) and not config.getoption(mark):
                item.add_marker(pytest.mark.skip(reason=f"{mark}: run with --{mark}"))


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def isa(request, monkeypatch):
    monkeypatch.setenv("SARDONYX_ISA", request.param)
    if not sx.targets()[0].available:
        pytest.skip(f"this machine has no {request.param}")
    return request.param


@pytest.fixture(params=["none", "vnni", "dotprod"])
def features(request, isa, monkeypatch):
    """Each instruction for products of bytes."""
    monkeypatch.setenv("SARDONYX_FEATURES", request.param)
    if not sx.targets()[0].available:
        pytest.skip(f"this machine has no {request.param} with {isa}")
    return request.param
