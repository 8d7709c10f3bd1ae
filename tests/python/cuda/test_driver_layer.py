"""The layer over NVIDIA's driver and libraries, with stand-ins for the calls that need a GPU."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support.fresh_process import run_python

import sardonyx as sx

TOOLKIT = Path(
    os.environ.get("CUDA_HOME") or Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").parents[1]
)
WHY_NOT = "print(next(target for target in sx.targets() if target.name == 'cuda'))"


@pytest.fixture(scope="module")
def build(nvrtc, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand_ins")

    def build_stand_in(name, file, *options):
        source = Path(__file__).parent / "stand_ins" / f"{name}.cpp"
        command = [
            "c++",
            "-std=c++20",
            "-shared",
            "-fPIC",
            f"-I{TOOLKIT}/include",
            source,
            "-o",
            folder / file,
        ]
        subprocess.run([*command, *options], check=True)
        return str(folder / file)

    if not (TOOLKIT / "include/cuda.h").exists():
        pytest.skip("the stand-ins need the CUDA toolkit's headers")
    return build_stand_in


@pytest.fixture(scope="module")
def with_driver(build):
    """Runs code with the stand-in loaded as `driver`. Only NVRTC and the given libraries are found."""
    path = build("driver", "libcuda.so.1", "-Wl,-soname,libcuda.so.1")

    def run(*code, libraries=None, **environment):
        setup = f"""
import ctypes, sardonyx._cuda as finder
driver = ctypes.CDLL({path!r})
driver.allocated_bytes.restype = ctypes.c_size_t
count = lambda name: ctypes.c_int.in_dll(driver, name).value
libraries = {libraries or {}} | dict(nvrtc=finder.find_library("nvrtc"))
finder.find_library = lambda name: libraries.get(name, "".join(f"/lib{{name}}.so.{{n}}" for n in range(20)))
"""
        return run_python("\n".join([setup, *code]), **environment)

    return run


def test_importing_opens_nothing():
    maps = run_python("import sys; print(open('/proc/self/maps').read(), *sys.modules)")
    assert not [name for name in ("libcuda", "nvrtc", "cublas", "cudnn", "pathfinder") if name in maps]


def test_an_unavailable_target_says_what_to_do():
    info = next(target for target in sx.targets() if target.name == "cuda")
    if info.available:
        pytest.skip("there is a GPU")
    assert "install" in info.detail or "nvidia-smi" in info.detail
    with pytest.raises(sx.TargetError) as raised:
        sx.ops.Relu([1.0], target="cuda")
    assert info.detail in str(raised.value)


def test_every_function_that_we_import_is_in_the_driver(nvrtc):
    stub = TOOLKIT / "lib64/stubs/libcuda.so"
    if not stub.exists():
        pytest.skip("the toolkit has no stub of the driver")
    assert "failed to start" in run_python(f"import ctypes; ctypes.CDLL({str(stub)!r})\n{WHY_NOT}")


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"DEVICES": 0}, "available=False.*finds no GPU"),
        ({"VERSION": 11080}, "available=False.*got one for CUDA 11.8: update"),
        ({"ARCHITECTURE": 35}, "available=False.*or later, got sm_35"),
        ({}, r"available=True.*cuda:1 is Stand-in \(sm_90, 1024 MiB\).*no cuBLASLt; no cuDNN.*pip install"),
    ],
)
def test_what_is_missing_is_named(with_driver, environment, expected):
    pytest.LineMatcher(with_driver(WHY_NOT, **environment).splitlines()).re_match_lines([f".*{expected}"])


def test_missing_nvrtc_is_named(with_driver):
    detail = with_driver("del libraries['nvrtc']", WHY_NOT)
    assert "cannot load libnvrtc" in detail and "sardonyx[cuda]" in detail


@pytest.mark.parametrize("architecture", [80, 990], ids=["cubin", "ptx-for-a-newer-gpu"])
def test_a_run_waits_once_and_leaves_no_context(with_driver, architecture):
    code = """
source, feeds = CASES["reduce-stretches"].build()
model = sx.load(source, target="cuda:1")
model.run(feeds)
before = count("launches"), count("synchronizations")
result = model.run(feeds, as_tensors=True)["y"]
print(result.target, count("launches") - before[0], count("synchronizations") - before[1])
print(driver.current_contexts())
"""
    assert with_driver(code, ARCHITECTURE=architecture).split() == ["cuda:1", "2", "1", "0"]


def test_devices_memory_and_dlpack(with_driver):
    code = """
import pytest, sardonyx.backend
assert sardonyx.backend.supports_device("CUDA:1") and not sardonyx.backend.supports_device("CUDA:2")
with pytest.raises(sx.TargetError, match="from cuda:0 to cuda:1, got cuda:2"):
    sx.Tensor([1]).to("cuda:2")
x = np.arange(1_500_001, dtype=np.float32)
assert (sx.Tensor(x).to("cuda").to("cuda:1").to("cpu").numpy() == x).all()
with pytest.raises(sx.OutOfMemoryError, match="cuda:0 is out of memory"):
    sx.Tensor(np.zeros(50_000_000, np.uint8)).to("cuda")

class Producer:
    tensor = sx.Tensor(x).to("cuda")
    __dlpack_device__ = tensor.__dlpack_device__
    def __dlpack__(self, stream=-1, **options):
        assert stream == 1
        return self.tensor.__dlpack__(stream=stream, **options)

allocated, waits = driver.allocated_bytes(), count("synchronizations")
borrowed = sx.Tensor(Producer())
for stream in (None, -1, 1):
    borrowed.__dlpack__(stream=stream)
assert (borrowed.target, driver.allocated_bytes(), count("synchronizations")) == ("cuda:0", allocated, waits)
borrowed.__dlpack__(stream=0x7000)
assert count("synchronizations") > waits
"""
    with_driver(code, FREE_BYTES=40_000_000)


@pytest.mark.parametrize(
    ("library", "case", "call"),
    [
        ("cublasLt", "matmul-library", "matmul 1 0, 1 of 90x100, 1 of 100x120, 1 of 90x120"),
        ("cudnn", "conv-library", "convolution 1 gives 2x32x12x12"),
    ],
)
def test_the_real_library_takes_our_descriptors(build, with_driver, library, case, call):
    real = min((TOOLKIT / "lib64").glob(f"lib{library}.so.*"), default=None)
    if not real or not (TOOLKIT / f"include/{library}.h").exists():
        pytest.skip(f"the toolkit has no {library}")
    front = build(library, f"{real.name}.front", "-Wl,--no-as-needed", real, f"-Wl,-rpath,{real.parent}")
    code = f"""
source, feeds = CASES[{case!r}].build()
sx.load(source, target="cuda").run(feeds)
import os; os.environ["DECLINE"] = "1"
before = count("launches")
sx.load(source, target="cuda:1").run(feeds)
print("own kernels:", count("launches") > before)
"""
    assert with_driver(code, libraries={library: front}).splitlines() == [call, "own kernels: True"]
