"""verify: faults inside bodies, engines that fail, stored outputs, several inputs and large models."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.verifying import FAULTY, X, chain, invoke, parse, verify

import sardonyx as sx
from sardonyx._graphs import subgraphs
from sardonyx.testing._layout import DataSet, StoredCase
from sardonyx.testing._verify import runs, storage

PLANTED = "backend:support.planted."
INNER = "[a] p = Mul(carried, w) [culprit] q = Sin(p) [c] r = Add(q, x) [d] next = Tanh(r)"
BODIES = {
    "Loop": f"""y = Loop(trips, yes, first) <body = b (int64 i, bool go, float[4, 8] carried)
        => (bool on, float[4, 8] next) {{ on = Identity(go) {INNER} }}>""",
    "Scan": f"""y = Scan(first, steps) <num_scan_inputs = 1, body = b (float[4, 8] carried, float[1] s)
        => (float[4, 8] next) {{ {INNER} }}>""",
    "If": f"""y = If(yes) <then_branch = t () => (float[4, 8] next) {{ carried = Neg(first) {INNER} }},
        else_branch = e () => (float[4, 8] other) {{ other = Neg(x) }}>""",
    "Block": "y = local.Block<slope = 0.5>(first, w, x)",
}


def nested(kind):
    constants = {
        "trips": np.int64(3),
        "yes": True,
        "w": np.float32(1.5),
        "steps": np.ones((3, 1), np.float32),
    }
    model = parse(f"[first] first = Cos(x) [outer] {BODIES[kind]}", **constants)
    if kind == "Block":
        model.opset_import.append(helper.make_opsetid("local", 1))
        text = '<domain: "local", opset_import: ["": 18]> Block <slope> (given, w, x) => (next) {'
        text += f"carried = LeakyRelu<alpha: float = @slope>(given) {INNER} }}"
        model.functions.append(onnx.parser.parse_function(text))
    return model


def count_nodes(nodes):
    return sum(1 + sum(count_nodes(body.node) for body in subgraphs(node)) for node in nodes)


def assert_repro_gives_the_verdict(report, folder, most_nodes, check=verify, **options):
    report.save_repro(folder)
    model = StoredCase.read(folder).model
    onnx.checker.check_model(model)
    assert count_nodes(model.graph.node) + sum(len(each.node) for each in model.functions) <= most_nodes
    again, found = check(folder, **options).first_divergence, report.first_divergence
    assert (again.kind, again.node) == (found.kind, found.node)


@pytest.mark.parametrize("fault", ["wrong_sin", "wrong_nested_sin"])
@pytest.mark.parametrize("kind", BODIES)
def test_a_wrong_node_inside_a_body(kind, fault, tmp_path):
    options = {"target": PLANTED + fault, "against": "onnxruntime"}
    assert verify(nested(kind), X, against="onnxruntime").ok
    report = verify(nested(kind), X, **options)
    found = report.first_divergence
    assert (found.kind, found.node, found.op_type) == ("wrong", "culprit", "Sin")
    assert f"{kind} 'outer'" in found.inside[0]
    assert [box.node for box in report.around if box.status == "wrong"] == ["culprit"]
    assert_repro_gives_the_verdict(report, tmp_path, 1 if fault == "wrong_sin" else 3, **options)


def test_a_loop_that_fills_a_sequence(tmp_path):
    body = """none = SequenceEmpty() list = Loop(trips, yes, none)
        <body = b (int64 i, bool go, seq(float) earlier) => (bool on, seq(float) later)
        { on = Identity(go) some = SequenceInsert(earlier, x) [culprit] s = Sin(x)
        later = SequenceInsert(some, s) }>
        y = ConcatFromSequence<axis = 0>(list)"""
    model = parse(body, "(float[4, 8] x) => (float[16, 8] y)", trips=np.int64(2), yes=True)
    options = {"target": PLANTED + "wrong_nested_sin", "against": "cpu"}
    report = verify(model, X, **options)
    assert (report.first_divergence.kind, report.first_divergence.node) == ("wrong", "culprit")
    assert_repro_gives_the_verdict(report, tmp_path, 3, **options)


def test_a_fault_that_shows_in_a_later_trip_of_an_inner_loop():
    inner = """sum = Loop(trips, yes, x)
        <body = b (int64 j, bool go2, float[4, 8] c) => (bool on2, float[4, 8] n)
        { on2 = Identity(go2) f = Cast<to = 1>(j) [culprit] s = Sin(f) n = Add(c, s) }>"""
    body = f"""[outer] y = Loop(trips, yes, x)
        <body = b (int64 i, bool go, float[4, 8] a) => (bool on, float[4, 8] b)
        {{ on = Identity(go) [inner] {inner} b = Add(a, sum) }}>"""
    found = verify(parse(body, trips=np.int64(2), yes=True), X, PLANTED + "wrong_sin", "cpu").first_divergence
    assert (found.node, found.inside) == ("culprit", ("trip 0 of Loop 'outer'", "trip 1 of Loop 'inner'"))


@pytest.mark.parametrize(
    ("name", "kind", "detail"),
    [
        ("refuse", "refused", "cannot run node"),
        pytest.param("crash", "crashed", "Segmentation", marks=pytest.mark.heavy),
        pytest.param("hang", "timeout", "no answer", marks=[pytest.mark.heavy, pytest.mark.large]),
    ],
)
def test_an_engine_that_fails_is_reduced_to_its_node(name, kind, detail, tmp_path):
    report = sx.verify(chain("a", "b", name, "d"), X, FAULTY, timeout=3 if name == "hang" else None)
    found = report.first_divergence
    assert (report.ok, found.kind, found.node, found.nodes) == (False, kind, name, (name,))
    assert detail in found.detail
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["first_divergence"]["kind"] == kind
    report.save_html(tmp_path / "report.html")
    report.save_repro(tmp_path)
    assert [node.name for node in StoredCase.read(tmp_path).model.graph.node] == [name]


def test_a_refusal_inside_a_loop(tmp_path):
    options = {"target": PLANTED + "refused_sin", "against": "cpu"}
    report = verify(nested("Loop"), X, **options)
    assert report.first_divergence.headline == "node 'culprit' (Sin) in trip 0 of Loop 'outer' is refused"
    assert_repro_gives_the_verdict(report, tmp_path, 1, **options)


@pytest.mark.heavy
@pytest.mark.large
def test_a_crash_that_takes_two_nodes(tmp_path):
    body = "[a] a = Sin(x) [product] b = MatMul(a, w) [c] c = Cos(x) [sum] d = Add(b, c) [e] y = Neg(d)"
    options = {"target": PLANTED + "crashing_fusion"}
    report = sx.verify(parse(body, w=np.eye(8, dtype=np.float32)), X, **options)
    assert (report.first_divergence.kind, report.first_divergence.nodes) == ("crashed", ("product", "sum"))
    assert_repro_gives_the_verdict(report, tmp_path, 2, check=sx.verify, **options)


def test_the_other_side_may_be_the_one_that_fails(tmp_path):
    report = verify(chain("a", "refuse", "c"), X, against=FAULTY)
    assert report.first_divergence.detail.startswith(FAULTY)
    assert_repro_gives_the_verdict(report, tmp_path, 1, against=FAULTY)


def test_an_output_that_is_all_nan_proves_nothing(tmp_path):
    report = verify(parse("a = Abs(x) b = Neg(a) [root] c = Sqrt(b) y = Relu(c)"), X, against="reference")
    assert (report.ok, report.first_divergence.kind, report.first_divergence.node) == (
        False,
        "unproven",
        "root",
    )
    assert "all NaN on both sides" in str(report)
    assert "agrees" not in str(report)
    assert_repro_gives_the_verdict(report, tmp_path, 2)


def test_an_output_that_is_all_infinite_is_said_to_be():
    report = verify(parse("a = Sub(x, x) y = Log(a)"), X, against="reference")
    assert report.ok
    assert "'y' is all infinite" in str(report)
    assert "infinite" not in " ".join(verify(parse("y = Abs(x)"), X, against="reference").notes)


def test_a_folder_s_stored_outputs_count(tmp_path):
    sets = [DataSet({"x": x}, {"y": np.sin(x)}) for x in (X["x"], 2 * X["x"])]
    StoredCase.of(chain("a"), sets).save(tmp_path)
    assert verify(tmp_path).ok
    sets[1].expected["y"][0, 0] += 0.1
    StoredCase.of(chain("a"), sets).save(tmp_path)
    report = verify(tmp_path)
    assert (report.ok, report.first_divergence.kind, report.input_set) == (False, "stored", 1)
    assert verify(tmp_path, X).ok


def test_several_sets_of_inputs_and_a_range(tmp_path, monkeypatch):
    model = parse("a = Relu(x) [wrong] y = Sin(a)")
    negative = {"x": -np.abs(X["x"])}
    assert verify(model, [negative] * 2, FAULTY).ok
    assert verify(model, [negative, X, negative], FAULTY).input_set == 1
    assert verify(model, target=FAULTY, runs=3, input_range=(-2, -1)).ok
    assert not verify(model, target=FAULTY, input_range={"x": (1, 2)}).ok

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sx.testing, "verify", verify)
    onnx.save(model, "model.onnx")
    np.save("first.npy", negative["x"])
    np.save("second.npy", X["x"])
    result = invoke(f"verify model.onnx --target {FAULTY} -i first.npy -i second.npy --json")
    assert json.loads(result.stdout)["input_set"] == 1
    assert invoke(f"verify model.onnx --target {FAULTY} --runs 2 --range x=-2:-1").exit_code == 0


@pytest.mark.parametrize("command", ["run", "verify"])
def test_a_model_that_needs_larger_dims_is_not_called_invalid(command, tmp_path, monkeypatch):
    monkeypatch.setattr(sx.testing, "verify", verify)
    model = parse("y = Conv(x, w)", "(float[1, 1, time] x) => (float[1, 1, n] y)", w=np.ones((1, 1, 5), "f"))
    onnx.save(model, tmp_path / "model.onnx")
    line = f"{command} {tmp_path}/model.onnx" + " --against onnxruntime" * (command == "verify")
    with pytest.raises(sx.InputError, match="--dim time=N"):
        invoke(line)
    assert invoke(f"{line} --dim time=9").exit_code == 0


def test_a_large_model_lies_on_disk(tmp_path, monkeypatch):
    """With limits so low that the weights and nearly every value are past them."""
    for module in (storage, runs):
        monkeypatch.setattr(module, "MOST_BYTES_IN_MEMORY", 1100)
    rng = np.random.default_rng(0)
    weights = {f"w{i}": rng.standard_normal((32, 32), np.float32) / 6 for i in range(3)}
    body = "a = MatMul(x, w0) b = Sin(a) [wrong] c = MatMul(b, w1) d = Add(c, a) y = MatMul(d, w2)"
    model = parse(body, "(float[4, 32] x) => (float[4, 32] y)", **weights)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    assert verify(tmp_path / "model.onnx", against="onnxruntime").ok
    report = verify(tmp_path / "model.onnx", target=FAULTY, against="cpu")
    assert report.first_divergence.node == "wrong"
    assert_repro_gives_the_verdict(report, tmp_path / "repro", 1, target=FAULTY)
    (weight,) = StoredCase.read(tmp_path / "repro").model.graph.initializer
    np.testing.assert_array_equal(numpy_helper.to_array(weight), weights["w1"])


def test_a_branch_that_is_not_taken_need_not_fit_the_sizes():
    body = """size = Shape<start = 1>(x) is_one = Equal(size, one)
        a = If(is_one) <then_branch = t () => (p) { c = Constant<value_ints = [1]>() p = Squeeze(x, c) },
                        else_branch = e () => (q) { q = Identity(x) }>
        y = ReduceSum<keepdims = 0>(a)"""
    assert verify(parse(body, "(float[b, n] x) => (float y)", one=[1]), X, against="onnxruntime").ok
