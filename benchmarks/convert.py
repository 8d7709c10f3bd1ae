"""`sx.convert` beside ONNX Runtime's own tools: python benchmarks/convert.py [MODEL:TO ...].

Errors are judged in ONNX Runtime, on input that no converter saw. Speed is the source's time over the
file's, both in Sardonyx, taking turns. Converted files are cached; --again makes ours anew, and times that.
"""

import argparse
import functools
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from samples import catalog, decoders, real_data, variants

import sardonyx as sx
from sardonyx.testing import get_target

Feeds = real_data.Feeds
Tool = Callable[[Path, Feeds, Path], None]  # The source, the data that it may see, and the file to write.


def _export_resnet50(path: Path) -> None:
    import timm
    import torch

    module = timm.create_model("resnet50.a1_in1k", pretrained=True)
    catalog._export(module, {"image": torch.zeros(1, 3, 224, 224)}, path, {0: "batch"})


@dataclass(frozen=True)
class Subject:
    path: Callable[[], Path]
    seen: Callable[[], Feeds]
    unseen: Callable[[], Feeds]


SUBJECTS = {
    "minilm": Subject(
        lambda: catalog.model_path("minilm"),
        lambda: real_data.sentences("seen", 16),
        lambda: real_data.sentences("unseen", 8),
    ),
    "resnet50": Subject(
        lambda: variants.cached("resnet50-pretrained", _export_resnet50),
        lambda: real_data.pictures("seen", 3),
        lambda: real_data.pictures("unseen", 2),
    ),
    "smollm2": Subject(
        lambda: decoders.model_path("smollm2"),
        lambda: real_data.prompts("seen", 16),
        lambda: real_data.prompts("unseen", 8),
    ),
}


def _float16(source: Path, _: Feeds, path: Path) -> None:
    variants._float16(source, path)


def _four_bits(source: Path, _: Feeds, path: Path) -> None:
    variants.four_bits(source, path)


def _dynamic(source: Path, _: Feeds, path: Path, **options: Any) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(source, path, **options)


def _static(source: Path, data: Feeds, path: Path, method: str = "", weights: str = "QUInt8") -> None:
    """Without a method, with the tool's defaults. Otherwise per channel, in a form that cannot saturate."""
    from onnxruntime import quantization

    class Reader:
        get_next = functools.partial(next, iter(data), None)

    options = method and {
        "per_channel": True,
        "calibrate_method": quantization.CalibrationMethod[method],
        "activation_type": quantization.QuantType.QUInt8,
        "weight_type": quantization.QuantType[weights],
        "reduce_range": weights == "QInt8",
    }
    quantization.quantize_static(source, path, Reader(), **(options or {}))


def _genai_builder(_: Path, __: Feeds, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        import huggingface_hub

        weights = huggingface_hub.snapshot_download(
            decoders.REPOSITORIES["smollm2"], allow_patterns=["*.json", "*.txt", "model.safetensors"]
        )
        options = ["-i", weights, "-o", folder, "-c", folder, "-p", "int4", "-e", "cpu"]
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *options]
        subprocess.run([*command, "--extra_options", "hf_token=false"], check=True, stdout=subprocess.DEVNULL)
        path.write_bytes(onnx.load(Path(folder, "model.onnx")).SerializeToString())


# The tolerance, and the tools that do the same job.
CASES: dict[str, tuple[float | None, dict[str, Tool]]] = {
    "minilm:float16": (0.005, {"convert_float_to_float16": _float16}),
    "minilm:int8": (
        0.07,
        {
            "quantize_dynamic": _dynamic,
            "quantize_dynamic per channel": functools.partial(_dynamic, per_channel=True),
            "quantize_static": _static,
        },
    ),
    "minilm:int4": (0.25, {"MatMulNBitsQuantizer": _four_bits}),
    "resnet50:int8": (
        0.05,
        {
            "quantize_static": _static,
            "quantize_static MinMax": functools.partial(_static, method="MinMax"),
            "quantize_static Percentile": functools.partial(_static, method="Percentile"),
            "quantize_static Percentile 7 bits": functools.partial(
                _static, method="Percentile", weights="QInt8"
            ),
        },
    ),
    "smollm2:int4": (None, {"genai builder": _genai_builder}),
}


def first_outputs(path: Path, data: Feeds, threads: int) -> Iterable[Any]:
    session = get_target("onnxruntime").load(str(path), threads)
    skeleton = sx.load(path)
    for feeds in data:
        yield session.run({value.name: feeds[value.name] for value in skeleton.inputs})[
            skeleton.outputs[0].name
        ]


def relative_error(got: Iterable[Any], want: Sequence[Any]) -> float:
    wrong = sum(
        np.square(ours - theirs).sum(dtype=np.float64) for ours, theirs in zip(got, want, strict=True)
    )
    return float(np.sqrt(wrong / sum(np.square(theirs).sum(dtype=np.float64) for theirs in want)))


def perplexity(outputs: Iterable[Any], data: Feeds) -> float:
    losses = []
    for logits, feeds in zip(outputs, data, strict=True):
        logits, following = logits[0, :-1] - logits[0, :-1].max(1, keepdims=True), feeds["input_ids"][0, 1:]
        losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(following)), following])
    return float(np.exp(np.mean(losses)))


def speed(source: Path, path: Path, feeds: dict[str, Any], threads: int, seconds: float) -> float:
    runs = []
    for model in (sx.load(source, threads=threads), sx.load(path, threads=threads)):
        runs.append(functools.partial(model.run, {value.name: feeds[value.name] for value in model.inputs}))
        runs[-1]()
    ratios, end = [], time.perf_counter() + seconds
    while len(ratios) < 3 or time.perf_counter() < end:
        before, after = (timeit.timeit(run, number=1) for run in runs)
        ratios.append(before / after)
    return statistics.median(ratios)


def files_of(case: str, arguments: argparse.Namespace) -> dict[str, Path]:
    (name, to), (tolerance, tools) = case.split(":"), CASES[case]
    source, seen = SUBJECTS[name].path(), SUBJECTS[name].seen()

    def ours(path: Path) -> None:
        start = time.perf_counter()
        result = sx.convert(source, to, seen, tolerance, threads=arguments.threads)
        result.save(path)
        print(f"{result}\nConverting took {time.perf_counter() - start:.0f} s.", file=sys.stderr)

    if arguments.again:
        (catalog.CACHE / f"{name}-{to}-by-sardonyx.onnx").unlink(missing_ok=True)
    makers = {"sardonyx": ours} | {key: functools.partial(tool, source, seen) for key, tool in tools.items()}
    return {
        key: variants.cached(f"{name}-{to}-by-{key.replace(' ', '-')}", make) for key, make in makers.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="MODEL:TO", help=", ".join(CASES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2.0, help="of timing for each file; 0 for none")
    parser.add_argument("--again", action="store_true")
    parser.add_argument("--no-errors", action="store_true", help="only sizes and speeds")
    arguments = parser.parse_args()
    print(f"{'case':16}{'by':36}{'error':>8}{'perplexity':>12}{'MB':>8}{'size':>7}{'speed':>8}")
    for case in arguments.cases:
        subject = SUBJECTS[case.partition(":")[0]]
        source, unseen, want = subject.path(), subject.unseen(), []
        for tool, path in {"source": source, **files_of(case, arguments)}.items():
            error = score = ratio = ""
            if not arguments.no_errors:
                outputs = list(first_outputs(path, unseen, arguments.threads))
                want = want or outputs
                error = f"{relative_error(outputs, want):.4f}"
                score = f"{perplexity(outputs, unseen):.2f}" if case.startswith("smollm2") else ""
            if arguments.seconds and path != source:
                ratio = f"{speed(source, path, unseen[0], arguments.threads, arguments.seconds):.2f}x"
            size = path.stat().st_size
            sizes = f"{size / 1e6:8.1f}{size / source.stat().st_size:7.3f}"
            print(f"{case:16}{tool:36}{error:>8}{score:>12}{sizes}{ratio:>8}", flush=True)


if __name__ == "__main__":
    main()
