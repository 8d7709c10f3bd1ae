"""The pytest plugin, as a project that enables it sees it."""

import os
import sys
import textwrap
from pathlib import Path

import onnx
import pytest

import sardonyx
from sardonyx.testing import _targets

MISSING = "backend:absent_module"
PEERS = "--targets=reference,onnxruntime"


@pytest.fixture
def project(pytester, monkeypatch):
    """Runs a test module in a project of its own, and gives each test's outcome by name, in order."""
    monkeypatch.delenv("SARDONYX_TARGETS", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    # pytester forgets the modules that a run imports, and an extension module cannot be imported twice.
    for name in ("cpu", "cuda", "reference", "onnxruntime"):
        _ = sardonyx.testing.get_target(name).unavailable

    def run(source, *options, conftest=""):
        header = "import unittest, pytest, sardonyx.testing as st\n"
        pytester.makeconftest(
            header + 'pytest_plugins = ["sardonyx.testing.plugin"]\n' + textwrap.dedent(conftest)
        )
        pytester.makepyfile(test_it=header + textwrap.dedent(source))
        run.recorder = pytester.inline_run("--strict-markers", *options)
        return {
            report.nodeid.split("::")[-1]: "xfailed" if hasattr(report, "wasxfail") else report.outcome
            for report in run.recorder.getreports("pytest_runtest_logreport")
            if report.when == "call" or not report.passed
        }

    return run


def test_the_cross_product_has_readable_ids(project):
    source = """
        @pytest.mark.opsets(min=16, max=17)
        @pytest.mark.dtypes("float16", "bfloat16")
        @pytest.mark.parametrize("shape", [(1,), (128, 65)])
        def test_a(shape, dtype, opset, target, dev, request):
            assert request.node.name.startswith(f"test_a[{target.name}-opset{opset}-{dtype}-shape")
            assert dev == "cpu"
    """
    outcomes = project(source, PEERS)
    assert list(outcomes.values()) == ["passed"] * 16
    assert project(source, PEERS, "-k", "onnxruntime-opset17-bfloat16-shape1") == {
        "test_a[onnxruntime-opset17-bfloat16-shape1]": "passed"
    }


def test_opsets_and_dtypes(project):
    newest = onnx.defs.onnx_opset_version()
    source = f"""
        def test_plain(opset, dtype): pass
        @pytest.mark.opsets([9, 11])
        def test_list(opset): pass
        @pytest.mark.opsets(min={newest - 1})
        def test_min(opset): pass
        @pytest.mark.dtypes("floats", "float32", "bool")
        def test_group(dtype): pass
    """
    assert list(project(source)) == [
        f"test_plain[opset{newest}-float32]",
        *(f"test_list[opset{opset}]" for opset in (9, 11)),
        *(f"test_min[opset{opset}]" for opset in (newest - 1, newest)),
        *(f"test_group[{dtype}]" for dtype in ("float16", "bfloat16", "float32", "float64", "bool")),
    ]


@pytest.mark.parametrize(
    ("mark", "message"),
    [
        ('dtypes("half")', "unknown dtype 'half'"),
        ("opsets(min=9, max=7)", "is above the highest"),
        ('targets("gpu")', "unknown test target 'gpu'"),
        ('known_failing_targets("gpu")', "unknown test target 'gpu'"),
    ],
)
def test_a_mistake_in_a_mark_is_an_error(project, capsys, mark, message):
    assert project(f"@pytest.mark.{mark}\ndef test_a(target, opset, dtype): pass") == {}
    assert message in "".join(capsys.readouterr())
    assert project.recorder.ret != 0


def test_where_targets_come_from(project, pytester, monkeypatch):
    source = "def test_a(target): assert target in st.enabled_targets()"
    assert list(project(source)) == ["test_a[cpu]", "test_a[cuda]"]
    pytester.makeini("[pytest]\nsardonyx_targets = reference, cpu")
    assert list(project(source)) == ["test_a[reference]", "test_a[cpu]"]
    monkeypatch.setenv("SARDONYX_TARGETS", "onnxruntime")
    assert list(project(source)) == ["test_a[onnxruntime]"]
    assert project(source, "--targets", "Reference") == {"test_a[reference]": "passed"}
    assert pytester.inline_run("--targets", "gpu").ret == pytest.ExitCode.USAGE_ERROR


def test_target_marks(project):
    source = """
        @pytest.mark.targets("reference", "cpu")
        def test_only(target): pass
        @pytest.mark.exclude_targets("onnx*")
        def test_except(target): pass
        @pytest.mark.known_failing_targets("reference", reason="it rounds twice")
        def test_known(target): assert target != "reference"
        @pytest.mark.known_failing_targets("reference", reason="mended since")
        def test_stale(target): pass
    """
    assert project(source, PEERS) == {
        "test_only[reference]": "passed",
        "test_only[cpu]": "skipped",
        "test_except[reference]": "passed",
        "test_known[reference]": "xfailed",
        "test_known[onnxruntime]": "passed",
        "test_stale[reference]": "failed",
        "test_stale[onnxruntime]": "passed",
    }
    assert project(source, "-k", "only") == {"test_only[reference]": "passed", "test_only[cpu]": "passed"}


def test_a_missing_target_is_skipped_or_fails(project, capsys):
    source = f"""
        def test_a(target): pass
        @pytest.mark.known_failing_targets("{MISSING}")
        def test_b(dev): pass
    """
    options = ("--targets", f"reference,{MISSING}")
    assert list(project(source, *options).values()) == ["passed", "skipped"] * 2
    pytest.LineMatcher(capsys.readouterr().out.splitlines()).fnmatch_lines(
        [
            "reference * 2 passed, 0 failed, 0 expected, 0 skipped",
            f"{MISSING}  0 passed, 0 failed, 0 expected, 2 skipped (never used: No module named *)",
        ]
    )
    assert list(project(source, *options, "--require-targets").values()) == ["passed", "failed"] * 2


@pytest.mark.parametrize(
    ("gpu", "outcomes"), [(None, "skipped " * 3), ((8, 6), "passed passed skipped"), ((10, 0), "passed " * 3)]
)
def test_requires_cuda(project, monkeypatch, gpu, outcomes):
    monkeypatch.setattr(_targets, "_probe", lambda target: None if gpu else "no driver")
    monkeypatch.setattr(_targets, "cuda_capability", lambda device: gpu)
    source = """
        @pytest.mark.requires_cuda
        def test_any(): pass
        @pytest.mark.requires_cuda(min_capability=(8, 0))
        def test_ampere(): pass
        @pytest.mark.requires_cuda(9.0)
        def test_hopper(): pass
    """
    assert list(project(source).values()) == outcomes.split()


def test_a_project_with_its_own_target_and_dtype(project):
    conftest = """
        @pytest.fixture
        def target(): return [0, 1, 1]
        @pytest.fixture(params=["f2", "f4"])
        def dtype(request): return request.param
        def pytest_generate_tests(metafunc):
            if "hooked" in metafunc.function.__name__:
                metafunc.parametrize("opset", ["latest"])
    """
    source = """
        def test_fixtures(target, dtype): assert (target, dtype[0]) == ([0, 1, 1], "f")
        @pytest.mark.opsets(13)
        def test_mixed(target, opset, dev): assert (target, opset, dev) == ([0, 1, 1], 13, "cpu")
        def test_hooked(opset): assert opset == "latest"
    """
    assert project(source, "--targets=reference", conftest=conftest) == dict.fromkeys(
        ["test_fixtures[f2]", "test_fixtures[f4]", "test_mixed[reference-opset13]", "test_hooked[latest]"],
        "passed",
    )


def test_a_project_with_its_own_parametrization(project):
    source = f"""
        @pytest.mark.parametrize("target, dtype", [("{MISSING}", int)])
        def test_direct(target, dtype): assert (type(target), dtype) == (str, int)
        @pytest.mark.parametrize("target", ["reference", "{MISSING}"])
        def test_dev_follows(target, dev): assert dev == "cpu"
        class TestExtended:
            @pytest.fixture
            def target(self, target): return target.name.upper()
            def test_extended(self, target): assert target == "ONNXRUNTIME"
    """
    assert project(source, "--targets=onnxruntime") == {
        f"test_direct[{MISSING}-int]": "passed",
        "test_dev_follows[reference]": "passed",
        f"test_dev_follows[{MISSING}]": "skipped",
        "test_extended[onnxruntime]": "passed",
    }


def test_a_module_fixture_is_made_once_per_target(project):
    source = """
        size = st.parameter(1, 2)
        made = []
        @pytest.fixture(scope="module")
        def loaded(target):
            made.append(target)
            return target
        def test_a(loaded, target, size): assert loaded == target and made.count(target) == 1
        def test_b(loaded): assert made.count(loaded) == 1
    """
    assert list(project(source, PEERS).values()) == ["passed"] * 6


EXPECTATIONS = """version = 1
[[expect]]
pattern = "test_a"
targets = ["reference"]
opsets = { min = 14 }
dtypes = ["floats"]
reason = "rounds twice"
[[expect]]
pattern = "test_it.py::test_gone[*]"
reason = "stale"
[[expect]]
pattern = "test_abs"
suite = "onnx"
reason = "not for pytest"
"""

EXPECTING = """
    @pytest.mark.opsets(13, 14)
    @pytest.mark.dtypes("float16", "int8")
    def test_a(target, opset, dtype): assert (target, opset, dtype) != ("reference", 14, "float16")
"""


def test_expectations(project, pytester, capsys):
    pytester.makefile(".toml", known=EXPECTATIONS)
    outcomes = project(EXPECTING, PEERS, "--expectations=known.toml")
    assert outcomes.pop("test_a[reference-opset14-float16]") == "xfailed"
    assert set(outcomes.values()) == {"passed"}
    printed = capsys.readouterr().out
    assert "'test_it.py::test_gone[*]' matches no collected test" in printed
    assert "test_abs" not in printed


def test_last_failed(project):
    assert len(project(EXPECTING, PEERS)) == 8
    assert project(EXPECTING, PEERS, "--lf") == {"test_a[reference-opset14-float16]": "failed"}


UNITTEST = f"""
    @st.parametrize_class(targets=["reference", "{MISSING}"], opsets=range(13, 15))
    class TestIt(unittest.TestCase):
        def setUp(self): self.seen = self.target.name, self.dev, self.opset
        def test_a(self): self.assertEqual(self.seen, ("reference", "cpu", int(self.id()[-2:])))
        @pytest.mark.opsets(min=14)
        @pytest.mark.known_failing_targets("reference")
        def test_b(self): self.fail()
"""


def test_unittest_classes(project):
    outcomes = project(UNITTEST)
    assert {name: outcome for name, outcome in outcomes.items() if outcome != "skipped"} == {
        "test_a_reference_opset13": "passed",
        "test_a_reference_opset14": "passed",
        "test_b_reference_opset14": "xfailed",
    }
    assert len(outcomes) == 8


@pytest.fixture
def child(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(sardonyx.__file__).parent.parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("SARDONYX_TARGETS", raising=False)
    return lambda *args: pytester.run(sys.executable, *args)


def test_unittest_needs_no_pytest(pytester, child):
    source = textwrap.dedent(UNITTEST).partition("    @pytest")[0]
    header = "import sys, unittest\nsys.modules['pytest'] = None\nimport sardonyx.testing as st\n"
    pytester.makepyfile(test_it=header + source)
    child("-m", "unittest", "test_it").stderr.fnmatch_lines(["Ran 4 tests*", "OK (skipped=2)"])


def test_main_passes_options_on_and_xdist_keeps_the_summary(pytester, child):
    pytester.makefile(".toml", known=EXPECTATIONS)
    footer = "\nif __name__ == '__main__': st.main()"
    script = pytester.makepyfile(
        test_it="import pytest, sardonyx.testing as st" + textwrap.dedent(EXPECTING) + footer
    )
    result = child(script, "-p", "xdist", "-n", "1", "--targets=reference", "--expectations=known.toml")
    result.stdout.fnmatch_lines(
        ["reference  3 passed, 0 failed, 1 expected, 0 skipped", "*test_gone*matches no*"]
    )
    assert result.ret == 0
