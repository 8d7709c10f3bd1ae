"""The attributes of operators that have no schema in onnx. Their lowerings check their own inputs.

Each attribute has its default, or its type if it has none; `[int]` is a list of integers.
"""

from typing import Any

VENDOR_OPERATORS: dict[tuple[str, str], dict[str, Any]] = {
    ("sardonyx", "ArgWhere"): {"dtype": int},
}
