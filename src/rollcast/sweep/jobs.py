"""Shares a sweep's trials out to processes. Each runs one job at a time: a trial, or a pack."""

import dataclasses
import itertools
from typing import Protocol

from rollcast.errors import CannotPack
from rollcast.experiment.failures import TrialFailure
from rollcast.experiment.messages import TrialRequest, TrialResult
from rollcast.storage.records import TrialRecord
from rollcast.sweep.controller import SweepController
from rollcast.sweep.messages import Orders, Report
from rollcast.sweep.packs.plan import PlacedPack


class Observer(Protocol):
    def on_result(self, trial: TrialRecord, result: TrialResult) -> None: ...

    def on_failure(self, trial: TrialRecord) -> None: ...


@dataclasses.dataclass(eq=False)
class Job:
    number: int
    pack: PlacedPack | None
    """None for a single trial, which needs no `number`."""
    slots: dict[str, int] = dataclasses.field(default_factory=dict)
    """The slot of each live trial, by its id."""
    paused: dict[int, str] = dataclasses.field(default_factory=dict)
    """By slot, the trials whose drivers the pack's process keeps, and which go on there."""
    added: list[TrialRequest] = dataclasses.field(default_factory=list)
    """This and `removed` are what the process has not been told yet."""
    removed: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, request: TrialRequest) -> "Job":
        return cls(-1, None, {request.trial_id: 0}, added=[request])


class Jobs:
    def __init__(self, controller: SweepController) -> None:
        self.controller, self._numbers = controller, itertools.count()
        self._homes: dict[str, Job] = {}  # of the trials in each pack's `paused`
        self.packs: dict[int, Job] = {}
        """The packs that are open, by their number."""
        self.had_bad_input = False

    @property
    def busy(self) -> int:
        """The number of jobs that have a trial to train."""
        members = [len(job.slots) for job in self.packs.values() if job.slots]
        return len(self.controller.live) - sum(members) + len(members)

    def next_job(self, may_open_pack: bool = True) -> Job | None:
        controller = self.controller
        while not (request := controller.next_request()):
            waiting = controller.waiting(looks_ahead=False) if may_open_pack else ()
            packs = (controller.plan.pack_of(t) for t in waiting if t.id not in self._homes)
            if not (pack := next(filter(None, packs), None)):
                return None
            if self._fill(job := Job(next(self._numbers), pack)):
                self.packs[job.number] = job
                return job
        return Job.of(request)

    def orders(self, job: Job, takes_more: bool = True) -> Orders | None:
        """Fill the job's free slots, and return what it is to do next, if anything."""
        controller, added = self.controller, {}
        # One of Tune's schedulers lets its next trial go on only once the last has started.
        while job.added or (takes_more and self._fill(job)):
            for request in job.added:
                controller.on_start(request.trial_id)
                added[job.slots[request.trial_id]] = request
            job.added = []
        if not (job.slots or job.removed):
            return None
        removed, job.removed = job.removed, []
        size, is_fused = (job.pack.size, job.pack.is_fused) if job.pack else (None, False)
        return Orders(size, is_fused, removed, added, sorted(controller.pausing & job.slots.keys()))

    def _fill(self, job: Job) -> bool:
        """Take the waiting trials that fit into the free slots. Returns whether there were any."""
        controller, pack = self.controller, job.pack
        if not pack or len(job.slots) == pack.size:
            return False
        free = dict.fromkeys(sorted({*range(pack.size)} - {*job.slots.values()}))
        for trial in controller.waiting(looks_ahead=True):
            if controller.plan.pack_of(trial) is not pack or self._homes.get(trial.id, job) != job:
                continue
            # A pack is smaller than it was planned if a resume finds less memory.
            slot = self._any_of(free, job) if trial.slot is None else trial.slot % pack.size
            if slot not in free:
                continue
            trial.left_pack = not controller.plan.still_fits(trial)
            if trial.left_pack or not (request := controller.hand_out(trial)):
                continue
            trial.slot = slot if trial.slot is None else trial.slot
            if earlier := job.paused.pop(slot, None):
                del self._homes[earlier]
                job.removed += [earlier] * (earlier != trial.id)  # it goes on from its checkpoint
            job.slots[trial.id] = slot
            job.added.append(request)
            del free[slot]
            if not free:
                break
        return bool(job.added)

    @staticmethod
    def _any_of(free: dict[int, None], job: Job) -> int:
        return next((slot for slot in free if slot not in job.paused), next(iter(free)))

    def on_report(self, job: Job, report: Report, observer: Observer) -> None:
        controller, outcomes = self.controller, report.outcomes
        controller.on_results({k: v for k, v in outcomes.items() if isinstance(v, TrialResult)})
        for trial_id, outcome in outcomes.items():
            trial = controller.trials[trial_id]
            if isinstance(outcome, TrialResult):
                observer.on_result(trial, outcome)
            elif isinstance(outcome, CannotPack):
                controller.take_out_of_pack(trial_id, str(outcome))
            else:
                self._fail(trial_id, outcome, observer)
            if trial_id in controller.live:
                continue
            slot = job.slots.pop(trial_id)
            if job.pack and isinstance(outcome, TrialResult) and outcome.state != "finished":
                if trial.status == "PAUSED":
                    job.paused[slot], self._homes[trial_id] = trial_id, job
                else:
                    job.removed.append(trial_id)

    def on_failure(self, job: Job, failure: TrialFailure, observer: Observer) -> None:
        """The whole job has failed. Which member of a pack is at fault shows once each is alone."""
        controller = self.controller
        self.close(job)
        for trial_id in reversed(job.slots):
            may_restart = failure.is_loss and controller.may_restart(trial_id)
            if not job.pack or may_restart or controller.is_interrupted:
                self._fail(trial_id, failure, observer)
            else:
                cause = failure.description.splitlines()[0 if failure.is_loss else -1]
                controller.take_out_of_pack(trial_id, f"the pack failed: {cause.rstrip('.')}")
        job.slots.clear()

    def close(self, job: Job) -> None:
        """The job's process goes on to other work, so any process can take its paused trials."""
        self.packs.pop(job.number, None)
        for trial_id in job.paused.values():
            del self._homes[trial_id]
        job.paused.clear()

    def _fail(self, trial_id: str, failure: TrialFailure, observer: Observer) -> None:
        self.had_bad_input |= failure.is_bad_input
        self.controller.on_failure(trial_id, failure.description, failure.is_loss)
        observer.on_failure(self.controller.trials[trial_id])
