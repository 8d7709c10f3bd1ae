"""Text generation with SmolLM2-135M: python benchmarks/decoding.py [MODE].

peers     a prompt and a token at 4 bits, beside onnxruntime-genai and llama.cpp
length    a token's time against the length of the cache
capacity  a token's time against the room that is asked for, beside the same peers
files     each kind of export through `Model.run`, beside ONNX Runtime

The peers need `pip install onnxruntime-genai gguf` and `pip install --no-binary llama-cpp-python
llama-cpp-python`, which builds llama.cpp for this processor.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Iterator, Mapping
from typing import Any

import generators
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


def random_prompt(length: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(1000, 20000, length).tolist()


def steps(arguments: argparse.Namespace) -> int:
    return arguments.turns * (WARM_UP + TURN)


def prompt_length(arguments: argparse.Namespace) -> int:
    """So that the context is reached half-way through the timing."""
    return max(arguments.context - steps(arguments) // 2, 1)


def seconds_of(tokens: Iterator[Any]) -> float:
    start = time.perf_counter()
    next(tokens)
    return time.perf_counter() - start


def token_times(streams: Mapping[Any, Iterator[Any]], turns: int) -> dict[Any, float]:
    """The median milliseconds of each stream's tokens, which are taken in turns."""
    times: dict[Any, list[float]] = {name: [] for name in streams}
    for _ in range(turns):
        for name, tokens in streams.items():
            times[name] += [seconds_of(tokens) for _ in range(WARM_UP + TURN)][WARM_UP:]
            _bench._wait_until_idle()
    return {name: statistics.median(each) * 1e3 for name, each in times.items()}


def started(generator: generators.Generator, prompt: list[int], capacity: int) -> Iterator[Any]:
    tokens = generator(prompt, capacity)
    next(tokens)
    return tokens


def peers(arguments: argparse.Namespace) -> None:
    engines = generators.load_all(arguments.threads)
    capacity = arguments.context + 2 * steps(arguments)
    reading: dict[str, list[float]] = {name: [] for name in engines}
    # Each prompt is new, so that no cache is reused. The first is not counted: it packs the weights.
    for seed in range(1, arguments.prompts + 2):
        for name, engine in engines.items():
            reading[name].append(seconds_of(engine(random_prompt(arguments.context, seed), capacity)))
            _bench._wait_until_idle()
    prompts = {name: statistics.median(times[1:]) * 1e3 for name, times in reading.items()}
    prompt = random_prompt(prompt_length(arguments))
    streams = {name: started(engine, prompt, capacity) for name, engine in engines.items()}
    tokens = token_times(streams, arguments.turns)

    print(f"{'engine':30}{'prompt ms':>11}{'tokens/s':>10}{'ms/token':>10}{'tokens/s':>10}")
    for name in engines:
        print(
            f"{name:30}{prompts[name]:11.0f}{arguments.context / prompts[name] * 1e3:10.0f}"
            f"{tokens[name]:10.2f}{1e3 / tokens[name]:10.0f}"
        )
    for job, times in (("prompts", prompts), ("decoding", tokens)):
        ours, best = times.pop("sardonyx"), min(times, key=times.__getitem__)
        print(f"{job}: {times[best] / ours:.2f}x the speed of the best peer, {best}")


def length(arguments: argparse.Namespace) -> None:
    engine, room = generators.sardonyx(arguments.threads), 2 * steps(arguments)
    prompt = random_prompt(arguments.longest - room)
    # Each prompt continues the one before, so the longest is read once.
    counts = [len(prompt) * eighths // 8 for eighths in (1, 2, 4, 6, 8)]
    streams = {count: started(engine, prompt[:count], count + room) for count in [16, *counts]}
    times = token_times(streams, arguments.turns)
    middles = np.array([*times]) + steps(arguments) // 2
    slope, start = np.polyfit(middles, [*times.values()], 1)
    print(f"{'tokens':>8}{'ms/token':>10}{'the line':>10}")
    for middle, milliseconds in zip(middles, times.values(), strict=True):
        print(f"{middle:8}{milliseconds:10.2f}{start + slope * middle:10.2f}")
    print(f"the line: {start:.2f} ms, and {slope * 1000:.2f} ms more for each 1,000 tokens")


def capacity(arguments: argparse.Namespace) -> None:
    engines, prompt = generators.load_all(arguments.threads), random_prompt(prompt_length(arguments))
    least = arguments.context + 2 * steps(arguments)
    capacities = [least, (least + arguments.longest) // 2, arguments.longest]
    streams = {(name, size): started(engines[name], prompt, size) for name in engines for size in capacities}
    times = token_times(streams, arguments.turns)
    print(f"{'ms/token, with room for':30}", *(f"{size:8}" for size in capacities))
    for name in engines:
        print(f"{name:30}", *(f"{times[name, size]:8.2f}" for size in capacities))


def files(arguments: argparse.Namespace) -> None:
    prompt = random_prompt(prompt_length(arguments))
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
            prompt_times[name] = seconds_of(tokens) * 1e3
            next(tokens)
        times = token_times(streams, arguments.turns)
        for name, milliseconds in times.items():
            speed = times[peer_name] / milliseconds
            print(
                f"{variant:12}{name:24}{prompt_times[name]:11.0f}{milliseconds:10.2f}{speed:7.2f}x",
                flush=True,
            )


def main() -> None:
    modes = {mode.__name__: mode for mode in (peers, length, capacity, files)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", nargs="?", choices=modes, default="peers")
    parser.add_argument("--context", type=int, default=512, help="tokens, half-way through the timing")
    parser.add_argument("--longest", type=int, default=8192, help="tokens, for length and capacity")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=16, help=f"of {TURN} tokens")
    parser.add_argument("--prompts", type=int, default=5, help="for peers")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS, help="for files")
    parser.add_argument("--model", choices=decoders.REPOSITORIES, default="smollm2", help="for files")
    arguments = parser.parse_args()
    modes[arguments.mode](arguments)


if __name__ == "__main__":
    main()
