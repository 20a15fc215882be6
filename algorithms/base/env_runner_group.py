"""The driver's group of env runners. A remote one is replaced if it dies or hangs."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ray

from rollcast.algorithms.base import ray_private
from rollcast.algorithms.base.config import RollcastConfig
from rollcast.algorithms.base.env_runner import ColumnEnvRunner, StreamPosition
from rollcast.algorithms.base.learner import Shard
from rollcast.algorithms.base.placement import Resources
from rollcast.algorithms.base.workers import WorkerGroup, result_of
from rollcast.errors import GaveUp, WorkerLost, notices
from rollcast.settings.sampling import SamplingSettings
from rollcast.training.collector import RolloutStats
from rollcast.training.rollout import shards
from rollcast.training.sampling import SampleRequest, Sampling

_LEAST_TIMEOUT_S = 15.0
_FIRST_TIMEOUT_S = 600.0  # until a call has shown how long one takes
_TIMEOUT_PER_SLOWEST_CALL = 10
_POLL_S = 0.5


class EnvRunners(WorkerGroup[ColumnEnvRunner]):
    def __init__(
        self,
        config: RollcastConfig[Any],
        sampling: Sampling,
        bundles: Sequence[Resources],
        bundle_indices: Iterable[int],
    ) -> None:
        settings, recipe, spec = sampling.settings, sampling.recipe, sampling.actor.spec
        arguments = {"config": config, "settings": settings, "recipe": recipe, "spec": spec}
        super().__init__(ColumnEnvRunner, bundles, bundle_indices, **arguments)
        self._config, self._settings, self._env_name = config, settings, recipe.name
        self._rllib_group: Any = None
        self.restarts = 0
        self._slowest_s: float | None = None
        self._position = StreamPosition(settings.run_seed)  # for a replacement's envs
        self._first_number = int(self.remote)  # RLlib numbers remote runners from 1

    def start(self) -> None:
        numbers = itertools.count(self._first_number)
        self.foreach_with(numbers, lambda runner, number: runner.start(number, self._position))

    def reconfigure(self, config: RollcastConfig[Any], settings: SamplingSettings) -> None:
        self._config, self._settings = config, settings
        self._slowest_s = None  # a batch may have another length now
        self._rllib_group = None
        if self.remote:
            self._call_each(lambda actor: [actor.reconfigure.remote(config, settings)])
        else:
            self[0].reconfigure(config, settings)

    def sample(self, request: SampleRequest) -> tuple[list[Any], list[RolloutStats]]:
        """Sample on each runner. Remote rollouts stay object references until a learner reads."""
        if not self.remote:
            rollout, stats = self[0].sample(request)
            return [rollout], [stats]
        self._position = StreamPosition(request.seed, request.iteration, request.curriculum_level)
        started, restarts = time.monotonic(), self.restarts
        answers = self._call_each(lambda actor: actor.sample.options(num_returns=2).remote(request))
        if not request.is_warm_up and restarts == self.restarts:
            self._slowest_s = max(self._slowest_s or 0, time.monotonic() - started)
        return [references[0] for references, _ in answers], [stats for _, stats in answers]

    def shard(self, rollouts: list[Any], learners: int) -> list[Shard]:
        """Split the rollouts' envs evenly between the learners."""
        ranges = shards(len(rollouts), self._settings.num_envs_per_env_runner, learners)
        return [[(rollouts[runner], start, stop) for runner, start, stop in own] for own in ranges]

    def rllib_group(self) -> Any:
        """Return RLlib's `EnvRunnerGroup` around the current runners."""
        if self._rllib_group is None:
            self._rllib_group = ray_private.env_runner_group(self._config, list(self.members))
        return self._rllib_group

    def state(self) -> dict[str, Any]:
        if self.remote:
            answers = self._call_each(lambda actor: [actor.snapshot.remote()])
            snapshots = [snapshot for _, snapshot in answers]
        else:
            snapshots = [self[0].snapshot()]
        return {"envs_per_runner": self._settings.num_envs_per_env_runner, "runners": snapshots}

    def restore(self, state: dict[str, Any], position: StreamPosition) -> None:
        snapshots = state["runners"]
        cause = f"`{self._env_name}` could not be brought back to its saved state"
        saved_layout = (len(snapshots), state["envs_per_runner"])
        if saved_layout != (len(self), self._settings.num_envs_per_env_runner):
            snapshots, cause = [None] * len(self), "the number of envs has changed"
        counts = self.foreach_with(snapshots, lambda runner, saved: runner.restore(saved, position))
        if restarted := sum(counts):
            notices.warning(
                f"{restarted} of {self._settings.num_envs} episodes in flight were restarted: "
                f"{cause}. Training goes on, but not bit for bit as an unbroken run would."
            )

    def _call_each(self, call: Callable[[Any], list[Any]]) -> list[tuple[list[Any], Any]]:
        """Make a remote call on every actor. If one fails, replace it and make the call again.

        `call` returns object references. The result has those, and the value of the last one.
        """
        pending = {
            index: (call(actor), time.monotonic()) for index, actor in enumerate(self.members)
        }
        answers: dict[int, tuple[list[Any], Any]] = {}
        failures = dict.fromkeys(pending, 0)
        starting: dict[int, Any] = {}  # no time limit: a replacement may be waiting for a node
        while pending:
            awaited = {index: starting.get(index, refs[-1]) for index, (refs, _) in pending.items()}
            ray.wait(list(awaited.values()), timeout=_POLL_S)
            ready = ray.wait(list(awaited.values()), num_returns=len(awaited), timeout=0)[0]
            for index, reference in awaited.items():
                references, since = pending[index]
                waited = time.monotonic() - since
                try:
                    if reference in ready:
                        value = result_of(reference)
                        if starting.pop(index, None):
                            pending[index] = (references, time.monotonic())
                            continue
                        answers[index] = (pending.pop(index)[0], value)
                    elif index not in starting and waited > self._timeout_s(failures[index]):
                        raise WorkerLost(f"gave no answer in {waited:.0f} s (`sample_timeout_s`)")
                except WorkerLost as loss:
                    failures[index] += 1
                    starting[index] = self._restart(index, str(loss), failures[index])
                    pending[index] = (call(self.members[index]), time.monotonic())
        return [answers[index] for index in sorted(answers)]

    def _timeout_s(self, failures: int) -> float:
        """Return how long to wait. It doubles at each failure, as the env may just be slower."""
        if self._settings.sample_timeout_s or self._slowest_s is None:
            return self._settings.sample_timeout_s or _FIRST_TIMEOUT_S
        return max(_TIMEOUT_PER_SLOWEST_CALL * self._slowest_s, _LEAST_TIMEOUT_S) * 2.0**failures

    def _restart(self, index: int, cause: str, failures: int) -> Any:
        """Replace a runner, and return a reference that is ready once the new one has started."""
        number, limit = self._first_number + index, self._settings.max_num_env_runner_restarts
        if failures > limit:
            raise GaveUp(
                f"Env runner {number} {cause}, after {limit} replacements in a row "
                "(`max_num_env_runner_restarts`). The env is the likely cause."
            )
        self.restarts += 1
        self._rllib_group = None
        notices.warning(f"Env runner {number} {cause}. It is replaced, and its episodes restart.")
        actor = self.replace(index)
        started = actor.start.remote(number, self._position)
        actor.reconfigure.remote(self._config, self._settings)  # `replace` uses the initial ones
        return started
