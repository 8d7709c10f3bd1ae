"""Loading and running a model."""

import contextlib
import html
import numbers
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx

from sardonyx import _core, _inputs
from sardonyx._custom import CustomOp
from sardonyx._dtypes import DType, DTypeLike
from sardonyx._errors import InputError, TimeoutError, UnsupportedError
from sardonyx._profile import Event, Profile, explanation
from sardonyx._read import types
from sardonyx._read.graph import opsets_of, read_graph
from sardonyx._read.sources import OpenModel, Source, open_model
from sardonyx._read.types import ValueInfo
from sardonyx._read.weights import Key, Weights

_PRECISIONS = (DType.float64, DType.float32, DType.float16, DType.bfloat16)
_MATMUL_PRECISIONS = ("float32", "tf32", "bfloat16")  # As runtime::MatmulPrecision numbers them.
MAX_THREADS = 1024
_PICKLE_VERSION = 2


def load(
    source: Source,
    target: str = "cpu",
    threads: int | None = None,
    optimize: bool = True,
    precision: DTypeLike = None,
    memory_limit: int | None = None,
    custom_ops: Iterable[CustomOp] = (),
    base_dir: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    matmul_precision: str | None = None,
) -> "Model":
    """Read an ONNX model.

    source: a path (binary, or one of onnx's text formats by its extension), bytes, a binary file object,
        an `onnx.ModelProto`, or "hf://organization/repository/file.onnx".
    target: "cpu", "cuda", "cuda:1" or "cuda-sim", in any letter case.
    threads: None for the cores that the affinity mask and the cgroup quota allow.
    optimize: False for no fusion and no change of layout.
    precision: "float64", "float32", "float16" or "bfloat16", to compute the model's floats in that type.
    memory_limit: bytes of working memory, past which a run raises `OutOfMemoryError`.
    custom_ops: `CustomOp`s for operators that are computed in Python.
    base_dir: where external data lies, for a source that is not a path.
    revision: a branch, tag or commit, for hf://.
    matmul_precision: "tf32" or "bfloat16", to let the factors of float32 MatMul and Conv be rounded that far
        where the target is then quicker. Sums and all else stay float32.
    """
    options = checked_options(
        target, threads, optimize, precision, memory_limit, custom_ops, matmul_precision
    )
    with open_model(source, base_dir, revision) as opened:
        return Model(opened, {}, options)


def checked_options(
    target: str,
    threads: int | None,
    optimize: bool,
    precision: DTypeLike = None,
    memory_limit: int | None = None,
    custom_ops: Iterable[CustomOp] = (),
    matmul_precision: str | None = None,
) -> dict[str, Any]:
    """Those of `load`, as a Model keeps them."""
    if not isinstance(target, str):
        raise InputError(f"target must be a name such as 'cpu', got {target!r}.")
    if threads is not None and not (hasattr(threads, "__index__") and 1 <= threads <= MAX_THREADS):
        raise InputError(f"threads must be None or from 1 to {MAX_THREADS}, got {threads!r}.")
    if memory_limit is not None and not (
        isinstance(memory_limit, numbers.Real) and 0 <= memory_limit < 2**63
    ):
        raise InputError(f"memory_limit must be None or a number of bytes, got {memory_limit!r}.")
    if precision is not None and not any(allowed == precision for allowed in _PRECISIONS):
        raise InputError(f"precision must be one of {', '.join(_PRECISIONS)}, got {precision!r}.")
    matmul_precision = "float32" if matmul_precision is None else str(matmul_precision).strip().lower()
    if matmul_precision not in _MATMUL_PRECISIONS:
        raise InputError(
            f"matmul_precision must be one of {', '.join(_MATMUL_PRECISIONS)}, got {matmul_precision!r}."
        )
    custom_ops = [custom_ops] if isinstance(custom_ops, CustomOp) else list(custom_ops)
    if not all(isinstance(op, CustomOp) for op in custom_ops):
        raise InputError(f"custom_ops must hold sardonyx.CustomOp objects, got {custom_ops!r}.")

    return {
        "target": str(target),
        "threads": threads,
        "optimize": bool(optimize),
        "precision": None if precision is None else str(DType(precision)),
        "memory_limit": memory_limit,
        "custom_ops": custom_ops,
        "matmul_precision": matmul_precision,
    }


class Model:
    """A model on a target, made by `load`. Many threads may run it at once, and it can be pickled."""

    __module__ = "sardonyx"

    inputs: list[ValueInfo]
    """The inputs that must be fed."""
    overridable_inputs: list[ValueInfo]
    """Initializers that may be fed by name. They are constants in the runs that do not feed them."""
    outputs: list[ValueInfo]
    metadata: dict[str, str]
    """The model's `metadata_props`."""
    opsets: dict[str, int]
    """The version of each imported domain; "" is the default one."""
    target: str
    threads: int

    def __init__(
        self, opened: OpenModel, weights: dict[Key, _core.Constant], options: Mapping[str, Any]
    ) -> None:
        proto = opened.skeleton
        self._skeleton, self._weights, self._options = proto, weights, options
        with contextlib.ExitStack() as files:
            self._graph = read_graph(
                proto, Weights(opened, files, weights, options["threads"] or 0), options["custom_ops"]
            )
        declared = [types.value_info(value) for value in proto.graph.input]
        self._session = _core.Session(
            self._graph,
            _input_specs(proto.graph, declared),
            options["target"],
            options["threads"] or 0,
            options["optimize"],
            DType(options["precision"]).onnx if options["precision"] else 0,
            -1 if options["memory_limit"] is None else int(options["memory_limit"]),
            _MATMUL_PRECISIONS.index(options["matmul_precision"]),
        )

        initialized = {tensor.name for tensor in proto.graph.initializer}
        initialized |= {sparse.values.name for sparse in proto.graph.sparse_initializer}
        self.inputs = [value for value in declared if value.name not in initialized]
        self.overridable_inputs = [value for value in declared if value.name in initialized]
        self.outputs = [types.value_info(value) for value in proto.graph.output]
        self.metadata = {entry.key: entry.value for entry in proto.metadata_props}
        self.opsets = opsets_of(proto)
        self.target = self._session.device()
        self.threads = self._session.threads()
        self._input_names = [value.name for value in self.inputs]
        self._output_names = [value.name for value in self.outputs]
        self._run = self._session.run

    def run(
        self,
        feeds: Mapping[str, Any] | None = None,
        outputs: Sequence[str] | None = None,
        as_tensors: bool = False,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Run the model, and return its outputs by name, in the graph's order.

        feeds: by input name, arrays, scalars, nested lists, `Tensor`s or anything with `__dlpack__`.
        outputs: names of any values in the graph, to return instead of its outputs.
        as_tensors: return `Tensor`s, left on the target, instead of NumPy arrays.
        timeout: seconds after which the run is stopped, and raises `TimeoutError`.
        """
        if isinstance(outputs, dict):
            raise InputError(
                "run takes the feeds first: run(feeds, outputs). ONNX Runtime has them the other way."
            )
        feeds, outputs = {} if feeds is None else feeds, [outputs] if type(outputs) is str else outputs
        if timeout is None:
            return self._run(feeds, outputs, as_tensors)
        return self._session.run_with(feeds, outputs, as_tensors, _deadline(timeout), None, None)

    def __call__(self, /, *positional: Any, **feeds: Any) -> Any:
        """Run on inputs given by position or keyword. Returns the one output, or a tuple."""
        if len(positional) > len(self._input_names):
            names = ", ".join(self._input_names)
            raise InputError(
                f"the model takes {len(self._input_names)} inputs ({names}), got {len(positional)}."
            )
        for name, data in zip(self._input_names, positional, strict=False):
            if name in feeds:
                raise InputError(f"input {name!r} is given twice, by position and by keyword.")
            feeds[name] = data
        results = self._run(feeds, None, False)
        names_out = self._output_names
        return results[names_out[0]] if len(names_out) == 1 else tuple(results[name] for name in names_out)

    def prepare(self, dims: Mapping[str, int] | None = None) -> None:
        """Lower the model and pack its weights now, instead of at the first run. `dims`: see `random_inputs`.

        Where a size or a branch depends on computed data, what follows it is still planned at the first run.
        """
        self._session.prepare(_inputs.blank_feeds(self.inputs, dims))

    def random_inputs(self, dims: Mapping[str, int] | None = None, seed: int = 0) -> dict[str, Any]:
        """Feeds of the declared types: normal floats, small integers, and ones for an input named a mask.

        `dims` sets dynamic extents by name, or as "x[0]" where they have none. The others are 1.
        """
        return _inputs.random_feeds(self.inputs, dims, seed)

    def profile(self, feeds: Mapping[str, Any] | None = None) -> Profile:
        """Time each kernel in one run, after another to warm up. Without feeds, on `random_inputs()`."""
        feeds = self.random_inputs() if feeds is None else feeds
        self._run(feeds, None, True)
        return Profile(self._events(feeds))

    def explain(self, feeds: Mapping[str, Any] | None = None) -> str:
        """The kernels of a run, where each runs and which nodes it computes. It runs the model once."""
        return explanation(self._events(self.random_inputs() if feeds is None else feeds))

    def trim(self) -> None:
        """Give working memory back. The next run takes it again."""
        self._session.trim()
        _core.release_spare_memory()

    @property
    def lowerings(self) -> int:
        """How many plans have been built. It stops growing once the kinds of input have been seen."""
        return self._session.lowerings()

    def _on(self, target: str) -> "Model":
        return Model(OpenModel(self._skeleton), self._weights, {**self._options, "target": target})

    def _events(self, feeds: Mapping[str, Any]) -> list[Event]:
        events: list[Any] = []
        self._session.run_with(feeds, None, False, None, None, events)
        return [Event(*fields) for fields in events]

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, values)) for values in (self.inputs, self.outputs))
        return f"<sardonyx.Model on {self.target}: ({inputs}) -> ({outputs})>"

    def _repr_html_(self) -> str:
        rows = (
            f"<tr><td>{role}</td><td>{html.escape(value.name)}</td><td>{html.escape(value.type)}</td></tr>"
            for role, values in (("input", self.inputs), ("output", self.outputs))
            for value in values
        )
        title = html.escape(f"{self._skeleton.graph.name or 'Model'}, {len(self._skeleton.graph.node)} nodes")
        return f"<p><b>{title}</b> on {self.target}</p><table>{''.join(rows)}</table>"

    def __reduce__(self) -> tuple[Any, ...]:
        weights = {key: constant.tensor() for key, constant in self._weights.items()}
        return _unpickle, (_PICKLE_VERSION, self._skeleton.SerializeToString(), weights, dict(self._options))


def _deadline(timeout: float) -> Callable[[], None]:
    """A function that raises once so many seconds have passed."""
    if not (isinstance(timeout, numbers.Real) and timeout >= 0):
        raise InputError(f"timeout must be None or a number of seconds, got {timeout!r}.")
    start = time.monotonic()

    def watch() -> None:
        if time.monotonic() - start >= timeout:
            raise TimeoutError(f"the run was stopped after its timeout of {timeout} seconds.")

    watch()
    return watch


def _unpickle(
    version: int, skeleton: bytes, weights: Mapping[Key, _core.Tensor], options: Mapping[str, Any]
) -> Model:
    """Stored pickles name this function, so it keeps its name and its module."""
    if version > _PICKLE_VERSION:
        raise UnsupportedError(f"this model was pickled by a newer Sardonyx (format {version}).")
    if version == 1:
        options = {**options, "matmul_precision": "float32"}
    constants = {key: _core.Constant(tensor) for key, tensor in weights.items()}
    return Model(OpenModel(onnx.ModelProto.FromString(skeleton)), constants, options)


def _input_specs(
    graph: onnx.GraphProto, declared: Sequence[ValueInfo]
) -> list[tuple[Any, str, list[int] | None]]:
    """Each input's type, and which of its axes are likely to stay fixed (0) or to equal one another."""
    tags: dict[str, int] = {}

    def tag(dim: int | str | None) -> int:
        return -1 if dim is None else 0 if isinstance(dim, int) else tags.setdefault(dim, len(tags) + 1)

    return [
        (types.input_type(proto.type), value.type, None if value.shape is None else [*map(tag, value.shape)])
        for proto, value in zip(graph.input, declared, strict=True)
    ]
