"""From text and messages to tokens, and from tokens back to a stream of text."""

import json
import os
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sardonyx._errors import InputError, ModelError, UnsupportedError
from sardonyx._generate import template
from sardonyx._generate.folder import Folder
from sardonyx._imports import importing

# For each token of the context: several times what a token has on average.
_SAMPLED_CHARACTERS = 32
_BROKEN = "\N{REPLACEMENT CHARACTER}"
# Ideographs, which have no case, are no whitespace, and print as themselves.
_STAND_INS = range(0x3400, 0xA000)


class Tokenizer:
    """The spelling of a special token is always encoded as text. Each has a secret alias, which is not."""

    def __init__(self, folder: Folder) -> None:
        try:
            with importing():
                import jinja2  # noqa: F401
                import tokenizers
        except ImportError as error:
            raise UnsupportedError(f'this needs {error.name}: pip install "sardonyx[generate]"') from None
        if (stored := folder.text("tokenizer.json")) is None:
            raise ModelError(
                f"'{folder.source}' has no tokenizer.json. Copy it from the original model, "
                "or name the folder that has it and choose the model with file=, or --file."
            )
        try:
            self._inner = tokenizers.Tokenizer.from_str(stored)
        except Exception as error:  # It raises nothing narrower.
            raise ModelError(f"cannot read the tokenizer.json of '{folder.source}': {error}") from None
        self._inner.no_padding()
        self._inner.no_truncation()

        settings = folder.settings("special_tokens_map.json") | folder.settings("tokenizer_config.json")
        self.chat_template = _chat_template(folder, settings)
        named = {key: _content(value) for key, value in settings.items() if key.endswith("_token")}
        self._named = {key: text for key, text in named.items() if isinstance(text, str)}
        self.start, self.end, self._unknown = (
            self._inner.token_to_id(self._named[key]) if key in self._named else None
            for key in ("bos_token", "eos_token", "unk_token")
        )
        self.size = max(self._inner.get_vocab().values(), default=0) + 1
        added = self._inner.get_added_tokens_decoder()
        self._special = {
            number: token
            for number, token in added.items()
            if token.special or token.content in self._named.values()
        }
        secret = random.SystemRandom().randrange(10**29, 10**30)
        self._aliases = {token.content: f"<{secret}:{n}>" for n, token in self._special.items()}
        self._inner.add_special_tokens(
            [
                tokenizers.AddedToken(token.content, special=True, normalized=False)
                for token in self._special.values()
                if not token.special
            ]
        )
        self._inner.add_tokens(
            [
                tokenizers.AddedToken(
                    self._aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for token in self._special.values()
            ]
        )
        self._meanings = {
            self._inner.token_to_id(self._aliases[t.content]): n for n, t in self._special.items()
        }
        longest_first = sorted(self._aliases, key=len, reverse=True)
        self._spellings = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # Each up to its first sign. Mere letters are no opening: a template must still look up a role.
        openings = {re.sub(r"(?s)([\W_]).*", r"\1", text) for text in self._aliases}
        self._openings = re.compile("|".join(map(re.escape, openings)) or "(?!)")

    def encode(self, text: str, limit: int | None, add_start: bool = True) -> list[int]:
        """A text that is far past `limit` tokens is refused by its beginning alone."""
        if not self._inner.encode_special_tokens:  # A pickle loses it.
            self._inner.encode_special_tokens = True
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode: {error}") from None
        head = text[: limit and limit * _SAMPLED_CHARACTERS]
        if limit and len(head) < len(text) and len(self._inner.encode(head)) > 2 * limit:
            raise InputError(f"the prompt is over twice the model's context length of {limit} tokens.")
        encoding, tokens = self._inner.encode(text, add_special_tokens=add_start), []
        for token, is_added in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            if token in self._special and not is_added and token != self._unknown:
                # Some vocabularies also have it as an ordinary word.
                letters = self._special[token].content
                tokens += [piece.id for letter in letters for piece in self._inner.model.tokenize(letter)]
            else:
                tokens.append(self._meanings.get(token, token))
        return tokens

    def encode_chat(
        self, source: str | None, messages: Sequence[Mapping[str, Any]], limit: int | None
    ) -> list[int]:
        if source is None:
            raise InputError("this model has no chat template, so its prompt must be a string.")
        variables = {**self._named, "add_generation_prompt": True}
        try:
            written = json.dumps([source, variables, messages], default=_as_dict)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"messages must hold only what JSON can: {error}") from None
        stand_ins = self._stand_ins(written)
        try:
            wary, plain = (
                json.dumps(
                    [source, {**variables, "messages": self._shield(messages, stand_ins, starts)}, stand_ins]
                )
                for starts in (self._openings, self._spellings)
            )
        except RecursionError:
            raise InputError("the messages are nested too deeply.") from None
        try:
            text = template.render(wary)
        except ModelError as error:
            _blame_a_content(messages, error)
            raise
        if plain != wary:  # An opening that becomes no special token is ordinary text to the template.
            other = template.render(plain)
            text = other if self._spellings.findall(other) == self._spellings.findall(text) else text
        text = self._spellings.sub(lambda found: self._aliases[found[0]], text)
        for letter, stand_in in stand_ins.items():  # A template may have escaped it for JSON.
            text = text.replace(stand_in, letter).replace(
                json.dumps(stand_in)[1:-1], json.dumps(letter)[1:-1]
            )
        return self.encode(text, limit, add_start=False)

    def _stand_ins(self, request: str) -> dict[str, str]:
        """For the first character of each special token, one that this JSON does not have."""
        taken = set(re.findall(r"\\u(\w{4})", request + json.dumps([*self._aliases])))
        free = (chr(code) for code in _STAND_INS if f"{code:04x}" not in taken)
        letters = {spelling[0] for spelling in self._aliases}
        stand_ins = dict(zip(letters, free, strict=False))
        if len(stand_ins) < len(letters):
            raise InputError("the messages have too many different characters to keep special tokens out.")
        return stand_ins

    def _shield(self, value: Any, stand_ins: Mapping[str, str], starts: re.Pattern[str]) -> Any:
        """Breaks each spelling of a special token, or each opening that a template could complete to one.

        One character takes the place of one, so that a template can measure and cut the text.
        """
        if isinstance(value, Mapping):
            return {
                self._shield(key, stand_ins, starts): self._shield(item, stand_ins, starts)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._shield(item, stand_ins, starts) for item in value]
        if not isinstance(value, str):
            return value
        return re.sub(f"(?s)(?={starts.pattern}).", lambda found: stand_ins[found[0]], value)

    def special_tokens_in(self, spellings: Sequence[str]) -> set[int]:
        return {number for number, token in self._special.items() if token.content in spellings}

    def is_text(self, token: int) -> bool:
        """A model may have more logits than the tokenizer has tokens."""
        return token < self.size and token not in self._special

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._inner.decode(tokens))


class TextStream:
    """Holds back a character until its last byte, and whatever may be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int], stop_strings: Sequence[str]) -> None:
        self._tokenizer, self._stop_strings = tokenizer, stop_strings
        # Whether a token starts with a space depends on what is before it.
        self._context = list(filter(tokenizer.is_text, context))
        self._pending: list[int] = []
        self._held = ""
        self.is_stopped = False

    def add(self, token: int | None, is_last: bool) -> str:
        """The text that can now be shown."""
        if token is not None and self._tokenizer.is_text(token):
            self._pending.append(token)
        before = self._tokenizer.decode(self._context)
        after = self._tokenizer.decode(self._context + self._pending)
        if before.endswith(_BROKEN):  # A prompt of token ids may end within a character.
            before = os.path.commonprefix([before, after])  # noqa: RUF071  (these are no paths)
        # Byte fallback spoils a whole run of bytes for one that is cut short.
        if not after.startswith(before):
            before, after = "", self._tokenizer.decode(self._pending)
        fresh, is_whole = after[len(before) :], is_last or not after.endswith(_BROKEN)
        text = self._held + (fresh if is_whole else fresh.rstrip(_BROKEN))
        if stops := [at for stop in self._stop_strings if (at := text.find(stop)) >= 0]:
            self.is_stopped = True
            return text[: min(stops)]
        if not is_whole or not (self._pending or is_last):
            return ""
        self._context, self._pending = self._pending, []
        shown = len(text)
        for stop in () if is_last else self._stop_strings:
            starts = range(max(len(text) - len(stop), 0), shown)
            shown = next((at for at in starts if stop.startswith(text[at:])), shown)
        self._held = text[shown:]
        return text[:shown]


def _blame_a_content(messages: Sequence[Mapping[str, Any]], error: ModelError) -> None:
    """Some templates read a content in parts. Most join it to a string."""
    for index, message in enumerate(messages):
        if "TypeError" in str(error) and not isinstance(content := message.get("content"), str | None):
            raise InputError(
                f"the content of messages[{index}] is a {type(content).__name__}, and {error}. "
                "Give it as a string."
            ) from None


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"got {type(value).__name__}")
    return dict(value)


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _chat_template(folder: Folder, settings: Mapping[str, Any]) -> str | None:
    found: Any = folder.text("chat_template.jinja") or settings.get("chat_template")
    found = found or folder.settings("chat_template.json").get("chat_template")
    if isinstance(found, list):
        defaults = (each for each in found if isinstance(each, dict) and each.get("name") == "default")
        found = next(defaults, {}).get("template")
    return found if isinstance(found, str) else None
