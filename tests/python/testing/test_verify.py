"""verify: planted faults are named, sound models are not blamed, and repros fail alone."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.browser import drive, needs_browser
from support.verifying import FAULTY, X, chain, invoke, parse, verify

import sardonyx as sx
from sardonyx.testing import assert_close, get_target
from sardonyx.testing._layout import StoredCase


def assert_repro_fails_alone(report, folder, nodes):
    report.save_repro(folder)
    case = StoredCase.read(folder)
    onnx.checker.check_model(case.model, full_check=True)
    assert [node.name for node in case.model.graph.node] == nodes
    assert (
        verify(folder, target=FAULTY, against="onnxruntime").first_divergence.kind
        == report.first_divergence.kind
    )
    tolerances = {"rtol": case.rtol, "atol": case.atol}
    assert_close(get_target("onnxruntime").run(case.model, case.feeds), case.expected, **tolerances)
    with pytest.raises(AssertionError, match="elements"):
        assert_close(get_target(FAULTY).run(case.model, case.feeds), case.expected, **tolerances)


def test_a_sound_model_has_no_divergence(target):
    report = verify(chain("a", "b", "c"), X, target=target)
    assert report.ok
    assert (report.first_divergence, report.first_nonfinite) == (None, None)
    assert [(row.node, row.status) for row in report.nodes] == [("a", "ok"), ("b", "ok"), ("c", "ok")]
    with pytest.raises(sx.InputError, match="no repro"):
        report.save_repro("unused")


def test_wrong_nodes_are_told_from_those_that_inherit_their_error(tmp_path):
    report = verify(chain("a", "wrong1", "c", "wrong2", "e"), X, target=FAULTY)
    found = report.first_divergence
    assert (report.ok, found.node, found.op_type, found.value, found.kind) == (
        False,
        "wrong1",
        "Sin",
        "v1",
        "wrong",
    )
    assert found.max_abs == pytest.approx(0.02 * np.abs(np.sin(np.sin(X["x"]))).max(), rel=1e-3)
    assert [row.status for row in report.nodes] == ["ok", "wrong", "accumulated", "wrong", "accumulated"]
    assert_repro_fails_alone(report, tmp_path, ["wrong1"])


def test_a_fault_that_the_outputs_hide_is_still_found():
    report = verify(parse("[wrong] a = Sin(x) y = Sign(a)"), X, target=FAULTY)
    assert [row.status for row in report.outputs] == ["ok"]
    assert report.first_divergence.node == "wrong"


def test_error_that_only_accumulates_blames_no_node():
    # Each node is off by 2%, inside the limit; the chain is not.
    report = verify(chain(*(f"wrong{i}" for i in range(6)), op="Neg"), X, target=FAULTY, rtol=0.03)
    assert report.first_divergence.kind == "accumulated"
    assert report.first_divergence.node == "wrong2"
    assert {row.status for row in report.nodes} == {"ok", "accumulated"}


@pytest.mark.parametrize(("before", "after"), [(0, 0), (9, 0), (0, 9), (13, 6)])
def test_a_fault_in_a_fusion_is_found_by_cutting(before, after, tmp_path):
    names = [*(f"a{i}" for i in range(before)), "fusable", "fusing", *(f"b{i}" for i in range(after))]
    report = verify(chain(*names), X, target=FAULTY)
    found = report.first_divergence
    assert (found.kind, found.node, found.nodes) == ("fused", "fusing", ("fusable", "fusing"))
    assert_repro_fails_alone(report, tmp_path, ["fusable", "fusing"])


def test_cutting_drops_the_branches_between_fused_nodes(tmp_path):
    body = "[fusable] a = Sin(x) [p] b = Cos(x) [q] c = Abs(b) [fusing] d = Add(a, c) [r] y = Mul(d, b)"
    assert_repro_fails_alone(verify(parse(body), X, target=FAULTY), tmp_path, ["fusable", "fusing"])


def test_subgraphs_sequences_and_unsorted_nodes(tmp_path):
    model = parse(
        """[after] y = ConcatFromSequence<axis=0>(s)
        [split] s = SplitToSequence(b)
        [wrong] b = If(yes) <then_branch = t () => (float[4, 8] p) { p = Mul(a, w) },
                             else_branch = e () => (float[4, 8] q) { q = Neg(a) }>
        [first] a = Sin(x)""",
        yes=True,
        w=np.float32(3),
    )
    report = verify(model, X, target=FAULTY, against="onnxruntime")
    assert [row.node for row in report.nodes] == ["first", "wrong", "split", "after"]
    assert_repro_fails_alone(report, tmp_path, ["wrong"])


def test_random_nodes_get_the_same_draws():
    report = verify(parse("r = RandomNormalLike(x) y = Add(x, r)"), X, target="onnxruntime")
    assert report.ok
    assert "1 random nodes" in report.notes[0]


def test_feeds_may_be_lists_and_may_override_initializers():
    model = parse("y = Mul(x, w)", "(float[2] x, float w) => (float[2] y)", w=np.float32(2))
    assert verify(model, {"x": [1, 2], "w": 5}, target="onnxruntime").outputs[0].max_abs == 0


OVERFLOWS = "[scale] a = Mul(x, big) [square] b = Mul(a, a) [root] c = Sqrt(b) [back] y = Div(c, big)"


def test_the_node_at_which_float16_overflows(target, tmp_path):
    model = parse(OVERFLOWS, big=np.float32(1000))
    report = verify(model, X, target=target, against="float64", precision="float16")
    assert (report.first_divergence.node, report.first_divergence.kind) == ("square", "overflow")
    assert report.first_nonfinite == report.first_divergence
    report.save_repro(tmp_path)
    case = StoredCase.read(tmp_path)
    assert [node.name for node in case.model.graph.node] == ["square"]
    assert not verify(case.model, case.feeds, target=target, precision="float16").ok
    assert verify(model, X, target=target, against="float64", precision="bfloat16").ok


def test_a_model_stored_in_float16_overflows_too():
    model = parse(OVERFLOWS, "(float16[4, 8] x) => (float16[4, 8] y)", big=np.float16(1000))
    report = verify(model, {"x": X["x"].astype(np.float16)}, against="float64")
    assert (report.first_divergence.node, report.first_divergence.kind) == ("square", "overflow")


def test_a_mask_that_overflows_harmlessly_is_not_blamed():
    mask = np.where(np.arange(8) < 3, 0, np.finfo(np.float32).min).astype(np.float32)
    masked = "a = Sub(x, shift) [masking] b = Add(a, mask) p = Softmax(b)"
    constants = {"mask": mask, "shift": np.float32([0, 0, 0, 40, 40, 40, 40, 40]), "big": np.float32(1000)}
    report = verify(parse(f"{masked} y = Neg(p)", **constants), X, against="float64", precision="float16")
    assert report.ok
    assert report.first_nonfinite.node == "masking"
    model = parse(f"{masked} c = Mul(p, big) [square] y = Mul(c, c)", **constants)
    assert verify(model, X, against="float64", precision="float16").first_divergence.node == "square"


def test_a_nan_on_both_sides_is_named_but_is_no_divergence():
    report = verify(parse("[fine] a = Neg(x) [root] b = Sqrt(a) y = Abs(b)"), X, target="onnxruntime")
    assert report.ok
    assert (report.first_nonfinite.node, report.first_nonfinite.kind) == ("root", "nan")
    assert "First NaN or infinity: node 'root' (Sqrt)" in str(report)


def test_random_feeds_follow_dims_and_seed():
    model = parse("[wrong] y = Neg(x)", "(float[batch, 8] x) => (float[batch, 8] y)")
    one, same, other = (verify(model, target=FAULTY, dims={"batch": 3}, seed=seed) for seed in (1, 1, 2))
    assert "float32[3, 8]" in one.first_divergence.detail
    assert one == same != other


def test_names_stay_text_in_every_view(tmp_path):
    name = "wrong</title><script>alert(1)</script>"
    report = verify(chain("a", name), X, target=FAULTY)
    report.save_html(tmp_path / "report.html")
    for markup in ((tmp_path / "report.html").read_text(encoding="utf-8"), report._repr_html_()):
        assert "<script" not in markup
        assert "&lt;script&gt;alert(1)" in markup
        assert markup.count("<circle") == 2
    assert name in str(report)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["first_divergence"]["node"] == name


@pytest.mark.heavy
@needs_browser
def test_the_page_in_a_browser(tmp_path):
    names = [f"n{index}" for index in range(1000)]
    names[997] = culprit = "wrong<b>"
    verify(chain(*names, op="Neg"), X, target=FAULTY).save_html(tmp_path / "report.html")
    script = """
        const shown = () => all("#nodes tbody tr").filter((row) => row.offsetHeight)
            .map((row) => row.cells[1].textContent);
        const sort = (name) => all("#nodes button").find((button) => button.textContent === name).click();
        seen.count = shown().length;
        sort("own error");
        seen.worst = shown()[0];
        sort("#"), sort("#");
        type("search", "N99");
        seen.found = shown();
        type("search", ""), type("status", "failing");
        seen.failing = shown();
        seen.boxes = all(".graph g").map((box) => box.getBBox().width && box.lastChild.textContent);
        seen.marked = all(".graph .wrong text").map((text) => text.textContent);"""
    assert drive(tmp_path / "report.html", script) == {
        "count": 1000,
        "worst": culprit,
        "found": ["n999", "n998", *names[996:989:-1], "n99"],
        "failing": ["n999", "n998", culprit],
        "boxes": names[994:],
        "marked": ["Neg", culprit],
    }


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": "gpu"}, sx.InputError, "unknown test target 'gpu'"),
        ({"against": "backend:absent"}, sx.TargetError, "backend:absent is not available"),
        ({"target": "cpu", "precision": "int8"}, sx.InputError, "precision must be one of"),
        ({"precision": "float16"}, sx.InputError, "applies to Sardonyx's own targets"),
        ({"feeds": {}}, sx.InputError, r"expected the inputs \['x'\], got \[\]"),
        ({"feeds": {"x": np.zeros((4, 8))}}, sx.InputError, "must be float32, got float64"),
        ({"rtol": -1}, sx.InputError, "zero or more"),
        ({"model": b""}, sx.ModelError, "is empty"),
        (
            {"model": chain("refuse"), "against": FAULTY},
            sx.TargetError,
            "cannot run the model: NotImplementedError",
        ),
        ({"runs": 2}, sx.InputError, "for random inputs"),
        ({"feeds": None, "input_range": (2, 1)}, sx.InputError, "the lower first"),
        ({"feeds": None, "input_range": {"z": (0, 1)}}, sx.InputError, "no input named 'z'"),
    ],
)
def test_bad_requests(options, error, message):
    with pytest.raises(error, match=message):
        verify(**{"model": chain("a"), "feeds": X, "target": FAULTY} | options)


def test_the_command_line(tmp_path, monkeypatch):
    monkeypatch.setattr(sx.testing, "verify", verify)
    monkeypatch.chdir(tmp_path)
    onnx.save(chain("a", "wrong", "c"), "model.onnx")
    np.save("x.npy", X["x"])
    result = invoke(
        f"verify model.onnx --target {FAULTY} --input x=x.npy --repro repro --html pages/report.html"
    )
    assert result.exit_code == 1
    assert "First divergence: node 'wrong' (Sin) is wrong on the same inputs." in result.stdout
    assert "<svg" in (tmp_path / "pages" / "report.html").read_text(encoding="utf-8")
    again = invoke(f"verify repro --target {FAULTY} --json")
    assert (again.exit_code, [row["node"] for row in json.loads(again.stdout)["nodes"]]) == (1, ["wrong"])
    assert invoke("verify repro").exit_code == 0
    assert invoke("verify model.onnx --precision float16 --against float64 --repro unwritten").exit_code == 0
    assert not (tmp_path / "unwritten").exists()


@pytest.fixture(scope="module")
def resnet18():
    """The real architecture with random weights that keep the activations' size."""
    generator, nodes, weights = np.random.default_rng(0), [], []

    def add(op, name, inputs, shapes=(), **attributes):
        for shape in shapes:
            values = generator.standard_normal(shape, np.float32) * np.float32(np.prod(shape[1:])) ** -0.5
            weights.append(numpy_helper.from_array(values, f"{name}.{len(shape)}"))
            inputs = [*inputs, weights[-1].name]
        nodes.append(helper.make_node(op, inputs, [f"{name}/out"], name, **attributes))
        return f"{name}/out"

    def conv(name, x, before, after, size, stride):
        shapes = [(after, before, size, size), (after,)]
        return add("Conv", name, [x], shapes, strides=[stride] * 2, pads=[size // 2] * 4)

    x = add("Relu", "relu", [conv("conv1", "x", 3, 64, 7, 2)])
    x, before = add("MaxPool", "pool", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for block, width in enumerate([64, 64, 128, 128, 256, 256, 512, 512]):
        name, stride = f"layer{block // 2 + 1}.{block % 2}", width // before
        y = add("Relu", f"{name}.relu1", [conv(f"{name}.conv1", x, before, width, 3, stride)])
        y = conv(f"{name}.conv2", y, width, width, 3, 1)
        skip = x if stride == 1 else conv(f"{name}.downsample", x, before, width, 1, stride)
        x, before = add("Relu", f"{name}.relu2", [add("Add", f"{name}.add", [y, skip])]), width
    x = add("Flatten", "flatten", [add("GlobalAveragePool", "average", [x])])
    x = add("Gemm", "fc", [x], [(1000, 512), (1000,)], transB=1)
    ends = [[helper.make_tensor_value_info(n, 1, s)] for n, s in (("x", [1, 3, 64, 64]), (x, [1, 1000]))]
    graph = helper.make_graph(nodes, "resnet18", *ends, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    return model, {"x": generator.standard_normal((1, 3, 64, 64), np.float32)}


def edited(model, name):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy, next(node for node in copy.graph.node if node.name == name)


@pytest.mark.targets("cpu", FAULTY)
def test_resnet18_without_a_fault(resnet18, target):
    report = verify(*resnet18, target=target)
    assert report.first_divergence is None
    assert len(report.nodes) == 49


def test_resnet18_with_a_planted_fault(resnet18, tmp_path):
    model, node = edited(resnet18[0], "layer2.1.conv2")
    node.name = "wrong"
    report = verify(model, resnet18[1], target=FAULTY)
    assert (report.first_divergence.node, report.first_divergence.value) == ("wrong", "layer2.1.conv2/out")
    assert [row.node for row in report.nodes if row.status == "wrong"] == ["wrong"]
    assert_repro_fails_alone(report, tmp_path, ["wrong"])


def test_resnet18_overflows_in_float16(resnet18):
    assert verify(*resnet18, against="float64", precision="float16").ok
    model, node = edited(resnet18[0], "layer3.0.conv1")
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == node.input[1])
    weight.raw_data = (numpy_helper.to_array(weight) * 2e5).tobytes()
    found = verify(model, resnet18[1], against="float64", precision="float16").first_divergence
    assert (found.node, found.kind) == ("layer3.0.conv1", "overflow")


def test_a_feed_that_overrides_an_initializer(tmp_path):
    signature = "(float[2] x, float[2] w) => (float[2] y)"
    model = parse("[wrong] y = Mul(x, w)", signature, w=np.float32([1, 2]))
    feeds = {"x": np.float32([1, 1]), "w": np.float32([5, 6])}
    assert verify(model, feeds, original=model).ok
    verify(model, feeds, target=FAULTY).save_repro(tmp_path)
    assert StoredCase.read(tmp_path).expected["y"].tolist() == [5, 6]
    assert verify(tmp_path, target=FAULTY).first_divergence.kind == "wrong"


def test_a_feed_of_the_wrong_shape_is_no_fault_of_an_engine():
    with pytest.raises(sx.InputError, match=r"'x' must have the shape \[4, 8\], got \[2, 8\]"):
        verify(parse("y = Neg(x)"), {"x": X["x"][:2]}, target="onnxruntime")


def test_an_empty_output_is_noted():
    report = verify(parse("y = Neg(x)", "(float[n] x) => (float[n] y)"), dims={"n": 0})
    assert report.notes == ["The output 'y' is empty, so only its shape was compared."]


def test_a_repro_of_an_engine_that_gives_lists(tmp_path):
    report = verify(chain("a", "listed", "c"), X, FAULTY)
    assert (report.first_divergence.kind, report.first_divergence.node) == ("wrong", "listed")
    report.save_repro(tmp_path)
    assert "expected a tensor, got list" in verify(tmp_path, target=FAULTY).first_divergence.detail


@pytest.mark.parametrize(("op", "is_said"), [("MatMulInteger", True), ("Sin", False)])
def test_a_peers_saturation_is_named_as_a_cause(op, is_said):
    integers = "[wrong] a = MatMulInteger(q, w) y = Cast <to = 1> (a)"
    body = "q = Cast <to = 2> (x) " + integers if is_said else "[wrong] y = Sin(x)"
    model = parse(body, w=np.full((8, 8), 3, np.int8))
    report = verify(model, {"x": np.abs(X["x"]) * 50}, target=FAULTY, against="onnxruntime")
    assert report.first_divergence.op_type == op
    assert ("saturate" in str(report)) == is_said
