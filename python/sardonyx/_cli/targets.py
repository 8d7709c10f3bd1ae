"""`sardonyx targets`: what this machine can run on."""

import json

import typer

from sardonyx import _targets
from sardonyx._cli import options


def targets(as_json: options.AsJson = False) -> None:
    """List the targets, and say why any is unavailable."""
    found = _targets.targets()
    if as_json:
        typer.echo(json.dumps([target._asdict() for target in found], indent=1))
        return
    for name, available, detail in found:
        typer.echo(f"{name:10}{'available' if available else 'unavailable':13}{detail}")
