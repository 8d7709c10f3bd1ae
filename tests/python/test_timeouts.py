"""A run stops at its timeout, or at Ctrl-C, also inside one long kernel."""

import os
import signal
import threading

import numpy as np
import pytest
from support.one_node import one_node
from support.ort_models import ENDLESS

import sardonyx as sx


def ones(*shape):
    return np.ones(shape, np.float32)


# At the size 1 each is many seconds in one kernel, the run's last, so nothing later sees the timeout.
def recurrent(size):
    inputs = [ones(4000 * size + 1, 1, 1), ones(1, 2000, 1), np.zeros((1, 2000, 2000), np.float32)]
    return one_node("RNN", inputs, hidden_size=2000)


def attention(size):
    return one_node("Attention", [ones(1, 2, 200_000 * size + 1, 8)] * 3, opset=23)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("make", [recurrent, attention])
def test_a_timeout_stops_a_long_kernel_and_leaves_the_model_usable(make, threads):
    proto, feeds = make(1)
    model = sx.load(proto, threads=threads)
    with pytest.raises(TimeoutError, match=r"timeout of 0\.3 seconds") as caught:
        model.run(feeds, timeout=0.3)
    assert isinstance(caught.value, sx.Error)
    small = make(0)[1]
    np.testing.assert_equal(model.run(small, timeout=600), sx.load(proto).run(small))


@pytest.mark.timeout(120)
def test_ctrl_c_stops_a_long_kernel():
    proto, feeds = attention(3)  # Minutes, if it ran to its end.
    model = sx.load(proto, threads=2)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            model.run(feeds)
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_a_timeout_stops_a_loop(timeout):
    with pytest.raises(sx.TimeoutError):
        sx.load(ENDLESS).run({"trips": 2**62, "x": [1, 2]}, timeout=timeout)


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1"])
def test_a_timeout_is_a_number_of_seconds(timeout):
    with pytest.raises(sx.InputError, match="timeout must be"):
        sx.load(ENDLESS).run({"trips": 1, "x": [1, 2]}, timeout=timeout)


@pytest.mark.parametrize("timeout", [10**400, float("inf")], ids=["beyond float", "infinite"])
def test_a_timeout_may_be_endless(timeout):
    model, feeds = sx.load(ENDLESS), {"trips": 2, "x": [1, 2]}
    np.testing.assert_equal(model.run(feeds, timeout=timeout), model.run(feeds))
