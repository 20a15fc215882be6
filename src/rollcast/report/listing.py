"""Describe every run in a folder. This reads little of each, so that thousands take seconds."""

import dataclasses
import datetime
import fnmatch
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollcast import metrics
from rollcast.errors import InputError, prefixed
from rollcast.experiment.spec import ExperimentSpec
from rollcast.experiment.sweep_metric import SHORT_NAMES
from rollcast.settings import search, study, yaml_io
from rollcast.settings.default_run import DEFAULT_RUN
from rollcast.settings.experiment import STUDY_VERSION
from rollcast.storage.formats import RUN, NewerFormat
from rollcast.storage.locations import PathOrUrl, locate
from rollcast.storage.records import TrialRecord
from rollcast.storage.runs import RunFolder, TrialFolder
from rollcast.sweep.ranking import RankedSetting

_COUNTERS = ("env_steps", "updates", "iterations", "time_s")
Saved = Callable[..., Any]  # from keys to their value in a run's experiment


@dataclasses.dataclass
class ListedRun:
    path: str
    id: str | None = None
    started: str | None = None
    algorithms: list[str] = dataclasses.field(default_factory=list)
    envs: list[str] = dataclasses.field(default_factory=list)
    tags: list[str] = dataclasses.field(default_factory=list)
    status: str = "stopped"
    problem: str | None = None
    """Why a run that is `damaged` or `newer` cannot be read."""
    progress: float | None = None
    """From 0 to 1: the share of a sweep's trials that are done, or of the nearest `stop` limit."""
    env_steps: int | None = None
    updates: int | None = None
    trials: dict[str, int] | None = None
    """A sweep's numbers of `expected`, `finished` and `failed` trials."""
    score: float | None = None
    metric: str | None = None
    mode: str | None = None


def runs_in(path: PathOrUrl) -> list[ListedRun]:
    folder = locate(path)
    found = folder.store.find_runs(folder.path)
    if not found and (folder.is_file() or not folder.exists()):
        raise InputError(f"There is no folder {folder}.")
    return list(folder.store.map(_listed, [RunFolder(run, folder.store) for run in found]))


def _listed(run: RunFolder) -> ListedRun:
    """What was read before a file proved unreadable is kept."""
    listed = ListedRun(str(run))
    try:
        _read(run, listed)
    except InputError as error:
        listed.status = "newer" if isinstance(error, NewerFormat) else "damaged"
        listed.problem = str(error)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, OSError) as error:
        listed.status, listed.problem = "damaged", f"{run} is damaged: {error!r}."
    return listed


def _read(run: RunFolder, listed: ListedRun) -> None:
    is_live = run.is_locked()  # first, or a run that ends meanwhile would look killed
    document = RUN.read(run)
    started = datetime.datetime.fromisoformat(document["launches"][0]["started"])
    listed.id, listed.started = str(document["id"]), started.astimezone(datetime.UTC).isoformat()
    saved = _experiment_of(run)
    named = {key: value for key in ("run", "env", *study.KEYS) if (value := saved(key))}
    cells = [study.merged(*study.layers(named, cell)) for cell in study.cells_of(named)]
    listed.algorithms = _texts([cell.get("run", DEFAULT_RUN) for cell in cells])
    envs = [env for cell in cells for env in _options(cell.get("env"))]
    listed.envs = _texts(named.get("envs") or envs)
    listed.tags = _texts([*(saved("tags") or ()), *(saved("wandb", "tags") or ())])
    trials = [trial.record() for trial in run.trials()]
    is_study = not named.keys().isdisjoint(study.KEYS)
    expected = 1
    if is_study or saved("sweep", "mode"):
        sweep = run.sweep()
        expected = _count_trials(run, sweep, trials, listed)
        if not is_study and len(listed.envs) <= 1:
            _score_sweep(sweep["ranking"], trials, listed)
            listed.mode = listed.metric and str(saved("sweep", "mode"))
    elif trials:
        _read_single(run.trial(trials[0].id), trials[0], saved("stop"), listed)
    if is_live:
        listed.status = "running"
    elif len(trials) >= expected and _have_ended(trials):
        listed.status = "failed" if any(t.status == "ERROR" for t in trials) else "finished"


def _experiment_of(run: RunFolder) -> Saved:
    file = run.experiment_file
    text, damaged = yaml_io.read_text(file.path, str(file)), f"{file} is damaged, in"

    def saved(*keys: str) -> Any:
        with prefixed(damaged):
            return yaml_io.value_in(text, *keys)

    if (version := saved("format_version") or 1) > STUDY_VERSION:
        raise NewerFormat(f"{file} has format version {version}. Upgrade Rollcast.")
    if saved("stop") is None and not any(map(saved, study.KEYS)):
        raise InputError(f"{file} is truncated or damaged: it has no `stop`.")
    return saved


def _options(env: Any) -> list[Any]:
    if search.is_space(env):
        return [option for options in env.values() for option in options]
    return [env] if env else []


def _texts(values: Sequence[Any]) -> list[str]:
    return list(dict.fromkeys(map(str, values)))


def _have_ended(trials: list[TrialRecord]) -> bool:
    return bool(trials) and all(trial.status in ("TERMINATED", "ERROR") for trial in trials)


def _count_trials(
    run: RunFolder, sweep: dict[str, Any], trials: list[TrialRecord], listed: ListedRun
) -> int:
    """Return how many trials the sweep will have had at its end."""
    expected = sweep.get("expected_trials", 0)
    if not expected and not _have_ended(trials):  # earlier releases did not save it
        spec = ExperimentSpec.of(run)
        expected = spec.num_search_trials + spec.num_confirm_trials
    expected = max(int(expected), len(trials))
    finished, failed = (sum(t.status == end for t in trials) for end in ("TERMINATED", "ERROR"))
    listed.trials = {"expected": expected, "finished": finished, "failed": failed}
    listed.progress = finished / expected
    return expected


def _score_sweep(ranking: list[str], trials: list[TrialRecord], listed: ListedRun) -> None:
    """The score is that of the setting which the sweep last ranked first."""
    if best := next((trial for trial in trials if [trial.id] == ranking[:1]), None):
        seeds = [t for t in trials if t.phase == best.phase and t.setting == best.setting]
        _set_score(listed, RankedSetting(seeds).score, best.metric)


def _read_single(
    folder: TrialFolder, trial: TrialRecord, stop: dict[str, float], listed: ListedRun
) -> None:
    row = folder.history.last_row()
    counters = {name: row.get(SHORT_NAMES[name]) or 0 for name in _COUNTERS}
    listed.env_steps, listed.updates = int(counters["env_steps"]), int(counters["updates"])
    shares = [min(count / stop[name], 1.0) for name, count in counters.items() if stop.get(name)]
    listed.progress = 1.0 if trial.status == "TERMINATED" else max(shares, default=None)
    if trial.status == "TERMINATED":
        _set_score(listed, trial.score, trial.metric)
    elif trial.status != "ERROR" and (metric := trial.metric):  # its record lags behind
        row = row if metric in row else folder.history.last_row(metric)
        _set_score(listed, row.get(metric), metric)
    if listed.metric:  # with no return and no estimate of it, a single run is scored by an error
        is_return = listed.metric.endswith((metrics.TRAINING_RETURN, metrics.ESTIMATED_RETURN))
        listed.mode = "max" if is_return else "min"


def _set_score(listed: ListedRun, score: float | None, metric: str | None) -> None:
    if score is not None:
        listed.score, listed.metric = float(score), str(metric)


def select(
    runs: list[ListedRun], patterns: Mapping[str, Sequence[str]], order: str
) -> list[ListedRun]:
    """Keep the runs that match one of the patterns for each field, and every one for `tags`.

    Then sort them, the newest first among equals.
    """
    for field, given in patterns.items():
        if given:
            combine = all if field == "tags" else any
            runs = [r for r in runs if combine(_matches(getattr(r, field), p) for p in given)]
    runs = sorted(runs, key=lambda run: run.started or "", reverse=True)
    return sorted(runs, key=_ORDERS[order])


def _matches(texts: str | list[str], pattern: str) -> bool:
    """`my_algo.py:MyAlgo` also matches by its file's name and class, or its class alone."""
    texts = [texts] if isinstance(texts, str) else texts
    return any(_matches_one(text.casefold(), pattern.casefold()) for text in texts)


@functools.lru_cache(4096)
def _matches_one(text: str, pattern: str) -> bool:
    names = {text, *((text.rpartition(mark)[2] for mark in "/:") if ":" in text else ())}
    return pattern in names or bool(fnmatch.filter(names, pattern))


def _by_score(run: ListedRun) -> tuple[Any, ...]:
    """Scores of different envs or metrics say nothing about each other, so each has its group."""
    if run.score is None:
        return (True,)
    kind = str(run.metric).removeprefix("evaluation/")
    return False, run.envs, kind, run.mode, run.score if run.mode == "min" else -run.score


_ORDERS: dict[str, Callable[[ListedRun], Any]] = {
    "date": lambda run: 0,
    "name": lambda run: run.path,
    "algorithm": lambda run: (not run.algorithms, run.algorithms),
    "env": lambda run: (not run.envs, run.envs),
    "status": lambda run: run.status,
    "progress": lambda run: (run.progress is None, -(run.progress or 0)),
    "score": _by_score,
}
