"""What a long-running process does with a model: threads, fork, exit, pickles, Ctrl-C, limits, failures."""

import json
import os
import pickle
import platform
import signal
import subprocess
import sys
import textwrap
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import busy
from support.fresh_process import run_python
from support.soak import soak

import sardonyx as sx

RNG = np.random.default_rng(0)
TABLE = RNG.standard_normal((600, 512), np.float32)


def tied(**options):
    """One large weight that is both gathered from and packed."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (int64[n] ids) => (float[n, 600] y) {
        [lookup] e = Gather (table, ids) t = Transpose (table) y = MatMul (e, t) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(TABLE, "table"))
    return sx.load(model, **options)


def is_right(model, count):
    ids = np.arange(count) * 7 % 600
    return np.allclose(model(ids), TABLE[ids] @ TABLE.T, rtol=1e-4, atol=1e-3)


def test_many_threads_with_changing_shapes():
    model = tied(threads=2)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda i: is_right(model, i % 40), range(400)))


def test_threads_run_and_load_unlike_models():
    for _ in soak(runs=2000, loads=40):
        pass


@pytest.mark.heavy
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it reads glibc's account of the heap")
def test_memory_stays_flat_over_100000_runs_and_1000_loads():
    code = """
        import json
        from support.soak import memory, soak
        print(json.dumps([memory() for _ in soak(runs=100_000, loads=1000, phases=5)]))"""
    first, *_, last = json.loads(run_python(code))
    resident, heap, blocks = np.subtract(last, first)
    # malloc's smallest block, lost in each run, would come to 2.5 MB.
    assert resident < 16e6 and heap < 2e6 and blocks < 500, (first, last)


def test_an_idle_model_uses_no_cpu():
    code = """
        import resource, time
        from support.soak import attention, source
        model = sx.load(source(attention), threads=2)
        model(np.ones((8, 256, 64), np.float32))
        time.sleep(0.3)
        before = resource.getrusage(resource.RUSAGE_SELF)
        time.sleep(0.5)
        after = resource.getrusage(resource.RUSAGE_SELF)
        print(sum(after[:2]) - sum(before[:2]), after.ru_nvcsw - before.ru_nvcsw)"""
    seconds, wakeups = map(float, run_python(code, OPENBLAS_NUM_THREADS=1).split())
    assert seconds < 0.02  # A worker that spins would take 0.5,
    assert wakeups < 10  # and one that polls would wake hundreds of times.


def test_fork_after_use():
    model = tied(threads=2)
    assert is_right(model, 200)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        signal.alarm(60)
        os._exit(0 if np.array_equal(model(np.arange(200)), tied(threads=1)(np.arange(200))) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_fork_while_other_threads_work():
    """Each child does that same work, with the models that it inherits and then with its own."""
    code = """
        from support import busy

        def fork_during(make):
            work = make()
            busy.keep_doing(work)
            for _ in range(5):
                assert busy.status_of_child(lambda: (work(), make()())) == 0

        for make in busy.WORK:
            assert busy.status_of_child(lambda: fork_during(make)) == 0, make.__name__"""
    run_python(code)


def test_fork_inside_a_python_operator():
    code = """
        import os
        from support import busy

        def fork(x):
            return np.int64([os.fork()])

        proto = busy.parse("g (int64[1] x) => (y) { t = mine.Fork (x) y = Neg (t) }")
        work = busy.planning()
        busy.keep_doing(work)
        child = -int(sx.load(proto, custom_ops=[sx.CustomOp("mine", "Fork", fork, ["int64"])])([0])[0])
        if child:
            assert os.waitpid(child, 0)[1] == 0
        else:
            assert busy.status_of_child(work) == 0"""
    run_python(code)


def test_fork_while_another_thread_imports_an_optional_library():
    code = """
        import threading, time
        from support import busy

        def pause(frame, *_):
            if frame.f_globals.get("__name__") == "re2" and not paused.is_set():
                paused.set()
                time.sleep(0.3)

        def work():
            proto = busy.parse('g (string x) => (y) { y = RegexFullMatch <pattern = "a+"> (x) }')
            assert sx.load(proto)("aa")

        paused = threading.Event()
        threading.settrace(pause)
        threading.Thread(target=work).start()
        assert paused.wait(30)
        assert busy.status_of_child(work) == 0"""
    run_python(code)


def test_loading_and_running_import_nothing():
    """A fork in the middle of an import would leave that module locked in the child."""
    code = """
        import pickle, sys
        from support import busy
        before = set(sys.modules)
        model = pickle.loads(pickle.dumps(sx.load(busy.chain(1))))
        model([[1]]), model.explain(), sx.ops.Neg(1), sx.argwhere([1]), sx.Tensor([1]).astype("string")
        print(*set(sys.modules) - before)"""
    assert run_python(code).split() == []


def test_exit_while_daemon_threads_work():
    code = """
        import sys, time
        from support import busy

        class SlowToGo:
            "Gives the threads time to ask for the GIL, and to be refused it."
            def __del__(self, sleep=time.sleep):
                sleep(0.1)

        def start(make):
            sys.slow = SlowToGo()
            busy.keep_doing(make())

        for make in busy.WORK:
            assert busy.status_of_child(lambda: start(make), leave=sys.exit) == 0, make.__name__"""
    run_python(code)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it uses glibc's exit handlers")
def test_planning_may_go_on_after_static_destructors():
    code = """
        import ctypes, threading, time
        libc = ctypes.CDLL(None)
        getattr(libc, "__cxa_atexit")(libc.usleep, ctypes.c_void_p(500_000), None)  # The first in runs last.
        import sardonyx as sx
        from support import busy
        threading.Thread(target=sx.load(busy.chain(20_000)).prepare, daemon=True).start()
        time.sleep(0.02)
        ctypes.PyDLL(None).exit(0)"""
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    # Freed memory is overwritten, so that reading it shows.
    environment = {
        "PYTHONPATH": path,
        "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.perturb=85",
    }
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], env=os.environ | environment, check=True)


def test_pickling_after_packing_keeps_weights_and_options():
    model = tied(threads=1, optimize=False)
    assert is_right(model, 3)
    copy = pickle.loads(pickle.dumps(model))
    assert is_right(copy, 3)
    assert copy.threads == 1


def test_a_failed_run_leaves_the_model_usable():
    model = tied(memory_limit=1 << 20)
    with pytest.raises(sx.InputError, match=r"node 'lookup'.*600"):
        model([1, 600, 2])
    with pytest.raises(sx.OutOfMemoryError, match="memory_limit is 1048576"):
        model(np.zeros(1000, np.int64))
    assert is_right(model, 100)
    model.trim()
    assert is_right(model, 100)


def test_ctrl_c_stops_a_loop():
    model = sx.load(
        onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
            g (int64 trips, float[2] x) => (y) {
            y = Loop (trips, , x) <body = b (int64 i, bool go, float[2] a) => (bool go, float[2] n)
            { n = Neg (a) }> }""")
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            model(2**62, [1, 2])
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)
    assert model(3, [1, 2]).tolist() == [-1, -2]


def test_the_limit_holds_for_strings_and_frees_them_with_the_run():
    model = sx.load(
        busy.parse("g (string[n, 1] a, string[m] b) => (y) { y = StringConcat (a, b) }"), memory_limit=1 << 20
    )
    words = np.array([f"{i:500}" for i in range(100)], object)
    for _ in range(3):
        with pytest.raises(sx.OutOfMemoryError, match=r"StringConcat.*memory_limit is 1048576"):
            model(words[:, None], words)
        assert model(words[:20, None], words[:20]).tolist() == (words[:20, None] + words[:20]).tolist()


def test_the_strings_of_feeds_are_not_working_memory():
    proto = busy.parse("g (string[n] x) => (y) { y = Concat <axis = 0> (x, x) }")
    words = np.array([f"{i:100000}" for i in range(30)], object)
    assert sx.load(proto, memory_limit=1 << 20)(words).tolist() == [*words, *words]


# Each makes `n`, which is `a` with `piece` after it.
APPENDING = {
    "in one plan": "n = StringConcat (a, piece)",
    "through a step": "t = StringConcat (a, piece) n = StringNormalizer (t)",
    "split": """t = StringConcat (a, piece) p, count = StringSplit <delimiter = "/"> (t)
        one = Constant <value_ints = [1]> () n = Reshape (p, one)""",
    "through a sequence": """t = StringConcat (a, piece) s = SequenceConstruct (t)
        n = ConcatFromSequence <axis = 0> (s)""",
    "in an inner loop": """once = Constant <value_int = 1> () n = Loop (once, , a)
        <body = c (int64 j, bool on, string[1] p) => (bool on, q) { q = StringConcat (p, piece) }>""",
    "in Python": "n = mine.Join (a, piece)",
}
REPEATING = {
    "Loop": "(count, , x) <body = b (int64 i, bool go, string[1] a) => (bool go, ",
    "Scan": "(x, steps) <num_scan_inputs = 1, body = b (string[1] a, int64 i) => (",
}


def appending(op, how, keeps_all=False, **options):
    outputs, results = ("y, all", "n, n") if keeps_all else ("y", "n")
    proto = busy.parse(f"""g (int64[trips] steps, string[1] x, string piece) => ({outputs}) {{
        count = Size (steps) {outputs} = {op} {REPEATING[op]} {results}) {{ {APPENDING[how]} }}> }}""")
    join = sx.CustomOp("mine", "Join", lambda a, piece: a + piece, ["string"])
    model = sx.load(proto, custom_ops=[join], **options)
    return lambda trips: model(np.arange(trips), [""], "x" * 100)


@pytest.mark.parametrize("how", APPENDING)
@pytest.mark.parametrize("op", REPEATING)
def test_a_loop_holds_only_the_strings_that_it_still_needs(op, how):
    """The last is 50 KB, and all of them are 12 MB."""
    assert appending(op, how, memory_limit=1 << 18)(500).tolist() == ["x" * 50_000]
    keeping = appending(op, how, keeps_all=True, memory_limit=1 << 18)
    assert keeping(50)[1].tolist() == [["x" * 100 * trip] for trip in range(1, 51)]
    with pytest.raises(sx.OutOfMemoryError, match="memory_limit"):
        keeping(500)


def test_strings_outlive_their_trip_on_a_device():
    last, each = appending("Loop", "through a sequence", keeps_all=True, target="cuda-sim")(20)
    assert (last.tolist(), each.tolist()) == (["x" * 2000], [["x" * 100 * trip] for trip in range(1, 21)])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_building_a_long_string_takes_little_memory():
    code = """
        from sardonyx._bench import _peak_memory
        from support import busy
        body = 'piece = Constant <value_string = "0123456789"> () n = StringConcat (a, piece)'
        model = sx.load(busy.parse(busy.LOOP.format("string", body)))
        before = _peak_memory()
        assert model(10_000, ["", ""])[0] == "0123456789" * 10_000
        print(_peak_memory() - before)"""
    assert int(run_python(code)) < 100e6  # All of its beginnings are 500 MB.
