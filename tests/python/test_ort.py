"""sardonyx.ort answers as onnxruntime does."""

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
