"""What ONNX Runtime's optimizer and quantizers write, and skl2onnx, runs as it does there."""

import numpy as np
import onnx
import onnxruntime
import pytest
from support.ort_models import model
from support.peers import normal

import sardonyx as sx
from sardonyx.testing import assert_close

pytestmark = pytest.mark.heavy

LEVELS = onnxruntime.GraphOptimizationLevel
IMAGES = {"x": normal(2, 8, 6, 6)}


def saved(path, graph, **weights):
    proto = onnx.load_from_string(model(graph))
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights.items()
    )
    onnx.save(proto, path)
    return path


def optimized(path, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, f"{path}.optimized.onnx"
    onnxruntime.InferenceSession(path, options, disabled_optimizers=["NchwcTransformer"])
    return options.optimized_model_filepath


def assert_runs_alike(path, feeds, operators, tolerance=1e-5):
    assert operators <= {
        node.op_type for node in onnx.load(path).graph.node if node.domain == "com.microsoft"
    }
    got = list(sx.load(path).run(feeds).values())
    assert_close(got, onnxruntime.InferenceSession(path).run(None, feeds), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "activation", ["Elu", "HardSigmoid", "Selu", "Softplus", "Softsign", "ThresholdedRelu"]
)
def test_the_optimizer_fuses_an_activation(tmp_path, activation):
    graph = f"g (float[3, 8] x) => (y) {{ h = Gemm <alpha = 0.5> (x, w) y = {activation} (h) }}"
    saved(tmp_path / "m.onnx", graph, w=normal(8, 5))
    assert_runs_alike(
        optimized(tmp_path / "m.onnx", LEVELS.ORT_ENABLE_EXTENDED), {"x": normal(3, 8)}, {"FusedGemm"}
    )


def test_the_static_quantizer_with_channels_last(tmp_path):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        feeds = iter([IMAGES])

        def get_next(self):
            return next(self.feeds, None)

    graph = """g (float[2, 8, 6, 6] x) => (float[2, 8, 3, 3] y) {
        a = Conv (x, w) b = MaxPool <kernel_shape = [2, 2]> (a)
        c = Conv (b, w) d = Sigmoid (c) y = Where (keep, c, d) }"""
    path = saved(tmp_path / "m.onnx", graph, w=normal(8, 8, 2, 2, scale=0.2), keep=normal(8, 1, 1) > 0)
    quantization.quantize_static(
        path,
        tmp_path / "q.onnx",
        Samples(),
        quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
        reduce_range=True,
        extra_options={"ForceQuantizeNoInputCheck": True},
    )
    assert_runs_alike(
        optimized(tmp_path / "q.onnx", LEVELS.ORT_ENABLE_ALL),
        IMAGES,
        {"QLinearConv", "QLinearWhere"},
    )


def test_the_dynamic_quantizer_on_a_fused_encoder(tmp_path):
    from onnxruntime import quantization

    graph = """g (int32[2, 3] ids) => (float[2, 3, 8] y) {
        e, lengths = com.microsoft.EmbedLayerNormalization (ids, "", words, places, "", gamma, beta)
        y = com.microsoft.Attention <num_heads = 2> (e, w, b) }"""
    shapes = {"words": (5, 8), "places": (4, 8), "gamma": (8,), "beta": (8,), "w": (8, 24), "b": (24,)}
    path = saved(tmp_path / "m.onnx", graph, **{name: normal(*shape) for name, shape in shapes.items()})
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(path, tmp_path / "q.onnx", reduce_range=True, extra_options=options)
    assert_runs_alike(tmp_path / "q.onnx", {"ids": np.int32([[0, 4, 2], [3, 3, 1]])}, {"QAttention"}, 1e-4)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_the_quantizer_of_bitsandbytes_formats(tmp_path, quant_type):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    path = saved(
        tmp_path / "m.onnx", "g (float[3, 40] x) => (y) { [product] y = MatMul (x, w) }", w=normal(40, 7)
    )
    quantizer = MatMulBnb4Quantizer(onnx.load(path), quant_type, 16)
    quantizer.process()
    onnx.save(quantizer.model.model, path)
    assert_runs_alike(path, {"x": normal(3, 40)}, {"MatMulBnb4"})


@pytest.mark.large
def test_skl2onnx_with_distances_and_hashes(tmp_path):
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.feature_extraction import FeatureHasher
    from sklearn.neighbors import KNeighborsRegressor

    neighbours = KNeighborsRegressor(3).fit(normal(20, 4), normal(20))
    onnx.save(to_onnx(neighbours, normal(1, 4), options={"optim": "cdist"}), tmp_path / "m.onnx")
    assert_runs_alike(tmp_path / "m.onnx", {"X": normal(5, 4)}, {"CDist"})
    hasher = FeatureHasher(8, input_type="string", dtype=np.float32)
    onnx.save(to_onnx(hasher, initial_types=[("X", StringTensorType([None, 2]))]), tmp_path / "m.onnx")
    assert_runs_alike(
        tmp_path / "m.onnx", {"X": np.array([["a", "bc"], ["déf", "a"]], object)}, {"MurmurHash3"}
    )
