"""Population-based training (Jaderberg et al. 2017, arXiv:1711.09846), in generations.

All members train to a milestone, and then the worst copy the best. Every choice comes from the
sweep's seed and the members' scores, so a sweep is reproducible, even if killed and resumed.
"""

import math
from typing import Any

import numpy as np

from rollcast import seeding
from rollcast.errors import InputError
from rollcast.experiment.spec import ExperimentSpec, Params
from rollcast.settings import overrides as overriding
from rollcast.settings import search
from rollcast.settings.search import Space
from rollcast.storage.records import TrialRecord
from rollcast.storage.runs import RunFolder

FACTORS = (0.8, 1.2)
_TRIES = 20  # to find mutations that fit each other, such as a minibatch and its batch


def pause_at(spec: ExperimentSpec, member: TrialRecord) -> int | None:
    """Return the milestone that ends the member's generation, or None in the last one."""
    return next(iter(spec.milestones[member.generation :]), None)


def still_to_train(
    spec: ExperimentSpec, run: RunFolder, members: list[TrialRecord]
) -> list[TrialRecord]:
    """Return the members of the earliest generation that have not reached its end."""

    def is_waiting(member: TrialRecord) -> bool:
        progress, end = run.trial(member.id).progress(), pause_at(spec, member)
        return bool(member.status == "PAUSED" and progress and end and progress[spec.clock] >= end)

    earliest = min((member.generation for member in members), default=0)
    return [m for m in members if m.generation == earliest and not is_waiting(m)]


def select(spec: ExperimentSpec, run: RunFolder, members: list[TrialRecord]) -> None:
    """End the earliest generation: its worst members copy the best, and mutate their params."""
    generation = min(member.generation for member in members)
    # One that failed and is catching up after a resume has no peers to be compared with.
    is_catching_up = any(member.generation > generation + 1 for member in members)
    sign = 1 if spec.sweep.mode == "max" else -1
    scored = [(-math.inf, m) for m in members if m.why_no_estimate]  # below all that have one
    scored += [(sign * m.score, m) for m in members if m.score is not None]
    scored.sort(key=lambda pair: pair[0])
    count = min(math.ceil(len(scored) * spec.sweep.quantile), len(scored) // 2)
    bottom = {member.id: score for score, member in scored[:count]}
    for member in members:
        if member.generation > generation:
            continue  # already moved on when the sweep was killed
        if member.id in bottom and not is_catching_up:
            position = (generation, member.proposal)
            rng = seeding.generator(spec.sweep_seed, seeding.Stream.MUTATION, *position)
            score, donor = scored[-1 - rng.integers(count)]
            if score > bottom[member.id]:
                _exploit(spec, run, member, donor, spec.milestones[generation], rng)
        member.generation = generation + 1
        run.trial(member.id).write(member)


def _exploit(
    spec: ExperimentSpec,
    run: RunFolder,
    member: TrialRecord,
    donor: TrialRecord,
    milestone: int,
    rng: np.random.Generator,
) -> None:
    folder, source = run.trial(member.id), run.trial(donor.id).latest_checkpoint()
    progress = folder.progress()
    assert source, "every member saves at a milestone"
    assert progress
    folder.inherit(source)

    member.first_params, member.params = member.first_params or member.params, dict(donor.params)
    for _ in range(_TRIES):
        change = {spec.clock: milestone, "params": _mutated(spec, donor, rng)}
        member.changes = [*donor.changes, change]
        try:
            spec.trial_spec_of(member)
            break
        except InputError:
            member.changes = list(donor.changes)
    when = {spec.clock: milestone, "iteration": progress["iterations"]}
    member.exploits.append({**when, "donor": donor.id, "params": member.latest_params})


def _mutated(spec: ExperimentSpec, donor: TrialRecord, rng: np.random.Generator) -> Params:
    probability = spec.sweep.resample_probability
    return {
        space.name: mutate(space, value_of(spec, donor.latest_params, space), probability, rng)
        for space in spec.mutations
    }


def value_of(spec: ExperimentSpec, params: Params, space: Space) -> Any:
    """Return a space's value in `params`, or in `config` if it is mutated but not searched."""
    return params.get(space.name, overriding.get(spec.values, space.path))


def mutate(space: Space, value: Any, resample_probability: float, rng: np.random.Generator) -> Any:
    is_listed = space.kind in search.LISTED
    found = space.split(value) if is_listed else None
    if rng.random() < resample_probability or (is_listed and not found):
        return space.sample(rng)
    up = int(rng.integers(2))
    if found:
        index, params = found
        neighbour = min(max(index + (1 if up else -1), 0), len(space.arguments) - 1)
        if params and (neighbour == index or rng.integers(2)):  # move within the option
            inner = space.nested[index]
            return space.option(index, {s.name: mutate(s, params[s.name], 0, rng) for s in inner})
        return space.sample_option(neighbour, rng)
    moved = space.nearest(value * FACTORS[up])
    if moved == value and space.step:  # 20% of a small whole number rounds away
        moved = space.nearest(value + (space.step if up else -space.step))
    return moved
