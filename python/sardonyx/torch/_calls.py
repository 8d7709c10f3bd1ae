"""What is to be exported, as a module, and the arguments of one call to it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from sardonyx._errors import InputError


class Subject:
    """A module, a function or an `ExportedProgram`. `module` calls it."""

    def __init__(self, given: Any) -> None:
        import torch

        self.program = given if isinstance(given, torch.export.ExportedProgram) else None
        self.function, self.name = None, type(given).__name__
        if self.program:
            self.module = given.module()
        elif isinstance(given, torch.nn.Module):
            self.module = given
        elif callable(given):
            self.function, self.name = given, getattr(given, "__name__", self.name)
            self.module = module_of(given, _modules_used_by(given))
        else:
            raise InputError(
                f"expected a torch.nn.Module, a function or an ExportedProgram, got a {self.name}"
            )
        state = *self.module.parameters(), *self.module.buffers()
        if any(map(torch.nn.parameter.is_lazy, state)):
            raise InputError(f"{self.name} has lazy weights: call it once, so that they have their sizes")
        self.changing: set[str] = set()  # The buffers that a call was seen to change.

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(part, part.training) for part in self.module.modules()]
        for part in self.module.children() if self.function else [self.module]:
            with contextlib.suppress(NotImplementedError):  # An ExportedProgram's mode is fixed.
                part.eval()
        try:
            yield
        finally:
            for part, training in modes:
                part.training = training

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Undoes what the block does to the module, so that every call starts from one state."""
        import torch

        attributes = [(part, dict(vars(part))) for part in self.module.modules()]
        internal = vars(torch.nn.Module()).keys() - {"_buffers"}
        held = [value for _, each in attributes for key, value in each.items() if key not in internal]
        containers = [(each, each.copy()) for each in _containers(held, set())]
        saved = {name: _Saved(part, key, tensor) for name, part, key, tensor in self._state(parameters=True)}
        try:
            yield
        finally:
            # All are looked at first, since restoring one restores those that share its memory.
            for name in [name for name, each in saved.items() if each.has_changed()]:
                self.changing.add(name)
                saved[name].restore()
            for part, earlier in attributes:
                vars(part).clear()
                vars(part).update(earlier)
            for container, contents in containers:
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(contents)

    @contextlib.contextmanager
    def on_copies(self) -> Iterator[None]:
        """While a call is traced. An exporter would store a buffer as the call has left it."""
        changing = [each[1:] for each in self._state(parameters=False) if each[0] in self.changing]
        for part, key, tensor in changing:
            setattr(part, key, tensor.clone())
        try:
            yield
        finally:
            for part, key, tensor in changing:
                setattr(part, key, tensor)

    def _state(self, parameters: bool) -> Iterator[tuple[str, Any, str, Any]]:
        import torch

        for prefix, part in self.module.named_modules():
            plain = [(key, value) for key, value in vars(part).items() if isinstance(value, torch.Tensor)]
            held = [*part.named_buffers(recurse=False, remove_duplicate=False), *plain]
            if parameters:
                held += [each for each in part._parameters.items() if _is_plain(each[1])]
            for key, tensor in held:
                yield f"{prefix}.{key}", part, key, tensor

    def dynamic_axes(self, call: Call, shapes: Any) -> list[dict[int, Any]]:
        """The dynamic axes of each tensor, from a description that follows the arguments."""
        import torch

        if self.program and not shapes:
            names = self.program.graph_signature.user_inputs
            examples = [node.meta.get("val") for node in self.program.graph.nodes if node.name in names]
            return [
                {axis: str(size) for axis, size in enumerate(each.shape) if isinstance(size, torch.SymInt)}
                for each in examples
                if isinstance(each, torch.Tensor)
            ]
        if isinstance(shapes, Mapping):
            positional = list(inspect.signature(self.function or self.module.forward).parameters)[
                : len(call.args)
            ]
            if unknown := set(shapes).difference(positional, call.kwargs):
                raise InputError(
                    f"dynamic_shapes names {unknown}; the arguments are {[*positional, *call.kwargs]}"
                )
            shapes = [shapes.get(name) for name in (*positional, *call.kwargs)]
        return list(_axes_per_tensor([*call.args, *call.kwargs.values()], shapes)) if shapes else []


class _Saved:
    """A tensor of a module: where it is held, its memory, and a copy of its elements."""

    def __init__(self, part: Any, key: str, tensor: Any) -> None:
        self._part, self._key, self._tensor = part, key, tensor
        self._memory, self._copy = tensor.data, tensor.data.clone()

    def has_changed(self) -> bool:
        return getattr(self._part, self._key) is not self._tensor or _differ(self._tensor, self._copy)

    def restore(self) -> None:
        import torch

        memory, is_expanded = self._memory, not all(self._memory.stride())
        if _differ(memory, self._copy) and not is_expanded:
            with torch.inference_mode(memory.is_inference()):
                memory.copy_(self._copy)  # In place, since views of it and NumPy arrays must follow.
        self._tensor.data = self._copy if is_expanded else memory
        setattr(self._part, self._key, self._tensor)


def _is_plain(parameter: Any) -> bool:
    """Sparse, packed and absent weights cannot be compared, and no call changes them."""
    import torch

    is_dense = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided
    return is_dense and not parameter.is_meta and parameter.element_size() > 1


def _differ(tensor: Any, other: Any) -> bool:
    if tensor.equal(other):
        return False
    return tensor.shape != other.shape or bool(((tensor != other) & ~(tensor.isnan() & other.isnan())).any())


def _containers(values: Iterable[Any], seen: set[int]) -> Iterator[Any]:
    """The lists, dicts and such among these values and within them, where a module may keep a cache."""
    for value in values:
        if type(value) in (list, dict, set, deque, OrderedDict, defaultdict, tuple) and id(value) not in seen:
            seen.add(id(value))
            if not isinstance(value, tuple):
                yield value
            yield from _containers(value.values() if isinstance(value, dict) else value, seen)


def module_of(function: Callable[..., Any], parts: Mapping[str, Any]) -> Any:
    """A module that calls the function. An exporter finds the parameters that it uses in `parts`."""
    import torch

    class Wrapper(torch.nn.Module):
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        def train(self, mode: bool = True) -> Any:
            """The parts keep their modes: an ExportedProgram's module refuses to be asked."""
            self.training = mode
            return self

    wrapper = Wrapper().eval()
    for name, part in parts.items():
        wrapper._modules[name] = part
    return wrapper


def _modules_used_by(function: Any) -> dict[str, Any]:
    import torch

    used = {"self": getattr(function, "__self__", function)}
    if isinstance(function, functools.partial):
        used = _modules_used_by(function.func) | {"args": function.args, **function.keywords}
    if inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        used = {**variables.globals, **variables.nonlocals}
    for name, value in list(used.items()):
        if isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            used |= {f"{name}[{index}]": item for index, item in enumerate(items)}
    return {name: value for name, value in used.items() if isinstance(value, torch.nn.Module)}


class Call:
    """The arguments of one call. Their tensors become the graph's inputs, and all else is fixed."""

    def __init__(self, args: Any, kwargs: Mapping[str, Any]) -> None:
        import torch
        from torch.utils import _pytree

        self.args, self.kwargs = tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs)
        self.leaves, self.structure = _pytree.tree_flatten((self.args, self.kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        self.names = [f"input_{index}" for index in range(len(self.tensors))]

    def follow(self, first: Call) -> None:
        """Name each tensor as the same argument is named in the exported call: dicts may be in any order."""
        if len(self.tensors) != len(first.tensors):
            raise InputError(f"each of other_args must hold {len(first.tensors)} tensors, as args does")
        if self.structure != first.structure:
            names, paths = dict(zip(first._paths(), first.names, strict=True)), self._paths()
            if names.keys() == set(paths):
                self.names = [names[path] for path in paths]

    def _paths(self) -> list[str]:
        import torch
        from torch.utils import _pytree

        leaves = _pytree.tree_leaves_with_path((self.args, self.kwargs))
        return [_pytree.keystr(path) for path, leaf in leaves if isinstance(leaf, torch.Tensor)]

    def copies(self) -> tuple[Any, ...]:
        """A module may change its arguments in place, and one tensor may be given twice."""
        return tuple(tensor.detach().clone() for tensor in self.tensors)

    def apply(self, function: Callable[..., Any], tensors: Iterable[Any]) -> dict[int, Any]:
        """Call with other tensors in the same places. Gives the leaves of the result, by place."""
        import torch
        from torch.utils import _pytree

        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = _pytree.tree_unflatten(leaves, self.structure)
        return dict(enumerate(leaves_of(function(*args, **kwargs))))


def leaves_of(value: Any) -> Iterator[Any]:
    """PyTorch looks inside a dataclass only if it was registered."""
    from torch.utils import _pytree

    for leaf in _pytree.tree_leaves(value):
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from leaves_of([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
        else:
            yield leaf


def _axes_per_tensor(value: Any, shapes: Any) -> Iterator[dict[int, Any]]:
    import torch

    if isinstance(value, torch.Tensor):
        axes = shapes.items() if isinstance(shapes, Mapping) else enumerate(shapes or ())
        dynamic = {axis: dim for axis, dim in axes if dim is not None and not isinstance(dim, int)}
        # The tracing exporter writes past its arrays for any other axis.
        if outside := [axis for axis in dynamic if axis not in range(-value.ndim, value.ndim)]:
            raise InputError(f"dynamic_shapes names the axis {outside[0]!r} of a tensor with {value.ndim}")
        yield {axis % value.ndim: dim for axis, dim in dynamic.items()}
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _axes_per_tensor(item, (shapes or {}).get(key))
    elif isinstance(value, tuple | list):
        if shapes is not None and len(shapes) != len(value):
            raise InputError(f"dynamic_shapes must have {len(value)} entries here, got {shapes!r}")
        for index, item in enumerate(value):
            yield from _axes_per_tensor(item, None if shapes is None else shapes[index])
