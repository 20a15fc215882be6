"""Train trials together in a pack. Each keeps its own folder, history and checkpoints."""

import contextlib
import dataclasses
import pkgutil
import time
from collections.abc import Iterator

from rollcast import registry
from rollcast.engine.driver import Driver
from rollcast.engine.pack import Pack
from rollcast.errors import CannotPack
from rollcast.experiment.messages import TrialRequest, TrialResult
from rollcast.experiment.trial import Trial, TrialAlgorithm
from rollcast.nn import runtime

Results = dict[str, TrialResult | Exception]


@dataclasses.dataclass
class _Member:
    request: TrialRequest
    trial: Trial
    driver: Driver
    passed: list[int] = dataclasses.field(default_factory=list)


class PackedTrials:
    """Is to a pack what `Trial` is to one trial. Members come and go between calls of `run_for`."""

    def __init__(self, size: int, is_fused: bool) -> None:
        self._size, self._is_fused = size, is_fused
        self._pack: Pack | None = None
        self._added: dict[int, TrialRequest] = {}
        self._members: dict[int, _Member] = {}
        self._pausing: set[str] = set()
        self._paused: dict[str, TrialAlgorithm] = {}

    def add(self, slot: int, request: TrialRequest) -> None:
        """The next `run_for` builds the trial, so that an error there is that trial's failure."""
        assert 0 <= slot < self._size
        assert slot not in self._members
        assert slot not in self._added
        self._added[slot] = request

    def pause(self, trial_id: str) -> None:
        """Have a member save and pause before its next iteration."""
        self._pausing.add(trial_id)

    def remove(self, trial_id: str) -> None:
        """Drop a member, or the driver of a paused one, without saving it."""
        self._added = {s: each for s, each in self._added.items() if each.trial_id != trial_id}
        for slot in [s for s, each in self._members.items() if each.request.trial_id == trial_id]:
            self._leave(slot).close()
        if paused := self._paused.pop(trial_id, None):
            paused.stop()

    def run_for(self, seconds: float) -> Results:
        """Train for at least that long, and return each member's result or error.

        It returns at once when a member passes a milestone, pauses, finishes or fails. That
        member's records are then on disk, and unless it trains on, its slot is free. After
        `CannotPack`, a trial can go on alone from its latest checkpoint.
        """
        deadline, results = time.monotonic() + seconds, Results()
        self._build(results)
        for member in self._members.values():
            member.passed = []
            if member.request.trial_id in self._pausing:
                member.trial.pause()
        self._pausing.clear()
        self._release(results)
        while self._members and not results:
            self._iterate(results)
            self._release(results)
            members = self._members.values()
            is_due = any(each.passed or each.request.reports_each_iteration for each in members)
            if is_due or time.monotonic() >= deadline:
                break
        for member in self._members.values():
            results[member.request.trial_id] = member.trial.report("training", member.passed)
        return results

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for paused in self._paused.values():
                stack.callback(paused.stop)
            for member in self._members.values():
                stack.callback(member.trial.close)
            self._members, self._paused, self._added, self._pack = {}, {}, {}, None

    def _build(self, results: Results) -> None:
        added, self._added = self._added, {}
        for slot, request in sorted(added.items()):
            try:
                trial = Trial(request, self._paused.pop(request.trial_id, None))
            except Exception as error:
                results[request.trial_id] = error
                continue
            try:
                driver = trial.algorithm
                if not isinstance(driver, Driver):
                    raise CannotPack("its code is handed RLlib's objects")
                if not (name := registry.describe(driver.name).pack_class):
                    raise CannotPack(f"{driver.name} has no packs")
                device = runtime.learner_device(driver.settings)
                self._pack = self._pack or pkgutil.resolve_name(name)(
                    self._size, device, self._is_fused
                )
                self._pack.join(slot, driver)
                self._members[slot] = _Member(request, trial, driver)
            except Exception as error:
                results[request.trial_id] = error
                trial.close()

    def _iterate(self, results: Results) -> None:
        pack = self._pack
        assert pack
        for slot, member in list(self._members.items()):
            with self._alone(slot, results):
                if changes := member.trial.has_change_due:
                    pack.leave(slot)
                member.trial.prepare()
                if changes:
                    pack.join(slot, member.driver)
        result = pack.train()
        for slot, member in list(self._members.items()):
            with self._alone(slot, results):
                if slot in result.failures:
                    raise result.failures[slot]
                pack.sync(slot)
                row, interval = result.row(slot), member.driver.settings.evaluation_interval
                if interval and member.driver.iteration % interval == 0:
                    row["evaluation"] = member.driver.evaluate()
                member.passed = member.trial.conclude(row)

    def _release(self, results: Results) -> None:
        """Save the members that have paused or finished, and free their slots."""
        for slot, member in list(self._members.items()):
            with self._alone(slot, results):
                if (state := member.trial.state()) == "training":
                    continue
                results[member.request.trial_id] = member.trial.report(state, member.passed)
                trial = self._leave(slot)
                if state == "paused":
                    self._paused[member.request.trial_id] = trial.detach()
                else:
                    trial.close()

    def _leave(self, slot: int) -> Trial:
        assert self._pack
        self._pack.leave(slot)
        return self._members.pop(slot).trial

    @contextlib.contextmanager
    def _alone(self, slot: int, results: Results) -> Iterator[None]:
        """An error in the block fails this member and no other."""
        trial_id = self._members[slot].request.trial_id
        try:
            yield
        except Exception as error:
            results[trial_id] = error
            if slot in self._members:
                with contextlib.suppress(Exception):
                    self._leave(slot).close()
