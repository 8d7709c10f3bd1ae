"""The result of `verify`, and the files that it is saved as."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sardonyx._errors import InputError
from sardonyx._files import refuse_to_replace, user_path, write_text
from sardonyx.testing._layout import StoredCase
from sardonyx.testing._pages import fragment
from sardonyx.testing._verify import views
from sardonyx.testing._verify.findings import Findings

REPORT_VERSION = 1


@dataclass(frozen=True, repr=False)
class Report(Findings):
    """The result of `verify`. Print it, show it in a notebook, or save it as a page.

    `first_nonfinite` is the first node that makes a NaN or an infinity on the target, harmless or not.
    `outputs` and `nodes` have a row for each output and each node, in the set of inputs `input_set`.
    """

    _repro: StoredCase | None = field(default=None, compare=False)
    _source_files: Sequence[Path] = field(default=(), compare=False)

    def __bool__(self) -> bool:
        return self.ok

    def save_repro(self, folder: str | os.PathLike[str]) -> None:
        """Write the smallest failing part of the model with its data, as ONNX's own tests are laid out."""
        if self._repro is None:
            raise InputError("there is no repro to save: the two runs agree")
        self._repro.save(user_path(folder), self._source_files)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one page that needs nothing else."""
        refuse_to_replace([path := user_path(path)], self._source_files)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, views.whole_page(self))

    def to_dict(self) -> dict[str, Any]:
        """The report for JSON, which has no infinity: such an error is None."""
        found = {"first_divergence": self.first_divergence, "first_nonfinite": self.first_nonfinite}
        return {
            "version": REPORT_VERSION,
            "ok": self.ok,
            "target": self.target,
            "against": self.against,
            **{key: value and _finite(dataclasses.asdict(value)) for key, value in found.items()},
            "outputs": [_finite(row._asdict()) for row in self.outputs],
            "nodes": [_finite(row._asdict()) for row in self.nodes],
            "notes": self.notes,
            "input_set": self.input_set,
        }

    def __repr__(self) -> str:
        return views.text(self)

    def _repr_html_(self) -> str:
        return fragment(views.markup(self))


def _finite(fields: dict[str, Any]) -> dict[str, Any]:
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()}
