"""verify with an original: a harmless rewrite agrees, and a harmful one is named, whatever its names."""

import json

import numpy as np
import onnx
import pytest
from support.verifying import X, invoke, parse, verify

import sardonyx as sx

RNG = np.random.default_rng(0)
SIGNATURE = "(float[16, 32] x) => (float[16, 32] y)"
WEIGHTS = {f"w{i}": RNG.standard_normal((32, 32), np.float32) / 4 for i in range(3)}
WEIGHTS |= {"b": RNG.standard_normal(32, np.float32), "two": np.float32(2)}
ORIGINAL = parse(
    "a = MatMul(x, w0) c = Add(a, b) d = Relu(c) e = MatMul(d, w1) "
    "f = Mul(e, two) g = Tanh(f) y = MatMul(g, w2)",
    SIGNATURE,
    **WEIGHTS,
)
FEEDS = {"x": RNG.standard_normal((16, 32), np.float32)}
# Fused, folded, spelled out, and with the original's names given to other values.
REWRITTEN = """[gemm] a = Gemm(x, w0, b) [relu] e = Relu(a) [folded] c = MatMul(e, doubled)
    [t1] t = Mul(c, two) [t2] s = Sigmoid(t) [t3] u = Mul(s, two) [tanh] d = Sub(u, one)
    [last] y = MatMul(d, w2)"""


def rewritten(body=REWRITTEN, **changes):
    return parse(body, SIGNATURE, **WEIGHTS | {"doubled": 2 * WEIGHTS["w1"], "one": np.float32(1)} | changes)


def test_a_harmless_rewrite_agrees():
    report = verify(rewritten(), FEEDS, original=ORIGINAL)
    (output,) = report.outputs
    assert (report.ok, output.cosine, output.top_1, output.top_k) == (True, pytest.approx(1), 1, 1)


@pytest.mark.parametrize(
    ("model", "node"),
    [
        (rewritten(b=WEIGHTS["b"] + np.float32(0.01)), "gemm"),
        (rewritten(REWRITTEN.replace("Relu", "Sigmoid")), "relu"),
        (rewritten(doubled=2.02 * WEIGHTS["w1"]), "folded"),
        (rewritten(doubled=-WEIGHTS["w1"]), "folded"),
        (rewritten(w2=WEIGHTS["w2"].T), "last"),
    ],
)
def test_the_first_node_that_leaves_the_original(model, node, tmp_path):
    report = verify(model, FEEDS, original=ORIGINAL)
    assert (report.first_divergence.kind, report.first_divergence.node) == ("changed", node)
    report.save_repro(tmp_path)
    assert len(onnx.load(tmp_path / "model.onnx").graph.node) == 1
    again = verify(tmp_path).first_divergence
    assert (again.kind, again.node) == ("changed", node)


def quantized(**steps):
    """In the form with a quantizer and a dequantizer around each product, which leaves Relu to the range."""
    constants = {"zero": np.uint8(0), "middle": np.uint8(128)}
    constants |= {
        name: np.float32(step) for name, step in ({"s0": 0.03, "s1": 0.03, "s2": 0.008} | steps).items()
    }
    for index in range(3):
        weight = WEIGHTS[f"w{index}"]
        constants[f"k{index}"] = step = np.abs(weight).max() / 127
        constants[f"c{index}"] = np.rint(weight / step).astype(np.int8)
    body = "".join(f"[w{i}] v{i} = DequantizeLinear(c{i}, k{i}) " for i in range(3))
    body += """[q0] q0 = QuantizeLinear(x, s0, middle) d0 = DequantizeLinear(q0, s0, middle)
        a = Gemm(d0, v0, b)
        [q1] q1 = QuantizeLinear(a, s1, zero) d1 = DequantizeLinear(q1, s1, zero) [second] e = MatMul(d1, v1)
        f = Mul(e, two) g = Tanh(f)
        [q2] q2 = QuantizeLinear(g, s2, middle) d2 = DequantizeLinear(q2, s2, middle) y = MatMul(d2, v2)"""
    return parse(body, SIGNATURE, b=WEIGHTS["b"], two=WEIGHTS["two"], **constants)


def test_a_good_quantization_agrees():
    report = verify(quantized(), FEEDS, original=ORIGINAL)
    assert report.ok
    assert 0.99 < report.outputs[0].cosine < 1


@pytest.mark.parametrize(("steps", "node"), [({"s0": 2}, "q0"), ({"s1": 0.002}, "q1"), ({"s2": 0.002}, "q2")])
def test_a_bad_range_is_named(steps, node, tmp_path):
    report = verify(quantized(**steps), FEEDS, original=ORIGINAL)
    report.save_repro(tmp_path)
    assert len(onnx.load(tmp_path / "model.onnx").graph.node) == 2
    for found in (report.first_divergence, verify(tmp_path).first_divergence):
        assert (found.kind, found.node) == ("changed", node)


def test_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sx.testing, "verify", verify)
    onnx.save(ORIGINAL, "original.onnx")
    onnx.save(quantized(s1=0.002), "int8.onnx")
    result = invoke("verify int8.onnx --original original.onnx --html report.html")
    assert result.exit_code == 1
    assert "node 'q1' (QuantizeLinear) is where the model leaves its original" in result.stdout
    (output,) = json.loads(invoke("verify int8.onnx --original original.onnx --json").stdout)["outputs"]
    assert f"cosine {output['cosine']:.6g}, top-1 {output['top_1']:.0%}" in result.stdout
    assert output["top_1"] < 1


TWO = "y = Neg(x) z = Abs(x)", "(float[8] x) => (float[8] y, float[8] z)"
ONE = "y = Neg(x)", "(float[8] x) => (float[8] y)"
UNREAD = "y = Neg(x)", "(float[8] x, float[2] u) => (float[8] y)"


@pytest.mark.parametrize(
    ("edited", "original"),
    [
        (("q = Neg(x) z = Abs(x)", "(float[8] x) => (float[8] z, float[8] q)"), TWO),
        (ONE, UNREAD),
        (UNREAD, ONE),
        (("y = Neg(x)", "(int32[8] x) => (int32[8] y)"), ("y = Neg(x)", "(int64[8] x) => (int64[8] y)")),
    ],
)
def test_harmless_changes_to_inputs_and_outputs(edited, original):
    assert verify(parse(*edited), original=parse(*original), input_range=(1, 9)).ok


def test_outputs_and_inputs_that_only_one_model_has(tmp_path):
    assert "lacks the original's outputs ['z']" in str(verify(parse(*ONE), original=parse(*TWO)))
    verify(
        parse("y = Size(x) z = Abs(x)", "(float[8] x) => (int64 y, float[8] z)"), original=parse(*ONE)
    ).save_repro(tmp_path)
    assert verify(tmp_path).first_divergence.kind == "changed"
    with pytest.raises(sx.InputError, match="the original needs the input 'u'"):
        verify(parse(*ONE), original=parse("y = Add(x, u)", "(float[8] x, float[8] u) => (float[8] y)"))


def test_both_models_get_the_same_draws():
    original = parse("n = RandomNormalLike(x) a = Add(x, n) y = Tanh(a)")
    assert verify(parse("r = RandomNormalLike(x) b = Add(r, x) y = Tanh(b)"), X, original=original).ok
    for body in (
        "n = RandomNormalLike(x) [culprit] a = Sub(x, n) y = Tanh(a)",
        "[culprit] n = RandomNormalLike<scale = 9.0>(x) a = Add(x, n) y = Tanh(a)",
    ):
        assert verify(parse(body), X, original=original).first_divergence.node == "culprit"


def kind_of(edited, original, signature=SIGNATURE, feeds=FEEDS, **constants):
    models = [parse(body, signature, **WEIGHTS | constants) for body in (edited, original)]
    found = verify(models[0], feeds, original=models[1]).first_divergence
    return found and found.kind


@pytest.mark.parametrize(
    "tail", ["y = Dropout(l, ratio, yes)", "p = Sigmoid(l) y = Bernoulli(p)"], ids=["dropout", "bernoulli"]
)
def test_an_edit_before_a_random_node(tail):
    options = {"ratio": np.float32(0.1), "yes": np.array(True)}
    assert kind_of(f"l = MatMul(x, w1) {tail}", f"l = MatMul(x, w0) {tail}", **options) == "changed"
    assert kind_of(f"l = Gemm(x, w0) {tail}", f"l = MatMul(x, w0) {tail}", **options) is None


def test_a_quantizer_on_the_way_to_one_output_does_not_widen_the_limit_of_another():
    signature = "(float[16, 32] x) => (float[16, 32] y, float[16, 32] z)"
    rest = " q = QuantizeLinear(x, two) z = DequantizeLinear(q, two)"
    bodies = "y = Mul(x, gain)" + rest, "y = Identity(x)" + rest
    assert kind_of(*bodies, signature, gain=np.float32(1.02), unused=np.zeros(2, np.float16)) == "changed"


def test_a_table_of_codes_is_quantized_without_any_quantizer():
    step = np.float32(0.05)
    codes = np.round(WEIGHTS["w0"] / step).astype(np.int8)
    edited = "c = Cast <to = 1> (codes) w = Mul(c, step) y = MatMul(x, w)"
    assert kind_of(edited, "y = MatMul(x, w0)", codes=codes, step=step) is None
    assert kind_of(edited, "y = MatMul(x, w0)", codes=-codes, step=step) == "changed"


@pytest.mark.parametrize(("far", "kind"), [(200, "changed"), (1, None)])
def test_boxes_do_not_hide_the_scores_that_are_joined_to_them(far, kind):
    parts = "a = Abs(x) boxes = Mul(a, far) scores = Sigmoid(x) "
    joined = """j = Concat <axis = 1> (boxes, scores)
        q = QuantizeLinear(j, step, zero) y = DequantizeLinear(q, step, zero)"""
    options = {"far": np.float32(far), "step": np.float32(far / 50), "zero": np.uint8(0)}
    signature = "(float[16, 32] x) => (float[16, 64] y)"
    assert (
        kind_of(parts + joined, parts + "y = Concat <axis = 1> (boxes, scores)", signature, **options) == kind
    )


@pytest.mark.parametrize("far", [1e9, -1e9])
def test_a_mask_hides_nothing(far):
    options = {"far": np.float32(far), "where": np.eye(16, 32, dtype=bool)}
    bodies = [f"d = {name}(x) y = Where(where, far, d)" for name in ("Neg", "Abs")]
    assert kind_of(*bodies, **options) == "changed"


def test_a_mask_may_end_where_float16_does():
    options = {
        "far": np.finfo(np.float32).min,
        "near": np.float16(-65504),
        "where": np.eye(16, 32, dtype=bool),
    }
    edited = "h = Cast <to = 10> (x) m = Where(where, near, h) y = Cast <to = 1> (m)"
    assert kind_of(edited, "y = Where(where, far, x)", **options) is None
    assert kind_of(edited, "y = Where(where, far, x)", **options | {"far": np.float32(-1e6)}) is not None


@pytest.mark.parametrize(("added", "ok"), [(0, True), (1, False)])
def test_unsigned_integers_are_not_compared_as_floats(added, ok):
    original = parse("y = Identity(x)", "(int64[2] x) => (int64[2] y)")
    body = "a = Add(x, k) y = Cast <to = 13> (a)"
    edited = parse(body, "(int64[2] x) => (uint64[2] y)", k=np.int64(added))
    assert verify(edited, {"x": np.int64([30000, 2**40])}, original=original).ok == ok


def test_only_some_sets_override_a_default():
    model = parse("y = Mul(x, k)", "(float[16, 32] x, float k) => (float[16, 32] y)", k=np.float32(1))
    assert verify(model, [FEEDS, FEEDS | {"k": np.float32(2)}], original=model).ok


@pytest.mark.parametrize(
    ("part", "width"),
    [("p = ReduceMean(c)", 1), ("s = Sub(c, v) p = Add(s, m)", 512)],
    ids=["short", "round-off"],
)
def test_a_part_that_is_near_zero_is_no_scale(part, width):
    body = f"m = ReduceMean(v) c = Sub(v, m) {part} y = Concat <axis = 1> (v, p)"
    edited = f"h = Cast <to = 10> (x) v = Cast <to = 1> (h) {body.replace('Sub(v, m)', 'Sub(x, m)')}"
    signature, feeds = f"(float[1, 512] x) => (float[1, {512 + width}] y)", {"x": FEEDS["x"].reshape(1, -1)}
    assert kind_of(edited, f"v = Identity(x) {body}", signature, feeds) is None


@pytest.mark.parametrize("size", [3e10, -3e10])
def test_large_columns_of_a_quantized_output_are_judged_by_their_own_size(size):
    sizes = np.where(np.arange(32) < 4, size, 1).astype(np.float32)
    edited = (
        "q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero) a = Abs(d) y = Mul(a, sizes)"
    )
    options = {"sizes": sizes, "step": np.float32(0.04), "zero": np.int8(0)}
    assert kind_of(edited, "a = Abs(x) y = Mul(a, sizes)", **options) is None


def test_scores_are_found_behind_a_transpose():
    parts = "a = Abs(x) boxes = Mul(a, far) scores = Sigmoid(x) j = Concat <axis = 1> (boxes, scores) "
    edited = "q = QuantizeLinear(j, step, zero) d = DequantizeLinear(q, step, zero) y = Transpose(d)"
    options = {"far": np.float32(500), "step": np.float32(10), "zero": np.uint8(0)}
    signature = "(float[16, 32] x) => (float[64, 16] y)"
    assert kind_of(parts + edited, parts + "y = Transpose(j)", signature, **options) == "changed"


def test_many_masks_do_not_thin_out_a_quantized_error():
    options = {"far": np.float32(-1e9), "where": ~np.eye(16, 32, dtype=bool), "step": np.float32(3)}
    edited = "q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero) y = Where(where, far, d)"
    assert kind_of(edited, "y = Where(where, far, x)", zero=np.int8(0), **options) == "changed"


def test_a_function_with_a_standard_name_is_no_reshape():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 17, "my": 1]>
        g (float[16, 32] x) => (float[16, 1] y) { j = Concat <axis = 1> (x, x) y = my.Flatten (j) }
        <domain: "my", opset_import: ["": 17]> Flatten (a) => (b) { b = ReduceMax <axes = [1]> (a) }""")
    assert verify(model, FEEDS, original=model).ok


NARROW = ["float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz"]
MANY = {"x": np.random.default_rng(1).standard_normal((256, 256), np.float32)}


def rounding(narrow, gain, tail="y = Identity(r)", given="{}"):
    code = onnx.TensorProto.DataType.Value(narrow.upper())
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (float[?, ?] x) => ({given.format(narrow)}[?, ?] y) <float gain = {{{gain}}}> {{
            [gain] a = Mul(x, gain) r = Cast <to = {code}> (a) {tail} }}""")


@pytest.mark.parametrize("narrow", NARROW)
@pytest.mark.parametrize(
    "end",
    [
        ("y = Identity(r)",),
        ("y = Transpose(r)",),
        ("w = Cast <to = 1> (r) y = Concat <axis = 0> (w, x)", "float"),
    ],
    ids=["narrow", "transposed", "widened and joined"],
)
def test_a_float8_output_may_fall_on_the_other_side_of_a_tie(narrow, end):
    original = rounding(narrow, 1.0, *end)
    report = verify(rounding(narrow, 1.0001, *end), MANY, original=original)
    assert report.ok
    assert report.outputs[0].max_abs > 0.01
    assert "near to a tie" in " ".join(report.notes)
    # This moves a few elements in a hundred, and none by more than one step.
    assert verify(rounding(narrow, 1.005, *end), MANY, original=original).first_divergence.node == "gain"
    assert not verify(rounding(narrow, 1.0001, *end), MANY, original=original, rtol=1e-5).ok


@pytest.mark.parametrize(
    ("x", "gain", "ok"), [(1.0624, 1.0002, True), (1.05, 1.02, False), (1.0624, 0.9, False)]
)
def test_one_step_of_one_element_counts_unless_it_is_across_a_near_tie(x, gain, ok):
    feeds = {"x": np.float32([[x, *[0] * 999]])}
    assert verify(rounding(NARROW[0], gain), feeds, original=rounding(NARROW[0], 1.0)).ok == ok


@pytest.mark.parametrize("narrow", NARROW)
def test_an_output_that_only_the_edit_narrows_is_quantized(narrow):
    original = parse("y = Identity(x)", "(float[?, ?] x) => (float[?, ?] y)")
    assert verify(rounding(narrow, 1.0), MANY, original=original).ok
    assert not verify(rounding(narrow, 1.5), MANY, original=original).ok
