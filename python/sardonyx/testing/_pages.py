"""The frame of a report page: one file that fetches nothing and runs no script but its own."""

from __future__ import annotations

import base64
import hashlib
import html
from importlib import resources


def asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def fragment(body: str) -> str:
    """Styled markup that can stand inside another page, such as a notebook."""
    return f'<style>{asset("report.css")}</style><div class="sardonyx">{body}</div>'


def page(title: str, body: str, script: str = "") -> str:
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta name="color-scheme" content="light dark"><title>{html.escape(title)}</title></head>'
        f"<body>{fragment(body)}{script and f'<script>{script}</script>'}</body></html>"
    )
