"""A verification as text and as markup, each with a plot of the error along the graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape

from sardonyx.testing._verify.findings import Divergence, Findings, Row

_TONES = {"ok": "passed", "accumulated": "refused", "overflow": "crashed", "nan": "crashed"}
_HEADINGS = ("node", "operator", "value", "max abs", "max rel", "limit", "own error", "status")

# The plots span these powers of ten: from below float32's rounding to as large as the values.
_FLOOR, _CEILING = -9, 1
_BARS = "▁▂▃▄▅▆▇█"
_TEXT_PLOT_WIDTH = 64
_LISTED = 8


def title(report: Findings) -> str:
    return f"{report.target} {'agrees with' if report.ok else 'differs from'} {report.against}"


def _findings(report: Findings) -> list[tuple[str, Divergence]]:
    first, nonfinite = report.first_divergence, report.first_nonfinite
    findings = [("First divergence", first)] if first else []
    if nonfinite and nonfinite != first:
        findings.append(("First NaN or infinity", nonfinite))
    return findings


def _height(error: float) -> float:
    """From 0 to 1, on a logarithmic scale."""
    power = math.log10(min(max(error, 10.0**_FLOOR), 10.0**_CEILING))
    return (power - _FLOOR) / (_CEILING - _FLOOR)


def text(report: Findings) -> str:
    lines = [f"{title(report)}."]
    for label, found in _findings(report):
        lines += ["", f"{label}: {found.headline}.", f"  {found.detail}"]
    if others := [row for row in report.nodes if row.status == "wrong"][1:]:
        listed = ", ".join(f"{row.node!r} ({row.op_type})" for row in others[:_LISTED])
        lines.append(f"Also wrong ({len(others)}): {listed}{', ...' if len(others) > _LISTED else ''}")
    lines.append("")
    worst_first = sorted(report.outputs, key=lambda row: row.status == "ok")
    lines += [
        f"Output {row.value!r}: {row.status}, max abs {row.max_abs:.2g}, "
        f"max rel {row.max_rel:.2g} (limit {row.limit:g})"
        for row in worst_first[:_LISTED]
    ]
    if len(worst_first) > _LISTED:
        lines.append(f"... and {len(worst_first) - _LISTED} more outputs")
    if len(errors := [row.max_rel for row in report.nodes]) > 1:
        step = math.ceil(len(errors) / _TEXT_PLOT_WIDTH)
        peaks = [max(errors[start : start + step]) for start in range(0, len(errors), step)]
        bars = "".join(_BARS[round(_height(peak) * (len(_BARS) - 1))] for peak in peaks)
        lines += [f"Error along {len(errors)} nodes, from 1e{_FLOOR} to 1e{_CEILING}:", f"  {bars}"]
    return "\n".join(lines + report.notes)


def markup(report: Findings) -> str:
    parts = [f"<h1>{escape(title(report))}</h1>"]
    for label, found in _findings(report):
        parts.append(f"<p><b>{label}:</b> {escape(found.headline)}.</p>")
        parts.append(f'<p class="muted">{escape(found.detail)}</p>')
    parts += [f'<p class="muted">{escape(note)}</p>' for note in report.notes]
    if report.nodes:
        parts += ["<h2>Relative error along the graph</h2>", _plot(report.nodes)]
    parts += ["<h2>Outputs</h2>", _table(report.outputs)]
    if culprits := [row for row in report.nodes if row.status not in ("ok", "accumulated")]:
        parts += ["<h2>Nodes to look at</h2>", _table(culprits)]
    parts.append(f"<details><summary>All {len(report.nodes)} nodes</summary>{_table(report.nodes)}</details>")
    return "".join(parts)


def _table(rows: Sequence[Row]) -> str:
    lines = ["".join(f"<th>{heading}</th>" for heading in _HEADINGS)]
    for row in rows:
        names = "".join(f"<td>{escape(name)}</td>" for name in (row.node, row.op_type, row.value))
        numbers = "".join(
            f"<td>{'' if number is None else f'{number:.2g}'}</td>"
            for number in (row.max_abs, row.max_rel, row.limit, row.own_error)
        )
        lines.append(f'{names}{numbers}<td class="key {_TONES.get(row.status, "wrong")}">{row.status}</td>')
    return '<table class="rows">' + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _plot(rows: Sequence[Row]) -> str:
    left, right, top, bottom = 44, 948, 10, 220

    def x(index: int) -> float:
        return round(left + (right - left) * (index + 0.5) / len(rows), 1)

    def y(error: float) -> float:
        return round(bottom - (bottom - top) * _height(error), 1)

    parts = ['<svg viewBox="0 0 960 246" role="img" aria-label="Relative error of each node">']
    for power in range(_FLOOR, _CEILING + 1, 2):
        level, label = y(10.0**power), {_FLOOR: "≤", _CEILING: "≥"}.get(power, "") + f"1e{power}"
        parts.append(f'<line class="grid" x1="{left}" x2="{right}" y1="{level}" y2="{level}"/>')
        parts.append(f'<text x="{left - 6}" y="{level + 4}" text-anchor="end">{label}</text>')
    for style, errors in (("limit", [row.limit for row in rows]), ("error", [row.max_rel for row in rows])):
        points = " ".join(f"{x(index)},{y(error)}" for index, error in enumerate(errors))
        parts.append(f'<polyline class="{style}" points="{points}"/>')
    for index, row in enumerate(rows):
        radius = 2.5 if row.status in ("ok", "accumulated") else 6
        tip = escape(f"{row.node} ({row.op_type}): {row.max_rel:.2g}, {row.status}")
        parts.append(
            f'<circle class="{_TONES.get(row.status, "wrong")}" cx="{x(index)}" cy="{y(row.max_rel)}" '
            f'r="{radius}"><title>{tip}</title></circle>'
        )
    caption = f"{len(rows)} nodes in execution order. The dashed line is the limit for an output."
    return "".join(parts) + f'<text x="{left}" y="{bottom + 20}">{caption}</text></svg>'
