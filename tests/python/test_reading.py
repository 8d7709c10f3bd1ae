"""Every kind of source, untidy files, and the things that people pass by mistake."""

import hashlib
import io
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.fresh_process import run_python

import sardonyx as sx

RNG = np.random.default_rng(0)
W = RNG.standard_normal((40, 30), np.float32)
X = RNG.standard_normal((2, 40), np.float32)
WANT = np.maximum(X @ W, 0)


def linear():
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["h"], "fc"), helper.make_node("Relu", ["h"], ["y"], "act")],
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 40])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 30])],
        [numpy_helper.from_array(W, "w")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def check(model):
    np.testing.assert_allclose(model(X), WANT, rtol=1e-5, atol=1e-5)


def save_external(folder, **entries):
    model = linear()
    (folder / "w.bin").write_bytes(b"pad" + W.tobytes())
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in ({"location": "w.bin", "offset": 3, "length": W.nbytes} | entries).items():
        if value is not None:
            tensor.external_data.add(key=key, value=str(value))
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


@pytest.mark.parametrize("wrap", [bytes, bytearray, memoryview, io.BytesIO, onnx.load_from_string])
def test_sources_in_memory(wrap):
    check(sx.load(wrap(linear().SerializeToString())))


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("name", ["m.onnx", "modèle à moi.ONNX", "m", "m.json", "m.textproto", "m.onnxtxt"])
def test_files(tmp_path, name):
    onnx.save(linear(), tmp_path / name)
    check(sx.load(tmp_path / name))
    check(sx.load(str(tmp_path / name)))


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("suffix", ["json", "textproto", "onnxtxt"])
def test_text_as_windows_saves_it(tmp_path, suffix):
    path = tmp_path / f"m.{suffix}"
    onnx.save(linear(), path)
    text = path.read_text()
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    check(sx.load(path))
    path.write_text(text, encoding="utf-16")
    with pytest.raises(sx.ModelError, match="UTF-8"):
        sx.load(path)


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("depth", [40, 20_000])
@pytest.mark.parametrize(
    ("suffix", "form", "opening", "closing"),
    [
        ("json", '{"graph": %s}', '{"node": [{"attribute": [{"name": "g", "g": ', "}]}]}"),
        ("textproto", "graph %s", "{ node { attribute { g ", "}}}"),
        ("onnxtxt", "g () => () %s", "{ y = If <then_branch = g () => () ", "> () }"),
    ],
    ids=["json", "textproto", "onnxtxt"],
)
def test_text_that_nests_too_deeply_is_refused_briefly(tmp_path, suffix, form, opening, closing, depth):
    path = tmp_path / f"m.{suffix}"
    path.write_text(form % (opening * depth + "{}" + closing * depth))
    with pytest.raises((sx.ModelError, sx.UnsupportedError), match=r"(?i)dep|nest|recursion") as refusal:
        sx.load(path)
    assert len(str(refusal.value)) < 1200


def test_float_data_and_large_protos():
    model = linear()
    model.graph.initializer[0].CopyFrom(
        helper.make_tensor("w", TensorProto.FLOAT, W.shape, W.ravel().tolist())
    )
    model.graph.initializer.append(numpy_helper.from_array(np.arange(70000), "table"))
    loaded = sx.load(model)
    check(loaded)
    np.testing.assert_array_equal(loaded.run({"x": X}, ["table"])["table"], np.arange(70000))


@pytest.mark.parametrize(
    "entries",
    [
        {},
        {"length": None},
        {"length": 0},
        *({"location": place} for place in ("./w.bin", ".\\w.bin", "s/../w.bin", "s\\t\\..\\..\\w.bin")),
    ],
)
def test_external_data(tmp_path, entries):
    path = save_external(tmp_path, **entries)
    check(sx.load(path))
    check(sx.load(path.read_bytes(), base_dir=tmp_path))
    with pytest.raises(sx.ModelError, match="base_dir"):
        sx.load(path.read_bytes())


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone.bin"}, "gone.bin' is missing"),
        ({"location": "../w.bin"}, "under the model's folder"),
        ({"location": "s/../../w.bin"}, "under the model's folder"),
        ({"location": "//w.bin"}, "under the model's folder"),
        ({"location": "n" * 300}, "cannot open"),
        ({"location": "/w.bin"}, "under the model's folder"),
        ({"location": "."}, "not a regular file"),
        ({"offset": 4}, "cut short"),
        ({"offset": -1}, "number of bytes"),
        ({"offset": 2**64}, "number of bytes"),
        ({"length": 8}, "takes 4800 bytes, got 8"),
    ],
)
def test_bad_external_data(tmp_path, entries, message):
    with pytest.raises(sx.ModelError, match=f"tensor 'w'.*{message}"):
        sx.load(save_external(tmp_path, **entries))


@pytest.mark.parametrize(("home", "allowed"), [("blobs", True), ("elsewhere", False)])
def test_links_may_lead_only_to_the_hub_cache(tmp_path, home, allowed):
    folder = tmp_path / "snapshots" / "commit"
    folder.mkdir(parents=True)
    (tmp_path / home).mkdir()
    path = save_external(folder)
    (folder / "w.bin").rename(tmp_path / home / "digest")
    os.symlink(f"../../{home}/digest", folder / "w.bin")
    if allowed:
        check(sx.load(path))
    else:
        with pytest.raises(sx.ModelError, match="links to"):
            sx.load(path)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def move(path, target):
    """Leaves a link in its place."""
    target.parent.mkdir(parents=True, exist_ok=True)
    link(path, path.rename(target))
    return target


def save_in_cache(cache, shared=("m.onnx", "w.bin"), commit="1" * 40, folder=""):
    """As huggingface_hub lays a repository out, with the `shared` files in the store of the whole cache."""
    repository = cache / "models--a--b"
    snapshot = repository / "snapshots" / commit / folder
    snapshot.mkdir(parents=True)
    save_external(snapshot)
    for name in ("m.onnx", "w.bin"):
        digest = hashlib.sha256((snapshot / name).read_bytes()).hexdigest()
        blob = move(snapshot / name, repository / "blobs" / digest[::-1])
        if name in shared:
            move(blob, cache / "blobs" / digest[:2] / digest)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(commit)
    return snapshot / "m.onnx"


@pytest.mark.parametrize("folder", ["", "onnx/fp32"])
@pytest.mark.parametrize("shared", [[], ["w.bin"], ["m.onnx"], ["m.onnx", "w.bin"]])
def test_external_data_in_the_hub_cache(tmp_path, shared, folder):
    path = save_in_cache(tmp_path / "hub", shared, folder=folder)
    check(sx.load(path))
    check(sx.load(path.read_bytes(), base_dir=path.parent))
    check(sx.load(link(tmp_path / "moved", tmp_path / "hub") / path.relative_to(tmp_path / "hub")))
    check(sx.load(link(tmp_path / "latest", path.parent) / "m.onnx"))
    link(tmp_path / "mine" / "w.bin", path.with_name("w.bin"))
    check(sx.load(link(tmp_path / "mine" / "m.onnx", path)))
    tensor = onnx.load(path, load_external_data=False).graph.initializer[0]
    np.testing.assert_array_equal(sx.Tensor.from_proto(tensor, path.parent), W)


@pytest.mark.parametrize(
    ("place", "through_a_blob"),
    [
        ("token", True),
        ("hub/token", True),
        ("hub/blobs/ab/abcd.refs", True),
        ("hub/blobs/ab/abcd", False),
        ("hub/models--c--d/blobs/abcd", True),
        ("blobs/ab/abcd", True),
    ],
)
def test_links_in_the_hub_cache_reach_only_the_blobs_of_their_repository(tmp_path, place, through_a_blob):
    path = save_in_cache(tmp_path / "hub", shared=[])
    data = path.with_name("w.bin")
    elsewhere = move(data.resolve(), tmp_path / place)
    if not through_a_blob:
        link(data, elsewhere)
    with pytest.raises(sx.ModelError, match="links to"):
        sx.load(path)


def test_model_and_data_may_both_link_into_one_other_folder(tmp_path):
    (tmp_path / "mine").mkdir()
    path = save_external(tmp_path / "mine")
    data = move(path.with_name("w.bin"), tmp_path / "store" / "1")
    with pytest.raises(sx.ModelError, match="links to"):
        sx.load(path)
    move(path, tmp_path / "store" / "2")
    check(sx.load(path))
    with path.open("rb") as file:
        check(sx.load(file))
    move(data, tmp_path / "third" / "1")
    with pytest.raises(sx.ModelError, match="links to"):
        sx.load(path)


def test_a_linked_folder_leads_nowhere_else(tmp_path):
    for name in ("mine", "other/inner"):
        (tmp_path / name).mkdir(parents=True)
    link(tmp_path / "mine" / "s", tmp_path / "other" / "inner")
    for folder in ("other", "other/inner"):
        (tmp_path / folder / "w.bin").write_bytes(bytes(3 + W.nbytes))
    check(sx.load(save_external(tmp_path / "mine", location="s/../w.bin")))
    with pytest.raises(sx.ModelError, match="links to"):
        sx.load(save_external(tmp_path / "mine", location="s/w.bin"))


@pytest.mark.parametrize("address", ["hf://a/b/m.onnx", "hf://a/b@main/onnx/m.onnx"])
def test_the_hub_gives_model_and_data_at_one_commit(tmp_path, monkeypatch, address):
    import huggingface_hub

    folder = "onnx" if "onnx/" in address else ""
    newer = save_in_cache(tmp_path, commit="2" * 40, folder=folder).with_name("w.bin")
    newer.unlink()
    newer.write_bytes(bytes(3 + W.nbytes))
    data = save_in_cache(tmp_path, commit="1" * 40, folder=folder).with_name("w.bin")
    held_back, download = data.rename(data.with_name("later")), huggingface_hub.hf_hub_download

    def download_while_the_branch_moves(repository, name, revision):
        if Path(name).name == "w.bin":
            held_back.rename(data)
        path = download(repository, name, revision=revision, cache_dir=tmp_path, local_files_only=True)
        (tmp_path / "models--a--b" / "refs" / "main").write_text("2" * 40)
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_while_the_branch_moves)
    check(sx.load(address))


@pytest.mark.parametrize("kind", ["", "models/", "datasets/", "spaces/", "kernels/"])
@pytest.mark.parametrize("revision", ["", "@v1", "@refs/pr/12", "@refs/convert/onnx", "@a%2Fb", "@refs"])
def test_an_address_means_what_it_does_to_the_hub(tmp_path, monkeypatch, kind, revision):
    hub = pytest.importorskip("huggingface_hub")
    address, asked = f"hf://{kind}a/b{revision}/m@1.onnx", []

    def download(repository, name, revision, repo_type="model"):
        asked.append((repo_type, repository, revision, name))
        return save_external(tmp_path)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    check(sx.load(address))
    want = hub.parse_hf_uri(address)
    assert asked == [(want.type, want.id, want.revision, want.path_in_repo)]


def test_a_model_and_its_data_in_a_bucket(tmp_path, monkeypatch):
    hub, copies = pytest.importorskip("huggingface_hub"), []
    (tmp_path / "a/b/onnx").mkdir(parents=True)
    save_external(tmp_path / "a/b/onnx")

    def download(bucket, files, raise_on_missing_files):
        for name, copy in files:
            copies.append(copy)
            copy.write_bytes((tmp_path / bucket / name).read_bytes())

    monkeypatch.setattr(hub, "download_bucket_files", download)
    check(sx.load("hf://buckets/a/b/onnx/m.onnx"))
    assert [(copy.name, copy.exists()) for copy in copies] == [("m.onnx", False), ("w.bin", False)]


def test_a_loaded_model_needs_no_file(tmp_path):
    model = sx.load(save_external(tmp_path))
    (tmp_path / "w.bin").write_bytes(b"\0" * 100)
    (tmp_path / "m.onnx").unlink()
    check(model)
    check(pickle.loads(pickle.dumps(model)))


def test_exporting_over_a_loaded_file_changes_nothing(tmp_path):
    onnx.save(linear(), tmp_path / "m.onnx")
    model = sx.load(tmp_path / "m.onnx")
    other = linear()
    other.graph.initializer[0].CopyFrom(numpy_helper.from_array(-W, "w"))
    onnx.save(other, tmp_path / "m.onnx")
    check(model)
    assert not np.allclose(sx.load(tmp_path / "m.onnx")(X), WANT)


def test_a_pickle_runs_in_another_process_without_the_files(tmp_path):
    stored = pickle.dumps((sx.load(save_external(tmp_path)), X, WANT))
    for file in tmp_path.iterdir():
        file.unlink()
    code = f"import pickle; model, x, want = pickle.loads({stored!r}); print(abs(model(x) - want).max())"
    assert float(run_python(code)) < 1e-5


def test_spaces_and_accents_in_the_folder_and_the_external_data(tmp_path):
    folder = tmp_path / "Mes modèles (été) 模型"
    folder.mkdir()
    path = save_external(folder, location="poids à part.bin")
    (folder / "w.bin").rename(folder / "poids à part.bin")
    check(sx.load(path))


@pytest.mark.heavy
@pytest.mark.parametrize("is_external", [True, False])
def test_a_model_above_2_gb(tmp_path, is_external):
    """One table of 2^31 bytes and a little more, in a file with a hole: its last row lies past 2^31."""
    rows, width = 2**19 + 1, 1024
    last = np.arange(width, dtype=np.float32)
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (int64[n] ids) => (y) { y = Gather (table, ids) }""")
    table = TensorProto(name="table", data_type=TensorProto.FLOAT, dims=[rows, width])
    size = rows * last.nbytes
    if is_external:
        table.data_location = TensorProto.EXTERNAL
        table.external_data.add(key="location", value="table.bin")
        model.graph.initializer.append(table)
        onnx.save(model, tmp_path / "m.onnx")
        head = b""
    else:
        # protobuf cannot write this, so the graph goes on in a second field, with the data at its very end.
        head = b""
        for number, before in [(9, table.SerializeToString()), (5, b""), (7, model.SerializeToString())]:
            length = len(head) + size
            varint = [length >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)] + [length >> 28]
            head = before + bytes([number << 3 | 2, *varint]) + head
    with (tmp_path / ("table.bin" if is_external else "m.onnx")).open("wb") as file:
        file.write(head)
        file.seek(len(head) + size - last.nbytes)
        file.write(last.tobytes())
    np.testing.assert_array_equal(sx.load(tmp_path / "m.onnx")([rows - 1, 0]), [last, 0 * last])


def zipped(name):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr(name, "")
    return data.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>\n<html></html>", "HTML"),
        (zipped("archive/data.pkl"), "PyTorch checkpoint"),
        (pickle.dumps({"weight": 1}), "PyTorch checkpoint"),
        (zipped("model.onnx"), "zip archive"),
        (b'\x10\0\0\0\0\0\0\0{"w":{}}', "safetensors"),
        (b"just some words\n", "is text"),
        (bytes(range(255, 0, -1)), "not an ONNX model"),
        (numpy_helper.from_array(W).SerializeToString(), "not an ONNX model"),
        (linear().SerializeToString()[:3000], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model_is_named(tmp_path, data, message):
    (tmp_path / "m.onnx").write_bytes(data)
    for source in (data, tmp_path / "m.onnx"):
        with pytest.raises(sx.ModelError, match=message):
            sx.load(source)


def test_every_truncation_is_refused():
    data = linear().SerializeToString()
    for length in [*range(100), *range(len(data) - 100, len(data))]:
        with pytest.raises(sx.ModelError):
            sx.load(data[:length])


def test_folders_and_missing_files(tmp_path):
    onnx.save(linear(), tmp_path / "encoder.onnx")
    with pytest.raises(sx.ModelError, match=r"is a folder.*encoder\.onnx"):
        sx.load(tmp_path)
    with pytest.raises(FileNotFoundError):
        sx.load(tmp_path / "gone.onnx")
    with pytest.raises(sx.InputError, match="hf://organization"):
        sx.load("hf://only/two")
    with pytest.raises(sx.InputError, match="web address"):
        sx.load("https://example.invalid/m.onnx")
    with pytest.raises(sx.InputError, match="binary mode"):
        sx.load(io.StringIO("text"))


def unsorted(model):
    model.graph.node.reverse()


def untyped_output(model):
    model.graph.output[0].ClearField("type")


def no_graph_name(model):
    model.graph.name = ""


def long_domain(model):
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"


def duplicate_initializer(model):
    model.graph.initializer.append(model.graph.initializer[0])


def old_ir(model):
    model.ir_version = 3


def future_ir(model):
    model.ir_version = 99


def stale_shapes(model):
    model.graph.value_info.append(helper.make_tensor_value_info("h", TensorProto.INT64, [7]))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 5


def negative_dim(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1


@pytest.mark.parametrize(
    "untidy",
    [
        unsorted,
        untyped_output,
        no_graph_name,
        long_domain,
        duplicate_initializer,
        old_ir,
        future_ir,
        stale_shapes,
        negative_dim,
    ],
)
def test_untidy_files_run(untidy):
    model = linear()
    untidy(model)
    check(sx.load(model))


def text(body, opset=17, functions=""):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(f"{header} g (float[2] x) => (float[2] y) {body} {functions}")


def test_layer_normalization_below_its_opset():
    model = sx.load(text("<float[2] s = {1, 1}> { y = LayerNormalization (x, s) }", opset=11))
    np.testing.assert_allclose(model([1.0, 3.0]), [-1, 1], rtol=1e-4)


IN_BRANCH = """{ c = Constant <value = bool {1}> ()
    y = If (c) <then_branch = a () => (float[2] r) { r = Neg (x) }, else_branch = b () => (float[2] r)
        { [n] r = %s }> }"""


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (
            "{ [n] y = Frobnicate (x) }",
            sx.UnsupportedError,
            r"node 'n' \(Frobnicate, opset 17\).*no such operator",
        ),
        (IN_BRANCH % "Frobnicate (x)", sx.UnsupportedError, r"node 'n' \(Frobnicate"),
        (IN_BRANCH % "Neg (nowhere)", sx.ModelError, "nothing defines its input 'nowhere'"),
        ("{ [n] y = Gelu (x) }", sx.UnsupportedError, "node 'n'.*first appears in opset 20"),
        ("{ [n] y = Relu <slope = 1.0> (x) }", sx.ModelError, "node 'n'.*no attribute 'slope'"),
        ("{ [n] y = Softmax <axis = 1.5> (x) }", sx.ModelError, "node 'n'.*'axis' must be INT, got FLOAT"),
        ("{ [n] y = Cast (x) }", sx.ModelError, "node 'n'.*'to' is missing"),
        ("{ [n] y = Add (x) }", sx.ModelError, "node 'n'.*takes 2 inputs, got 1"),
        ("{ [n] y = Add (x, z) }", sx.ModelError, "node 'n'.*nothing defines its input 'z'"),
        ("{ a = Add (x, y) y = Neg (a) }", sx.ModelError, "cycle"),
        ("{ y = Neg (x) y = Abs (x) }", sx.ModelError, "'y' is defined twice"),
        ("{ z = Neg (x) }", sx.ModelError, "nothing defines the graph's output 'y'"),
    ],
)
def test_invalid_graphs_are_refused_at_load(body, error, message):
    with pytest.raises(error, match=message):
        sx.load(text(body))


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(sx.UnsupportedError, match="pip install -U onnx"):
        sx.load(text("{ y = Neg (x) }", opset=999))


def function(name, body, opset=17, attributes="", inputs="a"):
    header = f'<domain: "local", opset_import: ["": {opset}, "local": 1]>'
    return f"{header} {name} {attributes} ({inputs}) => (b) {{ {body} }}"


def test_functions_keep_their_own_opset_attributes_and_names():
    functions = (
        function(
            "Leak", "x = Neg (a) b = LeakyRelu <alpha: float = @slope> (x)", attributes="<slope: float = 0.5>"
        )
        + function("Old", "b = Clip <max = -1.0> (a)", opset=6)
        + function("Bound", "b = Clip (a, low, high)", inputs="a, low, high")
    )
    body = """<float top = {3.0}> { p = local.Leak (x) q = local.Leak <slope = 2.0> (x) r = local.Old (p)
                s = local.Bound (q, , top) y = Add (r, s) }"""
    np.testing.assert_array_equal(sx.load(text(body, functions=functions))([4.0, -4.0]), [-2 - 8, -1 + 3])


def test_recursion_and_explosion_are_refused():
    with pytest.raises(sx.ModelError, match="calls itself"):
        sx.load(
            text(
                "{ y = local.F (x) }",
                functions=function("F", "b = local.G (a)") + function("G", "b = local.F (a)"),
            )
        )
    doubling = "".join(function(f"F{i}", f"t = local.F{i + 1} (a) b = local.F{i + 1} (t)") for i in range(40))
    with pytest.raises(sx.UnsupportedError, match="expand to at most"):
        sx.load(text("{ y = local.F0 (x) }", functions=doubling + function("F40", "b = Neg (a)")))


@pytest.mark.parametrize("op", ["Mish", "Gelu", "LayerNormalization"])
def test_an_operator_without_a_lowering_runs_through_its_function_body(monkeypatch, op):
    from sardonyx._read import operators

    model = text(f"{{ y = {op} ({'x, x' if op.startswith('Layer') else 'x'}) }}", opset=22)
    want = sx.load(model)([0.5, -2.0])
    monkeypatch.setattr(operators, "_LOWERED", operators._LOWERED - {("", op)})
    operators.find_operator.cache_clear()
    try:
        expanded = sx.load(model)
        np.testing.assert_allclose(expanded([0.5, -2.0]), want, rtol=1e-5)
        assert operators.find_operator("", op, 22).function_of is not None
    finally:
        operators.find_operator.cache_clear()


@pytest.mark.parametrize("indices", [[1], [[1]]])
def test_sparse_initializers(indices):
    model = text("{ y = Add (x, w) }")
    values = numpy_helper.from_array(np.float32([5]), "w")
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2])
    )
    np.testing.assert_array_equal(sx.load(model)([1, 1]), [1, 6])
    model.graph.sparse_initializer[0].dims[0] = 1
    with pytest.raises(sx.ModelError, match="outside its shape"):
        sx.load(model)
