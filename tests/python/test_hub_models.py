"""Pretrained, quantized and generative models as people get them, and the guides that use them."""

import functools
import itertools
import re
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from samples import catalog, decoders, encoder_decoders, variants
from support.real_models import assert_fast_paths, distance, load, load_peer

import sardonyx as sx

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[2]
PROMPT = [464, 3139, 286, 4881, 318]


def sentences(batch, length):
    return catalog.Case("minilm", dict.fromkeys(catalog.CASES["minilm-1x16"].shapes, (batch, length))).feeds()


def images(batch):
    return catalog.Case("resnet18", {"image": (batch, 3, 224, 224)}).feeds()


def test_a_pretrained_resnet50_on_photographs(tmp_path):
    import timm
    import torch
    from PIL import Image
    from sklearn.datasets import load_sample_image

    module = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    photographs = [prepare(Image.fromarray(load_sample_image(f"{name}.jpg"))) for name in ("flower", "china")]
    path = tmp_path / "resnet50.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (photographs[0][None],), path, input_names=["image"], dynamo=False)

    model, peer = sx.load(path), load_peer(path)
    for photograph in photographs:
        feeds = {"image": photograph[None].numpy()}
        (got,), (want,) = model.run(feeds).values(), peer.run(feeds).values()
        assert distance(got, want) < 1e-5
        assert distance(got, module(photograph[None]).detach().numpy()) < 1e-5
        assert_fast_paths(model.explain(feeds), "Conv (Winograd F(4)", "Conv (pointwise")


@pytest.mark.parametrize(
    ("variant", "tolerance"), [("optimised", 1e-4), ("int4-exact", 1e-4), ("float16", 2e-2)]
)
def test_minilm(variant, tolerance):
    path = variants.model_path("minilm", variant)
    model, peer = load(path), load_peer(path)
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
    model, peer = load(path), load_peer(path)
    exact = load_peer(variants.model_path(name, unrounded) if unrounded else catalog.model_path(name))
    for feeds in (sentences(1, 7), sentences(3, 40)) if name == "minilm" else (images(1), images(2)):
        want = peer.run(feeds)
        assert distance(model.run(feeds), want) < distance(exact.run(feeds), want)


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("distilgpt2", "float32"),
        pytest.param("smollm2", "float32", marks=pytest.mark.large),
        pytest.param("smollm2", "fused", marks=pytest.mark.large),
    ],
)
def test_greedy_tokens_and_lowerings(name, variant):
    path = decoders.model_path(name, variant)
    model, peer = load(path), load_peer(path)
    in_place = functools.partial(model.run, as_tensors=True)
    for run, prompt in ((model.run, list(range(1000, 1033))), (in_place, PROMPT)):
        ours, theirs = decoders.greedy(run, name, prompt), decoders.greedy(peer.run, name, prompt)
        assert list(itertools.islice(ours, 3)) == list(itertools.islice(theirs, 3))
        lowerings = model.lowerings
        assert list(itertools.islice(ours, 47)) == list(itertools.islice(theirs, 47))
    assert len(list(itertools.islice(ours, 153))) + 47 == 200
    assert model.lowerings == lowerings


@pytest.mark.large
def test_a_bfloat16_export_agrees_with_pytorch():
    """Each of 30 layers rounds to 8 bits, so PyTorch itself ends a few percent from its float32 result.
    Two runs that round independently differ by the square root of 2 times that."""
    import torch
    import transformers

    model = load(decoders.model_path("smollm2", "bfloat16"))
    narrow, wide = (
        transformers.AutoModelForCausalLM.from_pretrained(
            decoders.REPOSITORIES["smollm2"], dtype=dtype, attn_implementation="eager"
        )
        for dtype in (torch.bfloat16, torch.float32)
    )
    for prompt in (PROMPT, list(range(1000, 1020))):
        logits = []

        def run(feeds, logits=logits):
            outputs = model.run(feeds, as_tensors=True)
            logits.append(outputs["logits"].numpy().astype(np.float32))
            return outputs

        *tokens, _ = itertools.islice(decoders.greedy(run, "smollm2", prompt, ml_dtypes.bfloat16), 6)
        got = np.concatenate(logits, axis=1)
        with torch.no_grad():
            want, exact = (
                module(torch.tensor([prompt + tokens])).logits.float().numpy() for module in (narrow, wide)
            )
        rounding = distance(want, exact)
        assert rounding < 0.1
        assert distance(got, exact) < 1.5 * rounding
        assert distance(got, want) < 1.5 * rounding


def sources(name):
    generator = np.random.default_rng(0)
    if name == "whisper-tiny":
        return [
            {"input_features": generator.standard_normal((batch, 80, 3000), np.float32)} for batch in (1, 2)
        ]
    masks = np.ones((1, 9), np.int64), np.int64(np.arange(20) < [[20], [13]])
    return [{"input_ids": generator.integers(5, 3000, mask.shape), "attention_mask": mask} for mask in masks]


def assert_same_decoding(name, encoder_path, decoder_path):
    encoder, decoder = load(encoder_path), load(decoder_path)
    peer_encoder, peer_decoder = load_peer(encoder_path), load_peer(decoder_path)
    for feeds, as_tensors in zip(sources(name), (True, False), strict=True):
        hidden = peer_encoder.run(feeds)["last_hidden_state"]
        assert distance(encoder.run(feeds, ["last_hidden_state"]), {"last_hidden_state": hidden}) < 1e-4
        ours, theirs = (
            encoder_decoders.greedy(run, name, hidden, feeds.get("attention_mask"))
            for run in (functools.partial(decoder.run, as_tensors=as_tensors), peer_decoder.run)
        )
        for step in range(12):
            assert distance(next(ours), next(theirs)) < 1e-4
            if step == 2:
                lowerings = decoder.lowerings
        list(itertools.islice(ours, 200 if as_tensors else 0))
        assert decoder.lowerings == lowerings


@pytest.mark.parametrize("name", encoder_decoders.FAMILIES)
def test_an_encoder_and_its_merged_decoder(name):
    assert_same_decoding(name, *encoder_decoders.model_paths(name))


@pytest.mark.large
def test_whisper_as_optimum_merged_it():
    from huggingface_hub import hf_hub_download

    files = ("encoder_model", "decoder_model_merged")
    assert_same_decoding(
        "whisper-tiny", *(hf_hub_download("Xenova/whisper-tiny", f"onnx/{f}.onnx") for f in files)
    )


def run_guide(name):
    scope = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)[1], scope)
    return scope


def test_the_embeddings_guide():
    related, unrelated = run_guide("docs/embeddings.md")["scores"]
    assert related > 0.4 > unrelated
