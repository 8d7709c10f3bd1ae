"""What real data shows about the factors of products: their moments, their outliers and their ranges."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from sardonyx._convert import rounding
from sardonyx._convert.data import Feeds
from sardonyx._convert.network import Array, Network
from sardonyx._convert.observing import tapped
from sardonyx._convert.readers import Factor, Reader


class Calibration:
    """A factor that no sample reaches has no moments and no range."""

    def __init__(self, network: Network, weights: Sequence[Sequence[Reader]]) -> None:
        """`weights` has the readers of each."""
        self._network, self._weights = network, weights
        self._readers = [reader for readers in weights for reader in readers if reader.factor]
        self._moments: dict[Factor, rounding.Moments] = {}
        self._peaks: dict[Factor, Array] = {}
        # By the factor's name: what its channels are divided by, and then its scale and zero point.
        self.divisors: dict[str, Array] = {}
        self.ranges: dict[str, tuple[Array, Array]] = {}

    def _observe(self, feeds: Iterable[Feeds], see: Callable[[str, Array], None]) -> None:
        types = {r.node.input[0]: self._network.constants[r.weight].data_type for r in self._readers}
        model = tapped(self._network, types, see)
        with np.errstate(over="ignore", invalid="ignore"):
            for each in feeds:
                model.run(each)

    def find_moments(self, feeds: Iterable[Feeds]) -> None:
        factors = defaultdict(set)
        for reader in self._readers:
            if reader.factor and reader.has_rows:
                factors[reader.factor.name].add(reader.factor)

        def see(name: str, x: Array) -> None:
            for factor in factors[name]:
                rows = np.ascontiguousarray(factor.rows(x), np.float32)
                self._peaks[factor] = np.maximum(self._peaks.get(factor, 0), abs(rows).max(0))
                if moments := self._moments.get(factor):
                    moments.hessian += rows.T @ rows
                    moments.rows += len(rows)
                else:
                    self._moments[factor] = rounding.Moments(rows.T @ rows, len(rows))

        self._observe(feeds, see)

    def find_ranges(self, feeds: Iterable[Feeds]) -> None:
        self._find_divisors()
        histograms: dict[str, Array] = {}

        def see(name: str, x: Array) -> None:
            x = x / self.divisors[name] if name in self.divisors else x
            histograms[name] = histograms.get(name, 0) + rounding.histogram(x)

        self._observe(feeds, see)
        self.ranges = {name: rounding.to_uint8(counts) for name, counts in histograms.items()}

    def _find_divisors(self) -> None:
        """Only for the factor of matrices that nothing else reads, since they change with it."""
        matrices, barred = defaultdict(list), set()
        for readers in self._weights:
            factors = {reader.factor for reader in readers}
            names = {factor.name for factor in factors if factor}
            if len(names) == 1 and factors == {Factor(min(names))}:
                matrices[min(names)].append(readers)
            else:
                barred |= names
        for name, weights in matrices.items():
            if name not in barred and (moments := self.moments(weights[0][:1])):
                arrays = [np.moveaxis(self._network.array(r[0].weight), r[0].axis, 1) for r in weights]
                divisors = rounding.smoothing(arrays, self._peaks[Factor(name)], moments)
                if divisors.max() > 1:
                    self.divisors[name] = divisors

    def moments(self, readers: Sequence[Reader]) -> rounding.Moments | None:
        """Of all that one weight is multiplied by."""
        found = [self._moments[r.factor] for r in readers if r.has_rows and r.factor in self._moments]
        if not found:
            return None
        hessian = sum((moments.hessian for moments in found[1:]), found[0].hessian)
        return rounding.Moments(hessian, sum(m.rows for m in found)) if np.isfinite(hessian).all() else None
