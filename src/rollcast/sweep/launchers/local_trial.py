"""A trial or a pack that trains in this process, one report at a time, and its notices."""

import bdb
import dataclasses
import logging.handlers
from typing import TYPE_CHECKING, TypeVar

from rollcast.envs import watchdog
from rollcast.errors import CannotPack, notices
from rollcast.experiment.failures import TrialFailure
from rollcast.experiment.messages import TrialResult
from rollcast.experiment.trial import Trial
from rollcast.sweep.messages import Orders, Report

if TYPE_CHECKING:
    from rollcast.experiment.packed_trials import PackedTrials

# A round trip to Tune costs as much as a tenth of a small iteration, so one covers several.
REPORT_INTERVAL_S = 0.25
_INTERVAL_PER_MEMBER_S = 0.002  # a pack waits while its report is sent and read

_Message = TypeVar("_Message", TrialResult, Report)


class LocalJob:
    """Builds its trials in their first step, so that an error there is the trial's failure."""

    def __init__(self) -> None:
        self._trial: Trial | None = None
        self._pack: PackedTrials | None = None

    def step(self, orders: Orders) -> Report:
        if orders.size:
            return self._step_pack(orders.size, orders)
        if not self._trial:
            self._trial_id, self._trial = orders.added[0].trial_id, Trial(orders.added[0])
        if orders.pausing:
            self._trial.pause()
        return Report({self._trial_id: self._trial.run_for(REPORT_INTERVAL_S)})

    def _step_pack(self, size: int, orders: Orders) -> Report:
        from rollcast.experiment.packed_trials import PackedTrials

        self._pack = pack = self._pack or PackedTrials(size, orders.is_fused)
        for trial_id in orders.removed:
            pack.remove(trial_id)
        for slot, request in orders.added.items():
            pack.add(slot, request)
        for trial_id in orders.pausing:
            pack.pause(trial_id)
        outcomes = pack.run_for(max(REPORT_INTERVAL_S, size * _INTERVAL_PER_MEMBER_S))
        return Report({trial_id: _portable(outcome) for trial_id, outcome in outcomes.items()})

    def close(self) -> None:
        """After this, it can take another job."""
        running, self._trial, self._pack = self._trial or self._pack, None, None
        if running:
            running.close()


def _portable(outcome: TrialResult | Exception) -> TrialResult | TrialFailure | CannotPack:
    if isinstance(outcome, bdb.BdbQuit):
        raise outcome
    return outcome if isinstance(outcome, TrialResult | CannotPack) else TrialFailure.of(outcome)


class NoticeBuffer:
    """Collects a worker process's notices, so that they reach the driver with the next result."""

    def __init__(self) -> None:
        self._handler = logging.handlers.BufferingHandler(capacity=100_000)
        notices.handlers, notices.propagate = [self._handler], False
        watchdog.report_to_stderr()  # a trial that hangs sends no notices

    def moved_into(self, result: _Message) -> _Message:
        messages = dict.fromkeys(record.getMessage() for record in self._handler.buffer)
        self._handler.flush()
        return dataclasses.replace(result, notices=list(messages))
