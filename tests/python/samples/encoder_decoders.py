"""T5 and Whisper in the form that optimum gives them: an encoder, and a decoder whose If has a branch for
the first step and one for the steps that have a cache."""

import hashlib
import io
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from samples import catalog, variants

HEAD_SIZE = 64


@dataclass(frozen=True)
class Family:
    repository: str
    layers: int
    heads: int
    start: tuple[int, ...]  # The tokens that decoding begins with.


FAMILIES = {
    "t5-small": Family("google-t5/t5-small", 6, 8, (0,)),
    "whisper-tiny": Family("openai/whisper-tiny", 4, 6, (50258, 50259, 50359, 50363)),
}


def _cache_names(prefix: str, layers: int, sides: Sequence[str] = ("decoder", "encoder")) -> list[str]:
    parts = itertools.product(range(layers), sides, ("key", "value"))
    return [f"{prefix}.{layer}.{side}.{part}" for layer, side, part in parts]


def _pretrained(name: str) -> Any:
    import transformers

    kind = (
        transformers.AutoModelForSeq2SeqLM if name == "t5-small" else transformers.AutoModelForSpeechSeq2Seq
    )
    return kind.from_pretrained(FAMILIES[name].repository).eval()


def _traced(module: Any, inputs: dict[str, Any], outputs: list[str]) -> onnx.ModelProto:
    import torch

    def axes(key: str) -> dict[int, str]:
        if key == "input_features":
            return {0: "batch"}
        if key.endswith(("key", "value")):
            return {0: "batch", 2: "source" if "encoder" in key else key.partition(".")[0]}
        return {0: "batch", 1: "source" if key.startswith("encoder") else "length"}

    file = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            file,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes={key: axes(key) for key in [*inputs, *outputs]},
            opset_version=17,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def _padded_mask(length: int) -> Any:
    import torch

    mask = torch.ones(2, length, dtype=torch.int64)
    mask[1, -1] = 0  # With no padding, tracing leaves the mask out.
    return mask


def _export_encoder(name: str, path: Path) -> None:
    import torch

    if name == "t5-small":
        inputs = {"input_ids": torch.ones(2, 5, dtype=torch.int64), "attention_mask": _padded_mask(5)}
    else:
        inputs = {"input_features": torch.zeros(1, 80, 3000)}
    encoder = catalog.hidden_states_of(_pretrained(name).get_encoder(), list(inputs))
    path.write_bytes(_traced(encoder, inputs, ["last_hidden_state"]).SerializeToString())


def _export_branch(name: str, model: Any, with_past: bool) -> onnx.ModelProto:
    import torch
    import transformers

    family = FAMILIES[name]
    inputs = {
        "input_ids": torch.ones(2, 3, dtype=torch.int64),
        "encoder_hidden_states": torch.zeros(2, 7, family.heads * HEAD_SIZE),
    }
    if name == "t5-small":
        inputs["encoder_attention_mask"] = _padded_mask(7)
    for key in _cache_names("past_key_values", family.layers) if with_past else ():
        inputs[key] = torch.zeros(2, family.heads, 7 if "encoder" in key else 4, HEAD_SIZE)
    sides = ("decoder",) if with_past else ("decoder", "encoder")

    class Branch(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *values: Any) -> Any:
            given = dict(zip(inputs, values, strict=True))
            caches: Any = {side: transformers.DynamicCache() for side in ("decoder", "encoder")}
            for layer, side in itertools.product(range(family.layers if with_past else 0), caches):
                pair = [given[f"past_key_values.{layer}.{side}.{part}"] for part in ("key", "value")]
                caches[side].update(*pair, layer)
                # The first update concatenates to an empty tensor, which would be exported too.
                caches[side].layers[layer].keys, caches[side].layers[layer].values = pair
            masks = {"attention_mask": given["encoder_attention_mask"]} if name == "t5-small" else {}
            logits = self.model(
                decoder_input_ids=given["input_ids"],
                encoder_outputs=(given["encoder_hidden_states"],),
                past_key_values=transformers.EncoderDecoderCache(*caches.values()),
                **masks,
            ).logits
            layers = [caches[side].layers[layer] for layer in range(family.layers) for side in sides]
            return logits, *(part for layer in layers for part in (layer.keys, layer.values))

    return _traced(Branch(), inputs, ["logits", *_cache_names("present", family.layers, sides)])


def _export_decoder(name: str, path: Path) -> None:
    model = _pretrained(name)
    first, later = (_export_branch(name, model, with_past) for with_past in (False, True))
    inputs = {value.name: value for value in [*first.graph.input, *later.graph.input]}
    weights: dict[str, TensorProto] = {}

    def branch(graph: onnx.GraphProto, prefix: str) -> onnx.GraphProto:
        names = {"": ""} | {key: key for key in inputs}
        for weight in graph.initializer:  # The branches share the weights that are equal.
            names[weight.name] = f"weight.{hashlib.sha256(weight.raw_data).hexdigest()[:16]}.{weight.dims}"
            weight.name = names[weight.name]
            weights[weight.name] = weight
        nodes = list(graph.node)
        for ends in (ends for node in nodes for ends in (node.input, node.output)):
            ends[:] = [names.get(end, prefix + end) for end in ends]
        # The encoder's keys and values come from the first step alone.
        nothing = onnx.numpy_helper.from_array(np.zeros((0, FAMILIES[name].heads, 1, HEAD_SIZE), np.float32))
        given = {value.name for value in graph.output}
        wanted = [value.name for value in first.graph.output]
        nodes += [
            helper.make_node("Constant", [], [prefix + key], value=nothing)
            for key in wanted
            if key not in given
        ]
        outputs = [helper.make_tensor_value_info(prefix + key, TensorProto.FLOAT, None) for key in wanted]
        return helper.make_graph(nodes, prefix, [], outputs)

    choice = helper.make_node(
        "If",
        ["use_cache_branch"],
        [value.name for value in first.graph.output],
        then_branch=branch(later.graph, "later/"),
        else_branch=branch(first.graph, "first/"),
    )
    graph = helper.make_graph(
        [choice],
        name,
        [*inputs.values(), helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1])],
        [helper.make_tensor_value_info(key, TensorProto.FLOAT, None) for key in choice.output],
        list(weights.values()),
    )
    merged = helper.make_model(graph, ir_version=first.ir_version, opset_imports=first.opset_import)
    path.write_bytes(merged.SerializeToString())


def model_paths(name: str) -> tuple[Path, Path]:
    """The encoder and the merged decoder."""
    return (
        variants.cached(f"{name}-encoder", lambda path: _export_encoder(name, path)),
        variants.cached(f"{name}-decoder", lambda path: _export_decoder(name, path)),
    )


def greedy(
    run: Callable[[dict[str, Any]], dict[str, Any]], name: str, hidden: Any, mask: Any = None
) -> Iterator[Any]:
    """Yields each step's logits, as [batch, vocabulary], without end. `hidden` is the encoder's result."""
    family, batch = FAMILIES[name], hidden.shape[0]
    pasts = _cache_names("past_key_values", family.layers)
    feeds: dict[str, Any] = {key: np.zeros((batch, family.heads, 0, HEAD_SIZE), np.float32) for key in pasts}
    feeds |= {"input_ids": np.array([family.start] * batch), "encoder_hidden_states": hidden}
    if mask is not None:
        feeds["encoder_attention_mask"] = mask
    for step in itertools.count():
        outputs = run(feeds | {"use_cache_branch": np.array([step > 0])})
        for key in pasts:
            if step == 0 or "decoder" in key:
                feeds[key] = outputs[key.replace("past_key_values", "present")]
        logits = np.asarray(outputs["logits"])[:, -1]
        feeds["input_ids"] = logits.argmax(-1)[:, None]
        yield logits
