"""What `verify` found, as plain data."""

from dataclasses import dataclass
from typing import NamedTuple

_PREDICATES = {
    "wrong": "is wrong on the same inputs",
    "fused": "is wrong when it runs together with",
    "overflow": "overflows",
    "nan": "makes a NaN",
    "accumulated": "is where errors add up past the limit, though no node is wrong alone",
}
_NAMED_NODES = 8


@dataclass(frozen=True)
class Divergence:
    """A place where two runs part.

    `kind` is "wrong" (on the same inputs), "fused" (`nodes` are wrong together, though each is right
    alone), "overflow", "nan", or "accumulated" (no node is wrong, but their errors pass the limit here).
    A node without a name is called "#3" by its place in the file. `max_rel` is relative to `|expected|`
    plus the root mean square of its tensor.
    """

    node: str
    op_type: str
    value: str
    max_abs: float
    max_rel: float
    kind: str
    detail: str
    nodes: tuple[str, ...]

    @property
    def headline(self) -> str:
        """The node, and what is wrong with it, in one line."""
        others = [repr(node) for node in self.nodes if node != self.node]
        if len(others) > _NAMED_NODES:
            others[_NAMED_NODES:] = [f"{len(others) - _NAMED_NODES} more"]
        return f"node {self.node!r} ({self.op_type}) {_PREDICATES[self.kind]} {', '.join(others)}".strip()

    def __str__(self) -> str:
        return f"{self.headline}: {self.detail}"


class Row(NamedTuple):
    """One value's error since the model's inputs, and its node's own error where that was measured."""

    node: str
    op_type: str
    value: str
    max_abs: float
    max_rel: float
    limit: float
    own_error: float | None
    status: str


@dataclass(frozen=True, repr=False)
class Findings:
    target: str
    against: str
    first_divergence: Divergence | None
    first_nonfinite: Divergence | None
    outputs: list[Row]
    nodes: list[Row]
    notes: list[str]

    @property
    def ok(self) -> bool:
        """True if the outputs agree and no node is wrong."""
        return self.first_divergence is None
