"""An algorithm's runners and learners: starting them, and passing work between them."""

from typing import TYPE_CHECKING, Any

from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rollcast.algorithms.common.learner import start_together
from rollcast.algorithms.common.workers import Workers, prepare_cluster
from rollcast.algorithms.on_policy.learner import OnPolicyLearner, UpdateRequest
from rollcast.algorithms.on_policy.runner import ColumnEnvRunner
from rollcast.algorithms.on_policy.runners import Runners
from rollcast.envs.recipe import EnvRecipe
from rollcast.errors import notices
from rollcast.learning.rollout import shards
from rollcast.policy.weights import Weights

if TYPE_CHECKING:
    from rollcast.algorithms.on_policy.config import OnPolicyConfig


class Team:
    def __init__(
        self, config: "OnPolicyConfig", recipe: EnvRecipe, spec: RLModuleSpec, weights: Weights
    ) -> None:
        self._settings, self._env_name = config.settings(), recipe.name
        placement, runner_slots, learner_slots = prepare_cluster(self._settings)
        shared = {"config": config, "module_spec": spec}
        runners = Workers.launch(
            ColumnEnvRunner, placement.runners, runner_slots, recipe=recipe, **shared
        )
        self.runners = Runners(runners, self._settings)
        self.learners = Workers.launch(OnPolicyLearner, placement.learners, learner_slots, **shared)
        try:
            self.runners.start()
            start_together(self.learners, weights)
        except BaseException:
            self.stop()
            raise

    def update(self, rollouts: list[Any], request: UpdateRequest) -> tuple[dict[str, Any], Weights]:
        plan = shards(len(rollouts), self._settings.num_envs_per_env_runner, len(self.learners))
        parts = [[(rollouts[runner], *envs) for runner, *envs in shard] for shard in plan]
        metrics, weights = self.learners.map("update", [(part, request) for part in parts])[0]
        return metrics, weights

    def state(self) -> dict[str, Any]:
        return {
            "learner": self.learners.call("snapshot", only_first=True)[0],
            "envs_per_runner": self._settings.num_envs_per_env_runner,
            "runners": self.runners.snapshots(),
        }

    def restore(self, state: dict[str, Any], weights: Weights, *position: int) -> None:
        """`position` is the seed, the iteration and the curriculum's level."""
        self.learners.call("load", weights, state["learner"])
        snapshots = state["runners"]
        cause = f"`{self._env_name}` could not be brought back to its saved state"
        saved_layout = (len(snapshots), state["envs_per_runner"])
        if saved_layout != (len(self.runners.workers), self._settings.num_envs_per_env_runner):
            snapshots, cause = [None] * len(self.runners.workers), "the number of envs has changed"
        restarted = sum(self.runners.workers.map("restore", [(s, *position) for s in snapshots]))
        if restarted:
            notices.warning(
                "%d of %d episodes in flight were restarted: %s. Training goes on, but not bit "
                "for bit as an unbroken run would.",
                *(restarted, self._settings.num_envs, cause),
            )

    def stop(self) -> None:
        self.runners.workers.stop("stop")
        self.learners.stop("shutdown")
