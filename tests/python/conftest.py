import os

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

pytest_plugins = ["sardonyx.testing.plugin", "pytester"]


def pytest_addoption(parser):
    parser.addoption("--heavy", action="store_true", help="also run the tests marked heavy")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--heavy"):
        return
    for item in items:
        if item.get_closest_marker("heavy"):
            item.add_marker(pytest.mark.skip(reason="heavy: run with --heavy"))
