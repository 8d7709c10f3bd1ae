"""Examine one model on one set of feeds, whether or not both sides can run it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from sardonyx.testing._verify.analysis import Analysis
from sardonyx.testing._verify.failures import FailureAnalysis
from sardonyx.testing._verify.graph import Graph
from sardonyx.testing._verify.picture import with_picture
from sardonyx.testing._verify.runs import Runs
from sardonyx.testing._verify.sides import Setting, SideFailure
from sardonyx.testing._verify.verdicts import Examination


def examine(
    setting: Setting,
    model: onnx.ModelProto,
    feeds: Mapping[str, Any],
    final: dict[str, Any] | SideFailure | None = None,
    earlier: Sequence[Mapping[str, Any]] = (),
) -> Examination:
    """`final` is what the subject made of the feeds, where it has run them already, after `earlier` ones."""
    graph = Graph(model, setting.scratch.array)
    try:
        if isinstance(final, SideFailure):
            raise final
        runs = Runs(setting, graph, feeds, setting.subject.run(model, feeds) if final is None else final)
    except SideFailure as error:
        examination = FailureAnalysis(setting, graph, feeds, error).examination(examine, earlier)
    else:
        examination = Analysis(examine, runs, earlier).examination()
    return with_picture(graph, examination)
