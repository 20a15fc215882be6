"""Train trials together in a pack. Each keeps its own folder, history and checkpoints."""

import contextlib
import pkgutil
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from rollcast import metrics
from rollcast.collect.packs.base import PackResult
from rollcast.engine.driver import Driver
from rollcast.engine.pack import Pack
from rollcast.engine.pack_evaluation import evaluate_together
from rollcast.engine.pack_snapshots import Snapshots
from rollcast.errors import CannotPack, notices
from rollcast.experiment import failures
from rollcast.experiment.member import MemberTrial
from rollcast.experiment.messages import TrialRequest, TrialResult
from rollcast.nn import runtime
from rollcast.storage.history import Row, flatten
from rollcast.storage.locks import Holder
from rollcast.storage.runs import StopRequest

Results = dict[str, TrialResult | Exception]

_WRITERS = 8  # they mostly wait for the disk, which commits the syncs that come together at once
# Threads share the interpreter with training, so the more members, the less often each is written.
_ROWS_WAIT_S, _CHECKPOINTS_WAIT_S = 0.005, 0.25  # for each member


class PackedTrials:
    """Is to a pack what `Trial` is to one trial. Members come and go between calls of `run_for`."""

    def __init__(self, size: int, is_fused: bool) -> None:
        self._size, self._is_fused = size, is_fused
        self._pack: Pack | None = None
        self._added: dict[int, TrialRequest] = {}
        self._members: dict[str, MemberTrial] = {}
        self._pausing: set[str] = set()
        self._paused: dict[str, Driver] = {}
        self._results: Results = {}
        self._leaving: list[
            MemberTrial
        ] = []  # they have left the pack, and their files may be open
        self._holder: Holder | None = None
        self._threads = ThreadPoolExecutor(_WRITERS, "rollcast-writer")
        self._written_at = time.monotonic()

    def add(self, slot: int, request: TrialRequest) -> None:
        """The next `run_for` builds the trial, so that an error there is that trial's failure."""
        assert 0 <= slot < self._size
        assert slot not in self._added
        self._added[slot] = request

    def pause(self, trial_id: str) -> None:
        """Have a member save and pause before its next iteration."""
        self._pausing.add(trial_id)

    def remove(self, trial_id: str) -> None:
        """Drop a member, or the driver of a paused one, without another checkpoint."""
        self._added = {s: each for s, each in self._added.items() if each.trial_id != trial_id}
        self._pausing.discard(trial_id)
        if member := self._members.get(trial_id):
            self._leave(member)
            self._close_leaving()
            if isinstance(error := self._results.pop(trial_id, None), Exception):
                notices.warning("Trial %s did not end well. %s", trial_id, failures.describe(error))
        if paused := self._paused.pop(trial_id, None):
            paused.stop()

    def run_for(self, seconds: float) -> Results:
        """Train for at least that long, and return each member's result or error.

        It returns at once when a member passes a milestone, pauses, finishes or fails. That
        member's records are then on disk, and unless it trains on, its slot is free. After
        `CannotPack`, a trial can go on alone from its latest checkpoint.
        """
        deadline, members = time.monotonic() + seconds, self._members
        self._build()
        for trial_id, member in members.items():
            member.passed = []
            if trial_id in self._pausing:
                member.pause()
        self._pausing.clear()
        self._release()
        awaited: list[MemberTrial] = []
        while members and not self._results:
            self._iterate()
            self._release()
            awaited = [m for m in members.values() if m.passed or m.reports_each_iteration]
            if time.monotonic() - self._written_at >= _ROWS_WAIT_S * len(members):
                self._each(lambda member: member.writer.offer(_CHECKPOINTS_WAIT_S * len(members)))
                self._written_at = time.monotonic()
            if awaited or time.monotonic() >= deadline:
                break
        self._flush(awaited)
        self._close_leaving()
        results, self._results = self._results, {}
        return results | {name: m.report("training", m.passed) for name, m in members.items()}

    def flush(self) -> None:
        """Write all that the members have recorded. The next `run_for` returns any errors."""
        self._flush([*self._members.values()])

    def _flush(self, members: list[MemberTrial]) -> None:
        self._each(lambda member: member.writer.start(), members)
        self._each(lambda member: member.writer.wait(), members)

    def close(self) -> None:
        """Write what members have recorded, without another checkpoint, and end them."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._threads.shutdown)
            if self._holder:
                stack.callback(self._holder.close)
            for paused in self._paused.values():
                stack.callback(paused.stop)
            self._leaving += self._members.values()
            self._members, self._paused, self._added, self._pack = {}, {}, {}, None
            self._results = {}
            self._close_leaving()
        for result in self._results.values():
            if isinstance(result, Exception):
                raise result

    def _each(
        self, action: Callable[[MemberTrial], object], among: Iterable[MemberTrial] | None = None
    ) -> None:
        """An error fails the member whose turn it is, and no other."""
        members = self._members
        for member in [*members.values()] if among is None else among:
            try:
                if member.id in members:
                    action(member)
            except Exception as error:
                self._fail(member, error)

    def _fail(self, member: MemberTrial, error: Exception) -> None:
        self._results[member.id] = error
        self._leave(member)

    def _build(self) -> None:
        added, self._added = self._added, {}
        for slot, request in sorted(added.items()):
            try:
                self._members[request.trial_id] = self._member(slot, request)
            except Exception as error:
                self._results[request.trial_id] = error

    def _member(self, slot: int, request: TrialRequest) -> MemberTrial:
        if not self._holder:
            run = request.run
            (run.path / "trials").mkdir(parents=True, exist_ok=True)
            self._holder, self._stop_request = Holder(run.path / "trials"), StopRequest(run)
        paused = self._paused.pop(request.trial_id, None)
        member = MemberTrial(request, paused, self._holder, self._threads)
        try:
            if not self._pack:
                device = runtime.learner_device(member.algorithm.settings)
                pack = pkgutil.resolve_name(member.pack_class)(self._size, device, self._is_fused)
                self._pack, self._snapshots = pack, Snapshots(pack)
            member.join(self._pack, slot, self._snapshots)
        except BaseException:
            member.close()
            raise
        return member

    def _iterate(self) -> None:
        assert self._pack
        self._each(MemberTrial.prepare)
        try:
            result = self._pack.train()
        except Exception as error:  # such as a lack of memory, which is no one member's
            result = PackResult({}, {}, {m.slot: error for m in self._members.values()})
        for member in [m for m in self._members.values() if m.slot in result.failures]:
            self._fail(member, result.failures[member.slot])
        rows = result.rows()
        evaluated = self._evaluate(rows)

        def record(member: MemberTrial) -> None:
            member.passed = member.record(rows[member.slot], member.slot in evaluated)

        self._each(record)
        self._snapshots.copy_tensors()

    def _evaluate(self, rows: dict[int, Row]) -> set[int]:
        """Add the evaluations that are due to the members' rows, and return their slots."""
        started, due, timed = time.perf_counter(), [], []
        for member in self._members.values():
            is_due = member.is_due_to_evaluate()
            interval = member.algorithm.settings.evaluation_interval
            if interval and member.algorithm.iteration % interval == 0:
                timed.append(member)
            elif is_due:
                due.append(member)
        if not (due := timed + due):
            return set()
        self._each(MemberTrial.synced, due)
        drivers = {m.slot: m.algorithm for m in due if m.id in self._members}
        found = evaluate_together(drivers)

        def add(member: MemberTrial) -> None:
            own = found.get(member.slot) or member.algorithm.evaluate()
            rows[member.slot] |= flatten(own, "evaluation/")

        self._each(add, due)
        seconds = time.perf_counter() - started
        for member in timed:  # as alone, these are part of the iteration, and may reach `stop`
            member.algorithm.progress.time_s += seconds
            rows[member.slot][metrics.TIME] += seconds
            rows[member.slot]["time_this_iter_s"] += seconds
        return set(drivers)

    def _release(self) -> None:
        """Save the members that have paused or finished, and free their slots."""
        is_stopping = bool(self._members) and self._stop_request.poll()

        def release(member: MemberTrial) -> None:
            if is_stopping:
                member.pause()
            if (state := member.state()) != "training":
                self._results[member.id] = member.report(state, member.passed)
                member.writer.start()
                if state == "paused":
                    member.synced()  # its driver may go on
                self._leave(member)

        self._each(release)

    def _leave(self, member: MemberTrial) -> None:
        assert self._pack
        self._snapshots.copy_tensors()
        self._pack.leave(member.slot)
        self._leaving.append(self._members.pop(member.id))

    def _close_leaving(self) -> None:
        """Wait for their records, and release their folders. A paused one's driver is kept."""
        leaving, self._leaving = self._leaving, []
        for member in leaving:
            with contextlib.suppress(Exception):  # it is raised again below
                member.writer.start()
        for member in leaving:
            trial_id = member.id
            result = self._results.get(trial_id)
            try:
                with contextlib.ExitStack() as closing:
                    closing.callback(member.close)
                    member.writer.start()
                    member.writer.wait()
                    if isinstance(result, TrialResult) and result.state == "paused":
                        closing.pop_all()
                        member.detach()
                        self._paused[trial_id] = member.algorithm
            except Exception as error:
                if isinstance(result, TrialResult | CannotPack | None):
                    self._results[trial_id] = error
