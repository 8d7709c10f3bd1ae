"""Whole models beside ONNX Runtime and OpenVINO: python benchmarks/models.py [CASE ...]."""

import argparse
import dataclasses
import json
import statistics
import sys
from pathlib import Path

from samples import catalog

import sardonyx as sx
from sardonyx import _bench, _core
from sardonyx._files import write_text


def flops_of(path: Path, case: catalog.Case) -> float:
    """Of the model's products, by the usual algorithm: Winograd does fewer, so its share can pass 100%."""
    return sum(row.flops for row in sx.load(path, optimize=False).profile(case.feeds()).rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {', '.join(catalog.CASES)}")
    parser.add_argument("--against", default="onnxruntime,openvino")
    parser.add_argument(
        "--precisions", default="", help="also time ourselves in these, such as bfloat16,float16"
    )
    parser.add_argument(
        "--matmul-precision", choices=["bfloat16"], help="also time ourselves and OpenVINO with it"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--scaling", action="store_true", help="also time ourselves on one thread")
    parser.add_argument("--seconds", type=float, default=3.0, help="for each engine on each case")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - catalog.CASES.keys():
        parser.error(f"there is no case {min(unknown)!r}")

    peers = [_bench.Engine(name) for name in arguments.against.split(",") if name]
    variants = [_bench.Engine("cpu", name) for name in arguments.precisions.split(",") if name]
    if arguments.scaling:
        variants.append(_bench.Engine("cpu", threads=1))
    # Errors are distances from the first, which is exact.
    engines = [_bench.Engine("cpu"), *peers, *variants]
    if rounding := arguments.matmul_precision:
        engines += [_bench.Engine(name, matmul_precision=rounding) for name in ("cpu", "openvino")]
    peak = max(_core.fma_peak(arguments.threads) for _ in range(3))
    print(f"{sx.targets()[0].detail}; FMA peak {peak / 1e9:.0f} GFLOP/s on {arguments.threads} thread(s)")

    report: dict[str, list[_bench.Result]] = {}
    for name in arguments.cases or catalog.CASES:
        case = catalog.CASES[name]
        path = catalog.model_path(case.model)
        results = report[name] = _bench.compare(
            str(path), case.feeds(), engines, arguments.threads, arguments.seconds
        )
        share = flops_of(path, case) / (results[0].median_ms / 1e3) / peak
        print(f"\n{name}: {share:.0%} of the FMA peak\n{_bench.table(results)}", flush=True)

    for index, peer in enumerate(peers, 1):
        ratios = [rows[index].median_ms / rows[0].median_ms for name, rows in report.items() if name != "mlp"]
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"\ngeometric mean of our speed over {peer}'s, without mlp: {mean:.2f}x")
    if arguments.json:
        rows = {name: [dataclasses.asdict(result) for result in results] for name, results in report.items()}
        write_text(arguments.json, json.dumps({"fma_peak": peak, "cases": rows}, indent=1))
    return 0 if all(result.agrees for rows in report.values() for result in rows[: len(peers) + 1]) else 1


if __name__ == "__main__":
    sys.exit(main())
