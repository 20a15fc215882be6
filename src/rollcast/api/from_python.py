"""`rollcast.train` and `rollcast.resume`: the commands of those names, as functions."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from rollcast.api import training
from rollcast.api.runs import Run
from rollcast.errors import GaveUp, InputError, notices, told_once
from rollcast.experiment import no_update
from rollcast.experiment.python_values import PythonValues
from rollcast.settings import references

# Calls share this process's connection to Ray, which the first to end would close.
_one_at_a_time = threading.RLock()


def train(
    experiment: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    address: str | None = None,
    cpus: int | None = None,
    local: bool = False,
    progress: bool = True,
) -> Run:
    """Train a preset, a YAML file or a dict with a file's layout, and return the run.

    `overrides` has dotted keys, such as `{"config.lr": 1e-3}`. `out` is the run's folder or URL.
    Trials run on the Ray that this process has started or joined, or on the one at `address`, or
    else on an embedded one with `cpus`. With `local`, they run in this process.

    Ctrl-C saves the trials and then raises KeyboardInterrupt. If every trial fails, so does this.
    """
    if not isinstance(experiment, str | os.PathLike | Mapping):
        raise InputError(
            f"The experiment should be a preset's name, a path or a dict, not {experiment!r}."
        )
    with _calling():
        values = PythonValues()
        result = training.train(
            values.plain(experiment),
            values.overrides(overrides),
            None if out is None else os.fspath(out),
            _options(address, cpus, local, progress),
            values.tune_objects,
        )
        return _conclude(result)


def resume(
    run: str | os.PathLike[str] | Run,
    overrides: Mapping[str, Any] | None = None,
    *,
    address: str | None = None,
    cpus: int | None = None,
    local: bool = False,
    progress: bool = True,
) -> Run:
    """Continue a stopped run, or extend a finished one. The arguments are those of `train`."""
    with _calling():
        values = PythonValues()
        result = training.resume(
            run.path if isinstance(run, Run) else os.fspath(run),
            values.overrides(overrides),
            _options(address, cpus, local, progress),
            values.tune_objects,
        )
        return _conclude(result)


def _options(
    address: str | None, cpus: int | None, local: bool, progress: bool
) -> training.LaunchOptions:
    if cpus is not None and (type(cpus) is not int or cpus < 1):
        raise InputError(f"`cpus` should be a whole number from 1 up, not {cpus!r}.")
    has_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if has_ray and (address or cpus):
        raise InputError(
            f"This process already uses a Ray, so `{'address' if address else 'cpus'}` would have "
            "no effect. Leave it out, or call `ray.shutdown()` first."
        )
    return training.LaunchOptions(
        address, cpus, local, progress, has_ray, sys.orig_argv, keeps_simulators=True
    )


@contextlib.contextmanager
def _calling() -> Iterator[None]:
    """Wait for other threads' calls, and show each notice once however often it is repeated."""
    with _one_at_a_time, told_once():
        references.expect_edits()
        yield


def _conclude(result: training.TrainResult) -> Run:
    location, trials = str(result.controller.run), result.controller.trials.values()
    if result.launch.interrupted:
        raise KeyboardInterrupt(f"To continue: rollcast.resume({location!r})")
    failed = [trial for trial in trials if trial.error]
    if failed and len(failed) == len(trials):
        kind = InputError if result.launch.had_bad_input else GaveUp
        raise kind(f"Every trial in {location} failed. Trial {failed[0].id}: {failed[0].error}")
    for trial in failed:
        notices.warning("Trial %s failed: %s", trial.id, str(trial.error).splitlines()[-1])
    for message in no_update.messages(result.controller.spec, result.controller.run, trials):
        notices.warning("%s", message)
    return Run.load(location)
