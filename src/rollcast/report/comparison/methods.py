"""Decide which of the given runs are one method, and what each method and env is called."""

import collections
import dataclasses
import functools
import glob
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from rollcast import metrics
from rollcast.errors import InputError
from rollcast.formatting import parameters
from rollcast.report.comparison.results import (
    Result,
    Seed,
    searched_values,
    seeds_of,
    without_folders,
)
from rollcast.report.contents import RunContents
from rollcast.settings import sections
from rollcast.storage.locations import PathOrUrl, is_url, locate
from rollcast.storage.runs import RunFolder

Runs = PathOrUrl | Iterable[PathOrUrl] | Mapping[str, PathOrUrl | Iterable[PathOrUrl]]
NamedRuns = Sequence[tuple[str | None, RunContents]]

_MOST_SETTINGS = 12  # of a grid, to be compared with each other
_RESOURCES = re.compile(r"config\.(num_[cg]pus_.*|use_free_cores|compile|deterministic_cuda)")
_NO_EFFECT = ("config.seed", "config.python_path", "config.info_metrics", "config.input_config")
TASK_KEYS = [f"config.{name}" for name in sections.EnvironmentSettings.names()] + ["env"]
_SCORING = [f"config.{name}" for name in sections.EvaluationSettings.names()]
BY_ENV = {*TASK_KEYS, *_SCORING, "stop", "data"}


@dataclasses.dataclass
class Method:
    results: dict[str, list[Result]]
    """By the env's name."""
    given_name: str | None = None
    """What the user has called its runs."""
    study_name: str | None = None
    """Its name under a study's `methods`."""

    @property
    def all_results(self) -> list[Result]:
        return [result for results in self.results.values() for result in results]

    @property
    def runs(self) -> list[str]:
        return list(dict.fromkeys(str(result.contents.run) for result in self.all_results))

    @property
    def algorithm(self) -> str:
        return str(self.all_results[0].values["run"]).rpartition(":")[2]

    @property
    def stated_name(self) -> str | None:
        return "/".join(filter(None, (self.given_name, self.study_name))) or None

    @functools.cached_property
    def seeds(self) -> dict[str, list[tuple[Seed, bool]]]:
        """By env, each with whether its score counts."""
        return {env: seeds_of(results) for env, results in self.results.items()}

    def counted(self, env: str) -> list[Seed]:
        return [seed for seed, counts in self.seeds.get(env, ()) if counts]

    def take(self, other: "Method") -> None:
        for env, results in other.results.items():
            self.results.setdefault(env, []).extend(results)


def named(runs: Runs) -> list[tuple[str | None, str]]:
    """Return each run's name and path. It is given as `RUN` or `NAME=RUN`, or in a mapping."""
    pairs: list[tuple[str | None, str]]
    if isinstance(runs, Mapping):
        pairs = [(str(name), run) for name, own in runs.items() for run in _listed(own)]
        if empty := [name for name in runs if str(name) not in dict(pairs)]:
            raise InputError(f"The method `{empty[0]}` has no runs.")
    else:
        pairs = [_split(run) for run in _listed(runs)]
    if not pairs:
        raise InputError("Give at least one run to compare.")
    for name, pattern in pairs:
        if name is not None and not name.strip():
            raise InputError(f"The name for {pattern} is empty.")
    return [(name, path) for name, pattern in pairs for path in _matches(pattern) or [pattern]]


def read(paths: Sequence[tuple[str | None, str]]) -> NamedRuns:
    opened: dict[str, tuple[str | None, RunFolder]] = {}
    for name, path in paths:
        run = RunFolder.open(path)
        if opened.setdefault(str(run), (name, run))[0] != name:
            raise InputError(f"{run} is given twice, under different names.")
    return [(name, RunContents(run)) for name, run in opened.values()]


def _listed(runs: Any) -> list[str]:
    listed = list(runs) if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs]
    for run in listed:
        if not isinstance(run, str | os.PathLike):
            raise InputError(f"A run is given by its folder or its URL, and not as {run!r}.")
    return [os.fspath(run) for run in listed]


def _matches(pattern: str) -> list[str]:
    """A shell does not expand the `*` of `NAME=runs/*`."""
    if is_url(pattern) or (pattern and locate(pattern).exists()):
        return [pattern]
    return sorted(glob.glob(str(locate(pattern)))) if pattern else []  # noqa: PTH207


def _split(given: str) -> tuple[str | None, str]:
    """Both a name and a folder may hold a `=`, so split where that leaves a folder."""
    splits = [(given[: m.start()], given[m.end() :]) for m in re.finditer("=", given)]
    options: list[tuple[str | None, str]] = [(None, given), *splits]
    usual = splits[0] if splits and "/" not in splits[0][0] else options[0]  # for the error
    return next((option for option in options if _matches(option[1])), usual)


def gather(runs: NamedRuns) -> dict[str, Method]:
    """Return the methods by name, in the order in which they were given."""
    methods: list[Method] = []
    for part in _parts(runs):
        fitting = (each for each in methods if _belong_together(each, part))
        if home := min(fitting, key=lambda each: len(_differences(each, part)), default=None):
            home.take(part)
        else:
            methods.append(part)
    methods = _joined_across_envs(methods)
    if len(methods) == 1 and (settings := _settings_of_grids(methods[0])):
        return settings
    return dict(zip(_names(methods), methods, strict=True))


def _parts(runs: NamedRuns) -> list[Method]:
    """Return a method for each run, or for each of a study's `methods`."""
    results = [(name, Result.best_of(run, cell)) for name, run in runs for cell in run.spec.cells]
    aliases = collections.defaultdict(set)  # so that other runs meet a study on the envs it renames
    for _, result in results:
        if result.cell.env_name:
            aliases[result.env_id].add(without_folders(result.cell.env_name))

    def env_of(result: Result) -> str:
        known = aliases[result.env_id]
        return result.cell.env_name or (min(known) if len(known) == 1 else result.env_id)

    estimated = collections.defaultdict(list)
    for _, result in results:
        if result.metric_without_return == metrics.ESTIMATE:
            estimated[without_folders(env_of(result))].append(result)
    apart = {env: _keys_that_part(own) for env, own in estimated.items()}
    parts: dict[object, Method] = {}
    for name, result in results:
        cell, env, metric = result.cell, env_of(result), result.metric_without_return
        if metric == metrics.ESTIMATE and (keys := apart[without_folders(env)]):
            metric += ", " + parameters({key: result.what_is_earned[key] for key in keys})
        suffix = f" ({metric})" if metric else ""
        part = parts.setdefault((result.contents.run, cell.method), Method({}, name, cell.method))
        short = without_folders(env) + suffix
        part.results[env + suffix if short in part.results else short] = [result]
    return list(parts.values())


def _keys_that_part(results: list[Result]) -> list[str]:
    """Return the settings by which these estimates are of different returns."""

    def differ(a: Result, b: Result, key: str) -> bool:
        if key == "data.paths" and a.contents.run != b.contents.run:
            return a.env_id != b.env_id  # their folders may be those of two machines
        return bool(a.what_is_earned[key] != b.what_is_earned[key])

    pairs = list(itertools.combinations(results, 2))
    return [key for key in results[0].what_is_earned if any(differ(*p, key) for p in pairs)]


def differing(first: Result, second: Result) -> list[str]:
    """Return the settings in which they differ, apart from seeds and resources."""
    a, b = (
        {key: each.values.get(key) for key in ("run", "stop", "init_from")}
        | {"data": each.values["data"] if each.dataset else None}
        | {f"config.{key}": value for key, value in each.values["config"].items()}
        | {"env": each.env_id, "changes": each.values.get("changes") or None}
        for each in (first, second)
    )
    if first.env_code and second.env_code and first.env_code != second.env_code:
        a["env"] = None
    keys = (key for key in a | b if key not in _NO_EFFECT and not _RESOURCES.fullmatch(key))
    return [key for key in keys if not _same(a.get(key), b.get(key))]


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return all(_same(a.get(key), b.get(key)) for key in a | b)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(a == b) if isinstance(a, int | float) else repr(a) == repr(b)  # it may be an array


def _differences(first: Method, second: Method) -> set[str]:
    return set(differing(first.all_results[0], second.all_results[0]))


def _belong_together(first: Method, second: Method) -> bool:
    """Whether they have one name, or are the same experiment on other envs or other seeds."""
    if (first.given_name, first.study_name) != (second.given_name, second.study_name):
        return False
    if first.given_name:
        return True
    if _has_other_code(first, second):
        return False
    for env in first.results.keys() & second.results.keys():
        for a, b in itertools.product(first.results[env], second.results[env]):
            if differing(a, b) or {each.seed for each in a.seeds} & {each.seed for each in b.seeds}:
                return False
    return bool(first.study_name) or _differences(first, second) <= BY_ENV


def _has_other_code(first: Method, second: Method) -> bool:
    """Whether one of the user's files was edited between their runs."""
    a, b = (
        {path: sha for result in each.all_results for path, sha in result.contents.code.items()}
        for each in (first, second)
    )
    return any(a[path] != b[path] for path in a.keys() & b.keys())


def _joined_across_envs(methods: list[Method]) -> list[Method]:
    """An algorithm with one setting for each env, as the presets have, is one method."""
    by_algorithm = collections.defaultdict(list)
    for method in methods:
        if not method.stated_name:
            by_algorithm[method.all_results[0].values["run"]].append(method)
    for first, *others in by_algorithm.values():
        envs = [env for method in (first, *others) for env in method.results]
        for other in others if len(envs) == len(set(envs)) else ():
            first.take(other)
            methods = [method for method in methods if method is not other]
    return methods


def _settings_of_grids(method: Method) -> dict[str, Method]:
    """With no other method beside them, the settings of a grid search are what is compared."""
    settings: dict[str, Method] = {}
    for env, results in method.results.items():
        for best in results:
            part, spec = best.contents, best.contents.spec
            spaces = [each for space in spec.spaces for each in space.with_nested()]
            if method.stated_name or best.in_study or spec.sweep.is_population:
                return {}
            if len(spaces) != len(spec.grid) or not 1 < spec.grid_size <= _MOST_SETTINGS:
                return {}
            for params in spec.grid_points():
                trials = [t for t in part.searched if _same(searched_values(t), params)]
                result = Result(part, best.cell, trials, [*spec.seeds], params)
                settings.setdefault(parameters(params), Method({})).take(Method({env: [result]}))
    return settings


def _names(methods: list[Method]) -> list[str]:
    """Give each method the first of its candidates that no other has."""
    in_all = _shared_words([run for method in methods for run in method.runs])
    candidates: list[list[str]] = []
    for method in methods:
        (first, *others), stated = method.runs, method.stated_name
        folder = PurePath(first).name
        if stated:
            own = [
                stated,
                stated if method.given_name else f"{folder}/{stated}",
                f"{first}/{stated}",
            ]
        else:
            words = "-".join(word for word in _shared_words(method.runs) if word not in in_all)
            own = [method.algorithm if others else folder, words or first, first]
        candidates.append([*own, f"{own[-1]} ({len(candidates) + 1})"])
    while max((counts := collections.Counter(own[0] for own in candidates)).values()) > 1:
        candidates = [own[1:] or own if counts[own[0]] > 1 else own for own in candidates]
    return [own[0] for own in candidates]


def _shared_words(paths: list[str]) -> list[str]:
    first, *others = (re.findall(r"[^-_/\s]+", path) for path in paths)
    return [word for word in dict.fromkeys(first) if all(word in other for other in others)]
