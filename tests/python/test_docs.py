"""The manual's examples run, its links lead somewhere, and everything public has a docstring."""

import importlib
import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from samples import tiny_decoders

import sardonyx as sx

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A page that needs a real model is run by the test file that has one, and that file names it.
OTHER_TESTS = "".join(
    file.read_text() for file in (ROOT / "tests/python").rglob("test_*.py") if file != Path(__file__)
)
# Ray stays on the loopback address, and reports nothing.
ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = re.findall(r"^(?:sardonyx|pytest -n) .*", "".join(blocks(page, "sh")), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def has_examples(page):
    return (blocks(page, "python") or commands(page)) and f"docs/{page.name}" not in OTHER_TESTS


def marked(page):
    is_heavy = re.search(
        r'\b(torch|ray|(?<!LanguageModel\(")hf://|huggingface_hub)', "".join(blocks(page, "python"))
    )
    return pytest.param(page, id=page.name, marks=[pytest.mark.heavy] if is_heavy else [])


@pytest.fixture
def reader(tmp_path):
    """Runs Python in a folder with the files that the manual takes its reader to have."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[batch, 2] x) => (float[batch, 2] y) <float[2, 2] w = {1, 2, 3, -4}>
        { h = MatMul (x, w)  y = Relu (h) }""")
    x = np.float32([[1, 1]])
    data_set = tmp_path / "cases/relu/test_data_set_0"
    data_set.mkdir(parents=True)
    onnx.save(model, tmp_path / "model.onnx")
    onnx.save(model, data_set.parent / "model.onnx")
    onnx.save_tensor(onnx.numpy_helper.from_array(x), data_set / "input_0.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(np.float32([[4, 0]])), data_set / "output_0.pb")
    np.save(tmp_path / "x.npy", x)
    np.savez(tmp_path / "inputs.npz", x=x)
    # Without this file in its home, Ray would ask the cloud providers' metadata services where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")

    def run(*arguments, **environment):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=os.environ | ENVIRONMENT | environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"{arguments}\n{done.stdout}\n{done.stderr}"

    return run


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if has_examples(page)])
def test_examples(page, reader, tmp_path):
    """The Python blocks in order, and then the commands. A block that starts with a file's name is saved."""
    script = ""
    for block in blocks(page, "python"):
        if file := re.match(r"# (\w+\.py)\n", block):
            (tmp_path / file[1]).write_text(block)
        else:
            script += block
    if not any(target.available for target in sx.targets() if target.name == "cuda"):
        script = script.replace('"cuda"', '"cuda-sim"')
    if "LanguageModel" in script:
        script = re.sub(r'LanguageModel\("hf://.*?"', 'LanguageModel("decoder"', script)
        tiny_decoders.write(tmp_path / "decoder", **tiny_decoders.reciting("\nHi!"))
    if script:
        (tmp_path / "examples.py").write_text(script)
        reader("examples.py", **({"HOME": str(tmp_path)} if "import ray" in script else {}))

    for command in commands(page):
        if command[1] == "conformance" and {"--cases", "--random"}.isdisjoint(command):
            command += ["-k", "^(test_relu$|Relu-.*14|Conv-.*22-float32)"]  # A whole suite takes minutes.
        if command[-2:] != ["--target", "cuda"]:  # That self-check is in test_self_check.py.
            reader("-m", *command)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        linked = page.parent / file if file else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("name", ["", ".backend", ".ort", ".testing", ".torch"])
def test_everything_public_has_a_docstring(name):
    module = importlib.import_module(f"sardonyx{name}")
    public = {
        key: value
        for key, value in vars(module).items()
        if key[0] != "_" and callable(value) and value.__module__.startswith("sardonyx")
    }
    assert public
    for key, cls in [item for item in public.items() if inspect.isclass(item[1])]:
        for member, value in vars(cls).items():
            if member[0] != "_" and (inspect.isroutine(value) or isinstance(value, property)):
                public[f"{key}.{member}"] = getattr(cls, member)
    # pybind11 and dataclasses make up one that is only a signature.
    bare = re.compile(r"(\w+\(.*)?")
    assert [key for key, value in public.items() if bare.fullmatch(inspect.getdoc(value) or "")] == []


@pytest.mark.heavy
def test_the_tour_runs_and_shows_its_results_as_html():
    import nbclient
    import nbformat

    notebook = nbclient.execute(nbformat.read(ROOT / "docs/tour.ipynb", as_version=4))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("text/html" in output.get("data", {}) for output in outputs) == 4
