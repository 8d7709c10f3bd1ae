"""Names the things that people hand to `load` by mistake."""

import re
from pathlib import Path

_KNOWN = [
    (rb"\Z", "is empty"),
    (rb"version https://git-lfs", "is a Git LFS pointer, not the model. Run `git lfs pull`"),
    (
        rb"(\xef\xbb\xbf)?\s*<(?i:!doctype|html|\?xml|head)",
        "is an HTML or XML page. Download the raw file instead",
    ),
    (
        rb"PK\x03\x04.*(data\.pkl|/version|\.format_version)|\x80[\x02-\x05]",
        "is a PyTorch checkpoint or a pickle, not an ONNX model. Export it with torch.onnx.export",
    ),
    (rb"PK\x03\x04", "is a zip archive. Unpack it first"),
    (rb"\x1f\x8b", "is a gzip archive. Unpack it first"),
    (
        rb".{4}\x00{4}\{\s*\"",
        "is a safetensors file, which holds weights and no graph. Export the model to ONNX",
    ),
    (rb"GGUF", "is a GGUF file, not an ONNX model"),
    (rb"\x89HDF", "is an HDF5 (Keras) file, not an ONNX model"),
    (rb".{4}TFL3", "is a TensorFlow Lite file, not an ONNX model"),
    (rb".{4}ORTM", "is in ONNX Runtime's own .ort format. Load the .onnx file that it was made from"),
    (
        rb"(\xef\xbb\xbf)?\s*[\x20-\x7e]{8}[\x20-\x7e\s]*\Z",
        "is text. ONNX's text formats are read from a file named .onnxtxt, .textproto or .json",
    ),
]


def describe_file(subject: str, head: bytes, reason: str) -> str:
    """A message for a file that did not parse, from its first bytes and the parser's own reason."""
    for pattern, description in _KNOWN:
        if re.match(pattern, head, re.DOTALL):
            return f"{subject} {description}."
    # Every writer starts with ir_version. Anything else was never a model, however the parser failed.
    return f"{subject}: {reason}." if head.startswith(b"\x08") else f"{subject} is not an ONNX model."


def describe_folder(folder: Path) -> str:
    models = sorted(
        str(path.relative_to(folder)) for glob in ("*.onnx", "*/*.onnx") for path in folder.glob(glob)
    )
    advice = f"Name one of the models in it: {', '.join(models[:8])}" if models else "It holds no .onnx file"
    return f"'{folder}' is a folder, not a model. {advice}."
