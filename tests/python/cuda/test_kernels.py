"""Every CUDA kernel against the CPU target, which shares only the scalar functions with them."""

import re
from pathlib import Path

import pytest
from support.cuda_cases import CASES

import sardonyx as sx

KERNELS = Path(__file__).parents[3] / "cpp/targets/cuda/kernels"
MODES = {
    "forward": {},
    "reverse": {"SARDONYX_SIM_ORDER": "reverse"},
    "64-bit": {"SARDONYX_CUDA_INDEX_BITS": "64"},
}


@pytest.mark.targets("cuda", "cuda-sim")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CASES)
def test_kernel(target, name, mode, monkeypatch):
    case = CASES[name]
    for variable, value in (case.environment | MODES[mode]).items():
        monkeypatch.setenv(variable, value)
    # Other data each time, so that what an earlier run left in memory cannot pass for a result.
    source, feeds = case.build(seed=list(MODES).index(mode))
    model = sx.load(source, target=target)
    got = model.run(feeds)
    for output, want in sx.load(source).run(feeds).items():
        sx.testing.assert_close(got[output], want)
    explanation = model.explain(feeds)
    kernels = ["Multiply"] if mode == "64-bit" and "cuDNN" in case.kernels else case.kernels.split()
    for kernel in kernels:
        assert re.search(rf"\b{kernel}\b", explanation), explanation


def test_the_cases_reach_every_kernel():
    sources = "".join(path.read_text() for path in KERNELS.glob("*.cu"))
    structs = re.findall(r"^struct (\w+) \{\n(.*?)^\};", sources, re.MULTILINE | re.DOTALL)
    kernels = {name for name, body in structs if "void run(" in body}
    reached = {kernel for case in CASES.values() for kernel in case.kernels.split()}
    assert reached == kernels | {"cuBLASLt", "cuDNN"}
