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

    if not (TOOLKIT / "lib64/stubs/libcuda.so").exists():
        pytest.skip("the stand-ins need the CUDA toolkit")
    return build_stand_in


@pytest.fixture(scope="module")
def driver(build, tmp_path_factory):
    """The toolkit's stub, under another name, answers the calls of cuDNN that the stand-in lacks."""
    stub = tmp_path_factory.mktemp("stub") / "libstub.so.1"
    stub.write_bytes(
        (TOOLKIT / "lib64/stubs/libcuda.so").read_bytes().replace(b"libcuda.so.1", b"libstub.so.1")
    )
    return build(
        "driver",
        "libcuda.so.1",
        "-Wl,-soname,libcuda.so.1",
        "-Wl,--no-as-needed",
        stub,
        f"-Wl,-rpath,{stub.parent}",
    )


def front_of(build, driver, library, real, suffix="front"):
    options = ["-O1", "-Wl,--no-as-needed", real, driver, f"-Wl,-rpath,{real.parent}"]
    return build(library, f"{real.name}.{suffix}", *options)


@pytest.fixture(scope="module")
def fronts(build, driver):
    """The real libraries, each behind its stand-in."""
    built = {}
    for library in ("cublasLt", "cudnn"):
        real = min((TOOLKIT / "lib64").glob(f"lib{library}.so.*"), default=None)
        if not real or not (TOOLKIT / f"include/{library}.h").exists():
            pytest.skip(f"the toolkit has no {library}")
        built[library] = front_of(build, driver, library, real)
    return built


@pytest.fixture(scope="module")
def with_driver(driver):
    """Runs code with the stand-in loaded as `driver`. Only NVRTC and the given libraries are found."""

    def run(*code, libraries=None, **environment):
        setup = f"""
import ctypes, sardonyx._cuda as finder
driver = ctypes.CDLL({driver!r})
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
def test_a_run_follows_the_default_stream_waits_once_and_leaves_no_context(with_driver, architecture):
    code = """
source, feeds = CASES["reduce-stretches"].build()
model = sx.load(source, target="cuda:1")
names = "launches", "graph_launches", "synchronizations", "followings"
feeds = {"x": sx.Tensor(feeds["x"]).to("cuda:1")}
for _ in range(3):
    before = [count(name) for name in names]
    result = model.run(feeds, as_tensors=True)["y"]
    print(result.target, *(count(name) - earlier for name, earlier in zip(names, before)))
print(driver.current_contexts())
"""
    runs = ["cuda:1 2 0 1 1", "cuda:1 0 1 1 1", "cuda:1 0 1 1 1"]
    assert with_driver(code, ARCHITECTURE=architecture).splitlines() == [*runs, "0"]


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


# Our kernels do nothing here, so all of each result is the library's work.
PRODUCTS = """
import re, warnings
from support.cuda_cases import case, whole
dense = dict(x=whole(104, 96), w=whole(96, 112), b=whole(112), z=whole(104, 112), v=whole(112, 96))
codes = dict(x=whole(104, 96, dtype=np.int8), w=whole(96, 112, dtype=np.int8))
EXAMPLES = {
    "block": case("", "t = Gemm(x, w, b) u = Add(t, z) r = Relu(u) y = MatMul(r, v)", **dense),
    "turned": case("", "y = Gemm <transA = 1, transB = 1> (x, w)", x=whole(96, 104), w=whole(112, 96)),
    "batches": case("", "y = MatMul(x, w)", x=whole(3, 70, 80), w=whole(3, 80, 90)),
    "bytes": case("", "y = MatMulInteger(x, w)", constants="w", **codes),
}
def what_ran(source, feeds, **options):
    explanation = sx.load(source, target="cuda", **options).explain(feeds)
    return re.findall(r"(?:MatMul|Conv|Attention) \\((.*)\\)", explanation)
def check(name, runs):
    source = EXAMPLES[name].build()[0]
    model, oracle, kept = sx.load(source, target="cuda"), sx.load(source), []
    for seed in range(runs):
        feeds = EXAMPLES[name].build(seed)[1]
        kept.append({key: sx.Tensor(x).to("cuda") for key, x in feeds.items()})
        np.testing.assert_array_equal(model.run(kept[-1])["y"], oracle.run(feeds)["y"])
"""


def test_cublaslt_gets_the_product_that_we_mean_also_in_a_graph(with_driver, fronts):
    code = """
for name in EXAMPLES:
    check(name, 4)
print(count("launches"), count("graph_launches"), *what_ran(*EXAMPLES["block"].build()), sep="|")
"""
    assert (
        with_driver(PRODUCTS, code, libraries=fronts).strip()
        == "0|3|cuBLASLt + bias + residual + ReLU|cuBLASLt"
    )


def test_a_feed_may_turn_misaligned_between_runs(with_driver, fronts):
    code = """
class Shifted:
    def __init__(self, x):
        self.tensor = sx.Tensor(np.roll(np.concatenate([x, x[:1]]), 1)).to("cuda")
        self.__dlpack_device__ = self.tensor.__dlpack_device__
    def __dlpack__(self, **_):
        capsule, unwrap = self.tensor.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
        unwrap.argtypes, unwrap.restype = [ctypes.py_object, ctypes.c_char_p], ctypes.POINTER(ctypes.c_int64)
        fields = unwrap(capsule, b"dltensor")
        fields[5] = 4  # byte_offset
        ctypes.c_int64.from_address(fields[3]).value -= 1  # shape[0]
        return capsule

source, feeds = EXAMPLES["block"].build()
model, want = sx.load(source, target="cuda"), sx.load(source).run(feeds)["y"]
for x in (feeds["x"], feeds["x"], Shifted(feeds["x"]), feeds["x"]):
    np.testing.assert_array_equal(model.run(feeds | {"x": x})["y"], want)
print(what_ran(source, feeds | {"z": Shifted(feeds["z"])})[0])
"""
    assert with_driver(PRODUCTS, code, libraries=fronts).strip() == "cuBLASLt + bias, Map"


def test_a_refused_capture_is_a_warning(with_driver, fronts):
    code = """
with warnings.catch_warnings(record=True) as caught:
    check("block", 4)
print(count("graph_launches"), len(caught), caught[0].message)
"""
    assert with_driver(PRODUCTS, code, libraries=fronts, REFUSE_CAPTURE=1).startswith(
        "0 1 graph replay failed"
    )


@pytest.mark.parametrize(
    ("example", "variable", "expected"),
    [
        ("EXAMPLES['block']", "DECLINE", "Multiply; cuBLASLt has no algorithm for it"),
        (
            "EXAMPLES['block']",
            "CANNOT_START",
            "Multiply; cuBLASLt cannot be used (cuBLASLt failed with CUBLAS_STATUS_NOT_INITIALIZED)",
        ),
        (
            "EXAMPLES['block']",
            "LOSE_NAN",
            "cuBLASLt + bias + residual, Map; cuBLASLt would turn NaN into 0 in its ReLU",
        ),
        ("CASES['conv-library']", "LOSE_NAN", "cuDNN + bias, Map; cuDNN would turn NaN into 0 in its ReLU"),
        ("CASES['conv-library']", None, "Multiply; cuDNN is not installed"),
    ],
)
def test_explain_says_why_a_library_did_not_run(with_driver, fronts, example, variable, expected):
    options = {"libraries": fronts, variable: 1} if variable else {}
    assert (
        with_driver(PRODUCTS, f"print(what_ran(*{example}.build())[0])", **options).strip().endswith(expected)
    )


@pytest.mark.heavy
@pytest.mark.parametrize("origin", ["toolkit", "wheel"])
def test_cudnn_has_engines_on_an_h100_for_each_kind_of_graph(with_driver, build, driver, fronts, origin):
    environment = {}
    if origin == "wheel":
        real = Path(pytest.importorskip("nvidia.cudnn").__path__[0]) / "lib/libcudnn.so.9"
        fronts = fronts | {"cudnn": front_of(build, driver, "cudnn", real, "wheel")}
        environment = {"LD_LIBRARY_PATH": f"{real.parent}:{real.parents[2]}/cu13/lib"}
    code = """
from sardonyx._self_check_cuda import CudaSelfCheck
check = CudaSelfCheck()
examples = [(check.model, check.feeds), CASES["conv-library"].build(), CASES["conv-library-1d"].build()]
print(*(ran for example in examples for ran in what_ran(*example)), sep="\\n")
"""
    ran = with_driver(PRODUCTS, code, libraries=fronts, **environment).splitlines()
    assert [text for text in ran if ";" in text] == []
    kinds = [
        "cuDNN + bias + ReLU",
        "cuDNN + bias + residual + ReLU",
        "cuDNN + bias + GELU",
        "cuDNN + mask, Attend",
        "cuDNN, Attend",
    ]
    assert [kind for kind in kinds if not any(text.endswith(kind) for text in ran)] == []


@pytest.mark.heavy
@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "batch", "precision"),
    [
        ("resnet50", 1, "float16"),
        ("resnet50", 32, "bfloat16"),
        ("resnet50", 32, "float32"),
        ("bert-1x128", 32, "float16"),
        ("bert-1x128", 8, "bfloat16"),
    ],
)
def test_cudnn_takes_every_graph_of_a_real_model_on_an_h100(with_driver, fronts, name, batch, precision):
    code = f"""
from samples import catalog
example = catalog.CASES[{name!r}]
feeds = {{key: x.repeat({batch}, 0) for key, x in example.feeds().items()}}
print(*what_ran(catalog.model_path(example.model), feeds, precision={precision!r}), sep="\\n")
"""
    ran = with_driver(PRODUCTS, code, libraries={"cudnn": fronts["cudnn"]}).splitlines()
    assert not any("; cuDNN" in text for text in ran)
    assert sum("cuDNN" in text for text in ran) == (53 if name == "resnet50" else 24)
