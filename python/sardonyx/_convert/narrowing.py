"""float16 and bfloat16: writes into the file what `precision=` does while it lowers, by the same rule.

The engine says which dtypes follow a precision and which inputs are exact. Shape arithmetic keeps its type,
and constants are clamped to the range.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, defs, helper

from sardonyx import _core
from sardonyx._convert import graphs
from sardonyx._convert.data import Feeds, Sample
from sardonyx._convert.network import Array, Network, bytes_of
from sardonyx._convert.observing import tapped
from sardonyx._convert.scheme import Overflow, Plan, Site, form_in
from sardonyx._dtypes import DTYPES_BY_ONNX_CODE, DType
from sardonyx._errors import Error
from sardonyx._read.graph import opsets_of
from sardonyx._read.operators import canonical_domain

_SHAPE_READERS = ("Shape", "Size")
# Exporters write "never" in a mask as minus this, or as anything up to the lowest float.
_LEAST_MASK = 1e9


@dataclass(frozen=True)
class _Ports:
    """The inputs and outputs of a node that follow the precision."""

    inputs: Sequence[int]
    outputs: Sequence[int]


class Narrowing:
    def __init__(self, network: Network, to: DType, feeds: Feeds | None) -> None:
        self._network, self._to = network, to
        self._limit = float(ml_dtypes.finfo(to.numpy).max)
        self._opsets = opsets_of(network.skeleton)
        self._types = _element_types(network, feeds)
        self._stored: dict[str, TensorProto] = {}
        self._ports: dict[Site, _Ports] = {}
        self.left_out: dict[str, str] = {}

        floats = [name for name in network.constants if self._follows(name)]
        self._peaks = {name: _peak(network.array(name)) for name in floats}
        # Shape arithmetic, and whether a constant past the range goes into it.
        self._formulas = {
            name: self._peaks.get(name, 0) > self._limit
            for name, tensor in network.constants.items()
            if math.prod(tensor.dims) <= _core.MAX_KNOWN_ELEMENTS
        }
        for node in network.nodes:
            self._classify(node)
        self.sites: Sequence[Site] = list(self._ports)
        self.description = f"{to} weights and arithmetic"

    def _follows(self, name: str) -> bool:
        code = self._types.get(name)
        return code is not None and code != self._to.onnx == _core.working_type(code, self._to.onnx)

    def _classify(self, node: NodeProto) -> None:
        inputs = [name for name in node.input if name]
        if graphs.subgraphs(node) or graphs.identity_of(node) in self._network.constants:
            return
        if graphs.is_standard(node, *_SHAPE_READERS) or all(name in self._formulas for name in inputs):
            fills = [self._network.store.array(a.t) for a in node.attribute if a.HasField("t")]
            is_large = any(self._formulas.get(name) for name in inputs) or any(
                "float" in fill.dtype.name and _peak(fill) > self._limit for fill in fills
            )
            self._formulas |= dict.fromkeys(node.output, is_large)
            return
        domain = canonical_domain(node.domain)
        floats = [index for index, name in enumerate(node.input) if self._follows(name)]
        following = [index for index in floats if not _core.is_exact_input(domain, node.op_type, index)]
        if graphs.is_standard(node, "Cast") and self._follows(node.output[0]):
            ports: _Ports | None = _Ports(following, [0])
        elif following:
            ports = self._ports_by_schema(node, following)
        else:
            return
        if ports is None:
            reason = f"ONNX has no {self._to} form of {node.op_type} with these inputs"
            self.left_out[graphs.identity_of(node)] = reason
            return
        names = [*(node.input[i] for i in ports.inputs), *(node.output[i] for i in ports.outputs)]
        weights = [self._network.constants[n] for n in names if n in self._peaks and n not in self._formulas]
        forms = [str(self._to), str(DTYPES_BY_ONNX_CODE[self._types[names[0]]])]
        self._ports[Site([node], forms, sum(map(bytes_of, weights)))] = ports

    def _ports_by_schema(self, node: NodeProto, following: Sequence[int]) -> _Ports | None:
        """A type variable changes if it allows the dtype, and all of its inputs and outputs can change."""
        domain = canonical_domain(node.domain)
        try:
            schema = defs.get_schema(node.op_type, self._opsets.get(domain, 1), domain)
        except defs.SchemaError:
            return None
        inputs, outputs = (
            {index: formals[min(index, len(formals) - 1)] for index, name in enumerate(names) if name}
            for names, formals in ((node.input, schema.inputs), (node.output, schema.outputs))
        )
        variables = {inputs[i].type_str for i in following if f"tensor({self._to})" in inputs[i].types}
        variables -= {formal.type_str for index, formal in inputs.items() if index not in following}
        # A sequence takes its type from the tensors that go into it, and a schema cannot say so.
        if not variables or any("seq(" in text for formal in outputs.values() for text in formal.types):
            return None
        ports = _Ports(
            *([i for i, f in each.items() if f.type_str in variables] for each in (inputs, outputs))
        )
        if node.op_type == "CastLike" and ports.outputs:
            return ports if 1 in ports.inputs else None
        # An attribute may name the output's type, or else the input does.
        is_open = any(self._follows(node.output[i]) for i in outputs if i not in ports.outputs)
        if is_open and not ports.outputs:
            return None
        for index in ports.outputs:
            self._types.setdefault(node.output[index], self._types[node.input[ports.inputs[0]]])
        return ports

    def _values(self, site: Site) -> list[str]:
        node, ports = site.nodes[0], self._ports[site]
        return [*(node.input[i] for i in ports.inputs), *(node.output[i] for i in ports.outputs)]

    def overflows(self, samples: Sequence[Sample]) -> list[Overflow]:
        """Without samples, only constants are known, and those that look like masks are taken for such."""
        peaks = {
            name: (peak, samples[0] if samples else None)
            for name, peak in self._peaks.items()
            if peak > self._limit and (samples or _peak(self._network.array(name), _LEAST_MASK) > self._limit)
        }
        current = None

        def see(name: str, x: Array) -> None:
            if (peak := _peak(x)) > peaks.get(name, (self._limit,))[0]:
                peaks[name] = peak, current

        touching = defaultdict(list)
        for site in self.sites:
            for name in self._values(site):
                touching[name].append(site)
        if samples:
            computed = {name: self._types[name] for name in touching if name not in self._peaks}
            model = tapped(self._network, computed, see)
            for current in samples:
                model.run(current.feeds)

        found, waiting = [], sorted(peaks.keys() & touching.keys(), key=lambda name: (-peaks[name][0], name))
        reached = set()
        for start in waiting:
            sites: dict[Site, None] = {}
            frontier = [start]
            while frontier:
                if (name := frontier.pop()) in peaks and name not in reached:
                    reached.add(name)
                    sites |= dict.fromkeys(touching[name])
                    frontier += (value for site in touching[name] for value in self._values(site))
            if sites:
                found.append(Overflow(list(sites), *peaks[start]))
        return found

    def _narrow_constant(self, name: str) -> TensorProto:
        if name not in self._stored:
            array = self._network.array(name)
            if self._peaks[name] > self._limit:
                array = np.where(np.isinf(array), array, array.clip(-self._limit, self._limit))
            narrow = _core.Tensor(array).astype(self._to).numpy()
            self._stored[name] = self._network.store.add(
                self._network.names.fresh(f"{name}_{self._to}"), narrow
            )
        return self._stored[name]

    def build(self, plan: Plan) -> ModelProto:
        """Each value that a converted node touches is made in both types, and the unread ones are pruned."""
        chosen = [site for site in self.sites if form_in(plan, site)]
        ports = {graphs.identity_of(site.nodes[0]): self._ports[site] for site in chosen}
        touched = list(dict.fromkeys(name for site in chosen for name in self._values(site)))
        constants = {name: self._narrow_constant(name) for name in touched if name in self._peaks}
        skeleton = graphs.copy_of(self._network.skeleton)
        skeleton.graph.initializer.extend(constants.values())
        names = self._network.names.copy()
        narrow = {n: constants[n].name if n in constants else names.fresh(f"{n}_{self._to}") for n in touched}

        def narrowed(values: Iterable[str]) -> Iterator[NodeProto]:
            for name in values:
                if name in narrow and name not in constants:
                    yield from self._narrowing_nodes(name, narrow[name], names)

        def convert(graph: GraphProto) -> Iterator[NodeProto]:
            yield from narrowed(graphs.names_given(graph))
            for node in graph.node:
                own = ports.get(graphs.identity_of(node), _Ports([], []))
                outputs = list(node.output)
                for index in [0] if graphs.is_standard(node, *_SHAPE_READERS) else own.inputs:
                    node.input[index] = narrow.get(node.input[index], node.input[index])
                for index in own.outputs:
                    node.output[index] = narrow[outputs[index]]
                if own.outputs and node.op_type == "Cast":
                    next(
                        attribute for attribute in node.attribute if attribute.name == "to"
                    ).i = self._to.onnx
                yield node
                for name in (outputs[index] for index in own.outputs):
                    yield helper.make_node("Cast", [narrow[name]], [name], to=self._types[name])
                yield from narrowed(name for index, name in enumerate(outputs) if index not in own.outputs)

        graphs.edit_graphs(skeleton.graph, convert)
        graphs.prune(skeleton.graph)
        return skeleton

    def _narrowing_nodes(self, wide: str, narrow: str, names: graphs.Names) -> Iterator[NodeProto]:
        if self._formulas.get(wide):
            dtype = DTYPES_BY_ONNX_CODE[self._types[wide]]
            for op_type, limit in (("Max", -self._limit), ("Min", self._limit)):
                bound, clamped = names.fresh(f"{wide}_limit"), names.fresh(f"{wide}_clamped")
                yield helper.make_node("Constant", [], [bound], value=_core.Tensor(limit, dtype).to_proto())
                yield helper.make_node(op_type, [wide, bound], [clamped])
                wide = clamped
        yield helper.make_node("Cast", [wide], [narrow], to=self._to.onnx)


def _peak(x: Array, below: float = math.inf) -> float:
    """The largest finite magnitude."""
    magnitudes = abs(x)
    with np.errstate(over="ignore", invalid="ignore"):
        peak = float(magnitudes.max(initial=0))
        return peak if peak < below else float(magnitudes.max(initial=0, where=magnitudes < below))


def _is_inferred(node: NodeProto) -> bool:
    domain = canonical_domain(node.domain)
    if not defs.has(node.op_type, domain):
        return False
    return defs.get_schema(node.op_type, domain=domain).has_type_and_shape_inference_function


def _element_types(network: Network, feeds: Feeds | None) -> dict[str, int]:
    """By onnx's inference. That stops at vendors' operators and a few others, whose types a run shows."""
    skeleton = graphs.copy_of(network.skeleton)
    nodes = [node for node in skeleton.graph.node if not _is_inferred(node)]
    if unknown := [name for node in nodes for name in node.output if name]:
        model = network.load(network.skeleton)
        with contextlib.suppress(Error):  # Made-up feeds may be refused; those nodes then stay as they are.
            for name, value in model.run(feeds or model.random_inputs(), unknown).items():
                if isinstance(value, np.ndarray):
                    declared = helper.make_tensor_value_info(name, DType(value.dtype).onnx, None)
                    skeleton.graph.value_info.append(declared)
    types: dict[str, int] = {}
    for graph in graphs.graphs_in(onnx.shape_inference.infer_shapes(skeleton).graph):
        values = (*graph.input, *graph.value_info, *graph.output)
        types |= {v.name: v.type.tensor_type.elem_type for v in values if v.type.tensor_type.elem_type}
    return types | {name: tensor.data_type for name, tensor in network.constants.items()}
