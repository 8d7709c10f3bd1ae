"""What is given to cuBLASLt and cuDNN, what is not, and what happens when they decline."""

import re

import ml_dtypes
import numpy as np
import pytest
from support.cuda_cases import (
    BF16,
    CASES,
    F16,
    F32,
    INF,
    NAN,
    case,
    flags,
    normal,
    powers_of_two,
    spoiled,
    whole,
)
from support.fresh_process import run_python

import sardonyx as sx

pytestmark = pytest.mark.targets("cuda", "cuda-sim")
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def run_both(target, example, **options):
    """Our result, the CPU's, and what ran for the heavy node."""
    source, feeds = example.build()
    model = sx.load(source, target=target, **options)
    ran = re.search(r"(?:MatMul|Conv|Attention) \((.*)\)", model.explain(feeds))[1]
    return model.run(feeds)["y"], sx.load(source).run(feeds)["y"], ran


def product(tail, dtype=F16, **more):
    given = {"x": spoiled(whole(2, 64, 96, dtype=dtype), NAN), "w": whole(96, 88, dtype=dtype)}
    given |= {"b": whole(88, dtype=dtype), "z": whole(2, 64, 88, dtype=dtype)}
    return case("", "t = MatMul(x, w) " + tail, constants="wb", **given | more)


def convolution(tail, bias=", b", pads="1, 1, 1, 1", dtype=F16):
    image = whole(1, 12, 12, 32, dtype=dtype)
    return case(
        "",
        "i = Transpose <perm = [0, 3, 1, 2]> (x) j = Transpose <perm = [0, 3, 1, 2]> (z) "
        f"t = Conv <pads = [{pads}]> (i, w{bias}) {tail} y = Transpose <perm = [0, 2, 3, 1]> (o)",
        constants="wb",
        x=spoiled(image, NAN),
        z=image,
        w=whole(32, 32, 3, 3, dtype=dtype),
        b=whole(32, dtype=dtype),
    )


RESIDUAL_BLOCK = "u = Add(t, j) o = Relu(u)"
EPILOGUES = [
    (product("y = Add(t, b)"), "cuBLASLt + bias"),
    (product("u = Add(b, t) v = Add(z, u) y = Relu(v)", BF16), "cuBLASLt + bias + residual + ReLU"),
    (product("u = Add(t, z) y = Add(u, b)", F32), "cuBLASLt + bias + residual"),
    (product("u = Add(t, b) y = Gelu(u)"), "cuDNN + bias + GELU"),
    (product("u = Add(t, b) y = Gelu(u)", F32), "cuBLASLt + bias, Map"),
    (product('u = Add(t, b) y = Gelu <approximate = "tanh"> (u)'), "cuBLASLt + bias, Map"),
    (product("u = Relu(t) y = Add(u, b)"), "cuBLASLt + ReLU, Map"),
    (product("u = Add(t, b) y = Mul(u, u)"), "cuBLASLt + bias, Map"),
    (product("u = Add(t, b) y = Add(u, t)"), "cuBLASLt, Map"),
    (product("y = Sub(t, b)"), "cuBLASLt, Map"),
    (product("y = Max(t, b)"), "cuBLASLt, Map"),
    (product("y = Add(t, z)", z=whole(64, 1, dtype=F16)), "cuBLASLt, Map"),
    (product("u = Add(t, z) y = Add(u, z)"), "cuBLASLt + residual, Map"),
    (convolution(RESIDUAL_BLOCK), "cuDNN + bias + residual + ReLU"),
    (convolution(RESIDUAL_BLOCK, dtype=F32), "cuDNN + bias + residual + ReLU"),
    (convolution("o = Relu(t)", pads="0, 2, 2, 0"), "cuDNN + bias + ReLU"),
    (convolution("o = Relu(t)", bias=""), "cuDNN, Map"),
    (convolution("o = Sigmoid(t)"), "cuDNN + bias, Map"),
]


@pytest.mark.parametrize(("example", "expected"), EPILOGUES, ids=[text for _, text in EPILOGUES])
def test_a_library_takes_the_steps_that_it_computes_exactly(target, example, expected):
    got, want, ran = run_both(target, example)
    assert np.isnan(want).any()
    sx.testing.assert_close(got, want)
    assert ran == expected or target != "cuda-sim"


def test_a_cast_that_the_model_asks_for_still_rounds(target):
    example = case(
        "",
        "u = Cast <to = 1> (x) v = Cast <to = 1> (w) t = MatMul(u, v) r = Cast <to = 10> (t) y = Add(r, b)",
        x=lambda _: (
            np.eye(128, dtype=F16)[:1].repeat(128, 0) * 2047 + np.roll(np.eye(128, dtype=F16)[:1], 1) * 2
        ),
        w=lambda _: np.ones((128, 128), F16),
        b=lambda _: np.full(128, -2048, F16),
    )
    got, want, ran = run_both(target, example)
    assert (got == 0).all() and (want == 0).all()  # 2049 is not a float16
    assert "bias" not in ran


@pytest.mark.targets("cuda-sim")
@pytest.mark.parametrize(
    ("variable", "value", "example", "expected"),
    [
        ("SIM_DECLINE", "all", product("y = Add(t, b)"), "Multiply; cuBLASLt has no algorithm for it"),
        ("SIM_DECLINE", "all", convolution(RESIDUAL_BLOCK), "Multiply; cuDNN has no algorithm for it"),
        (
            "SIM_DECLINE",
            "activations",
            convolution(RESIDUAL_BLOCK),
            "cuDNN + bias + residual, Map; cuDNN has no algorithm with its activation",
        ),
        ("CUDA_LIBRARIES", "0", product("y = Relu(t)"), "Multiply; cuBLASLt is switched off"),
    ],
)
def test_explain_names_what_ran_and_why(target, variable, value, example, expected, monkeypatch):
    monkeypatch.setenv(f"SARDONYX_{variable}", value)
    got, want, ran = run_both(target, example)
    sx.testing.assert_close(got, want)
    assert ran == expected


@pytest.mark.parametrize(
    ("depth", "expected"), [(128, "cuBLASLt in int8"), (127, "Multiply; cuBLASLt has no")]
)
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_bytes_are_multiplied_exactly(target, dtype, depth, expected):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max + 1
    example = case(
        "",
        "y = MatMulInteger(x, w, z)",
        constants="w",
        x=whole(96, depth, low=low, high=high, dtype=dtype),
        w=whole(depth, 96, low=-128, high=128, dtype=np.int8),
        z=whole(low=1, high=99, dtype=dtype),
    )
    got, want, ran = run_both(target, example)
    np.testing.assert_array_equal(got, want)
    assert ran.startswith(expected) or target != "cuda-sim"


@pytest.mark.parametrize(
    ("left", "right", "permission", "expected"),
    [
        (E4M3, E4M3, "tf32", "cuBLASLt in float8_e4m3fn, Map"),
        (E5M2, E4M3, "tf32", "cuBLASLt in float8_e5m2, Map"),
        (E5M2, E5M2, "tf32", "Map x2, cuBLASLt, Map"),
        (E4M3, E4M3, None, "Map x2, cuBLASLt, Map"),
    ],
)
def test_8_bit_floats_reach_their_own_tensor_cores_only_with_permission(
    target, left, right, permission, expected
):
    example = case(
        "",
        "u = DequantizeLinear(x, r) v = DequantizeLinear <axis = 1> (w, s) y = MatMul(u, v)",
        constants="wrs",
        x=spoiled(whole(96, 128, dtype=left), NAN),
        w=whole(128, 96, dtype=right),
        r=powers_of_two(),
        s=powers_of_two(96),
    )
    got, want, ran = run_both(target, example, matmul_precision=permission)
    np.testing.assert_array_equal(got, want)
    assert ran == expected or target != "cuda-sim"


def test_factors_of_two_dtypes_meet_in_one(target):
    example = case(
        "", "v = Cast <to = 1> (w) y = MatMul(x, v)", x=normal(128, 96), w=normal(96, 96, dtype=BF16)
    )
    got, want, ran = run_both(target, example)
    sx.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert ran == "Map, cuBLASLt"


def hiding_a_row(mask):
    def make(random):
        made = mask(random)
        made[..., 70, :] = False if made.dtype == bool else -INF
        return made

    return make


def attention(body, **more):
    sizes = {
        "q": normal(1, 2, 256, 256, dtype=F16),
        "k": normal(1, 1, 256, 256, dtype=F16),
        "v": normal(1, 1, 256, 256, dtype=F16),
    }
    return case("", body, **sizes | more)


SPELLED_OUT = (
    "t = Transpose <perm = [0, 1, 3, 2]> (k) a = MatMul(q, t) s = Add(a, m) p = Softmax(s) y = MatMul(p, v)"
)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("example", "expected"),
    [
        (attention("y = Attention <is_causal = 1, scale = 0.05> (q, k, v)"), "cuDNN, Attend"),
        (
            attention("y = Attention <scale = 0.05> (q, k, v, m)", m=hiding_a_row(flags(256, 256))),
            "Map, cuDNN + mask, Attend",
        ),
        (
            attention(
                SPELLED_OUT,
                m=hiding_a_row(normal(256, 256, dtype=F16)),
                q=whole(1, 2, 256, 256, low=0, high=2, dtype=F16),
            ),
            "cuDNN + mask, Attend",
        ),
    ],
    ids=["causal", "hidden-row-is-zero", "hidden-row-is-nan"],
)
def test_fused_attention_is_mended_where_a_row_has_no_score(target, example, expected):
    got, want, ran = run_both(target, example)
    sx.testing.assert_close(got, want, rtol=4e-3, atol=4e-3)
    assert ran == expected or target != "cuda-sim"


@pytest.mark.targets("cuda-sim")
@pytest.mark.parametrize(
    ("heads", "length", "is_fixed", "expected"),
    [
        (8, 257, True, "Map, cuDNN + mask, Attend"),
        (8, 257, False, "Attend; cuDNN takes lengths that vary only in steps of 128"),
        (8, 384, False, "Map, cuDNN + mask, Attend"),
        pytest.param(32, 4096, False, "Map, cuDNN + mask, Attend", id="more-scores-than-32-bits-count"),
    ],
)
def test_which_attention_cudnn_compiles(target, heads, length, is_fixed, expected):
    code = f"""
from support.text_models import text_model
feeds = {{name: np.zeros((1, {heads}, {length}, 64), np.float16) for name in "qkv"}}
feeds["m"] = np.ones((1, 1, 1, {length}), bool)
source = text_model("y = Attention <scale = 0.1> (q, k, v, m)", feeds, "y", dynamic={not is_fixed})
print(sx.load(source, target={target!r}).explain(feeds))
"""
    assert f"Attention ({expected})" in run_python(code, SARDONYX_SIM_DRY=1)


def test_a_library_s_workspace_counts_toward_the_memory_limit(target):
    source, feeds = CASES["matmul-library"].build()
    tensors = {name: sx.Tensor(x).to(target) for name, x in feeds.items()}
    result_bytes = sx.load(source, target=target).run(tensors)["y"].nbytes
    if target == "cuda-sim":
        with pytest.raises(sx.OutOfMemoryError, match="memory_limit"):
            sx.load(source, target=target, memory_limit=result_bytes + 500).run(tensors)
    sx.load(source, target=target, memory_limit=result_bytes + (33 << 20)).run(tensors)
