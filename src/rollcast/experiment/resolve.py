"""Fill in an experiment's defaults and seeds once, to give the `ExperimentSpec` that is saved."""

import itertools
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rollcast import seeding
from rollcast.errors import InputError, notices
from rollcast.experiment import changes as mid_run
from rollcast.experiment import given_names, served_logs, studies, study_cells, sweep_checks
from rollcast.experiment.files import anchor_tune_parts, read, read_values, with_carried
from rollcast.experiment.spec import WHOLE_RUN, ExperimentSpec
from rollcast.experiment.trial_spec import TrialSpec, find_algorithm
from rollcast.settings import overrides as overriding
from rollcast.settings import references, search, spellings, study, yaml_io
from rollcast.settings.base import Settings
from rollcast.settings.experiment import Experiment
from rollcast.settings.overrides import Overrides
from rollcast.settings.sections import DebuggingSettings
from rollcast.settings.sweep import Sweep
from rollcast.storage.formats import RUN
from rollcast.storage.locations import PathOrUrl, locate
from rollcast.storage.runs import RunFolder

_GRID_POINTS_CHECKED = 500
_Adapter = Callable[[dict[str, Any]], dict[str, Any]]


def load(
    source: PathOrUrl | dict[str, Any],
    overrides: Overrides,
    objects: Mapping[str, list[Any]] | None = None,
    is_resumed: bool = False,
) -> tuple[ExperimentSpec, list[TrialSpec]]:
    """Return the experiment, and example trials that together cover its search spaces.

    `source` is a file, or a dict with its layout. `objects` are Tune's objects, by their key in
    `sweep`.
    """
    plain = {keys: value for keys, value in overrides.items() if keys[0] not in study.KEYS}
    saved = None
    if isinstance(source, dict):
        written = _as_written(source, plain)
        values, folders = read_values(source, Path.cwd(), plain), [Path.cwd()]
    else:
        file = locate(source)
        content = yaml_io.load(file.path, str(file))
        if file.name == "experiment.yaml" and RUN.is_in(file.path.resolve().parent):
            written, saved = [], ExperimentSpec.relocated(RunFolder.at(file.parent))
            plain = plain if saved.is_study else given_names.own_overrides(saved, plain)
        else:
            written = _as_written(content, plain)
        values, folders = read(file, plain), [file.path.resolve().parent, Path.cwd()]

    log_positions: dict[str, Any] = {}

    def resolve_one(values: dict[str, Any], adapt: _Adapter) -> study_cells.Resolved:
        def adapted(values: dict[str, Any]) -> dict[str, Any]:
            values = served_logs.with_positions(values, log_positions)
            return adapt(values if is_resumed else _with_saved_categories(values))

        return _resolve(values, folders, objects or {}, written, adapted)

    if whole := studies.read(values, folders[0], overrides, is_resumed):
        return study_cells.resolve(_with_studys_seeds(whole), folders, saved, resolve_one)
    return resolve_one({k: v for k, v in values.items() if k not in study.KEYS}, lambda same: same)


def _resolve(
    values: dict[str, Any],
    folders: list[Path],
    objects: Mapping[str, list[Any]],
    written: list[dict[str, Any]],
    adapt: _Adapter,
) -> tuple[ExperimentSpec, list[TrialSpec]]:
    """Resolve an experiment that is no study. `adapt` may change it once its spaces are known."""
    if values.get("stop") is None and values.keys() <= set(Experiment.names()):
        raise InputError("`stop` is required, such as `stop: {env_steps: 100_000}`.")
    sweep_checks.check_searched_keys(values)
    values, mutated = _with_tune_parts(values, folders, objects)
    values = _with_seeds(_with_metric(adapt(_with_carried(_with_mutated_keys(values), folders))))
    draft = ExperimentSpec(values)
    sweep_checks.check_search(draft)

    first = next(draft.extremes())
    grid = (first | point for point in itertools.islice(draft.grid_points(), _GRID_POINTS_CHECKED))
    points = [*draft.extremes(), *(grid if len(draft.grid) > 1 else ())]
    trial_specs = [draft.trial_spec(params, folders) for params in points]

    spec = ExperimentSpec(_template(draft, trial_specs))
    if spec.is_sweep:
        names = given_names.find(spec, [*written, {"config": mutated}])
        sweep = spec.sweep.replace(given_names=names.as_dict())
        spec = ExperimentSpec({**spec.values, "sweep": sweep.as_dict()})
    sweep_checks.check_against_trials(spec, trial_specs)
    if spec.sweep.has_milestones:
        sweep = spec.sweep.with_steps(sweep_checks.budget_of(spec))
        spec = ExperimentSpec({**spec.values, "sweep": sweep.as_dict()})
        sweep_checks.check_milestones(spec)
    if not spec.stop.limits():
        notices.warning("`stop` has no limit, so a trial runs until it is interrupted.")
    return spec, trial_specs


def _as_written(content: dict[str, Any], overrides: Overrides) -> list[dict[str, Any]]:
    """Return what may hold an experiment's keys, in either layout, and each of the overrides."""
    entries = [entry for entry in content.values() if isinstance(entry, dict)]
    named = entries if content.keys().isdisjoint(Experiment.names()) else [content]
    return [*named, *(overriding.apply({}, {keys: value}) for keys, value in overrides.items())]


def warn_of_replaced_choices(
    spec: ExperimentSpec, overrides: Overrides, trial_spec: TrialSpec
) -> None:
    """Warn where `changes` will replace a value that the user overrides or searches."""
    if ("changes",) in overrides:
        return
    chosen = [*overrides, *(space.path for space in spec.spaces)]
    changes = spec.values.get("changes", [])
    for change, place in mid_run.find_changes(changes, chosen, type(trial_spec.settings)):
        notices.warning(
            "`changes` replaces `config.%s` at %s %s. To drop every change, add `changes=[]`.",
            ".".join(place),
            f"{change[spec.clock]:,}",
            spec.clock.replace("_", " "),
        )


def _with_carried(values: dict[str, Any], folders: list[Path]) -> dict[str, Any]:
    experiment = ExperimentSpec(values).experiment
    if "env" in experiment.config:
        raise InputError("`env` belongs at the top of the experiment, not under `config`.")
    config, source = dict(experiment.config), experiment.init_from
    if source and source.carry:
        if values.get("env"):
            config["env"] = values["env"]
        config = with_carried(config, source, find_algorithm(experiment, folders)[0].settings_class)
        values = {**values, "env": config.pop("env", None), "init_from": source.path}
        if carried := config.pop("input_config", None):
            filled_in: dict[str, Any] = {"log_positions": {}, "kept_categories": {}}
            values["data"] = carried | filled_in | (experiment.data or {})
    return {**values, "config": config}


def _with_saved_categories(values: dict[str, Any]) -> dict[str, Any]:
    experiment = ExperimentSpec(values).experiment
    if not (experiment.init_from and experiment.data):
        return values
    from rollcast.engine.saved_data import with_saved_categories  # it is slow to import

    path, has_env = experiment.init_from.path, values.get("env") is not None
    return {**values, "data": with_saved_categories(experiment.data, path, has_env)}


def _with_tune_parts(
    values: dict[str, Any], folders: list[Path], objects: Mapping[str, list[Any]]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Make the paths of Tune's classes absolute, and copy what PBT or PB2 mutates to `sweep`.

    Also returns their `hyperparam_mutations` as they were given.
    """
    mutated: dict[str, Any] = {}
    if not isinstance(values.get("sweep"), dict):
        return values, mutated
    sweep = Sweep.parse(values["sweep"], "sweep")
    if not sweep.uses_tune_parts:
        return values, mutated
    from rollcast.experiment import tune_objects, tune_private

    values = anchor_tune_parts(values, folders[0])
    sweep, changes = Sweep.parse(values["sweep"], "sweep"), Overrides()
    names = [part.name for parts in sweep.tune_parts().values() for part in parts]
    given = overriding.get(values, ("config", "python_path")) or []
    if (found := references.import_folders(names, folders)) and isinstance(given, list):
        changes["config", "python_path"] = list(dict.fromkeys(given + found))
    values = overriding.apply(values, changes)
    for scheduler in tune_objects.build(sweep, "scheduler", objects, found):
        mutations = tune_objects.mutations_of(scheduler)
        if mutations is not None:
            mutated = tune_private.hyperparam_mutations(scheduler)
            mutations = given_names.own_mutations(ExperimentSpec(values), mutations)
        if sweep.mutations not in (None, mutations):
            raise InputError(
                f"`sweep.mutations` differs from what {type(scheduler).__name__} mutates, which "
                "its own arguments say."
            )
        values["sweep"]["mutations"] = mutations
    return values, mutated


def _with_mutated_keys(values: dict[str, Any]) -> dict[str, Any]:
    """A mutated key that `config` leaves out starts from a draw of its space, as in Tune."""
    mutations = ExperimentSpec(values).sweep.mutations
    if mutations is None:
        return values
    written = overriding.apply({}, {tuple(key.split(".")): v for key, v in mutations.items()})
    config = values.get("config") or {}
    for key, value in written.items():
        if not search.has_space(value):
            raise InputError(f"`sweep.mutations.{key}` should be a search space.")
    written = given_names.own_mutations(ExperimentSpec(values), written)
    missing: Overrides = {
        space.path: {space.kind: space.arguments}
        for space in search.find({"config": written})
        if overriding.get(values, space.path) is None
        and (len(space.path) > 2 or not spellings.other_spellings(space.path[1]) & config.keys())
    }
    return overriding.apply(values, {**missing, ("sweep", "mutations"): written})


def _with_metric(values: dict[str, Any]) -> dict[str, Any]:
    spec = ExperimentSpec(values)
    if not spec.is_sweep:
        return values
    return {**values, "sweep": spec.with_default_metric(dict(values.get("sweep") or {}))}


def _with_seeds(values: dict[str, Any]) -> dict[str, Any]:
    """Derive the missing seeds from the given one, so one number repeats the whole sweep."""
    config = dict(values["config"])
    seed: Any = config.pop("seed", None)
    seeds = values.get("seeds")
    if seed is not None and seeds is not None:
        raise InputError("Give `seeds` or `config.seed`, not both.")
    if search.is_space(seed):
        if "grid_search" not in seed:
            raise InputError("`config.seed` cannot be searched. List the seeds in `seeds`.")
        seed, seeds = None, seed["grid_search"]
    seed = DebuggingSettings.parse({"seed": seed}, "config").seed
    spec = ExperimentSpec({**values, "config": config, "seeds": seeds})
    sweep_seed = spec.sweep.seed
    if seeds is None and seed is None:
        seed = secrets.randbits(31)
        if sweep_seed is not None:
            seed = seeding.draw_seed(seeding.generator(sweep_seed, seeding.Stream.SWEEP))
    values = {**spec.values, "config": config if seeds else {**config, "seed": seed}}
    if spec.is_sweep:
        sweep_seed = ExperimentSpec(values).seeds[0] if sweep_seed is None else sweep_seed
        values["sweep"] = spec.sweep.replace(seed=sweep_seed).as_dict()
    return values


def _with_studys_seeds(values: dict[str, Any]) -> dict[str, Any]:
    """Fix what all of a study's cells share, and a resume must find as it was."""
    config = dict(values.get("config") or {})
    given = {"seed": config.pop("seed", None)}
    sweep = {"seed": overriding.get(values, ("sweep", "seed"))}
    seeded = {"stop": {}, "config": given, "seeds": values.get("seeds"), "sweep": sweep}
    spec = ExperimentSpec(_with_seeds(seeded))
    values = values | {"config": config, "seeds": spec.seeds}
    values = overriding.apply(values, {("sweep", "seed"): spec.sweep_seed})
    wandb = ExperimentSpec(values).wandb
    return values | ({"wandb": wandb.as_dict()} if wandb else {})


def _template(draft: ExperimentSpec, trial_specs: list[TrialSpec]) -> dict[str, Any]:
    """Return the first trial with every default written out, and the search spaces put back."""
    values = trial_specs[0].as_dict()
    config = values["config"]
    folders = (folder for each in trial_specs for folder in each.settings.python_path)
    config["python_path"] = list(dict.fromkeys(folders))
    if search.is_space(draft.values.get("env")):
        values["env"] = draft.values["env"]
    if search.has_space(draft.values.get("data")):
        values["data"] |= draft.values["data"]
    for key in trial_specs[0].description.settings_from_data:
        if len({repr(getattr(trial_spec.settings, key, None)) for trial_spec in trial_specs}) > 1:
            config[key] = draft.values["config"].get(key)
    lengths = {trial.settings.run_length(draft.stop.limits()) for trial in trial_specs}
    length = lengths.pop() if len(lengths) == 1 else None
    for key, written in draft.values["config"].items():
        # An alias such as `train_batch_size` may depend on a searched key.
        is_alias = draft.is_sweep and key in trial_specs[0].settings.aliases
        is_mutated_alias = key not in config and key in (draft.sweep.mutations or ())
        if search.has_space(written) or is_alias or is_mutated_alias:
            for spelling in spellings.other_spellings(key):
                config.pop(spelling, None)
            config[key] = _with_lengths(written, length)
            group = getattr(trial_specs[0].settings, key, None)
            if isinstance(group, Settings) and not search.is_space(written):
                config[key] = group.as_dict() | {
                    name: _with_lengths(own, length) for name, own in written.items()
                }
    if draft.experiment.seeds:
        del config["seed"]
    whole_run = draft.experiment.as_dict()
    return values | {key: whole_run[key] for key in WHOLE_RUN if whole_run[key]}


def _with_lengths(value: Any, env_steps: int | None) -> Any:
    """Give searched schedules their length now, so that extending the sweep leaves them alone."""
    if search.is_space(value) and value.keys() <= set(search.LISTED):
        return {kind: [_with_lengths(v, env_steps) for v in items] for kind, items in value.items()}
    is_ramp = isinstance(value, dict) and {"schedule", "start"} <= value.keys()
    return {**value, "env_steps": value.get("env_steps") or env_steps} if is_ramp else value
