"""The Tune trainable. Its actor runs one trial or pack after another.

The run folder is the record. Tune only places and drives trials, and its own files are thrown away.
"""

import contextlib
import os
import sys
import time
from typing import Any

from ray import tune

from rollcast.distributed import exiting
from rollcast.errors import InputError
from rollcast.experiment import callers_code, failures
from rollcast.experiment.messages import TrialRequest, TrialResult
from rollcast.experiment.trial import Trial
from rollcast.storage.formats import RUN
from rollcast.sweep.launchers.local_trial import REPORT_INTERVAL_S, LocalJob, NoticeBuffer
from rollcast.sweep.messages import Orders, PackRequest, Report

_IDLE_S = 0.05


def _unless_exiting(unraisable: Any) -> None:
    """Ray ends an actor with a SystemExit from a signal, which may land in any finaliser."""
    if not isinstance(unraisable.exc_value, SystemExit):
        sys.__unraisablehook__(unraisable)


class TrialTrainable(tune.Trainable):
    """Trains the `TrialRequest` in `config["request"]`, and then idles until it gets another.

    Given a `PackRequest`, it trains up to one report for each `Orders` that it is sent.
    """

    code = b""
    """A subclass sets it to the result of `callers_code.pack`."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([dict(bundle) for bundle in config["request"].bundles])

    def setup(self, config: dict[str, Any]) -> None:
        self._request: TrialRequest | PackRequest = config["request"]
        self._trial: Trial | None = None
        self._paused: Any = None  # the algorithm of a trial that waits for the scheduler
        self._pack: LocalJob | None = None
        self._orders: Orders | None = None
        self._is_idle = isinstance(self._request, PackRequest)
        self._notices = NoticeBuffer()
        sys.unraisablehook = _unless_exiting
        # Tune moves a trial into a scratch folder, which would break an env's relative paths.
        with contextlib.suppress(OSError):
            os.chdir(self._request.working_folder)
            # Tune sets this to where the worker started, which on a cluster is another folder.
            os.environ["TUNE_ORIG_WORKING_DIR"] = str(self._request.working_folder)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def continue_with(self, request: TrialRequest) -> None:
        """Go on with a paused trial, keeping its workers and running episodes."""
        self._request, self._is_idle = request, False

    def follow(self, orders: Orders) -> None:
        self._orders, self._is_idle = orders, False

    def pause(self) -> None:
        if self._trial:
            self._trial.pause()

    def step(self) -> dict[str, Any]:
        if self._is_idle:
            time.sleep(_IDLE_S)
            return {"result": None}
        try:
            if self._orders:
                return {"result": self._notices.moved_into(self._train_pack(self._orders))}
            return {"result": self._notices.moved_into(self._train())}
        except Exception as error:
            with contextlib.suppress(Exception):
                self.cleanup()
            raise failures.TrialFailure.of(error) from None

    def _prepare(self, request: TrialRequest, has_code: bool = False) -> None:
        if not RUN.is_in(request.run):
            raise InputError(
                f"The node of this trial cannot see {request.run}. On a cluster, --out must be a "
                "folder that all nodes share, or a bucket that all can read."
            )
        if self.code and not has_code:
            callers_code.unpack(self.code)

    def _train_pack(self, orders: Orders) -> Report:
        self._orders, self._is_idle = None, True
        if self._pack is None:
            self._prepare(next(iter(orders.added.values())))
            self._pack = LocalJob()
        return self._pack.step(orders)

    def _train(self) -> TrialResult:
        # Built here, not in `setup`, where Ray would bury an error in an actor's death.
        if self._trial is None:
            assert isinstance(self._request, TrialRequest)
            self._prepare(self._request, has_code=bool(self._paused))
            paused, self._paused = self._paused, None
            self._trial = Trial(self._request, paused, in_actor=True)
        result = self._trial.run_for(REPORT_INTERVAL_S)
        self._is_idle = result.state != "training"
        if result.state == "paused":
            self._paused, self._trial = self._trial.detach(), None
        elif result.state == "finished":
            self.cleanup()
        return result

    def stop(self) -> None:
        """Tune calls this once, and then kills the actor."""
        tune.Trainable.stop(self)
        exiting.finish_users_code()

    def cleanup(self) -> None:
        trial, paused = self._trial or self._pack, self._paused
        self._trial = self._pack = self._paused = None
        if trial:
            trial.close()
        if paused:
            paused.stop()
