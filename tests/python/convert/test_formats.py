"""Each format on each kind of weight, graph and source."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from support.convertible import assert_standard, convert, draws, error_of, model_of, perceptron, stored
from support.peers import normal
from support.real_models import load

import sardonyx as sx

# What rounding to nearest gives normal weights over a few layers, with room to spare.
LIMITS = {"float16": 0.002, "bfloat16": 0.016, "int8": 0.03, "float8_e4m3fn": 0.07, "int4": 0.2}

# The node, the shapes of x and w, and the rank of y.
PRODUCTS = {
    "MatMul": ("MatMul (x, w)", (2, 5, 48), (48, 24), 3),
    "MatMul of a vector": ("MatMul (x, w)", (33,), (33, 24), 1),
    "MatMul on the left": ("MatMul (w, x)", (48, 5), (24, 48), 2),
    "MatMul in batches": ("MatMul (x, w)", (2, 5, 48), (2, 48, 24), 3),
    "MatMul of a Transpose": ("MatMul (x, t)", (5, 48), (24, 48), 2),
    "MatMul of an Identity": ("MatMul (x, i)", (5, 48), (48, 24), 2),
    "Gemm": ("Gemm <alpha = 0.5, beta = 3.0> (x, w, b)", (5, 48), (48, 24), 2),
    "Gemm transposed": ("Gemm <transA = 1, transB = 1> (x, w, b)", (48, 5), (24, 48), 2),
    "Gemm on the left": ("Gemm <transA = 1> (w, x)", (48, 5), (48, 24), 2),
    "Einsum": ('Einsum <equation = "ik,kj->ij"> (x, w)', (5, 48), (48, 24), 2),
    "experts": ("MatMul (x, experts)", (2, 5, 48), (3, 48, 24), 3),
    "Conv": ("Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w, b)", (2, 5, 9, 9), (24, 5, 3, 3), 4),
    "Conv dilated": ("Conv <dilations = [3]> (x, w)", (2, 8, 20), (24, 8, 2), 3),
    "Conv depthwise": ("Conv <group = 24> (x, w, b)", (1, 24, 6, 6), (24, 1, 3, 3), 4),
    "ConvTranspose": ("ConvTranspose (x, w, b)", (1, 6, 4, 4), (6, 24, 2, 2), 4),
    "RNN": ("RNN <hidden_size = 24> (x, w, w)", (2, 3, 24), (1, 24, 24), 4),
}


def assert_converts(source, to, data, unseen, in_onnx_runtime=True):
    before = source.SerializeToString()
    result = convert(source, to, data)
    assert source.SerializeToString() == before
    assert_standard(result.model, source)
    assert not result.kept
    assert 0 < error_of(result.model, source, unseen) < LIMITS[to]
    if in_onnx_runtime and to != "bfloat16":
        assert error_of(result.model, source, unseen, "onnxruntime") < LIMITS[to]
    return result


@pytest.mark.parametrize("to", LIMITS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_weight(name, to):
    node, x, w, rank = PRODUCTS[name]
    aliases = (
        "t = Transpose (w)  i = Identity (w)  k = Constant <value_ints = [2, 0]> ()  experts = Gather (w, k)"
    )
    text = f"g (float{list(x)} x) => (float[{','.join('?' * rank)}] y) {{ {aliases}  y = {node} }}"
    source = model_of(text, w=w, b=(24,))
    if (name, to) == ("Einsum", "bfloat16") and "bfloat16" not in str(
        onnx.defs.get_schema("Einsum", 22).inputs[0].types
    ):
        with pytest.raises(sx.UnsupportedError, match="no float arithmetic that could be converted"):
            convert(source, to)
        return
    # With two samples the ranges are dynamic, and with more they may be calibrated.
    for data in (None, draws(*x, count=4), *[draws(*x, count=2)] * (to == "int8")):
        result = assert_converts(source, to, data, draws(*x, count=2, seed=1))
        assert to in stored(result.model)
        assert "float32" not in stored(result.model)


# The model's type, the stored weight's dtype and shape, and how the factor follows from it.
PREPARED = {
    "widened": ("float", np.float16, (48, 24), "v = Cast <to = 1> (w)"),
    "autocast": ("float16", np.float32, (48, 24), "v = Cast <to = 10> (w)"),
    "reshaped": (
        "float",
        np.float32,
        (6, 8, 24),
        "s = Constant <value_ints = [-1, 24]> ()  v = Reshape (w, s)",
    ),
    "flat": ("float16", np.float16, (1152,), "s = Constant <value_ints = [48, 24]> ()  v = Reshape (w, s)"),
    "renamed": ("float", np.float16, (48, 24), "c = Cast <to = 1> (w)  v = Identity (c)"),
    "all of them": (
        "float",
        np.float16,
        (24, 48, 1),
        "c = Cast <to = 1> (w)  f = Flatten (c)  v = Transpose (f)",
    ),
}


@pytest.mark.parametrize("to", ["int8", "int4", "float8_e4m3fn"])
@pytest.mark.parametrize("name", PREPARED)
def test_a_weight_that_is_cast_or_reshaped_first(name, to):
    working, dtype, shape, nodes = PREPARED[name]
    text = f"g ({working}[n, 48] x) => ({working}[n, 24] y) {{ {nodes}  y = MatMul (x, v) }}"
    source = model_of(text, w=normal(*shape, dtype=dtype))
    data = draws(8, 48, dtype=np.float32 if working == "float" else np.float16)
    assert stored(assert_converts(source, to, data[:6], data[6:]).model)[0] == to


def test_a_weight_that_is_cast_in_each_branch_is_stored_once():
    text = """g (float[n, 48] x, bool c) => (float[n, 24] y) <bool never = {0}, int64[1] axes = {0}> {
        r = If (c) <
            then_branch = t () => (float[n, 24] a) { u = Cast <to = 1> (w)  a = MatMul (x, u) },
            else_branch = e () => (float[n, 24] b) { v = Cast <to = 1> (w)  p = MatMul (x, v)  b = Neg (p) }>
        y = If (never) <
            then_branch = t () => (float[n, 24] d) { wrong = Squeeze (k, axes)  d = Add (r, wrong) },
            else_branch = e () => (float[n, 24] f) { f = Identity (r) }> }"""
    source = model_of(text, w=normal(48, 24, dtype=np.float16), k=(24,))
    model = convert(source, "int8").model
    assert stored(model) == ["int8"]
    data = [{"x": normal(8, 48), "c": np.array(c)} for c in (False, True)]
    assert 0 < error_of(model, source, data) < LIMITS["int8"]


def test_a_cast_weight_that_stays_wide_is_stored_as_it_was():
    text = """g (float[n, 48] x) => (float[n, 24] y, float[n, 24] z) {
        v = Cast <to = 1> (w)  y = MatMul (x, v)  z = MatMul (x, u) }"""
    spoiled = normal(48, 24, dtype=np.float16)
    spoiled[0, 0] = np.inf
    assert sorted(stored(convert(model_of(text, w=spoiled, u=(48, 24)), "int8").model)) == ["float16", "int8"]


@pytest.mark.parametrize("to", LIMITS)
@pytest.mark.parametrize("width", [40, 96])
def test_a_table_and_its_transposed_copy_are_stored_once(width, to):
    table = normal(50, width) * np.float32(np.geomspace(0.01, 10, 50)[:, None])
    text = """g (int64[n, m] x) => (float[n, m, ?] rows, float[n, m, 50] y) {
        rows = Gather (table, x)  y = MatMul (rows, head) }"""
    source = model_of(text, table=table, head=table.T)
    data = [{"x": np.random.default_rng(seed).integers(-50, 50, (4, 30))} for seed in range(6)]
    result = assert_converts(source, to, data[:4], data[4:])
    assert sum(np.prod(t.dims) == table.size for t in result.model.graph.initializer) == 1 + to.endswith("16")
    if (width, to) == (96, "int4"):
        assert "QuantizedMatMul (4-bit" in load(result.model).explain(data[0])
    rows = load(result.model).run({"x": np.arange(50)[None]})["rows"][0]
    assert np.all(np.linalg.norm(rows - table, axis=1) < LIMITS[to] * np.linalg.norm(table, axis=1))


@pytest.mark.parametrize("to", LIMITS)
def test_subgraphs_that_share_names_and_weights(to):
    text = """g (float[n, 32] x) => (float[n, 32] y) <int64 trips = {2}, float zero = {0}> {
        total = ReduceSum <keepdims = 0> (x)  positive = Greater (total, zero)
        start = If (positive) <
            then_branch = t () => (float[n, 32] r) { h = MatMul (x, own)  r = MatMul (h, shared) },
            else_branch = e () => (float[n, 32] r) { h = MatMul (x, own)  r = MatMul (h, shared) }>
        y = Loop (trips, "", start) <body = b (int64 i, bool c, float[n, 32] s) => (bool d, float[n, 32] z) {
            d = Identity (c)  p = MatMul (s, shared)  z = Add (p, s) }> }"""
    source = model_of(text, opset=16, shared=(32, 32))
    for seed, branch in enumerate(source.graph.node[2].attribute):
        branch.g.initializer.append(onnx.numpy_helper.from_array(normal(32, 32, seed=seed + 5), "own"))
    data = [{"x": sign * abs(feeds["x"])} for feeds in draws(16, 32, count=7) for sign in (1, -1)]
    result = assert_converts(source, to, data[:10], data[10:])
    assert stored(result.model).count(to) == 3
    assert result.size_ratio < 0.7
    assert ("GPTQ" in result.method) == (not to.endswith("16"))
    assert_converts(source, to, None, data[10:])


@pytest.mark.parametrize("to", LIMITS)
def test_a_weight_that_two_nodes_share(to):
    source = model_of(
        "g (float[n, 64] x) => (float[n, 64] y) { h = MatMul (x, w)  y = MatMul (h, w) }", w=(64, 64)
    )
    for data in (None, draws(32, 64, count=4)):
        assert stored(assert_converts(source, to, data, draws(8, 64, count=2, seed=1)).model).count(to) == 1


@pytest.mark.parametrize(("to", "opset"), [*zip(LIMITS, [9, 22, 13, 19, 21], strict=True)])
def test_an_old_model_keeps_its_interface_and_metadata(to, opset):
    text = """g (float[batch, 32] x, float[32, 8] w) => (float[batch, ?] y) {
        p = MatMul (x, w)  c = Clip <min = -2.0, max = 2.0> (p)  y = Softmax <axis = 1> (c) }"""
    source = model_of(text, opset=9, ir=3, w=(32, 8))
    onnx.helper.set_model_props(source, {"labels": "a,b"})
    source.doc_string, source.graph.doc_string, source.producer_name, source.model_version = "m", "g", "p", 7
    source.graph.input[0].doc_string = "features"
    model = convert(source, to, draws(4, 32)).model
    del source.graph.input[1]
    assert_standard(model, source)
    assert model.opset_import[0].version == opset
    assert "Flatten" not in [node.op_type for node in model.graph.node]
    assert (model.doc_string, model.graph.doc_string, model.producer_name, model.model_version) == (
        "m",
        "g",
        "p",
        7,
    )
    assert model.metadata_props == source.metadata_props
    source.ir_version = 4
    assert error_of(model, source, draws(3, 32, seed=1)) < LIMITS[to]


@pytest.mark.parametrize("to", ["float16", "int8", "int4"])
def test_functions_and_nodes_out_of_order(to):
    text = """g (float[n, 32] x) => (float[n, 32] y) { y = local.Layer (h, w)  h = local.Layer (x, v) }
        <domain: "local", opset_import: ["": 17]> Layer (a, b) => (c) { p = MatMul (a, b)  c = Tanh (p) }"""
    source = model_of(text, imports=', "local": 1', v=(32, 32), w=(32, 32))
    assert stored(assert_converts(source, to, draws(16, 32), draws(8, 32, seed=1)).model).count(to) == 2


@pytest.mark.parametrize("to", ["float16", "int8", "int4", "float8_e4m3fn"])
@pytest.mark.parametrize(
    ("name", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16), ("double", float)]
)
def test_other_sources_than_float32(name, dtype, to):
    text = f"g ({name}[n, 64] x) => ({name}[n, 32] y) {{ y = MatMul (x, w) }}"
    source, data = model_of(text, w=normal(64, 32, dtype=dtype)), draws(8, 64, dtype=dtype)
    if name == to:
        with pytest.raises(
            sx.UnsupportedError, match="no float arithmetic that could be converted to float16"
        ):
            convert(source, to)
    else:
        model = convert(source, to, data).model
        assert_standard(model, source)
        assert to in stored(model)
        assert error_of(model, source, data) < LIMITS[to]


@pytest.mark.parametrize("to", ["int8", "int4", "float8_e4m3fn"])
def test_odd_weights(to):
    """Channels that are zero, tiny, huge or of one sign; a bias far above the sums; a weight with a NaN."""
    w = normal(16, 64)
    w[0], w[1], w[2], w[3] = 0, w[1] * 1e-30, w[2] * 1e3, abs(w[3])
    source = perceptron(w=w, bias=np.full(16, 100, np.float32))
    assert_converts(source, to, draws(16, 64), draws(8, 64, seed=1))
    assert_converts(source, to, [{"x": np.zeros((0, 64), np.float32)}, *draws(16, 64)], draws(8, 64, seed=1))
    w[5, 5] = np.nan
    assert convert(perceptron(w=w), to).kept == {"third": "its weights are not all finite"}


def test_a_model_without_weights_cannot_be_quantized():
    with pytest.raises(sx.UnsupportedError, match="no float weights"):
        convert(model_of("g (float[2] x) => (float[2] y) { y = Relu (x) }"), "int8")


def test_a_model_that_onnx_cannot_raise_is_refused():
    text = "g (float[n, 8] x) => (float[n, 8] y) { p = MatMul (x, w)  y = Add <broadcast = 1> (p, b) }"
    with pytest.raises(sx.UnsupportedError, match="needs opset 13, and onnx cannot raise the model"):
        convert(model_of(text, opset=6, w=(8, 8), b=(8,)), "int8")


def test_a_raised_model_that_computes_something_else_is_refused(monkeypatch):
    convert_version = onnx.version_converter.convert_version

    def faulty(model, opset):
        raised = convert_version(model, opset)
        raised.graph.node[1].op_type = "Abs"
        return raised

    monkeypatch.setattr(onnx.version_converter, "convert_version", faulty)
    with pytest.raises(sx.UnsupportedError, match="version converter changes this model's outputs"):
        convert(perceptron(), "int4")


@pytest.mark.parametrize("to", LIMITS)
@pytest.mark.parametrize("product", ["MatMul (a, b)", "MatMul (a, a)", "Gemm (t, b)"])
def test_a_product_of_two_weights(product, to):
    """As in a LoRA adapter that was not merged."""
    text = f"""g (float[n, 32] x) => (float[n, 32] y) {{
        t = Transpose (a)  d = {product}  v = Add (w, d)  y = MatMul (x, v) }}"""
    source = model_of(text, a=(32, 32), b=(32, 32), w=(32, 32))
    assert_converts(source, to, draws(16, 32), draws(8, 32, seed=1))


@pytest.mark.parametrize("to", ["float16", "int8", "int4"])
@pytest.mark.parametrize(
    ("call", "slope"), [("Layer", 0.5), ("Layer <slope = 2.0>", 2), ("Block", 0.5), ("Block <s = 3.0>", 3)]
)
def test_the_default_attributes_of_functions(call, slope, to):
    signature, imports = "g (float[n, 32] x) => (float[n, 32] y)", '"": 17, "local": 1'
    text = f"""{signature} {{ h = local.{call} (x, w)  y = local.Layer <slope = 1.0> (h, w) }}
        <domain: "local", opset_import: [{imports}]> Block <s> (a, b) => (c) {{
            c = local.Layer <slope: float = @s> (a, b) }}
        <domain: "local", opset_import: [{imports}]> Layer <slope: float = 0.5> (a, b) => (c) {{
            p = MatMul (a, b)  c = LeakyRelu <alpha: float = @slope> (p) }}"""
    flat = f"{signature} {{ p = MatMul (x, w)  h = LeakyRelu <alpha = {slope:.1f}> (p)  y = MatMul (h, w) }}"
    converted = convert(model_of(text, ir=9, imports=', "local": 1', w=(32, 32)), to).model
    assert error_of(converted, convert(model_of(flat, w=(32, 32)), to).model, draws(8, 32)) < 1e-6


@pytest.mark.parametrize("to", ["float16", "int8", "int4"])
@pytest.mark.parametrize("imports_the_standard", [True, False])
def test_a_domain_that_only_a_function_imports(imports_the_standard, to):
    text = """g (float[n, 32] x) => (float[n, 32] y) { y = local.Layer (x, w) }
        <domain: "local", opset_import: ["": 17, "com.microsoft": 1]> Layer (a, b) => (c) {
            p = MatMul (a, b)  c = com.microsoft.Gelu (p) }"""
    source = model_of(text, imports=', "local": 1', w=(32, 32))
    if not imports_the_standard:
        del source.opset_import[0]
    converted = convert(source, to, draws(16, 32)).model
    onnx.checker.check_model(converted, full_check=True)
    assert 0 < error_of(converted, source, draws(8, 32, seed=1), "onnxruntime") < LIMITS[to]


def test_what_follows_an_operator_that_onnx_infers_no_types_for():
    text = """g (float[n, 32] x) => (float[n, 8] y) {
        s = ai.onnx.ml.Scaler <offset = [0.5], scale = [2.0]> (x)  p = MatMul (s, w)  y = Relu (p) }"""
    result = convert(model_of(text, imports=', "ai.onnx.ml": 1', w=(32, 8)), "float16")
    onnx.checker.check_model(result.model, full_check=True)
    assert stored(result.model) == ["float16"]


@pytest.mark.parametrize("opset", [16, 18])
def test_a_function_at_another_opset_than_its_model(opset):
    text = f"""g (float[n, 32] x) => (float[n, 32] y) {{ y = local.Layer (x, w) }}
        <domain: "local", opset_import: ["": {opset}]> Layer (a, b) => (c) {{
            p = MatMul (a, b)  c = Relu (p) }}"""
    source = model_of(text, imports=', "local": 1', w=(32, 32))
    assert_converts(source, "int8", draws(16, 32), draws(8, 32, seed=1))
