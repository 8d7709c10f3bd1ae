"""Quantized models beside ONNX Runtime on the same files: python benchmarks/quantized.py [CASE:VARIANT ...].

One rounding that falls the other way changes all that follows it, so errors of a few percent occur.
"""

import argparse

from samples import catalog, variants

from sardonyx import _bench

CASES = [
    "minilm-1x16:int8",
    "minilm-1x128:int8",
    "minilm-16x64:int8",
    "minilm-1x128:int4",
    "minilm-1x128:int4-exact",
    "resnet18:qdq",
    "resnet18:qlinear",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="CASE:VARIANT")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3.0, help="for each engine on each case")
    arguments = parser.parse_args()
    engines = [_bench.Engine("cpu"), _bench.Engine("onnxruntime")]
    print(f"{'case':26}{'sardonyx ms':>13}{'onnxruntime ms':>16}{'speed':>8}{'error':>8}")
    for name in arguments.cases:
        case, _, variant = name.partition(":")
        path = variants.model_path(catalog.CASES[case].model, variant)
        feeds = catalog.CASES[case].feeds()
        ours, peer = _bench.compare(str(path), feeds, engines, arguments.threads, arguments.seconds)
        speed = peer.median_ms / ours.median_ms
        print(
            f"{name:26}{ours.median_ms:13.2f}{peer.median_ms:16.2f}{speed:7.2f}x{peer.error:8.0e}", flush=True
        )


if __name__ == "__main__":
    main()
