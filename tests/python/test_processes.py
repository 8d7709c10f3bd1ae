"""What a long-running process does with a model: threads, fork, pickles, Ctrl-C, limits and failures."""

import os
import pickle
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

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
