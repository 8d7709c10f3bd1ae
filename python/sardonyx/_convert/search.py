"""Measures each site's sensitivity, and widens the most sensitive until the error is low enough."""

import bisect
import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from sardonyx._convert.data import Sample
from sardonyx._convert.judge import Errors
from sardonyx._convert.scheme import Overflow, Plan, Site

# Builds a plan and judges it on some samples.
Trial = Callable[[Plan, Sequence[Sample]], Errors]

# A probe runs the whole model, so their number is bounded and a large model's sites share them.
SURVEY_PROBES = 64
_MOST_PROBES = 400
_MOST_UNDOINGS = 12
# An overflow that costs less than this is a mask's, or is squashed by what follows it.
_HARMLESS_OVERFLOW = 0.02
# Other data will give another error. So the search allows for so many standard errors, and then leaves a
# margin, since a few samples understate their spread.
_DOUBTS, _MARGIN = 2, 0.9


def _meets(errors: Errors, tolerance: float) -> bool:
    return errors.error + _DOUBTS * errors.doubt <= _MARGIN * tolerance


@dataclass(frozen=True, order=True)
class _Group:
    """Neighbouring sites that were measured together. The most sensitive sorts first."""

    rank: tuple[float, int]
    sites: Sequence[Site] = field(compare=False)
    level: int = field(compare=False)


class Search:
    def __init__(self, sites: Sequence[Site], trial: Trial, samples: Sequence[Sample]) -> None:
        self._sites, self._trial, self._samples = sites, trial, samples
        self._probes = 0
        self._probe_sample = samples[0]
        # The error of the outputs with only this site in its narrowest form, and how many shared the probe.
        self.sensitivity: dict[Site, tuple[float, int]] = {}

    def is_harmful(self, overflow: Overflow) -> bool:
        assert overflow.sample
        error = self._trial(dict.fromkeys(overflow.sites, 0), [overflow.sample]).distance
        if error > _HARMLESS_OVERFLOW:
            self.sensitivity |= dict.fromkeys(overflow.sites, (error, len(overflow.sites)))
        return error > _HARMLESS_OVERFLOW

    def run(self, start: Plan, tolerance: float) -> Plan:
        """The narrowest plan that was found to meet the tolerance, or else one that converts nothing."""
        first = self._trial(start, self._samples)
        self._probe_sample = first.worst
        moves = self._moves(self._survey(start))
        if _meets(first, tolerance):
            return start
        plans = [start]

        @functools.cache
        def passes(count: int) -> bool:
            return _meets(self._trial(plans[count], self._samples), tolerance)

        # Finding a move may cost probes, so their number is doubled only until there are enough.
        low = 0
        while True:
            for move in itertools.islice(moves, len(plans)):
                plans.append({**plans[-1], **move})
            high = len(plans) - 1
            if high == low or passes(high):
                break
            low = high
        count = bisect.bisect_left(range(high), True, lo=min(low + 1, high), key=passes)
        return self._undo_needless(plans[: count + 1], tolerance)

    def _undo_needless(self, plans: Sequence[Plan], tolerance: float) -> Plan:
        """Errors do not simply add up, so a later move may have made an earlier one needless."""
        best = plans[-1]
        for before, after in list(itertools.pairwise(plans[:-1]))[::-1][:_MOST_UNDOINGS]:
            undone = {site: level for site, level in before.items() if level != after[site] == best[site]}
            if undone and _meets(self._trial({**best, **undone}, self._samples), tolerance):
                best = {**best, **undone}
        return best

    def _measure(self, sites: Sequence[Site], level: int) -> _Group:
        self._probes += 1
        error = self._trial(dict.fromkeys(sites, level), [self._probe_sample]).distance
        if level == 0:
            self.sensitivity |= dict.fromkeys(sites, (error / math.sqrt(len(sites)), len(sites)))
        return _Group((-error, self._probes), sites, level)

    def _halves(self, group: _Group) -> list[_Group]:
        middle = len(group.sites) // 2
        return [self._measure(part, group.level) for part in (group.sites[:middle], group.sites[middle:])]

    def _survey(self, plan: Plan) -> list[_Group]:
        """Each site alone if they are few. Otherwise in groups, of which the most sensitive are halved."""
        groups = []
        for level in sorted(set(plan.values())):
            sites = [site for site in self._sites if plan[site] == level < len(site.forms) - 1]
            size = 1 if len(sites) <= SURVEY_PROBES else math.ceil(len(sites) / (SURVEY_PROBES // 2))
            groups += [self._measure(sites[at : at + size], level) for at in range(0, len(sites), size)]
        while self._probes < SURVEY_PROBES and (
            shared := [group for group in groups if len(group.sites) > 1]
        ):
            groups.remove(worst := min(shared))
            groups += self._halves(worst)
        return groups

    def _moves(self, groups: list[_Group]) -> Iterator[Plan]:
        """Widens by one form whatever loses most, and ranks it again in its new form."""
        heapq.heapify(groups)
        while groups:
            group = heapq.heappop(groups)
            if len(group.sites) > 1 and self._probes < _MOST_PROBES:
                again = self._halves(group)
            else:
                level = group.level + 1
                yield dict.fromkeys(group.sites, level)
                converted = [site for site in group.sites if level < len(site.forms) - 1]
                again = [self._measure(converted, level)] if converted else []
            for each in again:
                heapq.heappush(groups, each)
