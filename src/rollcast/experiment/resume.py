"""Apply a resume's overrides to the saved experiment, and refuse those that cannot work."""

import collections
import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from rollcast.engine import unused_settings
from rollcast.errors import InputError, notices
from rollcast.experiment import changes as mid_run
from rollcast.experiment import given_names, preflight, resolve
from rollcast.experiment.spec import ExperimentSpec
from rollcast.experiment.trial_spec import TrialSpec
from rollcast.settings import overrides as overriding
from rollcast.settings import references, schedules, search, study
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.experiment import LABELS, Stop
from rollcast.settings.overrides import Overrides
from rollcast.settings.sweep import TunePart
from rollcast.storage.checkpoints import Checkpoint
from rollcast.storage.records import TrialRecord
from rollcast.storage.runs import RunFolder, TrialFolder

_ONLY_AT_THE_START = (("run",), ("init_from",), ("config", "seed"))
_RESOURCE_PREFIXES = (
    "num_cpus_",
    "num_gpus_",
    "use_free_cores",
    "num_env_runners",
    "gym_env_vectorize_mode",
    "python_path",
    "compile",
    "sample_timeout_s",
    "preempt_stragglers_after",
    "max_num_env_runner_restarts",
)
_SWEEP_KEYS_THAT_CAN_CHANGE = (
    "num_samples",
    "max_concurrent_trials",
    "time_budget_s",
    "confirm",
    "stopper",
    "callbacks",
)


def resumed_spec(
    run: RunFolder, overrides: Overrides, objects: Mapping[str, list[Any]] | None = None
) -> tuple[ExperimentSpec, list[TrialSpec]]:
    saved = ExperimentSpec.relocated(run)
    if not saved.is_study:
        if any(keys[0] in study.KEYS for keys in overrides):
            raise InputError(
                "The run is no study, so a resume cannot add `methods` or `envs`. Train them as a "
                "run of their own, and give both to `rollcast compare`."
            )
        overrides = given_names.own_overrides(saved, overrides)
    spec, trial_specs = resolve.load(run.experiment_file, overrides, objects, is_resumed=True)
    if spec.logs_videos:
        preflight.check_videos(trial_specs)
    if saved.is_study:
        _check_study(run, saved, spec, trial_specs, overrides)
        return spec, trial_specs
    return _resumed(run.trials(), saved, spec, trial_specs, overrides), trial_specs


def _check_study(
    run: RunFolder,
    saved: ExperimentSpec,
    spec: ExperimentSpec,
    trial_specs: list[TrialSpec],
    overrides: Overrides,
) -> None:
    """A cell that has trials changes only as a sweep can. Any other is checked like a new one."""
    if spec.sweep.pack != saved.sweep.pack:
        raise InputError("A resume cannot change `sweep.pack`. Start a new run.")
    trials = collections.defaultdict(list)
    for folder in run.trials():
        trials[study.cell_in(spec.values, folder.record().cell)].append(folder)
    before = {study.cell_in(spec.values, cell): cell for cell in saved.cells}
    for cell in trials.keys() - spec.cells.keys():
        raise InputError(f"A resume cannot remove `{cell.label}`, which has trials.")
    for cell, own in spec.cells.items():
        examples = [each for each in trial_specs if each.cell == cell]
        if cell not in trials:
            preflight.check_all(examples)
            continue
        with cell.named_in_errors():
            _check_seeds([each.record() for each in trials[cell]], spec.scoring_seeds(cell))
            examples = [dataclasses.replace(each, cell=study.Cell()) for each in examples]
            _resumed(trials[cell], saved.cells[before[cell]], own, examples, overrides)
    budget = spec.sweep.time_budget_s or math.inf
    if spec.searches.keys() - trials.keys() and run.sweep()["search_time_s"] >= budget:
        raise InputError("No time is left to tune what is new. Raise `sweep.time_budget_s`.")


def _check_seeds(trials: list[TrialRecord], seeds: list[int]) -> None:
    for trial in trials:
        if trial.phase == "score" and trial.seed not in seeds:
            raise InputError(f"A resume can only add to `seeds`, so keep {trial.seed} in the list.")
        if trial.phase in ("search", "confirm") and trial.seed in seeds:
            raise InputError(f"It was tuned on the seed {trial.seed}, so `seeds` cannot hold that.")


def _resumed(
    trials: list[TrialFolder],
    saved: ExperimentSpec,
    spec: ExperimentSpec,
    trial_specs: list[TrialSpec],
    overrides: Overrides,
) -> ExperimentSpec:
    """Check a plain experiment, or one cell of a study, against its trials so far."""
    _check_search_is_unchanged(saved, spec)
    started = [trial for trial in trials if trial.latest_checkpoint()]
    if not started:
        preflight.check_all(trial_specs, earlier=saved.values["config"])
        return spec

    _check_start_is_unchanged(saved, spec, trial_specs[0].settings)
    if spec.is_sweep:
        _check_trials_stay_comparable(saved, spec, trial_specs[0].settings.defaults())
    else:
        spec = _without_overridden_changes(spec, overrides, trial_specs[0])
    for trial in started:
        _check_readable(trial)
    progress = started[0].progress()
    if not spec.is_sweep and overrides and progress and (reached := spec.stop.reached(progress)):
        spec = ExperimentSpec(
            {**spec.values, "stop": _extended_limits(spec.stop, reached, overrides)}
        )
    if overrides or started[0].record().status != "TERMINATED":
        preflight.check(spec.trial_spec_of(started[0].record()), started[0].latest_checkpoint())
    if spec.stop != saved.stop:
        _warn_if_lr_is_zero(trial_specs[0], spec.stop)
    return spec


def _check_start_is_unchanged(
    saved: ExperimentSpec, spec: ExperimentSpec, settings: AlgorithmSettings
) -> None:
    both = (saved.values, spec.values)
    patterns = [*_ONLY_AT_THE_START, *(("config", *keys) for keys in settings.start_keys)]
    for place in (p for keys in patterns for each in both for p in overriding.find(each, keys)):
        if _differs(*(overriding.get(values, place) for values in both)):
            raise unused_settings.only_at_the_start(place)


def _warn_if_lr_is_zero(trial_spec: TrialSpec, stop: Stop) -> None:
    settings = trial_spec.phases[-1][1]
    length = settings.run_length(stop.limits()) or math.inf
    for name, rate in schedules.schedules_in(settings).items():
        end, is_rate = schedules.end_of(rate), name.rpartition("_")[2] == "lr"
        if is_rate and 0 < end < length and not schedules.value_at(rate, end):
            notices.warning(
                f"`{name}` is 0 from {end:,} env steps on, so the steps after that teach nothing. "
                f"A single run can be given a new one, such as `config.{name}=1e-4`."
            )


def _check_readable(trial: TrialFolder) -> None:
    *earlier, latest = trial.checkpoints()
    try:
        Checkpoint.read(latest)
    except InputError as error:
        hint = f" To resume from an earlier one, move {latest} away." if earlier else ""
        raise InputError(f"{error}{hint}") from None


def _check_search_is_unchanged(saved: ExperimentSpec, spec: ExperimentSpec) -> None:
    changed = [
        s.name for s in saved.spaces + spec.spaces if s not in saved.spaces or s not in spec.spaces
    ]
    if spec.is_sweep:  # a single run's metric is only a default, which follows its `env`
        changed += [
            f"sweep.{name}"
            for name, value in spec.sweep
            if _differs(getattr(saved.sweep, name), value)
            and name not in _SWEEP_KEYS_THAT_CAN_CHANGE
        ]
    before, after = saved.experiment.seeds or [], spec.experiment.seeds or []
    if bool(before) != bool(after) or not set(before) <= set(after):
        changed.append("seeds")
    if spec.is_sweep != saved.is_sweep:
        changed.append("sweep")
    fewer = spec.sweep.num_samples < saved.sweep.num_samples
    if fewer or (spec.sweep.is_population and spec.num_proposals != saved.num_proposals):
        changed.append("sweep.num_samples")
    if changed:
        raise InputError(
            f"A resume cannot change `{changed[0]}` like that: the trials so far belong to the "
            "search as it was. Start a new run."
        )


def _differs(saved: Any, given: Any) -> bool:
    """An object, or code from a notebook, is the same if it is given again under its name."""
    if isinstance(saved, TunePart) and isinstance(given, TunePart) and saved.is_object:
        return references.split(saved.name)[1] != references.split(given.name)[1]
    if isinstance(saved, TunePart) and isinstance(given, TunePart):
        return _differs(saved.as_dict(), given.as_dict())
    if references.in_main(saved) and isinstance(given, str):
        return references.split(saved)[1] != references.split(given)[1]
    if isinstance(saved, dict) and isinstance(given, dict) and saved.keys() == given.keys():
        return any(_differs(saved[key], given[key]) for key in saved)
    if isinstance(saved, list) and isinstance(given, list) and len(saved) == len(given):
        return any(map(_differs, saved, given))
    return bool(saved != given)


def _with_defaults(values: Any, defaults: Any) -> Any:
    """Fill in the settings that did not exist yet when these were saved."""
    if not (isinstance(values, dict) and isinstance(defaults, dict)) or search.is_space(values):
        return values
    return defaults | {key: _with_defaults(v, defaults.get(key)) for key, v in values.items()}


def _check_trials_stay_comparable(
    saved: ExperimentSpec, spec: ExperimentSpec, defaults: dict[str, Any]
) -> None:
    """Allow only changes of resources in a sweep, as old and new trials are ranked together."""
    before, after = (_with_defaults(each.values["config"], defaults) for each in (saved, spec))
    changed = [k for k in ("env", "changes") if _differs(saved.values.get(k), spec.values.get(k))]
    changed += [
        f"config.{key}"
        for key in {**before, **after}
        if _differs(before.get(key), after.get(key)) and not key.startswith(_RESOURCE_PREFIXES)
    ]
    if changed:
        raise InputError(
            f"A resume cannot change `{changed[0]}` in a sweep: its trials would no longer be "
            "comparable. Start a new run."
        )
    for name, limit in spec.stop.limits().items():
        if limit < saved.stop.limits().get(name, math.inf):
            raise InputError(
                f"A resume cannot change `stop.{name}` to end a sweep's trials sooner: they would "
                "no longer be comparable."
            )


def _without_overridden_changes(
    spec: ExperimentSpec, overrides: Overrides, trial_spec: TrialSpec
) -> ExperimentSpec:
    """Drop the entries of `changes` that would replace an override's value."""
    changes, hidden = copy.deepcopy(spec.values.get("changes", [])), set()
    for change, place in mid_run.find_changes(changes, overrides, type(trial_spec.settings)):
        del overriding.get(change["config"], place[:-1])[place[-1]]
        hidden.add(".".join(place))
    if not hidden or ("changes",) in overrides:
        return spec
    notices.warning("`changes` no longer sets what you override: %s.", ", ".join(sorted(hidden)))
    remaining = [change for change in changes if change["config"]]
    return ExperimentSpec({**spec.values, "changes": remaining})


def _extended_limits(stop: Stop, reached: list[str], overrides: Overrides) -> dict[str, float]:
    """Return the limits without those already reached, if the overrides raise another."""
    if all(path[0] in LABELS for path in overrides):
        return stop.limits()
    raised = [name for name in stop.limits() if {("stop", name), ("stop",)} & overrides.keys()]
    if not raised or set(raised) & set(reached):
        name = next((name for name in reached if name in raised), reached[0])
        raise InputError(
            f"The run has already reached `stop.{name}` ({stop.limits()[name]:g}). Raise it to "
            "train on."
        )
    for name in reached:
        notices.warning("`stop.%s` has been reached, and no longer applies.", name)
    return {name: limit for name, limit in stop.limits().items() if name not in reached}
