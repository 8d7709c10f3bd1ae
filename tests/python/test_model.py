"""Model: feeds, outputs, options, and what it tells about itself."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest

import sardonyx as sx
import sardonyx.backend


def load(text, **options):
    header = '<ir_version: 10, opset_import: ["": 21, "mine": 1], metadata_props: ["author": "tests"]>'
    return sx.load(onnx.parser.parse_model(header + text), **options)


AFFINE = """g (float[batch, 2] x, float[2] bias) => (float[batch, 2] y, int64[2] size)
    <float[2, 2] w = {1, 2, 3, 4}, float[2] bias = {10, -20}>
    { [fc] h = MatMul (x, w) [add] a = Add (h, bias) [act] y = Relu (a) size = Shape (y) }"""
X = np.float32([[1, 1], [2, 5]])
Y = np.float32([[14, 0], [27, 4]])


def test_declarations():
    model = load(AFFINE)
    assert model.inputs == [sx.ValueInfo("x", sx.float32, ("batch", 2))]
    assert [value.name for value in model.overridable_inputs] == ["bias"]
    assert [str(value) for value in model.outputs] == ["y: float32[batch, 2]", "size: int64[2]"]
    assert (model.metadata, model.opsets) == ({"author": "tests"}, {"": 21, "mine": 1})


@pytest.mark.parametrize(
    "feed",
    [
        X,
        X.tolist(),
        X.astype(">f4"),
        np.asfortranarray(X),
        np.repeat(X, 2, 1)[:, ::2],
        X[::-1].copy()[::-1],
        sx.Tensor(X),
    ],
)
def test_feeds(feed, target):
    out = load(AFFINE, target=target).run({"x": feed})
    assert list(out) == ["y", "size"]
    np.testing.assert_array_equal(out["y"], Y)


def test_calling():
    model = load(AFFINE)
    for y, size in (model(X), model(x=X)):
        np.testing.assert_array_equal(y, Y)
        np.testing.assert_array_equal(size, [2, 2])
    with pytest.raises(sx.InputError, match="twice"):
        model(X, x=X)
    with pytest.raises(sx.InputError, match="takes 1 inputs"):
        model(X, X)
    with pytest.raises(sx.InputError, match="feeds first"):
        model.run(None, {"x": X})


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, r"missing input 'x' \(float32\[batch, 2\]\)"),
        ({"X": X}, "no input named 'X'; it takes 'x'"),
        ({"x": X, "w": X}, "no input named 'w'"),
        (
            {"x": X.astype("f8")},
            r"input 'x' must be float32\[batch, 2\], got float64\[2, 2\]. Use .astype\(\"float32\"\)",
        ),
        ({"x": X[:, :1]}, r"must be float32\[batch, 2\], got float32\[2, 1\]"),
        ({"x": X[0]}, r"got float32\[2\]"),
        ({"x": None}, "got None"),
        ({"x": [[1, 2], [3]]}, "input 'x'"),
        ([X], "must be a dict"),
    ],
)
def test_bad_feeds(feeds, message):
    with pytest.raises(sx.InputError, match=message):
        load(AFFINE).run(feeds)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"target": "tpu"}, sx.TargetError),
        ({"target": "cpu:x"}, sx.TargetError),
        ({"threads": 0}, sx.InputError),
        ({"precision": "int8"}, sx.InputError),
        ({"memory_limit": -1}, sx.InputError),
        ({"revision": "main"}, sx.InputError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error):
        load(AFFINE, **options)


def test_an_unknown_precision_is_told_the_four_that_there_are():
    with pytest.raises(sx.InputError, match="one of float64, float32, float16, bfloat16, got 'fp16'"):
        load(AFFINE, precision="fp16")


def test_any_value_can_be_an_output(target):
    model = load(AFFINE, target=target.upper())
    out = model.run({"x": X}, outputs=["h", "w", "x"])
    assert {name: value.tolist() for name, value in out.items()} == {
        "h": [[4, 6], [17, 24]],
        "w": [[1, 2], [3, 4]],
        "x": X.tolist(),
    }
    with pytest.raises(sx.InputError, match="no value named 'k'"):
        model.run({"x": X}, outputs=["k"])


def test_an_initializer_is_constant_until_it_is_fed():
    model = load(AFFINE)
    for _ in range(2):
        np.testing.assert_array_equal(model(X)[0], Y)
        np.testing.assert_array_equal(model(X, bias=[0, 0])[0], [[4, 6], [17, 24]])
    assert model.lowerings == 2


@pytest.mark.parametrize("as_tensors", [False, True])
def test_outputs_alias_nothing(as_tensors):
    model = load("""g (float[100] x) => (float[100] same, float[10, 10] view, float[100] a, float[100] b,
        float[2] w, float[2] c)
        <float[2] w = {1, 2}, int64[2] s = {10, 10}> { same = Identity (x) view = Reshape (x, s)
            a = Neg (x) b = Neg (x) c = Neg (w) }""")
    x = np.ones(100, np.float32)
    outputs = [np.asarray(value) for value in model.run({"x": x}, as_tensors=as_tensors).values()]
    for index, array in enumerate(outputs):
        assert array.flags.c_contiguous
        others = [x] if as_tensors else [x, *outputs[:index]]
        assert not any(np.shares_memory(array, other) for other in others)
        array[...] = 7
    assert [value.tolist() for value in model(x)[-2:]] == [[1, 2], [-1, -2]]


def test_prepare_and_random_inputs():
    model = load(AFFINE)
    model.prepare({"batch": 3})
    assert model.lowerings == 1
    feeds = model.random_inputs({"batch": 5}, seed=1)
    assert (feeds["x"].shape, feeds["x"].dtype) == ((5, 2), np.float32)
    np.testing.assert_array_equal(feeds["x"], model.random_inputs({"batch": 5}, seed=1)["x"])
    assert not np.array_equal(feeds["x"], model.random_inputs({"batch": 5}, seed=2)["x"])
    model.run(feeds)
    assert model.lowerings == 1
    with pytest.raises(sx.InputError, match="no dim named 'bach'; it has batch"):
        model.random_inputs({"bach": 1})


def test_shape_errors_come_from_prepare():
    model = load("g (float[n, 3] x) => (y) <float[2, 2] w = {1, 2, 3, 4}> { [fc] y = MatMul (x, w) }")
    with pytest.raises(
        sx.ModelError, match=r"node 'fc' \(MatMul, opset 21\): inner sizes differ: A is float32\[1, 3\]"
    ):
        model.prepare()


def test_explain_and_profile(tmp_path):
    text = load(AFFINE).explain({"x": X})
    assert text.startswith("1 kernel\n")
    assert all(
        part in text for part in ("[cpu] MatMul", "add, maximum", "node 'fc'", "node 'add'", "node 'act'")
    )
    assert load(AFFINE, optimize=False).explain({"x": X}).startswith("3 kernels")

    profile = load(AFFINE.replace("[fc]", '["<script>"]')).profile({"x": X})
    assert [(row.calls, row.flops, len(row.nodes)) for row in profile.rows] == [(1, 16, 3)]
    assert "<script>" in str(profile)
    assert "<script>" not in profile._repr_html_()
    profile.save(tmp_path / "trace.json")
    assert [event["ph"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]] == [
        "X"
    ]


@pytest.mark.parametrize(
    ("precision", "rounded"),
    [
        ("float64", np.float64),
        ("float32", np.float32),
        ("float16", np.float16),
        ("bfloat16", ml_dtypes.bfloat16),
    ],
)
def test_precision_changes_the_inside_only(precision, rounded):
    model = load(
        "g (float[100] x) => (float[100] y) <float k = {100}> { a = Add (x, k) y = Sub (a, k) }",
        precision=precision,
    )
    x = np.linspace(0, 1, 100, dtype=np.float32)
    want = ((x.astype(rounded) + rounded(100)) - rounded(100)).astype(np.float32)
    np.testing.assert_array_equal(model(x), want, strict=True)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_precision_spares_shape_arithmetic_and_masks(precision):
    model = load(
        """g (float[n] x) => (int64[1] half, float[n] masked)
            <float scale = {0.5}, float lowest = {-3.4028234e38}> {
            s = Shape (x) f = Cast <to = 1> (s) m = Mul (f, scale) half = Cast <to = 7> (m)
            masked = Mul (x, lowest) }""",
        precision=precision,
    )
    half, masked = model(np.float32([1] + [0] * 10_001))
    assert half.tolist() == [5001]
    assert masked[0] == -float(ml_dtypes.finfo(sx.DType(precision).numpy).max)
    assert not masked[1:].any()


def test_precision_spares_quantization_and_restores_sequences():
    model = load(
        """g (float[100] x) => (uint8[100] q, seq(float[100]) list) <float scale = {0.1001}> {
            r = Relu (x) q = QuantizeLinear (r, scale) list = SequenceConstruct (r, r) }""",
        precision="bfloat16",
    )
    x = np.arange(100, dtype=np.float32) / 4
    q, items = model(x)
    np.testing.assert_array_equal(q, np.rint(x / np.float32(0.1001)))
    np.testing.assert_array_equal(items[1], x, strict=True)


CUSTOM = """g (float[n] x) => (y, count) {
    a = Neg (x) [mine] b, count = mine.Positive <shift = 1.0> (a) y = Add (b, b) }"""


def test_custom_ops(target):
    def positive(x, shift):
        x += shift
        return x[x > 0], np.int64((x > 0).sum())

    model = load(
        CUSTOM, target=target, custom_ops=[sx.CustomOp("mine", "Positive", positive, ["float32", np.int64])]
    )
    for x, want in [([-1, 5, -2], [4, 6]), ([3], [])]:
        y, count = model(x)
        assert (y.tolist(), count) == (want, len(want))
    assert "[host]" in model.explain()


def test_a_custom_op_that_is_a_built_in_without_a_signature():
    graph = "g (float[n] x) => (y) { y = mine.Largest <unused = 1> (x) }"
    assert load(graph, custom_ops=[sx.CustomOp("mine", "Largest", max, ["float32"])])([1, 3, 2]) == 3


def test_a_memory_limit_that_numpy_computed():
    assert load("g (float[n] x) => (y) { y = Neg (x) }", memory_limit=np.int64(2**20))([1]) == -1


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda x: x, sx.Error, "node 'mine'.*must return 2 arrays, got 1"),
        (lambda x: (x, x), sx.Error, "node 'mine'.*must return int64, got float32"),
        (lambda x: 1 / 0, ZeroDivisionError, "node 'mine'"),
    ],
)
def test_faulty_custom_ops(fn, error, message):
    with pytest.raises(error, match=message):
        load(CUSTOM, custom_ops=[sx.CustomOp("mine", "Positive", fn, ["float32", "int64"])])([1])


def test_backend_interface():
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]>' + AFFINE)
    assert sardonyx.backend.is_compatible(model)
    assert sardonyx.backend.supports_device("CPU")
    assert not sardonyx.backend.supports_device("TPU")
    for inputs in (X, [X], {"x": X}):
        outputs = sardonyx.backend.run_model(model, inputs)
        assert outputs[0] is outputs["y"] is outputs.y
        np.testing.assert_array_equal(outputs.y, Y)
    node = onnx.helper.make_node("Softmax", ["x"], ["y"], axis=0)
    for opset, want in [(11, 0.25), (13, 0.5)]:
        assert (sardonyx.backend.run_node(node, [X * 0], opset_version=opset)[0] == want).all()
    model.graph.node[0].op_type = "Frobnicate"
    assert not sardonyx.backend.is_compatible(model)
