"""Run a plan under Tune, on an embedded Ray or on a cluster."""

import contextlib
import dataclasses
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol
from unittest import mock

import ray
from ray import tune

from rollcast.algorithms.common import cluster
from rollcast.algorithms.common.placement import Placement
from rollcast.errors import InputError, notices
from rollcast.experiment.failures import TrialFailure
from rollcast.experiment.interruption import Interruption
from rollcast.experiment.plan import Plan
from rollcast.experiment.trainable import HostedTrial
from rollcast.storage.history import Row
from rollcast.storage.runs import RunFolder, TrialFolder

_TUNE_SWITCHES = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints a banner even when silenced
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # trials write their own history
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Tune's would stop without a checkpoint
    "TUNE_FORCE_TRIAL_CLEANUP_S": "5",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # nobody reads Tune's own state back
}


class Observer(Protocol):
    def on_progress(self, progress: dict[str, Any], rows: list[Row]) -> None: ...


@dataclasses.dataclass(frozen=True)
class Outcome:
    interrupted: bool
    failure: TrialFailure | None


@contextlib.contextmanager
def ray_for(plan: Plan, address: str | None, cpus: int | None) -> Iterator[None]:
    """Join or start a Ray that can hold the plan's trial."""
    placement = Placement.of(plan.settings)
    if address and cpus:
        raise InputError("--cpus sizes the embedded Ray, so it has no effect with --address.")
    try:
        if address:
            cluster.connect(address)
            placement.check_fits_cluster()
        else:
            supply = cluster.local_resources(cpus)
            placement.check_fits([supply], cpu_advice=", or oversubscribe with --cpus")
            cluster.start_embedded(int(supply["CPU"]), int(supply["GPU"]))
        yield
    finally:
        ray.shutdown()


def launch(plan: Plan, run: RunFolder, observer: Observer) -> Outcome:
    trial = next(iter(run.trials()), None) or run.add_trial({})
    trial.update("PENDING", config=plan.settings.as_dict())
    interruption = Interruption(run.stop_request)
    relay = _Relay(trial, observer)
    paths = {"run": run.path, "trial": trial.path, "working_folder": Path.cwd()}
    with interruption.listening(), _quiet_tune() as scratch:
        tune.Tuner(
            tune.with_resources(HostedTrial, Placement.of(plan.settings).for_tune()),
            param_space={name: str(path) for name, path in paths.items()},
            run_config=tune.RunConfig(
                storage_path=scratch,
                stop=_StopWhenOverdue(interruption),
                callbacks=[relay],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()
    status = trial.record()["status"]
    if interruption.requested and status != "TERMINATED":
        trial.update("PAUSED")  # also where the signal reached Ray's processes and killed it
        return Outcome(interrupted=True, failure=None)
    return Outcome(interrupted=False, failure=relay.failure)


@contextlib.contextmanager
def _quiet_tune() -> Iterator[str]:
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, _TUNE_SWITCHES):
            yield scratch
    finally:
        logger.setLevel(level)


class _Disposable:
    """Tune pickles its callbacks and stoppers into files that are never read."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _StopWhenOverdue(_Disposable, tune.Stopper):
    def __init__(self, interruption: Interruption) -> None:
        self._interruption = interruption

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._interruption.is_overdue


class _Relay(_Disposable, tune.Callback):
    """Passes a trial's news to the observer, and records how it failed."""

    def __init__(self, folder: TrialFolder, observer: Observer) -> None:
        self._folder, self._observer = folder, observer
        self.failure: TrialFailure | None = None

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        progress, rows, messages = result["news"]
        for message in messages:
            notices.warning("%s", message)
        self._observer.on_progress(progress, rows)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        # `get_pickled_error` looks in Tune's storage, which gets the file only much later.
        file = trial.pickled_error_file
        error = ray.cloudpickle.loads(Path(file).read_bytes()) if file else None
        cause = getattr(error, "cause", None)
        if not isinstance(cause, TrialFailure):
            cause = TrialFailure(f"The trial's process died. {error or ''}".strip(), False)
        self.failure = cause
        with contextlib.suppress(OSError):  # the disk may be what has failed
            self._folder.update("ERROR", cause.description)
