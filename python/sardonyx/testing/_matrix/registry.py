"""The cells that the schemas call for, and the recipe that builds each operator's."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx
from onnx.defs import OpSchema

from .builder import Builder, MatrixCase
from .dtypes import ValueType, name_of, parse

Types: TypeAlias = Mapping[str, ValueType]
Recipe: TypeAlias = Callable[[Builder], None]
Constraint: TypeAlias = Callable[[Types], bool]

# What a type variable takes while another one is under test.
_ORDINARY = ("float32", "int64", "uint8", "int8")

_recipes: dict[tuple[str, str], Recipe] = {}
_constraints: dict[tuple[str, str], Constraint] = {}


def recipe(*op_types: str, domain: str = "", valid: Constraint | None = None) -> Callable[[Recipe], Recipe]:
    """Registers a recipe for all versions. `valid` says which types go together, where the spec ties them."""

    def register(function: Recipe) -> Recipe:
        for op_type in op_types:
            _recipes[domain, op_type] = function
            if valid:
                _constraints[domain, op_type] = valid
        return function

    return register


@dataclass(frozen=True)
class Cell:
    """One operator version with a type for each type variable. `dtype` names the one under test."""

    domain: str
    op_type: str
    version: int
    dtype: str
    types: tuple[tuple[str, str], ...] = ()  # (variable, type as the schema spells it)

    @property
    def id(self) -> str:
        """Such as `Gather-13-bfloat16-int64`: the types are in the order of the inputs and outputs."""
        name = f"{self.domain}.{self.op_type}" if self.domain else self.op_type
        types = [str(parse(type)) for _, type in self.types] or [self.dtype]
        return "-".join([name, str(self.version), *types])


@functools.cache
def schemas() -> dict[tuple[str, str, int], OpSchema]:
    found = {(s.domain, s.name, s.since_version): s for s in onnx.defs.get_all_schemas_with_history()}
    return dict(sorted(found.items()))


def type_variables(schema: OpSchema) -> dict[str, list[str]]:
    """The types that each variable allows, in the order in which inputs and outputs use the variables."""
    allowed = {each.type_param_str: list(each.allowed_type_strs) for each in schema.type_constraints}
    used = [formal.type_str for formal in [*schema.inputs, *schema.outputs]]
    return {variable: allowed[variable] for variable in used if variable in allowed}


@functools.cache
def _strangeness(type: str) -> int:
    name = str(parse(type))
    return _ORDINARY.index(name) if name in _ORDINARY else len(_ORDINARY)


def _schema_cells(schema: OpSchema) -> Iterator[Cell]:
    """Tries each type of each variable twice: with the other variables alike, and with them ordinary."""
    key = (schema.domain, schema.name, schema.since_version)
    variables = type_variables(schema)
    if not variables:
        yield Cell(*key, name_of(parse(schema.inputs[0].type_str).dtype))
    valid = _constraints.get(key[:2])
    ordinary = {variable: sorted(types, key=_strangeness) for variable, types in variables.items()}
    seen = set()
    for pinned, types in variables.items():
        for type, alike in itertools.product(types, (True, False)):
            choices = [
                [type] if variable == pinned else [type] * (alike and type in others) + others
                for variable, others in ordinary.items()
            ]
            for choice in itertools.product(*choices):
                if valid is None or valid(dict(zip(variables, map(parse, choice), strict=True))):
                    if choice not in seen:
                        seen.add(choice)
                        yield Cell(
                            *key, name_of(parse(type).dtype), tuple(zip(variables, choice, strict=True))
                        )
                    break


@functools.cache
def cells() -> tuple[Cell, ...]:
    """Every cell of every schema, those of an operator that has no recipe included."""
    return tuple(cell for schema in schemas().values() for cell in _schema_cells(schema))


def build(cell: Cell) -> MatrixCase:
    """The same case on every call. Raises NotImplementedError for an operator that has no recipe."""
    if (cell.domain, cell.op_type) not in _recipes:
        raise NotImplementedError(f"the sweep has no recipe for {cell.id}")
    types = {variable: parse(type) for variable, type in cell.types}
    builder = Builder(schemas()[cell.domain, cell.op_type, cell.version], types, seed=cell.id)
    with np.errstate(all="ignore"):
        _recipes[cell.domain, cell.op_type](builder)
    return builder.finish()
