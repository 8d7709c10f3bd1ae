"""Bad arguments, the files that are written, the page, and the command."""

import itertools
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.convertible import convert, draws, error_of, model_of, perceptron
from support.peers import normal

import sardonyx as sx
from sardonyx import _cli
from sardonyx._convert import result as results

GOOD = draws(4, 64, count=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "int3"}, "to must be one of float16, bfloat16, float8_e4m3fn, int8, int4, got 'int3'"),
        ({"data": GOOD, "tolerance": -1}, "tolerance must be"),
        ({"data": GOOD, "tolerance": np.nan}, "tolerance must be"),
        ({"tolerance": 0.1}, "a tolerance or a metric needs data"),
        ({"data": GOOD, "metric": "top1"}, "metric must be a function"),
        ({"data": GOOD, "metric": lambda a, b: a}, "metric must return one number"),
        ({"data": []}, "got none"),
        ({"data": draws(0, 64)}, "outputs are empty for all of the data"),
        ({"data": itertools.repeat({})}, "from 1 to 10000 feeds, got more"),
        ({"data": "samples.npz"}, "data must be an iterable of feeds"),
        ({"data": [GOOD[0]["x"]]}, r"data\[0\] must map input names to arrays, got ndarray"),
        ({"data": [*GOOD, {}]}, r"data\[4\]: .*'x'"),
        ({"data": [{"z": 1, **GOOD[0]}]}, r"data\[0\]: .*'z'"),
        ({"data": [{"x": np.zeros((2, 64))}]}, r"data\[0\]: input 'x' must be float32"),
        ({"data": [{"x": normal(2, 3)}]}, r"data\[0\]: input 'x' must be"),
        ({"data": [*GOOD, {"x": normal(2, 64) * np.nan}]}, r"data\[4\]: input 'x' must be finite"),
        ({"data": [{"x": np.full((2, 64), -np.inf, np.float32)}]}, r"data\[0\]: input 'x' must be finite"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(sx.InputError, match=message):
        convert(perceptron(), **{"to": "int8"} | options)


def test_a_generator_that_refills_one_buffer():
    def loader():
        feeds = {"x": np.empty((4, 64), np.float32)}
        for each in GOOD:
            feeds["x"][:] = each["x"]
            yield feeds

    assert convert(perceptron(), sx.int8, loader()).model == convert(perceptron(), " INT8", GOOD).model


def test_a_weight_that_the_data_feeds_stays_an_input():
    source = perceptron()
    source.graph.input.extend(
        onnx.helper.make_tensor_value_info(t.name, 1, t.dims) for t in source.graph.initializer[:2]
    )
    result = convert(source, "int8", [{**feeds, "u": normal(64, 96)} for feeds in GOOD])
    assert [value.name for value in result.model.graph.input] == ["x", "u"]
    assert "can no longer be fed" in str(result)


@pytest.mark.parametrize("to", ["float16", "int4"])
def test_external_data_in_and_out(tmp_path, monkeypatch, to):
    onnx.save(
        perceptron(), tmp_path / "in.onnx", save_as_external_data=True, location="w.data", size_threshold=0
    )
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    result = convert(tmp_path / "in.onnx", to, GOOD)
    (tmp_path / "link.onnx").symlink_to("in.onnx")
    for name, is_split in (("in.onnx", False), ("link.onnx", False), ("w.data", False), ("w", True)):
        with pytest.raises(sx.InputError, match="is not written over"):
            result.save(tmp_path / name, external_data=is_split)
    assert {file: file.read_bytes() for file in before} == before

    result.save(tmp_path / "whole/out.onnx")
    assert onnx.load(tmp_path / "whole/out.onnx") == result.model
    assert result.sizes[1] == pytest.approx((tmp_path / "whole/out.onnx").stat().st_size, rel=0.01)
    monkeypatch.setattr(results, "LARGEST_SINGLE_FILE", 1000)
    result.save(split := tmp_path / "split/out.onnx")
    assert sorted(file.name for file in split.parent.iterdir()) == ["out.onnx", "out.onnx.data"]
    onnx.checker.check_model(split, full_check=True)
    assert error_of(str(split), result.model, GOOD) == 0
    assert error_of(str(split), result.model, GOOD, "onnxruntime") < 0.02


@pytest.mark.heavy
@pytest.mark.large
def test_a_result_over_2_gb(tmp_path):
    """Six tables of 770 MB, whose file is sparse but for the first rows of each."""
    count, shape, rows = 6, (3 << 14, 4096), normal(4, 4096)
    nodes = " ".join(f"r{i} = Gather (t{i}, x)" for i in range(count))
    source = model_of(f"g (int64[n] x) => (float[n, 4096] y) {{ {nodes}  y = Sum (r0, r1, r2, r3, r4, r5) }}")
    with (tmp_path / "tables").open("wb") as file:
        for index in range(count):
            table = source.graph.initializer.add(name=f"t{index}", data_type=1, dims=shape, data_location=1)
            table.external_data.add(key="location", value="tables")
            table.external_data.add(key="offset", value=str(file.seek(index * 4 * shape[0] * shape[1])))
            file.write((rows + index).tobytes())
        file.truncate(count * 4 * shape[0] * shape[1])
    (tmp_path / "in.onnx").write_bytes(source.SerializeToString())
    result = convert(tmp_path / "in.onnx", "float16", [{"x": np.arange(4)}], 0.005)
    result.save(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").stat().st_size > 2**31
    assert sum(len(tensor.raw_data) for tensor in result.model.graph.initializer) > 2**31
    del result
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    np.testing.assert_allclose(sx.load(tmp_path / "out.onnx")(np.arange(4)), count * rows + 15, atol=0.05)


def test_the_page_plots_each_node_and_escapes_its_name(tmp_path):
    source = perceptron()
    source.graph.node[0].name = "<script>"
    result = convert(source, "int4", draws(32, 64), 0.1)
    result.save_html(tmp_path / "report.html")
    for markup in (result._repr_html_(), (tmp_path / "report.html").read_text()):
        assert markup.count("<circle") == 3
        assert "&lt;script&gt;" in markup
        assert "<script>" not in markup
    assert [line.split()[0] for line in str(result).splitlines()[1:5]] == ["method", "size", "error", "speed"]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(perceptron(), "model.onnx", save_as_external_data=True, location="weights.bin")
    np.savez("samples.npz", x=normal(64, 64))
    np.savez("wrong.npz", x=normal(64, 3))

    def run(line):
        monkeypatch.setattr(
            sys, "argv", ["sardonyx", "convert", "model.onnx", *line.split(), "--threads", "1"]
        )
        with pytest.raises(SystemExit) as stop:
            _cli.main()
        return stop.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("batch", "shape"), [("n", (64, 64)), ("n", (8, 8, 64)), (2, (64, 64)), (2, (63, 64)), (2, (32, 2, 64))]
)
def test_the_command_divides_its_samples(command, batch, shape):
    source = model_of(f"g (float[{batch}, 64] x) => (float[{batch}, 8] y) {{ y = MatMul (x, w) }}", w=(64, 8))
    onnx.save(source, "model.onnx")
    np.savez("samples.npz", x=normal(*shape))
    code, text = command("small.onnx --to int8 --data samples.npz --tolerance 0.05 --html report.html")
    assert code == 0
    assert "(tolerance 0.05)" in text
    assert "cannot be divided" not in text
    assert error_of("small.onnx", source, draws(2, 64)) < 0.05
    assert "<svg" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        (
            "out.onnx --to int4 --data samples.npz --tolerance 1e-7 --html r.html",
            1,
            "The best has an error of",
        ),
        ("out.onnx --to int4 --data wrong.npz", 2, "input 'x' must be float32[batch, 64]"),
        ("out.onnx --to int4 --tolerance 0.1", 2, "needs data"),
        ("model.onnx --to int4", 2, "is not written over"),
        ("out.onnx --to int4 --html model.onnx", 2, "is not written over"),
        ("samples.npz --to int4 --data samples.npz", 2, "is not written over"),
        ("out.onnx --to int4 --html weights.bin", 2, "is not written over"),
        ("out.onnx --to int4 --html .", 2, "is a folder"),
        ("out.onnx --to int4 --html out.onnx", 2, "cannot both be written"),
    ],
)
def test_a_command_that_fails_writes_nothing(command, tmp_path, line, code, message):
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    status, text = command(line)
    assert (status, message in text) == (code, True)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_external_weights_inside_a_function_count_and_are_guarded(command):
    text = """g (float[n, 64] x) => (float[n, 64] y) { y = local.Layer (x) }
        <domain: "local", opset_import: ["": 17]> Layer (a) => (c) {
            w = Constant <value = float {0}> ()  c = MatMul (a, w) }"""
    source = model_of(text, imports=', "local": 1')
    source.functions[0].node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(normal(64, 64)))
    onnx.save(source, "model.onnx", save_as_external_data=True, convert_attribute=True, location="w.bin")
    assert convert("model.onnx", "float16").size_ratio == pytest.approx(0.5, abs=0.02)
    assert command("out.onnx --to int4 --html w.bin")[0] == 2
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize(("opset", "ir"), [(17, 8), (11, 6), (8, 3)])
@pytest.mark.parametrize("to", ["float16", "int8"])
def test_an_unused_input_with_a_default_can_be_in_the_data(to, opset, ir):
    text = "g (float[n, 32] x, float[32, 8] w, float[2] spare) => (float[n, 8] y) { y = MatMul (x, w) }"
    source = model_of(text, opset, ir, w=(32, 8), spare=(2,))
    data = [feeds | {"spare": np.float32([1, 2])} for feeds in draws(16, 32)]
    result = convert(source, to, data)
    assert [value.name for value in result.model.graph.input] == ["x", "spare"]
    assert "w" not in [tensor.name for tensor in result.model.graph.initializer]
    assert error_of(result.model, source, data, "onnxruntime") < 0.05


@pytest.mark.parametrize("tail", ["", "dead = Neg (k)", "alias = Identity (k) z = Neg (alias)"])
@pytest.mark.parametrize("to", ["float16", "int8"])
def test_an_input_with_a_default_stays_unless_it_is_converted(to, tail):
    outputs = ", int64[2] z" if "z =" in tail else ""
    text = f"g (float[n, 32] x, int64[2] k) => (float[n, 8] y{outputs}) {{ y = MatMul (x, w) {tail} }}"
    source = model_of(text, w=(32, 8), k=np.int64([1, 2]))
    result = convert(source, to)
    assert result.model.graph.input == source.graph.input
    (feeds,) = draws(4, 32, count=1)
    assert error_of(result.model, source, [feeds, feeds | {"k": np.int64([3, 4])}]) < 0.05


@pytest.mark.parametrize("step", ["Transpose", "Flatten"])
def test_an_input_goes_if_one_reader_of_a_value_made_from_it_is_converted(step):
    text = f"""g (float[n, 32] x, float[32, 32] w) => (float[n, 32] y, float[32, 32] z) {{
        t = {step} (w) y = MatMul (x, t) z = Neg (t) }}"""
    result = convert(model_of(text, w=(32, 32)), "int8", draws(16, 32), 0.05)
    assert [value.name for value in result.model.graph.input] == ["x"]


def test_a_stale_shape_does_not_keep_the_opset_from_being_raised():
    text = "g (float[4, 32] x) => (float[4, 64] y) <float[33, 64] w> { y = MatMul (x, w) }"
    source = model_of(text, 17, w=(32, 64))
    assert error_of(convert(source, "int4").model, source, draws(4, 32)) < 0.2
