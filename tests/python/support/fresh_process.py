"""Runs Python in a process of its own, for what the engine sets up once: libraries, devices and kernels."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

PREAMBLE = "import numpy as np, sardonyx as sx\nfrom support.cuda_cases import CASES\n"


def start_python(code, **environment):
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, "-c", PREAMBLE + textwrap.dedent(code)],
        env=os.environ | {name: str(value) for name, value in environment.items()} | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output


def run_python(code, **environment):
    """What it prints. It must succeed."""
    return output_of(start_python(code, **environment))
