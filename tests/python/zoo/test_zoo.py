"""Architectures from timm and transformers agree with PyTorch at two sizes, wherever ONNX Runtime does."""

import os
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import sardonyx as sx

from .answers import error, is_alive

pytestmark = pytest.mark.heavy

SAMPLE = [
    "timm/mobilenetv1_100",
    "timm/mobilenetv4_conv_small",
    "timm/xception",
    "timm/convnext",
    "timm/ghostnet",
    "timm/mobilevit",
    "timm/resnet",
    "timm/vision_transformer",
    "transformers/bert",
    "transformers/clip",
    "transformers/deberta-v2",
    "transformers/diffllama",  # Only dynamo exports it.
    "transformers/gpt2",
    "transformers/llama",
    "transformers/mixtral",
    "transformers/segformer",
    "transformers/t5",
    "transformers/wav2vec2",
    "transformers/whisper",
]
# Of each library, at least this many models are judged at two sizes.
FLOORS = {"timm": 90, "transformers": 400}
# Rounding grows with a model's depth, and ONNX Runtime's error measures by how much.
LEAST_TOLERANCE = 2e-5
TIMES_THE_PEER = 8


def members(library):
    from . import exports

    return [f"{library}/{name}" for name in exports.library(library).names()]


def pytest_generate_tests(metafunc):
    """The libraries take seconds to import, so only a run of the whole zoo asks them for their models."""
    if metafunc.function is test_the_rest:
        is_wanted = metafunc.config.getoption("heavy") and metafunc.config.getoption("large")
        names = [name for library in FLOORS for name in members(library)] if is_wanted else []
        metafunc.parametrize("name", [name for name in names if name not in SAMPLE])


@pytest.fixture
def exported(pytestconfig):
    from . import exports

    cache = os.environ.get("SARDONYX_ZOO_CACHE") or pytestconfig.cache.mkdir("zoo")
    return lambda name: exports.exported(Path(cache), name)


def judged_runs(record):
    return [run for run in record.get("runs", []) if "peer_failure" not in run]


def worst_error(model, folder, run):
    with np.load(folder / run["data"]) as data:
        got = model.run({name: data[name] for name in run["feeds"]})
        return max(error(got[name], data[name]) for name in data if name not in run["feeds"])


def check(folder, record, load=sx.load):
    """One loaded model runs both sizes, where one export serves both."""
    models = {}
    with warnings.catch_warnings(action="error"):
        for run in record["runs"]:
            try:
                if run["model"] not in models:
                    models[run["model"]] = load(folder / run["model"])
                ours = worst_error(models[run["model"]], folder, run)
            except sx.Error as failure:
                # An export that ONNX Runtime gets wrong may be invalid, and we may refuse it.
                if "peer_failure" not in run or "internal error" in str(failure):
                    raise
            else:
                if "peer_failure" not in run:
                    tolerance = max(LEAST_TOLERANCE, TIMES_THE_PEER * run["peer_error"])
                    assert ours <= tolerance, (
                        f"{record['title']} is off by {ours:.1e} on {folder / run['data']}"
                    )


@pytest.mark.parametrize("name", SAMPLE)
def test_the_sample(name, exported):
    folder, record = exported(name)
    assert len(judged_runs(record)) >= 2, record
    check(folder, record)


@pytest.mark.large
def test_the_rest(name, exported):
    folder, record = exported(name)
    if "reason" in record:
        pytest.skip(f"{name} {record['reason']}")
    check(folder, record)
    if not judged_runs(record):
        pytest.skip(f"{name} fails in ONNX Runtime: {record['runs'][-1]['peer_failure']}")


@pytest.mark.large
@pytest.mark.parametrize("library", FLOORS)
def test_most_of_a_library_is_judged(library, exported):
    assert sum(len(judged_runs(exported(name)[1])) >= 2 for name in members(library)) >= FLOORS[library]


@pytest.mark.parametrize("name", ["timm/xception", "transformers/llama"])
def test_a_planted_fault_is_caught(name, exported):
    """One row of one weight, in the middle of the model, is 1% too large."""

    def load_with_fault(path):
        model = onnx.load(path)
        weights = [tensor for tensor in model.graph.initializer if len(tensor.dims) > 1]
        tensor = weights[len(weights) // 2]
        values = onnx.numpy_helper.to_array(tensor).copy()
        values[0] *= 1.01
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        return sx.load(model)

    with pytest.raises(AssertionError, match="off by"):
        check(*exported(name), load=load_with_fault)


def test_an_answer_that_ignores_its_input_is_not_judged():
    answer, other = np.random.default_rng(0).standard_normal((2, 100), np.float32)
    assert is_alive(answer, other)
    assert not is_alive(answer, answer + other / 1000)
    assert not is_alive(answer * 0, other * 0)
    assert not is_alive(answer * np.nan, other * np.nan)
    assert error(answer * np.nan, answer) == np.inf
