"""The targets that this build has."""

from typing import NamedTuple

from sardonyx import _core


class TargetInfo(NamedTuple):
    """A target, and in `detail` what it is or why it cannot be used."""

    name: str
    available: bool
    detail: str


def targets() -> list[TargetInfo]:
    """Every target, whether or not it can run on this machine."""
    return [TargetInfo(*fields) for fields in _core.list_targets()]
