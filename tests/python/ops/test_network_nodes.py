"""The network operators' validation, and what stays a formula when their sizes change."""

import re

import numpy as np
import onnx
import pytest
from support.one_node import NODE, freeze, one_node
from support.peers import assert_agrees, codes, normal
from support.text_models import f32, i64, ones, text_model

import sardonyx as sx
from sardonyx.testing import assert_close, get_target

pytestmark = pytest.mark.targets("cpu", "cuda*")

IMAGE, FILTERS, STEPS = ones(1, 2, 4, 4), ones(2, 2, 1, 1), [ones(2, 1, 3), ones(1, 2, 3), ones(1, 2, 2)]
HUGE = 2**62


def bad(says, op_type, *inputs, **attributes):
    return pytest.param(op_type, list(inputs), attributes, says, id=f"{op_type}-{says}")


INVALID = [
    bad("dilations must be from 1", "Conv", IMAGE, FILTERS, dilations=[1, HUGE]),
    bad("pads must have 4", "Conv", IMAGE, FILTERS, pads=[1, 1]),
    bad("pads must be from 0", "MaxPool", IMAGE, kernel_shape=[1, 1], pads=[0, 0, 0, -1]),
    bad("auto_pad excludes pads", "Conv", IMAGE, FILTERS, auto_pad="VALID", pads=[1] * 4),
    bad("kernel_shape is", "Conv", IMAGE, FILTERS, kernel_shape=[3, 3]),
    bad("extents must be from 1", "Conv", IMAGE, ones(2, 2, 0, 1)),
    bad("strides must be from 1", "ConvTranspose", IMAGE, FILTERS, strides=[0, 1]),
    bad("crop more", "ConvTranspose", IMAGE, FILTERS, pads=[3, 0, 3, 0]),
    bad("output_shape must have 2", "ConvTranspose", IMAGE, FILTERS, output_shape=[4]),
    bad("offsets must have shape", "DeformConv", IMAGE, FILTERS, ones(1, 2, 3, 4)),
    bad("input must have shape", "Col2Im", ones(1, 4, 5), [3, 3], [2, 2]),
    bad("block_shape must be from 1", "Col2Im", ones(1, 4, 4), [3, 3], [0, 2]),
    bad("p must be positive", "LpPool", IMAGE, kernel_shape=[1, 1], p=0),
    bad(
        "must not be negative",
        "MaxUnpool",
        IMAGE,
        np.zeros((1, 2, 4, 4), np.int64),
        [1, 2, -4, 4],
        kernel_shape=[1, 1],
    ),
    bad("p must be 1 or 2", "LpNormalization", IMAGE, p=3),
    bad("size must be from 1", "LRN", IMAGE, size=0),
    bad("both", "Resize", IMAGE, None, [1.0] * 4, [1, 2, 4, 4]),
    bad("must be positive", "Resize", IMAGE, None, [1.0, 1.0, 1.0, np.nan]),
    bad("cannot be resized", "Resize", IMAGE, None, [1.0, 1.0, 1.0, np.inf]),
    bad(
        "needs the input roi",
        "Resize",
        IMAGE,
        None,
        [1.0] * 4,
        coordinate_transformation_mode="tf_crop_and_resize",
    ),
    bad("grid must have shape", "GridSample", IMAGE, ones(1, 2, 2, 3)),
    bad("theta must have shape", "AffineGrid", ones(1, 2, 3), [1, 1, 2, 2, 2]),
    bad("samples per bin", "RoiAlign", IMAGE, f32([[0, 0, 1, np.inf]]), i64([0])),
    bad("pooled_shape must be from 1", "MaxRoiPool", IMAGE, ones(1, 5), pooled_shape=[0, 1]),
    bad("boxes must have shape", "NonMaxSuppression", ones(1, 3, 4), ones(1, 1, 2)),
    bad("letters and at most one ellipsis", "Einsum", IMAGE, equation="a...b..."),
    bad("letters and at most one ellipsis", "Einsum", ones(2), equation="é"),
    bad("has 2 operands", "Einsum", IMAGE, equation="abcd,e"),
    bad("scale must have shape", "QuantizeLinear", IMAGE, ones(1, 2, 4, 3), axis=3, block_size=2),
    bad("must be a quantized type", "QuantizeLinear", IMAGE, f32(1), output_dtype=1),
    bad("must fit in int64", "Pack", codes(4), radix=3, group_size=2**31 - 1),
    bad("codes take 2 words", "Unpack", codes(4), i64(5), bits=3),
    bad("format must be", "DequantizePacked", codes(18), format="q4_0", shape=[32]),
    bad("x must have shape", "DequantizePacked", codes(17), format="gguf:q4_0", shape=[32]),
    bad("activations must be", "RNN", *STEPS, activations=["Swish"]),
    bad("activations must have 2", "RNN", *STEPS, direction="bidirectional", activations=["Tanh"]),
    bad("given together", "Attention", IMAGE, IMAGE, IMAGE, None, IMAGE),
    bad("attn_mask must broadcast", "Attention", IMAGE, IMAGE, IMAGE, ones(3, 4)),
    bad("cannot rotate", "RotaryEmbedding", IMAGE, ones(1, 4, 3), ones(1, 4, 3), rotary_embedding_dim=6),
    bad("needs decay", "LinearAttention", *[ones(1, 2, 4)] * 3, q_num_heads=1, kv_num_heads=1, outputs=2),
]


INVALID_EXPERIMENTAL = [
    bad("without the ATen fallback", "ATen", IMAGE, operator="relu"),
    bad("'X' must be a tensor of one of", "Affine", i64([1])),
    bad("'beta' is missing", "ScaledTanh", IMAGE, alpha=1.0),
    bad("bias must have shape", "ImageScaler", IMAGE, bias=[1.0]),
    bad("border must have 4", "Crop", IMAGE, border=[1, 1]),
    bad("must stay inside the image", "Crop", IMAGE, border=[3, 0, 2, 0]),
    bad("must stay inside the image", "Crop", IMAGE, border=[1, 0, 0, 0], scale=[1, 4]),
    bad("takes 3 to 4 inputs", "DynamicSlice", IMAGE, [0]),
    bad("excludes the attribute shape", "ConstantFill", IMAGE, shape=[1]),
    bad("need an input", "ConstantFill", input_as_shape=1),
    bad("must not be negative", "ConstantFill", shape=[-1]),
    bad("values must fill", "GivenTensorFill", shape=[3], values=[1.0]),
    bad("gates must have shape", "GRUUnit", ones(1, 1, 2), ones(1, 1, 4), [1], [0]),
    bad("inner sizes differ", "FC", IMAGE, ones(1, 3), ones(1)),
    bad("no attribute 'axes'", "MeanVarianceNormalization", IMAGE, axes=[0]),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "says"), INVALID_EXPERIMENTAL)
def test_so_does_that_of_an_experimental_operator(target, op_type, inputs, attributes, says):
    with pytest.raises(sx.Error, match=f"'{NODE}'.*{says}"):
        target.run(*one_node(op_type, inputs, opset=8, **attributes))


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("ImageScaler", {"scale": 0.1, "bias": [1.0, 2.0, 3.0]}),
        ("Crop", {"border": [1, 2, 3, 0]}),
        ("Crop", {"border": [1, 2, 0, 0], "scale": [2, 3]}),
        ("ParametricSoftplus", {"alpha": 0.3, "beta": -2.0}),
        ("ScaledTanh", {"alpha": 0.3, "beta": -2.0}),
        ("MeanVarianceNormalization", {}),
        ("MeanVarianceNormalization", {"across_channels": 1}),
        ("MeanVarianceNormalization", {"normalize_variance": 0}),
    ],
)
def test_experimental_operators_agree_with_onnx_runtime(target, op_type, attributes):
    assert_agrees(target, "onnxruntime", op_type, [normal(2, 3, 5, 6)], opset=8, **attributes)


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "says"), INVALID)
def test_the_error_says_what_is_wrong(target, op_type, inputs, attributes, says):
    with pytest.raises(sx.Error, match=f"'{NODE}'.*{says}"):
        target.run(*one_node(op_type, inputs, opset=29, **attributes))


def image(size):
    return normal(size // 4, 2, size, size + 3)


SIZED = [
    ("Conv", image, [normal(3, 2, 3, 3)], {"auto_pad": "SAME_LOWER", "strides": [2, 3]}),
    ("ConvTranspose", image, [normal(2, 3, 3, 4)], {"strides": [2, 3], "pads": [1, 0, 1, 2]}),
    (
        "AveragePool",
        lambda size: image(2 * size),
        [],
        {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2]},
    ),
    ("Resize", image, [None, [1.0, 1.0, 2.0, 2.0]], {}),
    ("Resize", image, [None, [1.0, 1.0, 1.5, 2.5]], {"mode": "linear"}),
    ("Resize", image, [None, None, [5, 4]], {"mode": "cubic", "antialias": 1, "axes": [2, 3]}),
    ("InstanceNormalization", image, [normal(2), normal(2)], {}),
    ("Einsum", image, [normal(2, 5)], {"equation": "nchw,cd->ndhw"}),
]


@pytest.mark.parametrize(("op_type", "make", "others", "attributes"), SIZED, ids=[case[0] for case in SIZED])
def test_one_lowering_serves_every_size(target, op_type, make, others, attributes):
    model, feeds = one_node(op_type, [make(8), *others], **attributes)
    freeze(model, feeds, keep=["x0"])
    loaded = sx.load(model, target=target)
    for size in (9, 12, 15, 8):
        feeds = {"x0": make(size)}
        assert_close(loaded.run(feeds), get_target("onnxruntime").run(model, feeds), rtol=1e-4, atol=1e-4)
    assert loaded.lowerings == 1


def test_one_lowering_serves_every_fed_scale(target):
    model, _ = one_node("Resize", [ones(1), None, f32([1])], mode="linear")
    loaded = sx.load(model, target=target)
    assert [len(loaded(ones(40), f32([scale]))) for scale in (0.7, 1.3, 2, 13 / 7)] == [28, 52, 80, 74]
    assert loaded.lowerings == 1


@pytest.mark.parametrize(
    ("weights", "stored", "precision"),
    [
        ("w = Identity (c)", normal(8, 8, 4, 4), None),
        ("w = Identity (c)", normal(8, 8, 4, 4), "float16"),
        ("w = Cast <to=1> (c)", normal(8, 8, 4, 4, dtype=np.float16), None),
        ("s = Constant <value_float=0.1> () w = DequantizeLinear (c, s)", codes(8, 8, 4, 4), None),
        ("n = ReduceL2 (c) w = Div (c, n)", normal(8, 8, 4, 4), None),
    ],
    ids=["stored", "narrowed", "widened", "dequantized", "normalized"],
)
def test_finite_constant_weights_take_the_quick_transposed_convolution(target, weights, stored, precision):
    feeds = {"x": normal(1, 8, 9, 9), "c": stored}
    model = text_model(f"{weights} y = ConvTranspose <strides=[2, 2], pads=[1, 1, 1, 1]> (x, w)", feeds)

    def sums_blocks(feeds):
        kernels = sx.load(model, target=target, precision=precision).explain(feeds)
        return re.search(r"Reduce .*\n.*y_node", kernels)

    assert sums_blocks(feeds)
    assert not sums_blocks(freeze(model, feeds, keep=["x"]))


@pytest.mark.targets("cpu")
@pytest.mark.parametrize(
    ("image", "kernel", "attributes"),
    [
        ((1, 1), (4, 4), {}),
        ((1, 1), (5, 3), {"group": 2, "dilations": [1, 2], "pads": [1, 0, 0, 1]}),
        ((1, 1), (7, 7), {"strides": [2, 3], "output_padding": [1, 2]}),
        ((1,), (9,), {}),
        ((1, 2), (4, 4), {}),
    ],
)
def test_a_transposed_convolution_of_few_pixels(target, image, kernel, attributes):
    inputs = [
        normal(2, 64, *image),
        normal(64, 5, *kernel, scale=0.1),
        normal(5 * attributes.get("group", 1)),
    ]
    assert_agrees(target, "onnxruntime", "ConvTranspose", inputs, **attributes)


@pytest.mark.parametrize(
    ("op_type", "others", "attributes"),
    [
        ("ConvTranspose", [normal(32, 8, 3, 3)], {"dilations": [2, 2]}),
        ("Resize", [None, None, [1, 32, 7, 7]], {"mode": "linear"}),
        ("Einsum", [normal(32, 9), normal(32, 6)], {"equation": "nchw,cd,ce->nhwde"}),
    ],
)
def test_the_bits_do_not_depend_on_the_sizes_of_earlier_runs(target, op_type, others, attributes):
    model, feeds = one_node(op_type, [normal(1, 32, 1, 1), *others], **attributes)
    freeze(model, feeds, keep=["x0"])
    model.graph.input[0].type.tensor_type.ClearField("shape")
    used = target.load(model)
    for size in [(1, 1), (4, 5), (20, 19), (3, 30)]:
        feeds = {"x0": normal(1, 32, *size)}
        np.testing.assert_array_equal(used.run(feeds)["y0"], target.load(model).run(feeds)["y0"])


@pytest.mark.known_failing_targets("cuda*", reason="there the steps are unrolled for each length")
def test_one_lowering_serves_every_sequence_length(target):
    model, feeds = one_node("GRU", [normal(3, 2, 4), normal(1, 6, 4), normal(1, 6, 2)], hidden_size=2)
    freeze(model, feeds, keep=["x0"])
    loaded = sx.load(model, target=target)
    assert [loaded(normal(steps, 2, 4)).shape[0] for steps in (3, 50, 7)] == [3, 50, 7]
    assert loaded.lowerings == 1


def test_decoding_with_a_cache_lowers_nothing_new(target):
    token, cache = normal(1, 1, 16), normal(1, 1, 2, 16)
    inputs = [token, token, token, cache, cache, np.array([2], np.int32), np.array(3, np.int32)]
    model, feeds = one_node(
        "GroupQueryAttention", inputs, 3, domain="com.microsoft", num_heads=1, kv_num_heads=1
    )
    loaded, counts = sx.load(model, target=target), []
    for length in range(3, 9):
        feeds |= {"x5": np.array([length - 1], np.int32), "x6": np.array(length, np.int32)}
        _, feeds["x3"], feeds["x4"] = loaded.run(feeds).values()
        counts.append(loaded.lowerings)
    assert feeds["x3"].shape == (1, 1, 8, 16)
    assert counts[0] == counts[-1]


@pytest.mark.parametrize("magnitude", [1e-30, 1e30])
def test_a_norm_neither_overflows_nor_vanishes(target, magnitude):
    y = target.run(*one_node("LpNormalization", [f32([[3 * magnitude, -4 * magnitude], [0, 0]])]))["y0"]
    assert_close(y, f32([[0.6, -0.8], [0, 0]]))


def test_layer_normalization_of_float16_with_float32_parameters(target):
    """As PyTorch exports it under autocast, although the schema asks for one type."""
    x, scale = normal(2, 8, dtype=np.float16), normal(8)
    wide = x.astype(np.float64)
    want = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5) * scale + scale
    assert_close(
        target.run(*one_node("LayerNormalization", [x, scale, scale]))["y0"], want.astype(np.float16)
    )


@pytest.mark.parametrize(("op_type", "groups"), [("InstanceNormalization", 6), ("GroupNormalization", 2)])
def test_normalizing_channels_that_are_adjacent_in_memory(target, op_type, groups):
    attributes = f"<num_groups={groups}>" if op_type == "GroupNormalization" else ""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        g (float[n, h, w, 6] x, float[6] scale, float[6] bias) => (y) {{
            image = Transpose <perm=[0, 3, 1, 2]> (x)
            y = {op_type} {attributes} (image, scale, bias)
        }}""")
    x, scale, bias = normal(2, 4, 5, 6) + 100, normal(6), normal(6, seed=1)
    rows = x.astype(np.float64).transpose(0, 3, 1, 2).reshape(2, groups, -1)
    unit = ((rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)).reshape(
        2, 6, 4, 5
    )
    want = (unit * scale[:, None, None] + bias[:, None, None]).astype(np.float32)
    assert_close(target.run(model, {"x": x, "scale": scale, "bias": bias})["y"], want, atol=5e-5)
