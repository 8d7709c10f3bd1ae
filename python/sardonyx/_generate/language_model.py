"""`LanguageModel`: takes prompts, schedules their steps, and remembers the last cache."""

import collections
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from sardonyx._errors import InputError
from sardonyx._generate.config import Config
from sardonyx._generate.decoder import Cache, Decoder
from sardonyx._generate.folder import Folder
from sardonyx._generate.sampling import Options, Sampling
from sardonyx._generate.tokenizer import TextStream, Tokenizer
from sardonyx._model import Model, load

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | NDArray[np.integer[Any]]

# For a model that states no context length, and might never end.
_DEFAULT_MAX_TOKENS = 2048
# A step costs about as much as this many tokens of a chunk.
_STEP_COST = 8


class _Reply:
    """A prompt, and the tokens that have been chosen after it."""

    def __init__(
        self, tokens: list[int], limit: int, ends: set[int], sampling: Sampling, text: TextStream
    ) -> None:
        self.tokens, self.pieces, self.is_done = tokens, list[str](), len(tokens) >= limit
        self.has_ended = False  # By an end token or a stop string.
        self._limit, self._ends, self._sampling, self._text = limit, ends, sampling, text
        self._generator = np.random.default_rng(sampling.seed)

    def extend(self, logits: NDArray[Any]) -> str:
        token = self._sampling.choose(logits, self.tokens, self._generator)
        self.tokens.append(token)
        is_end = token in self._ends
        is_last = is_end or len(self.tokens) >= self._limit
        self.pieces.append(self._text.add(None if is_end else token, is_last))
        self.has_ended = is_end or self._text.is_stopped
        self.is_done = is_last or self.has_ended
        return self.pieces[-1]


class LanguageModel:
    """A decoder with a key/value cache, with its tokenizer and its chat template.

    source: a folder or "hf://organization/repository", as optimum, transformers.js or the genai builder
        write them, or an .onnx file in one.
    file: which of several ONNX files to run, such as "model_q4.onnx".
    options: those of `load`.
    """

    __module__ = "sardonyx"

    model: Model
    context_length: int | None
    """The most tokens that a prompt and its reply may have together, if the folder says."""
    end_tokens: set[int]
    """The tokens that end a reply."""
    chat_template: str | None

    def __init__(self, source: str | os.PathLike[str], file: str | None = None, **options: Any) -> None:
        folder = Folder(source, file, options.pop("revision", None))
        self._tokenizer, self._config = Tokenizer(folder), Config(folder)
        self.model = load(folder.address(folder.decoder), **options)
        starter = load(folder.address(folder.starter), **options) if folder.starter else None
        self._decoder = Decoder(self.model, starter, self._config)
        self.context_length, self.chat_template = self._config.context_length, self._tokenizer.chat_template
        self._turn_ends = set() if self._tokenizer.end is None else {self._tokenizer.end}
        self.end_tokens = self._config.end_tokens or set(self._turn_ends)
        # The last cache of one row, and the length of its prompt. Threads only ever replace the pair whole.
        self._recent = self._decoder.empty, 0

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> str:
        """The text that follows a string or a list of token ids, or the answer to a list of messages.

        max_tokens: the most to generate. By default the folder's limit, or what the context has room for.
        temperature: 0 takes the likeliest token.
        top_k, top_p: sample among this many tokens (0 for all), and the fewest that have this probability.
        repetition_penalty: above 1, makes the tokens of the prompt and the reply less likely.
        stop: a string, or several. The text ends before the first that comes.
        seed: makes sampling repeatable.
        """
        return self.generate_batch([prompt], **options)[0]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Iterator[str]:
        """As `generate`, but gives the text in pieces as it comes. Stop iterating to stop it."""
        sampling = self._sampling(options)
        return self._pieces([self._reply(prompt, sampling)], options.get("max_tokens"))

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[str]:
        """What `generate` gives for each prompt. They share steps while they are equally long."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise InputError(f"expected a list of prompts, got {prompts!r:.80}.")
        sampling = self._sampling(options)
        replies = [self._reply(prompt, sampling) for prompt in prompts]
        collections.deque(self._pieces(replies, options.get("max_tokens")), maxlen=0)
        return ["".join(reply.pieces) for reply in replies]

    def __repr__(self) -> str:
        return f"<sardonyx.LanguageModel on {self.model.target}, with a context of {self.context_length}>"

    def _sampling(self, options: Options) -> Sampling:
        sampling = self._config.sampling.updated(options)
        asks_to_sample = any(options.get(name) is not None for name in ("temperature", "top_k", "top_p"))
        return sampling if self._config.samples or asks_to_sample else sampling.updated({"temperature": 0})

    def _reply(self, prompt: Any, sampling: Sampling) -> _Reply:
        tokenizer, context, is_chat = self._tokenizer, self.context_length, False
        prompt = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        items = prompt if isinstance(prompt, list | tuple) else []
        if isinstance(prompt, str):
            tokens = tokenizer.encode(prompt, context) or (
                [] if tokenizer.start is None else [tokenizer.start]
            )
        elif items and all(isinstance(item, Integral) and 0 <= int(item) < tokenizer.size for item in items):
            tokens = [int(item) for item in items]
        elif items and all(map(_is_message, items)):
            tokens, is_chat = tokenizer.encode_chat(self.chat_template, items, context), True
        else:
            raise InputError(
                'a prompt must be a string, a list of messages such as {"role": "user", "content": "Hi"}, '
                f"or a list of token ids below {tokenizer.size}, got {prompt!r:.80}."
            )
        if not tokens:
            raise InputError("the prompt is empty, and the model has no token to start with.")

        if sampling.max_tokens is not None:
            limit = len(tokens) + int(sampling.max_tokens)
        elif self._config.max_length and self._config.max_length > len(tokens):
            limit = self._config.max_length
        else:
            limit = len(tokens) + _DEFAULT_MAX_TOKENS if context is None else context
        if context is not None:
            if len(tokens) >= context:
                raise InputError(
                    f"the prompt has {len(tokens)} tokens, and the model's context length is {context}: "
                    "there is no room for a reply."
                )
            limit = min(limit, context)
        if not isinstance(self.end_tokens, Iterable):
            raise InputError(f"end_tokens must be a set of token ids, got {self.end_tokens!r}.")
        ends = {*self.end_tokens, *(self._turn_ends if is_chat else ())}
        ends |= tokenizer.special_tokens_in(sampling.stop_strings)  # They never show in the text.
        text = TextStream(tokenizer, [] if is_chat else tokens, sampling.stop_strings)
        return _Reply(tokens, limit, ends, sampling, text)

    def _pieces(self, replies: Sequence[_Reply], asked_for: int | None) -> Iterator[str]:
        """Padding means something else to each exporter, and nothing to some. So the shortest prompt starts,
        and each other one joins it when they are equally long."""
        decoder, waiting = self._decoder, collections.defaultdict[int, list[_Reply]](list)
        for reply in replies:
            if not reply.is_done:
                waiting[len(reply.tokens)].append(reply)
        rows: list[_Reply] = []
        cache = decoder.empty
        while rows or waiting:
            length, caches = (len(rows[0].tokens), [cache]) if rows else (min(waiting), [])
            while length in waiting and len(rows) < decoder.most_rows:
                rows.append(waiting[length].pop(0))
                caches.append(self._read(rows[-1].tokens))
                if not waiting[length]:
                    del waiting[length]
            logits, cache = decoder.step(decoder.join(caches), [row.tokens[-1] for row in rows])
            if len(rows) == 1:
                self._recent = cache, length - len(rows[0].pieces)
            yield from filter(None, [row.extend(own) for row, own in zip(rows, logits, strict=True)])
            going_on = [index for index, row in enumerate(rows) if not row.is_done]
            if 0 < len(going_on) < len(rows):
                cache = decoder.select(cache, going_on)
            rows = [rows[index] for index in going_on]

        if any(not reply.has_ended and len(reply.pieces) < (asked_for or 0) for reply in replies):
            error = InputError(
                f"the prompt and the reply have filled the model's context length of {self.context_length} "
                f"tokens, short of max_tokens={asked_for}."
            )
            vars(error)["texts"] = ["".join(reply.pieces) for reply in replies]
            raise error

    def _read(self, prompt: Sequence[int]) -> Cache:
        """The cache of all but the last token, whose step gives the only logits that are needed."""
        decoder, tokens, (recent, asked) = self._decoder, prompt[:-1], self._recent
        most = min(recent.length, len(tokens))
        shared = int(np.append(recent.tokens[0, :most] != tokens[:most], True).argmax())
        if decoder.mixes_tokens and shared < asked:
            shared = 0  # Where chunks end changes the rounding, and another conversation must not do that.
        if shared and (len(tokens) - shared) * _STEP_COST > len(tokens) and not decoder.continues_in_chunks:
            shared = 0
        cache = decoder.shorten(recent, shared)
        for longer in decoder.read(cache, tokens):
            cache, self._recent = longer, (longer, len(prompt))
        return cache


def _is_message(item: Any) -> bool:
    """A template writes a missing content as nothing. Only a call of a tool may have none."""
    if not isinstance(item, Mapping) or not isinstance(item.get("role"), str):
        return False
    return item.get("content") is not None or "tool_calls" in item
