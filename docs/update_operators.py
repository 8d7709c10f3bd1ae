"""Rewrites the tables of docs/operators.md from the engine's registry and the installed onnx."""

import collections
import re
from pathlib import Path

import onnx

import sardonyx as sx
from sardonyx import _core
from sardonyx._read.experimental_operators import experimental_schemas
from sardonyx._read.python_operators import PYTHON_OPERATORS

PAGE = Path(__file__).with_name("operators.md")
MARKER = "<!-- The rest is written by update_operators.py. -->\n"
UNCOVERED = "**nothing**"

_GROUPS = {
    "floats": r"b?float(16|32|64)",
    "integers": r"u?int(8|16|32|64)",
    "float8": r"float8_e[45].*",
    "complex": r"complex.*",
}


def schemas() -> dict[tuple[str, str], list[onnx.defs.OpSchema]]:
    found = collections.defaultdict(list)
    every = [*experimental_schemas().values(), *onnx.defs.get_all_schemas_with_history()]
    for schema in sorted(every, key=lambda s: s.since_version):
        found[schema.domain, schema.name].append(schema)
    return found


def implementation(key: tuple[str, str], versions: list[onnx.defs.OpSchema]) -> str:
    if key in _core.registered_operators():
        return "lowering"
    if key in PYTHON_OPERATORS:
        return "Python"
    if all(schema.has_function or schema.has_context_dependent_function for schema in versions):
        return "function body"
    return UNCOVERED


def element_types(schema: onnx.defs.OpSchema) -> str:
    """Those that any type variable may stand for, with whole groups under one name."""
    spellings = " ".join(kind for each in schema.type_constraints for kind in each.allowed_type_strs)
    words = set(re.findall(r"\w+", spellings or " ".join(each.type_str for each in schema.inputs)))
    names = [str(dtype) for dtype in sx.DType if onnx.TensorProto.DataType.Name(dtype.onnx).lower() in words]
    groups = []
    for group, pattern in _GROUPS.items():
        members = {str(dtype) for dtype in sx.DType if re.fullmatch(pattern, str(dtype))}
        if members <= set(names):
            groups.append(group)
            names = [name for name in names if name not in members]
    return ", ".join(groups + names)


def tables() -> str:
    known = schemas()
    rows = collections.defaultdict(list)
    for key in sorted({*known, *_core.registered_operators(), *PYTHON_OPERATORS}):
        versions = known.get(key, [])
        numbers = ", ".join(str(schema.since_version) for schema in versions)
        types = element_types(versions[-1]) if versions else ""
        rows[key[0]].append(f"| {key[1]} | {numbers} | {types} | {implementation(key, versions)} |\n")
    header = "| operator | versions | element types | runs as |\n|---|---|---|---|\n"
    sections = [f"\n## {domain or 'ai.onnx'}\n\n{header}{''.join(lines)}" for domain, lines in rows.items()]
    return f"\nThe tables follow onnx {onnx.__version__}.\n{''.join(sections)}"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARKER)[0] + MARKER + tables())
