"""When a plan is reused, and what the passes make of the spellings that exporters use."""

import re

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import sardonyx as sx

RNG = np.random.default_rng(0)


def parse(text, opset=18, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    return model


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def kernels(model, feeds):
    return re.findall(r"^ +\d+  \[\w+\] (\w+)", model.explain(feeds), re.MULTILINE)


def agree(proto, model, feeds):
    with np.errstate(all="ignore"):
        want = ReferenceEvaluator(proto).run(None, feeds)
    for got, expected in zip(model.run(feeds).values(), want, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, strict=True)


def test_shape_arithmetic_needs_no_kernel_and_no_new_plan():
    proto = parse("""g (float[b, n, 6] x) => (y) <int64[2] parts = {2, 3}> {
        lead = Shape <end = 2> (x) shape = Concat <axis = 0> (lead, parts) r = Reshape (x, shape)
        size = Size (x) f = Cast <to = 1> (size) root = Sqrt (f) y = Div (r, root) }""")
    model = sx.load(proto)
    for batch, length in [(1, 1), (2, 7), (6, 6), (3, 200)]:
        agree(proto, model, {"x": normal(batch, length, 6)})
    assert model.lowerings == 1
    assert kernels(model, {"x": normal(2, 20, 6)}) == ["Map"]


def test_dim_names_are_not_trusted():
    proto = parse("g (float[n] a, float[n] b) => (y) { y = Add (a, b) }")
    model = sx.load(proto)
    for left, right in [(3, 3), (3, 1), (1, 4), (0, 1), (5, 5), (1, 1)]:
        agree(proto, model, {"a": normal(left), "b": normal(right)})
    with pytest.raises(sx.ModelError, match="do not broadcast"):
        model(normal(2), normal(3))


def test_a_computed_size_is_a_symbol_and_not_a_guard():
    proto = parse("""g (float[n] x) => (y) <float zero = {0}, int64 start = {0}, int64 one = {1}> {
        p = Greater (x, zero) c = Cast <to = 7> (p) count = ReduceSum <keepdims = 0> (c)
            y = Range (start, count, one) }""")
    model = sx.load(proto)
    agree(proto, model, {"x": np.ones(2, np.float32)})
    first = model.lowerings
    for count in range(3, 100, 7):
        agree(proto, model, {"x": np.ones(count, np.float32)})
    assert model.lowerings == first


@pytest.mark.parametrize("constant", [False, True])
def test_a_bound_that_a_loop_looks_up_is_no_guard(constant):
    """As in PyTorch's EmbeddingBag."""
    ends = np.cumsum(RNG.integers(1, 5, 100))
    proto = parse(
        f"""g (float[n] x, int64 trips {"" if constant else ", int64[k] ends"}) => (y)
        <int64[1] zero = {{0}}, bool go = {{1}}> {{
        y = Loop (trips, go) <body = b (int64 i, bool c) => (bool d, float[1] sum) {{
            d = Identity (c) end = Gather (ends, i) ends_here = Unsqueeze (end, zero)
            part = Slice (x, zero, ends_here) sum = ReduceSum (part) }}> }}""",
        **({"ends": ends} if constant else {}),
    )
    model, x = sx.load(proto), normal(400)
    y = model.run({"x": x, "trips": np.array(100), **({} if constant else {"ends": ends})})["y"]
    np.testing.assert_allclose(y[:, 0], np.cumsum(x)[ends - 1], atol=1e-4)
    assert model.lowerings < 12


def test_a_bound_at_the_end_of_a_list_is_no_guard():
    proto = parse("""g (float[n] x, int64[k] ends) => (y) <int64[1] zero = {0}, int64 last = {-1}> {
        end = Gather (ends, last) ends_here = Unsqueeze (end, zero) y = Slice (x, zero, ends_here) }""")
    model = sx.load(proto)
    for count in range(10, 60):
        agree(proto, model, {"x": normal(100), "ends": np.arange(count)})
    assert model.lowerings < 8


def test_only_the_taken_branch_is_lowered():
    model = sx.load(
        parse("""g (float[n] x) => (y) <int64 two = {2}, int64[2] bad = {5, 5}> { size = Size (x)
            c = Equal (size, two)
            y = If (c) <then_branch = a () => (r) { r = Neg (x) }, else_branch = b () => (r)
            { [odd] r = Reshape (x, bad) }> }""")
    )
    assert model([1, 2]).tolist() == [-1, -2]
    assert kernels(model, {"x": [1, 2]}) == ["Map"]
    with pytest.raises(sx.ModelError, match="node 'odd'"):
        model([1, 2, 3])


@pytest.mark.parametrize(
    "stem", ["Conv <pads = [1, 1, 1, 1]> (x, w, b)", "Conv <pads = [1, 1, 1, 1]> (x, w)"]
)
def test_a_residual_block_is_its_convolutions(stem):
    proto = parse(
        f"""g (float[n, 8, 9, 9] x) => (y) {{ c = {stem} n = BatchNormalization (c, s, t, m, v) r = Relu (n)
            d = Conv <pads = [1, 1, 1, 1]> (r, w) e = BatchNormalization (d, s, t, m, v) a = Add (e, r)
            z = Relu (a)
            y = GlobalAveragePool (z) }}""",
        w=normal(8, 8, 3, 3) / 8,
        b=normal(8),
        s=normal(8),
        t=normal(8),
        m=normal(8),
        v=normal(8) ** 2 + 1,
    )
    model, feeds = sx.load(proto), {"x": normal(2, 8, 9, 9)}
    agree(proto, model, feeds)
    assert kernels(model, feeds)[:-1] == ["Conv", "Conv"]
    assert "multiply" not in model.explain(feeds)


SPELLINGS = {
    "gelu": ("d = Div (x, root) e = Erf (d) a = Add (e, one) m = Mul (x, a) y = Mul (m, half)", "Map gelu "),
    "gelu, halved first": (
        "d = Div (x, root) e = Erf (d) a = Add (one, e) m = Mul (a, half) y = Mul (x, m)",
        "Map gelu ",
    ),
    "not gelu": ("d = Div (x, two) e = Erf (d) a = Add (e, one) m = Mul (x, a) y = Mul (m, half)", "erf"),
    "gelu by tanh": (
        "p = Pow (x, three) c = Mul (p, cubic) s = Add (x, c) u = Mul (s, linear) t = Tanh (u) "
        "a = Add (t, one) m = Mul (x, half) y = Mul (m, a)",
        "sigmoid",
    ),
    "gelu by tanh, factored": (
        "c = Mul (x, cubic) p = Mul (c, x) s = Add (one, p) l = Mul (x, linear) u = Mul (l, s) t = Tanh (u) "
        "a = Add (one, t) m = Mul (half, x) y = Mul (m, a)",
        "sigmoid",
    ),
    "rotary": (
        "a, b = Split <axis = -1, num_outputs = 2> (x) n = Neg (b) r = Concat <axis = -1> (n, a) "
        "c = Mul (x, half) s = Mul (r, root) y = Add (c, s)",
        "1 kernel\n   1  [cpu] Map",
    ),
    "layer norm": (
        "u = ReduceMean (x, last) d = Sub (x, u) p = Pow (d, two) v = ReduceMean (p, last) "
        "a = Add (v, small) r = Sqrt (a) y = Div (d, r)",
        "1 kernel\n   1  [cpu] Normalize",
    ),
    "rms norm": (
        "p = Mul (x, x) v = ReduceMean (p, last) a = Add (v, small) r = Sqrt (a) i = Reciprocal (r) "
        "y = Mul (x, i)",
        "1 kernel\n   1  [cpu] Normalize",
    ),
    "norm about another axis's mean": (
        "u = ReduceMean (x, first) d = Sub (x, u) p = Pow (d, two) v = ReduceMean (p, last) "
        "a = Add (v, small) r = Sqrt (a) y = Div (d, r)",
        "Reduce",
    ),
    "norm by a transposed mean": (
        "p = Mul (x, x) v = ReduceMean <keepdims = 0> (p, last) a = Add (v, small) r = Sqrt (a) "
        "y = Div (x, r)",
        "Reduce",
    ),
}


def spelled_out(name):
    return parse(f"""g (float[n, 12] x) => (float[n, 12] y) <float root = {{1.4142135}}, float one = {{1}},
        float half = {{0.5}}, float two = {{2}}, float small = {{1e-5}}, int64[1] last = {{-1}},
        float three = {{3}}, float cubic = {{0.044715}}, float linear = {{0.7978846}},
        int64[1] first = {{0}}> {{ {SPELLINGS[name][0]} }}""")


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelled_out_functions(name):
    proto, expected = spelled_out(name), SPELLINGS[name][1]
    model, feeds = sx.load(proto), {"x": normal(12, 12)}
    agree(proto, model, feeds)
    assert expected in model.explain(feeds)


def projections(product, **weights):
    steps = " ".join(f"{name} = {product.format(name)}" for name in "qkv")
    return parse(f"g (float[n, 64] x) => (y) {{ {steps} y = Concat <axis = 0> (q, k, v) }}", **weights)


@pytest.mark.parametrize("precision", [None, "bfloat16"])
@pytest.mark.parametrize("product", ["MatMul (x, w{0})", "Gemm <transB = 1> (x, w{0}, b{0})"])
def test_sibling_projections_are_one_product(product, precision):
    weights = {f"w{name}": normal(64, 64) / 8 for name in "qkv"} | {f"b{name}": normal(64) for name in "qkv"}
    proto = projections(product, **weights)
    model, plain = (sx.load(proto, precision=precision, optimize=optimize) for optimize in (True, False))
    for rows in [5, 1, 0, 200]:
        x = normal(rows, 64)
        np.testing.assert_allclose(model(x), plain(x), atol=0.1 if precision else 1e-5)
    assert kernels(model, {"x": x}).count("MatMul") == 1


def test_merged_weights_stay_whole_for_their_other_readers():
    # Large enough that the packed form replaces them, and a later plan must get them back from it.
    weights = {name: normal(512, 1024) / 32 for name in ("wq", "wk")}
    proto = parse(
        """g (float[n, 512] x) => (y) <int64 one = {1}, int64[1] row = {7}> {
        rows = Shape <end = 1> (x) single = Equal (rows, one)
        y = If (single) <then_branch = a () => (r) { k = MatMul (x, wk) g = Gather (wq, row) r = Add (k, g) },
            else_branch = b () => (r) { q = MatMul (x, wq) k = MatMul (x, wk)
                r = Concat <axis = 0> (q, k) }> }""",
        **weights,
    )
    for order in [(3, 1, 3), (1, 3, 1)]:
        model = sx.load(proto)
        for rows in order:
            agree(proto, model, {"x": normal(rows, 512)})
        assert kernels(model, {"x": normal(3, 512)}).count("MatMul") == 1


SCORES = {
    "divided": "p = MatMul (q, kt) s = Div (p, root)",
    "on both factors": "a = Mul (q, part) b = Mul (kt, part) s = MatMul (a, b)",
}
MASKS = {
    "none": "m = Identity (s)",
    "added": "add = Where (keep, zero, never) m = Add (add, s)",
    "selected": "m = Where (keep, s, never)",
}


@pytest.mark.parametrize("clears_nan", [False, True])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("scores", SCORES)
def test_attention_is_one_kernel_with_no_copies(scores, mask, clears_nan):
    weights = "nan = IsNaN (w) c = Where (nan, zero, w)" if clears_nan else "c = Identity (w)"
    repeat = "{0}u = Unsqueeze ({0}s, two) {0}e = Expand ({0}u, twice) {0} = Reshape ({0}e, heads)"
    proto = parse(
        f"""g (float[b, n, 4, 8] x, float[b, 2, t, 8] ks, float[b, 2, t, 8] vs, bool[b, 1, n, t] keep) => (y)
        <float root = {{3}}, float part = {{0.6}}, float zero = {{0}}, int64[1] two = {{2}},
            int64[5] twice = {{1, 1, 2, 1, 1}},
         int64[4] heads = {{0, 4, -1, 8}}, int64[3] merged = {{0, 0, 32}}> {{
            q = Transpose <perm = [0, 2, 1, 3]> (x) {repeat.format("k")} {repeat.format("v")}
            kt = Transpose <perm = [0, 1, 3, 2]> (k) {SCORES[scores]} {MASKS[mask]} w = Softmax (m) {weights}
            o = MatMul (c, v) back = Transpose <perm = [0, 2, 1, 3]> (o) y = Reshape (back, merged) }}""",
        never=np.float32(-np.inf),
    )
    model = sx.load(proto)
    for batch, queries, keys in [(2, 50, 37), (1, 1, 150), (3, 4, 1)]:
        keep = RNG.random((batch, 1, queries, keys)) < 0.8
        keep[0, 0, 0] = False
        feeds = {
            "x": normal(batch, queries, 4, 8),
            "ks": normal(batch, 2, keys, 8),
            "vs": normal(batch, 2, keys, 8),
            "keep": keep,
        }
        agree(proto, model, feeds)
    assert kernels(model, feeds) == ["Map"] * (mask == "added") + ["Attention"]


def test_constants_fold_but_never_into_something_huge():
    proto = parse(
        """g (float[1] x) => (small, corner) <int64[2] side = {40000, 40000}, int64 i = {3}> {
            n = Neg (w) small = Add (n, x) e = ConstantOfShape <value = float[1] {2}> (side)
            m = Mul (e, e) corner = Gather (m, i) }""",
        w=normal(1000),
    )
    model = sx.load(proto, memory_limit=1 << 20)
    assert (model([1])[1] == 4).all()
    assert "negate" not in model.explain()


def test_passes_can_be_skipped_and_printed(monkeypatch, capfd):
    monkeypatch.setenv("SARDONYX_SKIP_PASSES", "fuse")
    monkeypatch.setenv("SARDONYX_PRINT_PASSES", "lower")
    assert kernels(sx.load(parse("g (float[n] x) => (y) { a = Neg (x) y = Exp (a) }")), {"x": [1]}) == [
        "Map",
        "Map",
    ]
    assert re.match(r"after lower:\n%\d+:float32\[1\?\] = Map", capfd.readouterr().err)


def test_a_long_chain_of_nodes():
    count = 5000
    body = " ".join(f"v{i + 1} = Add (v{i}, one)" for i in range(count))
    model = sx.load(parse(f"g (float[n] v0) => (v{count}) <float one = {{1}}> {{ {body} }}"))
    assert model([1, 2]).tolist() == [count + 1, count + 2]


CACHE = """g (float[b, 3, past, 4] old, float[b, 3, n, 4] new) => (present, total) <int64[1] time = {2}> {
    present = Concat <axis = 2> (old, new) total = ReduceSum (present, time) }"""


def test_a_cache_grows_in_place_and_no_held_tensor_changes(target):
    model = sx.load(parse(CACHE), target=target)
    caches, wanted = [normal(2, 3, 0, 4)], [normal(2, 3, 0, 4)]

    def step(index, count):
        new = normal(2, 3, count, 4)
        out = model.run({"old": caches[index], "new": new}, as_tensors=True)
        caches.append(out["present"])
        wanted.append(np.concatenate([wanted[index], new], 2))
        np.testing.assert_allclose(out["total"].to("cpu"), wanted[-1].sum(2, keepdims=True), atol=1e-4)

    step(-1, 20)
    for _ in range(60):
        step(-1, 1)
    lowerings = model.lowerings
    step(-2, 1)  # A beam search goes on from one cache twice.
    step(30, 2)
    assert model.lowerings == lowerings
    if target == "cpu":
        assert len(set(map(sx._core.address_of, caches[1:62]))) <= 5
    for cache, want in zip(caches[1:], wanted[1:], strict=True):
        np.testing.assert_array_equal(cache.to("cpu"), want)
    present = model(caches[10], wanted[1])[0]
    assert present.flags.c_contiguous
    np.testing.assert_array_equal(present, np.concatenate([wanted[10], wanted[1]], 2))


@pytest.mark.parametrize(
    "view", [np.asarray, np.from_dlpack, lambda x: np.asarray(memoryview(x)), lambda x: x.bits().numpy()]
)
@pytest.mark.parametrize("written", [0, 1, 2])
def test_a_write_to_a_tensor_that_grew_reaches_no_other(view, written):
    row = np.ones((1, 4), np.float32)
    grown = [sx.ops.Concat(row.repeat(8, 0), row, axis=0)]
    memory = view(grown[0]) if written == 0 else None  # before anything grows out of it
    for _ in range(2):
        grown.append(sx.ops.Concat(grown[-1], row, axis=0))
    (view(grown[written]) if memory is None else memory)[:] = 0
    assert [np.unique(each).tolist() for each in grown] == [[index != written] for index in range(3)]


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize(("name", "scale"), [("gelu", 2), ("layer norm", 1000), ("rms norm", 1000)])
def test_spelled_out_functions_round_once_in_16_bits(name, scale, precision):
    proto, dtype = spelled_out(name), sx.DType(precision).numpy
    x = (normal(12, 12) * scale).astype(dtype).astype(np.float32)
    (want,) = ReferenceEvaluator(proto).run(None, {"x": x})
    half_ulp = 2.0 ** -(11 if precision == "float16" else 8)
    np.testing.assert_allclose(sx.load(proto, precision=precision)(x), want, rtol=half_ulp * 1.01, atol=1e-6)


def test_memory_limit_counts_scratch():
    """Weights that are fed are packed in each run: 4.7 MB, for a result of 2 KB."""
    x, w = normal(1, 256, 3, 3), normal(512, 256, 3, 3)
    fed = parse("g (float[1, 256, 3, 3] x, float[512, 256, 3, 3] w) => (y) { y = Conv (x, w) }")
    with pytest.raises(sx.OutOfMemoryError, match="memory_limit is 1048576"):
        sx.load(fed, memory_limit=1 << 20)(x, w)
    stored = parse("g (float[1, 256, 3, 3] x) => (y) { y = Conv (x, w) }", w=w)
    np.testing.assert_array_equal(
        sx.load(fed, memory_limit=6 << 20)(x, w), sx.load(stored, memory_limit=1 << 20)(x)
    )
