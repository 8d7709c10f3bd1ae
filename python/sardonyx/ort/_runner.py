"""The model behind an InferenceSession, and what each of its runs needs."""

import contextlib
import copy
import functools
import operator
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
import onnx

from sardonyx import _core
from sardonyx._dtypes import DType
from sardonyx._errors import Error, InputError, TargetError
from sardonyx._foreign import refuse_masked
from sardonyx._model import Model
from sardonyx._read.sources import OpenModel, Source
from sardonyx._read.types import ValueInfo
from sardonyx.ort._caches import Pair, SharedCaches
from sardonyx.ort._loading import load_model
from sardonyx.ort._metadata import inferred_outputs
from sardonyx.ort._options import RunOptions, SessionOptions
from sardonyx.ort._profiler import Profiler
from sardonyx.ort._providers import CUDA, warn_unavailable
from sardonyx.ort._values import OrtValue

_seed: int | None = None


def set_seed(seed: int) -> None:
    """Makes the random operators of later sessions repeat their draws, run for run."""
    global _seed
    _seed = operator.index(seed)


def _stop_if_asked(options: RunOptions) -> None:
    if options.terminate:
        raise Error("Exiting due to terminate flag being set to true.")


def _has_axes(feed: object) -> bool:
    return isinstance(feed, list) or bool(getattr(feed, "shape", ()))


def _as_text(feed: object) -> object:
    """ONNX Runtime calls `str` on each object, such as the numbers and NaNs in a column from pandas."""
    if not (isinstance(feed, np.ndarray) and feed.dtype == object) or {*map(type, feed.flat)} <= {str, bytes}:
        return feed
    refuse_masked(feed)
    texts = [item if isinstance(item, bytes) else str(item) for item in feed.flat]
    return np.array(texts, object).reshape(feed.shape)


class Runner:
    def __init__(
        self,
        source: Source,
        options: SessionOptions,
        choices: Sequence[Mapping[str, Any]],
        reads_config: bool,
    ) -> None:
        start_ns = time.time_ns()
        self.model, self.options = load_model(source, options, _first_usable(choices), reads_config)
        self._all_outputs = [value.name for value in self.model.outputs]
        self._known_outputs = set(self._all_outputs)
        self._defaults = {value.name for value in self.model.overridable_inputs}
        inputs = [*self.model.inputs, *self.model.overridable_inputs]
        self._strings = [value.name for value in inputs if value.dtype is DType.string]
        self._scalars = [value.name for value in inputs if value.shape == () and "<" not in value.type]
        self._seed, self._runs = _seed, 0
        self._profiler = (
            Profiler(self.options.profile_file_prefix, start_ns) if self.options.enable_profiling else None
        )
        self.profile_start_ns = start_ns if self._profiler else 0
        # A profile that nobody ends is written when the session goes.
        self._write_profile = weakref.finalize(self, self._profiler.write) if self._profiler else None

    def move(self, choices: Sequence[Mapping[str, Any]]) -> None:
        options = {**self.model._options, **_first_usable(choices)}
        if options != self.model._options:
            self._reload(self.model._skeleton, options)

    @functools.cached_property
    def outputs(self) -> list[ValueInfo]:
        return inferred_outputs(self.model)

    def _allow_any_rank(self) -> None:
        """To ONNX Runtime an input that is declared as a scalar has any shape, and files rely on it."""
        _ = self.outputs  # They follow from the inputs as declared.
        skeleton = copy.deepcopy(self.model._skeleton)
        for value in skeleton.graph.input:
            if value.name in self._scalars:
                value.type.tensor_type.ClearField("shape")
        self._reload(skeleton, self.model._options)
        self._scalars = []

    def _reload(self, skeleton: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self.model = Model(OpenModel(skeleton), self.model._weights, options)
        vars(self).pop("_caches", None)

    @functools.cached_property
    def _caches(self) -> SharedCaches:
        return SharedCaches(self.model)

    def run(
        self,
        names: Iterable[str] | None,
        given: Mapping[str, Any],
        options: RunOptions | None,
        as_tensors: bool = False,
        shared: Set[Pair] = frozenset(),
    ) -> list[Any]:
        """`shared` has the inputs and outputs that are bound to the same memory."""
        names = [] if names is None else [*names]
        for name in names:
            if name not in self._known_outputs:
                raise InputError(f"Invalid output name: {name!r}. The outputs are {self._all_outputs}.")
        feeds = {
            name: feed._value if isinstance(feed, OrtValue) else feed
            for name, feed in given.items()
            if feed is not None or name not in self._defaults
        }
        for name in self._strings:
            if name in feeds:
                feeds[name] = _as_text(feeds[name])
        if self._scalars and any(_has_axes(feeds.get(name)) for name in self._scalars):
            self._allow_any_rank()
        model = self.model
        if shared:
            model, overwritten = self._caches.model_for(shared)
            feeds |= {name: _core.donated(feeds[name]) for name in overwritten}
        if options is None and self._seed is None and self._profiler is None:
            results = model._run(feeds, names or None, as_tensors)
        else:
            results = self._run_with(model, feeds, names or None, options, as_tensors)
        return [results[name] for name in names or self._all_outputs]

    def _run_with(
        self,
        model: Model,
        feeds: Mapping[str, Any],
        names: Sequence[str] | None,
        options: RunOptions | None,
        as_tensors: bool,
    ) -> dict[str, Any]:
        watch = None if options is None else functools.partial(_stop_if_asked, options)
        if watch:
            watch()
        self._runs += 1
        seed = None if self._seed is None else (self._seed ^ self._runs << 40) % 2**64
        profiler = self._profiler
        with profiler.recording() if profiler else contextlib.nullcontext() as kernels:
            results = model._session.run_with(feeds, names, as_tensors, watch, seed, kernels)
        if options and options._entries.get("memory.enable_memory_arena_shrinkage"):
            model.trim()
        return results

    def end_profiling(self) -> str:
        profiler, self._profiler = self._profiler, None
        if not (profiler and self._write_profile):
            return ""
        self._write_profile()
        return profiler.path


def _first_usable(choices: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """The last is taken on trust, so that loading raises if it cannot be used."""
    for choice in choices[:-1]:
        try:
            _core.Tensor(0, target=choice["target"])
        except TargetError as error:
            warn_unavailable(CUDA, str(error))
        else:
            return choice
    return choices[-1]
