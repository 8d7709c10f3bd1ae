"""The `onnx.backend` interface: `onnx.backend.test.BackendTest(sardonyx.backend)` runs as it is."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx.backend import base

from sardonyx._errors import Error, InputError, TargetError
from sardonyx._model import Model, load
from sardonyx._read.operators import canonical_domain
from sardonyx._targets import targets

__all__ = ["BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_LOAD_OPTIONS = (
    "threads",
    "optimize",
    "precision",
    "matmul_precision",
    "memory_limit",
    "custom_ops",
    "base_dir",
)


class _Outputs(tuple[Any, ...]):
    """Outputs by position, by name in brackets, or as attributes."""

    _by_name: Mapping[str, Any]

    def __getitem__(self, key: Any) -> Any:
        return self._by_name[key] if isinstance(key, str) else super().__getitem__(key)

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("_by_name", ()):
            raise AttributeError(name)
        return self._by_name[name]


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run on a dict, a list in the order of the graph's inputs, or one array."""
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [value.name for value in self.model.inputs]
            if len(given) > len(names):
                names = [value.name for value in self.model._skeleton.graph.input]
            if len(given) > len(names):
                raise InputError(f"the model takes {len(names)} inputs, got {len(given)}.")
            inputs = dict(zip(names, given, strict=False))
        results = self.model.run(inputs)
        outputs = _Outputs(results[value.name] for value in self.model.outputs)
        outputs._by_name = results
        return outputs


def supports_device(device: str) -> bool:
    """Whether "CPU", "CUDA" or "CUDA:n" can be used here."""
    parts = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", device.lower())
    if not parts or not any(target.name == parts[1] and target.available for target in targets()):
        return False
    if not int(parts[2] or 0):
        return True
    empty = onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], []))
    return parts[1] == "cuda" and is_compatible(empty, device)


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether the model loads on the device."""
    try:
        prepare(model, device, **kwargs)
    except Error:
        return False
    return True


def prepare(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
    """Load a model. Keywords that `sardonyx.load` takes are passed on; the suite's own are ignored."""
    if not isinstance(device, str):
        raise TargetError(f"the device must be 'CPU', 'CUDA' or 'CUDA:n', got {device!r}")
    return BackendRep(
        load(model, target=device, **{key: kwargs[key] for key in _LOAD_OPTIONS if key in kwargs})
    )


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    """Load a model and run it once."""
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: Sequence[Any] | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Run one node on tensors, at `opset_version` or else the newest. `outputs_info` is not needed."""
    domain = canonical_domain(node.domain)
    newest = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
    opsets = newest | {domain: kwargs.get("opset_version", newest.get(domain, 1))}
    names = [name for name in node.input if name]
    if not isinstance(inputs, Mapping):
        given = [x for x in inputs if x is not None] if isinstance(inputs, list | tuple) else [inputs]
        if len(given) != len(names):
            names = list(dict.fromkeys(names))
        if len(given) != len(names):
            raise InputError(f"the node takes {len(names)} inputs, got {len(given)}.")
        inputs = dict(zip(names, given, strict=True))

    def declared(name: str) -> onnx.ValueInfoProto:
        value = onnx.ValueInfoProto(name=name)
        data = inputs.get(name)
        if isinstance(data, list) and all(hasattr(item, "dtype") for item in data):
            value.type.sequence_type.SetInParent()
        return value

    graph = onnx.helper.make_graph(
        [node],
        "node",
        [declared(name) for name in dict.fromkeys(names)],
        [declared(n) for n in node.output if n],
    )
    imports = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
    return run_model(onnx.helper.make_model(graph, opset_imports=imports), inputs, device, **kwargs)
