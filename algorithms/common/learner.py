"""The learner. It fetches its own shard of the batch and runs the `Updater` on it."""

import contextlib
import dataclasses
import math
from typing import TYPE_CHECKING, Any

import ray
import torch
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rollcast import seeding
from rollcast.algorithms.common import ray_private, rendezvous
from rollcast.learning import rewards
from rollcast.learning.objective import Batch
from rollcast.learning.peers import Peers
from rollcast.learning.rollout import Rollout
from rollcast.learning.updater import Updater, sum_of_terms
from rollcast.policy import runtime
from rollcast.policy.moments import Moments
from rollcast.policy.weights import Weights, read_weights, write_weights

if TYPE_CHECKING:
    from rollcast.algorithms.common.config import OnPolicyConfig

Shard = list[tuple[Any, int, int]]  # a rollout or a reference to one, and a range of its envs


@dataclasses.dataclass(frozen=True)
class UpdateRequest:
    seed: int
    iteration: int
    env_steps: int
    return_moments: Moments


class OnPolicyLearner(TorchLearner):
    def __init__(self, *, config: "OnPolicyConfig", module_spec: RLModuleSpec) -> None:
        super().__init__(config=config.unseeded(), module_spec=module_spec)
        self.config, self._settings = config, config.settings()
        self._spec, self._objective_class = module_spec, config.algorithm.objective_class
        self._meeting: rendezvous.MeetingPoint | None = None
        self._peers = Peers()

    def node_id(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def open_meeting(self, one_node: bool) -> rendezvous.Address:
        self._meeting = rendezvous.MeetingPoint(one_node)
        return self._meeting.address

    def start(self, peers: Peers, address: rendezvous.Address | None, weights: Weights) -> None:
        device = runtime.choose_device(self._settings.num_gpus_per_learner, "num_gpus_per_learner")
        self._peers = peers
        if address:
            rendezvous.join(address, self._meeting, peers.rank, peers.size, device)
        module: Any = self._spec.build()
        self._network = module.to(device).network
        ray_private.mark_built(self, module.as_multi_rl_module(), device)
        self.updater = Updater(self._objective_class(self._network, self._settings), peers)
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
        threads = math.ceil(settings.num_cpus_per_learner)
        exact = settings.deterministic_cuda
        with (
            runtime.reproducible(seeding.draw_seed(rng), threads, self.device),
            runtime.deterministic_kernels() if exact else contextlib.nullcontext(),
            torch.enable_grad(),
        ):
            metrics = self.updater.update(rollout, request.env_steps, rng)
        return metrics, None if rank else read_weights(self._network)

    def compute_loss_for_module(self, *, batch: Batch, **_: Any) -> torch.Tensor:
        return sum_of_terms(self.updater.objective.loss(batch))

    def snapshot(self) -> dict[str, Any]:
        return self.updater.state()

    def load(self, weights: Weights, snapshot: dict[str, Any] | None = None) -> None:
        write_weights(self._network, weights)
        if snapshot:
            self.updater.load_state(snapshot)

    def shutdown(self) -> None:
        if self._meeting:
            self._meeting.close()


def _fetch(part: Any) -> Rollout:
    rollout: Rollout = ray.get(part) if isinstance(part, ray.ObjectRef) else part
    return rollout
