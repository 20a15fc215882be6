"""Searchers propose each trial's hyperparameters: at random, on a grid or with Optuna.

A proposal depends only on the sweep's seed, its number and the finished trials. So a searcher has
no state of its own, and a resumed sweep proposes what an unbroken one would.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from rollcast import seeding
from rollcast.experiment.spec import ExperimentSpec, Params
from rollcast.settings import search
from rollcast.settings.search import Space
from rollcast.settings.study import Cell
from rollcast.storage.records import TrialRecord

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution


def propose(spec: ExperimentSpec, number: int, trials: Iterable[TrialRecord]) -> Params:
    """`trials` are those of the same method and env, the only ones whose scores compare."""
    if spec.sweep.searcher != "optuna":
        return draw(spec, number)
    env = env_of(spec, number)
    own = spec.cells[Cell(None, env.get("env"))]
    random_first = min(10, max(spec.sweep.num_samples // len(spec.cells) // 3, 2))
    return env | _ask_optuna(own, _rng(spec, number), trials, random_first)


def env_of(spec: ExperimentSpec, number: int) -> Params:
    """Return a proposal's `env`, if that is a search space. No searcher gets to choose it."""
    return {} if Cell() in spec.cells else {"env": draw(spec, number)["env"]}


def draw(spec: ExperimentSpec, number: int) -> Params:
    # Each draw of the random spaces meets the whole grid, so that grid points are compared fairly.
    sample, point = divmod(number, spec.grid_size)
    rng, indices = _rng(spec, sample), {}
    for space in reversed(spec.grid):
        point, indices[space.name] = divmod(point, len(space.arguments))
    return {
        s.name: _grid_value(s, indices[s.name], rng) if s.name in indices else s.sample(rng)
        for s in spec.spaces
    }


def _grid_value(grid: Space, index: int, rng: np.random.Generator) -> object:
    """Draw for every option, so that the later draws are the same at each point of the grid."""
    drawn = {each: grid.sample_option(each, rng) for each in grid.nested}
    return drawn.get(index, grid.arguments[index])


def _rng(spec: ExperimentSpec, number: int) -> np.random.Generator:
    return seeding.generator(spec.sweep_seed, seeding.Stream.SEARCH, number)


def _ask_optuna(
    spec: ExperimentSpec, rng: np.random.Generator, trials: Iterable[TrialRecord], random_first: int
) -> Params:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    spaces = [each for space in spec.spaces for each in space.with_nested()]
    distributions = {space.name: _distribution(space) for space in spaces}
    sampler = optuna.samplers.TPESampler(n_startup_trials=random_first, seed=seeding.draw_seed(rng))
    study = optuna.create_study(sampler=sampler, direction="maximize")
    sign = 1 if spec.sweep.mode == "max" else -1
    for trial in trials:
        if trial.status in ("TERMINATED", "ERROR"):
            # A failure counts as the worst result, or the search would keep returning to it.
            failed = trial.status == "ERROR" or trial.score is None
            value = -np.inf if failed else sign * (trial.score or 0.0)
            # Optuna learns of a nested space only from the trials that took its option.
            own = (space.coordinates(trial.params[space.name]) for space in spec.spaces)
            params = {name: number for each in own for name, number in each.items()}
            used = {name: distributions[name] for name in params}
            study.add_trial(optuna.create_trial(params=params, distributions=used, value=value))
    asked = study.ask(distributions).params
    asked |= {s.name: s.nearest(asked[s.name]) for s in spaces if s.kind not in search.LISTED}
    return {space.name: space.at(asked) for space in spec.spaces}


def _distribution(space: Space) -> "BaseDistribution":
    from optuna import distributions

    if space.kind in search.LISTED:
        return distributions.CategoricalDistribution(range(len(space.arguments)))
    low, high = space.extremes()
    # Optuna takes no step on a logarithmic scale. `Space.nearest` rounds its proposal instead.
    step = None if space.is_logarithmic else space.step
    if space.is_whole:
        return distributions.IntDistribution(int(low), int(high), not step, int(step or 1))
    return distributions.FloatDistribution(low, high, space.is_logarithmic, step)
