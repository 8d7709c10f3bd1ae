"""Export a PyTorch module to ONNX, run it on test targets, and compare with the module itself."""

from __future__ import annotations

import contextlib
import copy
import importlib
import inspect
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from sardonyx._errors import Error, InputError, TargetError
from sardonyx._progress import progress_bar
from sardonyx.testing._axes import select_opsets
from sardonyx.testing._compare import Comparison, is_float, to_numpy, widen
from sardonyx.testing._targets import Target, current_selection, enabled_targets, parse_targets

_EXPORTERS = ("auto", "dynamo", "trace", "script")

# The torch.export exporter writes nothing older, and converts down only where it happens to be able to.
_FIRST_DYNAMO_OPSET = 18


class ExportError(Error):
    """PyTorch could not export the module, so nothing was compared."""

    __module__ = "sardonyx.torch"


def check_export(
    module: Any,
    args: Any,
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

    A wrong answer is an AssertionError that lists every opset and target that gave one. A failure to export
    is an `ExportError`, and a target's refusal is that target's own error.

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
    import torch

    if exporter not in _EXPORTERS:
        raise InputError(f"exporter must be one of {', '.join(_EXPORTERS)}, got {exporter!r}")
    if not callable(against) and against not in ("eager", "float64"):
        raise InputError(f"against must be 'eager', 'float64' or a function, got {against!r}")
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"expected a torch.nn.Module, got a {type(module).__name__}")
    versions = (
        [None] if opsets is None else select_opsets([opsets] if isinstance(opsets, int) else list(opsets))
    )
    if not versions:
        raise InputError("opsets is empty, so nothing would be checked")
    chosen = _available(targets)
    calls = [_Call(each, kwargs or {}) for each in (args, *other_args)]
    if any(len(call.tensors) != len(calls[0].tensors) for call in calls):
        raise InputError(f"each of other_args must hold {len(calls[0].tensors)} tensors, as args does")

    models, failures = {}, []
    with _evaluating(module), progress_bar() as bar:
        judges = [
            _Judge(module, call, against, Comparison(rtol, atol, check_dtype=check_dtype)) for call in calls
        ]
        for version in bar.track(versions, description="exporting"):
            model = _export(module, calls[0], version, exporter, dynamic_shapes, keep_initializers_as_inputs)
            models[opset := _opset_of(model)] = model
            for target in chosen:
                for number, outputs in enumerate(_run(target, model, calls)):
                    if problem := judges[number].problem(outputs):
                        which = f", other_args[{number - 1}]" if number else ""
                        failures.append(f"opset {opset} on {target}{which}: {problem}")
    if failures:
        raise AssertionError(
            "\n  ".join([f"the export of {type(module).__name__} gives other answers:", *failures])
        )
    return models


def _available(names: str | Iterable[str] | None) -> list[Target]:
    selection = current_selection()
    if names is None and not selection.required and (enabled := enabled_targets()):
        return enabled
    targets = selection.targets if names is None else parse_targets(names)
    for target in targets:
        if reason := target.unavailable:
            raise TargetError(f"{target} is not available: {reason}")
    return targets


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


class _Call:
    """The arguments of one call. Their tensors become the graph's inputs, and all else is fixed."""

    def __init__(self, args: Any, kwargs: Mapping[str, Any]) -> None:
        import torch
        from torch.utils import _pytree

        self.args, self.kwargs = tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs)
        self.leaves, self.structure = _pytree.tree_flatten((self.args, self.kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        self.names = [f"input_{index}" for index in range(len(self.tensors))]

    def copies(self) -> tuple[Any, ...]:
        """A module may change its arguments in place, and one tensor may be given twice."""
        return tuple(tensor.detach().clone() for tensor in self.tensors)

    def apply(self, function: Callable[..., Any], tensors: Iterable[Any]) -> tuple[Any, ...]:
        """Call with other tensors in the same places, and give the tensors of the result in a flat tuple."""
        import torch
        from torch.utils import _pytree

        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = _pytree.tree_unflatten(leaves, self.structure)
        return tuple(
            leaf for leaf in _pytree.tree_leaves(function(*args, **kwargs)) if isinstance(leaf, torch.Tensor)
        )

    def dynamic_axes(self, module: Any, shapes: Any) -> list[dict[int, Any]]:
        """The dynamic axes of each tensor, from a description that follows the arguments."""
        if isinstance(shapes, Mapping):
            positional = list(inspect.signature(module.forward).parameters)[: len(self.args)]
            if unknown := set(shapes).difference(positional, self.kwargs):
                raise InputError(
                    f"dynamic_shapes names {unknown}; the arguments are {[*positional, *self.kwargs]}"
                )
            shapes = [shapes.get(name) for name in (*positional, *self.kwargs)]
        return list(_axes_per_tensor([*self.args, *self.kwargs.values()], shapes))


def _axes_per_tensor(value: Any, shapes: Any) -> Iterator[dict[int, Any]]:
    import torch

    if isinstance(value, torch.Tensor):
        axes = shapes.items() if isinstance(shapes, Mapping) else enumerate(shapes or ())
        yield {axis: dim for axis, dim in axes if dim is not None and not isinstance(dim, int)}
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _axes_per_tensor(item, (shapes or {}).get(key))
    elif isinstance(value, tuple | list):
        if shapes is not None and len(shapes) != len(value):
            raise InputError(f"dynamic_shapes must have {len(value)} entries here, got {shapes!r}")
        for index, item in enumerate(value):
            yield from _axes_per_tensor(item, None if shapes is None else shapes[index])


def _export(
    module: Any, call: _Call, opset: int | None, exporter: str, dynamic_shapes: Any, keep_initializers: bool
) -> onnx.ModelProto:
    import torch

    class Flat(torch.nn.Module):
        """Tensors in and tensors out: the exporters each have their own rules for anything else."""

        def __init__(self, inner: Any) -> None:
            super().__init__()
            self.inner = inner
            self.eval()

        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            return call.apply(self.inner, tensors)

    if exporter != "dynamo" and isinstance(module, torch.jit.ScriptModule):
        exporter = "script"
    elif exporter == "auto":
        exporter = "trace" if opset is not None and opset < _FIRST_DYNAMO_OPSET else "dynamo"
    axes = call.dynamic_axes(module, dynamic_shapes) if dynamic_shapes else []
    options: dict[str, Any] = {"input_names": call.names, "keep_initializers_as_inputs": keep_initializers}
    if exporter == "dynamo":
        options["dynamic_shapes"] = (tuple(each or None for each in axes),) if any(axes) else None
    else:
        options["dynamic_axes"] = {
            name: {axis: dim if isinstance(dim, str) else f"{name}_{axis}" for axis, dim in each.items()}
            for name, each in zip(call.names, axes, strict=False)
        }
    failed = f"{type(module).__name__} could not be exported with {exporter} at opset {opset or 'default'}"
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        for category in (DeprecationWarning, FutureWarning):  # Of the older exporter, which was asked for.
            warnings.simplefilter("ignore", category)
        path = f"{folder}/model.onnx"
        try:
            flat = _scripted(Flat, module, call) if exporter == "script" else Flat(module)
            dynamo = exporter == "dynamo"
            torch.onnx.export(
                flat, call.copies(), path, opset_version=opset, dynamo=dynamo, verbose=False, **options
            )
        except Exception as error:
            raise ExportError(f"{failed}: {str(error.__cause__ or error).strip()}") from error
        model = onnx.load(path)
    if opset is not None and _opset_of(model) != opset:
        raise ExportError(f"{failed}: the exporter wrote opset {_opset_of(model)} instead")
    return model


def _scripted(wrap: Callable[[Any], Any], module: Any, call: _Call) -> Any:
    """Only the wrapper is traced: the trace takes in the scripted module whole, control flow included."""
    # PyTorch 2.16 has dropped the public names of these two.
    script, trace = (
        getattr(importlib.import_module(f"torch.jit._{name}"), name) for name in ("script", "trace")
    )
    return trace(wrap(script(module)), call.copies(), check_trace=False)


def _opset_of(model: onnx.ModelProto) -> int:
    return max((int(entry.version) for entry in model.opset_import if not entry.domain), default=0)


def _run(target: Target, model: onnx.ModelProto, calls: Sequence[_Call]) -> list[list[Any]]:
    used = {value.name for value in model.graph.input}  # An exporter may drop an input that nothing reads.
    try:
        loaded = target.load(model)
        feeds = [
            {n: to_numpy(t) for n, t in zip(c.names, c.tensors, strict=True) if n in used} for c in calls
        ]
        # A list of tensors is one sequence in a scripted graph.
        return [
            [
                item
                for value in loaded.run(each).values()
                for item in (value if isinstance(value, list) else [value])
            ]
            for each in feeds
        ]
    except Exception as error:
        error.add_note(f"The export at opset {_opset_of(model)} worked, but {target} could not run it.")
        raise


class _Judge:
    """Holds what PyTorch computes for one call."""

    def __init__(self, module: Any, call: _Call, against: Any, comparison: Comparison) -> None:
        import torch

        self.comparison = comparison
        with torch.no_grad():
            self.eager = [to_numpy(tensor) for tensor in call.apply(module, call.copies())]
            self.exact: list[Any] = [None] * len(self.eager)
            if against != "eager":
                function = against if callable(against) else copy.deepcopy(module).double()
                doubles = (t.double() if t.is_floating_point() else t for t in call.copies())
                self.exact = [to_numpy(tensor) for tensor in call.apply(function, doubles)]
        if not self.eager:
            raise InputError(f"{type(module).__name__} returns no tensor, so nothing would be checked")

    def problem(self, outputs: list[Any]) -> str | None:
        if len(outputs) != len(self.eager):
            return f"expected {len(self.eager)} outputs, got {len(outputs)}"
        for index, (got, want, exact) in enumerate(zip(outputs, self.eager, self.exact, strict=True)):
            if exact is not None and is_float(want.dtype) and got.shape == want.shape:
                # Of the values that are as near to the exact one as PyTorch's, the nearest to ours.
                with np.errstate(invalid="ignore", over="ignore"):
                    errors = np.abs(widen(want) - exact)
                    slack = errors[np.isfinite(errors)].max(initial=0.0)
                    nearest = np.clip(widen(got), exact - slack, exact + slack).astype(want.dtype)
                want = np.where(np.isfinite(errors) & np.isfinite(got), nearest, want)
            if mismatch := self.comparison.of(got, want, f"output {index}"):
                return mismatch.message
        return None
