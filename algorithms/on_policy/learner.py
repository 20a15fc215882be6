"""The learner. It fetches its own shard of the batch and runs the `OnPolicyTrainer` on it."""

import dataclasses
from typing import Any, cast

import ray
import torch
from ray.rllib.core import DEFAULT_MODULE_ID

from rollcast import seeding
from rollcast.algorithms.base import ray_private, rendezvous
from rollcast.algorithms.base.learner import RollcastLearner
from rollcast.algorithms.dynamics.curiosity import Curiosity
from rollcast.algorithms.dynamics.network import DynamicsNetwork
from rollcast.algorithms.dynamics.spec import DynamicsSpec
from rollcast.algorithms.on_policy.objective import Batch
from rollcast.algorithms.on_policy.settings import OnPolicySettings
from rollcast.algorithms.on_policy.trainer import OnPolicyTrainer, sum_of_terms
from rollcast.nn.weights import Weights, read_weights, write_weights
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.training import rewards as shaping
from rollcast.training.collectives import Collectives
from rollcast.training.rollout import Rollout, envs_of_learner

Shard = list[tuple[Any, int, int]]  # a rollout or a reference to one, and a range of its envs


@dataclasses.dataclass(frozen=True)
class UpdateRequest:
    seed: int
    iteration: int
    env_steps: int
    return_stats: RunningMeanStd


class OnPolicyLearner(RollcastLearner[OnPolicySettings]):
    def start(
        self,
        collectives: Collectives,
        address: rendezvous.Address | None,
        weights: Weights,
        dynamics: tuple[DynamicsSpec, Weights] | None,
    ) -> None:
        device, algorithm = self._join(collectives, address), cast(Any, self.config).algorithm
        module: Any = self._spec.build()
        self._network = module.to(device).network
        ray_private.mark_built(self, module.as_multi_rl_module(), device)
        self.updater = OnPolicyTrainer(
            algorithm.objective_class(self._network, self._settings), collectives
        )
        self.curiosity: Curiosity | None = None
        if dynamics and self._settings.curiosity:
            network = DynamicsNetwork(dynamics[0]).to(device)
            write_weights(network, dynamics[1])
            envs = envs_of_learner(self._settings.num_envs, collectives)
            accelerate = self._settings.compile is True
            self.curiosity = Curiosity(
                network, self._settings.curiosity, collectives, envs, accelerate
            )
        # The same seed can give other first weights on another kind of CPU.
        self.load(weights)

    def update(  # type: ignore[override]
        self, shard: Shard, request: UpdateRequest
    ) -> tuple[dict[str, Any], Weights | None]:
        """Return each module's metrics and, from the first learner only, the new weights."""
        rollout, rank, metrics = fetched(shard), self._collectives.rank, {}
        rewards = rollout.columns["rewards"]
        if self._settings.normalize_rewards:
            rewards = shaping.normalize(rewards, request.return_stats)

        position = (rank, request.iteration)
        rng = seeding.generator(request.seed, seeding.Stream.LEARNER, *position)
        with self._learning(seeding.draw_seed(rng)):
            if self.curiosity:
                own = seeding.generator(request.seed, seeding.Stream.WINDOWS, *position)
                rewards, metrics["curiosity"] = self.curiosity.update(
                    rollout, rewards, request.env_steps, own
                )
            rollout = rollout.for_the_policy()
            rollout.columns["rewards"] = rewards
            metrics[DEFAULT_MODULE_ID] = self.updater.update(rollout, request.env_steps, rng)
        return metrics, None if rank else read_weights(self._network)

    def compute_loss_for_module(self, *, batch: Batch, **_: Any) -> torch.Tensor:
        return sum_of_terms(self.updater.objective.loss(batch))

    def snapshot(self) -> dict[str, Any]:
        return self.updater.state() | (
            {"curiosity": self.curiosity.state()} if self.curiosity else {}
        )

    def load(self, weights: Weights, snapshot: dict[str, Any] | None = None) -> None:
        write_weights(self._network, weights)
        if target := self.updater.objective.target:
            target.restart()
        if snapshot:
            self.updater.load_state(snapshot)
            if self.curiosity and "curiosity" in snapshot:
                self.curiosity.load_state(snapshot["curiosity"])

    def memory(self) -> dict[str, Any] | None:
        return self.curiosity.trainer.memory() if self.curiosity else None

    def load_memory(self, memory: dict[str, Any] | None) -> bool:
        return self.curiosity is None or self.curiosity.trainer.load_memory(memory)


def fetched(shard: Shard) -> Rollout:
    parts = ((ray.get(p) if isinstance(p, ray.ObjectRef) else p, envs) for p, *envs in shard)
    return Rollout.side_by_side([rollout.envs(*envs) for rollout, envs in parts])
