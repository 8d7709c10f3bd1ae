"""The cache of compiled kernels. It is the same code for cubins and for the simulator's objects."""

import shutil
import stat

import pytest
from support.fresh_process import output_of, start_python

pytestmark = pytest.mark.targets("cuda-sim")

SUM_OF_ROWS = """
source, feeds = CASES["reduce-stretches"].build()
assert (sx.load(source, target="cuda-sim").run(feeds)["y"] == feeds["x"].sum(1, keepdims=True)).all()
"""


@pytest.fixture
def compilations(target, tmp_path):
    """Runs a model of two kernels in new processes, all at once, and counts their calls of the compiler."""
    calls, compiler = tmp_path / "calls", tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\necho >> "{calls}"\nexec {shutil.which("c++")} "$@"\n')
    compiler.chmod(0o700)

    def run(processes=1, cache=tmp_path / "cache"):
        calls.write_text("")
        options = {"SARDONYX_CACHE_DIR": cache, "SARDONYX_SIM_CXX": compiler}
        for process in [start_python(SUM_OF_ROWS, **options) for _ in range(processes)]:
            output_of(process)
        return len(calls.read_text())

    return run


def test_processes_share_a_private_cache(compilations, tmp_path):
    assert 1 <= compilations(processes=3) <= 3
    assert compilations() == 0
    folder = tmp_path / "cache/kernels"
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert [(entry.suffix, stat.S_IMODE(entry.stat().st_mode)) for entry in folder.iterdir()] == [
        (".kernel", 0o600)
    ] * 2


def test_a_damaged_entry_is_rebuilt(compilations, tmp_path):
    assert compilations() == 1
    for damage in (lambda data: data[:-9] + b"\xff" + data[-8:], lambda data: data[:500], lambda data: b""):
        for entry in (tmp_path / "cache/kernels").iterdir():
            entry.write_bytes(damage(entry.read_bytes()))
        assert compilations() == 1
    assert compilations() == 0


def test_a_cache_that_others_can_write_is_not_trusted(compilations, tmp_path):
    compilations()
    (tmp_path / "cache/kernels").chmod(0o777)
    assert compilations() == 1


def test_kernels_run_without_a_cache(compilations, tmp_path):
    (tmp_path / "file").touch()
    assert compilations(cache=tmp_path / "file") == 1
