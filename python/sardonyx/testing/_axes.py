"""The axes of a test: which opsets and dtypes exist, and how a selection of them or of names is spelled."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx

NEWEST_OPSET = onnx.defs.onnx_opset_version()

DTYPE_NAMES = {
    code: "string" if code == onnx.TensorProto.STRING else onnx.helper.tensor_dtype_to_np_dtype(code).name
    for code in onnx.helper.get_all_tensor_dtypes()
}

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_INTS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
DTYPE_GROUPS = {
    "floats": _FLOATS,
    "ints": _INTS,
    "all": tuple(dict.fromkeys([*_FLOATS, *_INTS, "bool", *sorted(DTYPE_NAMES.values())])),
}


def flatten(values: Iterable[Any]) -> list[Any]:
    """Make `mark(a, b)` and `mark([a, b])` mean the same."""
    return [item for v in values for item in (v if isinstance(v, list | tuple | range) else [v])]


def select_dtypes(*dtypes: Any) -> list[str]:
    """The names that a list of dtypes and groups stands for, each once."""
    names: list[str] = []
    for dtype in flatten(dtypes):
        name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
        if name not in DTYPE_GROUPS and name not in DTYPE_GROUPS["all"]:
            raise ValueError(
                f"unknown dtype {name!r}: expected one of {', '.join([*DTYPE_GROUPS, *DTYPE_GROUPS['all']])}"
            )
        names += DTYPE_GROUPS.get(name, [name])
    return list(dict.fromkeys(names))


def select_opsets(*opsets: Any, min: int = 1, max: int | None = None) -> list[int]:
    """The listed opsets, or else all that the installed onnx has, between the two bounds inclusive."""
    listed = flatten(opsets)
    for opset in [*listed, min, *([] if max is None else [max])]:
        if not isinstance(opset, int) or isinstance(opset, bool) or opset < 1:
            raise ValueError(f"an opset must be a positive integer, got {opset!r}")
    if max is not None and min > max:
        raise ValueError(f"the lowest opset, {min}, is above the highest, {max}")
    candidates = dict.fromkeys(listed if opsets else range(1, NEWEST_OPSET + 1))
    return [opset for opset in candidates if min <= opset <= (max or opset)]


def glob_matches(name: str, pattern: str) -> bool:
    """Match a whole name, with `*` and `?` as wildcards. Brackets are plain text, as in pytest's ids."""
    if "*" not in pattern and "?" not in pattern:
        return name == pattern
    return fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))
