"""Whisper, Piper and Kokoro beside ONNX Runtime: python benchmarks/speech.py [CASE ...].

Whisper encodes 30 seconds and decodes 32 tokens; the voices say one sentence. Both engines get NumPy feeds.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from samples import encoder_decoders, voices

from sardonyx import _bench
from sardonyx.testing import get_target

Load = Callable[[Path], Any]
TOKENS = 32


def whisper(load: Load) -> Callable[[], object]:
    encoder, decoder = map(load, encoder_decoders.model_paths("whisper-tiny"))
    feeds = {"input_features": np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32)}

    def transcribe() -> object:
        hidden = encoder.run(feeds)["last_hidden_state"]
        return list(itertools.islice(encoder_decoders.greedy(decoder.run, "whisper-tiny", hidden), TOKENS))

    return transcribe


def piper(load: Load) -> Callable[[], object]:
    model, feeds = load(voices.piper_path()), voices.piper_feeds(voices.PHONEMES[2])
    return lambda: model.run(feeds)


def kokoro(load: Load) -> Callable[[], object]:
    model, feeds = load(voices.kokoro_path()), voices.kokoro_feeds(voices.PHONEMES[2])
    return lambda: model.run(feeds)


CASES = {case.__name__: case for case in (whisper, piper, kokoro)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=20.0, help="for each case")
    arguments = parser.parse_args()
    print(f"{'case':10}{'sardonyx ms':>13}{'onnxruntime ms':>16}{'speed':>8}{'turns':>7}")
    for name in arguments.cases:
        jobs = [
            CASES[name](lambda path, target=target: target.load(path, arguments.threads))
            for target in map(get_target, ("cpu", "onnxruntime"))
        ]
        for job in jobs:
            job()
        times: list[list[float]] = [[] for _ in jobs]
        end = time.perf_counter() + arguments.seconds
        while len(times[0]) < 3 or time.perf_counter() < end:
            for job, own in zip(jobs, times, strict=True):
                _bench._wait_until_idle()
                start = time.perf_counter()
                job()
                own.append(time.perf_counter() - start)
        ours, peer = map(statistics.median, times)
        print(
            f"{name:10}{ours * 1e3:13.1f}{peer * 1e3:16.1f}{peer / ours:7.2f}x{len(times[0]):7}", flush=True
        )


if __name__ == "__main__":
    main()
