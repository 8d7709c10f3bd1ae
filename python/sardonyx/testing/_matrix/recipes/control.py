"""If, Loop and Scan. The bodies only pass values along, which every type allows."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import helper

from ..builder import Builder, subgraph
from ..dtypes import Array, ValueType, parse, tensor
from ..registry import recipe, type_variables
from .containers import example

_BOOL, _INT64 = tensor(np.bool_), tensor(np.int64)


def _copy(source: str, result: str) -> onnx.NodeProto:
    return helper.make_node("Identity", [source], [result])


def _exchanging_body(type: ValueType, scan: bool = False) -> onnx.GraphProto:
    """A Loop body that swaps two carried values. Its scan outputs are the first, and the trip's number."""
    nodes, outputs = [_copy("go", "again")], {"again": _BOOL, "second": type, "first": type}
    if scan:
        nodes += [_copy("first", "seen"), _copy("trip", "counted")]
        outputs |= {"seen": type, "counted": _INT64}
    body = subgraph(nodes, {"trip": _INT64, "go": _BOOL, "first": type, "second": type}, outputs)
    for scalar in body.input[:2]:
        scalar.type.tensor_type.shape.SetInParent()
    return body


@recipe("If")
def branch(b: Builder) -> None:
    type = b.types["V"]
    (copyable,) = type_variables(onnx.defs.get_schema("Identity", b.version)).values()

    def passing(name: str) -> onnx.GraphProto:
        if type in map(parse, copyable):
            return subgraph([_copy(name, "chosen")], {}, {"chosen": type})
        # If takes types that Identity does not, and a branch must produce its output in some node.
        loop = helper.make_node(
            "Loop", [once, "", name, name], ["chosen", "twin"], body=_exchanging_body(type)
        )
        return subgraph([loop], {}, {"chosen": type})

    once = "" if type in map(parse, copyable) else b.feed(np.array(1))
    first, second = example(b, type), example(b, type)
    branches: dict[str, Any] = {"then_branch": passing(b.feed(first)), "else_branch": passing(b.feed(second))}
    b.exact([np.array(True)], first, **branches)
    b.exact([np.array([False])], second, **branches)


@recipe("Loop")
def loop(b: Builder) -> None:
    type = b.types["V"]
    first, second = example(b, type), example(b, type)
    carried, scan = [b.feed(first), b.feed(second)], type.kind == "tensor"
    scanned = (np.stack([first.value, second.value, first.value]), np.arange(3)) if scan else ()
    b.exact(
        [np.array(3), np.array(True), *carried], (second, first, *scanned), body=_exchanging_body(type, scan)
    )
    b.exact([np.array(3), np.array(False), *carried], (first, second), body=_exchanging_body(type))


def _delayed(state: Array, items: Array) -> tuple[Array, Array]:
    """What the Scan body gives: the last item as the state, and everything before it."""
    return items[-1], np.concatenate([state[None], items[:-1]])


@recipe("Scan")
def scan(b: Builder) -> None:
    type = b.types["V"]
    nodes = [_copy("item", "next"), _copy("state", "previous")]
    body = subgraph(nodes, {"state": type, "item": type}, {"next": type, "previous": type})
    common: dict[str, Any] = {"body": body, "num_scan_inputs": 1}
    if b.has("sequence_lens"):
        states, items = b.spanning(2, 9, of="V"), b.spanning(2, 4, 9, of="V")
        for lengths, step in [(None, 1), (np.array([4, 4]), -1)]:
            rows = [_delayed(state, row[::step]) for state, row in zip(states, items, strict=True)]
            want = tuple(np.stack(each) for each in zip(*rows, strict=True))
            b.exact([lengths, states, items], want, directions=[1] if step < 0 else None, **common)
        return
    state, items = b.spanning(3, 6), b.spanning(4, 3, 6)
    b.exact([state, items], _delayed(state, items), **common)
    last, earlier = _delayed(state, items[::-1])
    common |= {"scan_input_axes": [1], "scan_input_directions": [1]}
    common |= {"scan_output_axes": [b.axis(2, 3)], "scan_output_directions": [1]}
    b.exact([state, items.swapaxes(0, 1)], (last, np.moveaxis(earlier[::-1], 0, 2)), **common)
