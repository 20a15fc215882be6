"""The `Director` in Tune's terms: a searcher, a scheduler, a callback and a stopper."""

import time
from pathlib import Path
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from rollcast.algorithms.common.placement import awaited_resources
from rollcast.errors import notices
from rollcast.experiment.director import Director
from rollcast.experiment.failures import TrialFailure
from rollcast.experiment.interruption import Interruption
from rollcast.experiment.jobs import News
from rollcast.storage.records import TrialRecord

_QUIET_S = 5.0  # with no news from any trial, look whether one is waiting for room


class Observer(Protocol):
    def on_news(self, trial: TrialRecord, news: News) -> None: ...

    def on_failure(self, trial: TrialRecord) -> None: ...


class _Disposable:
    """Tune pickles these into files that are never read."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class Feeder(_Disposable, Searcher):
    def __init__(self, director: Director) -> None:
        super().__init__(metric="none", mode="max")
        self._director = director
        self._cpus = ray.cluster_resources().get("CPU", 0)
        self._slots = 1.0

    def suggest(self, trial_id: str) -> Any:
        # Enough to fill the cluster at once, and then one ahead: later proposals know more.
        director = self._director
        pending = sum(director.trials[each].status == "PENDING" for each in director.live)
        is_full = pending and len(director.live) >= self._slots
        if not is_full and (job := director.next_job()):
            self._slots = self._cpus // max(sum(bundle["CPU"] for bundle in job.bundles), 0.1)
            return {"job": job}
        return None if director.live else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The director has heard of it already, through `Judge` or `Relay`."""

    @property
    def metric(self) -> Any:
        return None  # or Tune would demand it of every result

    def get_state(self) -> dict[str, Any]:
        return {}


class Judge(_Disposable, FIFOScheduler):
    def __init__(self, director: Director, observer: Observer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._director, self._observer = director, observer
        self._told: set[str] = set()

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        director, trial_id = self._director, trial.config["job"].trial_id
        news: News | None = result["news"]
        if news:
            for message in news.notices:
                if message not in self._told:
                    self._told.add(message)
                    notices.warning("%s", message)
            director.on_news(trial_id, news)
            self._observer.on_news(director.trials[trial_id], news)
            if news.state == "training":
                return self.CONTINUE if trial_id in director.live else self.STOP

        # An actor takes seconds to start, and Tune ends one that no trial is waiting for. So an
        # idle one is held until the next generation, or the confirmation, has work for it.
        is_wanted = any(
            other.status == "PENDING" and other.temporary_state.ray_actor is None
            for other in tune_controller.get_live_trials()
        )
        is_all_over = not director.live and not director.has_work()
        return self.STOP if is_wanted or is_all_over or director.halted else self.CONTINUE


class Relay(_Disposable, tune.Callback):
    def __init__(self, director: Director, observer: Observer, interruption: Interruption) -> None:
        self._director, self._observer, self._interruption = director, observer, interruption
        self.had_bad_input = False
        self._heard_at = time.monotonic()

    def on_step_begin(self, iteration: int, trials: Any, **info: Any) -> None:
        director = self._director
        director.halted = self._interruption.requested
        self._interruption.pause_trials(director.is_out_of_time)
        if time.monotonic() - self._heard_at > _QUIET_S:
            self._heard_at = time.monotonic()
            if need := awaited_resources():
                notices.warning("A trial is waiting for nodes with %s.", need)

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **info: Any
    ) -> None:
        self._heard_at = time.monotonic()

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        # The search may have ended since this step began, and confirmation is not to be paused.
        self._interruption.pause_trials(self._director.is_out_of_time)
        self._director.on_start(trial.config["job"].trial_id)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        director, trial_id = self._director, trial.config["job"].trial_id
        if trial_id not in director.live:
            return  # its actor died while idle
        # `get_pickled_error` looks in Tune's storage, which gets the file only much later.
        file = trial.pickled_error_file
        error = ray.cloudpickle.loads(Path(file).read_bytes()) if file else None
        cause = getattr(error, "cause", None)
        if not isinstance(cause, TrialFailure):
            cause = TrialFailure(f"The trial's process died. {error or ''}".strip(), is_loss=True)
        self.had_bad_input |= cause.is_bad_input
        director.halted = self._interruption.requested
        director.on_failure(trial_id, cause.description, cause.is_loss)
        self._observer.on_failure(director.trials[trial_id])


class StopOnInterruption(_Disposable, tune.Stopper):
    def __init__(self, director: Director, interruption: Interruption) -> None:
        self._director, self._interruption = director, interruption

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        # A pending trial has nothing to save, and on a busy cluster it may never start.
        director = self._director
        is_saving = any(director.trials[each].status == "RUNNING" for each in director.live)
        return self._interruption.is_overdue or (director.halted and not is_saving)
