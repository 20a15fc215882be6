"""Connect the `SweepController` to Tune as a searcher, a scheduler, a callback and a stopper."""

import time
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from rollcast.distributed import ray_private
from rollcast.distributed.resources import awaited_resources, lacks_room
from rollcast.errors import notices
from rollcast.experiment.failures import TrialFailure
from rollcast.experiment.messages import TrialRequest, TrialResult
from rollcast.sweep.controller import SweepController
from rollcast.sweep.jobs import Job, Jobs, Observer
from rollcast.sweep.launchers.interruption import Interruption
from rollcast.sweep.messages import PackRequest, Report

_NO_RESULT_S = 5.0  # after this long without a result, check whether a trial waits for nodes
_KEEP_IDLE_S = 30.0  # when no trial has ended for this long, idle actors give their resources back


class _NotPickled:
    """Saves nothing, since the files that Tune pickles it into are never read."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


def trials_that_fit(bundles: list[dict[str, float]], cluster: dict[str, float]) -> float:
    """How many such trials can run at once, by the resource that runs out first."""
    needs = {name: sum(bundle[name] for bundle in bundles) for name in ("CPU", "GPU")}
    return min((cluster.get(name, 0) + 1e-9) // need for name, need in needs.items() if need)


class SearcherAdapter(_NotPickled, Searcher):
    def __init__(self, controller: SweepController, jobs: Jobs) -> None:
        super().__init__(metric="none", mode="max")
        self._controller, self._jobs = controller, jobs
        self._can_grow = ray_private.cluster_can_grow()
        # A new node takes minutes, so ask for as many at once as the user allows.
        limit = controller.spec.sweep.max_concurrent_trials
        self._slots_to_come = limit if limit and self._can_grow else 0
        self._slots = 1.0

    def suggest(self, trial_id: str) -> Any:
        # Fill the cluster, then stay one trial ahead, so that proposals see the most results.
        controller = self._controller
        pending = sum(controller.trials[each].status == "PENDING" for each in controller.live)
        has_room = self._jobs.busy < max(self._slots, 1)
        # A pack that waited would keep its trials from the free slots of those that run.
        if (has_room or not pending) and (job := self._jobs.next_job(has_room or self._can_grow)):
            request: TrialRequest | PackRequest = job.added[0]
            if job.pack:
                request = PackRequest(job.number, request.working_folder, job.pack.bundles)
            present = trials_that_fit(request.bundles, ray.cluster_resources())
            self._slots = max(present, self._slots_to_come)
            return {"request": request}
        return None if controller.live or controller.has_work() else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The controller already knows, through `SchedulerAdapter` or `ResultCallback`."""

    @property
    def metric(self) -> Any:
        return None  # or Tune would demand it of every result

    def get_state(self) -> dict[str, Any]:
        return {}


class SchedulerAdapter(_NotPickled, FIFOScheduler):
    def __init__(self, jobs: Jobs, observer: Observer, interruption: Interruption) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._controller, self._jobs, self._observer = jobs.controller, jobs, observer
        self._interruption = interruption
        self._notices_shown: set[str] = set()
        self._last_end_at = time.monotonic()

    @property
    def _keeps_idle_actors(self) -> bool:
        return time.monotonic() - self._last_end_at < _KEEP_IDLE_S

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        if not self._keeps_idle_actors:
            ray_private.end_cached_actors(tune_controller)
        return super().choose_trial_to_run(tune_controller)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        for message in result["result"].notices if result["result"] else ():
            if message not in self._notices_shown:
                self._notices_shown.add(message)
                notices.warning("%s", message)
        is_pack = isinstance(trial.config["request"], PackRequest)
        on_result = self._on_packs_result if is_pack else self._on_result
        return on_result(tune_controller, trial, result["result"])

    def _on_packs_result(self, tune_controller: Any, trial: Any, report: Report | None) -> str:
        job = self._jobs.packs[trial.config["request"].number]
        if report:
            self._jobs.on_report(job, report, self._observer)
            if not job.slots:
                self._last_end_at = time.monotonic()
        if orders := self._jobs.orders(job):
            self._interruption.pause_trials(self._controller.is_out_of_time)
            trial.temporary_state.ray_actor.follow.remote(orders)
        elif not self._keeps_actor(tune_controller, is_held=bool(job.paused)):
            self._jobs.close(job)
            return self.STOP
        return self.CONTINUE

    def _on_result(self, tune_controller: Any, trial: Any, reported: TrialResult | None) -> str:
        controller, trial_id = self._controller, trial.config["request"].trial_id
        if reported:
            controller.on_result(trial_id, reported)
            self._observer.on_result(controller.trials[trial_id], reported)
            if trial_id not in controller.live:
                self._last_end_at = time.monotonic()
            if trial_id in controller.pausing:
                trial.temporary_state.ray_actor.pause.remote()
            if reported.state == "training":
                return self.CONTINUE if trial_id in controller.live else self.STOP
            request = trial.config["request"]
            may_go_on = request.pause_at or request.reports_each_iteration
            if may_go_on and controller.trials[trial_id].status == "PAUSED":
                controller.held.add(trial_id)

        if trial_id in controller.held and (request := controller.next_request(held=trial_id)):
            controller.held.remove(trial_id)
            trial.temporary_state.ray_actor.continue_with.remote(request)
            controller.on_start(trial_id)
            return self.CONTINUE
        if self._keeps_actor(tune_controller, is_held=trial_id in controller.held):
            return self.CONTINUE
        controller.held.discard(trial_id)
        return self.STOP

    def _keeps_actor(self, tune_controller: Any, is_held: bool) -> bool:
        # An actor takes seconds to start, and Tune ends one that no trial is waiting for. So an
        # idle one is kept for PBT's next generation, and for a while for any other trial.
        controller = self._controller
        trials = tune_controller.get_live_trials()
        is_actor_needed = any(
            other.status == "PENDING" and other.temporary_state.ray_actor is None
            for other in trials
        )
        limit = controller.spec.sweep.max_concurrent_trials or len(trials)
        if is_actor_needed and is_held and self._keeps_idle_actors:
            # With room for both, the other trial's own actor is on its way.
            is_actor_needed = len(trials) > limit or lacks_room()
        is_all_over = not controller.live and not controller.has_work()
        is_kept = is_held or self._keeps_idle_actors
        return is_kept and not (is_actor_needed or is_all_over or controller.is_interrupted)


class ResultCallback(_NotPickled, tune.Callback):
    def __init__(self, jobs: Jobs, observer: Observer, interruption: Interruption) -> None:
        self._controller, self._interruption = jobs.controller, interruption
        self._jobs, self._observer = jobs, observer
        self._last_result_at = time.monotonic()

    def on_step_begin(self, iteration: int, trials: Any, **info: Any) -> None:
        controller = self._controller
        self._actors = list(filter(None, (trial.temporary_state.ray_actor for trial in trials)))
        controller.is_interrupted = self._interruption.requested
        self._interruption.pause_trials(controller.is_out_of_time)
        if time.monotonic() - self._last_result_at > _NO_RESULT_S:
            self._last_result_at = time.monotonic()
            if need := awaited_resources():
                notices.warning("A trial is waiting for nodes with %s.", need)

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        if self._interruption.is_overdue:  # Tune would wait many more seconds for one that hangs
            for actor in self._actors:
                ray.kill(actor)

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **info: Any
    ) -> None:
        self._last_result_at = time.monotonic()

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        # The search may have ended since this step began, and confirmation is not to be paused.
        self._interruption.pause_trials(self._controller.is_out_of_time)
        if isinstance(request := trial.config["request"], TrialRequest):
            self._controller.on_start(request.trial_id)

    def on_experiment_end(self, trials: Any, **info: Any) -> None:
        self._controller.keep_a_working_folder()  # Tune is about to list its own files

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        controller, request = self._controller, trial.config["request"]
        if isinstance(request, PackRequest):
            job = self._jobs.packs.get(request.number)
        else:
            controller.held.discard(request.trial_id)
            job = Job.of(request) if request.trial_id in controller.live else None
        if job is None:
            return  # its actor died while idle
        # `get_pickled_error` looks in Tune's storage, which gets the file only much later.
        file = trial.pickled_error_file
        error = ray.cloudpickle.loads(Path(file).read_bytes()) if file else None
        cause = getattr(error, "cause", None)
        if not isinstance(cause, TrialFailure):
            cause = TrialFailure(f"The trial's process died. {error or ''}".strip(), is_loss=True)
        controller.is_interrupted = self._interruption.requested
        self._jobs.on_failure(job, cause, self._observer)


class StopOnInterruption(_NotPickled, tune.Stopper):
    def __init__(self, controller: SweepController, interruption: Interruption) -> None:
        self._controller, self._interruption = controller, interruption

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        # A pending trial has nothing to save, and on a busy cluster it may never start.
        controller = self._controller
        is_saving = any(controller.trials[each].status == "RUNNING" for each in controller.live)
        return self._interruption.is_overdue or (controller.is_interrupted and not is_saving)
