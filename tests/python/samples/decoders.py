"""Language models from the hub, exported with a key/value cache, and a greedy loop that drives them."""

import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from samples import catalog, fused_llama, variants

REPOSITORIES = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "distilgpt2": "distilbert/distilgpt2"}


def _cache_shape(name: str) -> tuple[int, int, int]:
    """Layers, key/value heads, and the size of a head."""
    return {"smollm2": (30, 3, 64), "distilgpt2": (6, 12, 64)}[name]


def _cache_names(prefix: str, layers: int) -> list[str]:
    return [f"{prefix}.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


def _export(name: str, dtype: str, path: Path) -> None:
    """With the inputs and outputs that optimum's exports have."""
    import torch
    import transformers

    # The exporter cannot write the bfloat16 constants of scaled_dot_product_attention.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        REPOSITORIES[name],
        dtype=getattr(torch, dtype),
        attn_implementation="eager" if dtype == "bfloat16" else "sdpa",
    )
    layers, heads, size = _cache_shape(name)

    class Decoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
            cache: Any = transformers.DynamicCache()
            for layer in range(layers):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
                # The first update concatenates to an empty tensor, which would be exported too.
                cache.layers[layer].keys, cache.layers[layer].values = past[2 * layer : 2 * layer + 2]
            logits = self.model(
                ids, attention_mask=mask, position_ids=positions, past_key_values=cache
            ).logits
            return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    mask = torch.ones(2, 7, dtype=torch.int64)
    mask[1, 0] = 0  # With no padding, tracing leaves the mask out.
    inputs = {
        "input_ids": torch.ones(2, 3, dtype=torch.int64),
        "attention_mask": mask,
        "position_ids": torch.arange(4, 7).repeat(2, 1),
    }
    dynamic = {key: {0: "batch", 1: "total" if key == "attention_mask" else "length"} for key in inputs}
    for key in _cache_names("past_key_values", layers):
        inputs[key] = torch.zeros(2, heads, 4, size, dtype=model.dtype)
        dynamic[key] = {0: "batch", 2: "past"}
    presents = _cache_names("present", layers)
    dynamic |= {key: {0: "batch", 2: "total"} for key in presents} | {"logits": {0: "batch", 1: "length"}}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Decoder().eval(),
            tuple(inputs.values()),
            str(path),
            input_names=list(inputs),
            output_names=["logits", *presents],
            dynamic_axes=dynamic,
            opset_version=17,
            dynamo=False,
        )


def model_path(name: str, variant: str = "float32") -> Path:
    """`variant` is float32, bfloat16 or int4. Llama-style models also have fused and fused-int4."""
    if variant.endswith("int4"):
        source = model_path(name, "fused" if variant == "fused-int4" else "float32")
        return variants.cached(f"{name}-{variant}", lambda path: variants.four_bits(source, path))
    if variant == "fused":
        return variants.cached(f"{name}-fused", lambda path: fused_llama.write(REPOSITORIES[name], path))
    return variants.cached(f"{name}-{variant}", lambda path: _export(name, variant, path))


def published_folder(name: str, variant: str, path: Path) -> Path:
    """Fills `path` with links: to the export, and to the hub's tokenizer and configuration."""
    from huggingface_hub import hf_hub_download

    (path / "model.onnx").symlink_to(model_path(name, variant).resolve())
    for file in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        (path / file).symlink_to(hf_hub_download(REPOSITORIES[name], file))
    return path


def genai_folder(name: str, precision: str = "int4") -> Path:
    """As onnxruntime-genai's builder writes it."""
    from huggingface_hub import constants

    path = catalog.CACHE / f"{name}-genai-{precision}"
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}.partial")
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", REPOSITORIES[name]]
        command += ["-o", str(partial), "-p", precision, "-e", "cpu", "-c", constants.HF_HUB_CACHE]
        try:
            subprocess.run([*command, "--extra_options", "hf_token=false"], check=True)
            partial.replace(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return path


def greedy(
    run: Callable[[dict[str, Any]], dict[str, Any]],
    name: str,
    prompt: Sequence[int],
    dtype: Any = np.float32,
) -> Iterator[int]:
    """Yields tokens without end. The cache goes back in as `run` returned it."""
    layers, heads, size = _cache_shape(name)
    pasts, presents = _cache_names("past_key_values", layers), _cache_names("present", layers)
    feeds: dict[str, Any] = {key: np.zeros((1, heads, 0, size), dtype) for key in pasts}
    tokens, total = list(prompt), 0
    while True:
        total += len(tokens)
        feeds["input_ids"] = np.array([tokens], np.int64)
        feeds["attention_mask"] = np.ones((1, total), np.int64)
        feeds["position_ids"] = np.arange(total - len(tokens), total, dtype=np.int64)[None]
        outputs = run(feeds)
        feeds = {past: outputs[present] for past, present in zip(pasts, presents, strict=True)}
        tokens = [int(np.asarray(outputs["logits"])[0, -1].astype(np.float32).argmax())]
        yield tokens[0]
