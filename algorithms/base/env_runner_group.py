"""An algorithm's env runners, of which a remote one is replaced if it dies or hangs."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

import ray
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rollcast.algorithms.base import ray_private
from rollcast.algorithms.base.config import RollcastConfig
from rollcast.algorithms.base.env_runner import ColumnEnvRunner, SampleRequest
from rollcast.algorithms.base.placement import Resources
from rollcast.algorithms.base.workers import WorkerGroup, result_of
from rollcast.algorithms.on_policy.learner import Shard
from rollcast.envs.recipe import EnvRecipe
from rollcast.errors import GaveUp, WorkerLost, notices
from rollcast.settings.sampling import SamplingSettings
from rollcast.training.collector import RolloutStats
from rollcast.training.rollout import shards

_LEAST_PATIENCE_S = 15.0
_FIRST_PATIENCE_S = 600.0  # until a call has shown how long one takes
_TIMES_THE_SLOWEST = 10
_POLL_S = 0.5


class EnvRunners:
    def __init__(
        self,
        config: RollcastConfig[Any],
        settings: SamplingSettings,
        recipe: EnvRecipe,
        spec: RLModuleSpec,
        bundles: Sequence[Resources],
        slots: Iterable[int],
    ) -> None:
        shared = {"config": config, "settings": settings, "recipe": recipe, "module_spec": spec}
        self.workers = workers = WorkerGroup.launch(ColumnEnvRunner, bundles, slots, **shared)
        self._config, self._settings, self._env_name = config, settings, recipe.name
        self._group: tuple[list[Any], Any] = ([], None)
        self.restarts = 0
        self._slowest_s: float | None = None
        self._position = (settings.run_seed, 0, 0)  # from which a replacement's envs draw
        first = int(workers.remote)  # RLlib numbers remote runners from 1
        self._numbers = range(first, first + len(workers))

    def start(self) -> None:
        self.workers.map("start", [(number,) for number in self._numbers])

    def sample(self, request: SampleRequest) -> tuple[list[Any], list[RolloutStats]]:
        """Remote rollouts come back as references: only a learner needs their content."""
        if not self.workers.remote:
            ((rollout, report),) = self.workers.call("sample", request)
            return [rollout], [report]
        self._position = (request.seed, request.iteration, request.level)
        started, restarts = time.monotonic(), self.restarts
        answers = self._from_each("sample", request, returns=2)
        if not request.at_random and restarts == self.restarts:  # a warm-up has another length
            self._slowest_s = max(self._slowest_s or 0, time.monotonic() - started)
        return [references[0] for references, _ in answers], [report for _, report in answers]

    def deal(self, rollouts: list[Any], learners: int) -> list[Shard]:
        plan = shards(len(rollouts), self._settings.num_envs_per_env_runner, learners)
        return [[(rollouts[runner], start, stop) for runner, start, stop in own] for own in plan]

    def group(self) -> Any:
        """RLlib's `EnvRunnerGroup` of the present runners."""
        if self._group[0] != (members := list(self.workers.members)):
            self._group = (members, ray_private.env_runner_group(self._config, members))
        return self._group[1]

    def state(self) -> dict[str, Any]:
        if self.workers.remote:
            snapshots = [snapshot for _, snapshot in self._from_each("snapshot")]
        else:
            snapshots = self.workers.call("snapshot")
        return {"envs_per_runner": self._settings.num_envs_per_env_runner, "runners": snapshots}

    def restore(self, state: dict[str, Any], *position: int) -> None:
        """`position` is the seed, the iteration and the curriculum's level."""
        snapshots = state["runners"]
        cause = f"`{self._env_name}` could not be brought back to its saved state"
        saved_layout = (len(snapshots), state["envs_per_runner"])
        if saved_layout != (len(self.workers), self._settings.num_envs_per_env_runner):
            snapshots, cause = [None] * len(self.workers), "the number of envs has changed"
        if restarted := sum(self.workers.map("restore", [(s, *position) for s in snapshots])):
            notices.warning(
                "%d of %d episodes in flight were restarted: %s. Training goes on, but not bit "
                "for bit as an unbroken run would.",
                *(restarted, self._settings.num_envs, cause),
            )

    def _from_each(self, method: str, *arguments: Any, returns: int = 1) -> list[tuple[Any, Any]]:
        """Each runner's references and the value of its last. A replacement does the call anew."""
        calls = {i: self._call(i, method, arguments, returns) for i in range(len(self.workers))}
        answers: dict[int, tuple[Any, Any]] = {}
        failures = dict.fromkeys(calls, 0)
        starting: dict[int, Any] = {}  # no time limit: a replacement may be waiting for a node
        while calls:
            awaited = {index: starting.get(index, refs[-1]) for index, (refs, _) in calls.items()}
            ray.wait(list(awaited.values()), timeout=_POLL_S)
            ready = ray.wait(list(awaited.values()), num_returns=len(awaited), timeout=0)[0]
            for index, reference in awaited.items():
                references, since = calls[index]
                waited = time.monotonic() - since
                try:
                    if reference in ready:
                        value = result_of(reference)
                        if starting.pop(index, None):
                            calls[index] = (references, time.monotonic())
                            continue
                        answers[index] = (calls.pop(index)[0], value)
                    elif index not in starting and waited > self._patience_s(failures[index]):
                        raise WorkerLost(f"gave no answer in {waited:.0f} s (`sample_timeout_s`)")
                except WorkerLost as loss:
                    failures[index] += 1
                    starting[index] = self._replace(index, str(loss), failures[index])
                    calls[index] = self._call(index, method, arguments, returns)
        return [answers[index] for index in sorted(answers)]

    def _call(self, index: int, method: str, arguments: Any, returns: int) -> tuple[Any, float]:
        call = getattr(self.workers.members[index], method).options(num_returns=returns)
        references = call.remote(*arguments)
        return references if returns > 1 else [references], time.monotonic()

    def _patience_s(self, failures: int) -> float:
        """It doubles for a replacement, in case the env has only become slower."""
        if self._settings.sample_timeout_s or self._slowest_s is None:
            return self._settings.sample_timeout_s or _FIRST_PATIENCE_S
        return max(_TIMES_THE_SLOWEST * self._slowest_s, _LEAST_PATIENCE_S) * 2.0**failures

    def _replace(self, index: int, cause: str, times: int) -> Any:
        number, limit = self._numbers[index], self._settings.max_num_env_runner_restarts
        if times > limit:
            raise GaveUp(
                f"Env runner {number} {cause}, after {limit} replacements in a row "
                "(`max_num_env_runner_restarts`). The env is the likely cause."
            )
        self.restarts += 1
        notices.warning(
            "Env runner %d %s. It is replaced, and its episodes restart.", number, cause
        )
        return self.workers.replace(index).start.remote(number, self._position)
