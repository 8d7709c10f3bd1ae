"""Shows a function the values inside a run, in subgraphs too, and keeps none of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from onnx import GraphProto, NodeProto, helper

from sardonyx._convert import graphs
from sardonyx._convert.network import Array, Network
from sardonyx._custom import CustomOp
from sardonyx._dtypes import DTYPES_BY_ONNX_CODE
from sardonyx._model import Model

_DOMAIN = "sardonyx.convert"


def tapped(network: Network, types: Mapping[str, int], see: Callable[[str, Array], None]) -> Model:
    """The network, with each value of `types` passed through an operator that calls `see`."""
    names = list(types)
    numbers = {name: number for number, name in enumerate(names)}
    seen = {name: network.names.fresh(f"{name}_seen") for name in names}
    skeleton = graphs.copy_of(network.skeleton)
    graphs.rename_reads(skeleton.graph, seen)

    def taps(values: Iterable[str]) -> Iterator[NodeProto]:
        for name in filter(types.__contains__, values):
            yield helper.make_node(f"Tap{types[name]}", [name], [seen[name]], domain=_DOMAIN, n=numbers[name])

    def with_taps(graph: GraphProto) -> Iterator[NodeProto]:
        for output in graph.output:
            output.name = seen.get(output.name, output.name)
        yield from taps(graphs.names_given(graph))
        for node in graph.node:
            yield from (node, *taps(node.output))

    def tap(x: Array, n: int) -> Array:
        if x.size:
            see(names[n], x)
        return x

    graphs.edit_graphs(skeleton.graph, with_taps)
    operators = [
        CustomOp(_DOMAIN, f"Tap{code}", tap, [DTYPES_BY_ONNX_CODE[code]]) for code in {*types.values()}
    ]
    return network.load(skeleton, operators)
