"""Float32 MatMul by a constant, as a share of the measured FMA peak: python benchmarks/matmul.py [M K N]."""

import statistics
import sys
import time

import numpy as np
import onnx

import sardonyx as sx
from sardonyx import _core

THREADS = 2
ROUNDS = 15
CALLS = 20


def main() -> None:
    rows, depth, columns = map(int, sys.argv[1:] or (128, 768, 3072))
    generator = np.random.default_rng(0)
    x = generator.standard_normal((rows, depth), np.float32)
    weights = generator.standard_normal((depth, columns), np.float32)
    proto = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> g (float[m, {depth}] x) => (y) {{ y = MatMul (x, w) }}'
    )
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    model = sx.load(proto, threads=THREADS)
    np.testing.assert_allclose(model(x), x @ weights, rtol=1e-3, atol=1e-2)

    # The peak is measured again in each round, since the clock speed drifts.
    peaks, times = [], []
    for _ in range(ROUNDS):
        peaks.append(_core.fma_peak(THREADS))
        for _ in range(CALLS):
            start = time.perf_counter()
            model(x)
            times.append(time.perf_counter() - start)
    peak = statistics.median(peaks)
    for name, seconds in (("median", statistics.median(times)), ("best", min(times))):
        rate = 2 * rows * depth * columns / seconds
        print(f"{name}: {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of the peak of {peak / 1e9:.0f}")


if __name__ == "__main__":
    main()
