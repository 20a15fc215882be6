"""Train without Tune: in this process for a debugger, or in children that take jobs in turn."""

import bdb
import contextlib
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from rollcast import patching
from rollcast.errors import notices
from rollcast.experiment.failures import TrialFailure
from rollcast.experiment.trial_spec import TrialSpec
from rollcast.storage.runs import StopRequest
from rollcast.sweep.controller import SweepController
from rollcast.sweep.jobs import Job, Jobs, Observer
from rollcast.sweep.launchers import trial_process
from rollcast.sweep.launchers.base import LaunchResult, quiet_tune_log
from rollcast.sweep.launchers.interruption import Interruption
from rollcast.sweep.launchers.trial_process import TrialProcess
from rollcast.sweep.messages import Orders, Report

if TYPE_CHECKING:
    from rollcast.sweep.launchers.local_trial import LocalJob


def check(trial_specs: Sequence[TrialSpec]) -> bool:
    """Say which settings keep envs in other processes, and return whether trials need a Ray."""
    needs_ray = False
    for settings in (trial_spec.settings for trial_spec in trial_specs):
        needs_ray |= settings.needs_ray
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


def launch(
    controller: SweepController,
    observer: Observer,
    processes: Sequence[TrialProcess] = (),
    code: bytes = b"",
) -> LaunchResult:
    """`code` is from `callers_code.pack`, for the `processes`. With none, this process trains."""
    interruption = Interruption(StopRequest(controller.run), raises_when_overdue=True)

    def check_patience() -> None:
        if interruption.requested:  # the child gets no signal, and would sit out an outage
            controller.run.store.check_usable()
        if interruption.is_overdue:
            raise KeyboardInterrupt

    jobs = Jobs(controller)
    places: Sequence[TrialProcess | None] = [*processes] if processes else [None]
    workers = [_Worker(process, code, check_patience) for process in places]
    # Ray sets this to its remote debugger. Empty means pdb.
    debugger = os.environ.get("PYTHONBREAKPOINT", "")
    own_debugger = {"PYTHONBREAKPOINT": "" if debugger.startswith("ray.") else debugger}
    with interruption.listening(), patching.environment(own_debugger), quiet_tune_log():
        controller.start()
        try:
            with contextlib.ExitStack() as cleanup:
                for worker in workers:
                    cleanup.callback(worker.close)
                while busy := _give_orders(controller, jobs, workers, interruption):
                    trial_process.wait([w.process for w in busy if w.process], check_patience)
                    for worker in (each for each in busy if each.has_answered):
                        _take_report(controller, jobs, worker, observer, interruption)
        except (KeyboardInterrupt, bdb.BdbQuit):
            controller.is_interrupted = True
        finally:
            controller.finish()
    interrupted = interruption.requested or controller.is_interrupted
    return LaunchResult(True, interrupted, jobs.had_bad_input)


class _Worker:
    """Runs one job after another, in a child or else in this process."""

    def __init__(
        self, process: TrialProcess | None, code: bytes, meanwhile: Callable[[], None]
    ) -> None:
        self.process, self._code, self._meanwhile = process, code, meanwhile
        self._here: LocalJob | None = None
        self.job: Job | None = None
        self.orders: Orders | None = None
        """Those that it has not answered yet."""

    def send(self, orders: Orders) -> None:
        self.orders = orders
        if self.process:
            self.process.send("step", orders, self._code, self.process.variables)

    @property
    def has_answered(self) -> bool:
        return not self.process or self.process.has_answered

    def receive(self) -> Report:
        orders, self.orders = self.orders, None
        assert orders
        if not self.process:
            from rollcast.sweep.launchers.local_trial import LocalJob  # slow to import

            self._here = self._here or LocalJob()
            return self._here.step(orders)
        report: Report = self.process.receive(self._meanwhile)
        for message in report.notices:
            notices.warning("%s", message)
        return report

    def close(self) -> None:
        """End the job, and the process too if it is in the middle of it."""
        job, self.job = self.job, None
        if self._here:
            self._here.close()
        elif self.process and self.orders:
            self.process.kill()
        elif self.process and self.process.is_running and job:
            with contextlib.suppress(TrialFailure):  # the trial has saved, or has failed already
                self.process.send("close")
                self.process.receive(self._meanwhile)


def _give_orders(
    controller: SweepController, jobs: Jobs, workers: list[_Worker], interruption: Interruption
) -> list[_Worker]:
    """Set the idle workers to work, and return those that have some."""

    def go_on(worker: _Worker) -> None:
        if worker.job and (orders := jobs.orders(worker.job, not interruption.requested)):
            interruption.pause_trials(controller.is_out_of_time)
            worker.send(orders)

    while True:
        for worker in [each for each in workers if not each.orders]:
            go_on(worker)
        idle = [each for each in workers if not each.orders and not interruption.requested]
        for worker in sorted(idle, key=lambda each: bool(each.job and each.job.paused)):
            if not (job := jobs.next_job()):
                break
            if worker.job:
                jobs.close(worker.job)
                worker.close()
            worker.job = job
            go_on(worker)
        busy = [each for each in workers if each.orders]
        if busy or interruption.requested or not controller.has_work():
            return busy


def _take_report(
    controller: SweepController,
    jobs: Jobs,
    worker: _Worker,
    observer: Observer,
    interruption: Interruption,
) -> None:
    job = worker.job
    assert job
    try:
        report = worker.receive()
    except bdb.BdbQuit:
        raise
    except Exception as error:
        failure = TrialFailure.of(error)
        controller.is_interrupted |= failure.is_loss and interruption.requested
        jobs.on_failure(job, failure, observer)
        worker.close()
        return
    jobs.on_report(job, report, observer)
    if not (job.pack or job.slots):
        worker.close()
