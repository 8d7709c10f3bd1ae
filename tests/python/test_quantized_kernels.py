"""Weights that stay quantized, and DequantizeLinear read as integer arithmetic."""

import re

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.peers import codes, normal

import sardonyx as sx
from sardonyx.testing import get_target

INTEGERS = ["int2", "uint2", "int4", "uint4", "int8", "uint8"]
FLOAT8S = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
# One tile, a tile and a remainder, the float product, and two blocks of it.
ROWS = [(1, 1), (2, 3), (1, 17), (2, 80)]


def build(nodes, constants, example, outputs=("y",), opset=25):
    """A model whose input x has the dtype and the last axis of `example`."""
    shape = [None] * (example.ndim - 1) + [example.shape[-1] if example.dtype.kind != "i" else None]
    graph = helper.make_graph(
        nodes,
        "quantized",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(example.dtype), shape)],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def draw(dtype, *shape, seed=0):
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    if "float" in dtype.name:
        values = codes(*shape, high=2 ** ml_dtypes.finfo(dtype).bits - 1, seed=seed).view(dtype)
        return np.where(np.isfinite(values), values, np.zeros((), dtype))
    limits = ml_dtypes.iinfo(dtype)
    return codes(*shape, dtype=np.int16, low=limits.min, high=limits.max, seed=seed).astype(dtype)


def dequantized(dtype, shape, granularity, depth_axis, zero_points=True):
    """A DequantizeLinear that gives w, its constants, and the value of w."""
    parameter_shape, attributes = [], {}
    if granularity == "channel":
        parameter_shape = [1 if axis == depth_axis else extent for axis, extent in enumerate(shape)]
        attributes = {"axis": 1 - depth_axis}
    elif granularity != "tensor":
        parameter_shape = list(shape)
        parameter_shape[depth_axis] = -(-shape[depth_axis] // granularity)
        attributes = {"axis": depth_axis, "block_size": granularity}
    weights = draw(dtype, *shape)
    parameters = {"scale": np.abs(normal(*parameter_shape)) + np.float32(0.1)}
    if zero_points and dtype in INTEGERS:
        parameters["zero"] = draw(dtype, *parameter_shape, seed=1)

    def spread(parameter):
        if isinstance(granularity, int):
            parameter = parameter.repeat(granularity, depth_axis)[: shape[0], : shape[1]]
        return parameter.astype(np.float64)

    value = (weights.astype(np.float64) - spread(parameters.get("zero", np.zeros(parameter_shape)))) * spread(
        parameters["scale"]
    )
    if granularity == "channel":
        parameters = {name: parameter.ravel() for name, parameter in parameters.items()}
    node = helper.make_node("DequantizeLinear", ["codes", *parameters], ["w"], **attributes)
    return node, {"codes": weights, **parameters}, value


def assert_near(got, want, tolerance=2e-6):
    assert got.shape == want.shape
    assert np.linalg.norm(got.astype(np.float64) - want) <= tolerance * np.linalg.norm(want)


@pytest.mark.parametrize("granularity", ["tensor", "channel", 24])
@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOAT8S, "float4_e2m1fn"])
@pytest.mark.parametrize("transposed", [False, True])
def test_dequantized_weights_stay_packed(isa, dtype, granularity, transposed):
    depth, columns = (72 if granularity == 24 else 77), 69
    shape = (columns, depth) if transposed else (depth, columns)
    node, constants, w = dequantized(dtype, shape, granularity, int(transposed), zero_points=transposed)
    turn = helper.make_node("Transpose", ["w"], ["b"], perm=[1, 0] if transposed else [0, 1])
    nodes = [node, turn, helper.make_node("MatMul", ["x", "b"], ["y"])]
    model = sx.load(build(nodes, constants, normal(1, 1, depth)))
    for rows in ROWS:
        x = normal(*rows, depth)
        assert_near(model(x), x @ (w.T if transposed else w))
    assert "QuantizedMatMul" in model.explain({"x": x})


@pytest.mark.parametrize("block", [12, 32])
def test_blocks_that_the_kernel_declines(block):
    node, constants, w = dequantized("int4", (84, 64), block, 0)
    x = normal(3, 84)
    assert_near(sx.load(build([node, helper.make_node("MatMul", ["x", "w"], ["y"])], constants, x))(x), x @ w)


@pytest.mark.parametrize("dtype", ["int8", "uint4", "float8_e4m3fn"])
@pytest.mark.parametrize(
    ("op_type", "image", "shape", "attributes"),
    [
        ("Conv", (1, 32, 9), (48, 32, 3), {}),
        ("ConvTranspose", (1, 32, 9), (32, 48, 5), {"strides": [2]}),
        ("RNN", (4, 2, 8), (1, 72, 72), {"hidden_size": 72}),
    ],
)
def test_kernels_that_cannot_read_codes_get_weights_that_are_dequantized_once(
    dtype, op_type, image, shape, attributes
):
    node, constants, _ = dequantized(dtype, shape, "tensor", 1)
    constants["scale"] /= 4096
    constants["u"] = normal(1, 72, 8)
    layer = helper.make_node(
        op_type, ["x", "u", "w"] if op_type == "RNN" else ["x", "w"], ["y"], **attributes
    )
    x = normal(*image)
    w = sx.load(build([node], constants, x, ["w"]))(x)
    model, floats = (
        sx.load(build([node, layer], constants, x)),
        sx.load(build([layer], constants | {"w": w}, x)),
    )
    np.testing.assert_array_equal(model(x), floats(x))
    assert len(model.profile({"x": x}).rows) == len(floats.profile({"x": x}).rows)


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize("scale", [0, np.inf, np.nan, 1e-44, -3e38])
def test_weights_are_dequantized_as_the_operator_would_whatever_their_scale(scale, is_fed):
    node, constants, _ = dequantized("int8", (48, 32, 3), "tensor", 1)
    layer = helper.make_node("Conv", ["x", "w"], ["y"])
    x = normal(1, 32, 9)
    constants["scale"] = np.full_like(constants["scale"], scale)
    w = sx.load(build([node], constants, x, ["w"]))(x)
    want = sx.load(build([layer], constants | {"w": w}, x))(x)
    model, feeds = build([node, layer], constants, x), {"x": x}
    if is_fed:
        model.graph.input.append(helper.make_tensor_value_info("scale", TensorProto.FLOAT, None))
        feeds["scale"] = constants["scale"]
    loaded = sx.load(model)
    if is_fed:
        loaded.run(feeds | {"scale": np.ones_like(feeds["scale"])})
    np.testing.assert_array_equal(loaded.run(feeds)["y"], want)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_step_does_not_part_weights_from_their_product(transposed):
    node, constants, w = dequantized("int8", (96, 96), "tensor", 0)
    nodes = [
        node,
        helper.make_node("Transpose", ["w"], ["b"], perm=[1, 0] if transposed else [0, 1]),
        helper.make_node("NonZero", ["x"], ["found"]),
        helper.make_node("MatMul", ["x", "b"], ["y"]),
    ]
    x = normal(3, 96)
    model = sx.load(build(nodes, constants, x, ["y", "found"]))
    assert_near(model.run({"x": x})["y"], x @ (w.T if transposed else w))
    assert "QuantizedMatMul" in model.explain({"x": x})


def test_gemm_with_a_deep_product_and_an_epilogue():
    node, constants, w = dequantized("int8", (40, 1203), "channel", 1)
    gemm = helper.make_node("Gemm", ["x", "w", "c"], ["sums"], transB=1, alpha=0.5)
    nodes = [node, gemm, helper.make_node("Relu", ["sums"], ["y"])]
    model = sx.load(build(nodes, constants | {"c": normal(40)}, normal(1, 1203)))
    for rows in (0, 1, 30):
        x = normal(1203, rows).T
        assert_near(model(x), np.maximum(0.5 * x @ w.T + normal(40), 0))


@pytest.mark.parametrize("dtype", FLOAT8S)
def test_every_float8_code(isa, dtype):
    weights = np.zeros((24, 256), np.uint8)
    weights[5] = np.arange(256)
    weights = weights.view(getattr(ml_dtypes, dtype))
    nodes = [
        helper.make_node("DequantizeLinear", ["codes", "scale"], ["w"]),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    model = sx.load(build(nodes, {"codes": weights, "scale": np.float32(2)}, normal(1, 24)))
    for rows in (1, 20):
        np.testing.assert_array_equal(model(np.ones((rows, 24), np.float32))[0], 2 * weights[5].astype("f4"))


@pytest.mark.parametrize("dtype", ["int2", "int4", "int8", "float8_e4m3fn"])
@pytest.mark.parametrize("transposed", [False, True])
def test_packed_codes_can_still_be_read(dtype, transposed):
    node, constants, _ = dequantized(dtype, (133, 133), "channel", int(transposed))
    nodes = [node, helper.make_node("Gemm", ["x", "w"], ["y"], transB=int(transposed))]
    feeds = {"x": normal(1, 133)}
    model = sx.load(build(nodes, constants, feeds["x"]))
    model.run(feeds)
    assert model.run(feeds, outputs=["codes"])["codes"].tobytes() == constants["codes"].tobytes()


def matmul_n_bits(bits, block, zero_points, level, depth=200, columns=37, dtype=np.float32, scales=None):
    blocks = -(-depth // block)
    constants = {
        "codes": codes(columns, blocks, block * bits // 8),
        "scales": normal(columns, blocks, dtype=dtype) if scales is None else scales,
    }
    if zero_points == "packed":
        constants["zero"] = codes(columns, -(-blocks * bits // 8), seed=1)
    elif zero_points == "float":
        constants["zero"] = normal(columns, blocks, dtype=dtype, seed=1) + dtype(2 ** (bits - 1))
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    node = helper.make_node("MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", **attributes)
    return build([node], constants, normal(1, 1, depth, dtype=dtype), opset=21)


def rounded_to_int8(x, block):
    parts = np.split(x, range(block, x.shape[-1], block), axis=-1)
    factors = [127 / np.abs(part).max(axis=-1, keepdims=True) for part in parts]
    return np.concatenate([np.rint(p * f) / f for p, f in zip(parts, factors, strict=True)], axis=-1)


@pytest.mark.parametrize("block", [16, 32, 128])
@pytest.mark.parametrize(
    ("bits", "zero_points"), [(2, None), (4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed")]
)
def test_matmul_n_bits(isa, bits, block, zero_points):
    exact, rounding = (sx.load(matmul_n_bits(bits, block, zero_points, level)) for level in (0, 4))
    peer = get_target("onnxruntime").load(matmul_n_bits(bits, block, zero_points, 0))
    for rows in ROWS:
        x = normal(*rows, 200)
        assert_near(exact(x), peer.run({"x": x})["y"])
        assert_near(rounding(x), exact(rounded_to_int8(x, block) if bits <= 4 else x))
    assert ("int8 rows" in rounding.explain({"x": x})) == (bits <= 4)


@pytest.mark.parametrize("block", [16, 32, 128])
@pytest.mark.parametrize("code", [0xFF, None])
def test_int8_rows_give_the_same_bits_with_any_feature_and_any_neighbours(features, monkeypatch, block, code):
    source, exact = (matmul_n_bits(4, block, "packed", level, columns=150) for level in (4, 0))
    x = normal(1, 9, 200)
    if code:  # The largest sums.
        for weights in (source.graph.initializer[0], exact.graph.initializer[0]):
            weights.raw_data = bytes([code]) * len(weights.raw_data)
        x[0, :2] = [[1], [-1]]
    model = sx.load(source)
    assert_near(model(x), sx.load(exact)(rounded_to_int8(x, block)))
    monkeypatch.setenv("SARDONYX_FEATURES", "none")
    plain = sx.load(source)
    np.testing.assert_array_equal(model(x), np.concatenate([plain(x[:, [row]]) for row in range(9)], axis=1))


@pytest.mark.parametrize(("bits", "zero_points", "level"), [(4, None, 4), (4, "float", 0), (8, "packed", 0)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_scales_are_kept_as_bfloat16_only_if_that_is_exact(isa, bits, zero_points, level, dtype):
    scales = normal(150, 7).astype(ml_dtypes.bfloat16).astype(dtype)
    scales[3] = 0
    near_miss = scales.copy()
    near_miss[-1, -1] = np.nextafter(scales[-1, -1], dtype(9))
    narrow, wide = (
        sx.load(matmul_n_bits(bits, 32, zero_points, level, columns=150, dtype=dtype, scales=each))
        for each in (scales, near_miss)
    )
    for rows in ROWS:
        x = normal(*rows, 200, dtype=dtype)
        np.testing.assert_array_equal(narrow(x)[..., :-1], wide(x)[..., :-1])
    assert "bfloat16 scales" in narrow.explain({"x": x})
    assert "bfloat16 scales" not in wide.explain({"x": x})


def test_matmul_n_bits_in_float16():
    source, x = matmul_n_bits(4, 32, "packed", 0, dtype=np.float16), normal(2, 3, 200, dtype=np.float16)
    assert_near(sx.load(source)(x), get_target("onnxruntime").run(source, {"x": x})["y"].astype("f8"), 2e-3)


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("special", [np.inf, np.nan, 1e36])
def test_rows_that_are_not_ordinary(level, special):
    model = sx.load(matmul_n_bits(4, 32, None, level))
    weights = sx.load(matmul_n_bits(4, 32, None, 0))(np.eye(200, dtype=np.float32)[None])[0]
    x = np.zeros((1, 1, 200), np.float32)
    x[..., 3] = special
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(model(x)[0, 0], np.float32(special) * weights[3], rtol=1e-6)


@pytest.mark.parametrize("granularity", ["tensor", "channel", 16])
@pytest.mark.parametrize("dtype", ["int4", "uint8", "float8_e4m3fn"])
def test_gather_dequantizes_only_its_rows(dtype, granularity):
    node, constants, table = dequantized(dtype, (1001, 48), granularity, 1)
    x = codes(2, 5, dtype=np.int64, low=-1001, high=1000)
    model = sx.load(build([node, helper.make_node("Gather", ["w", "x"], ["y"])], constants, x))
    assert_near(model(x), table[x])
    assert "float32[1001" not in model.explain({"x": x})
    with pytest.raises(sx.InputError, match="1001"):
        model(np.array([[1001]]))


@pytest.mark.parametrize("activations", [np.uint8, np.int8])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("columns", [8, 70])
@pytest.mark.parametrize("operator", ["MatMul", "Conv"])
def test_pairs_become_integer_products(operator, columns, per_channel, activations):
    is_conv = operator == "Conv"
    x = normal(2, 6, 9, 11)
    parameter_shape = [columns] if per_channel else []
    constants = {
        "x_scale": np.float32(0.02),
        "x_zero": activations(100 if activations is np.uint8 else -20),
        "codes": draw("int8", *((columns, 6, 3, 3) if is_conv else (11, columns))),
        "scale": np.abs(normal(*parameter_shape)),
        "zero": draw("int8", *parameter_shape, seed=1),
    }
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "x_scale", "x_zero"], ["x_codes"]),
        helper.make_node("DequantizeLinear", ["x_codes", "x_scale", "x_zero"], ["a"]),
        helper.make_node("DequantizeLinear", ["codes", "scale", "zero"], ["w"], axis=0 if is_conv else 1),
        helper.make_node(operator, ["a", "w"], ["y"], **({"pads": [1, 1, 1, 1]} if is_conv else {})),
    ]
    source = build(nodes, constants, x)
    model = sx.load(source)
    assert_near(model(x), sx.load(source, optimize=False)(x))
    (line,) = (
        line
        for line in model.explain({"x": x}).splitlines()
        if operator in line and re.search(r"int(8|16)\[", line)
    )
    assert "float32[2, 9, 11, 6]" not in line


@pytest.mark.parametrize(
    ("channels", "filters", "pads"), [(32, 32, [1, 1, 1, 1]), (45, 70, [0, 3, 2, 0]), (917, 33, [1, 0, 1, 0])]
)
@pytest.mark.parametrize("extreme", [False, True])
def test_integer_winograd_is_exact(isa, monkeypatch, channels, filters, pads, extreme):
    monkeypatch.setenv("SARDONYX_FEATURES", "none")  # Dot products of bytes are quicker than the transforms.

    def tensor(*shape):
        return np.full(shape, 255, np.uint8) if extreme else codes(*shape)

    zero = np.uint8(0 if extreme else 77)
    constants = {"w": tensor(filters, channels, 3, 3), "zero": zero}
    node = helper.make_node("ConvInteger", ["x", "w", "zero", "zero"], ["y"], pads=pads)
    source = build([node], constants, tensor(1, channels, 7, 9))
    model, direct = sx.load(source), sx.load(source, optimize=False)
    for images, height in ((1, 7), (3, 12), (2, 1)):
        x = tensor(images, channels, height, 9)
        np.testing.assert_array_equal(model(x), direct(x))
        assert height == 1 or "Winograd" in model.explain({"x": x})


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(
    ("channels", "form"), [(32, "F(4)"), (114, "F(4)"), (115, "F(2)"), (1820, "F(2)"), (1830, "direct")]
)
def test_integer_winograd_runs_as_far_as_its_sums_have_room(isa, monkeypatch, dtype, channels, form):
    """Filter 0 and image 0 give the largest sum. The other extremes strain the transforms."""
    monkeypatch.setenv("SARDONYX_FEATURES", "none")
    w = np.where(codes(64, channels, 3, 3) < 128, -128, 127)
    x = np.where(codes(2, 1, 22, 23, seed=1) < 128, 0, 255).repeat(channels, 1)
    w[0], x[0] = -128, 255
    w_zero = dtype(0 if dtype is np.int8 else 128)
    constants = {"w": (w + w_zero).astype(dtype), "x_zero": np.uint8(0), "w_zero": w_zero}
    node = helper.make_node("ConvInteger", ["x", "w", "x_zero", "w_zero"], ["y"])
    feeds = {"x": x.astype(np.uint8)}
    model = sx.load(build([node], constants, feeds["x"]))
    windows = np.lib.stride_tricks.sliding_window_view(x[:, 0], (3, 3), (1, 2))
    np.testing.assert_array_equal(model(**feeds), np.einsum("nyxij,fij->nfyx", windows, w.sum(1)))
    assert form in model.explain(feeds)


def weights_with_outliers(*shape, dtype):
    """Small, but for a few at either end of the range, whose products would saturate in 16 bits."""
    weights = codes(*shape, dtype=np.int8, low=-64, high=64)
    for index, extreme in enumerate((127, -128)):
        block = tuple(slice(index, index + 4) if axis < 2 else -index for axis in range(len(shape)))
        weights[block] = extreme
    weights.flat[-1] = 127
    return weights if dtype is np.int8 else (weights.astype(np.int16) + 128).astype(np.uint8)


def loud_activations(*shape, dtype):
    return np.where(codes(*shape, seed=1) < 200, np.iinfo(dtype).max, codes(*shape, dtype=dtype)).astype(
        dtype
    )


@pytest.mark.parametrize("weights", [np.int8, np.uint8])
@pytest.mark.parametrize("activations", [np.int8, np.uint8])
@pytest.mark.parametrize(("depth", "columns"), [(103, 101), (13001, 5)])
def test_byte_products_never_saturate(isa, features, depth, columns, activations, weights):
    constants = {
        "w": weights_with_outliers(depth, columns, dtype=weights),
        "x_zero": activations(9),
        "w_zero": weights(0 if weights is np.int8 else 131),
    }
    node = helper.make_node("MatMulInteger", ["x", "w", "x_zero", "w_zero"], ["y"])
    model = sx.load(build([node], constants, np.zeros((1, depth), activations)))
    for rows in (1, 2, 7, 161):
        x = loud_activations(rows, depth, dtype=activations)
        want = (x.astype(np.int64) - 9) @ (constants["w"].astype(np.int64) - constants["w_zero"])
        np.testing.assert_array_equal(model(x), want)
    assert ("int8 weights" in model.explain({"x": x})) == (isa != "baseline" or features != "none")


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize("weight", [-128, 127, None])
def test_byte_products_of_any_weights_are_exact(features, weight, is_fed):
    w = (
        codes(301, 70, dtype=np.int8, low=-128, high=127)
        if weight is None
        else np.full((301, 70), weight, np.int8)
    )
    x = loud_activations(29, 301, dtype=np.uint8)
    source = build([helper.make_node("MatMulInteger", ["x", "w"], ["y"])], {} if is_fed else {"w": w}, x)
    if is_fed:
        source.graph.input.append(helper.make_tensor_value_info("w", TensorProto.INT8, w.shape))
    model = sx.load(source)
    for rows in (x, x[:1], x[:2]):
        got = model(rows, w) if is_fed else model(rows)
        np.testing.assert_array_equal(got, rows.astype(np.int64) @ w.astype(np.int64))


@pytest.mark.parametrize("large", [False, True])
def test_packed_bytes_can_still_be_read(features, large):
    w = (
        codes(301, 70, dtype=np.int8, low=-128, high=127)
        if large
        else weights_with_outliers(301, 70, dtype=np.int8)
    )
    feeds = {"x": codes(3, 301)}
    model = sx.load(build([helper.make_node("MatMulInteger", ["x", "w"], ["y"])], {"w": w}, feeds["x"]))
    before = model.run(feeds)["y"]
    np.testing.assert_array_equal(model.run(feeds, outputs=["w"])["w"], w)
    np.testing.assert_array_equal(model.run(feeds)["y"], before)


def test_features_must_be_named(monkeypatch):
    monkeypatch.setenv("SARDONYX_FEATURES", "amx")
    assert not sx.targets()[0].available
    with pytest.raises(sx.TargetError, match=r"SARDONYX_FEATURES must be 'none'.*got 'amx'"):
        sx.load(build([helper.make_node("Neg", ["x"], ["y"])], {}, normal(2)))


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(77), np.int8(-128), np.int8(5)])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((70, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
        ((40, 35, 3, 3), {"pads": [1, 0, 1, 2]}),
        ((40, 35, 3, 3), {"pads": [2, 1, 0, 2], "dilations": [2, 1], "strides": [1, 3]}),
        ((40, 35, 3, 3), {"pads": [12, 7, 12, 7], "dilations": [12, 7]}),
        ((66, 18, 3, 3), {"group": 2}),
        ((101, 103, 1, 1), {}),
    ],
)
def test_byte_convolutions_never_saturate(features, shape, attributes, zero):
    weights = weights_with_outliers(*shape, dtype=np.int8)
    x = loud_activations(2, shape[1] * attributes.get("group", 1), 11, 9, dtype=zero.dtype)
    node = helper.make_node("ConvInteger", ["x", "w", "zero"], ["y"], **attributes)
    model = sx.load(build([node], {"w": weights, "zero": zero}, x))
    centred = np.float64(x) - zero
    exact = build(
        [helper.make_node("Conv", ["x", "w"], ["y"], **attributes)], {"w": np.float64(weights)}, centred
    )
    want = get_target("reference").run(exact, {"x": centred})["y"]
    np.testing.assert_array_equal(model(x), want)


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize("w_zero", [np.uint8(0), np.uint8(128), np.uint8(255), np.int8(-128), "each"])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((64, 19, 1, 1), {}),
        ((64, 19, 1, 1), {"pads": [2, 0, 1, 3], "strides": [2, 3]}),
        ((70, 33, 3, 3), {"pads": [1, 0, 4, 2]}),
        ((70, 3, 2, 3), {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
        ((65, 17, 3), {"pads": [5, 1], "dilations": [3]}),
        ((63, 17, 3), {"pads": [1, 1]}),
        ((66, 9, 3), {"pads": [1, 1], "group": 2}),
    ],
)
def test_zero_points_of_weights_meet_the_padding(target, shape, attributes, w_zero, is_fed):
    w_zero = codes(shape[0], seed=2) if isinstance(w_zero, str) else w_zero
    w = codes(*shape, dtype=w_zero.dtype, seed=3)
    feeds = {"x": codes(2, shape[1] * attributes.get("group", 1), *(7, 6)[: len(shape) - 2])}
    node = helper.make_node("ConvInteger", ["x", "w", "x_zero", "w_zero"], ["y"], **attributes)
    source = build([node], {"w": w, "x_zero": np.uint8(77), "w_zero": w_zero}, feeds["x"])
    if is_fed:
        source.graph.input.append(helper.make_tensor_value_info("x_zero", TensorProto.UINT8, []))
        feeds["x_zero"] = np.array(201, np.uint8)
    x = np.float64(feeds["x"]) - feeds.get("x_zero", 77)
    exact = build(
        [helper.make_node("Conv", ["x", "w"], ["y"], **attributes)], {"w": (np.float64(w).T - w_zero).T}, x
    )
    np.testing.assert_array_equal(target.run(source, feeds)["y"], sx.load(exact)(x))


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(255), np.int8(5)])
@pytest.mark.parametrize("channels", [1, 2, 3, 5, 15, 17])
@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ((5, 5), {"pads": [2, 2, 2, 2]}),
        ((3, 2), {"strides": [2, 2]}),
        ((3, 2), {"strides": [1, 3]}),
        ((3, 1), {"pads": [1, 1, 0, 0]}),
        ((2, 3), {"dilations": [1, 2]}),
        ((9,), {"pads": [0, 12]}),
        ((2, 2, 7), {}),
    ],
)
def test_a_stem_reads_a_line_of_its_window_as_one_run(features, kernel, attributes, channels, zero):
    w = weights_with_outliers(19, channels, *kernel, dtype=np.int8)
    x = codes(2, channels, *(3, 6, 7)[-len(kernel) :], dtype=zero.dtype)
    node = helper.make_node("ConvInteger", ["x", "w", "zero"], ["y"], **attributes)
    centred = np.float64(x) - zero
    exact = build([helper.make_node("Conv", ["x", "w"], ["y"], **attributes)], {"w": np.float64(w)}, centred)
    np.testing.assert_array_equal(
        sx.load(build([node], {"w": w, "zero": zero}, x))(x), sx.load(exact)(centred)
    )


@pytest.mark.parametrize("weights", [np.int8, np.uint8])
def test_a_zero_point_that_is_fed_does_not_fill_a_wide_padding(weights):
    w, x = codes(8, 4, 3, 3, dtype=weights), codes(1, 4, 5, 5)
    node = helper.make_node("ConvInteger", ["x", "w", "zero"], ["y"], pads=[9999] * 4, dilations=[9999] * 2)
    source = build([node], {"w": w}, x)
    source.graph.input.append(helper.make_tensor_value_info("zero", TensorProto.UINT8, []))
    got = sx.load(source, memory_limit=1 << 20)(x, np.uint8(9))
    np.testing.assert_array_equal(got, np.einsum("nchw,fc->nfhw", np.int64(x) - 9, w[..., 1, 1]))
