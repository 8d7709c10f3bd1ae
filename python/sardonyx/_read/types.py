"""Declared types, for users and for the engine."""

from dataclasses import dataclass, field
from typing import Any

from onnx import TypeProto, ValueInfoProto

from sardonyx._dtypes import DTYPES_BY_ONNX_CODE, DType
from sardonyx._errors import ModelError

Shape = tuple[int | str | None, ...]

# The engine's ObjectKind.
NONE, TENSOR, SEQUENCE, MAP = range(4)


@dataclass(frozen=True)
class ValueInfo:
    """An input or output as the model declares it.

    A dim is an int, a name or None; `dtype` and `shape` are None where the model does not say. For a
    sequence, map or optional they describe the tensors inside, and `type` spells out the whole.
    """

    __module__ = "sardonyx"

    name: str
    dtype: DType | None
    shape: Shape | None
    type: str = field(default="", compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.name}: {self.type}"


def require_text(*names: str | bytes) -> list[str]:
    """protobuf gives bytes for a string field that is not UTF-8."""
    texts = [name for name in names if isinstance(name, str)]
    if len(texts) < len(names):
        raise ModelError(f"names must be UTF-8, got {next(n for n in names if isinstance(n, bytes))!r}")
    return texts


def value_info(proto: ValueInfoProto) -> ValueInfo:
    innermost = proto.type
    while inner := _inner(innermost):
        innermost = inner
    try:
        return ValueInfo(proto.name, _dtype(innermost), _shape(innermost), _text(proto.type))
    except ModelError as error:
        raise ModelError(f"{proto.name!r}: {error}") from None


def declared_type(proto: TypeProto) -> tuple[int, int, list[int] | None]:
    """The engine's DeclaredType."""
    kind, _, code, shape, inner = input_type(proto)
    if kind == SEQUENCE and inner[0][0] == TENSOR:
        code, shape = inner[0][2:4]
    return kind or TENSOR, 0 if kind == MAP else code, shape


def input_type(proto: TypeProto) -> tuple[int, bool, int, list[int] | None, list[Any]]:
    """The engine's InputType."""
    match proto.WhichOneof("value"):
        case "optional_type":
            kind, _, code, extents, inner = input_type(proto.optional_type.elem_type)
            return kind, True, code, extents, inner
        case "sequence_type":
            return SEQUENCE, False, 0, None, [input_type(proto.sequence_type.elem_type)]
        case "map_type":
            return MAP, False, proto.map_type.key_type, None, [input_type(proto.map_type.value_type)]
        case "tensor_type" | "sparse_tensor_type":
            shape = _shape(proto)
            extents = None if shape is None else [dim if isinstance(dim, int) else -1 for dim in shape]
            return TENSOR, False, _tensor(proto).elem_type, extents, []
    return NONE, False, 0, None, []


def _tensor(proto: TypeProto) -> Any:
    return proto.sparse_tensor_type if proto.HasField("sparse_tensor_type") else proto.tensor_type


def _inner(proto: TypeProto) -> TypeProto | None:
    which = proto.WhichOneof("value")
    if which == "map_type":
        return proto.map_type.value_type
    return getattr(proto, which).elem_type if which in ("optional_type", "sequence_type") else None


def _dtype(proto: TypeProto) -> DType | None:
    code = _tensor(proto).elem_type
    if code and code not in DTYPES_BY_ONNX_CODE:
        raise ModelError(f"expected an ONNX element type from 1 to {len(DType)}, got {code}")
    return DTYPES_BY_ONNX_CODE.get(code)


def _shape(proto: TypeProto) -> Shape | None:
    if not _tensor(proto).HasField("shape"):
        return None
    # Some exporters write -1 for an extent that they do not know.
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in _tensor(proto).shape.dim
    )


def _text(proto: TypeProto) -> str:
    if (inner := _inner(proto)) is not None:
        kind = str(proto.WhichOneof("value")).removesuffix("_type")
        keys = f"{DTYPES_BY_ONNX_CODE.get(proto.map_type.key_type)}, " if kind == "map" else ""
        return f"{kind}<{keys}{_text(inner)}>"
    shape = _shape(proto)
    dims = "..." if shape is None else ", ".join("?" if dim is None else str(dim) for dim in shape)
    return f"{_dtype(proto) or 'tensor'}[{dims}]"
