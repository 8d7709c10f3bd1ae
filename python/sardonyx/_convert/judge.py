"""How far a converted model's outputs are from the source's."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sardonyx._convert.data import Sample, arrays_in, is_float
from sardonyx._errors import InputError, ModelError
from sardonyx._model import Model
from sardonyx.testing._verify.measure import MASK_MAGNITUDE, MILD_MASK

Metric = Callable[[Mapping[str, Any], Mapping[str, Any]], Any]

# A mild mask, such as -1e4 or -1e9, is known by lying this many times further out than the other elements.
_MILD_MASK_RATIO = 100
_CHUNK = 1 << 16  # Its float64 copies stay in the cache.


@dataclass(frozen=True)
class Errors:
    error: float  # What the tolerance bounds: the user's metric, or else `distance`.
    doubt: float  # Its standard error, from the spread between the samples.
    distance: float  # The largest of `outputs`.
    outputs: dict[str, float]
    worst: Sample
    reshaped: Sequence[str] = ()  # The outputs whose shape changed for some sample.


def judge(model: Model, samples: Sequence[Sample], metric: Metric | None = None) -> Errors:
    """Each float output's relative L2 error over all samples, or without any, the share that differs."""
    floats = [
        name
        for name in samples[0].outputs
        if any(is_float(x) for s in samples for x in arrays_in(s.outputs[name]))
    ]
    names, power = floats or list(samples[0].outputs), 0.5 if floats else 1
    sums, changes = np.zeros((len(samples), len(names), 2)), np.zeros(len(samples))
    reshaped: set[str] = set()
    for index, sample in enumerate(samples):
        try:
            outputs = model.run(sample.feeds)
            for at, name in enumerate(names):
                got, want = arrays_in(outputs[name]), arrays_in(sample.outputs[name])
                if [array.shape for array in got] == [array.shape for array in want]:
                    sums[index, at] = _sums(got, want)
                else:
                    sums[index, at] = _unpaired_sums(got, want)
                    reshaped.add(name)
        except (InputError, ModelError):  # A rounded float may become an index or a size that is refused.
            sums[index] = math.inf
        if not np.isfinite(sums[index]).all():
            failed = {
                name: math.inf for name, pair in zip(names, sums[index], strict=True) if math.isinf(pair[0])
            }
            return Errors(math.inf, 0, math.inf, failed, sample)
        if metric:
            changes[index] = score(metric, sample, outputs) - score(metric, sample, sample.outputs)

    wrong, whole = sums[..., 0], sums[..., 1]
    means = np.where(whole.any(0), whole.mean(0), 1)  # An output of zeros is judged by its absolute error.
    ratios = wrong.mean(0) / means
    worst = int(ratios.argmax())
    error = distance = float(ratios[worst] ** power)
    spread = _standard_error((wrong - ratios * whole)[:, worst] / means[worst])
    doubt = (ratios[worst] + spread) ** power - distance
    if metric:
        error, doubt = (
            (abs(changes.mean()), _standard_error(changes)) if np.isfinite(changes).all() else (math.inf, 0)
        )
    by_name = dict(zip(names, (ratios**power).tolist(), strict=True))
    hardest = samples[int(wrong[:, worst].argmax())]
    return Errors(float(error), float(doubt), distance, by_name, hardest, sorted(reshaped))


def _standard_error(values: Any) -> float:
    return float(values.std(ddof=1) / math.sqrt(len(values))) if len(values) > 1 else 0


def score(metric: Metric, sample: Sample, outputs: Mapping[str, Any]) -> float:
    value = metric(copy.deepcopy(sample.outputs), copy.deepcopy(outputs))  # It may work in place.
    try:
        return float(value)
    except (TypeError, ValueError):
        raise InputError(f"metric must return one number, got {value!r:.100}.") from None


def _unpaired_sums(got: Sequence[Any], want: Sequence[Any]) -> tuple[float, float]:
    """Outputs of different shapes, such as a detector's boxes, count as wholly wrong."""
    ours, theirs = (_sums(arrays, arrays)[1] for arrays in (got, want))
    is_finite = [all(np.isfinite(x).all() for x in filter(is_float, arrays)) for arrays in (got, want)]
    return math.inf if is_finite == [False, True] else max(ours, theirs), theirs


def _sums(got: Sequence[Any], want: Sequence[Any]) -> Any:
    """The squared error, and what it is relative to."""
    sums = np.zeros(2)
    for ours, theirs in zip(map(np.ravel, got), map(np.ravel, want), strict=True):
        if not is_float(theirs):
            sums += int(np.count_nonzero(ours != theirs)), theirs.size
            continue
        usual = _size_beside_masks(theirs)
        for start in range(0, theirs.size, _CHUNK):
            chunks = [x[start : start + _CHUNK].astype(np.float64) for x in (ours, theirs)]
            sums += _float_sums(chunks[0], chunks[1], usual)
    return sums


def _size_beside_masks(values: Any) -> float:
    """The root mean square of the elements that are no mask, or 0 if none can be one."""
    if not (low := values <= np.float32(MILD_MASK)).any():
        return 0
    others = values[~low].astype(np.float64)
    others = others[abs(others) < MASK_MAGNITUDE]
    return math.sqrt(others @ others / max(others.size, 1))


def _float_sums(got: Any, want: Any, usual: float) -> tuple[float, float]:
    if not np.all(ordinary := abs(want) < MASK_MAGNITUDE):
        ours, theirs = got[~ordinary], want[~ordinary]
        is_as_far = ours * np.sign(theirs) >= np.finfo(np.float16).max / 2
        if not np.all(is_as_far | np.isnan(ours) & np.isnan(theirs)):
            return math.inf, 0
        got, want = got[ordinary], want[ordinary]
    difference = got - want
    with np.errstate(over="ignore", invalid="ignore"):
        if usual:  # A mask's relative error counts as that of an element of the usual size.
            masks = want <= min(MILD_MASK, -_MILD_MASK_RATIO * usual)
            difference[masks] *= usual / want[masks]
            want = want[~masks]
        error = float(difference @ difference)
    return math.inf if math.isnan(error) else error, float(want @ want)
