"""If, Loop, Scan and sequences, against the Python that they stand for."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.text_models import f32, i64, ints, ones, text_model

import sardonyx as sx

pytestmark = pytest.mark.targets("cpu", "cuda*")

ONE, ZERO = "one = Constant <value = int64 {1}> () ", "zero = Constant <value = int64 {0}> () "


def runner(target, body, feeds, outputs="y", **options):
    """A function of the feeds. One loaded model serves every call, so stale plans would show."""
    loaded = target.load(text_model(body, feeds, outputs, dynamic=True, **options))

    def run(**changed):
        results = list(loaded.run(feeds | changed).values())
        return results[0] if len(results) == 1 else results

    return run


def test_only_the_taken_branch_has_to_make_sense(target):
    body = f"""{ints("four", [4])}
        y = If (c) <then_branch = t () => (float[] a) {{ a = Reshape (x, four) }},
                    else_branch = e () => (float[] b) {{ b = Neg (x) }}>"""
    run = runner(target, body, {"c": np.array(True), "x": ones(2, 2)})
    assert_array_equal(run(), ones(4), strict=True)
    assert_array_equal(run(c=np.array(False), x=ones(3, 1)), -ones(3, 1), strict=True)
    with pytest.raises(sx.ModelError, match="Reshape"):
        run(x=ones(3, 1))


def test_a_branch_on_shapes_follows_them(target):
    body = f"""{ONE} n = Size (x) c = Greater (n, one)
        y = If (c) <then_branch = t () => (float[] a) {{ a = Add (x, x) }},
                    else_branch = e () => (float[] b) {{ b = Neg (x) }}>"""
    run = runner(target, body, {"x": ones(1)})
    for size in (3, 1, 5, 0, 2):
        assert_array_equal(run(x=ones(size)), ones(size) * (2 if size > 1 else -1))


def test_a_while_loop_with_a_branch_counts_collatz_steps(target):
    body = f"""{ONE} two = Constant <value = int64 {{2}}> () three = Constant <value = int64 {{3}}> ()
        go = Greater (start, one)
        last, y = Loop ("", go, start) <body = b (int64 i, bool c, int64 n)
            => (bool more, int64 m, int64 seen) {{
            rest = Mod (n, two) odd = Equal (rest, one)
            m = If (odd) <then_branch = t () => (int64 a) {{ p = Mul (n, three) a = Add (p, one) }},
                          else_branch = e () => (int64 h) {{ h = Div (n, two) }}>
            more = Greater (m, one) seen = Identity (n) }}>"""
    run = runner(target, body, {"start": i64(1)})
    for start in (27, 1, 6):
        path, n = [], start
        while n > 1:
            path.append(n)
            n = 3 * n + 1 if n % 2 else n // 2
        assert_array_equal(run(start=i64(start)), i64(path), strict=True)


def test_nested_loops_see_every_enclosing_graph(target):
    body = """y = Loop (n, "", x) <body = outer (int64 i, bool c, float[] a) => (bool c, float[] b) {
        b = Loop (i, "", a) <body = inner (int64 j, bool d, float[] e) => (bool d, float[] f) {
            ij = Mul (i, j) scale = Cast <to = 1> (ij) term = Mul (scale, x) f = Add (e, term) }> }>"""
    run = runner(target, body, {"n": i64(5), "x": f32([1, 2])})
    for n in (5, 0, 3):
        assert_array_equal(run(n=i64(n)), f32([1, 2]) * (1 + sum(i * j for i in range(n) for j in range(i))))


def test_a_carried_value_may_grow(target):
    body = """y = Loop (n, "", x) <body = b (int64 i, bool c, float[] a) => (bool c, float[] longer) {
        total = ReduceSum (a) longer = Concat <axis = 0> (a, total) }>"""
    assert_array_equal(runner(target, body, {"n": i64(20), "x": ones(1)})(), f32([1, *2.0 ** np.arange(20)]))


def test_a_body_may_list_its_initializers_as_inputs(target):
    body = """y = Loop (n, "", x) <body = b (int64 i, bool c, float[1] a, float[1] w = {3})
        => (bool c, float[1] scaled) { scaled = Mul (a, w) }>"""
    assert runner(target, body, {"n": i64(2), "x": ones(1)})() == 9


def test_a_for_loop_ignores_the_condition_of_its_body(target):
    body = """y = Loop (n, "") <body = b (int64 i, bool c) => (bool stop, int64 i) {
        stop = Constant <value = bool {0}> () }>"""
    assert_array_equal(runner(target, body, {"n": i64(3)})(), [0, 1, 2])


@pytest.mark.parametrize("trips", [0, -1])
def test_scan_outputs_of_no_trip_keep_their_type(target, trips):
    body = """y = Loop (n, "") <body = b (int64 i, bool c) => (bool c, double[2, 3] o) {
        o = Cast <to = 11> (x) }>"""
    got = runner(target, body, {"n": i64(trips), "x": ones(2, 3)})()
    assert_array_equal(got, np.zeros((0, 2, 3)), strict=True)


def test_scan_outputs_must_keep_their_shape(target):
    body = f"""{ONE} {ZERO} y = Loop (n, "") <body = b (int64 i, bool c) => (bool c, int64[] o) {{
        o = Range (zero, i, one) }}>"""
    with pytest.raises(sx.Error, match=r"'y_node'.*cannot stack int64\[0\] and int64\[1\]"):
        runner(target, body, {"n": i64(3)})()


SUMS = "body = b (float[] total, float[] item) => (float[] next, float[] seen) {"
SUMS += " next = Add (total, item) seen = Identity (next) }"


@pytest.mark.parametrize("length", [4, 1, 0])
def test_scan_along_any_axis_in_either_direction(target, length):
    body = f"""s, y = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [-1],
        scan_input_directions = [1], scan_output_axes = [1], scan_output_directions = [1], {SUMS}>"""
    x = np.arange(3 * length, dtype=np.float32).reshape(3, length)
    last, sums = runner(target, body, {"start": ones(3), "x": x}, "sy")()
    assert_array_equal(last, 1 + x.sum(1), strict=True)
    assert_array_equal(sums, 1 + x[:, ::-1].cumsum(1)[:, ::-1], strict=True)


def test_scan_at_opset_8_stops_each_row_at_its_length(target):
    body = f"s, y = Scan (lengths, start, x) <num_scan_inputs = 1, directions = [1], {SUMS}>"
    x = np.arange(18, dtype=np.float32).reshape(3, 3, 2)
    run = runner(target, body, {"lengths": i64([2, 0, 3]), "start": ones(3, 2), "x": x}, "sy", opset=8)
    last, sums = run()
    for row, length in enumerate([2, 0, 3]):
        assert_array_equal(last[row], 1 + x[row, :length].sum(0))
        assert_array_equal(sums[row, :length], 1 + x[row, :length][::-1].cumsum(0))
    assert [y.shape for y in run(lengths=i64([]), start=ones(0, 2), x=x[:0])] == [(0, 2), (0, 3, 2)]
    with pytest.raises(sx.InputError, match=r"'s_node'.*sequence_lens"):
        run(lengths=i64([2, 4, 3]))


def test_a_loop_fills_a_sequence(target):
    body = f"""{ONE} {ZERO} empty = SequenceEmpty <dtype = 7> ()
        all = Loop (n, "", empty) <body = b (int64 i, bool c, seq(int64[]) s) => (bool c, seq(int64[]) t) {{
            item = Range (zero, i, one) t = SequenceInsert (s, item) }}>
        y = ConcatFromSequence <axis = 0> (all)"""
    run = runner(target, body, {"n": i64(30)})
    assert_array_equal(run(), [j for i in range(30) for j in range(i)])
    with pytest.raises(sx.InputError, match=r"'y_node'.*empty"):
        run(n=i64(0))


def test_sequences_that_grow_from_one_stay_apart(target):
    body = """s = SequenceConstruct (a) t = SequenceInsert (s, a)
        u = SequenceInsert (t, b) v = SequenceInsert (t, a)
        y = ConcatFromSequence <axis = 0> (u) z = ConcatFromSequence <axis = 0> (v)"""
    assert_array_equal(runner(target, body, {"a": f32([1]), "b": f32([2])}, "yz")(), [[1, 1, 2], [1, 1, 1]])


@pytest.mark.parametrize(
    ("node", "lowest", "highest"),
    [("SequenceAt (s, p)", -3, 2), ("SequenceErase (s, p)", -3, 2), ("SequenceInsert (s, x, p)", -3, 3)],
)
def test_positions_in_a_sequence_are_checked(target, node, lowest, highest):
    run = runner(target, f"s = SplitToSequence (x) y = {node}", {"x": f32([1, 2, 3]), "p": i64(0)})
    assert_array_equal(run(p=i64(lowest))[-1], run(p=i64(0))[-1])
    assert len(run(p=i64(highest))) > 0
    for position in (lowest - 1, highest + 1, -(2**63)):
        with pytest.raises(sx.InputError, match=r"'y_node'.*out of range for a sequence of 3"):
            run(p=i64(position))


@pytest.mark.parametrize("precision", ["float16", "float64"])
def test_precision_stays_inside_loops_and_sequences(target, precision):
    body = """n = Constant <value = int64 {3}> () start = Constant <value = float[1] {1}> ()
        last, y = Loop (n, "", start) <body = b (int64 i, bool c, float[1] a)
            => (bool c, float[1] sum, float[1] a) { sum = Add (a, x) }>
        z = SplitToSequence <keepdims = 0> (y)"""
    got = target.run(text_model(body, {"x": f32([2])}, "yz"), {"x": f32([2])}, precision=precision)
    assert_array_equal(got["y"], f32([[1], [3], [5]]), strict=True)
    assert_array_equal(np.stack(got["z"]), got["y"], strict=True)


def test_an_empty_optional_has_no_element_to_get(target):
    with pytest.raises(sx.InputError, match=r"'y_node'.*empty"):
        runner(target, "o = Optional <type = float[1]> () y = OptionalGetElement (o)", {})()
