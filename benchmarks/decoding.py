"""Milliseconds for each token at a context of 512, beside ONNX Runtime: python benchmarks/decoding.py."""

import argparse
import functools
import statistics
import time
from collections.abc import Iterator

import ml_dtypes
import numpy as np
from samples import decoders

import sardonyx as sx
from sardonyx import _bench
from sardonyx.testing import get_target

VARIANTS = ["float32", "int4", "fused", "fused-int4", "bfloat16"]
# The first tokens of a turn wake the threads and refill the caches.
WARM_UP = 1
TURN = 4


def take_turn(tokens: Iterator[int]) -> list[float]:
    times = []
    for _ in range(WARM_UP + TURN):
        start = time.perf_counter()
        next(tokens)
        times.append(time.perf_counter() - start)
    _bench._wait_until_idle()
    return times[WARM_UP:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=VARIANTS, metavar="VARIANT")
    parser.add_argument("--model", choices=decoders.REPOSITORIES, default="smollm2")
    parser.add_argument("--context", type=int, default=512, help="tokens, half-way through the timing")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=8)
    arguments = parser.parse_args()
    length = max(arguments.context - arguments.turns * (WARM_UP + TURN) // 2, 1)
    prompt = np.random.default_rng(0).integers(1000, 20000, length).tolist()

    print(f"{'variant':12}{'engine':24}{'prompt ms':>11}{'ms/token':>10}{'speed':>8}")
    for variant in arguments.variants:
        # ONNX Runtime has no bfloat16 MatMul on the CPU, so that variant is set against our own float32.
        if variant == "bfloat16":
            wide = sx.load(decoders.model_path(arguments.model), threads=arguments.threads)
            dtype, peer_name, peer = (
                ml_dtypes.bfloat16,
                "sardonyx, float32",
                functools.partial(wide.run, as_tensors=True),
            )
        else:
            session = get_target("onnxruntime").load(
                decoders.model_path(arguments.model, variant), arguments.threads
            )
            dtype, peer_name, peer = np.float32, "onnxruntime", session.run
        model = sx.load(decoders.model_path(arguments.model, variant), threads=arguments.threads)
        in_place = functools.partial(model.run, as_tensors=True)
        streams = {
            peer_name: decoders.greedy(peer, arguments.model, prompt),
            "sardonyx, tensors": decoders.greedy(in_place, arguments.model, prompt, dtype),
            "sardonyx, NumPy": decoders.greedy(model.run, arguments.model, prompt, dtype),
        }
        next(decoders.greedy(model.run, arguments.model, prompt[:2], dtype))  # Packs the weights.
        next(decoders.greedy(peer, arguments.model, prompt[:2]))
        prompt_times = {}
        for name, tokens in streams.items():
            start = time.perf_counter()
            next(tokens)
            prompt_times[name] = time.perf_counter() - start
            next(tokens)
        times: dict[str, list[float]] = {name: [] for name in streams}
        for _ in range(arguments.turns):
            for name, tokens in streams.items():
                times[name] += take_turn(tokens)
        for name in streams:
            median = statistics.median(times[name])
            speed = statistics.median(times[peer_name]) / median
            print(
                f"{variant:12}{name:24}{prompt_times[name] * 1e3:11.0f}{median * 1e3:10.2f}{speed:7.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
