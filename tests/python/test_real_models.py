"""Whole models against ONNX Runtime, with the optimiser on and off, under each instruction set."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import zoo

import sardonyx as sx
from sardonyx.testing import get_target

pytestmark = pytest.mark.heavy

LIGHT_MODELS = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))
CASES = ["resnet18", "resnet50", "mobilenet_v2", "minilm-1x128", "bert-1x128", "vit", "unet", "lstm", "mlp"]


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
    assert all(error < 1e-4 for error in errors.values()), errors
    assert ("baseline", True) in errors


@pytest.mark.parametrize("name", CASES)
def test_exported_models(name, monkeypatch):
    check(zoo.model_path(zoo.CASES[name].model), zoo.CASES[name].feeds(), monkeypatch)


@pytest.mark.parametrize("path", LIGHT_MODELS, ids=lambda path: path.stem)
def test_light_models(path, monkeypatch):
    check(path, sx.load(path).random_inputs(), monkeypatch)


def test_minilm_from_the_hub_at_100_shapes():
    model = sx.load("hf://" + "/".join(zoo.MINILM))
    peer = get_target("onnxruntime").load(zoo.model_path("minilm"))
    generator = np.random.default_rng(0)
    for batch in (1, 2, 3, 12):
        for length in (*range(1, 24), 32, 65):
            mask = np.arange(length) < generator.integers(1, length + 1, (batch, 1))
            ids = generator.integers(1000, 20000, (batch, length))
            feeds = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": ids % 2}
            assert relative_error(model.run(feeds), peer.run(feeds)) < 1e-4
    assert model.lowerings <= 4
