"""Quantized and generative models as people download or export them, and the guides that use them."""

import functools
import itertools
import re
from pathlib import Path

import decoders
import numpy as np
import pytest
import variants
import zoo

import sardonyx as sx
from sardonyx.testing import get_target

pytestmark = pytest.mark.heavy

DOCS = Path(__file__).parents[2] / "docs"
PROMPT = [464, 3139, 286, 4881, 318]


def distance(got, want):
    ((name, value),) = want.items()
    assert (got[name].dtype, got[name].shape) == (value.dtype, value.shape)
    return np.linalg.norm(got[name] - value) / np.linalg.norm(value)


def sentences(batch, length):
    return zoo.Case("minilm", dict.fromkeys(zoo.CASES["minilm-1x16"].shapes, (batch, length))).feeds()


def images(batch):
    return zoo.Case("resnet18", {"image": (batch, 3, 224, 224)}).feeds()


@pytest.mark.parametrize(
    ("variant", "tolerance"), [("optimised", 1e-4), ("int4-exact", 1e-4), ("float16", 2e-2)]
)
def test_minilm(variant, tolerance):
    path = variants.model_path("minilm", variant)
    model, peer = sx.load(path), get_target("onnxruntime").load(path)
    for feeds in (sentences(1, 7), sentences(3, 40)):
        assert distance(model.run(feeds), peer.run(feeds)) < tolerance


@pytest.mark.parametrize(
    ("name", "variant", "unrounded"),
    [
        ("minilm", "int8", None),
        ("minilm", "int4", "int4-exact"),
        ("resnet18", "qdq", None),
        ("resnet18", "qlinear", None),
    ],
)
def test_models_that_round_their_activations(name, variant, unrounded):
    """A rounding that falls the other way changes all that follows it. So the two engines must be closer to
    one another than the peer is to the model that does not round."""
    path = variants.model_path(name, variant)
    load = get_target("onnxruntime").load
    model, peer = sx.load(path), load(path)
    exact = load(variants.model_path(name, unrounded) if unrounded else zoo.model_path(name))
    for feeds in (sentences(1, 7), sentences(3, 40)) if name == "minilm" else (images(1), images(2)):
        want = peer.run(feeds)
        assert distance(model.run(feeds), want) < distance(exact.run(feeds), want)


def test_greedy_tokens_and_lowerings():
    path = decoders.model_path("distilgpt2")
    model = sx.load(path)
    ours = decoders.greedy(functools.partial(model.run, as_tensors=True), "distilgpt2", PROMPT)
    theirs = decoders.greedy(get_target("onnxruntime").load(path).run, "distilgpt2", PROMPT)
    assert list(itertools.islice(ours, 3)) == list(itertools.islice(theirs, 3))
    lowerings = model.lowerings
    assert list(itertools.islice(ours, 200))[:47] == list(itertools.islice(theirs, 47))
    assert model.lowerings == lowerings


def run_guide(name):
    scope = {}
    exec(re.search(r"```python\n(.*?)```", (DOCS / name).read_text(), re.DOTALL)[1], scope)
    return scope


def test_the_embeddings_guide():
    related, unrelated = run_guide("embeddings.md")["scores"]
    assert related > 0.4 > unrelated


def test_the_text_generation_guide(tmp_path, monkeypatch):
    from huggingface_hub import hf_hub_download

    path = decoders.model_path("distilgpt2").resolve()
    (tmp_path / "model.onnx").symlink_to(path)
    (tmp_path / "tokenizer.json").symlink_to(
        hf_hub_download(decoders.REPOSITORIES["distilgpt2"], "tokenizer.json")
    )
    monkeypatch.chdir(tmp_path)
    theirs = decoders.greedy(get_target("onnxruntime").load(path).run, "distilgpt2", PROMPT)
    assert run_guide("text-generation.md")["tokens"] == PROMPT + list(itertools.islice(theirs, 20))
