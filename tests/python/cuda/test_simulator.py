"""The simulator catches faults that a GPU might hide. Each is planted in a real kernel."""

import shutil
from pathlib import Path

import pytest
from support.fresh_process import run_python

import sardonyx as sx

KERNELS = Path(__file__).parents[3] / "cpp/targets/cuda/kernels"
RUN_BOTH_ORDERS = """
import os
source, feeds = CASES[os.environ["CASE"]].build()
for order in ("forward", "reverse"):
    os.environ["SARDONYX_SIM_ORDER"] = order
    try:
        got = sx.load(source, target="cuda-sim").run(feeds)["y"]
        print("right" if np.allclose(got, sx.load(source).run(feeds)["y"], atol=1e-3) else "wrong answer")
    except sx.TargetError as error:
        print(error)
"""

pytestmark = pytest.mark.targets("cuda-sim")


@pytest.mark.parametrize(
    ("case", "file", "sound", "faulty", "symptom"),
    [
        ("transpose", "map.cu", "__syncthreads();", "", "wrong answer"),
        ("matmul-tiles", "tiles.cuh", "    __syncthreads();\n  }\n}", "  }\n}", "wrong answer"),
        (
            "transpose",
            "map.cu",
            "__syncthreads();",
            "if (down > 0) __syncthreads();",
            "parted from its block",
        ),
        ("map-math", "map.cu", "position < Index(count)", "position <= Index(count)", "outside its"),
        (
            "topk-short-rows",
            "sort.cu",
            "if (place < kept)",
            "if (place <= kept)",
            "wrote outside its outputs",
        ),
        ("transpose", "map.cu", "[kTransposeTile][", "[kTransposeTile - 1][", "outside an array at .*map.cu"),
        ("attention-decoding", "decoding.cu", "last) == last;", "last) == 0;", "wrong answer"),
        ("map-packed", "map.cu", "out.write(position, 0)", "out.write(position + 1, 0)", "misaligned"),
    ],
    ids=[
        "barrier",
        "second-barrier",
        "divergence",
        "overrun",
        "scratch-overrun",
        "shared-overrun",
        "early-merge",
        "alignment",
    ],
)
def test_a_planted_fault_is_caught(target, case, file, sound, faulty, symptom, tmp_path):
    source = (KERNELS / file).read_text()
    assert source.count(sound) == 1
    (tmp_path / file).write_text(source.replace(sound, faulty))
    output = run_python(
        RUN_BOTH_ORDERS, CASE=case, SARDONYX_CUDA_KERNELS=tmp_path, SARDONYX_CACHE_DIR=tmp_path
    )
    pytest.LineMatcher(output.splitlines()).re_match_lines([f".*{symptom}"])


def test_the_same_run_is_right_without_a_fault(target, tmp_path):
    shutil.copy(KERNELS / "map.cu", tmp_path)
    assert (
        run_python(RUN_BOTH_ORDERS, CASE="transpose", SARDONYX_CUDA_KERNELS=tmp_path).split() == ["right"] * 2
    )


def test_it_is_never_taken_for_a_gpu(target):
    assert "not a GPU" in next(info.detail for info in sx.targets() if info.name == target)
    tensor = sx.Tensor([1.0]).to(target)
    assert tensor.target == "cuda-sim"
    assert tensor.__dlpack_device__()[0] != 2


def test_a_missing_compiler_is_named(target, monkeypatch):
    monkeypatch.setenv("SARDONYX_SIM_CXX", "no-such-compiler")
    info = next(info for info in sx.targets() if info.name == target)
    assert not info.available
    assert "no-such-compiler" in info.detail
