"""Runs a decoder on tokens, and keeps its key/value cache. The rows of a run are never padded."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sardonyx._errors import Error, UnsupportedError
from sardonyx._generate.config import Config
from sardonyx._generate.folder import HOW_TO_EXPORT
from sardonyx._generate.graph_facts import rope_switch, sliding_windows
from sardonyx._graphs import nodes_in
from sardonyx._model import Model
from sardonyx._read.types import ValueInfo

# Enough rows for a product to be bound by arithmetic, and few enough for a small working memory.
_CHUNK = 512
# A step reads the weights once for all its rows. Past this many it gains little, and each has a cache.
_MOST_ROWS = 16
_KNOWN_INPUTS = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "cache_position",
    "use_cache_branch",
    "num_logits_to_keep",
    "logits_to_keep",
)


@dataclass(frozen=True)
class Cache:
    """It never changes, so an interrupted run spoils nothing."""

    tensors: Mapping[str, Any]  # By the name of their input.
    tokens: NDArray[np.int64]  # [rows, length]

    @property
    def length(self) -> int:
        return int(self.tokens.shape[1])


@dataclass(frozen=True)
class _Part:
    """One tensor of the cache."""

    empty: NDArray[Any]
    batch_axis: int
    token_axis: int | None  # A recurrent or convolutional state has none, and nor has a sliding window.


class Decoder:
    def __init__(self, model: Model, starter: Model | None, config: Config) -> None:
        self._model, self._starter = model, starter or model
        inputs, outputs = {value.name: value for value in model.inputs}, [v.name for v in model.outputs]
        presents = {name: present for name in inputs if (present := _present_of(name, outputs))}
        unknown = [name for name in inputs if name not in (*presents, *_KNOWN_INPUTS)]
        extents = (inputs["input_ids"].shape or (None, None)) if "input_ids" in inputs else ()
        if unknown or len(extents) != 2 or "logits" not in outputs:
            raise UnsupportedError(
                "expected a decoder from input_ids[batch, tokens] to logits, got a model that takes "
                f"{(unknown or [*inputs])[:4]} and gives {outputs[:4]}. Run it with sardonyx.load."
            )
        if not presents:
            raise UnsupportedError(f"this decoder has no key/value cache. Export it with: {HOW_TO_EXPORT}")
        graph = model._skeleton.graph
        windows = sliding_windows(graph)
        self._parts = {name: _part(inputs[name], config, windows.get(name, 0)) for name in presents}
        self._presents = list(presents.values())
        self._short_rope_length = config.short_rope_length or rope_switch(graph) or -1
        self._plain_inputs = {
            each: [value for value in each.inputs if value.name not in presents]
            for each in (self._starter, model)
        }
        empties = {name: part.empty for name, part in self._parts.items()}
        self.empty = Cache(empties, np.zeros((1, 0), np.int64))
        rows, tokens = extents
        self._starts_with_one = tokens == 1 and starter is None
        self._has_own_start = starter is not None or "use_cache_branch" in inputs or tokens == 1
        # That operator takes one range over all rows and tokens, so each affects the others' rounding.
        self.mixes_tokens = "DynamicQuantizeLinear" in (node.op_type for node in nodes_in(graph))
        self.most_rows = 1 if rows == 1 or self.mixes_tokens else _MOST_ROWS

    def step(self, cache: Cache, tokens: Sequence[int]) -> tuple[NDArray[np.float32], Cache]:
        """Takes one token for each row, and gives each row's logits."""
        outputs, cache = self._run(cache, np.array(tokens)[:, None], "logits")
        return _last_logits(outputs), cache

    def read(self, cache: Cache, tokens: Sequence[int]) -> Iterator[Cache]:
        """Reads the tokens past the cache's length, a chunk at a time. No logits are computed."""
        while (done := cache.length) < len(tokens):
            end = done + _CHUNK
            if (done or len(tokens) > end or self._starts_with_one) and not self.continues_in_chunks:
                end = done + 1 if done or self._starts_with_one else len(tokens)
            elif done <= self._short_rope_length < len(tokens):
                end = self._short_rope_length + 1
            _, cache = self._run(cache, np.array([tokens[done:end]]))
            yield cache

    @functools.cached_property
    def continues_in_chunks(self) -> bool:
        """A graph for the later steps may have been traced with one token, and so without a causal mask."""
        if not self._has_own_start:
            return True
        try:
            _, start = self.step(self.empty, [0])
            logits, cache = self.step(start, [1])
            for token in (2, 3, 4):
                logits, cache = self.step(cache, [token])
            at_once = _last_logits(self._run(start, np.array([[1, 2, 3, 4]]), "logits")[0])
        except Error:
            return False
        return bool(np.linalg.norm(at_once - logits) <= 1e-4 * np.linalg.norm(logits))

    def shorten(self, cache: Cache, length: int) -> Cache:
        """The first tokens, or none if the cache does not hold each of them apart."""
        if length == cache.length:
            return cache
        if length == 0 or length <= self._short_rope_length < cache.length:
            return self.empty
        tensors = {}
        for name, part in self._parts.items():
            tensor, axis = cache.tensors[name], part.token_axis
            if axis is None or tensor.shape[axis] != cache.length:
                return self.empty
            tensors[name] = np.asarray(tensor)[(slice(None),) * axis + (slice(length),)]
        return Cache(tensors, cache.tokens[:, :length])

    def join(self, caches: Sequence[Cache]) -> Cache:
        """The rows of caches that are equally long."""
        if len(caches) == 1:
            return caches[0]
        tensors = {
            name: np.concatenate([np.asarray(cache.tensors[name]) for cache in caches], part.batch_axis)
            for name, part in self._parts.items()
        }
        return Cache(tensors, np.concatenate([cache.tokens for cache in caches]))

    def select(self, cache: Cache, rows: Sequence[int]) -> Cache:
        tensors = {}
        for name, part in self._parts.items():
            # Some exports fold the heads into the batch axis.
            by_row = np.split(np.asarray(cache.tensors[name]), len(cache.tokens), part.batch_axis)
            tensors[name] = np.concatenate([by_row[row] for row in rows], part.batch_axis)
        return Cache(tensors, cache.tokens[list(rows)])

    def _run(self, cache: Cache, ids: NDArray[Any], *wanted: str) -> tuple[dict[str, Any], Cache]:
        tokens = np.concatenate([cache.tokens, ids], axis=1)
        if cache.length <= self._short_rope_length < tokens.shape[1]:  # The cached keys no longer hold.
            cache, ids = self.join([self.empty] * len(ids)), tokens
        model = self._model if cache.length else self._starter
        feeds = dict(cache.tensors) if model is self._model else {}
        for value in self._plain_inputs[model]:
            dtype = value.dtype.numpy if value.dtype else np.int64
            feeds[value.name] = np.asarray(_feed(value, ids, cache.length), dtype)
        outputs = model.run(feeds, [*wanted, *self._presents], as_tensors=True)
        return outputs, Cache(dict(zip(self._parts, map(outputs.get, self._presents), strict=True)), tokens)


def _last_logits(outputs: Mapping[str, Any]) -> NDArray[np.float32]:
    logits = outputs["logits"].numpy()
    return np.asarray(logits[:, -1] if logits.ndim == 3 else logits, np.float32)


def _feed(value: ValueInfo, ids: NDArray[Any], past: int) -> Any:
    (rows, count), shape = ids.shape, value.shape
    match value.name:
        case "input_ids":
            return ids
        case "attention_mask":
            return np.ones((rows, past + count), np.int64)
        case "position_ids":  # A third axis, in front, is for the positions in an image.
            planes = [dim if isinstance(dim, int) else 1 for dim in (shape or ())[:-2]]
            return np.tile(np.arange(past, past + count), (*planes, rows, 1))
        case "cache_position":
            return np.arange(past, past + count)
        case "use_cache_branch":
            return np.full(() if shape == () else 1, past > 0)
    return np.ones(1 if shape else (), np.int64)


def _present_of(name: str, outputs: Sequence[str]) -> str | None:
    candidates = (name.replace(prefix, "present", 1) for prefix in ("past_key_values", "past"))
    return next((present for present in candidates if present != name and present in outputs), None)


def _part(value: ValueInfo, config: Config, window: int = 0) -> _Part:
    """Exporters agree on [batch, heads, tokens, head size], but for a few who name their axes."""
    shape = list((None,) * 4 if value.shape is None else value.shape)
    free = [axis for axis, dim in enumerate(shape) if not isinstance(dim, int)]

    def named(pattern: str, usual: int) -> int | None:
        found = [axis for axis in free if re.search(pattern, str(shape[axis]), re.IGNORECASE)]
        return found[0] if found else usual if usual in free else None

    batch_axis, token_axis = named("batch", 0), named("seq|len|token", len(shape) - 2)
    if token_axis is None and not re.search("conv|recurrent|ssm", value.name):
        raise UnsupportedError(f"expected a cache whose length can vary, got {value}.")
    sizes = {len(shape) - 3: config.cache_heads, len(shape) - 1: config.head_size, token_axis: window}
    if batch_axis is not None:
        sizes[batch_axis] = config.cache_heads if "head" in str(shape[batch_axis]) else 1
    extents: list[Any] = [sizes.get(axis) if axis in free else dim for axis, dim in enumerate(shape)]
    if value.dtype is None or None in extents:
        raise UnsupportedError(f"neither the model nor its config.json gives all the sizes of {value}.")
    return _Part(np.zeros(extents, value.dtype.numpy), batch_axis or 0, None if window else token_axis)
