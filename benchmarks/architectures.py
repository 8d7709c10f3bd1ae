"""The zoo beside the faster of two peers: python benchmarks/architectures.py ['timm/*net*' ...].

The exports are those of the zoo's tests, and SARDONYX_ZOO_CACHE shares them.
"""

import argparse
import fnmatch
import os
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np
from samples import catalog

import sardonyx as sx
from sardonyx import _bench

PEERS = [_bench.Engine("onnxruntime"), _bench.Engine("openvino")]


def time_model(path: Path, feeds: dict[str, Any], threads: int, seconds: float) -> list[_bench.Result]:
    """Ours first. OpenVINO is left out where it cannot run the model."""
    try:
        return _bench.compare(str(path), feeds, [_bench.Engine("cpu"), *PEERS], threads, seconds)
    except sx.Error as error:
        if not str(error).startswith(str(PEERS[1])):
            raise
        return _bench.compare(str(path), feeds, [_bench.Engine("cpu"), PEERS[0]], threads, seconds)


def main() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "python"))
    from zoo import exports

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["timm/*"], metavar="PATTERN")
    parser.add_argument("--every", type=int, default=1, help="take one model in so many")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.6, help="for each engine on each model")
    arguments = parser.parse_args()
    cache = Path(os.environ.get("SARDONYX_ZOO_CACHE") or catalog.CACHE / "zoo")
    names = [
        f"{source}/{name}" for source in ("timm", "transformers") for name in exports.library(source).names()
    ]
    names = [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.patterns)]

    speeds = {}
    print(f"{'model':44}{'sardonyx ms':>13}{'peer ms':>10}{'speed':>8}  peer")
    for name in names[:: arguments.every]:
        folder, record = exports.exported(cache, name)
        runs = [run for run in record.get("runs", []) if "peer_failure" not in run]
        if not runs:
            continue
        with np.load(folder / runs[-1]["data"]) as data:  # The last is at batch 1.
            feeds = {name: data[name] for name in runs[-1]["feeds"]}
        ours, *peers = time_model(folder / runs[-1]["model"], feeds, arguments.threads, arguments.seconds)
        peer = min(peers, key=lambda result: result.median_ms)
        speeds[name] = peer.median_ms / ours.median_ms
        print(
            f"{name:44}{ours.median_ms:13.3g}{peer.median_ms:10.3g}{speeds[name]:7.2f}x  {peer.engine}",
            flush=True,
        )
    if not speeds:
        parser.error("no model that ONNX Runtime runs has such a name")
    worst = min(speeds, key=speeds.__getitem__)
    print(
        f"{len(speeds)} models: a geometric mean of {statistics.geometric_mean(speeds.values()):.2f}x, "
        f"and {speeds[worst]:.2f}x at the lowest ({worst})"
    )


if __name__ == "__main__":
    main()
