"""What the search knows of a format: the places that can be converted, and how to build a choice of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from onnx import ModelProto, NodeProto

from sardonyx._convert.data import Sample


@dataclass(frozen=True, eq=False)
class Site:
    """One node, or all that share a quantized weight."""

    nodes: Sequence[NodeProto]
    forms: Sequence[str]  # From the narrowest to the last, which leaves the nodes as they are.
    weight_bytes: int


# The index of each site's form. A site that is left out stays as it is.
Plan = Mapping[Site, int]


def form_in(plan: Plan, site: Site) -> str | None:
    """None if the site is not converted."""
    level = plan.get(site, len(site.forms))
    return site.forms[level] if level < len(site.forms) - 1 else None


@dataclass(frozen=True)
class Overflow:
    """Sites that are joined by values past the format's range, with the sample that has the largest."""

    sites: Sequence[Site]
    peak: float
    sample: Sample | None


class Scheme(Protocol):
    sites: Sequence[Site]
    left_out: dict[str, str]  # Nodes that cannot be converted, and why.

    @property
    def description(self) -> str: ...

    def build(self, plan: Plan) -> ModelProto: ...

    def overflows(self, samples: Sequence[Sample]) -> list[Overflow]: ...
