"""Many threads run and load a few unlike models, at sizes that keep changing, and check every answer."""

import ctypes
import functools
import gc
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

import sardonyx as sx

THREADS = 8
SIZES = 48  # More than the plans that a node keeps.
RNG = np.random.default_rng(0)
WEIGHTS = {
    "w": RNG.standard_normal((64, 64), np.float32) / 8,
    "filters": RNG.standard_normal((16, 16, 3, 3), np.float32) / 12,
}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def attention(size):
    x = normal(1 + size % 3, 1 + size, 64)
    scores = np.exp((x @ WEIGHTS["w"]).astype(np.float64) @ x.swapaxes(1, 2))
    return x, scores / scores.sum(-1, keepdims=True) @ x


def convolution(size):
    x = normal(1, 16, 3 + size % 7, 3 + size)
    windows = sliding_window_view(x, (3, 3), (2, 3))
    return x, np.einsum("nchwij,fcij->nfhw", windows, WEIGHTS["filters"]).clip(0)


def computed_size(size):
    x = normal(size)
    return x, x[x > 0]


def loop(size):
    x = normal(size % 9)
    return x, x * 2.0**x.size


def pinned_size(size):
    x = normal(1, 1 + size, 1)
    spectrum = np.fft.fft(x[..., 0])
    return x, np.stack([spectrum.real, spectrum.imag], -1)


# For each model, a function from a size to an input and its answer.
MODELS = {
    attention: """(float[b, n, 64] x) => (y) { q = MatMul (x, w) k = Transpose <perm = [0, 2, 1]> (x)
        s = MatMul (q, k) p = Softmax (s) y = MatMul (p, x) }""",
    convolution: "(float[1, 16, h, w] x) => (y) { c = Conv (x, filters) y = Relu (c) }",
    computed_size: "(float[n] x) => (y) <float zero = {0}> { c = Greater (x, zero) y = Compress (x, c) }",
    loop: """(float[n] x) => (y) { n = Size (x) y = Loop (n, , x)
        <body = b (int64 i, bool go, float[n] a) => (bool go, float[n] twice) { twice = Add (a, a) }> }""",
    pinned_size: "(float[1, n, 1] x) => (y) { y = DFT (x) }",
    "strings": "(string[n] x) => (y) { y = StringConcat (x, x) }",
}


@functools.cache
def source(kind):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {MODELS[kind]}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, name) for name, w in WEIGHTS.items())
    return model.SerializeToString()


@functools.cache
def example(kind, size):
    return kind(size)


def check(model, kind, rng):
    size = rng.randrange(SIZES)
    if kind == "strings":  # New ones each time, which the engine must forget again.
        texts = [str(rng.random()) for _ in range(size % 5 + 1)]
        assert model(texts).tolist() == [text * 2 for text in texts]
        return
    x, want = example(kind, size)
    got = model(x)
    assert got.shape == want.shape and np.abs(got - want).max(initial=0) < 1e-4, (kind, size)


def soak(runs, loads, phases=1):
    """Yields after each phase, with no run in progress. The runs share their models; a load runs once."""
    shared = [(sx.load(source(kind), threads=2), kind) for kind in MODELS]
    runs_each, loads_each = -(-runs // (phases * THREADS)), -(-loads // (phases * THREADS))

    def work(seed):
        rng = random.Random(seed)
        for is_load in rng.sample([True] * loads_each + [False] * runs_each, loads_each + runs_each):
            model, kind = rng.choice(shared)
            check(sx.load(source(kind), threads=rng.randint(1, 3)) if is_load else model, kind, rng)

    with ThreadPoolExecutor(THREADS) as pool:
        for phase in range(phases):
            list(pool.map(work, range(phase * THREADS, (phase + 1) * THREADS)))
            yield


def memory():
    """Resident bytes, bytes in use on glibc's heap, and Python's live blocks."""

    class Heap(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    gc.collect()
    describe = ctypes.CDLL(None).mallinfo2
    describe.restype = Heap
    counts = describe().counts
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * ctypes.CDLL(None).getpagesize()
    return resident, counts[4] + counts[7], sys.getallocatedblocks()
