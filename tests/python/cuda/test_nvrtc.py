"""Every kernel that the cases reach compiles for real GPUs, and keeps its values in registers."""

import re

import pytest
from support.cuda_cases import CASES
from support.fresh_process import run_python
from support.text_models import ones, text_model

DUMP_ALL = """
import os
from unittest import mock
reached = set()
for case in CASES.values():
    source, feeds = case.build()
    for bits in ["32"] if reached >= set(case.kernels.split()) else ["32", "64"]:
        with mock.patch.dict(os.environ, case.environment, SARDONYX_CUDA_INDEX_BITS=bits):
            sx.load(source, target="cuda-sim").explain(feeds)
    reached.update(case.kernels.split())
"""
NEWER_THAN_NVRTC = 990  # gives PTX
# The slow paths of tan and its like index a local array.
NEEDS_A_STACK = "// tan float64"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The source of each kernel by its name."""
    folder = tmp_path_factory.mktemp("kernels")
    run_python(DUMP_ALL, SARDONYX_CUDA_DUMP=folder)
    return {path.stem: path.read_text() for path in sorted(folder.iterdir())}


@pytest.mark.targets("cuda-sim")
@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(75, marks=pytest.mark.heavy),
        pytest.param(80, marks=pytest.mark.heavy),
        90,
        pytest.param(120, marks=pytest.mark.heavy),
    ],
)
def test_kernels_compile_without_spills(target, nvrtc, sources, architecture):
    expected = {kernel for case in CASES.values() for kernel in case.kernels.split()} - {"cuBLASLt", "cuDNN"}
    assert {name.partition("_")[0] for name in sources} == expected
    for name, source in sources.items():
        _, log = nvrtc(source, architecture)
        assert "warning" not in log
        report = re.search(
            rf"properties for {name}\n.* (\d+) bytes stack frame, (\d+) bytes spill stores", log
        )
        assert report, log
        assert report[2] == "0", log
        assert report[1] == "0" or NEEDS_A_STACK in source, log


@pytest.mark.targets("cuda-sim")
@pytest.mark.parametrize(
    "kernel", ["Map", "Gather", "ReduceRows", "ReduceColumns", "Scan", "Softmax", "Normalize"]
)
def test_packed_tensors_are_read_16_bytes_at_a_time(target, nvrtc, sources, kernel):
    packed = re.compile(rf"SARDONYX_KERNEL\({kernel}_.*Walk<int, \d, [48], [^>]*Access::Packed")
    source = next(source for source in sources.values() if packed.search(source) and "DType(9)" not in source)
    ptx, _ = nvrtc(source, NEWER_THAN_NVRTC)
    assert re.search(rb"ld\.global(\.nc)?\.(v4\.[bfu]32|v2\.[bfu]64)", ptx)


CONVERSIONS = """
namespace sardonyx::cuda::kernels {
extern "C" __global__ void conversions(float* x) {
  x[0] = widen_element<DType::FORMAT>(narrow_element<DType::FORMAT>(x[0]));
}
}
"""


@pytest.mark.targets("cuda-sim")
@pytest.mark.parametrize(
    ("dtype", "instruction"),
    [
        ("Float16", "cvt.rn.f16.f32"),
        ("BFloat16", "cvt.rn.bf16.f32"),
        ("Float8E4M3FN", "cvt.rn.satfinite.e4m3x2.f32"),
        ("Float8E5M2", "cvt.rn.satfinite.e5m2x2.f32"),
    ],
)
def test_narrow_floats_are_converted_in_hardware(target, nvrtc, sources, dtype, instruction):
    source = next(source for name, source in sources.items() if name.startswith("Map_"))
    ptx, _ = nvrtc(source + CONVERSIONS.replace("FORMAT", dtype), NEWER_THAN_NVRTC)
    body = ptx.decode().partition(".entry conversions")[2].partition("ret;")[0]
    assert instruction in body
    assert not re.search(r"\b(setp|selp)\b", body)


@pytest.mark.targets("cuda-sim")
def test_no_text_of_a_model_enters_the_source(target, tmp_path):
    text = 'telltale */ "\n#error'
    model = text_model("t = Gather(x, i) y = Exp(t)", {"x": ones(3), "i": ones(2).astype("int64")})
    model.graph.name = model.graph.input[0].name = model.graph.node[0].input[0] = text
    for node in model.graph.node:
        node.name = node.doc_string = text
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    run_python(
        f"sx.load({str(tmp_path / 'model.onnx')!r}, target='cuda-sim').prepare()", SARDONYX_CUDA_DUMP=tmp_path
    )
    dumped = [path.read_text() for path in tmp_path.glob("*.cu")]
    assert dumped
    assert not any("telltale" in source for source in dumped)


EVERY_FUNCTION = """
namespace sardonyx::cuda::kernels {
template <int Op, DType D>
void functions(Stored<D>* x) {
  constexpr auto kOp = ScalarOp(Op);
  if constexpr (has_scalar_function(kOp, Format<D>::kIsFloat)) {
    if constexpr (kOp < ScalarOp::Add) x[Op] = compute<kOp, D, D>(x[Op]);
    if constexpr (kOp >= ScalarOp::Add) x[Op] = compute<kOp, D, D>(x[Op], x[Op + 1]);
  }
  if constexpr (kOp < ScalarOp::Select) functions<Op + 1, D>(x);
}
template <int Code>
void dtypes(double* x) {
  constexpr auto kD = DType(Code);
  if constexpr (kD != DType::String && kD != DType::Complex64 && kD != DType::Complex128) {
    if constexpr (sizeof(Stored<kD>) >= 4) functions<0, kD>(reinterpret_cast<Stored<kD>*>(x));
    x[Code] = convert_element<kD, DType::Float64>(convert_element<DType::Float64, kD>(x[Code]));
  }
  if constexpr (Code + 1 < kDTypeCount) dtypes<Code + 1>(x);
}
extern "C" __global__ void everything(double* x) { dtypes<1>(x); }
}
"""


@pytest.mark.targets("cuda-sim")
def test_every_scalar_function_and_format_compiles(target, nvrtc, sources):
    _, log = nvrtc(next(iter(sources.values())) + EVERY_FUNCTION, 90)
    assert "entry function 'everything'" in log
