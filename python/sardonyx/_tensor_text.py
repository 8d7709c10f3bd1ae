"""How a tensor shows itself, at a prompt and in a notebook."""

import html
import math
from typing import Any

import numpy as np

from sardonyx._core import Tensor

# A notebook's table shows this many rows or columns at each end of a long axis.
_EDGE = 5
_LONGEST_CELL = 40


def as_text(tensor: Tensor) -> str:
    array = tensor.numpy()
    notes = [f"dtype={tensor.dtype}"]
    if not 0 < array.size <= np.get_printoptions()["threshold"]:
        notes.insert(0, f"shape={tensor.shape}")
    if tensor.target != "cpu":
        notes.append(f"target={tensor.target!r}")
    return f"Tensor({np.array2string(array, separator=', ', prefix='Tensor(')}, {', '.join(notes)})"


def as_html(tensor: Tensor) -> str:
    """A table whose columns are the last axis, and whose rows are labelled with the other indices."""
    caption = f"<caption><code>{tensor.dtype}{list(tensor.shape)}</code> on {tensor.target}</caption>"
    array = np.atleast_1d(tensor.numpy())
    if not array.size:
        return f"<table>{caption}</table>"
    outer, columns = array.shape[:-1], _shown(array.shape[-1])
    rows = (
        [_row("th", "", ["…" if column is None else str(column) for column in columns])]
        if tensor.shape
        else []
    )
    for row in _shown(math.prod(outer)):
        if row is None:
            rows.append(_row("td", "⋮", ["⋮"] * len(columns)))
            continue
        index = np.unravel_index(row, outer)
        cells = ["…" if column is None else _cell(array[(*index, column)]) for column in columns]
        rows.append(_row("td", ", ".join(map(str, index)), cells))
    return f"<table>{caption}{''.join(rows)}</table>"


def _shown(extent: int) -> list[int | None]:
    if extent <= 2 * _EDGE + 1:
        return list(range(extent))
    return [*range(_EDGE), None, *range(extent - _EDGE, extent)]


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return repr(value if len(value) <= _LONGEST_CELL else value[:_LONGEST_CELL] + "…")
    return str(value)


def _row(tag: str, label: str, cells: list[str]) -> str:
    return f"<tr><th>{label}</th>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"
