"""Operators that have no schema in onnx: those that run, and what to do about those that never will."""

from typing import Any

from sardonyx import _core
from sardonyx._read.python_operators import TOKENIZER_ATTRIBUTES

# Each attribute's name, kind, default or None, and whether it is required. A lowering declares its own.
VENDOR_OPERATORS: dict[tuple[str, str], list[tuple[str, int, Any, bool]]] = {
    **_core.vendor_operators(),
    ("com.microsoft", "Tokenizer"): TOKENIZER_ATTRIBUTES,
}

_LAYOUT_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")
_SEARCHES = ("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")


def advice_for(domain: str, op_type: str) -> str | None:
    """What to export instead of a file that is tied to one machine or one runtime."""
    if domain in _LAYOUT_DOMAINS:
        return (
            "ONNX Runtime laid this file out for one processor. Load the file that it was made from, or "
            "save it again with graph_optimization_level=ORT_ENABLE_EXTENDED"
        )
    if domain == "com.microsoft" and op_type in _SEARCHES:
        return (
            "it is ONNX Runtime's own generation loop. Export the decoder, and the encoder if there is one, "
            "as plain models, such as with `optimum-cli export onnx`"
        )
    if (domain, op_type) == ("com.microsoft", "EPContext"):
        return "it holds code that was compiled for one device. Load the .onnx file that it was compiled from"
    return None
