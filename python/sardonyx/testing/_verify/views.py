"""A verification as text and as markup, each with a plot of the error along the graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape

from sardonyx.testing._pages import asset, page
from sardonyx.testing._verify import picture
from sardonyx.testing._verify.findings import Divergence, Findings, Row
from sardonyx.testing._verify.measure import TOP_K

_TONES = {"ok": "passed", "accumulated": "refused", "sensitive": "fixed", "unchecked": "expected"}
_TONES |= {
    "overflow": "crashed",
    "nan": "crashed",
    "unproven": "crashed",
    "crashed": "crashed",
    "timeout": "timeout",
}
_ERRORS = ("max abs", "max rel", "limit", "own error")

# The plots span these powers of ten: from below float32's rounding to as large as the values.
_FLOOR, _CEILING = -9, 1
_BARS = "▁▂▃▄▅▆▇█"
_TEXT_PLOT_WIDTH = 64
_LISTED = 8
# A longer table can be sorted and filtered.
_SHORT_TABLE = 10


def title(report: Findings) -> str:
    kind = report.first_divergence.kind if report.first_divergence else None
    if kind in ("unproven", "refused", "crashed", "timeout"):
        return f"{report.target} could not be compared with {report.against}"
    if kind == "stored":
        return f"{report.target} differs from the stored outputs"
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
        + ("" if row.cosine is None else f", cosine {row.cosine:.6g}")
        + ("" if row.top_k is None else f", top-1 {row.top_1:.0%}, top-{TOP_K} {row.top_k:.0%}")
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


def whole_page(report: Findings) -> str:
    is_long = len(report.nodes) > _SHORT_TABLE
    return page(title(report), markup(report, is_long), script=asset("verify.js") if is_long else "")


def markup(report: Findings, has_script: bool = False) -> str:
    parts = [f"<h1>{escape(title(report))}</h1>"]
    for label, found in _findings(report):
        parts.append(f"<p><b>{label}:</b> {escape(found.headline)}.</p>")
        parts.append(f'<p class="muted">{escape(found.detail)}</p>')
    parts += [f'<p class="muted">{escape(note)}</p>' for note in report.notes]
    if report.around:
        tones = [_TONES.get(box.status, "wrong") for box in report.around]
        parts += ["<h2>Around the culprit</h2>", picture.svg(report.around, tones)]
    if report.outputs and report.nodes:
        parts += ["<h2>Relative error along the graph</h2>", _plot(report.nodes)]
    if report.outputs:
        parts += ["<h2>Outputs</h2>", _table(report.outputs)]
    if culprits := [row for row in report.nodes if row.status not in ("ok", "accumulated")]:
        parts += ["<h2>Nodes to look at</h2>", _table(culprits)]
    if has_script:
        parts += [
            f"<h2>All {len(report.nodes)} nodes</h2>",
            asset("verify.html"),
            _table(report.nodes, "nodes"),
        ]
    elif report.outputs:
        parts.append(
            f"<details><summary>All {len(report.nodes)} nodes</summary>{_table(report.nodes)}</details>"
        )
    return "".join(parts)


def _table(rows: Sequence[Row], sortable_id: str = "") -> str:
    """A sortable one numbers its rows, so that their order can be had back."""
    has_top = any(row.top_k is not None for row in rows)
    headings = ["#"] * bool(sortable_id) + ["node", "operator", "value", *_ERRORS, "cosine"]
    headings += ["top-1", f"top-{TOP_K}"] * has_top + ["status"]
    head = "".join(
        f'<th class="error">{name}</th>' if name in _ERRORS else f"<th>{name}</th>" for name in headings
    )
    lines = []
    for place, row in enumerate(rows):
        cells = [_number(place, "d")] * bool(sortable_id)
        cells += [_name(row.node), f"<td>{escape(row.op_type)}</td>", _name(row.value)]
        cells += [_number(each, ".2g") for each in (row.max_abs, row.max_rel, row.limit, row.own_error)]
        cells += [
            _number(row.cosine, ".6g"),
            *[_number(row.top_1, ".0%"), _number(row.top_k, ".0%")] * has_top,
        ]
        lines.append(
            f'<tr>{"".join(cells)}<td class="key {_TONES.get(row.status, "wrong")}">{row.status}</td></tr>'
        )
    identity = f' id="{sortable_id}"' if sortable_id else ""
    return (
        f'<table class="rows"{identity}><thead><tr>{head}</tr></thead><tbody>{"".join(lines)}</tbody></table>'
    )


def _name(name: str) -> str:
    return f'<td class="name">{escape(name)}</td>'


def _number(value: float | None, form: str) -> str:
    if value is None:
        return "<td></td>"
    return f'<td data-value="{"Infinity" if value == math.inf else value}">{value:{form}}</td>'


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
