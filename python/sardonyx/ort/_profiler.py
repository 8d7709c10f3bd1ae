"""A session's profile, as the trace file that ONNX Runtime writes."""

import contextlib
import json
import os
import re
import threading
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from sardonyx._files import write_text
from sardonyx._profile import Event
from sardonyx.ort._providers import CPU, CUDA

# As in ONNX Runtime: a server that never ends its profile must not grow for ever.
_MOST_EVENTS = 1_000_000
_ORIGIN = re.compile(r"node '(.*)' \((?:[\w.]+\.)?(\w+), opset \d+\)", re.DOTALL)


class Profiler:
    def __init__(self, prefix: str, start_ns: int) -> None:
        self.start_ns = start_ns
        self.path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._whole_path = os.path.abspath(self.path)
        self._events: list[dict[str, Any]] = []
        self._add("Session", "session_initialization", start_ns, time.time_ns() - start_ns, {})

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Any]]:
        """Around one run, which puts its kernels in the list."""
        start = time.time_ns()
        kernels: list[Any] = []
        yield kernels
        duration = time.time_ns() - start
        for event in map(Event._make, kernels):
            # A fused kernel goes by the name of its main node.
            origin = _ORIGIN.fullmatch(event.nodes[0]) if event.nodes else None
            name, op_type = origin.groups() if origin else (event.kernel, event.kernel)
            provider = CUDA if event.device.startswith("cuda") else CPU
            details = {"op_name": op_type, "provider": provider, "kernel": event.kernel, "nodes": event.nodes}
            self._add(
                "Node", f"{name}_kernel_time", start + int(event.start * 1e9), event.seconds * 1e9, details
            )
        self._add("Session", "model_run", start, duration, {})

    def write(self) -> None:
        write_text(self._whole_path, "[\n" + ",\n".join(map(json.dumps, self._events)) + "\n]\n")

    def _add(
        self, category: str, name: str, start_ns: int, duration_ns: float, details: dict[str, Any]
    ) -> None:
        if len(self._events) < _MOST_EVENTS:
            self._events.append(
                {
                    "cat": category,
                    "pid": os.getpid(),
                    "tid": threading.get_native_id(),
                    "dur": round(duration_ns / 1000),
                    "ts": (start_ns - self.start_ns) // 1000,
                    "ph": "X",
                    "name": name,
                    "args": details,
                }
            )
