"""The learner. Its new steps are a shard of the runners' batch, or its own share of a dataset."""

import dataclasses
from typing import Any

import torch

from rollcast import seeding
from rollcast.algorithms.base import ray_private, rendezvous
from rollcast.algorithms.base.learner import RollcastLearner
from rollcast.algorithms.dynamics import datasets
from rollcast.algorithms.dynamics.rollouts import transitions
from rollcast.algorithms.dynamics.settings import ForwardDynamicsSettings
from rollcast.algorithms.dynamics.trainer import DynamicsTrainer
from rollcast.algorithms.on_policy.learner import Shard, fetched
from rollcast.data.dataset import check_learner_data
from rollcast.nn.weights import Weights, read_weights, write_weights
from rollcast.training.collectives import Collectives
from rollcast.training.optimizer_step import TOTAL_LOSS
from rollcast.training.rollout import envs_of_learner


@dataclasses.dataclass(frozen=True)
class UpdateRequest:
    seed: int
    iteration: int
    env_steps: int


class DynamicsLearner(RollcastLearner[ForwardDynamicsSettings]):
    def start(
        self,
        collectives: Collectives,
        address: rendezvous.Address | None,
        weights: Weights,
        sha256: str | None,
    ) -> None:
        settings, device = self._settings, self._join(collectives, address)
        module: Any = self._spec.build()
        network, self._replay, lanes = module.to(device).network, None, 1
        ray_private.mark_built(self, module.as_multi_rl_module(), device)
        if settings.reads_data:
            known = (self._spec.observation_space, self._spec.action_space)
            data, found = datasets.open_data(settings, known, quietly=True)
            check_learner_data(sha256, found, settings, collectives.rank)
            self._replay = datasets.Replay(data, network, collectives)
        else:
            lanes = envs_of_learner(settings.sampling().num_envs, collectives)
        self.trainer = DynamicsTrainer(
            network, settings, collectives, lanes, settings.compile is True
        )
        self.load(weights)

    def update(  # type: ignore[override]
        self, shard: Shard, request: UpdateRequest
    ) -> tuple[dict[str, Any], Weights | None]:
        """Return the metrics and, from the first learner only, the new weights."""
        trainer, rank = self.trainer, self._collectives.rank
        count = self._settings.train_batch_size_per_learner
        rng = seeding.generator(request.seed, seeding.Stream.LEARNER, rank, request.iteration)
        with self._learning(seeding.draw_seed(rng)):
            if self._replay:
                trainer.add([self._replay.take(count, request.seed)])
            else:
                trainer.add(transitions(fetched(shard), trainer.network).lanes)
            metrics = trainer.train(request.env_steps, rng)
        return metrics, None if rank else read_weights(trainer.network)

    def compute_loss_for_module(self, *, batch: Any, **_: Any) -> torch.Tensor:
        return self.trainer.terms(batch)[TOTAL_LOSS]

    def snapshot(self) -> dict[str, Any]:
        return self.trainer.state()

    def load(self, weights: Weights, snapshot: dict[str, Any] | None = None) -> None:
        write_weights(self.trainer.network, weights)
        if self._replay:
            self._replay.forget()
        if snapshot:
            self.trainer.load_state(snapshot)

    def load_moments(self, moments: dict[str, Any]) -> None:
        self.trainer.load_moments(moments)

    def memory(self) -> dict[str, Any]:
        return self.trainer.memory() | {"position": self._replay and self._replay.position}

    def load_memory(self, memory: dict[str, Any] | None) -> bool:
        fits = self.trainer.load_memory(memory)
        if self._replay:
            self._replay.position = memory["position"] if memory and fits else (0, 0)
        return fits
