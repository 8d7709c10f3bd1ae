"""The run, inspect, targets and bench commands."""

import json
import os
import subprocess
import sys
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx import _bench, _cli


@pytest.fixture
def sardonyx(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that has a model and its inputs."""
    monkeypatch.chdir(tmp_path)
    header = '<ir_version: 10, opset_import: ["": 18]>'
    for name, text in {
        "add": "g (float[batch, 2] a, float[2] b) => (float[batch, 2] file) { file = Add (a, b) }",
        "narrow": "g (bfloat16[2] x) => (float[2] y) { y = Cast <to = 1> (x) }",
        "odd": "g (float[2] x) => (float[2] y) { y = Frobnicate (x) }",
    }.items():
        onnx.save(onnx.parser.parse_model(header + text), f"{name}.onnx")
    np.save("a.npy", np.float32([[1, 2]]))
    np.save("b.npy", np.float32([10, 20]))
    with open("vast.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (2**70, 2)}
        )
    np.savez("both.npz", a=np.float32([[1, 2]]), b=np.float32([10, 20]))
    np.savez_compressed("damaged.npz", a=np.arange(999))
    with open("damaged.npz", "r+b") as file:
        file.seek(60)
        file.write(b"\xff" * 40)
    with zipfile.ZipFile("texts.zip", "w") as archive:
        archive.writestr("a", "1, 2")

    def command(line):
        monkeypatch.setattr(sys, "argv", ["sardonyx", *line.split()])
        with pytest.raises(SystemExit) as stop:
            _cli.main()
        return stop.value.code, *capsys.readouterr()

    return command


def test_run_without_a_model_checks_itself(sardonyx):
    status, out, _ = sardonyx("run")
    assert status == 0
    assert "ms a run\nOK: it matches NumPy's float64 results" in out


def test_a_failed_self_check_names_the_path(sardonyx, monkeypatch):
    run = sx.Model.run
    monkeypatch.setattr(sx.Model, "run", lambda *a: (y := run(*a)) | {"winograd": y["winograd"] * 1.001})
    status, out, _ = sardonyx("run")
    assert status == 1
    assert "winograd: WRONG" in out and out.count("WRONG") == 1 and "FAILED" in out


@pytest.mark.parametrize("inputs", ["--input a=a.npy --input b=b.npy", "--input both.npz"])
def test_run_from_files(sardonyx, inputs):
    assert sardonyx(f"run add.onnx {inputs} --output out.npz")[0] == 0
    assert np.load("out.npz")["file"].tolist() == [[11, 22]]


def test_run_reads_narrow_types(sardonyx):
    np.save("x.npy", np.array([1.5, -2], ml_dtypes.bfloat16))
    assert sardonyx("run narrow.onnx --input x.npy --output out.npz")[0] == 0
    assert np.load("out.npz")["y"].tolist() == [1.5, -2]


@pytest.mark.parametrize("file", ["x.npy", "x.npz"])
@pytest.mark.parametrize("dtype", ["float8e5m2", "bfloat16", "int4"])
def test_run_reads_the_narrow_types_that_it_wrote(sardonyx, dtype, file):
    code, header = getattr(onnx.TensorProto, dtype.upper()), '<ir_version: 10, opset_import: ["": 21]>'
    steps = f"c = Sqrt (b) d = Floor (c) x = Cast <to = {code}> (d)"
    for name, text in {
        "there": f"g (float[2] b) => ({dtype}[2] x) {{ {steps} }}",
        "back": f"g ({dtype}[2] x) => (float[2] y) {{ y = Cast <to = 1> (x) }}",
    }.items():
        onnx.save(onnx.parser.parse_model(header + text), f"{name}.onnx")
    assert sardonyx(f"run there.onnx --input b.npy --output {file}")[0] == 0
    assert sardonyx(f"run back.onnx --input {file} --output y.npy")[0] == 0
    assert np.load("y.npy").tolist() == [3, 4]


def test_a_terminal_that_lacks_a_character(sardonyx):
    os.rename("add.onnx", "加.onnx")
    line = [sys.executable, "-m", "sardonyx", "run", "加.onnx"]
    environment = os.environ | {"PYTHONIOENCODING": "latin-1"}
    assert subprocess.check_output(line, env=environment).startswith(b"\\u52a0.onnx on cpu")


def test_run_on_random_inputs(sardonyx):
    report = json.loads(sardonyx("run add.onnx --dim batch=4 --json")[1])
    assert report["outputs"] == {"file": {"dtype": "float32", "shape": [4, 2]}}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run gone.onnx", "FileNotFoundError"),
        ("run a.npy", "ModelError: 'a.npy' is not an ONNX model"),
        ("run odd.onnx", "UnsupportedError: node 'y' (Frobnicate"),
        ("run add.onnx --dim batch", "NAME=SIZE"),
        ("run add.onnx --dim bach=2", "no dim named 'bach'"),
        (f"run add.onnx --dim batch={2**46}", "OutOfMemoryError: input 'a' is too large"),
        (f"run add.onnx --dim batch={2**48}", "at most 2^48 elements"),
        (f"bench add.onnx --dim batch={2**63}", "dim 'batch' is too large"),
        (f"verify add.onnx --dim batch={10**30}", "dim 'batch' is too large"),
        pytest.param("run add.onnx --dim batch=" + "9" * 5000, "--dim batch is too large", id="5000 digits"),
        ("run add.onnx --input a=vast.npy", "not a readable .npy"),
        ("run add.onnx --output gone/out.npz", "'gone/out.npz'"),
        ("run add.onnx --input a=a.npy", "missing input 'b'"),
        ("run add.onnx --input a.npy", "--input NAME=a.npy"),
        ("run add.onnx --input a=add.onnx", "not a readable .npy"),
        ("run add.onnx --input damaged.npz", "not a readable .npy"),
        ("run add.onnx --input texts.zip", "its member 'a' is not an array"),
        ("run ~nobody-has-this-name.onnx", "FileNotFoundError"),
        ("conformance --matrix --op Relu,Reul", "'reul': there is no such operator"),
        ("run add.onnx --target tpu", "TargetError"),
        ("bench add.onnx --against nothing", "unknown test target"),
        ("inspect .", "is a folder"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(sardonyx, line, message):
    status, out, err = sardonyx(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize(
    "line",
    [
        "bench add.onnx --seconds nan",
        "conformance --timeout nan",
        f"conformance --threads {2**64}",
        f"verify add.onnx --against onnxruntime --threads {2**64}",
    ],
)
def test_a_senseless_number_is_refused_by_its_option(sardonyx, line):
    status, _, err = sardonyx(line)
    assert status == 2
    assert line.split()[-2].lstrip("-") in err


def test_inspect(sardonyx):
    assert "a: float32[batch, 2]" in sardonyx("inspect add.onnx")[1]
    report = json.loads(sardonyx("inspect odd.onnx --json")[1])
    assert (report["operators"], list(report["unsupported"])) == ({"Frobnicate": 1}, ["Frobnicate"])


def test_targets(sardonyx):
    assert sardonyx("targets")[1].split()[:2] == ["cpu", "available"]
    assert {"cpu", "cuda"} <= {target["name"] for target in json.loads(sardonyx("targets --json")[1])}


def test_bench(sardonyx, tmp_path):
    status, out, _ = sardonyx("bench add.onnx --against onnxruntime --seconds 0 --profile trace.json --json")
    engines = json.loads(out)["engines"]
    assert (status, [(e["engine"], e["agrees"]) for e in engines]) == (
        0,
        [("sardonyx cpu", True), ("onnxruntime", True)],
    )
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


@pytest.mark.parametrize("command", [command.callback.__name__ for command in _cli.app.registered_commands])
def test_help_has_examples(sardonyx, command):
    status, out, _ = sardonyx(f"{command} -h")
    assert status == 0
    assert f"sardonyx {command}" in out.partition("Examples:")[2]


def test_version(sardonyx, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", {"sardonyx": "1.2"}.get)  # A build in place has none.
    assert sardonyx("--version") == (0, "sardonyx 1.2\n", "")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_work_shows_progress_in_a_terminal_only(sardonyx, monkeypatch, is_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    status, out, err = sardonyx("verify add.onnx --json")
    assert status == 0
    assert json.loads(out)["ok"]
    assert "running the model" in err if is_terminal else err == ""


@pytest.mark.parametrize(
    ("got", "want", "agrees"),
    [
        (np.float32([1, 2.0001]), np.float32([1, 2]), True),
        (np.float32([1, 2.01]), np.float32([1, 2]), False),
        (np.float32([-1e9, 2]), np.float32([-1e9, -2]), False),
        (np.float64([1, 2]), np.float32([1, 2]), False),
        (np.float32([-1e7 - 1, -2]), np.float32([-1e7, -2]), True),
        (np.float32([-2e7, -2]), np.float32([-1e7, -2]), False),
        ([{"a": 1.0}], [{"b": 1.0}], False),
    ],
)
def test_what_bench_takes_for_agreement(got, want, agrees):
    half = {"half": np.float16([1])}
    errors = _bench._errors({"y": got} | half, {"y": want} | half, "float32")
    assert all(error <= allowed for error, allowed in errors) == agrees


def test_bench_compares_no_engines_on_nan(tmp_path):
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[2] x) => (float[2] y) { y = Sqrt (x) }'
    onnx.save(onnx.parser.parse_model(text), path := str(tmp_path / "root.onnx"))
    feeds, engine = {"x": np.float32([-1, -2])}, _bench.Engine("cpu")
    assert _bench.compare(path, feeds, [engine], 1, 0)[0].agrees
    with pytest.raises(sx.InputError, match="'y' is all NaN"):
        _bench.compare(path, feeds, [engine, engine], 1, 0)


@pytest.mark.parametrize(
    ("draw", "drawn"),
    [
        ("r = RandomNormalLike <seed = 1.0> (x)", ["y"]),
        ("t = Constant <value = bool {1}> () r = Dropout (x, , t)", ["y"]),
        ("t = Constant <value = bool {0}> () r = Dropout (x, , t)", []),
    ],
    ids=["seeded", "training", "not training"],
)
def test_bench_does_not_compare_what_is_drawn(sardonyx, draw, drawn):
    text = f"g (float[64] x) => (float[64] y, float[64] z) {{ {draw} y = Add (x, r) z = Neg (x) }}"
    onnx.save(onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 18]>' + text), "dice.onnx")
    status, out, _ = sardonyx("bench dice.onnx --against onnxruntime --seconds 0")
    assert (status, "DIFFERS" in out) == (0, False)
    assert (f"not compared: {drawn}" in out) == bool(drawn)


@pytest.mark.parametrize("labels", [{"classlabels_int64s": [3, 7]}, {"classlabels_strings": ["cat", "dog"]}])
def test_a_classifiers_probabilities_are_saved(sardonyx, labels):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 1]>
        g (float[n, 2] x) => (p) { p = ai.onnx.ml.ZipMap (x) }""")
    ((attribute, keys),) = labels.items()
    model.graph.node[0].attribute.append(onnx.helper.make_attribute(attribute, keys))
    onnx.save(model, "classifier.onnx")
    np.save("x.npy", x := np.float32([[0.1, 0.9], [0.8, 0.2], [0.5, 0.5]]))
    assert sardonyx("run classifier.onnx --input x.npy --output out.npz")[0] == 0
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal(saved["p"], x, strict=True)
        assert saved["p.keys"].tolist() == keys
