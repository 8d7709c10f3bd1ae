"""How far a converted model's outputs are from the source's."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sardonyx._convert.data import Sample, arrays_in, is_float
from sardonyx._errors import InputError, ModelError
from sardonyx._model import Model
from sardonyx.testing._verify.measure import MASK_MAGNITUDE, MILD_MASK, is_far_mask, scale_of, weigh_masks
from sardonyx.testing._verify.parts import has_own_scale

Metric = Callable[[Mapping[str, Any], Mapping[str, Any]], Any]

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
    """Each float output's relative L2 error over all samples, or without any, the share that differs.

    That of an output that is joined from parts is the largest of the whole's and theirs.
    """
    floats = [
        name
        for name in samples[0].outputs
        if any(is_float(x) for s in samples for x in arrays_in(s.outputs[name]))
    ]
    names, power = floats or list(samples[0].outputs), 0.5 if floats else 1
    # By output and part, the whole being part 0: each sample's error, what it is relative to, and size.
    sums = defaultdict[tuple[str, int], Any](lambda: np.zeros((len(samples), 3)))
    changes, reshaped = np.zeros(len(samples)), set[str]()
    for index, sample in enumerate(samples):
        try:
            outputs = model.run(sample.feeds)
        except (InputError, ModelError):  # A rounded float may become an index or a size that is refused.
            return Errors(math.inf, 0, math.inf, dict.fromkeys(names, math.inf), sample)
        for name in names:
            got, want = arrays_in(outputs[name]), arrays_in(sample.outputs[name])
            if [array.shape for array in got] != [array.shape for array in want]:
                sums[name, 0][index] = _unpaired_sums(got, want)
                reshaped.add(name)
                continue
            sums[name, 0][index] = _sums(got, want)
            if floats and len(want) == 1:
                parts = zip(sample.parts(name, got[0]), sample.parts(name, want[0]), strict=True)
                for number, (ours, theirs) in enumerate(parts, 1):
                    sums[name, number][index] = _sums([ours], [theirs])
        if not all(np.isfinite(each[index]).all() for each in sums.values()):
            failed = {name: math.inf for name in names if math.isinf(sums[name, 0][index, 0])}
            return Errors(math.inf, 0, math.inf, failed, sample)
        if metric:
            changes[index] = score(metric, sample, outputs) - score(metric, sample, sample.outputs)

    judged = [
        (name, part) for name, part in sums if not part or _stands_alone(sums[name, part], sums[name, 0])
    ]
    wrong, whole, _ = np.transpose([sums[key] for key in judged])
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
    by_name = dict.fromkeys(names, 0.0)
    for (name, _), ratio in zip(judged, ratios, strict=True):
        by_name[name] = max(by_name[name], float(ratio**power))
    hardest = samples[int(wrong[:, worst].argmax())]
    return Errors(float(error), float(doubt), distance, by_name, hardest, sorted(reshaped))


def _stands_alone(part: Any, whole: Any) -> bool:
    scales = (math.sqrt(sums[:, 1].sum() / max(sums[:, 2].sum(), 1)) for sums in (part, whole))
    return has_own_scale(part[:, 2].sum(), *scales)


def _standard_error(values: Any) -> float:
    return float(values.std(ddof=1) / math.sqrt(len(values))) if len(values) > 1 else 0


def score(metric: Metric, sample: Sample, outputs: Mapping[str, Any]) -> float:
    value = metric(copy.deepcopy(sample.outputs), copy.deepcopy(outputs))  # It may work in place.
    try:
        return float(value)
    except (TypeError, ValueError):
        raise InputError(f"metric must return one number, got {value!r:.100}.") from None


def _unpaired_sums(got: Sequence[Any], want: Sequence[Any]) -> Any:
    """Outputs of different shapes, such as a detector's boxes, count as wholly wrong."""
    ours, theirs = (_sums(arrays, arrays) for arrays in (got, want))
    is_finite = [all(np.isfinite(x).all() for x in filter(is_float, arrays)) for arrays in (got, want)]
    return math.inf if is_finite == [False, True] else max(ours[1], theirs[1]), *theirs[1:]


def _sums(got: Sequence[Any], want: Sequence[Any]) -> Any:
    """The squared error, what it is relative to, and the number of elements."""
    sums = np.zeros(3)
    for ours, theirs in zip(map(np.ravel, got), map(np.ravel, want), strict=True):
        if is_float(theirs):
            with np.errstate(over="ignore", invalid="ignore"):
                sums += _float_sums(ours, theirs)
        else:
            sums += int(np.count_nonzero(ours != theirs)), theirs.size, theirs.size
    return sums


def _float_sums(got: Any, want: Any) -> tuple[float, float, int]:
    scale = 0.0
    # Most outputs have no mask and no NaN.
    if want.size and not MILD_MASK < float(want.min()) <= float(want.max()) < -MILD_MASK:
        ordinary = abs(want) < np.float32(MASK_MAGNITUDE)
        ours, theirs = (x[~ordinary].astype(np.float64) for x in (got, want))
        is_as_far = ours * np.sign(theirs) >= np.finfo(np.float16).max / 2
        if not np.all(is_as_far | np.isnan(ours) & np.isnan(theirs)):
            return math.inf, 0, 0
        got, want = got[ordinary], want[ordinary]
        scale = scale_of(want)
    error, whole = 0.0, 0.0
    for start in range(0, want.size, _CHUNK):
        ours, theirs = (x[start : start + _CHUNK].astype(np.float64) for x in (got, want))
        difference = ours - theirs
        if scale:
            masks = is_far_mask(theirs, scale)
            weigh_masks(difference, theirs, masks, scale)
            theirs = theirs[~masks]
        error, whole = error + float(difference @ difference), whole + float(theirs @ theirs)
    return math.inf if math.isnan(error) else error, whole, want.size
