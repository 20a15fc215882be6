"""Make an experiment, with every default, of each of a study's methods on each of its envs."""

import collections
import dataclasses
from collections.abc import Callable
from pathlib import Path

from rollcast.engine.description import AlgorithmDescription
from rollcast.errors import InputError, notices
from rollcast.experiment import sweep_checks
from rollcast.experiment.spec import RESOLVED, ExperimentSpec
from rollcast.experiment.trial_spec import TrialSpec, find_algorithm
from rollcast.settings import overrides as overriding
from rollcast.settings import search, study
from rollcast.settings.experiment import Experiment
from rollcast.settings.study import Cell, Values
from rollcast.settings.sweep import Sweep

Resolved = tuple[ExperimentSpec, list[TrialSpec]]
Resolver = Callable[[Values, Callable[[Values], Values]], Resolved]
Keys = tuple[str, ...]
_WITHOUT_A_SEARCH = {"metric", "mode", "seed", "stopper", "callbacks", "given_names"}
_WITHOUT_A_SEARCH |= {"pack", "max_concurrent_trials"}
_PYTHON_PATH = ("config", "python_path")


def resolve(
    values: Values, folders: list[Path], saved: ExperimentSpec | None, resolve_one: Resolver
) -> Resolved:
    """`saved` is the run that these values were read from. Its cells keep their defaults.

    `resolve_one` resolves a plain experiment, and lets a function change it once its spaces are
    all known.
    """
    cells = {cell: study.layers(values, cell) for cell in study.cells_of(values)}
    lacking = _lacking(cells, folders)
    earlier = {
        study.cell_in(values, Cell(each["method"], each["env_name"])): each
        for each in (saved.values.get(RESOLVED, ()) if saved else ())
    }
    entries, trial_specs = [], []
    for cell, layers in cells.items():
        with cell.named_in_errors():
            left_out = [*lacking[cell], *study.OF_ALL_CELLS, _PYTHON_PATH]
            written = _without(study.merged(*layers), left_out)
            given = _with_python_path(_laid_over(earlier.get(cell), written), layers)
            own, examples = _resolve_cell(given, layers, resolve_one)
        entries.append(cell._asdict() | {"written": written, "values": own})
        trial_specs += [dataclasses.replace(each, cell=cell) for each in examples]
        if lacking[cell] and cell not in earlier:
            names = ", ".join(f"`{'.'.join(keys)}`" for keys in lacking[cell])
            notices.warning("`%s` trains without %s, which its algorithm lacks.", cell[0], names)
    # A job, a repeat or a new cell starts elsewhere, and must find the same modules.
    values = _with_python_path(values, [entry["values"] for entry in entries])
    spec = ExperimentSpec(values | {RESOLVED: entries})
    if not spec.is_searched:
        _check_needs_no_search(values)
    sweep_checks.check_size_of_study(spec)
    _tell_of_rivals(spec)
    return spec, trial_specs


def _resolve_cell(
    values: Values, layers: list[Values], resolve_one: Resolver
) -> tuple[Values, list[TrialSpec]]:
    def adapted(values: Values) -> Values:
        if (spec := ExperimentSpec(values)).is_searched:
            return spec.for_tuning().values
        _check_needs_no_search(study.merged(*layers[2:]))
        return values | {
            "sweep": {k: v for k, v in values["sweep"].items() if k in _WITHOUT_A_SEARCH}
        }

    experiment = ExperimentSpec(values).experiment
    if not (experiment.stop.limits() or overriding.get(values, ("sweep", "stopper"))):
        raise InputError("`stop` needs a limit, such as `stop: {env_steps: 100_000}`.")
    if not experiment.seeds:
        raise InputError("`seeds` needs a list of seeds.")
    spec, trial_specs = resolve_one(values, adapted)
    return _without(spec.values, [("config", "seed")]) | {"seeds": experiment.seeds}, trial_specs


def _check_needs_no_search(values: Values) -> None:
    defaults = Sweep.defaults()
    for key, value in (values.get("sweep") or {}).items():
        if key not in _WITHOUT_A_SEARCH and value not in (None, defaults.get(key)):
            raise InputError(f"`sweep.{key}` has nothing to search. Add a search space.")


def _laid_over(earlier: Values | None, written: Values) -> Values:
    """Return a saved cell with what has changed since it was written. Or else start afresh."""
    if earlier is None:
        return written
    old = earlier["written"]
    has_other_spaces = list(search.find(old)) != list(search.find(written))
    if has_other_spaces or old.get("run") != written.get("run"):
        return written
    if study.merged(old, written) != written:  # a key has gone, and takes its default again
        return written
    changes = study.differences(old, written)
    changed = {keys: value for keys, value in changes.items() if value != overriding.get(old, keys)}
    return overriding.apply(earlier["values"], changed)


def _lacking(cells: dict[Cell, list[Values]], folders: list[Path]) -> dict[Cell, list[Keys]]:
    """Return the shared settings that each cell's algorithm lacks, and another's has."""
    lacking, taken = {}, set[Keys]()
    for cell, layers in cells.items():
        with cell.named_in_errors():
            values = _with_python_path(study.merged(*layers), layers)
            experiment = Experiment.parse(values)
            description = find_algorithm(experiment, folders)[0]
        own = _settings_in(study.merged(*layers[2:]))
        shared = {k: v for k, v in _settings_in(values).items() if k not in own}
        lacking[cell] = [keys for keys, v in shared.items() if not _takes(description, keys, v)]
        taken |= {keys for keys, v in _settings_in(values).items() if _takes(description, keys, v)}
    return {cell: [keys for keys in each if keys in taken] for cell, each in lacking.items()}


def _settings_in(values: Values) -> dict[Keys, object]:
    config = values.get("config") or {}
    found: dict[Keys, object] = {("config", key): value for key, value in config.items()}
    return found | ({("data",): values["data"]} if values.get("data") else {})


def _takes(description: AlgorithmDescription, keys: Keys, value: object) -> bool:
    if keys == ("data",):
        return description.source != "env"
    schema, key = description.settings_class, keys[1]
    if schema.accepts(key) or schema.accepts(schema.own_spelling(key)) or key in schema.aliases:
        return True
    return key in schema.fixed and schema.fixed[key] == value


def _without(values: Values, places: list[Keys]) -> Values:
    values = overriding.apply(values, {})
    for keys in places:
        (overriding.get(values, keys[:-1]) or {}).pop(keys[-1], None)
    return values


def _with_python_path(values: Values, others: list[Values]) -> Values:
    """Unlike other lists, those of `python_path` add up."""
    lists = [overriding.get(each, _PYTHON_PATH) or [] for each in (values, *others)]
    if not all(isinstance(each, list) for each in lists):
        raise InputError("`config.python_path` should be a list of folders.")
    found = list(dict.fromkeys(str(folder) for each in lists for folder in each))
    return overriding.apply(values, {_PYTHON_PATH: found}) if found else values


def _tell_of_rivals(spec: ExperimentSpec) -> None:
    """Say where methods are the same, and where one is tuned for longer than another."""
    alike = collections.defaultdict(list)
    trials: dict[str | None, dict[str | None, int]] = collections.defaultdict(dict)
    for cell, own in spec.cells.items():
        alike[cell.env_name, repr(_without(own.values, [_PYTHON_PATH]))].append(cell.method)
        if own.is_searched:
            trials[cell.env_name][cell.method] = own.num_search_trials + own.num_confirm_trials
    for names in dict.fromkeys(tuple(each) for each in alike.values() if len(each) > 1):
        notices.warning("The methods `%s` have the same settings.", "` and `".join(map(str, names)))
    uneven = (each for each in trials.values() if len({*each.values()}) > 1)
    for counts in dict.fromkeys(", ".join(f"`{k}` {n}" for k, n in e.items()) for e in uneven):
        notices.warning("The methods are tuned with different numbers of trials: %s.", counts)
