"""`verify`: take a model and its inputs in any form, examine each set of inputs, and report."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from sardonyx._errors import InputError
from sardonyx._files import user_path
from sardonyx._graphs import fed_inputs
from sardonyx._inputs import Ranges, explaining_default_dims, random_feeds
from sardonyx._progress import progress_bar
from sardonyx._read.types import value_info
from sardonyx.testing._layout import ORIGINAL, DataSet, StoredCase, case_files, is_case_folder, model_name
from sardonyx.testing._verify.examine import examine
from sardonyx.testing._verify.feeds import prepare_feeds, with_defaults, without_defaults
from sardonyx.testing._verify.findings import Divergence, Findings
from sardonyx.testing._verify.graph import Graph
from sardonyx.testing._verify.measure import LIMITS, PRECISIONS, count_nonfinite, measure
from sardonyx.testing._verify.original import Departure
from sardonyx.testing._verify.report import Report
from sardonyx.testing._verify.runs import divergence
from sardonyx.testing._verify.sides import Engines, Setting, SideFailure
from sardonyx.testing._verify.storage import Scratch
from sardonyx.testing._verify.verdicts import Examination, Verdict

Feeds = Mapping[str, Any]

_BYTE_PRODUCTS = {
    "ConvInteger",
    "DynamicQuantizeMatMul",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "QGemm",
    "QLinearConv",
    "QLinearMatMul",
}


def verify(
    model: Any,
    feeds: Feeds | Sequence[Feeds] | None = None,
    target: str = "cpu",
    against: str | None = None,
    precision: Any = None,
    *,
    original: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
    runs: int = 1,
    input_range: Ranges | None = None,
    threads: int | None = None,
    timeout: float | None = None,
    isolate: bool = True,
) -> Report:
    """Run a model on `target` and on `against`, compare every value, and name the first node that diverges.

    model: whatever `sardonyx.load` takes, or a folder in ONNX's test layout, whose stored outputs count too.
    feeds: a dict, or a list of them. The report is of the first set that diverges, or else of the worst.
    target, against: test targets. `against` may also be a precision such as "float64", which is our CPU
        target in that precision and so checks rounding but not meaning. It defaults to "reference".
    precision: applies to `target`.
    original: the model that this one was made from. It runs on `against`, which then defaults to `target`.
    rtol, atol: `rtol` replaces the limits that follow from the dtypes; differences up to `atol` do not count.
    dims, seed, runs, input_range: for random inputs, of which there are `runs` sets. The range is
        `(low, high)`, or a dict of those by input.
    timeout: seconds after which one run has hung. By default 60, and 2 more for each node.
    isolate: False runs the engines in this process, where a debugger sees them and a crash ends it.
    """
    if not all(tolerance is None or tolerance >= 0 for tolerance in (rtol, atol)):
        raise InputError(f"tolerances must be zero or more, got rtol={rtol} and atol={atol}")
    if runs < 1 or not (timeout is None or timeout > 0):
        raise InputError(f"runs and timeout must be positive, got runs={runs} and timeout={timeout}")
    if seed < 0:
        raise InputError(f"seed must be zero or more, got {seed}")
    is_made_up = bool(dims) or runs > 1 or input_range is not None
    if feeds is not None and (runs > 1 or input_range is not None):
        raise InputError("runs and a range are for random inputs, so they cannot be used with given ones")
    stored, stored_files = None, []
    if isinstance(model, str | os.PathLike) and is_case_folder(folder := user_path(model)):
        stored_files = case_files(folder.absolute())
        model, stored = folder / model_name(folder), StoredCase.read(folder, weights=False)
        original = folder / ORIGINAL if original is None and (folder / ORIGINAL).exists() else original
        rtol = stored.verify_options.get("rtol") if rtol is None else rtol
        atol = stored.verify_options.get("atol") if atol is None else atol
        stored = stored if feeds is None and not is_made_up else None
        feeds = [data.feeds for data in stored.data_sets] if stored else feeds

    with contextlib.ExitStack() as stack:
        scratch = Scratch(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sardonyx-"))))
        engines = Engines(stack, scratch, threads, timeout, isolate)
        against = ("reference" if original is None else target) if against is None else against
        by_precision = str(against).lower() in PRECISIONS
        setting = Setting(
            engines.side(target, precision),
            engines.side("cpu", str(against).lower()) if by_precision else engines.side(against),
            functools.cache(lambda: engines.side("cpu", "float64", optimize=False)),
            rtol,
            atol,
            scratch,
            stack.enter_context(progress_bar()),
        )
        proto, source = scratch.open(model), None if original is None else scratch.open(original)
        if feeds is None:
            inputs = [value_info(value) for value in fed_inputs(proto.graph)]
            feeds = [random_feeds(inputs, dims, seed + run, input_range) for run in range(runs)]
            stack.enter_context(explaining_default_dims(inputs, dims, SideFailure))
        listed = (
            feeds if isinstance(feeds, list | tuple) and feeds and isinstance(feeds[0], Mapping) else [feeds]
        )
        feed_sets = [prepare_feeds(proto.graph, each) for each in listed]
        feed_sets = with_defaults(proto.graph, feed_sets, scratch.array)
        proto, source = without_defaults(proto, feed_sets), source and without_defaults(source, feed_sets)
        report = _report(setting, proto, source, feed_sets, stored)
        return dataclasses.replace(report, _source_files=stored_files + scratch.source_files)


def _report(
    setting: Setting,
    model: onnx.ModelProto,
    original: onnx.ModelProto | None,
    feed_sets: Sequence[Feeds],
    stored: StoredCase | None,
) -> Report:
    task = setting.bar.add_task("running the model", total=len(feed_sets))
    finals, examinations = _run_in_turn(setting, model, feed_sets), list[Examination]()
    for number, (feeds, final) in enumerate(zip(feed_sets, finals, strict=False)):
        if original is None or isinstance(final, SideFailure):
            examination = examine(setting, model, feeds, final, feed_sets[:number])
        else:
            examination = Departure(setting, model, original, feeds).examination(final)
        if stored and not examination.verdict and not isinstance(final, SideFailure):
            examination.verdict = _against_stored(setting, model, stored, stored.data_sets[number], final)
        examinations.append(examination)
        setting.bar.advance(task)
        if examination.verdict:
            break

    def badness(number: int) -> tuple[bool, float]:
        each = examinations[number]
        return bool(each.verdict), max((row.max_rel for row in each.outputs), default=0.0)

    worst = max(range(len(examinations)), key=badness)
    examination, verdict = examinations[worst], examinations[worst].verdict
    notes = [f"This is set {worst} of {len(feed_sets)} sets of inputs, counted from 0."] * (
        len(feed_sets) > 1
    )
    if not isinstance(final := finals[worst], SideFailure):
        for name, value in final.items():
            if (size := getattr(value, "size", None)) == 0:
                notes.append(f"The output {name!r} is empty, so only its shape was compared.")
            elif count_nonfinite(value) == (0, size):
                notes.append(f"The output {name!r} is all infinite, so only its signs were compared.")
    if verdict and _may_saturate(verdict.found, str(setting.subject), str(setting.oracle)):
        notes.append(
            "On x86 without VNNI, ONNX Runtime's and OpenVINO's products of bytes saturate where weights "
            "have all 8 bits. Compare with 'reference' to see which side is wrong."
        )
    findings = Findings(
        target=str(setting.subject),
        against=str(setting.oracle) if original is None else f"the original on {setting.oracle}",
        first_divergence=verdict.found if verdict else None,
        first_nonfinite=examination.first_nonfinite,
        outputs=examination.outputs,
        nodes=examination.nodes,
        notes=examination.notes + notes,
        around=list(verdict.around) if verdict else [],
        input_set=worst,
    )
    return Report(**vars(findings), _repro=_standalone(setting, verdict.repro()) if verdict else None)


def _may_saturate(found: Divergence, *sides: str) -> bool:
    is_peer = any(side.startswith(("onnxruntime", "openvino")) for side in sides)
    return is_peer and found.kind == "wrong" and found.op_type in _BYTE_PRODUCTS


def _run_in_turn(
    setting: Setting, model: onnx.ModelProto, feed_sets: Sequence[Feeds]
) -> Sequence[dict[str, Any] | SideFailure]:
    """The subject's outputs from one loaded model, up to the set at which it fails."""
    try:
        return setting.subject.run_all(model, feed_sets)
    except SideFailure as failure:
        finals: list[dict[str, Any]] = []
        for count in range(1, len(feed_sets)):
            try:
                finals = setting.subject.run_all(model, feed_sets[:count])
            except SideFailure as sooner:
                return [*finals, sooner]
        return [*finals, failure]


def _against_stored(
    setting: Setting, model: onnx.ModelProto, stored: StoredCase, data: DataSet, final: Feeds
) -> Verdict | None:
    precision = setting.subject.precision
    for name, want in data.expected.items():
        gap = measure(final[name], want, setting.atol or 0)
        # The folder's tolerance gives way to one that is asked for, and to a narrower precision's.
        limit = setting.rtol if setting.rtol is not None else LIMITS[precision][1] if precision else -1
        if gap.max_rel > limit and (message := stored.mismatch(data, name, final[name])):
            detail = f"{message}. {setting.oracle} agrees with {setting.subject}, so the folder may be wrong"
            found = divergence(Graph(model), "stored", name, gap, detail)
            return Verdict(found, lambda: dataclasses.replace(stored, model=model))
    return None


def _standalone(setting: Setting, case: StoredCase) -> StoredCase:
    """With all that its verdict needs, since the scratch folder is about to go."""
    options = {name: value for name in ("rtol", "atol") if (value := getattr(setting, name)) is not None}
    model, original = (each and setting.scratch.standalone(each) for each in (case.model, case.original))
    return dataclasses.replace(case, model=model or case.model, original=original, verify_options=options)
