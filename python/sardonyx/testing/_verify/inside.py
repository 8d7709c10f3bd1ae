"""Find the culprit inside an If, a Loop, a Scan or a function."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from sardonyx._errors import Error
from sardonyx.testing._layout import StoredCase
from sardonyx.testing._verify import bodies
from sardonyx.testing._verify.graph import Graph
from sardonyx.testing._verify.sides import Setting, Side, Wrapper
from sardonyx.testing._verify.verdicts import Examine, Verdict

# A loop that runs longer is examined this far.
_MOST_TRIPS = 1000


def look_inside(
    examine: Examine,
    setting: Setting,
    graph: Graph,
    index: int,
    values: Mapping[str, Any],
    kinds: Collection[str],
    *,
    is_suspect: bool = True,
    failing: Side | None = None,
) -> Verdict | None:
    """The first verdict of one of these kinds in the node's body. `failing` defaults to the subject.

    Of a node that is not suspect, only the first trip is examined. An engine may have other code for what
    is in a body, so if a suspect's body is right as a model, its parts are run inside a body of that kind.
    """
    if (wrapper := bodies.wrapper_of(graph, index)) is None:
        return None
    failing = failing or setting.subject
    role, healthy = ("subject", setting.oracle) if failing is setting.subject else ("oracle", setting.subject)
    wrapped: dict[str, Any] = {role: dataclasses.replace(failing, wrappers=(wrapper, *failing.wrappers))}
    settings = [setting.quiet(), dataclasses.replace(setting.quiet(), **wrapped)]
    # A body that cannot be made a model, or that neither side runs as one, leaves the blame on its node.
    with contextlib.suppress(Error, KeyError):
        for trip in itertools.islice(
            bodies.trips(graph, index, values, healthy), _MOST_TRIPS if is_suspect else 1
        ):
            for each in settings[: 1 + is_suspect]:
                verdict = examine(each, trip.model, trip.feeds).verdict
                if verdict and verdict.found.kind in kinds and verdict.found.node:
                    found = dataclasses.replace(verdict.found, inside=(trip.place, *verdict.found.inside))
                    if each is settings[0]:
                        return verdict._replace(found=found)
                    return Verdict(found, _rewrapping(verdict, wrapper, healthy), verdict.around)
    return None


def _rewrapping(verdict: Verdict, wrapper: Wrapper, healthy: Side) -> Callable[[], StoredCase]:
    def repro() -> StoredCase:
        case = verdict.repro()
        model = wrapper.wrap(case.model)
        expected = healthy.run(model, case.feeds)
        return StoredCase(model, case.feeds, expected, case.rtol, case.atol)

    return repro
