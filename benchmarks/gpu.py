"""Builds Sardonyx on a GPU machine, proves the CUDA target there, and times it beside PyTorch.

    python benchmarks/gpu.py --out results            # every stage
    python benchmarks/gpu.py tests memcheck           # some; the build is made first if there is none

It needs no network. Each stage is stopped after 9.5 minutes, and leaves STAGE.log and perhaps STAGE.json.
"""

import argparse
import copy
import importlib.util
import io
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / "build/gpu/site"
STAGE_SECONDS = 570
ROUNDS = 7
SECONDS_PER_ROUND = 0.05


def commands(options):
    python, target, jobs = sys.executable, options.target, str(options.jobs)
    pytest = [python, "-m", "pytest", "-q", "-rfE", "--targets", target, "--require-targets"]
    conformance = [python, "-m", "sardonyx", "conformance", "--json", "--target", f"cpu,{target}", "-j", jobs]
    sanitizer = ["compute-sanitizer", "--error-exitcode", "9", "--tool"]
    kernel_tests = [*pytest, "tests/python/cuda/test_kernels.py", "-k", "not reverse"]
    install = [python, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--upgrade"]
    timing = [python, __file__, "--target", target, *(["--quick"] if options.quick else []), "--measure"]
    suites = [f"tests/python/{name}" for name in ("ops", "properties", "tensors", "testing/test_export.py")]
    return {
        "build": [
            *install,
            "-v",
            f"--config-settings=build-dir={SITE.parent}/cmake",
            f"--target={SITE}",
            ".",
        ],
        "tests": [*pytest, "-n", jobs, "--heavy", "tests/python/cuda"],
        "operators": [*pytest, "-n", jobs, "--heavy", *suites, "--ignore=tests/python/ops/test_matrix.py"],
        "conformance": conformance,
        "matrix": [*conformance, "--matrix"],
        "memcheck": [*sanitizer, "memcheck", *kernel_tests],
        "racecheck": [*sanitizer, "racecheck", *kernel_tests],
        "bandwidth": [*timing, "bandwidth"],
        "resnet": [*timing, "resnet"],
        "bert": [*timing, "bert"],
    }


def environment():
    variables = os.environ | {"PYTHONUNBUFFERED": "1"}
    variables["PYTHONPATH"] = os.pathsep.join([str(SITE), *filter(None, [os.environ.get("PYTHONPATH")])])
    # PyTorch brings cuDNN's headers, which the toolkit lacks.
    wheels = importlib.util.find_spec("nvidia")
    for folder in wheels.submodule_search_locations if wheels else []:
        if Path(folder, "cudnn/include/cudnn.h").exists():
            variables.setdefault("CUDNN_PATH", str(Path(folder, "cudnn")))
    return variables


def run_stage(name, command, out):
    """Returns whether it passed."""
    start = time.monotonic()
    prints_json = "--json" in command or "--measure" in command
    with (
        open(out / f"{name}.log", "w") as log,
        open(out / f"{name}.json" if prints_json else os.devnull, "w") as data,
    ):
        print(" ".join(command), file=log, flush=True)
        try:
            stdout = data if prints_json else log
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment(), stdout=stdout, stderr=log, process_group=0
            )
            verdict = "failed" if process.wait(STAGE_SECONDS) else "passed"
        except FileNotFoundError:
            verdict = f"needs {command[0]} on the PATH"
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(process.pid, signal.SIGKILL)
            if isinstance(stop, KeyboardInterrupt):
                raise
            verdict = "ran out of time"
        summary = f"{name}: {verdict} in {time.monotonic() - start:.0f} s"
        print(summary, file=log)
    print(summary, flush=True)
    return verdict == "passed"


def race(contestants, synchronize):
    """Median microseconds per call, in interleaved rounds. Every call waits for its result, as ours do."""

    def once(call, repeats):
        start = time.perf_counter()
        for _ in range(repeats):
            call()
            synchronize()
        return (time.perf_counter() - start) / repeats

    for call in contestants.values():
        once(call, 3)
    repeats = {name: max(1, int(SECONDS_PER_ROUND / once(call, 1))) for name, call in contestants.items()}
    rounds = [{name: once(call, repeats[name]) for name, call in contestants.items()} for _ in range(ROUNDS)]
    return {name: round(1e6 * statistics.median(times[name] for times in rounds), 1) for name in contestants}


def compare(name, module, x, target, compiled=False):
    """One row of results for a PyTorch module and its export, with input and output on the device."""
    import torch

    import sardonyx as sx

    exported = io.BytesIO()
    torch.onnx.export(module, (x,), exported, input_names=["x"], opset_version=20, dynamo=False)
    start = time.perf_counter()
    model = sx.load(exported.getvalue(), target=target)
    feeds = {"x": sx.Tensor(x)}
    (ours,) = model.run(feeds, as_tensors=True).values()
    first_result = time.perf_counter() - start

    exact = copy.deepcopy(module).double()(x.double() if x.is_floating_point() else x).double()
    results = {"sardonyx": torch.from_dlpack(ours), "eager": module(x)}
    contestants = {"sardonyx": lambda: model.run(feeds, as_tensors=True), "eager": lambda: module(x)}
    if compiled:
        torch.compiler.reset()
        graphed = torch.compile(module, mode="reduce-overhead", dynamic=False)
        contestants["compiled"] = lambda: graphed(x)
    return {
        "name": name,
        "bytes": x.nbytes + results["eager"].nbytes,
        "first_result_s": round(first_result, 2),
        "error_to_float64": {who: (y.double() - exact).abs().max().item() for who, y in results.items()},
        "microseconds": race(contestants, torch.cuda.synchronize if x.is_cuda else lambda: None),
    }


def measure_bandwidth(target, quick):
    import torch

    import sardonyx as sx

    class Function(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.forward = function

    def casting(dtype):
        return Function(lambda x: x.to(dtype))

    for dtype, other in ((torch.float32, torch.float16), (torch.float16, torch.float32)):
        x = torch.randn(64 if quick else 2**16, 4096, dtype=dtype, device=target)
        wait = torch.cuda.synchronize if x.is_cuda else lambda: None
        copying = race({"copy": x.clone}, wait)["copy"] / (2 * x.nbytes)
        modules = {
            "chain": Function(lambda x: torch.relu(x * 1.5 + 0.5) * x),
            "cast": casting(other),
            "softmax": torch.nn.Softmax(-1),
            "layer norm": torch.nn.LayerNorm(4096).to(x),
        }
        for name, module in modules.items():
            row = compare(f"{name} {dtype}", module.eval(), x, target)
            yield row | {
                "share_of_copy_bandwidth": round(copying * row["bytes"] / row["microseconds"]["sardonyx"], 2)
            }
    mask = x > 1
    contestants = {"sardonyx": lambda: sx.argwhere(mask, target=target), "eager": mask.nonzero}
    equal = torch.equal(torch.from_dlpack(contestants["sardonyx"]()), mask.nonzero())
    yield {"name": "argwhere", "equal": equal, "microseconds": race(contestants, wait)}


def measure_resnet(target, quick):
    import torch
    import torchvision

    module = torchvision.models.resnet50().eval().to(target, torch.float32 if quick else torch.float16)
    module = module.to(memory_format=torch.channels_last)
    for batch in [1] if quick else [1, 32]:
        x = torch.randn(batch, 3, *[32 if quick else 224] * 2).to(module.fc.weight)
        yield compare(f"ResNet-50 batch {batch}", module, x, target, compiled=not quick)


def measure_bert(target, quick):
    import torch
    import transformers

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1 if quick else 12))

        def forward(self, tokens):
            return self.bert(tokens).last_hidden_state

    module = Encoder().eval().to(target, torch.float32 if quick else torch.float16)
    for batch in [1] if quick else [1, 32]:
        tokens = torch.randint(1000, (batch, 128), device=target)
        yield compare(f"BERT-base batch {batch}", module, tokens, target, compiled=not quick)


def measure(name, target, quick):
    """Prints a line of JSON for the machine, and one for each row. Weights are random."""
    import torch

    import sardonyx as sx

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    targets = {info.name: info.detail for info in sx.targets()}
    print(json.dumps({"targets": targets, "torch": torch.__version__}))
    rows = {"bandwidth": measure_bandwidth, "resnet": measure_resnet, "bert": measure_bert}[name]
    with tempfile.TemporaryDirectory() as cold_cache, torch.no_grad():
        os.environ["SARDONYX_CACHE_DIR"] = cold_cache
        for row in rows(target, quick):
            print(json.dumps(row))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stages", nargs="*", help="default: all")
    parser.add_argument("--out", type=Path, default=SITE.parent / "results", help="the folder for results")
    parser.add_argument("--target", default="cuda")
    parser.add_argument(
        "--jobs", type=int, default=min(8, os.cpu_count()), help="processes that share the GPU"
    )
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to try the script itself")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure, options.target, options.quick)

    known = commands(options)
    stages = options.stages or list(known)
    if unknown := [name for name in stages if name not in known]:
        parser.error(f"the stages are {', '.join(known)}; got {', '.join(unknown)}")
    options.out.mkdir(parents=True, exist_ok=True)
    if ("build" in stages or not SITE.exists()) and not run_stage("build", known["build"], options.out):
        return 1
    passed = [run_stage(name, known[name], options.out) for name in stages if name != "build"]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
