"""PyTorch's three exporters behind one interface, and running what they write."""

from __future__ import annotations

import importlib
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx

from sardonyx._errors import Error
from sardonyx.testing._compare import to_numpy
from sardonyx.testing._targets import Target
from sardonyx.torch._calls import Call, Subject, module_of

# The torch.export exporter writes nothing older, and converts down only where it happens to be able to.
_FIRST_DYNAMO_OPSET = 18

# From the input tensors, results by any key.
Forward = Callable[[Sequence[Any]], Mapping[Any, Any]]


class ExportError(Error):
    """PyTorch could not export the module, so nothing was compared."""

    __module__ = "sardonyx.torch"


class Exported(NamedTuple):
    model: onnx.ModelProto
    keys: list[Any]  # Of its outputs.

    @property
    def opset(self) -> int:
        return max((int(entry.version) for entry in self.model.opset_import if not entry.domain), default=0)

    def feeds(self, call: Call) -> dict[str, Any]:
        declared = {value.name: value.type.tensor_type for value in self.model.graph.input}
        return {
            name: like(to_numpy(tensor), onnx.helper.tensor_dtype_to_np_dtype(declared[name].elem_type))
            for name, tensor in zip(call.names, call.tensors, strict=True)
            if name in declared  # An exporter may drop an input that nothing reads.
        }

    def run(self, target: Target, calls: Sequence[Call]) -> list[list[Any]]:
        try:
            loaded = target.load(self.model)
            results = [loaded.run(self.feeds(call)) for call in calls]
        except Exception as error:
            error.add_note(f"The export at opset {self.opset} worked, but {target} could not run it.")
            raise
        # A value may be an output twice, and a list of tensors is one sequence in a scripted graph.
        listed = ([result[output.name] for output in self.model.graph.output] for result in results)
        return [
            [item for value in each for item in (value if isinstance(value, list) else [value])]
            for each in listed
        ]


def like(value: Any, dtype: np.dtype[Any]) -> Any:
    """The exporters write a complex tensor as a real one, with its two parts along a last axis."""
    is_split = isinstance(value, np.ndarray) and value.dtype.kind == "c" and dtype.kind != "c"
    return np.stack([value.real, value.imag], -1) if is_split else value


@dataclass(frozen=True)
class Exporter:
    """How to export at one opset. `kind` is "dynamo", "trace" or "script"."""

    subject: Subject
    call: Call
    kind: str
    opset: int | None
    axes: Sequence[dict[int, Any]]
    keep_initializers: bool

    @staticmethod
    def choose(subject: Subject, kind: str, opset: int | None) -> str:
        import torch

        if kind != "dynamo" and isinstance(subject.module, torch.jit.ScriptModule):
            return "script"
        if kind == "auto":
            return "trace" if opset is not None and opset < _FIRST_DYNAMO_OPSET else "dynamo"
        return kind

    def export(self, forward: Forward | None = None) -> Exported:
        """`forward` takes the place of a plain call."""
        import torch

        failed = (
            f"{self.subject.name} could not be exported with {self.kind} at opset {self.opset or 'default'}"
        )
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), self.subject.restoring():
            for category in (
                DeprecationWarning,
                FutureWarning,
            ):  # Of the older exporter, which was asked for.
                warnings.simplefilter("ignore", category)
            path, keys = f"{folder}/model.onnx", list[Any]()
            try:
                torch.onnx.export(self._flat(forward, keys), self.call.copies(), path, **self._options())
            except Exception as error:
                raise ExportError(f"{failed}: {str(error.__cause__ or error).strip()}") from error
            exported = Exported(onnx.load(path), keys)
        if self.opset is not None and exported.opset != self.opset:
            raise ExportError(f"{failed}: the exporter wrote opset {exported.opset} instead")
        return exported

    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = {
            "opset_version": self.opset,
            "dynamo": self.kind == "dynamo",
            "verbose": False,
        }
        options |= {"input_names": self.call.names, "keep_initializers_as_inputs": self.keep_initializers}
        if self.kind == "dynamo":
            shapes = (tuple(each or None for each in self.axes),) if any(self.axes) else None
            return options | {"dynamic_shapes": shapes}
        axes = {
            name: {axis: dim if isinstance(dim, str) else f"{name}_{axis}" for axis, dim in each.items()}
            for name, each in zip(self.call.names, self.axes, strict=False)
        }
        return options | {"dynamic_axes": axes}

    def _flat(self, forward: Forward | None, keys: list[Any]) -> Any:
        """Tensors in and tensors out: the exporters each have their own rules for anything else."""
        import torch

        subject, inner = self.subject, self.subject.module
        if self.kind == "script":
            inner = _jit("script")(subject.function or inner)

        def flat(*tensors: Any) -> tuple[Any, ...]:
            with subject.on_copies():
                results = forward(tensors) if forward else self.call.apply(inner, tensors)
            # A size is an output where the exporter follows it. Any other number is a constant.
            kept = {
                key: torch.scalar_tensor(value, dtype=torch.int64)
                if isinstance(value, torch.SymInt)
                else value
                for key, value in results.items()
                if isinstance(value, torch.Tensor | torch.SymInt)
            }
            keys[:] = kept
            return tuple(kept.values())

        module = module_of(flat, {"inner": inner} if isinstance(inner, torch.nn.Module) else {})
        if self.kind != "script":
            return module
        # Only the wrapper is traced: the trace takes in the scripted module whole, control flow included.
        with subject.restoring():
            return _jit("trace")(module, self.call.copies(), check_trace=False)


def _jit(name: str) -> Any:
    """PyTorch 2.16 has dropped the public names of `script` and `trace`."""
    return getattr(importlib.import_module(f"torch.jit._{name}"), name)
