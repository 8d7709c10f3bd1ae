"""Proves and times the CUDA target in half an hour on a borrowed GPU, with no network and no build there.

    python benchmarks/gpu.py --pack kit --python python3.12    # beforehand, on any machine with the toolkit
    python benchmarks/gpu.py --kit kit --out results           # there; it ends with the command that goes on
    python benchmarks/gpu.py --rehearse                        # every stage, on the simulator, at small sizes

The most telling stages come first. Each has a process and a time limit of its own, so one that crashes or
hangs costs only itself. A command leaves one archive, which is rewritten after every stage.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Of our dependencies, those that a machine made for PyTorch may lack. They are pure Python.
CARRIED = ["tomlkit"]
LEAST_SECONDS = 20


@dataclass(frozen=True)
class Stage:
    command: list[str]
    seconds: int  # at most; all of them come to 28 minutes
    rehearsed: list[str]  # the same at a small size
    is_packed: bool = False  # whether its kernels are compiled beforehand


def stages(target: str, jobs: int) -> dict[str, Stage]:
    sardonyx = [sys.executable, "-m", "sardonyx"]
    pytest = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-rfE",
        "-p",
        "no:cacheprovider",
        "--targets",
        target,
        "--require-targets",
    ]

    def timing(seconds: int, *arguments: str, is_packed: bool = True) -> Stage:
        command = [sys.executable, "benchmarks/gpu_timings.py", "--target", target, *arguments]
        return Stage(command, seconds, [*command, "--small"], is_packed)

    def narrowed(command: list[str], seconds: int, pattern: str, is_packed: bool = False) -> Stage:
        return Stage(command, seconds, [*command, "-k", pattern], is_packed)

    def tests(seconds: int, pattern: str, *paths: str, is_packed: bool = False) -> Stage:
        return narrowed([*pytest, "-n", str(jobs), "--heavy", *paths], seconds, pattern, is_packed)

    def sanitized(tool: str) -> Stage:
        kernels = [*pytest, "tests/python/cuda/test_kernels.py", "-k"]
        sanitizer = ["compute-sanitizer", "--error-exitcode", "9", "--tool", tool]
        return Stage([*sanitizer, *kernels, "forward"], 100, [*kernels, "forward and transpose-fused"])

    check = [*sardonyx, "run", "--target", target]
    conformance = [*sardonyx, "conformance", "--target", target, "--jobs", str(jobs)]
    cuda = [f"tests/python/cuda/test_{name}.py" for name in ("kernels", "libraries", "replay", "runtime")]
    operators = ["tests/python/ops", "tests/python/tensors", "tests/python/testing/test_export.py"]
    # The first needs skl2onnx, and the second is the last stage.
    operators += [f"--ignore=tests/python/ops/test_{name}.py" for name in ("scikit_learn", "matrix")]
    return {
        "machine": Stage([*sardonyx, "targets"], 30, [*sardonyx, "targets"]),
        "self-check": Stage(check, 60, check, is_packed=True),
        "resnet": timing(60, "resnet"),
        "bert": timing(60, "bert"),
        "decoder-4-bit": timing(60, "decoder", "--bits", "4"),
        "bandwidth": timing(60, "bandwidth"),
        "kernels": tests(120, "forward and vectors", *cuda, is_packed=True),
        "conformance": narrowed(conformance, 180, "test_relu"),
        "decoder-16-bit": timing(90, "decoder", "--bits", "16"),
        "memcheck": sanitized("memcheck"),
        "racecheck": sanitized("racecheck"),
        "operators": tests(150, "test_argwhere", *operators),
        "resnet-32": timing(110, "resnet", "--batch", "32", "--compiled"),
        "bert-32": timing(110, "bert", "--batch", "32", "--compiled"),
        "resnet-compiled": timing(90, "resnet", "--compiled", is_packed=False),
        "bert-compiled": timing(90, "bert", "--compiled", is_packed=False),
        "matrix": narrowed([*conformance, "--matrix"], 180, "^Relu"),
    }


def run(command: list[str], seconds: float, log: Path, environment: dict[str, str]) -> str:
    """The verdict."""
    with log.open("w") as file:
        print(*command, file=file, flush=True)
        try:
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=file, stderr=subprocess.STDOUT, process_group=0
            )
        except FileNotFoundError:
            return f"needs {command[0]} on the PATH"
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return (
        "passed"
        if status == 0
        else f"crashed with {signal.Signals(-status).name}"
        if status < 0
        else "failed"
    )


def environment_with(kit: Path | None, work: Path) -> dict[str, str]:
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    if kit:
        install = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-index",
            "--no-deps",
            "--no-compile",
        ]
        subprocess.run([*install, "--target", work / "site", *kit.glob("*.whl")], check=True)
        with tarfile.open(kit / "kernels.tar.gz") as kernels:
            kernels.extractall(work, filter="tar")
        paths = [str(work / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment |= {"PYTHONPATH": os.pathsep.join(paths), "SARDONYX_CACHE_DIR": str(work)}
    return environment


def pack(kit: Path, python: str, architecture: int, work: Path) -> None:
    """The wheels, and the cubins that a dry run of the early stages compiles. Its results are all wrong."""
    pip = [python, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", str(kit)]
    subprocess.run([*pip, str(ROOT), *CARRIED], check=True)
    dry = os.environ | {"SARDONYX_SIM_DRY": f"sm_{architecture}", "SARDONYX_CACHE_DIR": str(work)}
    for name, stage in stages("cuda-sim", os.cpu_count() or 1).items():
        if stage.is_packed:
            run([word for word in stage.command if word != "--compiled"], 600, work / "log", dry)
            print(f"{name}: {len(list(work.glob('kernels/*')))} kernels so far", flush=True)
    with tarfile.open(kit / "kernels.tar.gz", "w:gz") as kernels:
        kernels.add(work / "kernels", "kernels")
    print(f"{kit}: {sum(file.stat().st_size for file in kit.iterdir()) / 2**20:.1f} MiB")


def prove(chosen: dict[str, Stage], options: argparse.Namespace, work: Path) -> bool:
    deadline = time.monotonic() + 60 * options.minutes
    environment = environment_with(options.kit, work)
    logs, archive = work / "results", options.out / f"gpu-from-{next(iter(chosen))}.tar.gz"
    logs.mkdir()
    options.out.mkdir(parents=True, exist_ok=True)
    summary: dict[str, dict[str, object]] = {}
    for name, stage in chosen.items():
        start = time.monotonic()
        # A stage that would be cut short waits for the next command, unless it is the first.
        if summary and deadline - start < (LEAST_SECONDS if options.rehearse else stage.seconds):
            break
        seconds = deadline - start if options.rehearse else min(deadline - start, stage.seconds)
        verdict = run(
            stage.rehearsed if options.rehearse else stage.command, seconds, logs / f"{name}.log", environment
        )
        summary[name] = {"verdict": verdict, "seconds": round(time.monotonic() - start)}
        print(f"{name}: {verdict} in {summary[name]['seconds']} s", flush=True)
        (logs / "summary.json").write_text(json.dumps(summary, indent=1))
        with tarfile.open(work / "archive", "w:gz") as whole:
            whole.add(logs, "results")
        archive.write_bytes((work / "archive").read_bytes())
    print(f"The logs are in {archive}.")
    if left := [name for name in chosen if name not in summary]:
        print("Go on with the same options, and these stages:", *left)
    return all(entry["verdict"] == "passed" for entry in summary.values()) and not (left and options.rehearse)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stages", nargs="*", help="default: all, in their order")
    parser.add_argument("--kit", type=Path, help="what --pack made; default: the installed package")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu", help="the folder for the archive")
    parser.add_argument("--minutes", type=float, default=9.5, help="the deadline of this command")
    parser.add_argument("--target", help="default: cuda, or cuda-sim in a rehearsal")
    parser.add_argument(
        "--jobs", type=int, default=min(8, os.cpu_count() or 1), help="processes that share the GPU"
    )
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument(
        "--pack", type=Path, metavar="KIT", help="build the wheel and the cubins into this folder"
    )
    parser.add_argument(
        "--python", default=sys.executable, help="for --pack: one of the GPU machine's version"
    )
    parser.add_argument(
        "--architecture", type=int, default=90, help="for --pack: the GPU's, such as 90 for an H100"
    )
    options = parser.parse_args()
    known = stages(options.target or ("cuda-sim" if options.rehearse else "cuda"), options.jobs)
    if unknown := [name for name in options.stages if name not in known]:
        parser.error(f"the stages are {', '.join(known)}; got {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as work:
        if options.pack:
            pack(options.pack, options.python, options.architecture, Path(work))
            return 0
        return 0 if prove({name: known[name] for name in options.stages or known}, options, Path(work)) else 1


if __name__ == "__main__":
    sys.exit(main())
