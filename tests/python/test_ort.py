"""sardonyx.ort answers as onnxruntime does."""

import importlib
import queue

import numpy as np
import onnx
import onnxruntime
import pytest

import sardonyx as sx
import sardonyx.ort

MODEL = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 1],
     producer_name: "tests", metadata_props: ["a": "b"]>
    named (float[batch, 2] x, int64[?] ids, float[2] bias)
        => (float[batch, 2] y, seq(int64[?]) list, seq(map(int64, float)) scores) <float[2] bias = {1, 2}>
    { y = Add (x, bias) list = SequenceConstruct (ids, ids)
      scores = ai.onnx.ml.ZipMap <classlabels_int64s = [7, 9]> (y) }""").SerializeToString()
FEEDS = {"x": np.float32([[1, 2]]), "ids": np.int64([5])}


def observe(module):
    options = module.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.execution_mode = module.ExecutionMode.ORT_SEQUENTIAL
    options.graph_optimization_level = module.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = module.InferenceSession(MODEL, sess_options=options, providers=[("CPUExecutionProvider", {})])
    values = session.get_inputs() + session.get_outputs() + session.get_overridable_initializers()
    meta = session.get_modelmeta()
    return [
        [(value.name, value.type, value.shape) for value in values],
        (meta.producer_name, meta.graph_name, meta.version, meta.custom_metadata_map),
        session.get_providers(),
        *(session.run(names, FEEDS, module.RunOptions()) for names in (None, [], ["scores", "y"])),
    ]


def test_same_answers():
    np.testing.assert_equal(observe(sardonyx.ort), observe(onnxruntime))


def test_a_provider_that_we_lack_warns():
    with pytest.warns(UserWarning, match="'CoreMLExecutionProvider' is not in available provider names"):
        session = sardonyx.ort.InferenceSession(MODEL, providers=["CoreMLExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_cuda_is_never_replaced_silently():
    providers = [("CUDAExecutionProvider", {"device_id": 999}), "CPUExecutionProvider"]
    with pytest.raises(sx.TargetError):
        sardonyx.ort.InferenceSession(MODEL, providers=providers)


SUM = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18]>
    g (float[n] a, float[n] b) => (float[n] total, float[m] both)
    { total = Add (a, b) both = Concat <axis = 0> (a, b) }""").SerializeToString()


def observe_bindings(module):
    session = module.InferenceSession(SUM)
    a, b, total = np.float32([1, 2]), np.float32([3, 4]), np.zeros(2, np.float32)
    value = module.OrtValue.ortvalue_from_numpy(a)
    binding = session.io_binding()
    binding.bind_ortvalue_input("a", value)
    binding.bind_input("b", "cpu", 0, onnx.TensorProto.FLOAT, [2], b.ctypes.data)
    binding.bind_output("both")
    binding.bind_output("total", "cpu", 0, np.float32, [2], total.ctypes.data)
    value.update_inplace(np.float32([5, 6]))
    b[0] = 7
    session.run_with_iobinding(binding)
    both = binding.get_outputs()[0]
    seen = [a, total.copy(), binding.copy_outputs_to_cpu(), value.data_ptr() == a.ctypes.data]
    seen += [both.shape(), both.data_type(), both.element_type(), both.device_name(), both.is_tensor()]
    seen += [result.numpy() for result in session.run_with_ort_values(None, {"a": both, "b": both})]

    place = module.OrtValue.ortvalue_from_shape_and_type([2], np.float32)
    binding.clear_binding_outputs()
    binding.bind_cpu_input("b", np.float32([1, 1]))
    binding.bind_ortvalue_output("total", place)
    session.run_with_iobinding(binding)
    return [*seen, place.numpy().copy(), session.run(["total"], {"a": value, "b": b})]


def test_same_answers_from_bound_values():
    np.testing.assert_equal(observe_bindings(sardonyx.ort), observe_bindings(onnxruntime))


def test_memory_that_does_not_fit_an_output_is_left_alone():
    session, total = sardonyx.ort.InferenceSession(SUM), np.zeros(1, np.float32)
    binding = session.io_binding()
    for name in "ab":
        binding.bind_cpu_input(name, np.float32([1, 2]))
    binding.bind_output("total", "cpu", 0, np.float32, [1], total.ctypes.data)
    with pytest.raises(sx.InputError, match=r"'total' does not fit.*shape \[1\], got .* shape \[2\]"):
        session.run_with_iobinding(binding)
    assert total == 0


def test_a_run_on_another_thread_reports_its_result_or_its_error():
    session, answers = sardonyx.ort.InferenceSession(SUM), queue.Queue()
    session.run_async(["total"], {"a": [1.0], "b": [2.0]}, lambda *answer: answers.put(answer), "mine")
    assert answers.get(timeout=60) == ([3], "mine", "")
    session.run_async(None, {"a": [1.0]}, lambda *answer: answers.put(answer), None)
    assert "'b'" in answers.get(timeout=60)[2]


@pytest.mark.parametrize("package", ["sardonyx.ort", "onnxruntime"])
def test_errors_have_the_same_names(package):
    module = importlib.import_module(package)
    errors = importlib.import_module(f"{package}.capi.onnxruntime_pybind11_state")
    with pytest.raises(errors.InvalidArgument):
        module.InferenceSession(SUM).run(None, {"a": np.ones((1, 1), np.float32), "b": np.float32([1])})
    with pytest.raises(errors.InvalidProtobuf):
        module.InferenceSession(b"\xff" * 10)
    with pytest.raises(errors.NoSuchFile):
        module.InferenceSession("missing.onnx")
