"""Renders chat templates, which are untrusted code, in a child process.

Jinja's sandbox keeps a template from Python's objects, but not from looping for ever or filling the memory.
One child serves all models. It starts at the first need, and ends when its input closes.
"""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

from sardonyx._errors import InputError, ModelError

_SECONDS = 3
_lock = threading.Lock()
_child: "subprocess.Popen[bytes] | None" = None


def render(request: str) -> str:
    """`request` is a template, its variables and the stand-in for each hidden letter, as a line of JSON."""
    global _child
    with _lock:
        try:
            if _child is None or _child.poll() is not None:
                _stop()
                script = Path(__file__).with_name("template_process.py")
                _child = subprocess.Popen(
                    [sys.executable, "-P", "-S", script, str(_SECONDS), *map(str, sys.path)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    start_new_session=True,  # Ctrl-C is for the parent.
                )
            assert _child.stdin and _child.stdout
            _child.stdin.write(request.encode() + b"\n")
            _child.stdin.flush()
            if not (answer := _child.stdout.readline()):
                raise ModelError(f"the chat template did not finish within {_SECONDS} seconds.")
        except BaseException:
            _stop()  # Its answer must not go to the next request.
            raise
    kind, text = json.loads(answer)
    if kind == "refused":
        raise InputError(f"the chat template refuses these messages: {text}")
    if kind == "failed":
        raise ModelError(f"the chat template failed: {text}")
    return str(text)


def _stop() -> None:
    global _child
    child, _child = _child, None
    if child:
        with contextlib.suppress(BrokenPipeError), child:
            child.kill()


def _forget() -> None:
    global _lock, _child
    _lock, _child = threading.Lock(), None


atexit.register(_stop)
os.register_at_fork(after_in_child=_forget)
