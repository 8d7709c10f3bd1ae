"""Whole models against ONNX Runtime, with the optimiser on and off, under each instruction set."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from samples import catalog

import sardonyx as sx
from sardonyx.testing import get_target

pytestmark = pytest.mark.heavy

LIGHT_MODELS = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))
CASES = ["resnet18", "resnet50", "mobilenet_v2", "minilm-1x128", "bert-1x128", "vit", "unet", "lstm", "mlp"]
TOLERANCE = 1e-4


def instruction_sets(monkeypatch):
    """Selects each one that this machine has, in turn."""
    for name in ("baseline", "avx2", "avx512"):
        monkeypatch.setenv("SARDONYX_ISA", name)
        if sx.targets()[0].available:
            yield name


def relative_error(got, want):
    assert list(got) == list(want)
    assert [(value.dtype, value.shape) for value in got.values()] == [
        (v.dtype, v.shape) for v in want.values()
    ]
    return max(np.linalg.norm(got[name] - want[name]) / np.linalg.norm(want[name]) for name in want)


def check(path, feeds, monkeypatch):
    want = get_target("onnxruntime").run(path, feeds)
    errors = {
        (isa, optimize): relative_error(sx.load(path, optimize=optimize).run(feeds), want)
        for isa in instruction_sets(monkeypatch)
        for optimize in (True, False)
    }
    assert all(error < TOLERANCE for error in errors.values()), errors
    assert ("baseline", True) in errors


@pytest.mark.parametrize("name", CASES)
def test_exported_models(name, monkeypatch):
    check(catalog.model_path(catalog.CASES[name].model), catalog.CASES[name].feeds(), monkeypatch)


def with_seeded_weights(model):
    """A light model's weights are all equal, and so are its outputs. This draws them, and adds the logits."""
    graph, generator = model.graph, np.random.default_rng(0)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    filled = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "ConstantOfShape"}
    # Classifiers of 4096 units would take most of the test's time.
    shapes = {name: np.where(stored[shape] == 4096, 256, stored[shape]) for name, shape in filled.items()}
    shapes |= {name: value.shape for name, value in stored.items() if value.dtype == np.float32}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    readers = {name: (node, index) for node in nodes for index, name in enumerate(node.input)}

    def draw(name, shape):
        node, index = readers[name]
        if node.op_type == "Unsqueeze":
            node, index = readers[node.output[0]]
        uniform = generator.random(shape, np.float32)
        if node.op_type == "Mul" or (node.op_type == "BatchNormalization" and index in (1, 4)):
            return uniform * 0.5 + 0.75
        terms = np.prod(shape[-1:] if node.op_type == "Reshape" else shape[1:])
        # He's initialization keeps the activations' scale from layer to layer.
        return (uniform - 0.5) * (float(24 / terms) ** 0.5 if len(shape) > 1 else 0.2)

    weights = {name: value for name, value in stored.items() if name in readers}
    weights |= {name: draw(name, shape) for name, shape in shapes.items() if name in readers}
    inputs = [value for value in graph.input if value.name not in stored]
    outputs = list(graph.output)
    if nodes[-1].op_type == "Softmax":
        outputs.insert(0, helper.make_tensor_value_info(nodes[-1].input[0], onnx.TensorProto.FLOAT, None))
    seeded = helper.make_model(
        helper.make_graph(nodes, graph.name, inputs, outputs), ir_version=4, opset_imports=model.opset_import
    )
    seeded.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return seeded


@pytest.mark.parametrize("light", LIGHT_MODELS, ids=lambda path: path.stem)
def test_light_models(light, tmp_path, monkeypatch):
    path = tmp_path / light.name
    onnx.save(with_seeded_weights(onnx.load(light)), path)
    model = sx.load(path)
    feeds = model.random_inputs()
    assert relative_error(model.run(model.random_inputs(seed=1)), model.run(feeds)) > 50 * TOLERANCE
    check(path, feeds, monkeypatch)


def test_minilm_from_the_hub_at_100_shapes():
    model = sx.load("hf://" + "/".join(catalog.MINILM))
    peer = get_target("onnxruntime").load(catalog.model_path("minilm"))
    generator = np.random.default_rng(0)
    for batch in (1, 2, 3, 12):
        for length in (*range(1, 24), 32, 65):
            mask = np.arange(length) < generator.integers(1, length + 1, (batch, 1))
            ids = generator.integers(1000, 20000, (batch, length))
            feeds = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": ids % 2}
            assert relative_error(model.run(feeds), peer.run(feeds)) < TOLERANCE
    assert model.lowerings <= 4
