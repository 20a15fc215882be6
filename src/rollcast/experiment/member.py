"""A trial whose iterations a pack trains."""

import contextlib
from concurrent.futures import Executor
from typing import Any

from rollcast.engine.driver import Driver
from rollcast.engine.pack import Pack
from rollcast.engine.pack_snapshots import Snapshots
from rollcast.errors import CannotPack
from rollcast.experiment.messages import TrialRequest
from rollcast.experiment.trial import Trial
from rollcast.experiment.trial_spec import TrialSpec
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.user_code import with_main_code
from rollcast.storage.locks import Holder
from rollcast.storage.trial_writer import BufferedWriter


def why_not(spec: TrialSpec) -> str | None:
    """Return why a trial cannot be a member, as far as that shows before its driver is built."""
    settings = spec.settings
    if settings.runs_on_rllib:
        return "RLlib's own algorithm trains it"
    if not spec.description.pack_class:
        return f"{spec.description.name} has no packs"
    if settings.has_rllib_hooks:
        return "it has callbacks" if settings.callbacks else "its code is handed RLlib's objects"
    if methods := spec.users_methods():
        return f"its class has its own `{methods[0]}`"
    return None


class MemberTrial(Trial):
    """Its driver has the present values only after `synced`, and its files lag behind training."""

    algorithm: Driver
    writer: BufferedWriter

    def __init__(
        self, request: TrialRequest, paused: Driver | None, holder: Holder, threads: Executor
    ) -> None:
        self._holder, self._threads = holder, threads
        super().__init__(request, paused)
        self.id, self.reports_each_iteration = request.trial_id, request.reports_each_iteration
        self.pack_class = str(self._spec.description.pack_class)
        self.passed: list[int] = []
        """The milestones that it has passed since it last reported."""

    def _lock(self) -> contextlib.AbstractContextManager[None]:
        return self._folder.lock(self._holder)

    def _build(self, settings: AlgorithmSettings, in_actor: bool) -> Driver:
        if reason := why_not(self._spec):
            raise CannotPack(reason)
        return self._spec.build_driver(with_main_code(settings))

    def _open_writer(self, iteration: int) -> BufferedWriter:
        limits = self._spec.experiment.checkpoint
        return BufferedWriter(self._folder, iteration, limits, self._threads)

    def join(self, pack: Pack, slot: int, snapshots: Snapshots) -> None:
        self._pack, self.slot, self._snapshots = pack, slot, snapshots
        pack.join(slot, self.algorithm)

    def synced(self) -> Driver:
        self._pack.sync(self.slot)
        return self.algorithm

    def _reconfigure(self, settings: AlgorithmSettings) -> None:
        self.writer.start()  # its snapshots are of the old settings
        driver = self.synced()
        self._pack.leave(self.slot)
        driver.reconfigure(settings)
        self._pack.join(self.slot, driver)

    def _add_checkpoint(self) -> dict[str, Any]:
        checkpoint = self._snapshots.take(self.slot) or self.synced().to_checkpoint()
        self.writer.add_checkpoint(checkpoint)
        return checkpoint.progress
