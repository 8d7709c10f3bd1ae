"""What a session says of its model: NodeArg and ModelMetadata."""

import contextlib
import re
from dataclasses import dataclass, replace

import numpy as np
import onnx

from sardonyx._dtypes import DType
from sardonyx._errors import Error
from sardonyx._model import Model
from sardonyx._read import types
from sardonyx._read.types import Shape, ValueInfo
from sardonyx._read.vendor_operators import VENDOR_OPERATORS
from sardonyx.ort._values import element_name


@dataclass(frozen=True)
class NodeArg:
    """An input or output, with its type as ONNX spells it: "tensor(float)"."""

    name: str
    type: str
    _shape: Shape

    @property
    def shape(self) -> list[int | str | None]:
        """A new list each time: programs write their batch size into it."""
        return [*self._shape]

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    """What the file says about itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    _entries: tuple[tuple[str, str], ...]

    @property
    def custom_metadata_map(self) -> dict[str, str]:
        """The `metadata_props`, in a new dict each time."""
        return dict(self._entries)


def metadata_of(model: Model) -> ModelMetadata:
    proto = model._skeleton
    return ModelMetadata(
        proto.producer_name,
        proto.graph.name,
        proto.domain,
        proto.doc_string,
        proto.graph.doc_string,
        proto.model_version if proto.HasField("model_version") else 2**63 - 1,
        tuple(model.metadata.items()),
    )


def node_arg(value: ValueInfo) -> NodeArg:
    def element(name: str) -> str:
        return element_name(DType(name)) if name != "tensor" else "undefined"

    text = re.sub(r"(\w+)\[.*\]", lambda match: f"tensor({element(match[1])})", value.type)
    text = text.replace("sequence<", "seq<").replace(", ", ",").translate(str.maketrans("<>", "()"))
    return NodeArg(value.name, text, () if re.search("sequence<|map<", value.type) else value.shape or ())


def inferred_outputs(model: Model) -> list[ValueInfo]:
    """The outputs, with what the file leaves out of their types and shapes filled in where possible."""
    outputs, graph = model.outputs, model._skeleton.graph
    if all(
        value.dtype and value.shape is not None and all(isinstance(dim, int) for dim in value.shape)
        for value in outputs
    ):
        return outputs
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        inferred = onnx.shape_inference.infer_shapes(model._skeleton).graph.output
        names = {
            dim
            for value in (*model.inputs, *outputs, *map(types.value_info, graph.value_info))
            for dim in value.shape or ()
        }
        # onnx makes up names for the extents that it cannot tell.
        outputs = [
            replace(
                value,
                shape=value.shape
                and tuple(d if isinstance(d, int) or d in names else None for d in value.shape),
            )
            for value in map(types.value_info, inferred)
        ]
    is_open = any(value.dtype is None or value.shape is None for value in outputs)
    if is_open and any((node.domain, node.op_type) in VENDOR_OPERATORS for node in graph.node):
        with contextlib.suppress(Error):
            return _observed_outputs(model, outputs)
    return outputs


def _observed_outputs(model: Model, outputs: list[ValueInfo]) -> list[ValueInfo]:
    """onnx knows nothing of vendors' operators, so this runs the model at two sets of sizes."""
    axes = {
        dim or f"{value.name}[{axis}]": dim
        for value in model.inputs
        for axis, dim in enumerate(value.shape or ())
        if not isinstance(dim, int)
    }
    trials = [{key: step * index + step + 1 for index, key in enumerate(axes)} for step in (1, 2)]
    names = {(trials[0][key], trials[1][key]): name for key, name in axes.items()}
    fresh = model._on("cpu")
    first = fresh.run(fresh.random_inputs(trials[0]))
    # With several plans, a size may follow from the data.
    has_sure_sizes = fresh.lowerings == 1 and all(value.shape is not None for value in model.inputs)
    second = fresh.run(fresh.random_inputs(trials[1], seed=1))

    def observed(value: ValueInfo) -> ValueInfo:
        one, other = first[value.name], second[value.name]
        if not isinstance(one, np.ndarray):
            return value
        dtype, shape = value.dtype or DType(one.dtype), value.shape
        if shape is None and one.ndim == other.ndim:
            pairs = zip(one.shape, other.shape, strict=True)
            shape = tuple((a if a == b else names.get((a, b))) if has_sure_sizes else None for a, b in pairs)
        return ValueInfo(value.name, dtype, shape, f"{dtype}[]")

    return [*map(observed, outputs)]
