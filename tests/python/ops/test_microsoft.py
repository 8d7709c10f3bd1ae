"""ONNX Runtime's own operators, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from support.microsoft import DOMAIN, case, check, grouped_inputs, i32, quantized, scales
from support.one_node import NODE, one_node, run_node
from support.peers import assert_agrees, codes, normal

import sardonyx as sx
from sardonyx.testing import assert_close, get_target

pytestmark = pytest.mark.targets("cpu", "cuda*")


def check_outputs(target, op_type, inputs, kept, **attributes):
    """For operators whose other outputs ONNX Runtime leaves unset."""
    model, feeds = one_node(op_type, inputs, max(kept) + 1, domain=DOMAIN, **attributes)
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    got, want = target.run(model, feeds), get_target("onnxruntime").run(model, feeds)
    for index in kept:
        assert_close(got[f"y{index}"], want[f"y{index}"], rtol=1e-5, atol=1e-5)


X, IMAGE, FILTERS = normal(2, 3, 8), normal(2, 3, 5, 5), normal(4, 3, 3, 3)
IDS = codes(2, 3, dtype=np.int32, low=0, high=4)
# Seven bits, since without VNNI ONNX Runtime's sums of byte products saturate.
WEIGHTS = codes(8, 5, dtype=np.int8, low=-64, high=63)
OUTPUT = (np.array(0.02, np.float32), np.array(100, np.uint8))
ANGLES = normal(12, 4, scale=3)

FLOAT_CASES = [
    case("Gelu", X),
    case("BiasGelu", X, normal(8)),
    case("FastGelu", X * 4),
    case("FastGelu", X, normal(8)),
    case("QuickGelu", X),
    case("QuickGelu", X, alpha=1.0),
    case("FusedMatMul", X, normal(5, 8), transB=1, alpha=0.25),
    case(
        "FusedMatMul",
        normal(3, 2, 4, 8),
        normal(5, 2, 4, 3),
        transA=1,
        transB=1,
        transBatchA=1,
        transBatchB=1,
    ),
    case("FusedGemm", X[0], normal(5, 8), normal(5), transB=1, activation="LeakyRelu", activation_alpha=0.1),
    case("FusedConv", IMAGE, FILTERS, normal(4), normal(2, 4, 5, 5), pads=[1] * 4, activation="Relu"),
    case("FusedConv", IMAGE, FILTERS, activation="Tanh"),
    case("FusedConv", IMAGE, FILTERS, activation="Sigmoid"),
    case("FusedConv", IMAGE, FILTERS, activation="Clip", activation_params=[-1.0, 2.0]),
    case("FusedConv", IMAGE, FILTERS, activation="HardSigmoid", activation_params=[0.2, 0.4]),
    case(
        "EmbedLayerNormalization",
        *(IDS, IDS % 2, normal(5, 8), normal(4, 8), normal(2, 8), normal(8), normal(8, seed=1)),
        i32([[1, 1, 0], [1, 0, 0]]),
        outputs=3,
    ),
    case(
        "EmbedLayerNormalization",
        IDS,
        None,
        normal(5, 8),
        normal(6, 8),
        None,
        normal(8),
        normal(8),
        None,
        IDS[:1],
        outputs=2,
    ),
    case("RotaryEmbedding", normal(2, 3, 16), np.array([5]), np.cos(ANGLES), np.sin(ANGLES)),
    case(
        "RotaryEmbedding",
        normal(2, 2, 3, 8),
        IDS.astype(np.int64),
        np.cos(ANGLES),
        np.sin(ANGLES),
        interleaved=1,
    ),
    case(
        "RotaryEmbedding",
        normal(2, 3, 32),
        IDS.astype(np.int64),
        np.cos(ANGLES),
        np.sin(ANGLES),
        num_heads=2,
        rotary_embedding_dim=8,
    ),
    case("DynamicQuantizeMatMul", X, WEIGHTS, scales(5), codes(5, dtype=np.int8, low=-9, high=9), normal(5)),
    case("DynamicQuantizeMatMul", X, codes(8, 5), scales()),
    case("DynamicQuantizeMatMul", X, WEIGHTS, scales(), None, normal(1, 5)),
    case("MatMulIntegerToFloat", codes(2, 3, 8), WEIGHTS, scales(), scales(), None, None, normal(1, 1, 5)),
    case("MatMulIntegerToFloat", codes(2, 3, 8), WEIGHTS, scales(), scales(5), codes(), None, normal(5)),
    case(
        "QGemm",
        *quantized(8, 3),
        WEIGHTS,
        scales(5),
        np.zeros(5, np.int8),
        i32(range(5)),
        transA=1,
        alpha=0.5,
    ),
    case("DequantizeLinear", *quantized(2, 3, dtype=np.int16)),
]

QUANTIZED_CASES = [
    case("QLinearAdd", *quantized(2, 3, 8), *quantized(8, seed=1), *OUTPUT),
    case("QLinearAdd", *quantized(9, dtype=np.int8), *quantized(9, dtype=np.int8, seed=1), OUTPUT[0]),
    case("QLinearMul", *quantized(2, 3, 8), *quantized(3, 1, seed=1), *OUTPUT),
    case("QLinearSigmoid", *quantized(50), *OUTPUT),
    case("QLinearLeakyRelu", *quantized(50), *OUTPUT, alpha=0.3),
    case("QLinearConcat", *OUTPUT, *quantized(2, 3), *quantized(2, 5, seed=1), axis=-1),
    case("QLinearGlobalAveragePool", *quantized(2, 3, 4, 5), *OUTPUT),
    case("QLinearGlobalAveragePool", *quantized(2, 3, 4, 5), *OUTPUT, channels_last=1),
    case("QLinearAveragePool", *quantized(2, 3, 4, 5), *OUTPUT, kernel_shape=[2, 3], pads=[1, 0, 0, 1]),
    case(
        "QGemm", *quantized(3, 8), WEIGHTS.T, scales(), np.array(0, np.int8), i32(range(5)), *OUTPUT, transB=1
    ),
    case("QuantizeLinear", X, OUTPUT[0], np.array(7, np.uint16)),
]


@pytest.mark.parametrize(("op_type", "inputs", "outputs", "attributes"), FLOAT_CASES + QUANTIZED_CASES)
def test_operator(target, op_type, inputs, outputs, attributes):
    check(target, op_type, inputs, outputs, **attributes)


@pytest.mark.parametrize("opset", [12, 13])
def test_quantized_softmax(target, opset):
    x, scale, zero = quantized(2, 3, 4)
    model, feeds = one_node(
        "QLinearSoftmax",
        [x, scale, zero, np.array(1 / 256, np.float32), np.zeros_like(zero)],
        domain=DOMAIN,
        axis=1,
    )
    model.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
    powers = np.exp(x * np.float64(scale))
    want = np.rint(256 * powers / powers.sum((1, 2) if opset < 13 else 1, keepdims=True))
    assert_close(target.run(model, feeds)["y0"], want.astype(np.uint8))


def test_simplified_layer_normalization(target):
    assert_agrees(
        target, "onnxruntime", "SimplifiedLayerNormalization", [X, normal(3, 8)], 2, axis=1, epsilon=0.1
    )


@pytest.mark.parametrize("skip", [(2, 3, 8), (3, 8)])
@pytest.mark.parametrize(
    ("op_type", "vectors"),
    [("SkipLayerNormalization", 3), ("SkipLayerNormalization", 1), ("SkipSimplifiedLayerNormalization", 2)],
)
def test_skip_normalization(target, op_type, vectors, skip):
    inputs = [X, normal(*skip, seed=1), *(normal(8, seed=seed) for seed in range(vectors))]
    check_outputs(target, op_type, inputs, [0, 3], epsilon=0.01)


MASKS = {
    "none": lambda keys: None,
    "lengths": lambda keys: i32([keys, 2]),
    "flags": lambda keys: i32([[1] * keys, [1, 0] + [1] * (keys - 2)]),
    "matrix": lambda keys: codes(2, 3, keys, dtype=np.int32, low=0, high=1) | i32(np.arange(keys) == 0),
}


@pytest.mark.parametrize("past", [0, 4])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_attention_and_multi_head_attention(target, mask, causal, past):
    mask, attributes = MASKS[mask](past + 3), {"num_heads": 2, "unidirectional": causal}
    cache = normal(2, 2, 2, past, 4) if past else None
    check(target, "Attention", [X, normal(8, 24, scale=0.3), normal(24), mask, cache], 2, **attributes)
    inputs = [
        X,
        normal(2, 3, 8, seed=1),
        normal(2, 3, 8, seed=2),
        normal(24),
        mask,
        normal(1, 2, 3, past + 3),
    ]
    check(target, "MultiHeadAttention", inputs + list(cache) if past else inputs, 3, scale=0.3, **attributes)


def test_attention_with_narrow_values_and_left_padding(target):
    inputs = [X, normal(8, 20, scale=0.3), normal(20), i32([3, 2, 1, 0]), None, normal(2, 2, 3, 3)]
    check(target, "Attention", inputs, num_heads=2, qkv_hidden_sizes=[8, 8, 4])


def test_cross_attention_over_cached_heads(target):
    bias = np.concatenate([normal(8), np.zeros(16, np.float32)])
    check(
        target, "MultiHeadAttention", [X, normal(2, 2, 5, 4), normal(2, 2, 5, 4, seed=1), bias], num_heads=2
    )


@pytest.mark.parametrize("count", [2, 3])
def test_packed_heads_mean_the_same_as_separate_ones(target, count):
    parts = [normal(2, 3, 8, seed=seed) for seed in range(3)]
    packed = np.stack([part.reshape(2, 3, 2, 4) for part in parts[3 - count :]], axis=3)
    want = run_node(target, "MultiHeadAttention", parts, domain=DOMAIN, num_heads=2)
    assert_close(
        run_node(target, "MultiHeadAttention", [*parts[: 3 - count], packed], domain=DOMAIN, num_heads=2),
        want,
    )


STEPS = {
    "prompt": (5, None, [5, 5]),
    "padded prompt": (5, None, [5, 2]),
    "empty past": (5, 0, [5]),
    "token": (1, 6, [7, 7]),
    "chunk": (3, 4, [7]),
    "ragged": (1, 6, [7, 3]),
    "roomy": (1, 9, [5, 5]),
    "roomy prompt": (4, 9, [4]),
}
ROTATION = [np.cos(normal(12, 8)), np.sin(normal(12, 8))]


@pytest.mark.parametrize(
    ("extra", "attributes"),
    [
        ([], {}),
        ([], {"local_window_size": 3, "scale": 0.1}),
        ([], {"softcap": 1.5, "smooth_softmax": 1}),
        ([None, None, None, None, normal(4)], {}),
        (ROTATION, {"do_rotary": 1}),
        (ROTATION, {"do_rotary": 1, "rotary_interleaved": 1}),
    ],
    ids=["plain", "window", "smooth", "sinks", "rotary", "interleaved"],
)
@pytest.mark.parametrize("step", STEPS)
def test_group_query_attention(target, step, extra, attributes):
    inputs = grouped_inputs(*STEPS[step], packed="rotary_interleaved" in attributes) + extra
    check(target, "GroupQueryAttention", inputs, 3, num_heads=4, kv_num_heads=2, **attributes)


def test_group_query_attention_with_positions_and_a_bias(target):
    inputs = [*grouped_inputs(1, 6, [7, 7]), *ROTATION, np.array([[9], [2]]), normal(2, 1, 1, 7)]
    check(target, "GroupQueryAttention", inputs, 3, num_heads=4, kv_num_heads=2, do_rotary=1)


@pytest.mark.parametrize("lengths", [[0, 7], [9, 9]])
def test_a_length_that_the_cache_cannot_have_names_the_node(target, lengths):
    with pytest.raises(sx.InputError, match=f"'{NODE}'.*seqlens_k"):
        run_node(
            target,
            "GroupQueryAttention",
            grouped_inputs(1, 6, lengths),
            3,
            domain=DOMAIN,
            num_heads=4,
            kv_num_heads=2,
        )


@pytest.mark.parametrize("zero_points", ["none", "packed"])
@pytest.mark.parametrize(("depth", "bits"), [(96, 4), (70, 4), (96, 2), (96, 8)])
def test_matmul_n_bits(target, depth, bits, zero_points):
    zero = codes(5, -(-3 * bits // 8)) if zero_points == "packed" else None
    inputs = [normal(2, 3, depth), codes(5, 3, 4 * bits), scales(5, 3), zero, None, normal(5)]
    check(target, "MatMulNBits", inputs, K=depth, N=5, bits=bits, block_size=32, tolerance=1e-4)


def test_matmul_n_bits_with_float_zero_points(target):
    check(
        target,
        "MatMulNBits",
        [normal(3, 32), codes(5, 2, 8), scales(5, 2), normal(5, 2) + 8],
        K=32,
        N=5,
        block_size=16,
    )


def test_g_idx_gives_each_row_its_block(target):
    """ONNX Runtime's answer follows the formula with float zero points, but not with packed ones."""
    a, b, scale, zero, owner = (
        normal(3, 32),
        codes(5, 2, 8),
        scales(5, 2),
        codes(5, 1),
        i32(np.arange(32) % 2),
    )
    weights, zeros = (np.stack([x & 15, x >> 4], -1).reshape(5, -1).astype(np.float32) for x in (b, zero))
    got = run_node(target, "MatMulNBits", [a, b, scale, zero, owner], domain=DOMAIN, K=32, N=5, block_size=16)
    assert_close(got, a @ ((weights - zeros[:, owner]) * scale[:, owner]).T)
    check(target, "MatMulNBits", [a, b, scale, zeros, owner], K=32, N=5, block_size=16)


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_packed_blocks(target, bits, has_zero_points):
    zero = codes(6, -(-3 * bits // 8)) if has_zero_points else None
    inputs = [codes(6, 6 * bits), np.array([[5, 0], [-2, 5]]), scales(6, 3), zero]
    check(target, "GatherBlockQuantized", inputs, bits=bits, block_size=16)


@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 1), (1, 1), (1, 0)])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_gather_four_bit_blocks(target, dtype, gather_axis, quantize_axis):
    data, blocks = codes(20, 40, high=7).astype(dtype), (20, 3) if quantize_axis else (2, 40)
    scale, zero = scales(*blocks), codes(*blocks, high=7).astype(dtype)
    wide_scale, wide_zero = (p.astype(np.float32).repeat(16, quantize_axis)[:20, :40] for p in (scale, zero))
    want = ((data.astype(np.float32) - wide_zero) * wide_scale).take([19, -3, 0], gather_axis)
    np.moveaxis(want, gather_axis, 0)[2] = 0  # out of range
    attributes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis, "block_size": 16}
    got = run_node(
        target, "GatherBlockQuantized", [data, i32([19, -3, 99]), scale, zero], domain=DOMAIN, **attributes
    )
    assert_close(got, want)


@pytest.mark.parametrize("parameters", [(2,), (2, 16)])
def test_dynamic_quantize_lstm(target, parameters):
    weights = [codes(2, width, 16, dtype=np.int8, low=-30, high=30) for width in (8, 4)]
    inputs = [
        X,
        *weights,
        normal(2, 32),
        None,
        None,
        None,
        None,
        *[scales(*parameters), np.zeros(parameters, np.int8)] * 2,
    ]
    # ONNX Runtime also rounds the activations to 8 bits.
    check(target, "DynamicQuantizeLSTM", inputs, 3, hidden_size=4, direction="bidirectional", tolerance=0.02)


def test_a_dynamic_product_refuses_a_column_as_its_bias(target):
    with pytest.raises(sx.ModelError, match="the bias"):
        run_node(target, "DynamicQuantizeMatMul", [X, WEIGHTS, scales(), None, normal(5, 1)], domain=DOMAIN)


@pytest.mark.parametrize(("op_type", "inputs", "outputs", "attributes"), FLOAT_CASES + QUANTIZED_CASES)
def test_an_input_of_the_wrong_kind_names_the_node(target, op_type, inputs, outputs, attributes):
    with pytest.raises(sx.ModelError, match=f"'{NODE}'"):
        run_node(
            target,
            op_type,
            [np.full(inputs[0].shape, "text", object), *inputs[1:]],
            outputs,
            domain=DOMAIN,
            **attributes,
        )
