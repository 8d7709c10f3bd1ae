"""The benchmark's models: exported with seeded weights, or downloaded, into a cache that git ignores."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

CACHE = Path(os.environ.get("SARDONYX_MODEL_CACHE", Path(__file__).resolve().parents[3] / ".cache/models"))
MINILM = ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def _export(module: Any, inputs: dict[str, Any], path: Path, dynamic: dict[int, str]) -> None:
    import torch

    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            str(path),
            input_names=list(inputs),
            dynamic_axes=dict.fromkeys(inputs, dynamic),
            opset_version=17,
            dynamo=False,
        )


def _calibrated(module: Any, size: int) -> Any:
    """Gives BatchNorm real statistics: with its initial ones, activations vanish or blow up."""
    import torch

    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            torch.nn.init.uniform_(layer.weight, 0.5, 1.0)
            torch.nn.init.uniform_(layer.bias, 0.0, 0.5)
    with torch.no_grad():
        module.train()(torch.randn(2, 3, size, size))
    return module


def _vision(name: str) -> Callable[[Path], None]:
    def export(path: Path) -> None:
        import torch
        import torchvision

        module = _calibrated(torchvision.models.get_model(name), 224)
        _export(module, {"image": torch.randn(1, 3, 224, 224)}, path, {0: "batch"})

    return export


def hidden_states_of(model: Any, names: list[str]) -> Any:
    import torch

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> Any:
            return self.model(**dict(zip(names, inputs, strict=True))).last_hidden_state

    return Encoder()


def _bert(path: Path) -> None:
    import torch
    import transformers

    mask = torch.ones(2, 16, dtype=torch.int64)
    mask[1, 8:] = 0  # With no padding, tracing leaves the mask out.
    inputs = {"input_ids": torch.ones(2, 16, dtype=torch.int64), "attention_mask": mask}
    model = transformers.BertModel(transformers.BertConfig())
    _export(hidden_states_of(model, list(inputs)), inputs, path, {0: "batch", 1: "length"})


def _vit(path: Path) -> None:
    import torch
    import transformers

    inputs = {"pixel_values": torch.randn(1, 3, 224, 224)}
    _export(
        hidden_states_of(transformers.ViTModel(transformers.ViTConfig()), list(inputs)),
        inputs,
        path,
        {0: "batch"},
    )


def _unet(path: Path) -> None:
    import torch
    from torch import nn

    def block(inputs: int, outputs: int) -> nn.Module:
        pairs = ((inputs, outputs), (outputs, outputs))
        layers = [(nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b), nn.ReLU()) for a, b in pairs]
        return nn.Sequential(*layers[0], *layers[1])

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.down = nn.ModuleList(block(a, b) for a, b in ((3, 16), (16, 32), (32, 64), (64, 128)))
            self.up = nn.ModuleList(nn.ConvTranspose2d(2 * c, c, 2, stride=2) for c in (64, 32, 16))
            self.merge = nn.ModuleList(block(2 * c, c) for c in (64, 32, 16))
            self.head = nn.Conv2d(16, 2, 1)

        def forward(self, x: torch.Tensor) -> Any:
            skips = [self.down[0](x)]
            for stage in self.down[1:]:
                skips.append(stage(nn.functional.max_pool2d(skips[-1], 2)))
            x = skips.pop()
            for up, merge in zip(self.up, self.merge, strict=True):
                x = merge(torch.cat([skips.pop(), up(x)], 1))
            return self.head(x)

    _export(_calibrated(UNet(), 64), {"image": torch.randn(1, 3, 256, 256)}, path, {0: "batch"})


def _lstm(path: Path) -> None:
    import torch

    _export(torch.nn.LSTM(128, 256, num_layers=2), {"x": torch.randn(100, 1, 128)}, path, {0: "length"})


def _mlp(path: Path) -> None:
    import torch
    from torch import nn

    module = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))
    _export(module, {"x": torch.randn(1, 32)}, path, {0: "batch"})


_EXPORTERS = {
    "resnet18": _vision("resnet18"),
    "resnet50": _vision("resnet50"),
    "mobilenet_v2": _vision("mobilenet_v2"),
    "efficientnet_b0": _vision("efficientnet_b0"),
    "bert": _bert,
    "vit": _vit,
    "unet": _unet,
    "lstm": _lstm,
    "mlp": _mlp,
}


def model_path(name: str) -> Path:
    if name == "minilm":
        import huggingface_hub

        return Path(huggingface_hub.hf_hub_download(*MINILM))
    path = CACHE / f"{name}.onnx"
    if not path.exists():
        import torch

        torch.manual_seed(0)
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        _EXPORTERS[name](partial)
        partial.replace(path)
    return path


@dataclass(frozen=True)
class Case:
    model: str
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def feeds(self) -> dict[str, Any]:
        generator = np.random.default_rng(0)

        def draw(name: str, shape: tuple[int, ...]) -> Any:
            if name == "input_ids":
                return generator.integers(1000, 20000, shape)
            if name in ("attention_mask", "token_type_ids"):
                return np.full(shape, name == "attention_mask", np.int64)
            return generator.standard_normal(shape, np.float32)

        return {name: draw(name, shape) for name, shape in self.shapes.items()}


def _minilm(batch: int, length: int) -> Case:
    return Case("minilm", dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (batch, length)))


CASES = {
    "resnet18": Case("resnet18", {"image": (1, 3, 224, 224)}),
    "resnet50": Case("resnet50", {"image": (1, 3, 224, 224)}),
    "resnet50-8": Case("resnet50", {"image": (8, 3, 224, 224)}),
    "mobilenet_v2": Case("mobilenet_v2", {"image": (1, 3, 224, 224)}),
    "efficientnet_b0": Case("efficientnet_b0", {"image": (1, 3, 224, 224)}),
    "minilm-1x128": _minilm(1, 128),
    "minilm-1x16": _minilm(1, 16),
    "minilm-16x64": _minilm(16, 64),
    "bert-1x128": Case("bert", dict.fromkeys(("input_ids", "attention_mask"), (1, 128))),
    "vit": Case("vit", {"pixel_values": (1, 3, 224, 224)}),
    "unet": Case("unet", {"image": (1, 3, 256, 256)}),
    "lstm": Case("lstm", {"x": (100, 1, 128)}),
    "mlp": Case("mlp", {"x": (1, 32)}),
}
