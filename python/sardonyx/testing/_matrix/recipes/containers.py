"""Sequences and optionals."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import helper

from ..builder import Builder, Typed, subgraph
from ..data import spanning
from ..dtypes import Array, DType, ValueType, code, tensor
from ..registry import Types, recipe


def example(b: Builder, type: ValueType) -> Typed:
    """A value of any type but a map. An optional holds something."""
    if type.inner is None:
        return Typed(spanning(b.rng, (7, 10), type.dtype), type)
    if type.kind == "optional":
        return Typed(example(b, type.inner).value, type)
    return Typed(_tensors(b, type.dtype), type)


def _tensors(b: Builder, dtype: DType | None = None) -> list[Array]:
    return [spanning(b.rng, (rows, 10), b.dtype if dtype is None else dtype) for rows in (7, 1, 3)]


def _sequence(b: Builder, items: list[Array]) -> Typed:
    return Typed(items, b.types["S"])


def _one_element_type(types: Types) -> bool:
    return len({type.dtype for variable, type in types.items() if variable != "I"}) == 1


@recipe("Identity")
def identity(b: Builder) -> None:
    (type,) = b.types.values()
    for x in [example(b, type)] + [Typed(None, type)] * (type.kind == "optional"):
        b.exact([x], x)


@recipe("SequenceEmpty")
def sequence_empty(b: Builder) -> None:
    b.exact([], _sequence(b, []), dtype=None if b.dtype == np.float32 else code(b.dtype))


@recipe("SequenceConstruct", valid=_one_element_type)
def sequence_construct(b: Builder) -> None:
    items = _tensors(b)
    b.exact(items, _sequence(b, items))


@recipe("SequenceLength")
def sequence_length(b: Builder) -> None:
    b.exact([_sequence(b, _tensors(b))], 3)
    b.exact([_sequence(b, [])], 0)


@recipe("SequenceAt", valid=_one_element_type)
def sequence_at(b: Builder) -> None:
    items = _tensors(b)
    b.exact([_sequence(b, items), np.array(-3)], items[0])
    b.exact([_sequence(b, items), 2], items[2])


@recipe("SequenceInsert", valid=_one_element_type)
def sequence_insert(b: Builder) -> None:
    items, new = _tensors(b), b.spanning(2, 10)
    shared = b.feed(_sequence(b, items))  # neither node may change it under the other
    b.exact([shared, new], _sequence(b, [*items, new]))
    b.exact([shared, new, np.array(-1)], _sequence(b, [*items[:2], new, items[2]]))


@recipe("SequenceErase")
def sequence_erase(b: Builder) -> None:
    items = _tensors(b)
    shared = b.feed(_sequence(b, items))
    b.exact([shared], _sequence(b, items[:2]))
    b.exact([shared, np.array(-2)], _sequence(b, items[::2]))


@recipe("ConcatFromSequence", valid=_one_element_type)
def concat_from_sequence(b: Builder) -> None:
    items, alike = _tensors(b), list(b.spanning(3, 2, 4))
    b.exact([_sequence(b, items)], np.concatenate(items), axis=0)
    b.exact([_sequence(b, alike)], np.stack(alike, -1), axis=-1, new_axis=1)


@recipe("SplitToSequence", valid=_one_element_type)
def split_to_sequence(b: Builder) -> None:
    x = b.spanning(7, 10)
    b.exact([x], _sequence(b, list(x)), keepdims=0)
    b.exact([x, np.array(4)], _sequence(b, np.split(x, [4, 8], 1)), axis=-1)
    b.exact([x, [2, 5]], _sequence(b, np.split(x, [2])))


@recipe("SequenceMap", valid=_one_element_type)
def sequence_map(b: Builder) -> None:
    items, other = _tensors(b), example(b, b.types["V"])
    partners = other.value if other.type.kind == "seq" else [other.value] * 3
    element = tensor(b.dtype)
    join = helper.make_node("Concat", ["partner", "item"], ["joined"], axis=0)
    body = subgraph([join], {"item": element, "partner": element}, {"joined": element})
    want = [np.concatenate(pair) for pair in zip(partners, items, strict=True)]
    b.exact([_sequence(b, items), other], _sequence(b, want), body=body)


def _held(type: ValueType) -> ValueType | None:
    return type.inner if type.kind == "optional" else type


@recipe("Optional", valid=lambda types: _held(types["O"]) == types["V"])
def optional(b: Builder) -> None:
    x = example(b, b.types["V"])
    b.exact([x], Typed(x.value, b.types["O"]))
    b.exact([], Typed(None, b.types["O"]), type=x.type.proto())


@recipe("OptionalGetElement", valid=lambda types: _held(types["O"]) == types["V"])
def optional_get_element(b: Builder) -> None:
    x = example(b, b.types["O"])
    b.exact([x], Typed(x.value, b.types["V"]))


@recipe("OptionalHasElement")
def optional_has_element(b: Builder) -> None:
    type = b.types["O"]
    b.exact([example(b, type)], True)
    absent: list[Any] = [Typed(None, type)] * (type.kind == "optional") + [None] * (b.version >= 18)
    for x in absent:
        b.exact([x], False)
