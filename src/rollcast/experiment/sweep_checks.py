"""Sweeps that cannot work, refused before their first trial."""

from pathlib import Path
from typing import Any

from rollcast.errors import InputError
from rollcast.experiment import sweep_metric
from rollcast.experiment.changes import check_can_change
from rollcast.experiment.spec import ExperimentSpec
from rollcast.experiment.trial_spec import TrialSpec
from rollcast.formatting import unit
from rollcast.settings import overrides as overriding
from rollcast.settings import search
from rollcast.settings.sweep import MAX_TRIALS

_MAX_MILESTONES = 10_000


def check_places(values: dict[str, Any]) -> None:
    for space in search.find(values):
        is_mutation = space.path[:2] == ("sweep", "mutations")
        in_config = space.path[:1] in (("config",), ("data",)) and len(space.path) > 1
        if not (is_mutation or in_config or space.path == ("env",)):
            raise InputError(
                f"`{space.name}` cannot be searched. Search spaces go on `env` and on the "
                "settings under `config` and `data`."
            )


def check_search(study: ExperimentSpec) -> None:
    sweep, seeds = study.sweep, study.experiment.seeds or []
    trials = study.num_proposals * max(len(seeds), 1)
    trials += sweep.confirm.top * sweep.confirm.seeds if sweep.confirm else 0
    if trials > MAX_TRIALS:
        sizes = [f"`{space.name}` ({len(space.arguments)})" for space in study.grid]
        sizes += [f"`sweep.num_samples` ({sweep.num_samples})"] * (sweep.num_samples > 1)
        sizes += [f"`seeds` ({len(seeds)})"] * bool(seeds)
        raise InputError(
            f"The sweep has {trials:,} trials, and the limit is {MAX_TRIALS:,}: "
            f"{' × '.join(sizes) or '`sweep.confirm`'}."
        )
    if seeds and (sweep.searcher == "optuna" or sweep.scheduler != "none"):
        raise InputError(
            "Optuna and the schedulers search on one seed, so they cannot take `seeds`. Use "
            "`sweep.confirm: {top: K, seeds: N}` to retrain the best settings on fresh seeds."
        )
    if seeds and sweep.num_samples > 1 and study.spaces == study.grid:
        raise InputError("`sweep.num_samples` would repeat the same trials. Add to `seeds`.")
    if sweep.searcher == "optuna" and study.grid:
        raise InputError(
            f"`{study.grid[0].name}`: Optuna cannot walk a `grid_search`. Use `choice`."
        )
    if sweep.searcher == "optuna" and not study.spaces:
        raise InputError("`sweep.searcher: optuna` has nothing to search. Add a search space.")
    if sweep.scheduler != "none" and study.num_proposals < 2:
        raise InputError(
            "`sweep.scheduler` compares trials, but there is one. Raise `sweep.num_samples`."
        )


def check_against_plans(study: ExperimentSpec, plans: list[TrialSpec]) -> None:
    for plan in plans if study.is_sweep else ():
        sweep_metric.key_of(study.sweep.metric, plan)
    if study.sweep.scheduler == "pbt":
        _check_pbt(study, plans[0])


def _check_pbt(study: ExperimentSpec, plan: TrialSpec) -> None:
    if not study.mutations:
        raise InputError("PBT has nothing to mutate. Add search spaces, or `sweep.mutations`.")
    if study.experiment.changes:
        raise InputError("PBT writes its own `changes`, so the experiment cannot have any.")
    # Members take over each other's weights and settings, so searched keys change mid-run too.
    for space in study.mutations + study.spaces:
        key = "input_config" if space.path[0] == "data" else space.path[:2][-1]
        check_can_change(key, type(plan.settings), space.name)
    first = next(study.extremes())
    for space in study.mutations:
        start = first.get(space.name, overriding.get(study.values, space.path))
        if space.kind not in search.LISTED and type(start) not in (int, float):
            raise InputError(f"`{space.name}` is {start!r}, which `{space.kind}` cannot mutate.")
        for value in space.extremes():
            changes = [{study.clock: 1, "params": {space.name: value}}]
            TrialSpec.resolve(study.trial_values(first, changes=changes), [Path.cwd()])


def budget_of(study: ExperimentSpec) -> int:
    if study.budget is None:
        raise InputError(
            f"`sweep.scheduler` counts in {unit(study.clock)}, so it needs `stop.{study.clock}`."
        )
    return study.budget


def check_milestones(study: ExperimentSpec) -> None:
    sweep, budget = study.sweep, budget_of(study)
    if budget / (sweep.interval_steps or budget) > _MAX_MILESTONES:
        raise InputError(
            f"`sweep.interval_steps` makes over {_MAX_MILESTONES:,} decisions a trial."
        )
    if not study.milestones:
        name = "grace_steps" if sweep.grace_steps else "interval_steps"
        raise InputError(
            f"`sweep.{name}` is not below a trial's {budget:,} {unit(study.clock)}, so the "
            "scheduler would never act."
        )
