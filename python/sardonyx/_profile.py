"""Where a run's time goes, and what its kernels are."""

import html
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sardonyx._files import user_path, write_text


class Event(NamedTuple):
    identity: int
    kernel: str
    detail: str
    device: str
    inputs: str
    outputs: str
    functions: tuple[str, ...]
    nodes: tuple[str, ...]
    start: float
    seconds: float
    flops: float


@dataclass(frozen=True)
class ProfileRow:
    """One kernel, over all its launches. `nodes` are the ONNX nodes that it computes, the main one first."""

    kernel: str
    nodes: tuple[str, ...]
    device: str
    outputs: str
    calls: int
    seconds: float
    flops: float


class Profile:
    """The time of each kernel in one run. Print it, or `save` it for Perfetto."""

    __module__ = "sardonyx"

    def __init__(self, events: Sequence[Event]) -> None:
        self._events = events
        self.rows = [
            ProfileRow(
                _title(group[0]),
                group[0].nodes,
                group[0].device,
                group[0].outputs,
                len(group),
                sum(event.seconds for event in group),
                sum(event.flops for event in group),
            )
            for group in _by_kernel(events)
        ]
        """A row for each kernel, in the order in which they ran."""
        self.seconds = sum(row.seconds for row in self.rows)
        """The time of all of them."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the run in the Trace Event format, which Perfetto and chrome://tracing open."""
        events = [
            {
                "name": _title(event),
                "cat": event.device,
                "ph": "X",
                "ts": event.start * 1e6,
                "dur": event.seconds * 1e6,
                "pid": 0,
                "tid": int(event.kernel == "Step"),
                "args": {"nodes": event.nodes, "inputs": event.inputs, "outputs": event.outputs},
            }
            for event in self._events
        ]
        write_text(user_path(path), json.dumps({"traceEvents": events}))

    def __str__(self) -> str:
        lines = [
            f"{len(self.rows)} kernels, {self.seconds * 1e3:.3f} ms",
            "",
            f"{'ms':>9} {'share':>6} {'calls':>6} {'GFLOP/s':>8}  kernel",
        ]
        lines += [f"{self._figures(row)}  {row.kernel}" for row in self._kinds()]
        lines += ["", f"{'ms':>9} {'share':>6} {'calls':>6} {'GFLOP/s':>8}  node"]
        for row in sorted(self.rows, key=lambda row: -row.seconds):
            more = f" and {len(row.nodes) - 1} more" if len(row.nodes) > 1 else ""
            lines.append(
                f"{self._figures(row)}  {''.join(row.nodes[:1])}{more}: {row.kernel} -> {row.outputs}"
            )
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def chart(rows: Sequence[ProfileRow]) -> str:
            longest = max((row.seconds for row in rows), default=0) or 1
            cells = (
                f'<tr><td style="text-align:left">{html.escape(" ".join((*row.nodes[:1], row.kernel)))}</td>'
                f"<td>{row.seconds * 1e3:.3f} ms</td>"
                f'<td style="width:12em"><div style="height:.9em;background:#b5533c;'
                f'width:{100 * row.seconds / longest:.1f}%"></div></td></tr>'
                for row in rows
            )
            return f"<table>{''.join(cells)}</table>"

        slowest = sorted(self.rows, key=lambda row: -row.seconds)[:20]
        heading = f"<p><b>{len(self.rows)} kernels, {self.seconds * 1e3:.3f} ms</b></p>"
        details = f"<details><summary>Slowest nodes</summary>{chart(slowest)}</details>"
        return heading + chart(self._kinds()) + details

    def _kinds(self) -> list[ProfileRow]:
        groups: dict[str, list[ProfileRow]] = defaultdict(list)
        for row in self.rows:
            groups[row.kernel.split()[0]].append(row)
        totals = [
            ProfileRow(
                kind,
                (),
                "",
                "",
                sum(r.calls for r in rows),
                sum(r.seconds for r in rows),
                sum(r.flops for r in rows),
            )
            for kind, rows in groups.items()
        ]
        return sorted(totals, key=lambda row: -row.seconds)

    def _figures(self, row: ProfileRow) -> str:
        rate = f"{row.flops / row.seconds / 1e9:.1f}" if row.flops and row.seconds else ""
        return f"{row.seconds * 1e3:9.3f} {row.seconds / (self.seconds or 1):6.1%} {row.calls:6} {rate:>8}"


def explanation(events: Sequence[Event]) -> str:
    groups = _by_kernel(events)
    lines = [f"{len(groups)} kernel{'' if len(groups) == 1 else 's'}"]
    for number, (event, *repeats) in enumerate(groups, 1):
        types = f" {event.inputs} -> {event.outputs}" if event.outputs else ""
        times = f", {len(repeats) + 1} times" if repeats else ""
        lines.append(f"{number:4}  [{event.device}] {_title(event)}{types}{times}")
        lines += [f"        {node}" for node in event.nodes]
    return "\n".join(lines)


def _title(event: Event) -> str:
    detail = f" ({event.detail})" if event.detail else ""
    fused = f" {'' if event.kernel == 'Map' else '+ '}{', '.join(event.functions)}" if event.functions else ""
    return f"{event.kernel}{detail}{fused}"


def _by_kernel(events: Iterable[Event]) -> list[list[Event]]:
    groups: dict[int, list[Event]] = defaultdict(list)
    for event in events:
        groups[event.identity].append(event)
    return list(groups.values())
