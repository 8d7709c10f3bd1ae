"""Operators that an optional Python library computes."""

import functools
import importlib
import io
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto

from sardonyx._errors import ModelError, UnsupportedError
from sardonyx._imports import importing

# From a node's one input array to its output arrays.
Function = Callable[..., Sequence[Any]]

# Pillow knows many more, and hands some of them to other programs.
_IMAGE_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
# A run of ASCII letters, digits and underscores, as scikit-learn's vectorizers export. Python's own engine
# finds the same tokens, also in linear time, and ten times as quickly as RE2's binding.
_ASCII_WORD = re.compile(r"(\\w|\[(\w-\w|\w)+\])\+", re.ASCII)


def _library(module: str, extra: str) -> Any:
    try:
        with importing():
            return importlib.import_module(module)
    except ImportError:
        raise UnsupportedError(f'it needs {module}: pip install "sardonyx[{extra}]"') from None


def _compile(pattern: str, longest_match: bool = False) -> Any:
    re2 = _library("re2", "regex")
    options = re2.Options()
    options.log_errors = False
    options.longest_match = longest_match
    try:
        return re2.compile(_bytes(pattern), options)
    except re2.error as error:
        raise ModelError(
            f"the pattern must be in RE2's syntax, got {pattern!r}: {_text(error.args[0])}"
        ) from None


def _regex(pattern: str, longest_match: bool = False) -> Callable[[], Any]:
    """Compiles it now, and again in a forked child: RE2 locks a pattern while it matches, without the GIL."""
    for_process = functools.lru_cache(1)(lambda _: _compile(pattern, longest_match))
    for_process(os.getpid())
    return lambda: for_process(os.getpid())


def _forget_compiled_patterns() -> None:
    if purge := getattr(sys.modules.get("re2"), "purge", None):
        purge()


os.register_at_fork(after_in_child=_forget_compiled_patterns)


# RE2 refuses a str that stands for bytes which are not UTF-8, as a string tensor's may.
def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _text(encoded: bytes) -> str:
    return encoded.decode("utf-8", "surrogateescape")


def _regex_full_match(attributes: Mapping[str, Any]) -> Function:
    compiled = _regex(attributes.get("pattern", ""))

    def match(x: NDArray[Any]) -> list[Any]:
        regex = compiled()
        return [
            np.array([regex.fullmatch(_bytes(text)) is not None for text in x.flat], bool).reshape(x.shape)
        ]

    return match


TOKENIZER_ATTRIBUTES: list[tuple[str, int, Any, bool]] = [
    ("mark", AttributeProto.INT, 0, False),
    ("mincharnum", AttributeProto.INT, 1, False),
    ("pad_value", AttributeProto.STRING, "", False),
    ("separators", AttributeProto.STRINGS, None, False),
    ("tokenexp", AttributeProto.STRING, None, False),
]


def _tokenizer(attributes: Mapping[str, Any]) -> Function:
    """ONNX Runtime's operator, which scikit-learn's text vectorizers are exported with."""
    expression, separators = attributes.get("tokenexp"), attributes.get("separators")
    if bool(expression) == bool(separators):
        raise ModelError("expected exactly one of tokenexp and separators")
    compiled = [_regex(pattern, longest_match=True) for pattern in separators or [expression]]
    words = re.compile(expression, re.ASCII) if expression and _ASCII_WORD.fullmatch(expression) else None
    shortest = max(attributes["mincharnum"], 1)
    by_character = separators == [""] or expression == "."  # A newline is one too.
    if by_character and shortest > 1:
        raise ModelError(f"mincharnum must be 1 where each character is a token, got {shortest}")

    def tokens(text: str, regexes: Sequence[Any]) -> list[str]:
        if by_character:
            return list(text)
        if words:
            return [token for token in words.findall(text) if len(token) >= shortest]
        pieces = [_bytes(text)]
        if expression:
            pieces = [found[0] for found in regexes[0].finditer(pieces[0])]
        else:
            for regex in regexes:
                # Every other group that split() returns is a part of the separator.
                pieces = [part for piece in pieces for part in regex.split(piece)[:: regex.groups + 1]]
        return [token for token in map(_text, pieces) if len(token) >= shortest]

    def tokenize(x: NDArray[Any]) -> list[Any]:
        if x.dtype != object:
            raise ModelError(f"the input must be strings, got {x.dtype}")
        regexes = [regex() for regex in compiled]
        rows = [tokens(text, regexes) for text in x.flat]
        if attributes["mark"] and any(rows):
            rows = [["\x02", *row, "\x03"] for row in rows]
        width = max(map(len, rows), default=0)
        padded = [row + [attributes["pad_value"]] * (width - len(row)) for row in rows]
        return [np.array(padded, object).reshape(*x.shape, width)]

    return tokenize


def _image_decoder(attributes: Mapping[str, Any]) -> Function:
    pillow, layout = _library("PIL.Image", "image"), attributes["pixel_format"]
    if layout not in ("RGB", "BGR", "Grayscale"):
        raise ModelError(f"pixel_format must be RGB, BGR or Grayscale, got {layout!r}")
    with importing():
        pillow.init()  # It would import its formats during a run.

    def decode(encoded: NDArray[Any]) -> list[Any]:
        try:
            with pillow.open(io.BytesIO(encoded.tobytes()), formats=_IMAGE_FORMATS) as image:
                pixels = np.atleast_3d(image.convert("L" if layout == "Grayscale" else "RGB"))
        except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError):
            # The spec's answer for a stream that cannot be decoded, whatever the reason.
            pixels = np.empty((0, 0, 1 if layout == "Grayscale" else 3), np.uint8)
        return [np.array(pixels[..., ::-1] if layout == "BGR" else pixels)]

    return decode


# Each makes a node's function from its attributes, at load.
PYTHON_OPERATORS: dict[tuple[str, str], Callable[[Mapping[str, Any]], Function]] = {
    ("", "ImageDecoder"): _image_decoder,
    ("", "RegexFullMatch"): _regex_full_match,
    ("com.microsoft", "Tokenizer"): _tokenizer,
}
