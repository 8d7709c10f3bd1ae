"""The pages about operators say what the registry and the source say."""

import re
import runpy
from pathlib import Path

import onnx
import pytest

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(ROOT / "docs/update_operators.py")


def test_every_schema_is_covered(generator):
    assert [row for row in generator["tables"]().splitlines() if generator["UNCOVERED"] in row] == []


def test_the_list_is_current(generator):
    written = generator["PAGE"].read_text().partition(generator["MARKER"])[2]
    version = re.search(r"follow onnx (\S+)\.\n", written)[1]
    if version != onnx.__version__:
        pytest.skip(f"the page follows onnx {version}")
    assert written == generator["tables"](), "run docs/update_operators.py"


def test_the_example_is_the_real_lowering():
    page = (ROOT / "docs/adding-an-operator.md").read_text()
    source = (ROOT / "cpp/ops/generators.cpp").read_text()
    for function in re.search(r"```cpp\n(.*?)```", page, re.DOTALL)[1].split("\n\n"):
        assert function in source
