"""Times dtype conversions against PyTorch and ml_dtypes, and argwhere against NumPy.

Every call allocates its result. The contenders take turns, and each figure is a median.
"""

import argparse
import statistics
import time
from functools import partial

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

import sardonyx as sx

NARROW_FLOATS = [
    sx.float16,
    sx.bfloat16,
    sx.float8_e4m3fn,
    sx.float8_e4m3fnuz,
    sx.float8_e5m2,
    sx.float8_e5m2fnuz,
    sx.float8_e8m0fnu,
]
# Long enough for the last contender's threads to stop spinning.
PAUSE_SECONDS = 0.01


def median_milliseconds(calls, rounds):
    times = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, taken in zip(calls, times, strict=True):
            time.sleep(PAUSE_SECONDS)
            start = time.perf_counter()
            call()
            taken.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(taken[1:]) for taken in times]


def add_row(table, label, calls, rounds):
    ours, *peers = median_milliseconds(calls, rounds)
    table.add_row(label, *(f"{taken:.1f}" for taken in (ours, *peers)), f"{min(peers) / ours:.1f}x")


def time_conversions(size, rounds, dtypes):
    table = Table("conversion", "Sardonyx ms", "PyTorch ms", "ml_dtypes ms", "speed-up")
    normal = np.random.default_rng(0).standard_normal(size, np.float32)
    for narrow in dtypes:
        wide = sx.Tensor(np.abs(normal) if narrow is sx.float8_e8m0fnu else normal)
        for source, dtype in (wide, narrow), (wide.astype(narrow), sx.float32):
            calls = [
                # The peers do not saturate, and they round to the nearest power of two.
                partial(source.astype, dtype, saturate=False, round_mode="nearest"),
                partial(torch.from_dlpack(source).to, getattr(torch, dtype)),
                partial(source.numpy().astype, dtype.numpy),
            ]
            assert calls[0]().tobytes() == calls[2]().tobytes()
            add_row(table, f"{source.dtype} to {dtype}", calls, rounds)
    (reading,) = median_milliseconds([torch.from_numpy(normal).sum], rounds)
    table.caption = f"Only reading the float32 input (PyTorch's sum) takes {reading:.1f} ms."
    return table


def time_argwhere(size, rounds):
    table = Table("argwhere", "Sardonyx ms", "NumPy ms", "speed-up")
    uniform = np.random.default_rng(0).random(size, np.float32)
    for shape in (-1,), (-1, 4096), (-1, 256, 256):
        for dtype in "bool", "float32":
            for density in 0.01, 0.5:
                x = (uniform < density).astype(dtype).reshape(shape)
                assert np.array_equal(sx.argwhere(x), np.argwhere(x))
                label = f"{dtype}{list(x.shape)}, {density:.0%} nonzero"
                add_row(table, label, [partial(sx.argwhere, x), partial(np.argwhere, x)], rounds)
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["conversions", "argwhere"])
    parser.add_argument("--dtypes", nargs="+", type=sx.DType, default=NARROW_FLOATS)
    parser.add_argument("--millions", type=int, default=16, help="of elements, in units of 2^20")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    size, console = arguments.millions << 20, Console(width=100)
    if arguments.only != "argwhere":
        console.print(time_conversions(size, arguments.rounds, arguments.dtypes))
    if arguments.only != "conversions":
        console.print(time_argwhere(size, arguments.rounds))


if __name__ == "__main__":
    main()
