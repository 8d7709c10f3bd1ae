"""The scripts that count on the simulator and prove on a GPU, as their users run them."""

import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
pytestmark = [pytest.mark.heavy, pytest.mark.targets("cuda-sim")]


def run(script, *arguments):
    return subprocess.run(
        [sys.executable, BENCHMARKS / script, *map(str, arguments)], capture_output=True, text=True
    )


def summary_in(folder):
    (archive,) = folder.iterdir()
    with tarfile.open(archive) as results:
        return {
            name: entry["verdict"]
            for name, entry in json.load(results.extractfile("results/summary.json")).items()
        }


def test_a_rehearsal_leaves_one_archive(target, tmp_path):
    result = run("gpu.py", "--rehearse", "--out", tmp_path, "decoder-4-bit", "racecheck")
    assert result.returncode == 0, result.stdout + result.stderr
    assert summary_in(tmp_path) == {"decoder-4-bit": "passed", "racecheck": "passed"}


def test_a_failed_stage_costs_only_itself(target, tmp_path):
    result = run("gpu.py", "--target", "cuda:99", "--out", tmp_path, "self-check", "machine")
    assert result.returncode == 1
    assert summary_in(tmp_path) == {"self-check": "failed", "machine": "passed"}


def test_the_deadline_ends_a_command_and_names_what_is_left(target, tmp_path):
    result = run("gpu.py", "--rehearse", "--minutes", 0.001, "--out", tmp_path, "self-check", "matrix")
    assert summary_in(tmp_path) == {"self-check": "ran out of time"}
    assert result.stdout.endswith("stages: matrix\n")


@pytest.mark.parametrize(
    ("row", "most"),
    [
        ("ResNet-50", {"graph launches": 1, "launches": 0, "kernels in graphs": 60, "waits": 1}),
        ("BERT-base, float16", {"graph launches": 1, "launches": 0, "kernels in graphs": 95, "waits": 1}),
        ("step, 4 bits", {"graph launches": 1, "launches": 0, "kernels a layer": 12, "waits": 1}),
        ("8 at once", {"arenas": 8.1}),
        ("float32 scales", {"bytes a weight": 0.7}),
    ],
)
def test_counts_stay_within_their_budgets(target, row, most):
    result = run("launches.py", row)
    assert result.returncode == 0, result.stderr
    counts = {name: float(count) for name, count in re.findall(r"(?:: |, )([a-z ]+) ([\d.]+)", result.stdout)}
    assert {name: counts[name] for name in most if counts[name] > most[name]} == {}
