"""Quantized models beside the peers on the same files: python benchmarks/quantized.py [CASE:VARIANT ...].

One rounding that falls the other way changes all that follows it, so errors of a few percent occur.
"""

import argparse

from samples import catalog, variants

from sardonyx import _bench

CASES = [
    "resnet50:qdq-signed",
    "mobilenet_v2:qdq-signed",
    "minilm-1x128:int8",
    "bert-1x128:int8",
    "resnet50:qdq",
    "mobilenet_v2:qdq",
    "efficientnet_b0:qdq",
    "resnet18:qdq",
    "resnet18:qlinear",
    "minilm-1x16:int8",
    "minilm-16x64:int8",
    "minilm-1x128:int4",
    "minilm-1x128:int4-exact",
]
# OpenVINO has no QLinearConv.
ONLY_ONNX_RUNTIME = ("qlinear",)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="CASE:VARIANT")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3.0, help="for each engine on each case")
    arguments = parser.parse_args()
    print(f"{'case':26}{'engine':14}{'ms':>9}{'our speed':>11}{'peak MB':>9}{'error':>8}")
    for name in arguments.cases:
        case, _, variant = name.partition(":")
        path = variants.model_path(catalog.CASES[case].model, variant)
        peers = ["onnxruntime"] if variant in ONLY_ONNX_RUNTIME else ["onnxruntime", "openvino"]
        engines = [*map(_bench.Engine, ["cpu", *peers])]
        results = _bench.compare(
            str(path), catalog.CASES[case].feeds(), engines, arguments.threads, arguments.seconds
        )
        for row in results:
            speed = row.median_ms / results[0].median_ms
            print(
                f"{name:26}{row.engine:14}{row.median_ms:9.2f}{speed:10.2f}x{row.peak_memory_mb:9.0f}"
                f"{row.error:8.0e}",
                flush=True,
            )


if __name__ == "__main__":
    main()
