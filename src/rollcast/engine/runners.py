"""The driver's side of the env runners that sample for training."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from rollcast.collect.rollout import FetchRollouts, Shard, shards
from rollcast.collect.sampling import SampleRequest, Sampling
from rollcast.engine.runner import Runner, RunnerReport, StreamPosition, saved_env_changes
from rollcast.engine.worker_group import WorkerGroup
from rollcast.errors import notices
from rollcast.nn.runtime import runner_device
from rollcast.optim.waiting import Interlude
from rollcast.settings.algorithm import AlgorithmSettings

ResultT = TypeVar("ResultT")


class Sampled(NamedTuple):
    """Each runner's part of a batch."""

    rollouts: list[FetchRollouts]
    reports: list[RunnerReport]

    def shards(self, learners: int) -> list[Shard]:
        """Split each policy's columns evenly between the learners."""
        by_runner = [report.stats.policies for report in self.reports]
        result: list[Shard] = [{} for _ in range(learners)]
        for name in {name: None for policies in by_runner for name in policies}:
            widths = [policies[name].columns if name in policies else 0 for policies in by_runner]
            for shard, spans in zip(result, shards(widths, learners), strict=True):
                shard[name] = [
                    (self.rollouts[runner], start, stop) for runner, start, stop in spans
                ]
        return result


@dataclasses.dataclass(frozen=True)
class SampledAhead:
    """A batch that is sampled before it is asked for. Both functions may wait for the runners."""

    request: SampleRequest
    batch: Callable[[], Sampled]
    snapshots: Callable[[], list[Any]]  # of the envs before it


class Runners:
    def __init__(self, group: WorkerGroup[Runner], sampling: Sampling) -> None:
        self.group, self._sampling = group, sampling
        self._ahead: SampledAhead | None = None
        self._planned: SampleRequest | None = None  # for `work_ahead`
        self._position = StreamPosition(sampling.settings.run_seed)
        self._env_changes: list[dict[str, Any]] = [{}] * len(group)

    def start(self) -> None:
        numbers = itertools.count(int(self.group.remote))  # as in RLlib, remote ones count from 1
        self.group.foreach_with(numbers, lambda runner, n: runner.start(n, self._position, {}))

    def stop(self) -> None:
        self.group.stop(lambda runner: runner.stop())

    def reconfigure(self, settings: AlgorithmSettings) -> None:
        self.take_back()
        self.ask_each(lambda runner: runner.reconfigure(settings, self._sampling.settings))

    def sample(self, request: SampleRequest) -> Sampled:
        if (ahead := self._ahead) and ahead.request.is_same_as(request):
            batch, self._ahead = ahead.batch(), None
            return batch
        self.take_back()
        return self._sample(request)

    def sample_ahead(self, request: SampleRequest) -> None:
        """Start on what `sample` is expected to be asked for. Until then, it has not happened.

        A runner in this process starts only when `work_ahead` gives it the time.
        """
        if not (self._ahead and self._ahead.request.is_same_as(request)):
            self.take_back()
            self._start_ahead(request)

    def work_ahead(self) -> None:
        """Do what `sample_ahead` has planned, while a GPU or other processes are busy."""
        if request := self._planned:
            with self._interlude.running():
                snapshots, batch = self.state()["runners"], Future[Sampled]()
                try:
                    batch.set_result(self._sample(request))
                except Exception as error:  # it belongs to the next batch, not to this update
                    batch.set_exception(error)
            self._planned, self._ahead = (
                None,
                SampledAhead(request, batch.result, lambda: snapshots),
            )

    def take_back(self) -> None:
        """Drop a batch that was sampled ahead, and put the envs back where they were before it."""
        self._planned = None
        if ahead := self._ahead:
            ahead.batch()
            self.restore(self.state(), StreamPosition.of(ahead.request))

    def ask_each(self, call: Callable[[Runner], ResultT]) -> list[ResultT]:
        if self._ahead:
            self._ahead.batch()  # first, or a runner that has died would be replaced twice
        return self.group.ask_each(call)

    def state(self) -> dict[str, Any]:
        ahead, count = self._ahead, self._sampling.settings.num_envs_per_env_runner
        snapshots = ahead.snapshots() if ahead else self.ask_each(lambda runner: runner.snapshot())
        return {"envs_per_runner": count, "runners": snapshots}

    def restore(self, state: dict[str, Any], position: StreamPosition) -> None:
        group, settings, snapshots = self.group, self._sampling.settings, state["runners"]
        cause = f"`{self._sampling.recipe.name}` could not be brought back to its saved state"
        layout = (len(group), settings.num_envs_per_env_runner)
        if layout != (len(snapshots), state["envs_per_runner"]):
            snapshots, cause = [None] * len(group), "the number of envs has changed"
        self._ahead, self._planned, self._position = None, None, position
        self._env_changes = [saved_env_changes(saved) for saved in snapshots]
        counts = group.foreach_with(
            snapshots, lambda runner, saved: runner.restore(saved, position)
        )
        if restarted := sum(counts):
            notices.warning(
                f"{restarted} of {settings.num_envs} episodes in flight were restarted: "
                f"{cause}. Training goes on, but not bit for bit as an unbroken run would."
            )

    def _sample(self, request: SampleRequest) -> Sampled:
        rollouts, report = self.group[0].collect(request)
        return Sampled([lambda: rollouts], [report])

    def _start_ahead(self, request: SampleRequest) -> None:
        self._planned = request
        self._interlude.mark()

    @functools.cached_property
    def _interlude(self) -> Interlude:
        return Interlude(runner_device(self._sampling.settings))
