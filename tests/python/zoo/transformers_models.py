"""A small model of each type in transformers, with whichever of text, images and sound it accepts."""

import contextlib
import functools
import inspect
import itertools

import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto import modeling_auto

from .specimen import TRACED, Specimen, count_parameters
from .transformers_configs import numbers, shrink, tree

MAX_PARAMETERS = 80e6
MAX_OUTPUTS = 6


def _classes():
    """Each type's base model, or its model for some task where it has none."""
    tables = [table for name, table in vars(modeling_auto).items() if name.startswith("MODEL_FOR_")]
    tables = [table for table in tables if isinstance(table, dict) and not hasattr(table, "_config_mapping")]
    return {
        kind: name for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES) for kind, name in table.items()
    }


def names():
    return sorted(_classes())


class ByPosition(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        leaves = tree_leaves(self.model(**dict(zip(self.names, inputs, strict=True))))
        outputs = {id(x): x for x in leaves if isinstance(x, torch.Tensor) and x.is_floating_point()}
        return tuple(outputs.values())[:MAX_OUTPUTS]


def _field(config, pattern, default):
    return next((value for part in tree(config) for value in numbers(part, pattern).values()), default)


def _text(model, parameters):
    vocabulary = max(_field(model.config, "vocab_size", 100), 6)

    def tokens(prefix, lengths, masked, size):
        ids = torch.randint(5, min(100, vocabulary), (size.batch, lengths[size.longer]))
        mask = torch.ones_like(ids)
        mask[-1, -3:] = 0  # With no padding, tracing leaves the mask out.
        return {f"{prefix}input_ids": ids} | ({f"{prefix}attention_mask": mask} if masked else {})

    for prefix, lengths in {"": (24, 41), "decoder_": (7, 10), "qformer_": (7, 10)}.items():
        if f"{prefix}input_ids" in parameters:
            masks = (True, False) if f"{prefix}attention_mask" in parameters else (False,)
            yield [functools.partial(tokens, prefix, lengths, masked) for masked in masks]


def _normal(name, *shapes):
    """Each shape is a pair, of the shorter and the longer."""
    return [lambda size, pair=pair: {name: torch.randn(size.batch, *pair[size.longer])} for pair in shapes]


def _images(model, parameters):
    config = getattr(model.config, "vision_config", None) or model.config
    native = next(filter(None, (getattr(part, "image_size", None) for part in tree(config))), 224)
    native = tuple(native) if isinstance(native, list | tuple) else (native, native)
    channels, frames = _field(config, "num_channels", 3), _field(config, "num_frames", 2)
    sides = [((64, 64), (96, 128)), ((128, 128), (160, 192)), (native, native)]
    if numbers(config, "window_size") and hasattr(config, "depths"):
        del sides[:2]  # A small image would shrink the windows for good.
    stills = [[(channels, *side) for side in pair] for pair in sides]
    clips = [[(count, channels, *native)] * 2 for count in (frames, 1)]
    name = next((name for name in ("pixel_values", "pixel_values_videos") if name in parameters), None)
    grid = next((name for name in ("grid_thw", "image_grid_thw") if name in parameters), None)

    def patches(size):
        height, width = (4, 8) if size.longer else (4, 4)
        patch = _field(config, "patch_size", 14) ** 2 * _field(config, "temporal_patch_size", 1) * channels
        pixels = torch.randn(size.batch * height * width, patch)
        return {name or "hidden_states": pixels, grid: torch.tensor([[1, height, width]] * size.batch)}

    if grid:
        yield [patches]
    elif name:
        yield _normal(name, *stills, *clips)


def _signals(model, parameters):
    config = getattr(model.config, "audio_config", None) or model.config
    bins = _field(
        config,
        r"num_mel_bins|input_feat_per_channel|feature_projection_input_dim|input_feat_size|feature_size",
        80,
    )
    frames = 2 * _field(config, "max_source_positions", 50)
    if "input_values" in parameters:
        spectrogram = [(_field(config, "max_length", 100), bins)] * 2
        yield _normal("input_values", [(3000,), (5500,)], [(1, 7680), (1, 12800)], spectrogram)
    if "input_features" in parameters:
        by_time = [(frames, bins), (136, bins)]
        yield _normal("input_features", [(bins, frames), (bins, 136)], by_time, [(1, *x) for x in by_time])
    if "past_values" in parameters:
        steps, channels = _field(config, "context_length", 64), _field(config, "num_input_channels", 1)
        yield _normal("past_values", [(steps, channels)] * 2, [(128,), (256,)])


def _draw(model, parts, size):
    inputs = {name: value for part in parts for name, value in part(size).items()}
    token = getattr(model.config, "image_token_id", None)
    if token is not None and {"input_ids", "pixel_values"} <= inputs.keys():
        # The text must have a placeholder for each of the image's features.
        features = tree_leaves(model.get_image_features(inputs["pixel_values"]).pooler_output)
        count = sum(x.shape[:-1].numel() for x in features) // size.batch
        for name, fill in {"input_ids": token, "attention_mask": 1}.items():
            if name in inputs:
                inputs[name] = torch.nn.functional.pad(inputs[name], (count, 0), value=fill)
    return inputs


def _with_inputs(name, model):
    """The first choice of inputs that the model accepts, from the fullest."""
    parameters = inspect.signature(model.forward).parameters
    kinds = [[*choices, None] for kind in (_text, _images, _signals) for choices in kind(model, parameters)]
    errors = []
    for parts in sorted(itertools.product(*kinds), key=lambda parts: parts.count(None))[:-1]:
        draw = functools.partial(_draw, model, [part for part in parts if part])
        try:
            inputs = draw(TRACED)
            module = ByPosition(model, list(inputs)).eval()
            module(*inputs.values())
        except Exception as error:
            errors.append(error)
        else:
            return Specimen(f"{name} on {', '.join(inputs)}", module, draw)
    raise errors[0] if errors else ValueError(f"no inputs are known for {', '.join(parameters)}")


def _build(kind, narrow):
    name = _classes()[kind]
    name = name if isinstance(name, str) else name[0]

    def construct():
        config = shrink(transformers.AutoConfig.for_model(kind), narrow)
        # A loop over the experts that were chosen would be traced for one input only.
        with contextlib.suppress(ValueError):
            return getattr(transformers, name)._from_config(config, experts_implementation="batched_mm")
        return getattr(transformers, name)._from_config(
            shrink(transformers.AutoConfig.for_model(kind), narrow)
        )

    if (parameters := count_parameters(construct)) > MAX_PARAMETERS:
        raise ValueError(f"it still has {parameters:,} parameters")
    return _with_inputs(name, construct().float())


def build(kind):
    try:
        return _build(kind, narrow=True)
    except Exception:
        with contextlib.suppress(Exception):
            return _build(kind, narrow=False)
        raise
