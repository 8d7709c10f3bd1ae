"""The child that template.py starts. It answers each line of JSON with one, and imports only Jinja."""

import contextlib
import functools
import json
import re
import resource
import signal
import sys
import time
from typing import Any, NoReturn

_MEMORY = 1 << 30
# Templates add a few pages. Any more would only keep the parent's tokenizer busy.
_MOST_ADDED_CHARACTERS = 1 << 20


class RefusalError(Exception):
    pass


def _refuse(message: str) -> NoReturn:
    raise RefusalError(message)


@functools.lru_cache(8)
def _compile(source: str) -> Any:
    """With the settings and the functions that templates have under transformers."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.globals |= {
        "raise_exception": _refuse,
        "strftime_now": time.strftime,
        "tools": None,
        "documents": None,
    }
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    # This block only marks the assistant's text, for training.
    return jinja.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source))


def main() -> None:
    seconds, sys.path[:] = int(sys.argv[1]), sys.argv[2:]
    with contextlib.suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    for request in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # It counts processor time, and ends the process.
        try:
            source, variables = json.loads(request)
            answer = "text", _compile(source).render(variables)
            if len(answer[1]) > 2 * len(request) + _MOST_ADDED_CHARACTERS:
                answer = "failed", f"it wrote {len(answer[1])} characters"
        except Exception as error:
            is_refusal = isinstance(error, RefusalError)
            answer = ("refused", f"{error!s:.500}") if is_refusal else ("failed", f"{error!r:.500}")
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
