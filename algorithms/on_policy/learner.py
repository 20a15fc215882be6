"""The learner. It fetches its own shard of the batch and runs the `Updater` on it."""

import dataclasses
from typing import Any, cast

import ray
import torch

from rollcast import seeding
from rollcast.algorithms.common import ray_private, rendezvous
from rollcast.algorithms.common.learner import RollcastLearner
from rollcast.learning import rewards
from rollcast.learning.objective import Batch
from rollcast.learning.peers import Peers
from rollcast.learning.rollout import Rollout
from rollcast.learning.updater import Updater, sum_of_terms
from rollcast.policy.moments import Moments
from rollcast.policy.weights import Weights, read_weights, write_weights
from rollcast.settings.on_policy import OnPolicySettings

Shard = list[tuple[Any, int, int]]  # a rollout or a reference to one, and a range of its envs


@dataclasses.dataclass(frozen=True)
class UpdateRequest:
    seed: int
    iteration: int
    env_steps: int
    return_moments: Moments


class OnPolicyLearner(RollcastLearner[OnPolicySettings]):
    def start(self, peers: Peers, address: rendezvous.Address | None, weights: Weights) -> None:
        device, algorithm = self._join(peers, address), cast(Any, self.config).algorithm
        module: Any = self._spec.build()
        self._network = module.to(device).network
        ray_private.mark_built(self, module.as_multi_rl_module(), device)
        self.updater = Updater(algorithm.objective_class(self._network, self._settings), peers)
        # The same seed can give other first weights on another kind of CPU.
        self.load(weights)

    def update(  # type: ignore[override]
        self, shard: Shard, request: UpdateRequest
    ) -> tuple[dict[str, Any], Weights | None]:
        """Return the metrics and, from the first learner only, the new weights."""
        settings, rank = self._settings, self._peers.rank
        rollout = Rollout.side_by_side([_fetch(part).envs(*envs) for part, *envs in shard])
        if settings.normalize_rewards:
            columns = rollout.columns
            columns["rewards"] = rewards.normalize(columns["rewards"], request.return_moments)

        rng = seeding.generator(request.seed, seeding.Stream.LEARNER, rank, request.iteration)
        with self._learning(seeding.draw_seed(rng)):
            metrics = self.updater.update(rollout, request.env_steps, rng)
        return metrics, None if rank else read_weights(self._network)

    def compute_loss_for_module(self, *, batch: Batch, **_: Any) -> torch.Tensor:
        return sum_of_terms(self.updater.objective.loss(batch))

    def snapshot(self) -> dict[str, Any]:
        return self.updater.state()

    def load(self, weights: Weights, snapshot: dict[str, Any] | None = None) -> None:
        write_weights(self._network, weights)
        if target := self.updater.objective.target:
            target.restart()
        if snapshot:
            self.updater.load_state(snapshot)


def _fetch(part: Any) -> Rollout:
    rollout: Rollout = ray.get(part) if isinstance(part, ray.ObjectRef) else part
    return rollout
