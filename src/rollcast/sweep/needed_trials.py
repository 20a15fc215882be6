"""Which trials each phase needs: the search, its confirmation, and a study's scoring."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from rollcast import seeding
from rollcast.experiment.spec import ExperimentSpec, Params
from rollcast.settings.study import Cell
from rollcast.storage.records import TrialRecord
from rollcast.sweep import ranking, searchers

Trials = Collection[TrialRecord]
Proposals = Iterator[dict[str, Any] | None]
# A trial that a later phase needs, as a record to copy, and the run's own if it has it already.
Wanted = tuple[TrialRecord, TrialRecord | None]


def source_of(spec: ExperimentSpec, cell: Cell) -> ExperimentSpec:
    """Return the experiment whose spaces a cell's params fill."""
    return spec.cells[cell] if spec.is_study else spec


def proposals(
    spec: ExperimentSpec, trials: Trials, propose: Callable[[Cell, int], Params | None]
) -> Proposals:
    """Yield the fields of each new search trial, or None while there is none.

    The cell with the fewest trials goes first, so that a time budget is shared out evenly.
    """
    earlier = [trial for trial in trials if trial.phase == "search"]
    counts = collections.Counter(trial.cell for trial in earlier)
    envs = {trial.proposal: trial.env_name for trial in earlier}

    def numbers(cell: Cell) -> Iterator[int]:
        """Where `env` is a search space, the cells share out the sweep's proposals."""
        for number in range(source_of(spec, cell).num_proposals):
            if not spec.is_study and number not in envs:
                envs[number] = searchers.env_of(spec, number).get("env")
            if spec.is_study or envs[number] == cell.env_name:
                yield number

    left = {
        cell: _proposals_for(
            source_of(spec, cell), cell, earlier, numbers(cell), functools.partial(propose, cell)
        )
        for cell in spec.searches
    }
    while left:
        for cell in sorted(left, key=lambda each: counts[each]):
            if fields := next(left[cell], {}):
                counts[cell] += 1
                yield fields | cell._asdict()
                break
            if fields is not None:
                del left[cell]
        else:
            yield None


def _proposals_for(
    spec: ExperimentSpec,
    cell: Cell,
    searched: Trials,
    numbers: Iterator[int],
    propose: Callable[[int], Params | None],
) -> Proposals:
    earlier = [trial for trial in searched if trial.cell == cell]
    taken = collections.defaultdict(set)  # the seeds on which each setting has run
    for trial in earlier:
        taken[trial.setting].add(trial.seed)
    by_proposal = {trial.proposal: trial.params for trial in earlier}
    for number in numbers:
        if number in by_proposal and not spec.experiment.seeds:
            continue
        while (params := by_proposal.get(number) or propose(number)) is None:
            yield None
        used = taken[TrialRecord("", 0, params, **cell._asdict()).setting]
        for seed in _seeds_for(spec, used):
            used.add(seed)
            yield {"seed": seed, "params": params, "proposal": number}


def _seeds_for(spec: ExperimentSpec, used: set[int]) -> list[int]:
    """Return the seeds to run. Params that are proposed again get a new seed."""
    seeds = [seed for seed in spec.seeds if seed not in used]
    if seeds or spec.experiment.seeds:
        return seeds
    rng = seeding.generator(spec.seeds[0], seeding.Stream.REPEATS, len(used))
    return [seeding.draw_seed(rng)]


def confirmations(spec: ExperimentSpec, trials: Trials) -> Iterator[Wanted]:
    """Yield each of a cell's best settings on each fresh seed."""
    existing = {(t.setting, t.seed): t for t in trials if t.phase == "confirm"}
    for cell, ranked in ranking.rankings(trials, spec).items():
        own = spec.cells[cell]
        if not own.sweep.confirm:
            continue
        rng = seeding.generator(own.sweep_seed, seeding.Stream.CONFIRMATION)
        used = {t.seed for t in trials if t.phase == "search" and t.cell == cell}
        used.update(spec.scoring_seeds(cell))
        draws = map(seeding.draw_seed, itertools.repeat(rng))
        seeds = itertools.islice((s for s in draws if s not in used), own.sweep.confirm.seeds)
        for best, seed in itertools.product(ranking.finalists(ranked.search, own.sweep), seeds):
            wanted = dataclasses.replace(best.trials[0], phase="confirm", seed=seed)
            yield wanted, existing.get((wanted.setting, seed))


def scorings(spec: ExperimentSpec, trials: Trials) -> Iterator[Wanted]:
    """Yield each cell's chosen setting on each of a study's seeds, one seed after another."""
    existing = {(t.setting, t.seed): t for t in trials if t.phase in ("score", "superseded")}
    by_cell = []
    for cell, ranked in ranking.rankings(trials, spec).items() if spec.is_study else ():
        source = TrialRecord("", 0, **cell._asdict())
        if cell in spec.searches:
            if not ranked.chosen:
                continue
            source = ranked.chosen.trials[0]
        seeds = spec.scoring_seeds(cell)
        by_cell.append([dataclasses.replace(source, phase="score", seed=s) for s in seeds])
    for wanted in filter(None, itertools.chain(*itertools.zip_longest(*by_cell))):
        yield wanted, existing.get((wanted.setting, wanted.seed))
