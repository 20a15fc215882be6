"""Puts the updates of a pack's members in rounds, each of which is one batched optimiser step.

Members may differ in how many updates are due, and in which optimisers take the next one.
"""

from collections.abc import Iterator
from typing import NamedTuple

from rollcast.algorithms.off_policy.trainer import Update


class Cohort(NamedTuple):
    """Members that have the same updates to take."""

    slots: list[int]
    updates: list[Update]


class Round(NamedTuple):
    due: frozenset[str]
    places: dict[int, int]
    """For each cohort that takes part, by its index, which of its updates this is."""


def rounds(cohorts: list[Cohort]) -> Iterator[Round]:
    """Whoever is furthest behind goes next, with all whose next update has the same optimisers.

    So members whose `policy_delay` is out of phase wait once, and then go on together.
    """
    taken = [0] * len(cohorts)
    while left := {i: n for i, own in enumerate(cohorts) if (n := len(own.updates) - taken[i])}:
        dues = {index: cohorts[index].updates[taken[index]].due for index in left}
        due = dues[max(left, key=left.__getitem__)]
        places = {index: taken[index] for index in left if dues[index] == due}
        for index in places:
            taken[index] += 1
        yield Round(due, places)
