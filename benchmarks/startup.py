"""From `load` to the first result, beside ONNX Runtime: python benchmarks/startup.py [CASE ...]."""

import argparse
import statistics

from samples import catalog

from sardonyx import _bench

ENGINES = [_bench.Engine("cpu"), _bench.Engine("onnxruntime")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {', '.join(catalog.CASES)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--starts", type=int, default=5, help="fresh processes for each engine on each case")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - catalog.CASES.keys():
        parser.error(f"there is no case {min(unknown)!r}")

    print(f"{'medians':16}{'file MB':>9}{'first ms':>10}{'theirs':>8}{'peak MB':>9}{'theirs':>8}")
    for name in arguments.cases or catalog.CASES:
        case = catalog.CASES[name]
        path = catalog.model_path(case.model)
        # One engine at a time, so that each starts with the memory that the other has just given back.
        starts = [
            [_bench.compare(str(path), case.feeds(), [engine], arguments.threads, 0)[0] for engine in ENGINES]
            for _ in range(arguments.starts)
        ]
        engines = list(zip(*starts, strict=True))
        first = [statistics.median(start.first_result_ms for start in each) for each in engines]
        peak = [statistics.median(start.peak_memory_mb for start in each) for each in engines]
        size = path.stat().st_size / 1e6
        print(f"{name:16}{size:9.0f}{first[0]:10.0f}{first[1]:8.0f}{peak[0]:9.0f}{peak[1]:8.0f}", flush=True)


if __name__ == "__main__":
    main()
