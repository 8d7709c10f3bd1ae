"""No output takes the place of a file that was read, or of one that the user did not name."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.busy import parse
from typer.testing import CliRunner

import sardonyx as sx
import sardonyx.ort
from sardonyx._cli import app
from sardonyx.testing._expectations import read_expectations
from sardonyx.testing._layout import StoredCase

FAULTY = "backend:support.faulty_backend"
X = np.ones(512, np.float32)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    model = parse("g (float[512] x) => (float[512] y) { y = Add (x, w) }")
    model.graph.node[0].name = "wrong"
    model.graph.initializer.append(onnx.numpy_helper.from_array(X, "w"))
    StoredCase(model, {"x": X}, {"y": 2 * X}, original=model).save(Path("cases/one"))
    onnx.save(model, "other.onnx")
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights.bin")
    Path("link.onnx").symlink_to("model.onnx")
    np.save("x.npy", X)
    Path("known.toml").write_text("version = 1\n")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def command(line):
    return CliRunner().invoke(app, shlex.split(line))


@pytest.mark.parametrize(
    "line",
    [
        "run model.onnx -o model.onnx",
        "run link.onnx -o model.onnx",
        "run model.onnx --output=~/weights.bin",
        "run model.onnx -i x=x.npy -o x.npy",
        "bench model.onnx --profile link.onnx",
        "convert model.onnx x.npy --to int8 --data x=x.npy",
        "verify model.onnx --html weights.bin",
        "verify model.onnx --original other.onnx --html other.onnx",
        "verify cases/one --html cases/one/data.json",
        f"verify model.onnx --target {FAULTY} --repro .",
        f"verify other.onnx --target {FAULTY} --repro .",
        f"verify cases/one --target {FAULTY} --repro cases/one",
        f"verify cases/one/model.onnx --target {FAULTY} --repro cases/one",
        "conformance --cases cases --html cases/one/model.onnx",
        "conformance --cases cases --expectations known.toml --junit known.toml",
        "conformance --cases cases --expectations known.toml --update-expectations --junit known.toml",
        "conformance --cases cases --html report --junit ./report",
    ],
)
def test_a_command_refuses_at_once(line):
    before = contents()
    error = command(line).exception
    assert isinstance(error, sx.InputError), error
    assert "not written over" in str(error) or "cannot both be written" in str(error)
    assert contents() == before


def test_a_report_knows_its_sources_wherever_it_is_saved_from(monkeypatch, tmp_path):
    before = contents()
    report = sx.verify("cases/one", target=FAULTY, against="cpu", isolate=False)
    monkeypatch.chdir("cases")
    for save, path in [(report.save_repro, "one"), (report.save_html, "~/cases/one/original.onnx")]:
        with pytest.raises(sx.InputError, match="is an input"):
            save(path)
    monkeypatch.chdir(tmp_path)
    assert contents() == before
    report.save_repro("repro")
    report.save_repro("repro")


def test_a_failure_is_not_saved_over_its_own_case():
    before = contents()
    assert command(f"conformance --cases cases --target {FAULTY} --save-failures cases").exit_code == 1
    assert contents() == before


def test_nor_over_a_case_that_is_linked():
    Path("links").mkdir()
    Path("links/one").symlink_to("../cases/one")
    before = contents()
    assert command(f"conformance --cases links --target {FAULTY} --save-failures links").exit_code == 1
    assert contents() == before


def test_a_repro_is_not_saved_over_the_data_of_a_model_with_another_name():
    Path("cases/one/model.onnx").rename("cases/one/net.onnx")
    before = contents()
    result = command(f"verify other.onnx --target {FAULTY} --against cpu --repro cases/one")
    assert "not written over" in str(result.exception) and contents() == before


def test_an_optimized_model_leaves_its_sources_data():
    before = contents()
    options = sardonyx.ort.SessionOptions()
    options.optimized_model_filepath = "optimized.onnx"
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights.bin")
    with pytest.raises(sx.InputError, match=r"'weights\.bin' is an input"):
        sardonyx.ort.InferenceSession("model.onnx", options)
    assert contents() == before


@pytest.mark.parametrize(
    "text",
    [
        "",
        "version = 1\nexpect = []\n",
        'version = 1\nexpect = [{ pattern = "two", reason = "Kept." }]  # A remark.\n',
    ],
)
def test_expectations_are_updated_however_they_were_written(text):
    Path("known.toml").write_text(text)
    line = f"conformance --cases cases --target {FAULTY} --expectations known.toml"
    assert command(f"{line} --update-expectations").exit_code == 0
    assert [entry.pattern for entry in read_expectations(Path("known.toml"))] == ["two"] * ("two" in text) + [
        "one"
    ]
    assert ("A remark." in Path("known.toml").read_text()) == ("two" in text)
    assert command(line).exit_code == 0


def test_what_a_command_prints_stays_out_of_an_output_on_stdout():
    with open("out.npz", "wb") as file:
        line = [sys.executable, "-m", "sardonyx", "run", "model.onnx", "-i", "x.npy", "-o", "/dev/stdout"]
        printed = subprocess.run(line, stdout=file, stderr=subprocess.PIPE, text=True, check=True).stderr
    assert "y: float32[512]" in printed
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal(saved["y"], 2 * X)
