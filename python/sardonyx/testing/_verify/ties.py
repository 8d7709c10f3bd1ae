"""An output that is rounded to 8 bits or fewer moves by a whole step when a last bit takes it over a tie."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from sardonyx._read.operators import canonical_domain
from sardonyx.testing._compare import Array, widen
from sardonyx.testing._verify.allowance import Allowance
from sardonyx.testing._verify.graph import Graph
from sardonyx.testing._verify.measure import PRECISIONS, float_types, scale_of
from sardonyx.testing._verify.parts import KEEP_ELEMENTS
from sardonyx.testing._verify.sides import Side

# Each element of a result is one of an input, perhaps rounded.
_MOVE_ELEMENTS = {*KEEP_ELEMENTS, "CastLike", "Concat", "Expand", "Gather", "Slice", "Split", "Tile"}


def rounded_range(
    side: Side, graph: Graph, name: str, values: Mapping[str, Any], allowed: Allowance
) -> tuple[Array, Array] | None:
    """The least and the greatest that each element can be if it is within the limit before it is rounded.

    None unless the value is rounded to a narrow float, and only moved after that.
    """
    standard = (index for index in graph.live if not canonical_domain(graph.nodes[index].domain))
    nodes = graph.ancestors([name], (i for i in standard if graph.nodes[i].op_type in _MOVE_ELEMENTS))
    types = float_types(values[each] for each in graph.written(nodes))
    if set(types) <= {*PRECISIONS, "other"}:
        return None
    model, feeds = graph.cut(nodes, [name], values)
    low, high = (
        widen(side.run(model, {key: _moved(x, sign, allowed) for key, x in feeds.items()})[name])
        for sign in (-1, 1)
    )
    return low, high


def _moved(value: Array, sign: int, allowed: Allowance) -> Array:
    if value.dtype.name not in PRECISIONS:
        return value
    wide, scale = widen(value), scale_of(value.ravel())
    with np.errstate(over="ignore", invalid="ignore"):
        reach = np.maximum(allowed.limit * (np.abs(wide) + scale), allowed.atol)
        return np.where(np.isfinite(wide), wide + sign * reach, wide).astype(value.dtype)
