"""Name the submodule, and the line, at which a wrong export first leaves PyTorch.

The module is exported again with taps: what goes into each submodule and what comes out are outputs too.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from sardonyx.testing._compare import is_float, to_numpy, widen
from sardonyx.testing._targets import Target
from sardonyx.testing._verify.graph import Graph
from sardonyx.testing._verify.measure import LIMITS, coarsest, float_types, measure
from sardonyx.torch._calls import Call, Subject, leaves_of
from sardonyx.torch._exporters import Exported, Exporter, like

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n +(?!File )(\S.*))?')


class Tap(NamedTuple):
    """A tensor that the code of the submodule `owner` has made. The root is ""."""

    owner: str
    kind: str  # Its class.
    place: str
    number: int
    stack: str = ""  # Only an ExportedProgram says so itself.


def describe_culprit(exporter: Exporter, call: Call, target: Target) -> str:
    import torch

    subject = exporter.subject
    with subject.restoring(), torch.no_grad(), _recording() as intermediates:
        eager = {tap: to_numpy(tensor) for tap, tensor in _tapped(subject, call, call.copies()).items()}
    with subject.restoring(), torch.no_grad():
        again = {tap: to_numpy(tensor) for tap, tensor in _tapped(subject, call, call.copies()).items()}
    drawn = [tap for tap in eager if tap not in again or _error(again[tap], eager[tap]) > 0]
    if any(tap.place == "result" for tap in drawn):
        return f"PyTorch itself gives other numbers in each call, first in {_owner(subject, drawn[0])}"
    exported = exporter.export(lambda tensors: _tapped(subject, exporter.call, tensors))
    got = dict(zip(exported.keys, exported.run(target, [call])[0], strict=True))
    errors = {tap: _error(got[tap], want) if tap in got else np.inf for tap, want in eager.items()}
    at_the_end = max((error for tap, error in errors.items() if tap.place == "result"), default=0.0)
    usual, loose = LIMITS[coarsest(["float32", *float_types(eager.values())])]
    if at_the_end <= usual / 10:
        return f"With its submodules' outputs exposed it agrees, so try `sardonyx verify` on {target}."
    limit = min(loose, at_the_end / 4)
    names = dict(zip(exported.keys, (value.name for value in exported.model.graph.output), strict=True))
    discarded = _discarded(Graph(exported.model), names)
    first = next(tap for tap, error in errors.items() if error > limit and tap not in discarded)
    owner = _owner(subject, first)
    line = _user_line(first.stack)
    if not line and first in got:
        agreed = [name for tap, name in names.items() if errors.get(tap, np.inf) <= limit]
        line = _first_wrong_line(exported, names[first], agreed, intermediates, limit, target, call)
    lost = "" if first in got else ", which takes a branch that the export does not have"
    return (
        f"The first to differ is {owner}{lost}{f', at {line}' if line else _definition(subject, first.owner)}"
    )


def _owner(subject: Subject, tap: Tap) -> str:
    return f"submodule {tap.owner!r} ({tap.kind})" if tap.owner else f"the code of {subject.name} itself"


def _discarded(graph: Graph, names: Mapping[Tap, str]) -> set[Tap]:
    """The taps that no result depends on. A tap may be a copy of the value that the results read."""
    needed = set(graph.ancestors(name for tap, name in names.items() if tap.place == "result"))

    def is_needed(name: str) -> bool:
        index = graph.producer.get(name)
        if index is None or index in needed:
            return True
        return graph.nodes[index].op_type == "Identity" and is_needed(graph.reads[index][0])

    return {tap for tap, name in names.items() if not is_needed(name)}


def _error(got: Any, want: Any) -> float:
    want = like(want, got.dtype)
    if is_float(got.dtype) and is_float(want.dtype):
        got, want = widen(got), widen(want)
    return measure(got, want, atol=1e-7).max_rel


def _tapped(subject: Subject, call: Call, tensors: Sequence[Any]) -> dict[Tap, Any]:
    """The tapped tensors of one call, in the order in which they are made."""
    import torch

    taps, counts = dict[Tap, Any](), Counter[tuple[str, str]]()

    def tap(owner: str, kind: str, place: str, value: Any, stack: str = "") -> None:
        for leaf in leaves_of(value):
            if isinstance(leaf, torch.Tensor):
                counts[owner, place] += 1
                taps[Tap(owner, kind, place, counts[owner, place], stack)] = (
                    leaf.clone()
                )  # It may be overwritten.

    class Interpreter(torch.fx.Interpreter):
        def run_node(self, node: Any) -> Any:
            value = super().run_node(node)
            if node.op == "call_function":
                owner, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
                tap(owner, str(kind).rpartition(".")[2], node.name, value, node.meta.get("stack_trace") or "")
            return value

    with contextlib.ExitStack() as hooks:
        callers = [("", "")]
        for name, part in [] if subject.program else list(subject.module.named_modules())[1:]:
            if not isinstance(part, torch.jit.ScriptModule):
                who = name, type(part).__name__

                def enter(_: Any, args: Any, kwargs: Any, who: tuple[str, str] = who) -> None:
                    tap(*callers[-1], f"into {who[0]}", (args, kwargs))
                    callers.append(who)

                hooks.enter_context(part.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(
                    part.register_forward_hook(lambda _, __, out: tap(*callers.pop(), "out", out))
                )

        def interpret(*args: Any, **kwargs: Any) -> Any:
            leaves = torch.fx._pytree.tree_flatten_spec((args, kwargs), subject.module._in_spec)
            return Interpreter(subject.module).run(*leaves, enable_io_processing=False)

        tap(
            "",
            "",
            "result",
            list(call.apply(interpret if subject.program else subject.module, tensors).values()),
        )
    return taps


@contextlib.contextmanager
def _recording() -> Iterator[list[Any]]:
    """Every tensor that a PyTorch function gives within the block."""
    import torch
    from torch.utils import _pytree

    tensors: list[Any] = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            tensors.extend(
                each.clone() for each in _pytree.tree_leaves(result) if isinstance(each, torch.Tensor)
            )
            return result

    with Recorder():
        yield tensors


def _first_wrong_line(
    exported: Exported,
    wrong: str,
    agreed: list[str],
    eager: list[Any],
    limit: float,
    target: Target,
    call: Call,
) -> str:
    """Of the lines since the last taps that agree, the first whose result PyTorch never had."""
    graph = Graph(exported.model)
    region = graph.ancestors([wrong], set(graph.live).difference(graph.ancestors(agreed)))
    stacks = {index: _metadata(graph.nodes[index]).get("pkg.torch.onnx.stack_trace", "") for index in region}
    # What a line makes on the way to its result need not be anything that PyTorch has.
    results = {line: index for index in region if (line := _user_line(stacks[index]))}
    if len(results) > 1:
        feeds, outputs = exported.feeds(call), [graph.writes[index][0] for index in results.values()]
        graph.infer_types(feeds)
        values = target.run(*graph.cut(graph.ancestors(outputs), outputs, feeds))
        for line, index in sorted(results.items(), key=lambda item: item[1]):
            got = values[graph.writes[index][0]]
            if isinstance(got, np.ndarray) and is_float(got.dtype):
                alike = (each for each in eager if tuple(each.shape) == got.shape[: each.ndim])
                if all(_error(got, to_numpy(each)) > limit for each in alike):
                    return line
    return max(results, key=results.__getitem__, default="")


def _metadata(node: onnx.NodeProto) -> Mapping[str, str]:
    return {entry.key: entry.value for entry in node.metadata_props}


def _user_line(stack: str) -> str:
    """The innermost frame that is neither PyTorch's nor ours."""
    import torch

    libraries = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))
    frames = [
        frame for frame in _FRAME.findall(stack) if not frame[0].startswith((*libraries, "<eval_with_key>"))
    ]
    return "{}:{}\n      {}".format(*frames[-1]).rstrip() if frames else ""


def _definition(subject: Subject, owner: str) -> str:
    """For an exporter that records no lines."""
    if subject.program:
        return ""
    function = (
        subject.function if subject.function and not owner else subject.module.get_submodule(owner).forward
    )
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f", defined at {code.co_filename}:{code.co_firstlineno}" if code else ""
