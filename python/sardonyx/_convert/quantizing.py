"""int8, int4 and float8: weights as codes behind DequantizeLinear, and for int8 the activations too."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper
from rich.progress import Progress

from sardonyx._convert import graphs, rounding
from sardonyx._convert.calibration import Calibration
from sardonyx._convert.data import Feeds, Sample
from sardonyx._convert.network import Array, Network, bytes_of
from sardonyx._convert.readers import Reader, find_readers
from sardonyx._convert.scheme import Overflow, Plan, Site, form_in
from sardonyx._dtypes import DTYPES_BY_ONNX_CODE, DType

INTEGER_PRODUCT = "int8"
# ONNX Runtime rounds the activations that meet a DequantizeLinear's weights, so where they must stay floats,
# the weights are a Cast and a Mul.
FLOAT_PRODUCT = "int8 weights and float activations"
INT8, INT4, FLOAT8 = "int8 weights", "int4 weights", "float8_e4m3fn weights"
_WEIGHT_FORMS = {DType.int8: [INT8], DType.int4: [INT4, INT8], DType.float8_e4m3fn: [FLOAT8]}
# Engines add the bias to the int32 sums, so it must fit there.
_LARGEST_BIAS_CODE = 2**30


class Quantizing:
    def __init__(self, network: Network, to: DType, feeds: Sequence[Feeds], bar: Progress) -> None:
        self._network, self._to = network, to
        self._is_dynamic = False
        self._stored: dict[tuple[Site, str], list[TensorProto]] = {}
        self.left_out: dict[str, str] = {}

        sharing = defaultdict(list)
        for reader in find_readers(network):
            sharing[reader.weight, reader.axis].append(reader)
        weights = []
        for (name, _), readers in sharing.items():
            if np.all(abs(network.array(name)) < np.finfo(np.float32).max):
                weights.append(readers)
            else:
                self.left_out |= {
                    graphs.identity_of(r.node): "its weights are not all finite" for r in readers
                }
        self._calibration = Calibration(network, weights)
        if feeds:
            self._calibration.find_moments(bar.track(feeds, description="calibrating"))
        if feeds and to is DType.int8:
            self._calibration.find_ranges(bar.track(feeds, description="finding ranges"))
        self._ranges = {
            name: [self._add(name, "scale", scale), self._add(name, "zero_point", zero_point)]
            for name, (scale, zero_point) in self._calibration.ranges.items()
        }
        self._smoothings = {
            name: self._add(name, "smoothing", 1 / divisors)
            for name, divisors in self._calibration.divisors.items()
        }
        self._readers = {self._site(readers): readers for readers in weights}
        self.sites: Sequence[Site] = list(self._readers)
        for site in bar.track(self.sites, description="rounding"):
            self._tensors(site, site.forms[0])

    def _add(self, name: str, role: str, array: Array) -> TensorProto:
        return self._network.store.add(
            self._network.names.fresh(f"{name}_{role}"), np.asarray(array, order="C")
        )

    def _site(self, readers: Sequence[Reader]) -> Site:
        weight = self._network.constants[readers[0].weight]
        dtype = DTYPES_BY_ONNX_CODE[weight.data_type]
        forms = [*_WEIGHT_FORMS[self._to], str(dtype)]
        if dtype is DType.float32 and any(map(self._has_range, readers)):
            forms[:1] = INTEGER_PRODUCT, FLOAT_PRODUCT
        return Site([reader.node for reader in readers], forms, bytes_of(weight))

    def _has_range(self, reader: Reader) -> bool:
        return reader.factor is not None and reader.factor.name in self._ranges

    def variants(self) -> list["Quantizing"]:
        """With calibrated and with dynamic activations, where any are quantized."""
        if not any(INTEGER_PRODUCT in site.forms for site in self.sites):
            return [self]
        dynamic = copy.copy(self)
        dynamic._is_dynamic = True
        return [self, dynamic]

    @property
    def description(self) -> str:
        is_calibrated = any(self._calibration.moments(readers) for readers in self._readers.values())
        scales = f"blocks of {rounding.BLOCK}" if self._to is DType.int4 else "a scale for each channel"
        text = f"{self._to} weights with {scales}, rounded {'by GPTQ' if is_calibrated else 'to nearest'}"
        if any(INTEGER_PRODUCT in site.forms for site in self.sites):
            text += f", and {'dynamic' if self._is_dynamic else 'calibrated'} uint8 activations"
        return text

    def overflows(self, samples: Sequence[Sample]) -> list[Overflow]:
        return []

    def build(self, plan: Plan) -> ModelProto:
        skeleton = graphs.copy_of(self._network.skeleton)
        changes = defaultdict(list)
        for site in self.sites:
            if form := form_in(plan, site):
                skeleton.graph.initializer.extend(self._tensors(site, form))
                for reader in self._readers[site]:
                    changes[graphs.identity_of(reader.node)].append((reader, form, self._tensors(site, form)))
        skeleton.graph.initializer.extend(tensor for pair in self._ranges.values() for tensor in pair)
        skeleton.graph.initializer.extend(self._smoothings.values())
        names = graphs.Names(skeleton.graph)

        def convert(graph: GraphProto) -> Iterator[NodeProto]:
            writer = _Writer(names)
            for node in graph.node:
                for reader, form, tensors in changes.get(graphs.identity_of(node), ()):
                    dtype = self._network.constants[reader.weight].data_type
                    if node.op_type == "Gather" and form not in (INT4, FLOAT8) and not reader.is_transposed:
                        node = writer.look_up(node, tensors, dtype)
                        continue
                    shape = self._network.constants[reader.weight].dims
                    node.input[reader.index] = writer.weight(reader, form, tensors, dtype, shape)
                    if form == INTEGER_PRODUCT and self._has_range(reader):
                        fixed = None if self._is_dynamic else self._ranges[node.input[0]]
                        node.input[0] = writer.activation(
                            node.input[0], self._smoothings.get(node.input[0]), fixed
                        )
                writer.nodes.append(node)
            yield from writer.nodes

        graphs.edit_graphs(skeleton.graph, convert)
        graphs.prune(skeleton.graph)
        return skeleton

    def _tensors(self, site: Site, form: str) -> list[TensorProto]:
        """The inputs of the weight's DequantizeLinear."""
        if (site, form) not in self._stored:
            readers = self._readers[site]
            parts = zip(("codes", "scale", "zero_point"), self._quantized(readers, form), strict=False)
            self._stored[site, form] = [self._add(readers[0].weight, *part) for part in parts]
        return self._stored[site, form]

    def _quantized(self, readers: Sequence[Reader], form: str) -> list[Array]:
        axis, weight = readers[0].axis, self._network.array(readers[0].weight)
        order = _matrix_order(weight.ndim, axis)
        arranged = np.ascontiguousarray(weight.transpose(order), np.float32)
        matrix, moments = arranged.reshape(-1, arranged.shape[-1]), self._calibration.moments(readers)
        dtype = np.float32 if weight.dtype == np.float64 else weight.dtype
        divisors = self._calibration.divisors.get(readers[0].node.input[0])
        if form == INTEGER_PRODUCT and moments and divisors is not None:
            matrix = matrix * divisors[:, None]
            moments = rounding.Moments(moments.hessian / np.outer(divisors, divisors), moments.rows)
        if form == INT4:
            blocks = rounding.to_int4(matrix, dtype, moments)
            assert blocks.zero_points is not None
            parts = [blocks.codes, blocks.scales, blocks.zero_points]
            return [part.T for part in parts] if (weight.ndim, axis) == (2, 0) else parts
        if form == FLOAT8:
            found = rounding.to_float8(matrix, dtype, moments)
        else:
            least = self._least_scales(readers, matrix.shape[1]) if form == INTEGER_PRODUCT else None
            found = rounding.to_int8(matrix, dtype, moments, least)
        parts = [found.codes.reshape(arranged.shape).transpose(np.argsort(order)), found.scales]
        # ONNX Runtime finds its integer kernels only where the zero point is written out.
        return [*parts, np.zeros(len(found.scales), np.int8)] if form == INTEGER_PRODUCT else parts

    def _least_scales(self, readers: Sequence[Reader], channels: int) -> Array:
        least = np.zeros(channels, np.float32)
        for node in (reader.node for reader in readers if self._has_range(reader)):
            if len(node.input) > 2 and node.input[2] in self._network.constants:
                bias = abs(self._network.array(node.input[2]))
                step = self._network.store.array(self._ranges[node.input[0]][0])
                bias = bias.ravel() if bias.shape in [(channels,), (1, channels)] else bias.max()
                least = np.maximum(least, bias / step / _LARGEST_BIAS_CODE)
        return least


def _matrix_order(rank: int, axis: int) -> list[int]:
    """The axes with the output channels last. A filter's input channels come just before, as in a patch."""
    others = [other for other in range(rank) if other != axis]
    return [*others[1:], others[0], axis] if axis == 0 else [*others, axis]


class _Writer:
    """The nodes of one graph."""

    def __init__(self, names: graphs.Names) -> None:
        self.nodes: list[NodeProto] = []
        self._names = names
        self._activations: dict[str, str] = {}

    def _add(self, op_type: str, inputs: Sequence[str], wish: str, **attributes: Any) -> str:
        output = self._names.fresh(wish)
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def _ints(self, values: Sequence[int], wish: str) -> str:
        return self._add("Constant", [], f"{wish}_ints", value_ints=values)

    def weight(
        self, reader: Reader, form: str, tensors: Sequence[TensorProto], dtype: int, shape: Sequence[int]
    ) -> str:
        how = {"axis": reader.axis}
        if form == INT4:
            how = {"axis": 1 - reader.axis if len(shape) == 2 else 0, "block_size": rounding.BLOCK}
        wish = f"{reader.weight}_dequantized"
        if form == FLOAT_PRODUCT:
            along = [-1] + [1] * (len(shape) - reader.axis - 1)
            scales = self._add("Reshape", [tensors[1].name, self._ints(along, wish)], tensors[1].name)
            x = self._add("Mul", [self._add("Cast", [tensors[0].name], wish, to=dtype), scales], wish)
        else:
            x = self._add("DequantizeLinear", [tensor.name for tensor in tensors], wish, **how)
        if form == INT4 and len(shape) > 2:
            order = _matrix_order(len(shape), reader.axis)
            x = self._add("Reshape", [x, self._ints([shape[axis] for axis in order], wish)], wish)
            x = self._add("Transpose", [x], wish, perm=np.argsort(order).tolist())
        if dtype != tensors[1].data_type:
            x = self._add("Cast", [x], wish, to=dtype)
        return self._add("Transpose", [x], wish, perm=[1, 0]) if reader.is_transposed else x

    def activation(self, x: str, smoothing: TensorProto | None, fixed: Sequence[TensorProto] | None) -> str:
        if x not in self._activations:
            smooth = self._add("Mul", [x, smoothing.name], f"{x}_smoothed") if smoothing else x
            codes = self._names.fresh(f"{x}_codes")
            if fixed:
                parameters = [tensor.name for tensor in fixed]
                self.nodes.append(helper.make_node("QuantizeLinear", [smooth, *parameters], [codes]))
            else:
                parameters = [self._names.fresh(f"{x}_{role}") for role in ("scale", "zero_point")]
                self.nodes.append(helper.make_node("DynamicQuantizeLinear", [smooth], [codes, *parameters]))
            self._activations[x] = self._add("DequantizeLinear", [codes, *parameters], f"{x}_dequantized")
        return self._activations[x]

    def look_up(self, gather: NodeProto, tensors: Sequence[TensorProto], dtype: int) -> NodeProto:
        """Gathers bytes and scales, so that no engine dequantizes the whole table. Returns the last node."""
        result = gather.output[0]
        last = self._ints([-1], result)
        codes, scales = (
            self._add("Gather", [t.name, gather.input[1]], f"{t.name}_rows") for t in tensors[:2]
        )
        scales = self._add("Unsqueeze", [scales, last], scales)
        if dtype != tensors[1].data_type:
            scales = self._add("Cast", [scales], scales, to=dtype)
        return helper.make_node(
            "Mul", [self._add("Cast", [codes], codes, to=dtype), scales], [result], gather.name
        )
