"""int8, int4 and float8: weights as codes behind DequantizeLinear, and for int8 the activations too."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto
from rich.progress import Progress

from sardonyx._convert import graphs, rounding
from sardonyx._convert.calibration import Calibration
from sardonyx._convert.data import Feeds, Sample
from sardonyx._convert.network import Array, Network, bytes_of
from sardonyx._convert.readers import Reader, find_readers
from sardonyx._convert.scheme import Overflow, Plan, Site, form_in
from sardonyx._convert.writer import FLOAT8, FLOAT_PRODUCT, INT4, INT8, INTEGER_PRODUCT, Writer, matrix_order
from sardonyx._dtypes import DTYPES_BY_ONNX_CODE, DType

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
                for reader in readers:
                    self.left_out[graphs.identity_of(reader.node)] = "its weights are not all finite"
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
        name = self._network.names.fresh(f"{name}_{role}")
        return self._network.store.add(name, np.asarray(array, order="C"))

    def _site(self, readers: Sequence[Reader]) -> Site:
        weight = self._network.constants[readers[0].weight]
        dtype = DTYPES_BY_ONNX_CODE[weight.data_type]
        forms = [*_WEIGHT_FORMS[self._to], str(dtype)]
        if dtype is DType.float32 and any(map(self._has_range, readers)):
            forms[:1] = INTEGER_PRODUCT, FLOAT_PRODUCT
        return Site([reader.node for reader in readers], forms, bytes_of(weight))

    def _has_range(self, reader: Reader) -> bool:
        return reader.factor is not None and reader.factor.name in self._ranges

    def dynamic(self) -> "Quantizing | None":
        """The same with each activation's range found at run time. None if no activation is quantized."""
        other = copy.copy(self)
        other._is_dynamic = True
        return other if any(INTEGER_PRODUCT in site.forms for site in self.sites) else None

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
        changes = defaultdict(list)
        for site in self.sites:
            if form := form_in(plan, site):
                tensors = self._tensors(site, form)
                for reader in self._readers[site]:
                    changes[graphs.identity_of(reader.node)].append((site, reader, form, tensors))
        skeleton, names = graphs.copy_of(self._network.skeleton), self._network.names.copy()
        top = Writer(self._network, names)

        def convert(graph: GraphProto) -> Iterator[NodeProto]:
            writer, here = Writer(self._network, names), set(map(graphs.identity_of, graph.node))
            for node in graph.node:
                for site, reader, form, tensors in changes.get(graphs.identity_of(node), ()):
                    # ONNX Runtime fails to load a product whose DequantizeLinear reads an outer graph's
                    # codes, unless it is an integer product.
                    home = writer if here.issuperset(map(graphs.identity_of, site.nodes)) else top
                    home.tensors |= {tensor.name: tensor for tensor in tensors}
                    is_table = any(each.takes_rows for each in self._readers[site])
                    if reader.takes_rows and form not in (INT4, FLOAT8):
                        node = writer.look_up(node, reader, tensors)
                    elif form == INTEGER_PRODUCT and self._has_range(reader):
                        x = node.input[0]
                        fixed = None if self._is_dynamic else self._ranges[x]
                        node.input[reader.index] = writer.weight(reader, form, tensors, is_table)
                        node = writer.integer_product(node, reader, self._smoothings.get(x), fixed)
                    else:
                        node.input[reader.index] = home.weight(reader, form, tensors, is_table)
                writer.nodes.append(node)
            graph.initializer.extend(writer.tensors.values())
            yield from writer.nodes

        graphs.edit_graphs(skeleton.graph, convert)
        graphs.set_nodes(skeleton.graph, [*top.nodes, *skeleton.graph.node])
        skeleton.graph.initializer.extend(top.tensors.values())
        skeleton.graph.initializer.extend(self._smoothings.values())
        skeleton.graph.initializer.extend(tensor for pair in self._ranges.values() for tensor in pair)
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
        order = matrix_order(weight.ndim, axis)
        arranged = np.ascontiguousarray(weight.transpose(order), np.float32)
        matrix, moments = arranged.reshape(-1, arranged.shape[-1]), self._calibration.moments(readers)
        dtype = np.float32 if weight.dtype == np.float64 else weight.dtype
        divisors = self._calibration.divisors.get(readers[0].node.input[0])
        if form == INTEGER_PRODUCT and moments and divisors is not None:
            matrix = matrix * divisors[:, None]
            moments = rounding.Moments(moments.hessian / np.outer(divisors, divisors), moments.rows)
        if form == INT4:
            # In float32, the scales would add a quarter to the codes.
            blocks = rounding.to_int4(matrix, DType.bfloat16.numpy if weight.itemsize > 2 else dtype, moments)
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
