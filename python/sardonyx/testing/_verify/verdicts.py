"""What the examination of one model on one set of feeds comes to."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx

from sardonyx.testing._layout import DataSet, StoredCase
from sardonyx.testing._verify.findings import Box, Divergence, Row
from sardonyx.testing._verify.measure import measure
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


def as_case(
    model: onnx.ModelProto,
    feed_sets: Sequence[Mapping[str, Any]],
    answers: Sequence[dict[str, Any]],
    limit: float,
) -> StoredCase:
    """A case that allows each output this relative error, at its own scale."""
    scales = [{name: measure(value, value, 0).scale for name, value in answer.items()} for answer in answers]
    least = min((scale for each in scales for scale in each.values() if scale), default=0.0)
    data_sets = []
    for feeds, answer, each in zip(feed_sets, answers, scales, strict=True):
        larger = [name for name in answer if each[name] > least and isinstance(answer[name], np.ndarray)]
        bounds = {name: np.full(answer[name].shape, limit * (each[name] - least)) for name in larger}
        data_sets.append(DataSet(dict(feeds), answer, bounds))
    return StoredCase.of(model, data_sets, rtol=limit, atol=limit * least)
