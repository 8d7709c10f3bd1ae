"""What a conversion did, as plain data, as text and as markup."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from rich.filesize import decimal

from sardonyx._dtypes import DType
from sardonyx.testing._verify.findings import Row
from sardonyx.testing._verify.views import _plot

_LISTED = 8


class NodeRow(NamedTuple):
    node: str
    op_type: str
    form: str
    sensitivity: float | None  # The outputs' relative L2 error with only this node converted.
    sharing: int  # How many were converted together to measure that. Each is given an equal share.
    reason: str | None  # Why it was left wider.


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    to: DType
    method: str
    error: float | None
    output_errors: dict[str, float]
    tolerance: float | None
    has_metric: bool
    nodes: list[NodeRow]
    sizes: tuple[int, int]
    seconds: tuple[float, float] | None
    notes: list[str]

    @property
    def kept(self) -> dict[str, str]:
        """The nodes that were left wider, and why. One without a name goes by that of its first output."""
        return {row.node: row.reason for row in self.nodes if row.reason}

    @property
    def size_ratio(self) -> float:
        """The result's size over the source's."""
        return self.sizes[1] / self.sizes[0]


def title(summary: Summary) -> str:
    return f"Converted to {summary.to}"


def _figures(summary: Summary) -> list[tuple[str, str]]:
    before, after = map(decimal, summary.sizes)
    figures = [("method", summary.method), ("size", f"{before} -> {after} ({summary.size_ratio:.2f})")]
    error = "not measured"
    if summary.error is not None:
        error = f"{summary.error:.3g}{' by the metric' if summary.has_metric else ''}"
        error += "" if summary.tolerance is None else f" (tolerance {summary.tolerance:g})"
    figures.append(("error", error))
    if summary.seconds:
        source, result = summary.seconds
        feeds = "made-up feeds" if summary.error is None else "one sample"
        times = f"{source * 1e3:.3g} ms -> {result * 1e3:.3g} ms"
        figures.append(("speed", f"{times} ({source / result:.2f}x), on {feeds}"))
    forms = Counter(row.form for row in summary.nodes)
    return [*figures, ("nodes", ", ".join(f"{count} {form}" for form, count in forms.most_common()))]


def _kept(summary: Summary) -> list[NodeRow]:
    return sorted((row for row in summary.nodes if row.reason), key=lambda row: -(row.sensitivity or 0))


def text(summary: Summary) -> str:
    lines = [f"{title(summary)}.", *(f"  {label:7}{figure}" for label, figure in _figures(summary))]
    if kept := _kept(summary):
        lines += ["Left wider:", *(f"  {row.node!r} ({row.op_type}) {row.reason}" for row in kept[:_LISTED])]
    if len(kept) > _LISTED:
        lines.append(f"  ... and {len(kept) - _LISTED} more")
    return "\n".join(lines + summary.notes)


def markup(summary: Summary) -> str:
    parts = [f"<h1>{escape(title(summary))}</h1>", _table((), _figures(summary))]
    parts += [f'<p class="muted">{escape(note)}</p>' for note in summary.notes]
    limit = math.inf if summary.tolerance is None or summary.has_metric else summary.tolerance
    if points := [
        Row(row.node, row.op_type, "", 0, row.sensitivity, limit, None, row.reason or "ok")
        for row in summary.nodes
        if row.sensitivity is not None
    ]:
        parts += ["<h2>Sensitivity: the outputs' error with only one node converted</h2>", _plot(points)]
    if summary.output_errors:
        errors = [(name, f"{error:.3g}") for name, error in summary.output_errors.items()]
        parts += ["<h2>Outputs</h2>", _table(("output", "error"), errors)]
    if kept := _kept(summary):
        reasons = [(row.node, row.op_type, row.reason or "") for row in kept]
        parts += ["<h2>Left wider</h2>", _table(("node", "operator", "why"), reasons)]
    rows = [(row.node, row.op_type, row.form, _sensitivity(row)) for row in summary.nodes]
    everything = _table(("node", "operator", "form", "sensitivity"), rows)
    return "".join([*parts, f"<details><summary>All {len(rows)} nodes</summary>{everything}</details>"])


def _sensitivity(row: NodeRow) -> str:
    shared = f", a share among {row.sharing}" if row.sharing > 1 else ""
    return "" if row.sensitivity is None else f"{row.sensitivity:.2g}{shared}"


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [("th", headings)] * bool(headings) + [("td", row) for row in rows]
    cells = ("".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in line) for tag, line in lines)
    return '<table class="rows">' + "".join(f"<tr>{line}</tr>" for line in cells) + "</table>"
