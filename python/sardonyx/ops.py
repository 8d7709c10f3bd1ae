"""Every ONNX operator as a function: `sx.ops.Softmax(x, axis=-1, opset=11, target="cuda")`.

Inputs come by position or by their names in ONNX, with None for one that is left out, and attributes by
name. A scalar or a list takes the dtype of the inputs that must share its type. The result is an
`sx.Tensor`, or a tuple of them. Each function also takes:

- `opset`: 24, or the operator's first version if that is later (5 for those of ai.onnx.ml);
- `target`: where the inputs lie, unless it is given;
- `outputs`: how many, where the operator leaves that free.
"""

import typing as _typing

from sardonyx import _operator


def __getattr__(name: str) -> _typing.Callable[..., _typing.Any]:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    operator = globals()[name] = _operator.operator_named(name)
    return operator


def __dir__() -> list[str]:
    return sorted(_operator.schemas_by_name())
