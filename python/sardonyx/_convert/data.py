"""The user's data: checked, run through the source, and divided between choosing and checking."""

import contextlib
import copy
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sardonyx._convert import graphs
from sardonyx._core import Tensor
from sardonyx._errors import Error, InputError
from sardonyx._model import Model
from sardonyx._read.sources import OpenModel
from sardonyx._read.types import ValueInfo
from sardonyx.testing._verify.graph import Graph
from sardonyx.testing._verify.parts import Join, join_behind

Feeds = Mapping[str, Any]

MAX_FEEDS = 10_000  # A generator may have no end.
PARTS = 4  # Two calibrate, one chooses, and one checks.


@dataclass(frozen=True, eq=False)
class Sample:
    feeds: Feeds
    outputs: Mapping[str, Any]  # The source's.
    joins: Mapping[str, Join]  # By output.
    shapes: Mapping[str, Sequence[int]]  # Of the values that it joins into its outputs.

    def parts(self, name: str, array: Any) -> list[Any]:
        """Of an array that stands for this output. A shape that is drawn differs from run to run."""
        if name not in self.joins or self.shapes[name] != array.shape:
            return []
        return list(self.joins[name].parts(array, self.shapes.__getitem__))


@dataclass(frozen=True)
class Split:
    """The first two are the same if there are only two samples, and all three if there is only one."""

    calibration: Sequence[Sample]
    selection: Sequence[Sample]
    check: Sequence[Sample]


def collect(data: Iterable[Feeds] | Feeds) -> list[Feeds]:
    if isinstance(data, str | bytes | np.ndarray) or not isinstance(data, Iterable):
        raise InputError(
            f"data must be an iterable of feeds, such as [{{'x': array}}, ...], got {type(data).__name__}."
        )
    collected: list[Feeds] = []
    for index, feeds in enumerate(
        itertools.islice([data] if isinstance(data, Mapping) else data, MAX_FEEDS + 1)
    ):
        if not isinstance(feeds, Mapping):
            raise InputError(f"data[{index}] must map input names to arrays, got {type(feeds).__name__}.")
        # A loader may fill the same buffer again.
        collected.append({name: _copied(value) for name, value in feeds.items()})
    if not 0 < len(collected) <= MAX_FEEDS:
        got = "more" if collected else "none. To convert without data, leave it out"
        raise InputError(f"data must hold from 1 to {MAX_FEEDS} feeds, got {got}.")
    return collected


def _copied(value: Any) -> Any:
    with contextlib.suppress(TypeError, RuntimeError):  # Such as PyTorch's tensors that have a gradient.
        return copy.deepcopy(value)
    return value


class Sampler:
    """Runs the source on the data."""

    def __init__(self, source: Model) -> None:
        self.source, graph = source, Graph(source._skeleton)
        self._joins = {name: join for name in graph.outputs if (join := join_behind(graph, name))}
        self._joined = sorted({value for join in self._joins.values() for value in join.values()})
        self._shapes = _giving_shapes(source, self._joined) if self._joined else None

    def sample(self, feeds: Feeds, index: int) -> Sample:
        try:
            outputs = self.source.run(feeds)
            shapes = self._shapes.run(feeds).values() if self._shapes else []
        except Error as error:
            raise InputError(f"data[{index}]: {error}") from None
        _require_finite(feeds, outputs, index)
        by_name = {name: tuple(shape.tolist()) for name, shape in zip(self._joined, shapes, strict=True)}
        return Sample(feeds, outputs, self._joins, by_name)


def _giving_shapes(source: Model, values: Sequence[str]) -> Model:
    """It computes only what sizes depend on. Asking the source for inner values changes what it fuses."""
    skeleton = graphs.copy_of(source._skeleton)
    names = graphs.Names(skeleton.graph)
    skeleton.graph.ClearField("output")
    for value in values:
        shape = skeleton.graph.output.add(name=names.fresh(f"{value}_shape"))
        skeleton.graph.node.add(op_type="Shape", input=[value], output=[shape.name])
    return Model(OpenModel(skeleton), source._weights, source._options)


def _require_finite(feeds: Feeds, outputs: Mapping[str, Any], index: int) -> None:
    has_nan = any(np.isnan(x).any() for x in arrays_in([*outputs.values()]) if is_float(x))
    for name, value in feeds.items():
        for x in filter(is_float, arrays_in(value)):
            # A mask may hold minus infinity, where the model expects that.
            if not np.all(np.isfinite(x) if has_nan else x.astype(np.float64) < np.inf):
                raise InputError(f"data[{index}]: input {name!r} must be finite, but holds NaN or infinity.")


def split(sampler: Sampler, samples: Sequence[Sample]) -> Split:
    """The parts take turns, since data is often sorted."""
    if not any(x.size for sample in samples for x in arrays_in([*sample.outputs.values()])):
        raise InputError("the source's outputs are empty for all of the data, so no error can be measured.")
    if len(samples) == 1:
        with contextlib.suppress(InputError):  # The first axis may be no batch after all.
            pieces = batches(sampler.source.inputs, samples[0].feeds, PARTS)
            samples = [sampler.sample(feeds, 0) for feeds in pieces] or samples
    check, selection = samples[1::PARTS], samples[2::PARTS]
    calibration = [sample for index, sample in enumerate(samples) if index % PARTS in (0, 3)]
    return Split(calibration, selection or calibration, check or calibration)


def batches(declared: Sequence[ValueInfo], feeds: Feeds, count: int) -> list[Feeds]:
    """Up to `count` pieces along the first axis. None unless it is dynamic, and equal, in every input.

    An input that is a single number goes whole into each piece.
    """
    dynamic = {value.name for value in declared if value.shape and not isinstance(value.shape[0], int)}
    shared = {name: value for name, value in feeds.items() if name not in dynamic}
    feeds = {name: value for name, value in feeds.items() if name in dynamic}
    lengths = {np.shape(value)[:1] if hasattr(value, "shape") else () for value in feeds.values()}
    are_single = all(x.size == 1 for value in shared.values() for x in arrays_in(value))
    if not are_single or len(lengths) != 1 or lengths & {(), (0,)}:
        return []
    length = np.shape(next(iter(feeds.values())))[0]
    count = min(count, length)
    bounds = [length * index // count for index in range(count + 1)]
    return [
        shared | {name: arrays_in(value)[0][start:stop] for name, value in feeds.items()}
        for start, stop in itertools.pairwise(bounds)
    ]


def arrays_in(value: Any) -> list[Any]:
    """Those of a tensor, a sequence, a map or an optional."""
    if isinstance(value, dict):
        return [np.asarray([value[key] for key in sorted(value)])]
    if isinstance(value, list | tuple) and not all(np.isscalar(item) for item in value):
        return [array for item in value for array in arrays_in(item)]
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        return [Tensor(value).numpy()]
    return [] if value is None else [np.asarray(value)]


def is_float(array: Any) -> bool:
    return "float" in array.dtype.name
