"""Every file is replaced whole or not at all, and stays what its owner made it."""

import contextlib
import errno
import os
import resource
import shlex
import stat
import sys
import threading
from pathlib import Path

import pytest
from support.busy import X, chain, parse
from support.fresh_process import run_python
from typer.testing import CliRunner

import sardonyx as sx
from sardonyx import _files
from sardonyx._cli import app
from sardonyx.testing._layout import StoredCase

FAULTY = "backend:support.faulty_backend"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    monkeypatch.chdir(tmp_path)
    # Under `room_for`, some Pythons would keep a module's bytecode cut short.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@contextlib.contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "run m.onnx --output out",
        "bench m.onnx --seconds 0 --profile out",
        "verify m.onnx --against cpu --html out",
        "conformance --cases cases --html out",
        "conformance --cases cases --junit out",
        "conformance --cases cases --expectations out --update-expectations",
    ],
)
def test_a_command_that_cannot_write_leaves_the_earlier_file(line):
    Path("m.onnx").write_bytes(chain(1).SerializeToString())
    Path("cases/one/test_data_set_0").mkdir(parents=True)
    for name, content in StoredCase(chain(1), {"x": X}, {"v1": X @ X}).files():
        Path("cases/one", name).write_bytes(content)
    Path("out").write_text("version = 1\n" + "# Written earlier.\n" * 10)
    before = contents()
    with room_for(64):
        error = CliRunner().invoke(app, shlex.split(line)).exception
    assert isinstance(error, OSError), error
    assert (error.errno, error.filename) == (errno.EFBIG, "out")
    assert contents() == before


def test_a_repro_is_replaced_as_one():
    def report(graph, size):
        model = parse(graph)
        model.graph.node[0].name = "wrong"
        return sx.verify(model, target=FAULTY, against="cpu", dims={"n": size}, isolate=False)

    report("g (float[n] a, float[n] b) => (float[n] y) { y = Add (a, b) }", 2).save_repro("repro")
    before = contents()
    larger = report("g (float[n] a) => (float[n] y) { y = Neg (a) }", 1000)
    with room_for(1000), pytest.raises(OSError, match=r"repro/test_data_set_0/input_0\.pb"):
        larger.save_repro("repro")
    assert contents() == before
    larger.save_repro("repro")
    assert {path.name for path in contents()} == {"model.onnx", "data.json", "input_0.pb", "output_0.pb"}


def test_an_interrupted_write_leaves_nothing():
    with pytest.raises(KeyboardInterrupt), _files.replacing("out") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert os.listdir() == []


@pytest.mark.parametrize("path", ["gone/out", "file/out", "folder", "loop", "n" * 300, "/dev/full"])
def test_an_error_names_the_file(path):
    Path("file").touch()
    Path("folder").mkdir()
    Path("loop").symlink_to("loop")
    with pytest.raises(OSError) as refusal:
        _files.write_text(path, "new")
    assert str(refusal.value).endswith(repr(path))
    assert sorted(os.listdir()) == ["file", "folder", "loop"]


def test_permissions_are_kept_or_follow_the_umask():
    mask = os.umask(0o027)
    try:
        _files.write_text("n" * 255, "new")
        assert stat.S_IMODE(os.stat("n" * 255).st_mode) == 0o640
        Path("old").touch()
        Path("old").chmod(0o705)
        _files.write_text("old", "new")
        assert stat.S_IMODE(os.stat("old").st_mode) == 0o705
    finally:
        os.umask(mask)


def test_a_read_only_file_is_replaced_by_root_alone_and_keeps_its_owner():
    Path("out").write_text("old")
    Path("out").chmod(0o444)
    if os.geteuid() == 0:
        os.chown("out", 123, 456)
        _files.write_text("out", "new")
        assert (os.stat("out").st_uid, os.stat("out").st_gid, Path("out").read_text()) == (123, 456, "new")
    else:
        with pytest.raises(PermissionError, match="'out'"):
            _files.write_text("out", "new")
        assert Path("out").read_text() == "old"


def test_a_link_is_written_through():
    Path("far").mkdir()
    Path("far/second").symlink_to("out")
    Path("first").symlink_to("far/second")
    for text in ("made", "replaced"):
        _files.write_text("first", text)
        assert Path("far/out").read_text() == text
    assert Path("first").is_symlink() and Path("far/second").is_symlink()


def test_a_pipe_is_written_to():
    os.mkfifo("pipe")
    writer = threading.Thread(target=_files.write_text, args=("pipe", "new"))
    writer.start()
    assert Path("pipe").read_text() == "new"
    writer.join()
    assert Path("pipe").is_fifo()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere /dev/fd shares the file's position")
def test_a_file_that_is_named_by_its_descriptor_stays_that_file():
    with open("out", "w+") as file:
        _files.write_text(f"/dev/fd/{file.fileno()}", "new")
        assert file.read() == "new"


def test_standard_output_can_be_named():
    code = "from support.busy import chain; sx.load(chain(1)).profile().save('/dev/stdout')"
    assert run_python(code).startswith('{"traceEvents": [{')


def test_a_kernel_that_cannot_be_dumped_is_an_error_that_names_its_file(tmp_path):
    code = """
        import pytest
        with pytest.raises(sx.TargetError, match=r"cannot write '.*/gone/.*[.]cu': No such file"):
            sx.ops.Neg([1.0], target="cuda-sim")"""
    run_python(code, SARDONYX_CUDA_DUMP=tmp_path / "gone")
