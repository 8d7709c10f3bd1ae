"""What `verify` found, as plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

_PREDICATES = {
    "wrong": "is wrong on the same inputs",
    "fused": "is wrong when it runs",
    "overflow": "overflows",
    "nan": "makes a NaN",
    "accumulated": "is where errors add up past the limit, though no node is wrong alone",
    "refused": "is refused",
    "crashed": "crashes the engine",
    "timeout": "hangs the engine",
    "changed": "is where the model leaves its original",
    "stored": "gives another output than the stored one",
    "unproven": "leaves an output all NaN on both sides, so the run proves nothing",
}
_NAMED_NODES = 8


@dataclass(frozen=True)
class Divergence:
    """A place where two runs part.

    `kind` is "wrong" (on the same inputs), "fused" (`nodes` are wrong together, though each is right
    alone), "overflow", "nan", "accumulated" (no node is wrong, but their errors pass the limit here),
    "refused", "crashed", "timeout", "changed" (from the original model), "stored" (an output is not the
    folder's) or "unproven" (an output is all NaN). A node without a name is called "#3" by its place in its
    graph, and `inside` has the bodies around it, from the outermost. `max_rel` is relative to `|expected|`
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
    inside: tuple[str, ...] = ()

    @property
    def headline(self) -> str:
        """The node, and what is wrong with it, in one line."""
        others = [repr(node) for node in self.nodes if node != self.node]
        if len(others) > _NAMED_NODES:
            others[_NAMED_NODES:] = [f"{len(others) - _NAMED_NODES} more"]
        subject = f"node {self.node!r} ({self.op_type})" if self.node else "the model"
        place = "".join(f" in {body}" for body in reversed(self.inside))
        company = f" together with {', '.join(others)}" if others else ""
        return f"{subject}{place} {_PREDICATES[self.kind]}{company}"

    def __str__(self) -> str:
        return f"{self.headline}: {self.detail}"


class Row(NamedTuple):
    """One value's error since the model's inputs, and its node's own error where that was measured.

    Outputs also have the shares of their largest element and of their five largest, along the last axis,
    that are the same on both sides.
    """

    node: str
    op_type: str
    value: str
    max_abs: float
    max_rel: float
    limit: float
    own_error: float | None
    status: str
    cosine: float | None = None
    top_1: float | None = None
    top_k: float | None = None


class Box(NamedTuple):
    """A node near the culprit, for the picture. `reads` has the places of other boxes."""

    node: str
    op_type: str
    status: str
    reads: tuple[int, ...]


@dataclass(frozen=True, repr=False)
class Findings:
    target: str
    against: str
    first_divergence: Divergence | None
    first_nonfinite: Divergence | None
    outputs: list[Row]
    nodes: list[Row]
    notes: list[str]
    around: list[Box] = field(default_factory=list)
    input_set: int = 0

    @property
    def ok(self) -> bool:
        """True if the outputs agree and no node is wrong."""
        return self.first_divergence is None
