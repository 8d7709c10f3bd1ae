"""The child that template.py starts. It answers each line of JSON with one, and imports only Jinja."""

import contextlib
import functools
import json
import re
import resource
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

_MEMORY = 1 << 30
# Templates add a few pages. Any more would only keep the parent's tokenizer busy.
_MOST_ADDED_CHARACTERS = 1 << 20

_SEARCHES = {"count", "endswith", "find", "index", "rfind", "rindex", "startswith"}
_CUTS = {"partition", "rpartition", "split", "rsplit", "removeprefix", "removesuffix", "lstrip", "rstrip"}
_COMPARISONS = "in", "==", "eq", "equalto", "!=", "ne"

# For this request, the letter that each stand-in in the messages hides. A search sees the letters, and gives
# only truths, positions and pieces of the text that still have their stand-ins.
_letters: dict[int, str] = {}


class RefusalError(Exception):
    pass


def _refuse(message: str) -> NoReturn:
    raise RefusalError(message)


def _as_written(value: Any) -> Any:
    if isinstance(value, dict):
        return {_as_written(key): _as_written(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_as_written, value))
    return value.translate(_letters) if isinstance(value, str) else value


def _searching(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **options: function(*_as_written(args), **_as_written(options))


def _cut(text: str, method: str, /, *args: Any, **options: Any) -> Any:
    """What this method of a string gives for the text as it was written, cut from the text as it is."""
    written = _as_written(text)
    found = _searching(getattr(written, method))(*args, **options)
    if isinstance(found, str):
        return text[len(text) - len(found) :] if method in ("lstrip", "removeprefix") else text[: len(found)]
    separator = args[0] if args else options.get("sep")
    if separator is None:  # No stand-in is whitespace.
        return getattr(text, method)(*args, **options)
    pieces, at = [], 0
    for piece in found:
        pieces.append(text[at : at + len(piece)])
        at += len(piece) + (len(separator) if method.endswith("split") else 0)
    return type(found)(pieces)


def _replace(text: Any, old: Any, new: Any, count: int | None = None) -> str:
    most = -1 if count is None else count
    if old == "":
        return str(text).replace("", str(new), most)
    return str(new).join(_cut(str(text), "split", str(old), most))


def _method(text: str, name: str) -> Callable[..., Any] | None:
    """A string's method that looks for something in it."""
    if name in _SEARCHES:
        return _searching(getattr(_as_written(text), name))
    if name in _CUTS:
        return lambda *args, **options: _cut(text, name, *args, **options)
    if name == "strip":
        return lambda *args: _cut(_cut(text, "lstrip", *args), "rstrip", *args)
    if name == "replace":
        return lambda *args, **options: _replace(text, *args, **options)
    return None


@functools.lru_cache(8)
def _compile(source: str) -> Any:
    """With the settings and the functions that templates have under transformers."""
    from jinja2 import nodes
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Environment(ImmutableSandboxedEnvironment):
        def getattr(self, obj: Any, attribute: str) -> Any:
            method = _method(obj, attribute) if type(obj) is str else None
            return method or super().getattr(obj, attribute)

    jinja = Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.globals |= {
        "raise_exception": _refuse,
        "strftime_now": time.strftime,
        "tools": None,
        "documents": None,
    }
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    jinja.filters |= {"replace": _replace, "as written": _as_written}  # No template can spell the second.
    tests: dict[str, Any] = jinja.tests
    tests |= {name: _searching(tests[name]) for name in _COMPARISONS}
    # This block only marks the assistant's text, for training.
    tree = jinja.parse(re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source))
    for comparison in list(tree.find_all(nodes.Compare)):
        sides: list[Any] = [comparison, *comparison.ops]
        for side in sides:
            side.expr = nodes.Filter(side.expr, "as written", [], [], None, None, lineno=comparison.lineno)
    tree.set_environment(jinja)
    return jinja.from_string(tree)


def main() -> None:
    seconds, sys.path[:] = int(sys.argv[1]), sys.argv[2:]
    with contextlib.suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    for request in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # It counts processor time, and ends the process.
        try:
            source, variables, stand_ins = json.loads(request)
            _letters.clear()
            _letters.update({ord(stand_in): letter for letter, stand_in in stand_ins.items()})
            answer = "text", _compile(source).render(variables)
            if len(answer[1]) > 2 * len(request) + _MOST_ADDED_CHARACTERS:
                answer = "failed", f"it wrote {len(answer[1])} characters"
        except Exception as error:
            is_refusal = isinstance(error, RefusalError)
            answer = ("refused", f"{error!s:.500}") if is_refusal else ("failed", f"{error!r:.500}")
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
