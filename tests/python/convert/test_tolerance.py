"""What is widened to meet a tolerance, and what calibration gains."""

import numpy as np
import onnx
import pytest
from support.convertible import convert, draws, error_of, model_of, perceptron
from support.peers import normal

import sardonyx as sx
from sardonyx._convert.data import Sampler


def branches(count, loud):
    """A sum of products, in which a few are ten times as large as the others."""
    nodes = " ".join(f"p{i} = MatMul (x, w{i})" for i in range(count))
    terms = ", ".join(f"p{i}" for i in range(count))
    weights = {f"w{i}": normal(32, 8, scale=10 if i in loud else 0.3, seed=i) for i in range(count)}
    return model_of(f"g (float[n, 32] x) => (float[n, 8] y) {{ {nodes}  y = Sum ({terms}) }}", **weights)


@pytest.mark.parametrize("count", [10, 100], ids=["each alone", "in groups"])
def test_the_nodes_that_lose_most_are_widened(count):
    source = branches(count, loud=(2, 7))
    result = convert(source, "int4", draws(64, 32), 0.03)
    assert list(result.kept) == ["p2", "p7"]
    assert result.kept["p2"].startswith("has int8 weights: with int4 weights, it alone gives an error of 0.0")
    assert result.error <= 0.03
    assert error_of(result.model, source, draws(64, 32, seed=1), "onnxruntime") <= 0.03


@pytest.mark.parametrize("to", ["bfloat16", "int8", "float8_e4m3fn", "int4"])
def test_a_tighter_tolerance_keeps_more(to):
    source, data, unseen = perceptron(), draws(64, 64), draws(64, 64, seed=1)
    whole = convert(source, to, data)
    assert not convert(source, to, data, 1.3 * whole.error).kept
    tight = convert(source, to, data, 0.8 * whole.error)
    assert tight.kept
    assert error_of(tight.model, source, unseen) <= 0.8 * whole.error
    assert tight.size_ratio < 1


def test_the_error_is_of_data_that_did_not_choose():
    source, data = perceptron(), draws(8, 64)
    result = convert(source, "int4", data)
    assert result.error == pytest.approx(error_of(result.model, source, data[1::4]))
    data[1], data[5] = draws(8, 64, count=2, seed=1)
    other = convert(source, "int4", data)
    assert other.model == result.model
    assert other.error != result.error


def test_one_feed_is_divided_or_else_the_result_says_so():
    (feeds,) = draws(32, 64, count=1)
    result = convert(perceptron(), "int4", [feeds])
    assert result.error == pytest.approx(error_of(result.model, perceptron(), [{"x": feeds["x"][8:16]}]))
    assert not result.notes
    assert "the error is that of the data that chose" in str(
        convert(perceptron(), "int4", draws(1, 64, count=1))
    )


@pytest.mark.parametrize("to", ["float16", "int8", "int4"])
def test_a_tolerance_that_cannot_be_met(to):
    with pytest.raises(
        sx.ToleranceError, match=r"within the tolerance of 1e-06. The best has an error of 0.0"
    ) as raised:
        convert(perceptron(), to, draws(16, 64), 1e-6)
    best = raised.value.best
    assert 1e-6 < best.error < convert(perceptron(), to, draws(16, 64)).error
    assert best.size_ratio < 1


def test_without_data_no_error_is_claimed_and_no_activation_is_quantized():
    result = convert(perceptron(), "int8")
    assert result.error is None
    assert "No error was measured on real input" in str(result)
    assert {node.op_type for node in result.model.graph.node} == {
        "DequantizeLinear",
        "MatMul",
        "Relu",
        "Gemm",
    }


def agreement(original, converted):
    return np.mean(original["y"].argmax(1) == converted["y"].argmax(1))


def test_a_metric_may_count_up_or_down():
    source, data = perceptron(), draws(512, 64)
    assert convert(source, "int4", data, metric=agreement).error > 0.05
    result = convert(source, "int4", data, 0.05, agreement)
    assert result.kept
    ours, theirs = sx.load(result.model), sx.load(source)
    assert result.error == pytest.approx(
        1 - np.mean([agreement(theirs.run(f), ours.run(f)) for f in data[1::4]])
    )
    assert convert(source, "int4", data, 0.05, lambda a, b: 1 - agreement(a, b)).model == result.model
    with pytest.raises(sx.InputError, match=r"To keep it above 0.95, pass 0.05"):
        convert(source, "int4", data, 0.95, agreement)


def test_without_float_outputs_the_share_of_changed_elements_counts():
    source = model_of(
        "g (float[n, 32] x) => (int64[n, 1] y) { p = MatMul (x, w)  y = ArgMax <axis = 1> (p) }", w=(32, 16)
    )
    data = draws(256, 32, count=4)
    result = convert(source, "int4", data)
    assert (
        0
        < result.error
        == np.mean(sx.load(result.model).run(data[1])["y"] != sx.load(source).run(data[1])["y"])
    )


def test_each_output_is_bounded_however_small():
    text = "g (float[n, 32] x) => (float[n, 8] a, float[n, 8] b) { a = MatMul (x, u)  b = MatMul (x, v) }"
    coarse = np.sign(normal(32, 8)) * np.float32(1000)  # float8 holds these exactly.
    with pytest.raises(sx.ToleranceError):
        convert(model_of(text, u=(32, 8), v=(32, 8)), "float8_e4m3fn", draws(16, 32), 0.001)
    assert list(convert(model_of(text, u=coarse, v=(32, 8)), "float8_e4m3fn", draws(16, 32), 0.001).kept) == [
        "b"
    ]


@pytest.mark.parametrize(
    ("node", "x", "w"), [("MatMul", (256, 96), (96, 32)), ("Conv", (4, 16, 64), (32, 16, 3))]
)
def test_calibrated_rounding_beats_rounding_to_nearest(node, x, w):
    def correlated(seed):
        return [{"x": feeds["x"].cumsum(1).cumsum(-1)} for feeds in draws(*x, seed=seed)]

    source = model_of(
        f"g (float{list(x)} x) => (float[{','.join('?' * len(x))}] y) {{ y = {node} (x, w) }}", w=w
    )
    nearest, calibrated = (
        error_of(convert(source, "int4", d).model, source, correlated(1)) for d in (None, correlated(0))
    )
    assert calibrated < 0.6 * nearest


def linear(w=(64, 32)):
    return model_of("g (float[n, 64] x) => (float[n, 32] y) { y = MatMul (x, w) }", w=w)


def test_the_better_kind_of_activations_is_taken():
    steady = [{"x": np.sin(feeds["x"] * 100)} for feeds in draws(256, 64)]  # Each row has the same range.
    assert "calibrated" in convert(linear(), "int8", steady).method
    assert "dynamic" in convert(linear(), "int8", steady[:2]).method  # No other data could judge the ranges.
    varied = [{"x": feeds["x"] * 2**index} for index, feeds in enumerate(steady[:7])]
    result = convert(linear(), "int8", varied)
    assert "dynamic" in result.method
    assert error_of(result.model, linear(), steady, "onnxruntime") < 0.02


@pytest.mark.parametrize("opset", [17, 18])
@pytest.mark.parametrize(("node", "shape", "w"), [("Gemm", (64,), (64, 8)), ("Conv", (16, 9), (8, 16, 3))])
def test_a_loud_neighbour_in_the_batch_does_no_harm(node, shape, w, opset):
    dims = ",".join("?" * (1 + len(shape)))
    text = f"g (float[{dims}] x) => (float[{dims}] y) {{ y = {node} (x, w, b) }}"
    source = model_of(text, opset, w=w, b=(8,))
    result = convert(source, "int8", draws(1, *shape, count=2))
    x = normal(3, *shape)
    x[1], x[2] = x[1] * 1000, 0
    got, want = sx.load(result.model)(x), sx.load(source)(x)
    assert np.linalg.norm(got[0] - want[0]) < 0.03 * np.linalg.norm(want[0])
    np.testing.assert_array_equal(got[2], want[2])


def test_an_outlying_channel_moves_into_the_weights():
    gains = np.float32([300] + [1] * 63)
    source = linear(normal(64, 32) / gains[:, None])
    data, unseen = ([{"x": feeds["x"] * gains} for feeds in draws(64, 64, seed=seed)] for seed in (0, 1))
    result = convert(source, "int8", data)
    assert [row.form for row in result.nodes] == ["int8"]
    assert error_of(result.model, source, unseen, "onnxruntime") < 0.03


def test_activations_that_must_stay_floats_do_so_in_onnx_runtime():
    source, data = linear(), draws(64, 64)
    result = convert(source, "int8", data, 0.008)
    assert result.kept["y"].startswith("has int8 weights and float activations")
    assert error_of(result.model, source, data, "onnxruntime") == pytest.approx(
        error_of(result.model, source, data), 0.01
    )


def test_no_pair_of_codes_can_saturate():
    source = linear(abs(normal(64, 32)))
    result = convert(source, "int8", draws(64, 64))
    (codes,) = (onnx.numpy_helper.to_array(t) for t in result.model.graph.initializer if len(t.dims) == 2)
    assert 120 < (codes[0::2].astype(int) + codes[1::2]).max() <= 128


def detector():
    """The length of its output depends on the values."""
    text = """g (float[n, 32] x) => (float[k] y) { p = MatMul (x, w)  s = Constant <value_ints = [-1]> ()
        scores = Reshape (p, s)  z = Constant <value_float = 0.0> ()  c = Greater (scores, z)
        y = Compress (scores, c) }"""
    return model_of(text, w=(32, 32))


def test_an_output_whose_shape_changes_is_wholly_wrong():
    data = draws(256, 32, count=2)
    result = convert(detector(), "int4", data)
    got, want = (sx.load(model).run(data[1])["y"] for model in (result.model, detector()))
    assert got.shape != want.shape
    assert result.error == pytest.approx(max(1, np.linalg.norm(got) / np.linalg.norm(want)))
    assert not result.kept
    assert "Output 'y' changes its shape" in str(result)
    with pytest.raises(sx.ToleranceError, match="Output 'y' changes its shape"):
        convert(detector(), "float8_e4m3fn", data, 0.1)


def test_a_metric_judges_an_output_whose_shape_changes():
    data = draws(256, 32, count=2)
    result = convert(detector(), "int4", data, 0.05, lambda a, b: len(b["y"]) / len(a["y"]))
    got, want = (sx.load(model).run(data[1])["y"] for model in (result.model, detector()))
    assert 0 < result.error == pytest.approx(abs(len(got) / len(want) - 1))
    assert not result.kept


def test_a_metric_may_work_in_place():
    def in_place(original, converted):
        original["y"] *= 2
        converted["y"] *= 2
        return abs(original["y"] - converted["y"]).mean()

    got, want = (
        convert(perceptron(), "int8", draws(16, 64), metric=metric)
        for metric in (in_place, lambda a, b: abs(2 * a["y"] - 2 * b["y"]).mean())
    )
    assert (got.error, got.output_errors) == (want.error, want.output_errors)


def test_one_feed_is_divided_though_it_has_a_single_number():
    text = "g (float[n, 32] x, float gain) => (float[n, 8] y) { p = MatMul (x, w)  y = Mul (p, gain) }"
    source, feeds = model_of(text, w=(32, 8)), {"x": normal(32, 32), "gain": np.array(2, np.float32)}
    result = convert(source, "int4", [feeds])
    assert result.error == pytest.approx(error_of(result.model, source, [feeds | {"x": feeds["x"][8:16]}]))


def product_then(tail, inputs="", outputs="", **constants):
    text = f"g (float[n, 32] x{inputs}) => (float[n, 32] y{outputs}) {{ p = MatMul (x, w) {tail} }}"
    return model_of(text, w=normal(32, 32), **constants)


@pytest.mark.parametrize("fill", [-1e4, -1e9, 1e9])
@pytest.mark.parametrize(
    "tail", ["y = Where (where, fill, p)", "m = Where (where, fill, zero) y = Add (p, m)"]
)
def test_a_mask_does_not_make_the_error_small(fill, tail):
    options = {"where": np.arange(32) < 2, "zero": np.float32(0)}
    masked, plain = (
        convert(product_then(tail, fill=np.float32(each), **options), "int4", draws(64, 32))
        for each in (fill, 0)
    )
    assert masked.error == pytest.approx(plain.error, rel=0.1)


def test_an_input_that_some_readers_would_ignore_is_withdrawn():
    tail = "s = ReduceMean <keepdims = 0> (w) a = Add (p, s) y = Mul (a, gain)"
    source = product_then(tail, ", float[32, 32] w, float gain", gain=np.float32(2))
    result = convert(source, "int8", draws(64, 32))
    assert [value.name for value in result.model.graph.input] == ["x", "gain"]
    assert "such as 'w'" in " ".join(result.notes)


def test_what_cannot_be_judged_is_said():
    source = product_then("y = Relu (p) label = ArgMax (p)", outputs=", int64[1, 32] label")
    assert "and not of ['label']" in " ".join(convert(source, "int8", draws(64, 32)).notes)
    with pytest.raises(sx.InputError, match="all NaN"):
        convert(product_then("y = Mul (p, k)", k=np.float32("nan")), "int8", draws(64, 32), 0.01)


@pytest.mark.parametrize(
    "tail",
    [
        "y = Concat <axis = 1> (boxes, scores)",
        "j = Concat <axis = -1> (boxes, scores) y = Transpose (j)",
        "j = Concat <axis = 1> (boxes, scores) f = Flatten <axis = 0> (j) y = Concat <axis = 0> (f, f)",
    ],
    ids=["joined", "transposed", "for each scale"],
)
def test_boxes_do_not_hide_the_scores_that_are_joined_to_them(tail):
    def head(outputs):
        text = f"g (float[n, 32] x) => ({outputs}) {{ boxes = MatMul (x, u) scores = MatMul (x, v) {tail} }}"
        return model_of(text, u=np.sign(normal(32, 4)) * np.float32(1000), v=(32, 8))  # float8 holds u.

    joined, data = head("float[?, ?] y"), draws(16, 32)
    apart = convert(head("float[n, 4] boxes, float[n, 8] scores"), "float8_e4m3fn", data)
    assert convert(joined, "float8_e4m3fn", data).output_errors == {"y": pytest.approx(apart.error)}
    assert list(convert(joined, "float8_e4m3fn", data, apart.error / 2).kept) == ["scores"]


@pytest.mark.parametrize("part", ["q = ReduceMean (p)", "q = Mul (d, tiny)"], ids=["short", "round-off"])
def test_a_part_that_is_near_zero_is_no_scale(part):
    text = f"""g (float[1, 32] x) => (float[1, ?] y) {{ p = MatMul (x, w) d = Tan (p) {part}
        y = Concat <axis = 1> (p, q) }}"""
    source, data = model_of(text, w=normal(32, 64), tiny=np.float32(1e-12)), draws(1, 32)
    result = convert(source, "int4", data)
    assert result.error == pytest.approx(error_of(result.model, source, data[1::4]), rel=0.01)


def test_large_elements_that_do_not_stand_apart_are_no_masks():
    source, data = product_then("y = Mul (p, gain)", gain=np.float32(1e6)), draws(64, 32)
    result = convert(source, "int4", data)
    assert result.error == pytest.approx(error_of(result.model, source, data[1::4]))


def test_the_source_of_a_joined_output_is_computed_once_for_each_sample():
    text = """g (float[n, 32] x) => (float[n, 16] y) {
        p = MatMul (x, w) q = Relu (p) y = Concat <axis = 1> (p, q) }"""
    source, (feeds, *_) = sx.load(model_of(text, w=(32, 8))), draws(16, 32)
    sampler = Sampler(source)
    sample = sampler.sample(feeds, 0)
    assert [part.shape for part in sample.parts("y", sample.outputs["y"])] == [(16, 8), (16, 8)]
    assert source.lowerings == 1
    assert "MatMul" in source.explain(feeds)
    assert "MatMul" not in sampler._shapes.explain(feeds)
