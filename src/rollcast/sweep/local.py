"""Train the trials one at a time in this process, where a debugger can stop them."""

import bdb
import contextlib
import os
from collections.abc import Sequence

from rollcast import patching
from rollcast.algorithms.base.placement import Placement
from rollcast.errors import InputError, WorkerLost, notices
from rollcast.experiment import failures
from rollcast.experiment.messages import TrialRequest, TrialResult
from rollcast.experiment.trial import Trial
from rollcast.experiment.trial_spec import TrialSpec
from rollcast.storage.runs import StopRequest
from rollcast.sweep.controller import SweepController
from rollcast.sweep.interruption import Interruption
from rollcast.sweep.launcher import LaunchResult, quiet_tune_log
from rollcast.sweep.trainable import REPORT_INTERVAL_S
from rollcast.sweep.tune_adapters import Observer


def check(trial_specs: Sequence[TrialSpec]) -> bool:
    """Say which settings keep envs in other processes, and return whether trials need a Ray."""
    needs_ray = False
    for settings in (trial_spec.settings for trial_spec in trial_specs):
        needs_ray |= settings.runs_on_rllib or len(Placement.of(settings).bundles) > 1
        fixes = []
        if getattr(settings, "num_env_runners", 0):
            fixes.append("config.num_env_runners=0")
        if getattr(settings, "gym_env_vectorize_mode", None) == "async":
            fixes.append("config.gym_env_vectorize_mode=sync")
        if fixes:
            notices.warning(
                "The training envs run in other processes, where a breakpoint does not stop. To "
                "have them in this one, add `%s`.",
                " ".join(fixes),
            )
    return needs_ray


def launch(controller: SweepController, observer: Observer) -> LaunchResult:
    interruption = Interruption(StopRequest(controller.run), raises_when_overdue=True)
    had_bad_input = False
    # Ray sets this to its remote debugger. Empty means pdb.
    debugger = os.environ.get("PYTHONBREAKPOINT", "")
    own_debugger = {"PYTHONBREAKPOINT": "" if debugger.startswith("ray.") else debugger}
    with interruption.listening(), patching.environment(own_debugger), quiet_tune_log():
        controller.start()
        try:
            while not interruption.requested and (request := controller.next_request()):
                interruption.pause_trials(controller.is_out_of_time)
                controller.on_start(request.trial_id)
                with contextlib.closing(_LocalTrial(request)) as trial:
                    while request.trial_id in controller.live:
                        had_bad_input |= _step(controller, trial, observer)
                        interruption.pause_trials(controller.is_out_of_time)
        except (KeyboardInterrupt, bdb.BdbQuit):
            controller.is_interrupted = True
        finally:
            controller.finish()
    interrupted = interruption.requested or controller.is_interrupted
    return LaunchResult(has_trained=True, interrupted=interrupted, had_bad_input=had_bad_input)


class _LocalTrial:
    """Builds its `Trial` in the first step, so that an error there is the trial's failure."""

    def __init__(self, request: TrialRequest) -> None:
        self.request = request
        self._trial: Trial | None = None

    def step(self, pauses: bool) -> TrialResult:
        self._trial = self._trial or Trial(self.request)
        if pauses:
            self._trial.pause()
        return self._trial.run_for(REPORT_INTERVAL_S)

    def close(self) -> None:
        if self._trial:
            self._trial.close()


def _step(controller: SweepController, trial: _LocalTrial, observer: Observer) -> bool:
    """Train up to the trial's next report. Returns whether it failed on bad input."""
    trial_id = trial.request.trial_id
    try:
        result = trial.step(pauses=trial_id in controller.pausing)
    except bdb.BdbQuit:
        raise
    except Exception as error:
        controller.on_failure(trial_id, failures.describe(error), isinstance(error, WorkerLost))
        observer.on_failure(controller.trials[trial_id])
        return isinstance(error, InputError)
    controller.on_result(trial_id, result)
    observer.on_result(controller.trials[trial_id], result)
    return False
