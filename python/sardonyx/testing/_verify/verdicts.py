"""What the examination of one model on one set of feeds comes to."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx

from sardonyx.testing._layout import StoredCase
from sardonyx.testing._verify.findings import Box, Divergence, Row
from sardonyx.testing._verify.sides import Setting


class Verdict(NamedTuple):
    """`repro` is put off because it costs runs. `around` is given where the culprit is inside a body."""

    found: Divergence
    repro: Callable[[], StoredCase]
    around: Sequence[Box] = ()


@dataclass
class Examination:
    verdict: Verdict | None
    outputs: list[Row] = field(default_factory=list)
    nodes: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    first_nonfinite: Divergence | None = None


# Bodies and repros are models too, and are examined in the same way.
Examine = Callable[[Setting, onnx.ModelProto, Mapping[str, Any]], Examination]
