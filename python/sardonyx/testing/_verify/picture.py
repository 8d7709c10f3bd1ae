"""The graph around the culprit, as boxes and as SVG."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from html import escape

from sardonyx.testing._verify.findings import Box, Divergence
from sardonyx.testing._verify.graph import Graph
from sardonyx.testing._verify.verdicts import Examination

_STEPS, _MOST_BOXES = 3, 24
_WIDTH, _HEIGHT, _GAP_X, _GAP_Y, _LETTERS = 176, 36, 24, 26, 27


def with_picture(graph: Graph, examination: Examination) -> Examination:
    if (verdict := examination.verdict) and not verdict.around:
        statuses = {row.node: row.status for row in examination.nodes}
        examination.verdict = verdict._replace(around=_neighbourhood(graph, verdict.found, statuses))
    return examination


def _neighbourhood(graph: Graph, found: Divergence, statuses: Mapping[str, str]) -> list[Box]:
    """The nodes of a divergence, and those a few steps before and after them, the nearest first."""
    if (culprit := graph.producer.get(found.value)) is None:
        return []
    live = [index for index in graph.live if index == culprit or not graph.is_constant(index)]
    before = {i: [graph.producer[name] for name in graph.reads[i] if name in graph.producer] for i in live}
    after = defaultdict(list)
    for index in live:
        for earlier in before[index]:
            after[earlier].append(index)
    blamed = [culprit, *(index for index in live if graph.labels[index] in found.nodes)]
    near, ends = list(blamed), (blamed, blamed)
    for _ in range(_STEPS):
        ends = [j for i in ends[0] for j in before[i] if j in before], [j for i in ends[1] for j in after[i]]
        ends = list(dict.fromkeys(ends[0])), list(dict.fromkeys(ends[1]))
        near += ends[0] + ends[1]
    shown = sorted(list(dict.fromkeys(near))[:_MOST_BOXES])
    return [
        Box(
            graph.labels[index],
            graph.nodes[index].op_type,
            found.kind if index in blamed else statuses.get(graph.labels[index], "unchecked"),
            tuple(shown.index(earlier) for earlier in before[index] if earlier in shown),
        )
        for index in shown
    ]


def svg(boxes: Sequence[Box], tones: Sequence[str]) -> str:
    """Each box lies below all that it reads."""
    depths: list[int] = []
    for box in boxes:
        depths.append(1 + max((depths[earlier] for earlier in box.reads), default=-1))
    for index in reversed(range(len(boxes))):  # A side input belongs just above its reader.
        below = [depths[later] for later, box in enumerate(boxes) if index in box.reads]
        depths[index] = min(below, default=depths[index] + 1) - 1
    layers = [[i for i, depth in enumerate(depths) if depth == level] for level in range(max(depths) + 1)]
    width = max(map(len, layers)) * (_WIDTH + _GAP_X) + _WIDTH
    centres = {
        index: (
            width / 2 + (place - (len(layer) - 1) / 2) * (_WIDTH + _GAP_X),
            4 + level * (_HEIGHT + _GAP_Y),
        )
        for level, layer in enumerate(layers)
        for place, index in enumerate(layer)
    }
    height = len(layers) * (_HEIGHT + _GAP_Y)
    parts = [
        f'<svg class="graph" viewBox="0 0 {width} {height}" style="max-width:{width}px" role="img" '
        'aria-label="The graph around the culprit">'
    ]
    for index, box in enumerate(boxes):
        for earlier in box.reads:
            (x0, y0), (x1, y1) = centres[earlier], centres[index]
            # An edge that skips a layer bends around it.
            bend = _WIDTH * 0.85 * (depths[index] - depths[earlier] > 1) * (1 if x0 + x1 >= width else -1)
            path = f"M{x0},{y0 + _HEIGHT} C{x0 + bend},{y0 + _HEIGHT + 12} {x1 + bend},{y1 - 12} {x1},{y1}"
            parts.append(f'<path d="{path}"/>')
    for index, (box, tone) in enumerate(zip(boxes, tones, strict=True)):
        x, y = centres[index]
        name = box.node if len(box.node) <= _LETTERS else f"…{box.node[1 - _LETTERS :]}"
        parts.append(
            f'<g class="{tone}"><title>{escape(f"{box.node} ({box.op_type}): {box.status}")}</title>'
            f'<rect x="{x - _WIDTH / 2}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}" rx="5"/>'
            f'<text x="{x}" y="{y + 15}" font-weight="600">{escape(box.op_type[:_LETTERS])}</text>'
            f'<text x="{x}" y="{y + 29}">{escape(name)}</text></g>'
        )
    return "".join(parts) + "</svg>"
