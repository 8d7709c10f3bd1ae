"""The matrix as a suite. Each node of a cell is a variant of its operator, which can be run alone."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from sardonyx.testing import _matrix
from sardonyx.testing._layout import DataSet, StoredCase
from sardonyx.testing._matrix.compare import allowed_error
from sardonyx.testing._matrix.dtypes import is_float, wide
from sardonyx.testing._verify.graph import Graph

_LONGEST_ATTRIBUTE = 80

# The variants of a cell follow one another.
_build = functools.lru_cache(1)(_matrix.build)


@dataclass
class CellCase:
    """A cell, or one variant of it. Checks are closures, so it is built again in each process."""

    cell: _matrix.Cell
    variant: int | None = None

    def __post_init__(self) -> None:
        self._whole = whole = _build(self.cell)
        self.model, feeds, expected = whole.model, whole.feeds, whole.expected
        self.variants = [node for node in whole.model.graph.node if expected.keys() & node.output]
        if self.variant is not None:
            graph, outputs = Graph(whole.model), list(filter(None, self.variants[self.variant].output))
            self.model, feeds = graph.cut(graph.ancestors(outputs), outputs, feeds | expected)
            self.model.ir_version = whole.model.ir_version
            expected = {name: expected[name] for name in outputs}
        self.data_sets = [DataSet(feeds, expected)]

    def __reduce__(self) -> tuple[Any, ...]:
        return CellCase, (self.cell, self.variant)

    def check(self, results: Sequence[Mapping[str, Any]]) -> None:
        others = {
            name: v for name, v in self._whole.expected.items() if name not in self.data_sets[0].expected
        }
        self._whole.check(others | dict(results[0]))

    def stored(self) -> StoredCase:
        """Where the spec allows many answers, a folder can hold only their dtype and shape."""
        feeds, expected, _ = self.data_sets[0]
        bounds, rtol = {}, 0.0
        for name, want in expected.items():
            relative = self._whole.tolerances[name]
            if not isinstance(want, np.ndarray):
                rtol = max(rtol, relative)
            elif relative == math.inf:
                bounds[name] = np.full(want.shape, relative)
            elif is_float(want.dtype):
                bounds[name] = allowed_error(wide(want), relative)
        return StoredCase(self.model, feeds, expected, rtol, rtol, bounds)


def reduce_cell(
    cell: _matrix.Cell, outcome: str, message: str, probe: Callable[[CellCase], str | None]
) -> tuple[str, StoredCase]:
    """The message with the variants that fail alone, and the first of those."""
    whole, failing = CellCase(cell), dict[int, str]()
    count = len(whole.variants)
    for variant in range(count if count > 1 else 0):
        if found := probe(CellCase(cell, variant)):
            failing[variant] = found
            if outcome in ("crashed", "timeout"):  # Each of these costs a process.
                break
    if not failing:
        return (message if count == 1 else f"its {count} variants together: {message}"), whole.stored()
    first, *others = failing
    label = f"variant {first + 1} of {count}, {_describe(whole.variants[first])}"
    also = f"\nAlso variants {', '.join(str(each + 1) for each in others)}." if others else ""
    return f"{label}: {failing[first]}{also}", dataclasses.replace(whole, variant=first).stored()


def _describe(node: onnx.NodeProto) -> str:
    attributes = [str(onnx.helper.printable_attribute(each)).replace(" = ", "=") for each in node.attribute]
    return f"{node.name}({', '.join(text for text in attributes if len(text) <= _LONGEST_ATTRIBUTE)})"
