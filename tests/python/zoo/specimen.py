"""A PyTorch model with weights under which every branch matters, and the inputs that it takes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

PRODUCTS = (nn.Linear, nn.modules.conv._ConvNd)


class Size(NamedTuple):
    batch: int
    longer: bool  # More tokens, samples or pixels.


# A batch of one would be traced as a constant.
TRACED = Size(2, False)


class Specimen(NamedTuple):
    title: str
    module: nn.Module  # Takes the inputs by position, and returns a tuple of tensors.
    draw: Callable[[Size], dict[str, torch.Tensor]]


def count_parameters(construct):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in construct().parameters())


def seed_weights(specimen):
    """The libraries' own initial weights switch branches off, and leave attention uniform."""
    torch.manual_seed(0)
    hooks, size = [], TRACED
    for layer in specimen.module.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            if parameter.is_floating_point():
                _draw(layer, name, parameter)
        if isinstance(layer, PRODUCTS):
            hooks.append(layer.register_forward_hook(_scale_to_one))
        elif getattr(layer, "running_var", None) is not None:
            hooks.append(layer.register_forward_pre_hook(_take_statistics))
            size = Size(12, False)  # Late layers have only a few pixels of each image.
    specimen.module.train().eval()  # Empties the caches of attention biases.
    specimen.module(*specimen.draw(size).values())
    for hook in hooks:
        hook.remove()


def _draw(layer, name, parameter):
    if "bias" in name or "beta" in name:
        parameter.normal_(0.1, 0.2)
    elif isinstance(layer, PRODUCTS) and name == "weight":
        parameter.normal_(0, parameter[0].numel() ** -0.5)
    elif isinstance(layer, nn.Embedding):
        parameter.normal_(0, 0.5)
    elif parameter.squeeze().ndim > 1:
        parameter.normal_(0, parameter.shape[-1] ** -0.5)
    else:
        parameter.uniform_(0.5, 1)


def _scale_to_one(layer, _, output):
    """Without this, a deep network that has no normalization forgets its input or overflows."""
    if not isinstance(output, torch.Tensor) or not 0 < (scale := output.square().mean().sqrt()) < torch.inf:
        return output
    for parameter in layer.parameters(recurse=False):
        parameter /= scale
    return output / scale


def _take_statistics(layer, inputs):
    """Near the batch's own. Its exact ones would magnify rounding errors at every layer."""
    x = inputs[0]
    if x.ndim > 1 and x.shape[1] == len(layer.running_var):
        channels = x.transpose(0, 1).flatten(1)
        layer.running_mean.uniform_(0.5, 1).mul_(channels.mean(1))
        variance = (channels - layer.running_mean[:, None]).square().mean(1)
        layer.running_var.uniform_(0.7, 1.3).mul_(0.75 * variance + 0.25 * variance.mean())
