"""Refuse a sweep that cannot work, before its first trial."""

import json
from pathlib import Path
from typing import Any

from rollcast.errors import InputError
from rollcast.experiment import sweep_metric
from rollcast.experiment.changes import check_can_change
from rollcast.experiment.spec import ExperimentSpec
from rollcast.experiment.trial_spec import TrialSpec
from rollcast.formatting import unit
from rollcast.metrics import ESTIMATED_RETURN
from rollcast.settings import overrides as overriding
from rollcast.settings import search
from rollcast.settings.data import what_is_earned
from rollcast.settings.sweep import MAX_TRIALS

_MAX_MILESTONES = 10_000


def check_searched_keys(values: dict[str, Any]) -> None:
    for space in search.find(values):
        is_mutation = space.path[:2] == ("sweep", "mutations") or (
            space.path[:1] == ("sweep",) and "kwargs" in space.path
        )
        in_config = space.path[:1] in (("config",), ("data",)) and len(space.path) > 1
        if not (is_mutation or in_config or space.path == ("env",)):
            raise InputError(
                f"`{space.name}` cannot be searched. Search spaces go on `env` and on the "
                "settings under `config` and `data`."
            )


def check_search(spec: ExperimentSpec) -> None:
    sweep, seeds = spec.sweep, spec.experiment.seeds or []
    trials = spec.num_proposals * max(len(seeds), 1)
    trials += sweep.confirm.top * sweep.confirm.seeds if sweep.confirm else 0
    if trials > MAX_TRIALS:
        sizes = [f"`{space.name}` ({len(space.arguments)})" for space in spec.grid]
        if sweep.num_samples > 1:
            sizes.append(f"`sweep.num_samples` ({sweep.num_samples})")
        if seeds:
            sizes.append(f"`seeds` ({len(seeds)})")
        raise InputError(
            f"The sweep has {trials:,} trials, and the limit is {MAX_TRIALS:,}: "
            f"{' × '.join(sizes) or '`sweep.confirm`'}."
        )
    learns = sweep.searcher != "random"
    searcher = sweep.searcher if isinstance(sweep.searcher, str) else sweep.searcher.name
    if seeds and (learns or sweep.scheduler != "none"):
        raise InputError(
            "Optuna, Tune's searchers and the schedulers search on one seed, so they cannot take "
            "`seeds`. Use `sweep.confirm: {top: K, seeds: N}` to retrain the best settings on "
            "fresh seeds."
        )
    spaces = [each for space in spec.spaces for each in space.with_nested()]
    if seeds and sweep.num_samples > 1 and spaces == spec.grid:
        raise InputError("`sweep.num_samples` would repeat the same trials. Add to `seeds`.")
    if learns and spec.grid:
        raise InputError(
            f"`{spec.grid[0].name}`: {'Optuna' if searcher == 'optuna' else searcher} cannot walk "
            "a `grid_search`. Use `choice`."
        )
    for space in spaces if sweep.searcher == "optuna" else ():
        if space.is_normal:
            raise InputError(f"`{space.name}`: Optuna needs a range, not `{space.kind}`.")
    if learns and not spec.spaces:
        raise InputError(f"`sweep.searcher: {searcher}` has nothing to search. Add a search space.")
    if sweep.scheduler != "none" and spec.num_proposals < 2:
        raise InputError(
            "`sweep.scheduler` compares trials, but there is one. Raise `sweep.num_samples`."
        )


def check_size_of_study(spec: ExperimentSpec) -> None:
    if spec.num_trials > MAX_TRIALS:
        raise InputError(
            f"The study has {spec.num_trials:,} trials, and the limit is {MAX_TRIALS:,}."
        )


def check_against_trials(spec: ExperimentSpec, trial_specs: list[TrialSpec]) -> None:
    for trial_spec in trial_specs if spec.is_sweep else ():
        sweep_metric.key_of(spec.sweep.metric, trial_spec)
    if spec.sweep.is_population:
        _check_pbt(spec, trial_specs[0])
    if spec.spaces and sweep_metric.key_of(spec.sweep.metric, trial_specs[0]) == ESTIMATED_RETURN:
        _check_estimates_compare(trial_specs)


def _check_estimates_compare(trial_specs: list[TrialSpec]) -> None:
    first, *others = (what_is_earned(each.as_dict()["data"]) for each in trial_specs)
    for key, value in first.items():
        if other := next((own for own in others if own[key] != value), None):
            raise InputError(
                f"`{key}` cannot be searched with no `env`: each trial's return would be estimated "
                "over other rewards or episodes, and the highest would not be the best. To rank "
                "each by itself, give it a name in a study, as in "
                f"`envs: {{a: {{env: null, {key}: {json.dumps(value)}}}, "
                f"b: {{env: null, {key}: {json.dumps(other[key])}}}}}`."
            )


def _check_pbt(spec: ExperimentSpec, trial_spec: TrialSpec) -> None:
    if spec.sweep.scheduler == "pbt" and not spec.mutations:
        raise InputError("PBT has nothing to mutate. Add search spaces, or `sweep.mutations`.")
    if spec.experiment.changes:
        raise InputError("PBT writes its own `changes`, so the experiment cannot have any.")
    # Members take over each other's weights and settings, so searched keys change mid-run too.
    for space in spec.mutations + spec.spaces:
        key = "input_config" if space.path[0] == "data" else space.path[:2][-1]
        check_can_change(key, type(trial_spec.settings), space.name)
    first = next(spec.extremes())
    for space in spec.mutations:
        start = first.get(space.name, overriding.get(spec.values, space.path))
        if space.kind not in search.LISTED and type(start) not in (int, float):
            raise InputError(f"`{space.name}` is {start!r}, which `{space.kind}` cannot mutate.")
        for value in space.extremes():
            changes = [{spec.clock: 1, "params": {space.name: value}}]
            TrialSpec.resolve(spec.trial_values(first, changes=changes), [Path.cwd()])


def budget_of(spec: ExperimentSpec) -> int:
    if spec.budget is None:
        raise InputError(
            f"`sweep.scheduler` counts in {unit(spec.clock)}, so it needs `stop.{spec.clock}`."
        )
    return spec.budget


def check_milestones(spec: ExperimentSpec) -> None:
    sweep, budget = spec.sweep, budget_of(spec)
    if budget / (sweep.interval_steps or budget) > _MAX_MILESTONES:
        raise InputError(
            f"`sweep.interval_steps` makes over {_MAX_MILESTONES:,} decisions a trial."
        )
    if not spec.milestones:
        name = "grace_steps" if sweep.grace_steps else "interval_steps"
        raise InputError(
            f"`sweep.{name}` is not below a trial's {budget:,} {unit(spec.clock)}, so the "
            "scheduler would never act."
        )
