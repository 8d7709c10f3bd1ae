"""Export a PyTorch module to ONNX, run it on test targets, and compare with the module itself."""

from __future__ import annotations

import copy
import enum
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import onnx

from sardonyx._errors import InputError, TargetError
from sardonyx._progress import progress_bar
from sardonyx.testing._axes import select_opsets
from sardonyx.testing._compare import Comparison, is_float, to_numpy, widen
from sardonyx.testing._targets import Target, current_selection, enabled_targets, parse_targets
from sardonyx.testing._verify.measure import is_all_nan, is_mask
from sardonyx.torch._calls import Call, Subject
from sardonyx.torch._culprit import describe_culprit
from sardonyx.torch._exporters import Exporter, like

_EXPORTERS = ("auto", "dynamo", "trace", "script")


def check_export(
    module: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    opsets: int | Iterable[int] | None = None,
    targets: str | Iterable[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    check_dtype: bool = True,
    exporter: str = "auto",
    dynamic_shapes: Any = None,
    other_args: Iterable[Any] = (),
    keep_initializers_as_inputs: bool = False,
    against: str | Callable[..., Any] = "eager",
) -> dict[int, onnx.ModelProto]:
    """Check that `module`, in eval mode, gives the same outputs after export. Returns the models by opset.

    A wrong answer is an AssertionError that lists every opset and target that gave one, and names the
    first submodule that differs. A failure to export is an `ExportError`, and a target's refusal is that
    target's own error.

    module: a `torch.nn.Module`, a function, or an `ExportedProgram`, which brings its own `args` and
        `dynamic_shapes` unless they are given.
    opsets: by default, the exporter's own.
    targets: test targets; by default `sardonyx.testing.enabled_targets()`.
    rtol, atol, check_dtype: as in `sardonyx.testing.assert_close`.
    exporter: "dynamo", "trace", "script", or "auto", which traces below opset 18 and uses dynamo from there.
    dynamic_shapes: `{axis: name}` or None for each argument, in a tuple or by name.
    other_args: more tuples of arguments, to run through the same exported model.
    against: with "float64", an output may be as far from the module's result in float64 as the eager
        output is at its worst, plus the tolerance. A function in its place computes that result itself.
    """
    __tracebackhide__ = True
    if exporter not in _EXPORTERS:
        raise InputError(f"exporter must be one of {', '.join(_EXPORTERS)}, got {exporter!r}")
    if not callable(against) and against not in ("eager", "float64"):
        raise InputError(f"against must be 'eager', 'float64' or a function, got {against!r}")
    subject = Subject(module)
    if args is None and subject.program and subject.program.example_inputs:
        args, kwargs = subject.program.example_inputs[0], kwargs or subject.program.example_inputs[1]
    if args is None and not kwargs:
        raise InputError(f"args must be given: the arguments with which to call {subject.name}")
    versions = (
        [None] if opsets is None else select_opsets([opsets] if isinstance(opsets, int) else list(opsets))
    )
    if not versions:
        raise InputError("opsets is empty, so nothing would be checked")
    chosen = _available(targets)
    calls = [Call(each, kwargs or {}) for each in (() if args is None else args, *other_args)]
    for call in calls[1:]:
        call.follow(calls[0])

    axes, comparison = (
        subject.dynamic_axes(calls[0], dynamic_shapes),
        Comparison(rtol, atol, check_dtype=check_dtype),
    )

    models, failures = {}, list[str]()
    with subject.evaluating(), progress_bar() as bar:
        judges = [_Judge(subject, call, against, comparison) for call in calls]
        for version in bar.track(versions, description="exporting"):
            kind = Exporter.choose(subject, exporter, version)
            recipe = Exporter(subject, calls[0], kind, version, axes, keep_initializers_as_inputs)
            exported = recipe.export()
            models[exported.opset] = exported.model
            for target in chosen:
                for number, outputs in enumerate(exported.run(target, calls)):
                    if problem := judges[number].problem(exported.keys, outputs):
                        which = f", other_args[{number - 1}]" if number else ""
                        # It costs another export, so it is sought for the first failure only.
                        culprit = "" if failures else _culprit(recipe, calls[number], target)
                        failures.append(f"opset {exported.opset} on {target}{which}: {problem}{culprit}")
    if failures:
        raise AssertionError("\n  ".join([f"the export of {subject.name} gives other answers:", *failures]))
    return models


def _culprit(exporter: Exporter, call: Call, target: Target) -> str:
    if exporter.kind == "script":  # A scripted module runs no hooks.
        return ""
    try:
        return f"\n    {describe_culprit(exporter, call, target)}"
    except Exception as error:  # The wrong answer is what must be reported, whatever happens here.
        reason = str(error).strip().partition("\n")[0]
        return f"\n    Its submodules could not be compared: {type(error).__name__}: {reason}"


def _available(names: str | Iterable[str] | None) -> list[Target]:
    selection = current_selection()
    if names is None and not selection.required and (enabled := enabled_targets()):
        return enabled
    targets = selection.targets if names is None else parse_targets(names)
    for target in targets:
        if reason := target.unavailable:
            raise TargetError(f"{target} is not available: {reason}")
    return targets


def _may_hold_data(leaf: Any) -> bool:
    import torch

    is_object = hasattr(leaf, "__dict__") and not isinstance(leaf, torch.Tensor | enum.Enum)
    return is_object or isinstance(leaf, np.ndarray)


class _Judge:
    """Holds what PyTorch computes for one call."""

    def __init__(self, subject: Subject, call: Call, against: Any, comparison: Comparison) -> None:
        import torch

        def results(function: Any, tensors: Iterable[Any]) -> dict[int, Any]:
            with subject.restoring(), torch.no_grad():  # An output may be a buffer, so it is copied first.
                leaves = call.apply(function, tensors).items()
                for name in {type(x).__name__ for _, x in leaves if _may_hold_data(x)}:
                    message = f"the {name} that {subject.name} returns is not exported or checked"
                    warnings.warn(message, stacklevel=2)
                return {
                    place: to_numpy(x).copy() if isinstance(x, torch.Tensor) else x
                    for place, x in leaves
                    if isinstance(x, torch.Tensor | int | float)
                }

        self.comparison, self.eager, self.exact = comparison, results(subject.module, call.copies()), {}
        self.tensors = [place for place, value in self.eager.items() if isinstance(value, np.ndarray)]
        if not self.tensors:
            raise InputError(f"{subject.name} returns no tensor, so nothing would be checked")
        for index, place in enumerate(self.tensors):
            if is_all_nan(self.eager[place]):
                raise InputError(
                    f"output {index} of {subject.name} is all NaN in PyTorch, which proves nothing. "
                    "Give arguments on which it is finite"
                )
        if against != "eager":
            function = against if callable(against) else copy.deepcopy(subject.module).double()
            doubles = (t.double() if t.is_floating_point() else t for t in call.copies())
            exact = [x for x in results(function, doubles).values() if isinstance(x, np.ndarray)]
            self.exact = dict(zip(self.tensors, exact, strict=True))

    def problem(self, places: list[int], outputs: list[Any]) -> str | None:
        """`places` says which of the results each output stands for."""
        if len(outputs) != len(places) or not set(self.tensors) <= set(places) <= set(self.eager):
            return f"expected {len(self.tensors)} outputs, got {len(outputs)}"
        for index, (place, got) in enumerate(zip(places, outputs, strict=True)):
            want, exact = (like(each.get(place), got.dtype) for each in (self.eager, self.exact))
            if exact is not None and is_float(want.dtype) and got.shape == want.shape:
                # Of the values that are as near to the exact one as PyTorch's, the nearest to ours.
                with np.errstate(invalid="ignore", over="ignore"):
                    errors = np.abs(widen(want) - exact)
                    # A mask at the end of float64's range is no more exact than one at the end of float16's.
                    is_near = np.isfinite(errors) & np.isfinite(exact.astype(want.dtype))
                    slack = np.maximum(errors, errors[is_near & ~is_mask(exact)].max(initial=0.0))
                    nearest = np.clip(widen(got), exact - slack, exact + slack).astype(want.dtype)
                want = np.where(is_near & np.isfinite(got), nearest, want)
            if mismatch := self.comparison.of(got, want, f"output {index}"):
                return mismatch.message
        return None
