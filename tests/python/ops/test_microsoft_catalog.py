"""ONNX Runtime's operators for experts, caches, state and the rest, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from support.microsoft import DOMAIN, case, check, grouped_inputs, i32, quantized, scales
from support.one_node import NODE, freeze, one_node, run_node
from support.peers import codes, normal

import sardonyx as sx
from sardonyx._read.vendor_operators import VENDOR_OPERATORS
from sardonyx.testing import assert_close, get_target


def i64(values):
    return np.array(values, np.int64)


def f32(values):
    return np.array(values, np.float32)


X, IMAGE = normal(2, 3, 8), normal(2, 3, 5, 5)
IDS = codes(2, 3, dtype=np.int32, low=0, high=4)
OUTPUT = (f32(0.02), np.array(100, np.uint8))
ACTIVATIONS = {
    **{name: {} for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
    **{name: {"activation_alpha": 0.3} for name in ("Elu", "LeakyRelu", "ThresholdedRelu")},
    **{
        name: {"activation_alpha": 0.3, "activation_beta": 0.4}
        for name in ("HardSigmoid", "ParametricSoftplus", "ScaledTanh")
    },
    "Selu": {"activation_alpha": 0.3, "activation_gamma": 1.2},
}


def seven_bits(*shape):
    """Without VNNI, ONNX Runtime's sums of byte products saturate."""
    return codes(*shape, dtype=np.int8, low=-64, high=63)


def embeddings(segments):
    tables = [codes(5, 8), codes(4, 8), codes(2, 8) if segments else None, codes(8), codes(8, seed=1)]
    parameters = [
        None if table is None else make(index)
        for make in (lambda i: f32(0.01 + i / 100), lambda i: np.array(100 + i, np.uint8))
        for index, table in enumerate(tables)
    ]
    return [IDS, IDS % 2 if segments else None, *tables, i32([[1, 1, 0], [1, 0, 0]]), *parameters]


def qlinear_conv(*shape):
    weights = [seven_bits(4, 3, 2, 3), scales(4), np.zeros(4, np.int8)]
    return [*quantized(*shape), *weights, *OUTPUT, i32(range(4))]


QUANTIZED = [
    case("QAttention", codes(2, 3, 8), seven_bits(8, 24), normal(24), scales(), scales(), num_heads=2),
    case(
        "QAttention",
        *(codes(2, 3, 8), seven_bits(8, 24), normal(24), scales(), scales(24), i32([5, 4])),
        *(np.array(120, np.uint8), codes(24, dtype=np.int8, low=-3, high=3), normal(2, 2, 2, 2, 4)),
        outputs=2,
        num_heads=2,
        unidirectional=1,
    ),
    *(case("QEmbedLayerNormalization", *embeddings(segments), outputs=2) for segments in (True, False)),
    case("QLinearWhere", normal(3, 1) > 0, *quantized(2, 3, 8), *quantized(8, seed=1), *OUTPUT),
    case("QLinearConv", *qlinear_conv(2, 5, 6, 3), channels_last=1, pads=[1, 0, 0, 1], strides=[1, 2]),
    case("QLinearConv", *qlinear_conv(2, 3, 5, 6)),
    case(
        "NhwcMaxPool", codes(2, 5, 6, 3), kernel_shape=[2, 3], pads=[1, 0, 0, 1], strides=[2, 2], ceil_mode=1
    ),
    case("NhwcMaxPool", codes(1, 7, 3, dtype=np.int8), kernel_shape=[2], dilations=[2]),
    case("MatMulBnb4", normal(2, 3, 32), codes(80), scales(10), K=32, N=5, block_size=16, quant_type=0),
    case("MatMulBnb4", normal(3, 19), codes(48), scales(3), K=19, N=5, block_size=32, quant_type=1),
    case("MatMulInteger16", codes(2, 3, 4, dtype=np.int16), codes(4, 5, dtype=np.int16)),
]

SPELLINGS = [
    *(
        case("FusedGemm", X[0], normal(8, 5), normal(5), alpha=0.5, beta=2.0, activation=name, **parameters)
        for name, parameters in ACTIVATIONS.items()
    ),
    case("TransposeMatMul", X, normal(5, 8), transB=1, alpha=0.5),
    case("ExpandDims", X, i32(-2)),
    case("GatherND", X, i32([[1, 2], [0, -1]])),
    case("GridSample", IMAGE, normal(2, 3, 4, 2), padding_mode="reflection"),
    case("GridSample", IMAGE, normal(2, 3, 4, 2), mode="bicubic", align_corners=1),
    case("Pad", X, i64([[0, 1, 2, 1, 0, -3]]), f32([7])),
    case("Pad", X, i64([0, 1, 2, 1, 0, 3]), mode="reflect"),
    case("Range", i32(2), i32([7])),
    case("Range", f32(2), f32(-1), f32(-0.5)),
    case("SampleOp", X),
    case("Trilu", X, i64(1), upper=0),
    case("UnfoldTensor", IMAGE, dim=2, size=2, step=2),
    case("Unique", f32([2, 1, 1, 3, 4, 3]), outputs=3),
    case(
        "ConvTransposeWithDynamicPads",
        IMAGE,
        normal(3, 2, 3, 3),
        i64([1, 0, 0, 2]),
        normal(2),
        strides=[2, 1],
    ),
]

BOXES = f32([[0.1, 0.2, 0.8, 0.9], [0, 0, 1, 1], [0.9, -0.3, 0.2, 1.2]])
TOKENS = i64([[3, 1, 2, 3, 1, 0, 3, 1], [5, 5, 5, 9, 2, 9, 5, 5]])
HASHING = {"max_ngram_size": 3, "n_head_per_ngram": 2, "pad_id": 7}
HASHES = [i64([2**61 + 1, -77, 12345]), i64([11, 13, 17, 19])]
OTHERS = [
    case("CDist", normal(4, 3), normal(5, 3)),
    case("CDist", normal(4, 3, dtype=np.float64), normal(5, 3, dtype=np.float64), metric="euclidean"),
    case("Inverse", normal(2, 4, 4) + 3 * np.eye(4, dtype=np.float32)),
    case("Inverse", np.array([[0, 2], [4, 0]], np.float64)),
    case("CropAndResize", IMAGE, BOXES, i32([1, 0, 1]), i32([3, 4]), extrapolation_value=-2.0),
    case("CropAndResize", IMAGE, BOXES, i32([1, 0, 1]), i32([1, 4]), mode="nearest"),
    case("DynamicTimeWarping", normal(1, 5, 9)),
    case("DynamicTimeWarping", np.ones((4, 3), np.float32)),
    case("MurmurHash3", np.array([["", "a", "ab", "abc"], ["abcd", "naïve", "x" * 33, "é"]], object), seed=9),
    case("MurmurHash3", i32([0, -1, 77]), positive=0),
    case("MurmurHash3", normal(3, dtype=np.float64), seed=2**32 - 1),
    *(case("NGramRepeatBlock", TOKENS, normal(2, 10), ngram_size=size) for size in (1, 2, 3, 9)),
    case("NGramHashMapping", TOKENS, *HASHES, outputs=2, **HASHING),
    case(
        "NGramHashMapping",
        *(
            TOKENS,
            *HASHES,
            i64([[4, 9], [9, 1]]),
            i64([0, 11, 24, 41]),
            i64(9),
            i32([[0, 0, 1, 1, 0, 2, 2, 2]] * 2),
        ),
        outputs=2,
        reset_on_eos=1,
        **HASHING,
    ),
]

STREAMS = normal(2, 3, 4, 8)
TABLES = [np.cos(normal(12, 8)), np.sin(normal(12, 8))]
POSITIONS = codes(3, 2, 3, dtype=np.int64, low=0, high=11)
GATES = [
    case("GatedAdd", X, normal(2, 3, 8, seed=1), normal(2, 3, 1)),
    case("GatedRMSNorm", X, normal(4), normal(2, 3, 8, seed=1)),
    case("GatedRMSNorm", X, normal(8), normal(2, 3, 8, seed=1), activation="sigmoid", epsilon=0.1),
    case("LinearAttentionGate", X * 20, normal(8), normal(8, seed=1), X, outputs=2),
    case("ScaledSiLU", X, alpha=0.5),
    case("ScaledSiLU", X, f32(3)),
    case("BranchwiseRMSNorm", STREAMS, normal(8)),
    case("BranchwiseRMSNorm", X, normal(8), num_branches=2),
    case("HyperConnectionPreMix", STREAMS, normal(2, 3, 4), reduction_scale=0.5),
    case("HyperConnectionPreMix", X, normal(2, 3, 8, seed=1), num_branches=2),
    case("HyperConnectionPostMix", STREAMS, X, normal(2, 3, 4), normal(2, 3, 4, 4)),
    case("HyperConnectionPostMix", X, normal(2, 3, 4), normal(2, 3, 2, 4), num_branches=2),
    case(
        "EngramGate",
        STREAMS,
        normal(2, 3, 4, 8, seed=1),
        X,
        *(normal(4, 8, seed=i) for i in range(3)),
        outputs=2,
    ),
    case("MRotaryEmbedding", normal(2, 3, 32), POSITIONS, *TABLES, mrope_section=[2, 3, 3], num_heads=2),
    case(
        "MRotaryEmbedding",
        *(normal(2, 2, 3, 24), POSITIONS, *TABLES),
        mrope_section=[4, 2, 2],
        mrope_layout=1,
        rotary_embedding_dim=16,
        num_heads=2,
        interleaved=1,
        scale=0.5,
    ),
]


def heads(*shape, seed=0):
    return normal(*shape, scale=0.4, seed=seed)


DELTA = [heads(5, 2, 4), heads(5, 2, 4, seed=1), heads(5, 4, 3)]
FUSED_GATES = {"beta_activation": "sigmoid", "qk_l2_norm": 1, "outputs": 2}
STATE = [
    *(
        case(
            "LinearAttention",
            *(heads(2, 3, 4 * queries), heads(2, 3, 4 * keys, seed=1), heads(2, 3, 3 * values)),
            heads(2, values, 4, 3) if "delta" in rule else None,
            -abs(heads(2, 3, values * width)) if "gated" in rule else None,
            abs(heads(2, 3, values)) if "delta" in rule else None,
            outputs=2,
            q_num_heads=queries,
            kv_num_heads=values,
            update_rule=rule,
        )
        for rule, queries, keys, values, width in [
            ("linear", 2, 2, 2, 1),
            ("gated", 4, 2, 2, 4),
            ("delta", 2, 4, 4, 1),
            ("gated_delta", 2, 2, 4, 1),
        ]
    ),
    case("GatedDeltaNet", *DELTA, i32([0, 2, 5]), -abs(heads(5, 4)), abs(heads(5, 4)), outputs=2, scale=0.3),
    case(
        "GatedDeltaNet",
        *(DELTA[0], DELTA[1] * f32([1, 1e-4])[:, None], DELTA[2], None, heads(5, 4, 4), heads(5, 4)),
        *(heads(1, 4, 3, 4), heads(4), heads(16)),
        gate_activation="kda",
        **FUSED_GATES,
    ),
    case(
        "GatedDeltaNet",
        *(heads(2, 3, 28), None, None, None, heads(2, 3, 4), heads(2, 3, 4, seed=1), heads(2, 4, 3, 4)),
        *(heads(4), heads(4, seed=1)),
        gate_activation="softplus",
        **FUSED_GATES,
    ),
    case("CausalConvWithState", X, normal(3, 1, 3), normal(3), normal(2, 3, 4), outputs=2, dilation=2),
    case(
        "CausalConvWithState",
        normal(2, 2, 2, 3),
        normal(6, 1, 4),
        outputs=2,
        channels_last=1,
        activation="silu",
    ),
    case(
        "VarlenCausalConvWithState",
        *(normal(5, 3), normal(3, 1, 3), i32([0, 1, 5]), normal(3), normal(2, 3, 2)),
        outputs=2,
        activation="swish",
    ),
]

ROWS, LOGITS = normal(5, 32), normal(5, 4)
GLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.7, "activation_beta": 1.0}


def experts(rows=16):
    return [ROWS, LOGITS, heads(4, rows, 32), normal(4, rows), heads(4, 32, 16), normal(4, 32)]


def quantized_experts(bits, block=None, zero_points=False):
    inputs, zeros = [ROWS, LOGITS], []
    for rows in (64, 32):
        shape = (4, rows, 32 // block) if block else (4, rows)
        inputs += [codes(4, rows, 4 * bits), scales(*shape) * 2 ** (5 - bits), normal(4, rows)]
        zeros.append(codes(*shape[:-1], -(-shape[-1] * bits // 8)) if zero_points else None)
    return [*inputs, None, None, None, *zeros]


def qmoe(bits, block=None, zero_points=False, more=(), **attributes):
    attributes = {"k": 2, "normalize_routing_weights": 1, "expert_weight_bits": bits, **GLU, **attributes}
    blocks = {"block_size": block} if block else {}
    return case("QMoE", *quantized_experts(bits, block, zero_points), *more, **blocks, **attributes)


EXPERTS = [
    *(case("MoE", *experts(), k=2, activation_type=name) for name in ("relu", "gelu", "silu", "identity")),
    case("MoE", *experts(32), k=3, normalize_routing_weights=1, swiglu_limit=0.5, **GLU),
    case("MoE", normal(1, 5, 32), *experts()[1:3], None, experts()[4]),
    qmoe(4),
    qmoe(8, swiglu_limit=0.5),
    qmoe(4, 16),
    qmoe(2, 16),
    qmoe(4, 16, zero_points=True),
    qmoe(4, zero_points=True),
    qmoe(4, normalize_routing_weights=0),
    *(qmoe(4, more=[None, abs(normal(5, 4, seed=1))], normalize_routing_weights=flag) for flag in (0, 1)),
    case("MoEGroupRouter", normal(2, 3, 12), heads(12), top_k=3, n_group=4, topk_group=2),
    case("MoEGroupRouter", LOGITS, heads(4), top_k=2, router_sentinel=-50.0),
]

HEADS = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
ROTARY = {"do_rotary": 1, **HEADS}


def borrowing(tokens, past):
    query, key, value, *rest = grouped_inputs(tokens, past, [past])
    return [query, key[:, :0], value[:, :0], *rest, *TABLES]


def coded(tokens, past, lengths, bits, scale):
    inputs = grouped_inputs(tokens, past, lengths)
    inputs[3:5] = [
        codes(len(lengths), 2, past, 2 * bits, dtype=np.int8 if bits == 8 else np.uint8, seed=i)
        for i in (0, 1)
    ]
    kind = "PER_TENSOR" if scale.size == 1 else "PER_CHANNEL"
    attributes = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    return case("GroupQueryAttention", *inputs, *[None] * 5, scale, scale * 2, **attributes, **HEADS)


CACHES = [
    case("GroupQueryAttention", *grouped_inputs(1, 6, [7, 3]), causal=0, **HEADS),
    case("GroupQueryAttention", *borrowing(1, 6), **ROTARY),
    case("GroupQueryAttention", *borrowing(3, 7), local_window_size=3, **ROTARY),
    case("GroupQueryAttention", *borrowing(4, 4), **ROTARY),
    coded(1, 6, [7, 7], 8, f32([0.02])),
    coded(3, 0, [3], 8, f32([0.02])),
    coded(3, 4, [7], 8, scales(1, 2, 1, 16)),
    coded(1, 6, [7], 4, f32([0.3])),
]

CASES = pytest.mark.parametrize(
    ("op_type", "inputs", "outputs", "attributes"),
    QUANTIZED + SPELLINGS + OTHERS + GATES + STATE + EXPERTS + CACHES,
)


@CASES
@pytest.mark.targets("cpu")
def test_operator(target, op_type, inputs, outputs, attributes):
    check(target, op_type, inputs, outputs, **attributes)


@CASES
@pytest.mark.heavy
@pytest.mark.large
@pytest.mark.targets("cuda*")
def test_operator_on_cuda(target, op_type, inputs, outputs, attributes):
    check(target, op_type, inputs, outputs, **attributes)


@CASES
def test_an_input_that_is_missing_or_misshapen_names_the_node(op_type, inputs, outputs, attributes):
    """It may happen to be valid, but it never crashes, and no error is an internal one."""
    for index, given in enumerate(inputs):
        if given is None:
            continue
        text = np.full(given.shape, "text", object)
        for wrong in (
            None,
            text,
            given[..., None],
            given.reshape(-1)[:0],
            given[..., :-1] if given.ndim else None,
        ):
            changed = [*inputs[:index], wrong, *inputs[index + 1 :]]
            model, feeds = one_node(op_type, changed, outputs, domain=DOMAIN, **attributes)
            try:
                sx.load(model, threads=1).run(feeds)
            except (sx.ModelError, sx.InputError, sx.UnsupportedError) as error:
                assert NODE in str(error)


def test_attributes_are_declared_as_onnx_runtime_declares_them():
    from onnxruntime.capi import _pybind_state

    for schema in _pybind_state.get_all_operator_schema():
        ours = {name: rest for name, *rest in VENDOR_OPERATORS.get((schema.domain, schema.name), [])}
        for name, attribute in (
            schema.attributes.items() if (schema.domain, schema.name) in VENDOR_OPERATORS else ()
        ):
            kind, default, _ = ours[name]
            assert kind == int(attribute.type), (schema.name, name)
            stored = onnx.AttributeProto.FromString(attribute._default_value)
            if stored.type and default is not None:
                want = onnx.helper.get_attribute_value(stored)
                assert default == (want.decode() if kind == stored.STRING else pytest.approx(want)), (
                    schema.name,
                    name,
                )


def load(op_type, inputs, outputs=1, **attributes):
    return sx.load(one_node(op_type, inputs, outputs, **{"domain": DOMAIN, **attributes})[0])


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("Attention", {"num_heads": 2, "do_rotary": 1}, "do_rotary"),
        ("CDist", {"metric": "cosine"}, "cosine"),
        ("LinearAttention", {"q_num_heads": 1, "kv_num_heads": 1, "state_window": 2}, "state_window"),
        ("MatMulNBits", {"K": 1, "N": 1, "block_size": 16, "weight_prepacked": 1}, "weight_prepacked"),
        ("QMoE", {"quant_type": "fp8"}, "fp8"),
        ("RotaryEmbedding", {"is_packed_batching": 1}, "is_packed_batching"),
        ("BeamSearch", {}, "Export the decoder"),
        ("EPContext", {}, "that it was compiled from"),
        ("Conv", {"domain": "com.microsoft.nchwc"}, "ORT_ENABLE_EXTENDED"),
    ],
)
def test_what_does_not_run_is_refused_at_load(op_type, attributes, message):
    with pytest.raises(sx.UnsupportedError, match=f"'{NODE}'.*{message}"):
        load(op_type, [X], **attributes)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"num_heads": 2}, "'kv_num_heads' is missing"),
        ({**HEADS, "sliding_window_cache": 1}, "local_window_size"),
    ],
)
def test_an_invalid_declaration_is_refused_at_load(attributes, message):
    with pytest.raises(sx.ModelError, match=f"'{NODE}'.*{message}"):
        load("GroupQueryAttention", [X], **attributes)


def test_near_neighbours_far_from_the_origin_keep_their_distance():
    a = f32([[1000, 1000], [1000.125, 1000]])
    assert run_node(get_target("cpu"), "CDist", [a, a], domain=DOMAIN).tolist() == [[0, 1 / 64], [1 / 64, 0]]


def gelu(x):
    return x / (1 + np.exp(-2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


@pytest.mark.targets("cpu")
@pytest.mark.parametrize(
    ("attributes", "formula"),
    [
        ({"activation_type": "geglu", "swiglu_fusion": 2}, lambda x, _: gelu(x[:, :16]) * x[:, 16:]),
        ({"activation_type": "silu"}, lambda x, up: x / (1 + np.exp(-x)) * up),
        ({"activation_type": "relu2", "use_sparse_mixer": 1}, lambda x, up: np.maximum(x, 0) ** 2 * up),
    ],
)
def test_experts_that_onnx_runtime_has_on_cuda_alone(target, attributes, formula):
    is_fused = "swiglu_fusion" in attributes
    x, _, first, first_bias, second, second_bias = experts(32 if is_fused else 16)
    logits, third = f32([[4, 3.99, 3.95, 1]] * 4 + [[-1, 2, 0, 1]]), heads(4, 16, 32, seed=1)
    want = np.zeros(x.shape)
    for token, order in enumerate(np.argsort(-logits)):
        for rank, e in enumerate(order[:2]):
            rivals = logits[token]
            if "use_sparse_mixer" in attributes:
                rivals = np.array(
                    [r for r in rivals[order[rank:]] if rivals[e] - r <= 0.02 * max(abs(r), rivals[e])]
                )
            hidden = formula(x[[token]] @ first[e].T + first_bias[e], x[[token]] @ third[e].T)
            want[token] += (
                np.exp(logits[token, e]) / np.exp(rivals).sum() * (second[e] @ hidden[0] + second_bias[e])
            )
    inputs = [x, logits, first, first_bias, second, second_bias, None if is_fused else third]
    assert_close(
        run_node(target, "MoE", inputs, domain=DOMAIN, k=2, **attributes), f32(want), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("form", ["floats", "codes", "codes that are fed"])
def test_only_the_chosen_experts_are_read_and_one_plan_serves_every_choice(form):
    op_type, inputs = ("MoE", experts(32)) if form == "floats" else ("QMoE", quantized_experts(4, 16))
    proto, feeds = one_node(op_type, inputs, domain=DOMAIN, **GLU)
    feeds = freeze(proto, feeds, keep=["x0", "x1", *["x2", "x5"] * (form == "codes that are fed")])
    model, kernels = sx.load(proto), []
    for choices in ([0] * 5, [3] * 5, [1, 2, 1, 2, 1], [0, 1, 2, 3, 0], [2]):
        fed = feeds | {"x0": ROWS[: len(choices)], "x1": np.eye(4, dtype=np.float32)[choices]}
        rows = model.profile(fed).rows
        assert sum("MatMul" in row.kernel for row in rows) == 2 * len(set(choices))
        kernels.append((len(rows), model.lowerings))
    assert kernels[0] == kernels[1] < kernels[2] < kernels[3]
    assert kernels[0][1] == kernels[3][1]
