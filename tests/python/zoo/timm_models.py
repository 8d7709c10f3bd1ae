"""A small model of each family in timm, on small images."""

import contextlib
import functools
import re

import timm
import torch
from torch.utils._pytree import tree_leaves

from .specimen import TRACED, Specimen, count_parameters

MAX_PARAMETERS = 140e6
# Counting every model's parameters takes minutes, so their names choose the few that are counted.
COUNTED = 3
SIZE_WORDS = ["zepto|atto|femto|pico", "nano|micro|xx", "tiny|xs|_t\\d*(_|$)", "mini|small|lite|_s\\d*(_|$)"]
LARGE_WORDS = "large|huge|giant|gigantic|enormous|so\\d+m|\\db(_|$)|_x?[lh]\\d*(_|$)"
# The second side is no multiple of the strides, so padding and partial tiles differ.
SIDES = [(64, 90), (128, 160)]


def names():
    return timm.list_modules()


class FeaturesAndLogits(torch.nn.Module):
    """Pooling would thin out a fault in a few pixels, so the features are outputs too."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        features = self.model.forward_features(*inputs)
        outputs = tree_leaves((features, self.model.forward_head(features)))
        return tuple({id(x): x for x in outputs if isinstance(x, torch.Tensor)}.values())


def _size_by_name(name):
    rank = next((i for i, words in enumerate(SIZE_WORDS) if re.search(words, name)), len(SIZE_WORDS))
    return bool(re.search(LARGE_WORDS, name)), rank, [int(n) for n in re.findall(r"\d+", name)], len(name)


def _smallest(models):
    """Each model is as shallow as its constructor allows. Gives the smallest one's name and constructor."""
    counted = []
    for model in sorted(models, key=_size_by_name)[:COUNTED]:
        for options in ({"depth": 2}, {}):
            construct = functools.partial(timm.create_model, model, exportable=True, **options)
            with contextlib.suppress(Exception):
                counted.append((count_parameters(construct), model, construct))
                break
    parameters, model, construct = min(counted)
    if parameters > MAX_PARAMETERS:
        raise ValueError(f"its smallest model, {model}, has {parameters:,} parameters")
    return model, construct


def _draw(sides, size):
    side = sides[size.longer]
    return {"image": torch.randn(size.batch, 3, side, side)}


def build(name):
    """`name` is a family's or a model's."""
    family = [model for model in timm.list_models(module=name) if not model.startswith("test_")]
    title, construct = _smallest(family or [name])
    model = construct().eval()
    native = model.pretrained_cfg["input_size"][-1]
    attempts = [(lambda: model, sides) for sides in SIDES]
    if model.pretrained_cfg.get("fixed_input_size"):
        attempts = [(functools.partial(construct, img_size=sides[0]), sides) for sides in SIDES]
    for make, sides in attempts:
        with contextlib.suppress(Exception):
            module = FeaturesAndLogits(make()).eval()
            module(*_draw(sides, TRACED).values())
            return Specimen(title, module, functools.partial(_draw, sides))
    return Specimen(title, FeaturesAndLogits(model).eval(), functools.partial(_draw, (native, native + 32)))
