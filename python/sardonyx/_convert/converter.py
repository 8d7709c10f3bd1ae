"""The course of a conversion: calibrate, choose what stays wide, and check that on other data."""

import contextlib
import math
import statistics
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from rich.progress import Progress

from sardonyx._convert import data, graphs
from sardonyx._convert.data import Feeds, Sample
from sardonyx._convert.judge import Errors, Metric, judge, score
from sardonyx._convert.narrowing import Narrowing
from sardonyx._convert.network import Network, size_of
from sardonyx._convert.quantizing import Quantizing
from sardonyx._convert.readers import find_readers
from sardonyx._convert.result import Conversion
from sardonyx._convert.scheme import Plan, Scheme, Site, form_in
from sardonyx._convert.search import SURVEY_PROBES, Search
from sardonyx._convert.summary import NodeRow
from sardonyx._dtypes import DType
from sardonyx._errors import Error, InputError, ToleranceError, UnsupportedError
from sardonyx._model import Model
from sardonyx._read.graph import opsets_of
from sardonyx.testing._verify.measure import is_all_nan

# Max and Min broadcast from 8, DequantizeLinear has an axis from 13, float8 from 19 and blocks from 21, and
# convolutions take bfloat16 from 22.
LEAST_OPSETS = {DType.float16: 8, DType.bfloat16: 22, DType.float8_e4m3fn: 19, DType.int8: 13, DType.int4: 21}
_OPSET_OF_16_BIT_SCALES = 19
_FLOATS = (DType.float16, DType.bfloat16)

# Any error is allowed, if it is a number.
_FINITE = 1e300
_LARGEST_CHANGE_BY_OPSET = 1e-3
_WORTH_DYNAMIC_RANGES = 0.9  # Of the calibrated error, since finding them takes time in each run.
_TIMED_RUNS = 5


class Converter:
    def __init__(
        self,
        source: Model,
        to: DType,
        feeds: Sequence[Feeds],
        tolerance: float | None,
        metric: Metric | None,
        bar: Progress,
        files: Sequence[Path],
    ) -> None:
        self._source, self._to, self._tolerance, self._metric = source, to, tolerance, metric
        self._bar, self._files = bar, files
        self._notes: list[str] = []
        self._overflowing: dict[Site, float] = {}
        self._sensitivity: dict[Site, tuple[float, int]] = {}

        reading = enumerate(bar.track(feeds, description="running the source"))
        self._sampler = data.Sampler(source)
        samples = [self._sampler.sample(each, index) for index, each in reading]
        self._split = data.split(self._sampler, samples) if samples else data.Split([], [], [])
        if samples and all(is_all_nan(sample.outputs) for sample in samples):
            raise InputError("the source's outputs are all NaN on this data, so no error can be measured.")
        if samples:
            self._refuse_a_floor(samples[0])
        self._network = self._network_at_its_opset({name for each in feeds for name in each})
        if opsets_of(source._skeleton).get("") != opsets_of(self._network.skeleton).get(""):
            self._check_the_raised_opset(samples[0].feeds if samples else None)
        self._choosing: Sequence[Sample] = ()
        self._tried: list[tuple[float, Plan]] = []
        self._choose_scheme()
        self._task = bar.add_task("measuring", total=None, visible=False)

    def _network_at_its_opset(self, fed: Collection[str]) -> Network:
        network = Network(self._source, LEAST_OPSETS[self._to], fed)
        if self._to in _FLOATS or opsets_of(network.skeleton).get("", 0) >= _OPSET_OF_16_BIT_SCALES:
            return network
        types = {network.constants[reader.weight].data_type for reader in find_readers(network)}
        has_16_bit_scales = any(dtype.onnx in types for dtype in _FLOATS)
        return Network(self._source, _OPSET_OF_16_BIT_SCALES, fed) if has_16_bit_scales else network

    def _check_the_raised_opset(self, feeds: Feeds | None) -> None:
        """onnx's version converter changes the meaning of a few operators. Made-up feeds show that too."""
        try:
            sample = self._sampler.sample(feeds or self._source.random_inputs(), 0)
        except Error:
            return
        error = judge(self._network.load(self._network.skeleton), [sample]).distance
        # A model with random operators differs from itself.
        if error > _LARGEST_CHANGE_BY_OPSET and judge(self._source, [sample]).distance == 0:
            opset = opsets_of(self._network.skeleton)[""]
            raise UnsupportedError(
                f"{self._to} needs opset {opset}, and onnx's version converter changes this "
                "model's outputs on the way there. Export it again."
            )

    def _refuse_a_floor(self, sample: Sample) -> None:
        """Someone who gives 0.99 for an agreement wants 99%, and would get anything from 1% up."""
        if not self._metric:
            return
        perfect = score(self._metric, sample, sample.outputs)
        if not math.isfinite(perfect):
            raise InputError(f"metric must be finite for the source against itself, got {perfect}.")
        if self._tolerance is not None and perfect / 2 < self._tolerance <= perfect:
            raise InputError(
                f"tolerance bounds how far the metric may move from {perfect:g}, its value for the source. "
                f"To keep it above {self._tolerance:g}, pass {perfect - self._tolerance:.6g}."
            )

    def _choose_scheme(self) -> None:
        calibration = self._split.calibration
        self._scheme: Scheme
        if self._to in _FLOATS:
            self._scheme = Narrowing(self._network, self._to, calibration[0].feeds if calibration else None)
        else:
            quantizing = Quantizing(self._network, self._to, [each.feeds for each in calibration], self._bar)
            self._scheme = self._better_activations(quantizing)
        if not self._scheme.sites:
            wanted = "float arithmetic" if self._to in _FLOATS else "float weights of a product or a look-up"
            raise UnsupportedError(f"the model has no {wanted} that could be converted to {self._to}.")

    def _better_activations(self, calibrated: Quantizing) -> Quantizing:
        """Ranges look good on the data that they came from, so only other data can speak for them."""
        dynamic = calibrated.dynamic()
        if dynamic is None or self._split.selection is self._split.calibration:
            return dynamic or calibrated

        def distance(scheme: Quantizing) -> float:
            everything = scheme.build(dict.fromkeys(scheme.sites, 0))
            return judge(self._network.load(everything), self._split.selection).distance

        return dynamic if distance(dynamic) < _WORTH_DYNAMIC_RANGES * distance(calibrated) else calibrated

    def _trial(self, plan: Plan, samples: Sequence[Sample]) -> Errors:
        errors = judge(self._network.load(self._scheme.build(plan)), samples, self._metric)
        if samples is self._choosing and self._is_worthwhile(plan):
            self._tried.append((errors.error, plan))
        task = self._bar.tasks[self._bar.task_ids.index(self._task)]
        expected = min(len(self._scheme.sites), SURVEY_PROBES) + 2
        self._bar.update(self._task, advance=1, total=max(expected, task.completed + 2), visible=True)
        return errors

    def _is_worthwhile(self, plan: Plan) -> bool:
        """A model whose weights all stay as they were has not been converted, whatever else has."""
        possible = [site for site in self._scheme.sites if site not in self._overflowing]
        return any(form_in(plan, site) for site in [s for s in possible if s.weight_bytes] or possible)

    def run(self) -> Conversion:
        plan: Plan = dict.fromkeys(self._scheme.sites, 0)
        split = self._split
        if not split.check:
            for overflow in self._scheme.overflows([]):
                self._overflowing |= dict.fromkeys(overflow.sites, overflow.peak)
            self._notes.append("No error was measured on real input, since no data was given.")
            return self._result(self._without_overflows(plan), None)

        limit = _FINITE if self._tolerance is None else min(self._tolerance, _FINITE)
        plan = self._search(plan, split.selection, limit)
        errors = self._trial(plan, split.check)
        if split.check is split.selection:
            self._notes.append("One sample cannot be divided: the error is that of the data that chose.")
        elif errors.error > limit and self._is_worthwhile(plan):
            # The part that was set aside is the harder one, so the two change places.
            plan = self._search(plan, split.check, limit)
            both = [self._trial(plan, part) for part in (split.selection, split.check)]
            errors = max(both, key=lambda each: each.error)
            self._notes.append(
                "The first choice failed its check. More was widened to suit that data, and checked on the "
                "data that chose first. The error is the larger of the two."
            )
        reshaped = [
            f"Output {name!r} changes its shape, which counts as wholly wrong. A metric can judge it better."
            for name in (() if self._metric else errors.reshaped)
        ]
        self._notes += reshaped
        result = self._result(plan, errors)
        if errors.error <= limit and self._is_worthwhile(plan):
            return result
        goal = "gives finite outputs" if limit == _FINITE else f"is within the tolerance of {limit:g}"
        best = f"The best has an error of {errors.error:.3g}, at {result.size_ratio:.2f} of the size"
        found = best if self._is_worthwhile(plan) else "Every node overflows"
        raise ToleranceError(" ".join([f"no conversion to {self._to} {goal}. {found}.", *reshaped]), result)

    def _search(self, start: Plan, samples: Sequence[Sample], limit: float) -> Plan:
        if self._to in _FLOATS:  # These need no calibration, so its data helps to choose.
            samples = list(dict.fromkeys([*self._split.calibration, *samples]))
        self._choosing, self._tried = samples, []
        search = Search(self._scheme.sites, self._trial, samples)
        for overflow in self._scheme.overflows(samples):
            if search.is_harmful(overflow):
                self._overflowing |= dict.fromkeys(overflow.sites, overflow.peak)
        plan = search.run(self._without_overflows(start), limit)
        self._sensitivity |= search.sensitivity
        if self._is_worthwhile(plan) or not self._tried:
            return plan
        # None has a margin. So take the narrowest that is within the tolerance, or else the closest.
        return min(self._tried, key=lambda tried: (max(tried[0], limit), sum(tried[1].values())))[1]

    def _without_overflows(self, plan: Plan) -> Plan:
        return {**plan, **{site: len(site.forms) - 1 for site in self._overflowing}}

    def _result(self, plan: Plan, errors: Errors | None) -> Conversion:
        network, skeleton = self._network, self._scheme.build(plan)
        rows = {}
        for site, level in plan.items():
            sensitivity, sharing = self._sensitivity.get(site, (None, 0))
            reason = self._reason(site, level) if level else None
            for node in site.nodes:
                identity = graphs.identity_of(node)
                if reason or identity not in rows:  # A node may have several weights.
                    label, form = network.labels[identity], site.forms[level]
                    rows[identity] = NodeRow(label, node.op_type, form, sensitivity, sharing, reason)
        for node in network.nodes:
            if reason := self._scheme.left_out.get(identity := graphs.identity_of(node)):
                rows[identity] = NodeRow(network.labels[identity], node.op_type, "unchanged", None, 0, reason)

        if (
            errors
            and not self._metric
            and (unjudged := [v.name for v in skeleton.graph.output if v.name not in errors.outputs])
        ):
            self._notes.append(f"The error is of the float outputs alone, and not of {unjudged}.")
        network.withdraw_frozen_inputs(skeleton)
        kept = {value.name for value in skeleton.graph.input}
        if lost := [value.name for value in self._source._skeleton.graph.input if value.name not in kept]:
            self._notes.append(
                f"Of the weights that the source also lists as inputs, {len(lost)} can no longer be fed, "
                f"such as {lost[0]!r}."
            )
        return Conversion(
            to=self._to,
            method=self._scheme.description,
            error=errors.error if errors else None,
            output_errors=errors.outputs if errors else {},
            tolerance=self._tolerance,
            has_metric=self._metric is not None,
            nodes=[rows[identity] for identity in network.labels if identity in rows],
            sizes=(size_of(self._source._skeleton), size_of(skeleton)),
            seconds=self._seconds(network.load(skeleton)),
            notes=self._notes,
            _skeleton=skeleton,
            _store=network.store.part_for(skeleton),
            _source_files=self._files,
        )

    def _reason(self, site: Site, level: int) -> str:
        stays = f"stays {site.forms[level]}" if level == len(site.forms) - 1 else f"has {site.forms[level]}"
        if site in self._overflowing:
            return f"{stays}: it overflows {self._to}, with values up to {self._overflowing[site]:.3g}"
        error, sharing = self._sensitivity[site]
        harm = f"an error of {error:.2g}" if math.isfinite(error) else "NaN or infinity in an output"
        who = "it alone gives" if sharing == 1 else f"its share among {sharing} neighbours is"
        return f"{stays}: with {site.forms[0]}, {who} {harm}"

    def _seconds(self, converted: Model) -> tuple[float, float] | None:
        """The two take turns on one sample, or else on made-up feeds, if the model accepts them."""
        times: tuple[list[float], list[float]] = [], []
        with contextlib.suppress(Error):
            feeds = self._split.check[0].feeds if self._split.check else self._source.random_inputs()
            for _ in range(1 + _TIMED_RUNS):
                for model, own in zip((self._source, converted), times, strict=True):
                    start = time.perf_counter()
                    model.run(feeds)
                    own.append(time.perf_counter() - start)
            return statistics.median(times[0][1:]), statistics.median(times[1][1:])
        return None
