"""Counts what a run asks of a GPU, on the simulator: launches, waits, bytes and memory. It measures no speed.

    python benchmarks/launches.py            # every row
    python benchmarks/launches.py decoder    # or those with this in their name

Each row has a process of its own. Whole models are only counted: their kernels are neither compiled nor run.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from threading import Barrier
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from samples import catalog, fused_llama

import sardonyx as sx

Row = dict[str, float]
take_counts = sx._core.take_simulator_counts

# Llama 3.2 1B's layers, but for their number and the vocabulary.
LLAMA = fused_llama.Sizes(layers=4, width=2048, hidden=8192, heads=32, groups=8, head=64, vocabulary=1024)
CONTEXT = 512


def of_last_run(run: Callable[[], Any]) -> Row:
    for _ in range(4):
        take_counts()
        run()
    counts = take_counts()
    return {
        name: counts[name] for name in ("graph_launches", "kernels_in_graphs", "launches", "updates", "waits")
    }


def load(name: str, batch: int) -> tuple[sx.Model, dict[str, Any]]:
    case = catalog.CASES[name]
    model = sx.load(catalog.model_path(case.model), target="cuda-sim", precision="float16")
    return model, {name: sx.Tensor(x.repeat(batch, 0)).to("cuda-sim") for name, x in case.feeds().items()}


def network(name: str) -> Row:
    model, feeds = load(name, 1)
    return of_last_run(lambda: model.run(feeds, as_tensors=True))


def decoder(four_bits: bool) -> Row:
    def steps(sizes: fused_llama.Sizes) -> Row:
        model = sx.load(fused_llama.with_random_weights(sizes, np.float16, four_bits), target="cuda-sim")
        past = None

        def step(tokens: int = 1) -> None:
            nonlocal past
            past = model.run(
                fused_llama.feeds_for(sizes, np.ones((1, tokens), np.int64), past, np.float16),
                as_tensors=True,
            )

        step(CONTEXT)
        return of_last_run(step)

    row, shallow = steps(LLAMA), steps(replace(LLAMA, layers=1))
    return row | {
        "kernels_a_layer": (row["kernels_in_graphs"] - shallow["kernels_in_graphs"]) / (LLAMA.layers - 1)
    }


def traffic(dtype: Any) -> Row:
    """One row by a matrix of 4-bit codes, with a scale and a zero point for each 32."""
    size, random = 2048, np.random.default_rng(0)
    blocks = (size, size // 32)
    arrays = {
        "codes": random.integers(0, 256, (*blocks, 16), np.uint8),
        "scales": np.ones(blocks, dtype),
        "zeros": random.integers(0, 256, (size, blocks[1] // 2), np.uint8),
    }
    form: dict[str, Any] = {"K": size, "N": size, "bits": 4, "block_size": 32, "domain": "com.microsoft"}
    floats = TensorProto.FLOAT if dtype == np.float32 else TensorProto.FLOAT16
    graph = helper.make_graph(
        [helper.make_node("MatMulNBits", ["x", *arrays], ["y"], **form)],
        "product",
        [helper.make_tensor_value_info("x", floats, [1, size])],
        [helper.make_tensor_value_info("y", floats, [1, size])],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    sx.load(helper.make_model(graph, opset_imports=opsets), target="cuda-sim")(np.ones((1, size), dtype))
    return {"bytes_a_weight": round(take_counts()["traffic"] / size**2, 3)}


def memory(runs: int) -> Row:
    """In MB. A run's own memory is its arena and its result."""
    model, feeds = load("bert-1x128", 32)
    model.run(feeds, as_tensors=True)
    with_one_arena = take_counts()["memory"]
    model.trim()
    weights = take_counts()["memory"]
    together = Barrier(runs)

    def work(_: int) -> None:
        together.wait()
        for _ in range(200):
            model.run(feeds, as_tensors=True)

    with ThreadPoolExecutor(runs) as pool:
        list(pool.map(work, range(runs)))
    sizes = {"weights": weights, "one_run": with_one_arena - weights, "peak": take_counts()["peak_memory"]}
    arenas = round((sizes["peak"] - weights) / sizes["one_run"], 2)
    return {name: round(size / 1e6) for name, size in sizes.items()} | {"arenas": arenas}


ROWS: dict[str, Callable[[], Row]] = {
    "ResNet-50, float16": partial(network, "resnet50"),
    "BERT-base, float16": partial(network, "bert-1x128"),
    "decoder step, float16": partial(decoder, False),
    "decoder step, 4 bits": partial(decoder, True),
    "traffic, 4 bits with float16 scales": partial(traffic, np.float16),
    "traffic, 4 bits with float32 scales": partial(traffic, np.float32),
    **{f"memory, BERT-base at batch 32, {runs} at once": partial(memory, runs) for runs in (1, 2, 8)},
}


def main(wanted: list[str]) -> None:
    if wanted[:1] == ["--row"]:
        print(json.dumps(ROWS[wanted[1]]()))
        return
    for name in ROWS:
        if not wanted or any(word in name for word in wanted):
            environment = os.environ | {"SARDONYX_SIM_DRY": "" if name.startswith("traffic") else "1"}
            command = [sys.executable, __file__, "--row", name]
            row = json.loads(
                subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
            )
            print(
                f"{name}: " + ", ".join(f"{key.replace('_', ' ')} {value:g}" for key, value in row.items()),
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
