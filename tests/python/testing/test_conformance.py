"""`sardonyx conformance`: outcomes, isolation, expectations and reports."""

import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
import time
import tomllib
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from support.browser import drive, needs_browser
from typer.testing import CliRunner

from sardonyx._cli import app
from sardonyx._errors import Error
from sardonyx.testing import get_target
from sardonyx.testing._conformance import reports, suites
from sardonyx.testing._conformance.verdicts import Run
from sardonyx.testing._conformance.workers import Result
from sardonyx.testing._expectations import read_expectations
from sardonyx.testing._layout import DataSet, StoredCase

FAULTY = "backend:support.faulty_backend"
HOSTILE = "refuse</script><script>document.title='run'</script>\x01[red]"


def invoke(*args):
    return CliRunner().invoke(app, ["conformance", *map(str, args)], catch_exceptions=False)


def write_cases(root, **nodes):
    """A case for each name, whose one node is named so as to make the faulty back end misbehave."""
    for name, node in nodes.items():
        model = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["": 13]> g (float[2] x) => (float[2] y) { y = Neg(x) }'
        )
        model.graph.node[0].name = node
        StoredCase(model, {"x": np.float32([1, 2])}, {"y": np.float32([-1, -2])}).save(root / name)
    return root


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    """The reports of a run in which everything goes wrong once."""
    root = tmp_path_factory.mktemp("troubled")
    write_cases(root, a="fine", b="wrong", c=HOSTILE, d="crash", e="hang", f="exit", g="poison", h="fine")
    files = ("--html", root / "new" / "report.html", "--junit", root / "report.xml")
    result = invoke("--cases", root, "--target", FAULTY, "--timeout", 3, "--jobs", 2, "--json", *files)
    assert result.exit_code == 1
    return root, json.loads(result.stdout)


def test_a_crash_or_a_hang_costs_one_case(troubled):
    results = troubled[1]["results"]
    outcomes = ["passed", "wrong", "refused", "crashed", "timeout", "crashed", "crashed", "passed"]
    assert [result["outcome"] for result in results] == outcomes
    assert "2 of 2 elements of float32[2] differ" in results[1]["message"]
    assert re.match(r"Segmentation fault.*\nabout to crash", results[3]["message"])
    assert results[5]["message"] == "exited with status 3"
    assert "ran nothing after this" in results[6]["message"]
    assert (results[0]["op"], results[0]["opset"], results[0]["dtype"]) == ("Neg", 13, "float32")


def test_junit(troubled):
    (suite,) = ElementTree.parse(troubled[0] / "report.xml").getroot()
    assert [suite.get(key) for key in ("name", "tests", "failures", "errors")] == [FAULTY, "8", "2", "4"]
    assert "<script>" in suite.find("testcase[@name='c']/failure").text


def test_the_page_holds_names_as_data_and_fetches_nothing(troubled):
    page = (troubled[0] / "new" / "report.html").read_text(encoding="utf-8")
    data, _ = re.findall(r"<script[^>]*>(.*?)</script>", page, re.DOTALL)
    assert HOSTILE in json.loads(data)["results"][2]["message"]
    assert not re.search(r"https?:|src=|href=", page)


@pytest.mark.heavy
@needs_browser
def test_the_page_in_a_browser(troubled):
    script = """
        seen.title = page.title;
        seen.cells = all("#map td[title]").map((cell) => cell.title);
        type("status", "refused");
        seen.refused = all("#cases pre").map((message) => message.textContent);
        type("search", "no such case");
        seen.left = all("#map td").length;"""
    seen = drive(troubled[0] / "new" / "report.html", script)
    assert seen == {
        "title": "ONNX conformance",
        "cells": [f"Neg, float32, {FAULTY}: 2 passed, 1 wrong, 1 refused, 3 crashed, 1 timeout"],
        "refused": [f"NotImplementedError: cannot run node {HOSTILE}"],
        "left": 0,
    }


def test_every_data_set_counts_and_every_failure_is_saved(tmp_path):
    cases = write_cases(tmp_path / "cases", fine="fine", second="fine", short="short")
    case = StoredCase.read(cases / "second")
    later = [DataSet({"x": np.float32([3, 4])}, {"y": np.float32([-3, 5])})]
    dataclasses.replace(case, later=later).save(cases / "second")
    result = invoke("--cases", cases, "--target", FAULTY, "--json", "--save-failures", tmp_path / "failures")
    _, second, short = json.loads(result.stdout)["results"]
    assert (second["outcome"], second["message"][:16]) == ("wrong", "data set 1: 'y':")
    assert (short["outcome"], short["message"]) == ("wrong", "expected 1 outputs, got 0")
    saved = {folder.name: StoredCase.read(folder) for folder in (tmp_path / "failures").iterdir()}
    assert {name: len(case.data_sets) for name, case in saved.items()} == {"second": 2, "short": 1}


def test_a_cell_says_which_variant_failed(tmp_path):
    target = "backend:support.planted.wrong_cubic"
    options = ("-k", "^Resize-19-float32-float32$", "--target", target, "--save-failures", tmp_path, "--json")
    (result,) = json.loads(invoke("--matrix", *options).stdout)["results"]
    assert re.match(r"variant \d+ of \d+, Resize_\d+\(.*mode='cubic'", result["message"])
    case = StoredCase.read(tmp_path / result["name"])
    assert len(case.model.graph.node) == 1
    case.check([get_target("cpu").run(case.model, case.feeds)])
    with pytest.raises(AssertionError, match="differ"):
        case.check([get_target(target).run(case.model, case.feeds)])


@pytest.mark.heavy
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_killed_keeps_its_results(stop, tmp_path):
    write_cases(tmp_path, a="fine", b="wrong", c="hang")
    report = tmp_path / "report.xml"
    options = ["--cases", tmp_path, "--target", FAULTY, "--junit", report, "--json"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "sardonyx", "conformance", *options]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        while process.poll() is None and not (report.exists() and b'name="b"' in report.read_bytes()):
            time.sleep(0.05)
        process.send_signal(stop)
        printed = process.stdout.read()
    names = [case.get("name") for case in ElementTree.parse(report).findall("*/testcase")]
    assert names == ["a", "b", "finishes"]
    if stop == signal.SIGTERM:
        run = json.loads(printed)
        assert (process.returncode, run["ok"], run["complete"], len(run["results"])) == (130, False, False, 2)


def test_expectations_from_the_command_line(tmp_path):
    known = tmp_path / "known.toml"
    options = (
        "--cases",
        write_cases(tmp_path, a="fine", b="wrong"),
        "--target",
        FAULTY,
        "--expectations",
        known,
    )
    assert invoke(*options, "--update-expectations").exit_code == 0
    (entry,) = read_expectations(known)
    assert (entry.pattern, entry.targets, entry.outcome) == ("b", (FAULTY,), "wrong")
    write_cases(tmp_path, a=HOSTILE, b="fine")
    result = invoke(*options)
    assert result.exit_code == 1
    assert re.search(r"refused +a: NotImplementedError: cannot run node refuse<.*\[red\]", result.stdout)
    assert re.search(r"fixed +b: passes, but 'b' on .* expects it to fail", result.stdout)
    assert result.stdout.endswith(f"{FAULTY}  of 2: 1 refused, 1 fixed\n")


def judged(path, outcomes, suite="onnx", unrun=()):
    """A run with these outcomes, given as {"target name": outcome}."""
    names = {key.split()[1] for key in outcomes}.union(unrun)
    cases = {name: suites.Case(name, "Op", 13, (name.split("-")[-1],), dict) for name in sorted(names)}
    results = [
        Result(cases[k.split()[1]], get_target(k.split()[0]), v, "why", 0.0) for k, v in outcomes.items()
    ]
    targets = list(dict.fromkeys(result.target for result in results))
    return Run(suite, list(cases.values()), targets, read_expectations(path), results)


KNOWN = """version = 1

# Kept as written.
[[expect]]
pattern = "a"
reason = "still true"

[[expect]]
pattern = "b*"
targets = ["cuda", "openvino"]
reason = "partly mended"

[[expect]]
pattern = "c"
outcome = "refused"
reason = "not written yet"

[[expect]]
pattern = "gone"
suite = "onnx"
reason = "renamed"
"""
OUTCOMES = {
    "cuda a": "wrong",
    "cuda b1": "passed",
    "cuda b2": "crashed",
    "cuda c": "wrong",
    "cuda d": "timeout",
}


def test_statuses(tmp_path):
    (path := tmp_path / "known.toml").write_text(KNOWN.replace("\n", "\r\n"), encoding="utf-8-sig")
    run = judged(path, OUTCOMES)
    assert [run.status(result) for result in run.results] == [
        "expected",
        "fixed",
        "expected",
        "wrong",
        "timeout",
    ]
    assert [entry.pattern for entry in run.unmatched] == ["gone"]
    assert '<skipped type="expected" message="still true"' in reports.junit(run)
    assert judged(path, {"cpu b1": "passed", "cuda:1 b1": "wrong", "cuda-sim b1": "passed"}).ok


def test_an_update_keeps_what_holds_and_what_it_did_not_run(tmp_path):
    (path := tmp_path / "known.toml").write_text(KNOWN)
    judged(path, OUTCOMES, unrun=["b3"]).update_expectations(path)
    text = path.read_text()
    assert "# Kept as written." in text
    assert [(e.pattern, e.targets, e.reason) for e in read_expectations(path)] == [
        ("a", None, "still true"),
        ("b*", ("openvino",), "partly mended"),
        ("b2", ("cuda",), "partly mended"),
        ("b3", ("cuda",), "partly mended"),
        ("c", ("cuda",), "why"),
        ("d", ("cuda",), "why"),
    ]
    again = judged(path, OUTCOMES, unrun=["b3"])
    assert again.ok
    again.update_expectations(path)
    assert path.read_text() == text


def test_an_update_groups_the_dtypes_of_the_matrix(tmp_path):
    (path := tmp_path / "known.toml").write_text("version = 1")
    outcomes = {"cpu Op-13-int8": "refused", "cpu Op-13-uint8": "refused", "cpu Op-13-float32": "passed"}
    judged(path, outcomes, "matrix").update_expectations(path)
    (table,) = tomllib.loads(path.read_text())["expect"]
    assert (table["pattern"], table["dtypes"]) == ("Op-13-*", ["int8", "uint8"])
    assert judged(path, outcomes, "matrix").ok


ENTRY = 'version = 1\n[[expect]]\npattern = "a"\nreason = "b"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = ", "not UTF-8 TOML"),
        ("", "expected 'version = 1' at the top, got none"),
        ("version = 2", "got version = 2"),
        ("version = 1\n[[xfail]]", "got the key 'xfail'"),
        ('version = 1\n[[expect]]\npattern = "a"', "entry 1: 'reason' must be given"),
        (ENTRY + 'target = "cpu"', "unknown key 'target'"),
        (ENTRY + 'targets = ["gpu"]', "unknown test target 'gpu'"),
        (ENTRY + 'dtypes = ["half"]', "unknown dtype 'half'"),
        (ENTRY + 'opsets = "13+"', "an opset must be a positive integer"),
        (ENTRY + "opsets = { from = 1 }", "a table of min and max"),
        (ENTRY + 'outcome = "bad"', "'outcome' must be one of"),
    ],
)
def test_mistakes_in_the_file(tmp_path, text, message):
    (path := tmp_path / "known.toml").write_text(text)
    with pytest.raises(ValueError, match=re.escape(message)):
        read_expectations(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "gpu"], "unknown test target"),
        (["--target", "backend:absent"], "backend:absent is not available: No module named"),
        (["-k", "nothing"], "no case matches -k 'nothing'"),
        (["-k", "("], "regular expression"),
        (["--matrix"], "give one of them"),
        (["--update-expectations"], "needs --expectations"),
    ],
)
def test_bad_usage(tmp_path, options, message):
    with pytest.raises(Error, match=message):
        invoke("--cases", write_cases(tmp_path, a="fine"), *options)


@pytest.mark.heavy
def test_the_whole_onnx_suite_on_onnxruntime(tmp_path, monkeypatch):
    monkeypatch.setenv("SARDONYX_CACHE_DIR", str(tmp_path))
    files = ("--html", tmp_path / "report.html", "--junit", tmp_path / "report.xml")
    report = json.loads(invoke("--target", "onnxruntime", "--threads", 1, "--json", *files).stdout)
    results = {result["name"]: result for result in report["results"]}
    assert len(results) == len(ElementTree.parse(files[3]).findall("*/testcase")) > 1800
    assert "test_resnet50" in files[1].read_text(encoding="utf-8")
    for name in (
        "abs",
        "resnet50",
        "sequence_model1",
        "sequence_insert_at_back",
        "string_concat",
        "identity_opt",
    ):
        assert results[f"test_{name}"]["outcome"] in ("passed", "refused"), results[f"test_{name}"]
    assert report["summary"]["onnxruntime"]["passed"] > len(results) / 2
    assert not [result for result in results.values() if "could not be built" in result["message"]]
    assert results["test_softmax_axis_0_expanded"]["op"] == "Softmax"
    assert results["test_cast_FLOAT_to_FLOAT8E4M3FN"]["dtype"] == "float8_e4m3fn"


def test_the_matrix_on_two_targets():
    options = ("--matrix", "--op", "neg", "--dtype", "float32,int32", "--json")
    report = json.loads(invoke(*options, "--target", "cpu,reference").stdout)
    cells = {(r["target"], r["opset"], r["dtype"]) for r in report["results"] if r["status"] == "passed"}
    assert cells >= {(target, 13, dtype) for target in ("cpu", "reference") for dtype in ("float32", "int32")}


def test_json_survives_sigkill_and_is_printed_once(tmp_path):
    cases = write_cases(tmp_path / "cases", a="fine", b="wrong", c="hang")
    printed, written = tmp_path / "printed.json", tmp_path / "written.json"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [
        sys.executable,
        "-m",
        "sardonyx",
        "conformance",
        "--cases",
        cases,
        "--target",
        FAULTY,
        "--json",
    ]
    with (
        printed.open("w") as out,
        subprocess.Popen([*command, "--json-file", written], env=environment, stdout=out) as process,
    ):
        while process.poll() is None and not (written.exists() and '"b"' in written.read_text()):
            time.sleep(0.05)
        process.kill()
    for file in (printed, written):
        run = json.loads(file.read_text())
        assert (run["complete"], [each["outcome"] for each in run["results"]]) == (False, ["passed", "wrong"])
    for mode in "wa":
        printed.unlink()
        with printed.open(mode) as out:
            print("earlier", file=out, flush=True)
            subprocess.run([*command, "-k", "a|b"], env=environment, stdout=out, check=False)
        assert json.loads(printed.read_text().removeprefix("earlier\n"))["complete"]


def test_the_message_has_the_cause(tmp_path):
    result = invoke("--cases", write_cases(tmp_path, a="chatter", b="bare"), "--target", FAULTY, "--json")
    chatty, bare = json.loads(result.stdout)["results"]
    assert "compiling a kernel\nthe real cause\nFatal Python error: Aborted" in chatty["message"]
    assert (bare["outcome"], bare["message"]) == ("wrong", "expected a list of the outputs, got ndarray")


def test_folders_as_others_make_them(tmp_path):
    names = ["bom größe", "extra", "latin\udce9", "no outputs", "tolerance", "zoo"]
    root = write_cases(tmp_path / "cases", **dict.fromkeys(names, ""))
    (root / "bom größe/data.json").write_bytes('\ufeff{"rtol": 0.1}\r\n'.encode())
    (root / "extra/test_data_set_0/output_1.pb").touch()
    (root / "latin\udce9/test_data_set_0/input_0.pb").unlink()
    (root / "no outputs/test_data_set_0/output_0.pb").unlink()
    (root / "tolerance/data.json").write_text('{"rtol": "1e-3"}')
    (root / "zoo/model.onnx").rename(root / "zoo/resnet.onnx")
    (root / "linked").symlink_to(write_cases(tmp_path, elsewhere="") / "elsewhere")
    (root / "zoo/circle").symlink_to(root)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]> g (float a, float b) => (float y) { y = Sub(a, b) }'
    )
    StoredCase(model, {"a": np.float32(5), "b": np.float32(1)}, {"y": np.array(4, "f")}).save(root / "named")
    data = root / "named/test_data_set_0"
    for old, new in ("02", "10", "21"):
        (data / f"input_{old}.pb").rename(data / f"input_{new}.pb")

    known = tmp_path / "known.toml"
    result = invoke("--cases", root, "--json", "--expectations", known, "--update-expectations")
    passed = [each["name"] for each in json.loads(result.stdout)["results"] if each["outcome"] == "passed"]
    assert passed == ["bom größe", "linked", "named", "zoo"]
    reasons = {entry.pattern: entry.reason for entry in read_expectations(known)}
    assert list(reasons) == ["extra", "latin\\xe9", "no outputs", "tolerance"]
    assert "one too many" in reasons["extra"]
    assert "has no output_0.pb" in reasons["no outputs"]
    assert "rtol must be a number" in reasons["tolerance"]
