"""What a long-running process does with a model: threads, fork, pickles, Ctrl-C, limits and failures."""

import json
import os
import pickle
import platform
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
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
