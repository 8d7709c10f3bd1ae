"""InferenceSession and its options."""

import gc
import json
import pickle
import queue
import re
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from support.ort_models import ENDLESS, SUM, model

import sardonyx as sx
import sardonyx.ort

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
NAMED = model(
    """named (float[batch, 2] x, int64[?] ids, float[2] bias)
        => (float[batch, 2] y, seq(int64[?]) list, seq(map(int64, float)) scores) <float[2] bias = {1, 2}>
    { y = Add (x, bias) list = SequenceConstruct (ids, ids)
      scores = ai.onnx.ml.ZipMap <classlabels_int64s = [7, 9]> (y) }""",
    ', producer_name: "tests", metadata_props: ["a": "b"]',
)
FEEDS = {"x": np.float32([[1, 2]]), "ids": np.int64([5])}
PAIR = {"a": np.float32([1]), "b": np.float32([2])}
W, X = np.arange(600, dtype=np.float32).reshape(2, 300), {"x": np.float32([[1, 2]])}


def described(values):
    return [(value.name, value.type, value.shape) for value in values]


def product():
    proto = onnx.load_from_string(model("g (float[n, 2] x) => (float[n, 300] y) { [fc] y = MatMul (x, w) }"))
    proto.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    return proto


def without_its_weights(folder):
    """The bytes of a model whose weights lie in the folder."""
    onnx.save(product(), folder / "m.onnx", save_as_external_data=True, location="w.bin")
    return (folder / "m.onnx").read_bytes()


def assert_multiplies(session, weights=W):
    np.testing.assert_array_equal(session.run(None, X)[0], X["x"] @ weights)


def test_what_a_session_says_and_gives(ort):
    options = ort.SessionOptions()
    options.intra_op_num_threads = -1
    options.log_severity_level = 3
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(NAMED, sess_options=options, providers=[(CPU, {})])
    assert described(
        session.get_inputs() + session.get_outputs() + session.get_overridable_initializers()
    ) == [
        ("x", "tensor(float)", ["batch", 2]),
        ("ids", "tensor(int64)", [None]),
        ("y", "tensor(float)", ["batch", 2]),
        ("list", "seq(tensor(int64))", []),
        ("scores", "seq(map(int64,tensor(float)))", []),
        ("bias", "tensor(float)", [2]),
    ]
    meta = session.get_modelmeta()
    assert (meta.producer_name, meta.graph_name, meta.custom_metadata_map) == ("tests", "named", {"a": "b"})
    assert meta.version == 2**63 - 1
    assert session.get_providers() == session._providers == [CPU]
    assert session.get_provider_options() == {CPU: {}}
    assert [info.name for info in session.get_input_memory_infos()] == ["Cpu"] * 2
    assert (
        str(session.get_session_options().graph_optimization_level)
        == "GraphOptimizationLevel.ORT_DISABLE_ALL"
    )
    y, pair, scores = [[2, 4]], [[5], [5]], [{7: 2, 9: 4}]
    for names, want in ((None, [y, pair, scores]), ([], [y, pair, scores]), (["scores", "y"], [scores, y])):
        np.testing.assert_equal(session.run(names, FEEDS, ort.RunOptions()), want)


def test_what_a_session_says_is_the_callers_to_change(ort):
    session = ort.InferenceSession(NAMED)
    x, meta = session.get_inputs()[0], session.get_modelmeta()
    x.shape[0] = 1
    meta.custom_metadata_map.clear()
    assert str(x) == "NodeArg(name='x', type='tensor(float)', shape=['batch', 2])"
    assert meta.custom_metadata_map == {"a": "b"}
    assert len({*session.get_inputs(), meta}) == 3


def test_an_optional_input_has_its_shape_and_may_be_left_out(ort):
    session = ort.InferenceSession(model("g (optional(float[n, 2]) x) => (y) { y = OptionalHasElement (x) }"))
    assert described(session.get_inputs()) == [("x", "optional(tensor(float))", ["n", 2])]
    assert [session.run(None, feeds)[0] for feeds in ({}, {"x": None}, X)] == [False, False, True]


def test_the_weights_of_an_old_file_are_not_listed_as_defaults(ort):
    proto = onnx.parser.parse_model("""<ir_version: 3, opset_import: ["": 8]>
        g (float[1] a, float[1] w) => (float[1] y) <float[1] w = {1}> { y = Add (a, w) }""")
    session = ort.InferenceSession(proto.SerializeToString())
    assert [value.name for value in session.get_inputs() + session.get_overridable_initializers()] == ["a"]


def test_none_leaves_an_input_at_its_default(ort):
    session = ort.InferenceSession(NAMED)
    assert session.run(["y"], FEEDS | {"bias": None})[0].tolist() == [[2, 4]]
    assert session.run(["y"], FEEDS | {"bias": np.float32([0, 0])})[0].tolist() == [[1, 2]]


def test_output_names_may_be_any_iterable(ort):
    session = ort.InferenceSession(SUM)
    for names in ((name for name in ("both", "total")), dict.fromkeys(["both", "total"]).keys()):
        assert [result.tolist() for result in session.run(names, PAIR)] == [[1, 2], [3]]


def test_an_input_that_is_declared_as_a_scalar_takes_any_shape(ort):
    session = ort.InferenceSession(model("g (float[2] x, float by) => (y) { y = Mul (x, by) }"))
    for by in (np.array(2, np.float32), np.float32([3]), [[1.0], [2.0]], np.array(4, np.float32)):
        (y,) = session.run(None, {"x": np.float32([1, 2]), "by": by})
        np.testing.assert_array_equal(y, np.float32([1, 2]) * np.float32(by), strict=True)
    assert [value.shape for value in session.get_inputs() + session.get_outputs()] == [[2], [], [2]]


def test_any_object_is_a_string(ort):
    session = ort.InferenceSession(model("g (string[n, 1] x) => (y) { y = Identity (x) }"))
    column = np.array([["é"], [7], [np.nan], [None]], object)
    assert session.run(None, {"x": column})[0].tolist() == [["é"], ["7"], ["nan"], ["None"]]


@pytest.mark.parametrize(
    ("output", "nodes", "want"),
    [
        ("y", "y = ArgMax <axis = 1> (x)", ("tensor(int64)", ["n", 1])),
        ("float[] y", "y = Transpose (x)", ("tensor(float)", [4, "n"])),
        ("float[rows, columns] y", "y = Relu (x)", ("tensor(float)", ["rows", 4])),
        ("y", "y = NonZero (x)", ("tensor(int64)", [2, None])),
        ("y", "h = com.microsoft.Gelu (x) y = Concat <axis = 1> (h, h)", ("tensor(float)", ["n", 8])),
    ],
)
def test_what_the_file_leaves_out_of_an_output_is_inferred(ort, output, nodes, want):
    session = ort.InferenceSession(model(f"g (float[n, 4] x) => ({output}) {{ {nodes} }}"))
    assert described(session.get_outputs()) == [("y", *want)]


def test_a_free_dimension_can_be_fixed(ort, errors):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 3)
    session = ort.InferenceSession(SUM, options)
    assert [value.shape for value in session.get_inputs() + session.get_outputs()] == [[3], [3], [3], [6]]
    with pytest.raises(errors.InvalidArgument):
        session.run(None, PAIR)


def test_terminate_stops_a_run_and_the_next_ones(ort, errors):
    session, options = ort.InferenceSession(ENDLESS), ort.RunOptions()
    assert options.terminate is False
    timer = threading.Timer(0.05, setattr, (options, "terminate", True))
    timer.start()
    for trips in (2**62, 1):
        with pytest.raises(errors.Fail, match="terminate flag"):
            session.run(None, {"trips": np.array(trips), "x": np.float32([1, 2])}, options)
    options.terminate = False
    assert session.run(None, {"trips": np.array(1), "x": np.float32([1, 2])}, options)[0].tolist() == [-1, -2]


def test_every_way_to_run_heeds_terminate(ort, errors):
    options, threads, answers = ort.RunOptions(), ort.SessionOptions(), queue.Queue()
    options.terminate, threads.intra_op_num_threads = True, 2
    session = ort.InferenceSession(SUM, threads)
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in PAIR.items()}
    with pytest.raises(errors.Fail, match="terminate flag"):
        session.run_with_ort_values(None, values, options)
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("total")
    with pytest.raises((errors.Fail, RuntimeError), match="terminate flag"):
        session.run_with_iobinding(binding, options)
    session.run_async(["total"], PAIR, lambda *answer: answers.put(answer), None, options)
    assert "terminate flag" in answers.get(timeout=60)[2]
    session.run_async(["total"], PAIR, lambda *answer: answers.put(answer), "mine")
    assert answers.get(timeout=60) == ([3], "mine", "")


@pytest.mark.parametrize("keeps_weights_apart", [False, True])
def test_the_optimized_model_is_written(ort, tmp_path, keeps_weights_apart):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "better.onnx")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    if keeps_weights_apart:
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "better.bin"
        )
    ort.InferenceSession(product().SerializeToString(), options, disabled_optimizers=["ConstantSharing"])
    assert (tmp_path / "better.bin").exists() == keeps_weights_apart
    assert_multiplies(onnxruntime.InferenceSession(tmp_path / "better.onnx"))


def test_options_can_come_from_the_model(ort, tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    stored = json.dumps(json.dumps({"session_options": {"intra_op_num_threads": 3}}))
    source = model("g (float x) => (float y) { y = Neg (x) }", f', metadata_props: ["ort_config": {stored}]')
    (tmp_path / "m.onnx").write_bytes(source)
    assert ort.InferenceSession(tmp_path / "m.onnx").get_session_options().intra_op_num_threads == 3


def test_a_misspelt_option_is_refused(ort):
    with pytest.raises(AttributeError):
        ort.SessionOptions().intra_op_threads = 1
    with pytest.raises(AttributeError):
        ort.RunOptions().terminated = True


def test_an_option_of_the_wrong_type_is_refused(ort):
    for name, value in (("enable_profiling", "0"), ("intra_op_num_threads", "2"), ("logid", None)):
        with pytest.raises(TypeError):
            setattr(ort.SessionOptions(), name, value)
    with pytest.raises(TypeError):
        ort.InferenceSession(SUM, [CPU])


def test_a_session_keeps_the_options_that_it_was_made_with(ort):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern = np.int64(1), None
    session = ort.InferenceSession(SUM, options)
    options.intra_op_num_threads = 2
    kept = session.get_session_options()
    assert (kept.intra_op_num_threads, kept.enable_mem_pattern) == (1, False)


def test_the_cpu_can_be_forbidden(ort, errors):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(errors.Fail, match="CPU"):
        ort.InferenceSession(SUM, options)


@pytest.mark.parametrize("is_ended", [True, False])
def test_a_profile_is_written(ort, tmp_path, is_ended):
    assert ort.InferenceSession(SUM).end_profiling() == ""
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "mine")
    session = ort.InferenceSession(product().SerializeToString(), options)
    assert_multiplies(session)
    assert_multiplies(session)
    assert session.get_profiling_start_time_ns() > 0
    if is_ended:
        assert Path(session.end_profiling()).name.startswith("mine_")
    del session
    gc.collect()
    (file,) = tmp_path.iterdir()
    events = json.loads(file.read_text())
    assert all({"cat", "name", "ph", "ts", "dur", "pid", "tid", "args"} <= event.keys() for event in events)
    assert [event["name"] for event in events].count("model_run") == 2
    kernels = [(e["name"], e["args"]["op_name"], e["args"]["provider"]) for e in events if e["cat"] == "Node"]
    assert kernels == [("fc_kernel_time", "MatMul", CPU)] * 2


def test_set_seed_repeats_the_draws_of_a_new_session(ort, monkeypatch):
    monkeypatch.setattr("sardonyx.ort._runner._seed", None)
    source = model("g () => (a, b) { a = RandomNormal <shape = [8]> () b = RandomNormal <shape = [8]> () }")

    def draws(seed):
        ort.set_seed(seed)
        session = ort.InferenceSession(source)
        return np.concatenate([*session.run(None, {}), *session.run(None, {})])

    first = draws(5)
    assert len(set(first)) == 32
    np.testing.assert_array_equal(draws(np.int64(5)), first)
    assert (draws(6) != first).all()


def test_add_initializer_takes_the_place_of_a_weight(ort):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(W * 2)
    options.add_initializer("w", value)
    for _ in range(2):
        assert_multiplies(ort.InferenceSession(product().SerializeToString(), options), W * 2)


@pytest.mark.parametrize(
    "nodes",
    [
        "w = Constant <value = float[1] {1}> () y = Add (a, w)",
        """y = If (on) <then_branch = t () => (float[1] p) <float[1] w = {1}> { p = Add (a, w) },
                        else_branch = e () => (float[1] q) { q = Neg (a) }>""",
    ],
    ids=["Constant", "subgraph"],
)
def test_add_initializer_reaches_every_constant(ort, nodes):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.float32([10]))
    options.add_initializer("w", value)
    session = ort.InferenceSession(model(f"g (float[1] a, bool on) => (y) {{ {nodes} }}"), options)
    assert session.run(None, {"a": PAIR["a"], "on": np.array(True)}) == [11]


def test_external_initializers_need_no_file(ort, errors, tmp_path):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(W * 3)
    options.add_external_initializers(["w"], [value])
    assert_multiplies(ort.InferenceSession(without_its_weights(tmp_path), options), W * 3)
    with pytest.raises(errors.Fail, match="w"):
        ort.InferenceSession(SUM, options)


def test_external_data_of_a_model_in_bytes(ort, tmp_path):
    source, in_folder, in_memory = without_its_weights(tmp_path), ort.SessionOptions(), ort.SessionOptions()
    in_folder.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    assert_multiplies(ort.InferenceSession(source, in_folder))
    data = (tmp_path / "w.bin").read_bytes()
    in_memory.add_external_initializers_from_files_in_memory(["w.bin"], [data], [len(data)])
    assert_multiplies(ort.InferenceSession(source, in_memory))


@pytest.mark.parametrize("first", ["CoreMLExecutionProvider", (CUDA, {"device_id": 999})])
def test_a_provider_that_cannot_be_used_gives_way_to_the_next(ort, first):
    with pytest.warns(UserWarning, match="ExecutionProvider' is not in available provider names"):
        session = ort.InferenceSession(SUM, providers=[first, CPU])
    assert session.get_providers() == [CPU]
    session.set_providers([CPU])
    assert session.run(["total"], PAIR) == [3]


def test_a_subclass_may_have_attributes_of_its_own_and_pickle_as_it_likes(ort, tmp_path, monkeypatch):
    class Mine(ort.InferenceSession):
        def __init__(self, path):
            super().__init__(path)
            self.path = path
            self._model = self._options = self._names = self._run = self._session = self.model = "mine"

        def __reduce__(self):
            return Mine, (self.path,)

    Mine.__qualname__ = "Mine"
    monkeypatch.setitem(globals(), "Mine", Mine)
    (tmp_path / "m.onnx").write_bytes(SUM)
    session = pickle.loads(pickle.dumps(Mine(tmp_path / "m.onnx")))
    assert session.run(["total"], PAIR) == [3]
    assert (session._model, session._model_path) == ("mine", str(tmp_path / "m.onnx"))


def test_errors_have_the_same_names(ort, errors):
    session = ort.InferenceSession(model("g (float[1] a) => (float[1] c) { b = Neg (a) c = Abs (b) }"))
    with pytest.raises(errors.InvalidArgument):
        session.run(None, {"a": np.ones((1, 1), np.float32)})
    with pytest.raises(errors.InvalidArgument, match="Invalid output name"):
        session.run(["b"], {"a": PAIR["a"]})
    with pytest.raises(ValueError, match="'a'"):
        session.run(None, {})
    with pytest.raises(ort.capi._pybind_state.InvalidProtobuf):
        ort.InferenceSession(b"\xff" * 10)
    with pytest.raises(errors.NoSuchFile):
        ort.InferenceSession("missing.onnx")


# Where the stand-in differs on purpose.


def test_cuda_alone_is_never_replaced():
    with pytest.raises(sx.TargetError):
        sardonyx.ort.InferenceSession(SUM, providers=[(CUDA, {"device_id": 999})])


def test_an_argument_that_onnx_runtime_would_drop_warns():
    with pytest.warns(UserWarning, match="'provider'"):
        sardonyx.ort.InferenceSession(SUM, provider=[CUDA])


def test_what_cannot_be_done_raises(tmp_path):
    options = sardonyx.ort.SessionOptions()
    for key, value in (("ep.context_enable", "1"), ("session.set_denormal_as_zero", "1")):
        options.add_session_config_entry(key, "0")
        with pytest.raises(sx.UnsupportedError, match=key):
            options.add_session_config_entry(key, value)
    with pytest.raises(sx.UnsupportedError, match="custom_ops"):
        options.register_custom_ops_library("mine.so")
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    with pytest.raises(sx.UnsupportedError, match="own format"):
        sardonyx.ort.InferenceSession(SUM, options)
    assert not list(tmp_path.iterdir())


def test_a_stream_of_ones_own_is_refused_only_where_cuda_can_run(monkeypatch):
    providers = [(CUDA, {"device_id": 999, "user_compute_stream": "64"}), CPU]
    monkeypatch.setattr("sardonyx.ort._providers.get_available_providers", lambda: [CPU])
    with pytest.warns(UserWarning, match=CUDA):
        assert sardonyx.ort.InferenceSession(SUM, providers=providers).get_providers() == [CPU]
    monkeypatch.setattr("sardonyx.ort._providers.get_available_providers", lambda: [CUDA, CPU])
    with pytest.raises(sx.UnsupportedError, match="user_compute_stream"):
        sardonyx.ort.InferenceSession(SUM, providers=providers)


def test_provider_options_come_in_a_list():
    with pytest.raises(sx.InputError, match="a list with a dict"):
        sardonyx.ort.InferenceSession(SUM, providers=[CUDA], provider_options={"device_id": 1})


def test_a_constant_that_cannot_be_replaced_is_refused():
    options = sardonyx.ort.SessionOptions()
    options.add_initializer("y", sardonyx.ort.OrtValue.ortvalue_from_numpy(np.float32([2])))
    with pytest.raises(sx.UnsupportedError, match="'y' cannot be replaced"):
        sardonyx.ort.InferenceSession(
            model("g () => (y) { y = Constant <value_floats = [1.0]> () }"), options
        )


@pytest.mark.parametrize("location", ["m.onnx", "../w.bin", "{}/w.bin"])
def test_no_model_is_written_that_could_not_find_its_data(tmp_path, location):
    options, folder = sardonyx.ort.SessionOptions(), tmp_path / "out"
    folder.mkdir()
    options.optimized_model_filepath = folder / "m.onnx"
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", location.format(folder)
    )
    with pytest.raises(sx.InputError, match="another file"):
        sardonyx.ort.InferenceSession(product().SerializeToString(), options)
    assert [*tmp_path.rglob("*")] == [folder]


def test_the_manual_lists_exactly_the_names_that_are_absent():
    if onnxruntime.__version__ != sardonyx.ort.__version__:
        pytest.skip(f"the stand-in follows ONNX Runtime {sardonyx.ort.__version__}")

    def absent(real, ours):
        is_defined = lambda name: not isinstance(getattr(real, name), type(re) | type(None))  # noqa: E731
        return {name for name in dir(real) if name[0] != "_" and not hasattr(ours, name) and is_defined(name)}

    names = absent(onnxruntime, sardonyx.ort)
    for name in ("InferenceSession", "IOBinding", "OrtValue", "OrtDevice"):
        names |= absent(getattr(onnxruntime, name), getattr(sardonyx.ort, name))
    for name in ("SessionOptions", "RunOptions"):
        names |= absent(getattr(onnxruntime, name), getattr(sardonyx.ort, name)())
    memory = lambda ort: ort.InferenceSession(SUM).get_input_memory_infos()[0]  # noqa: E731
    names |= absent(memory(onnxruntime), memory(sardonyx.ort))
    page = (Path(__file__).parents[3] / "docs" / "moving-from-onnxruntime.md").read_text()
    assert names == set(re.findall(r"`(\w+)`", page.partition("## Absent on purpose")[2]))
