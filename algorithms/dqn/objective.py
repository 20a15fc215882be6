"""DQN's loss."""

import dataclasses

import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional

from rollcast.algorithms.dqn.settings import DQNSettings
from rollcast.algorithms.off_policy.objective import OffPolicyObjective, td_targets
from rollcast.errors import InputError
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.inputs import Batch
from rollcast.preprocessing.features import MASK
from rollcast.preprocessing.spec import PolicySpec


class DQNObjective(OffPolicyObjective[DQNSettings]):
    @classmethod
    def adapt_spec(cls, spec: PolicySpec, settings: DQNSettings) -> PolicySpec:
        if not isinstance(spec.action_space, spaces.Discrete):
            raise InputError(
                f"DQN needs a Discrete action space, not {spec.action_space}. For a Box, use SAC."
            )
        if groups := spec.observation_groups:
            if settings.observation_groups and spec.has_critics_own_keys:
                raise InputError(
                    "`observation_groups.critic` has no effect in DQN, whose Q-network acts."
                )
            spec = dataclasses.replace(
                spec, observation_groups=groups | {"critic": groups["actor"]}
            )
        return dataclasses.replace(spec, outputs_q_values=True, has_critic=settings.dueling)

    def __init__(self, network: ActorCritic, settings: DQNSettings) -> None:
        super().__init__(network, settings)
        self.target = self.add_target_network(network)
        self.add_optimizer("qf_loss", network, self.current["lr"])

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            next_obs = batch["next_obs"]
            next_values = self.target.q_values(next_obs)
            ranking = self.network.act(next_obs)[0] if self.settings.double_q else next_values
            if MASK in next_obs:
                ranking = ranking.masked_fill(~next_obs[MASK], -torch.inf)
            targets = td_targets(batch, _taken(next_values, ranking.argmax(1)))
        q_values = _taken(self.network.q_values(batch["obs"]), batch["actions"])
        self.set_td_errors(q_values - targets)
        self.log(qf_mean=q_values)
        if self.settings.td_error_loss_fn == "huber":
            losses = functional.huber_loss(q_values, targets, reduction="none")
        else:
            losses = 0.5 * (q_values - targets).square()
        return {"qf_loss": (batch["weights"] * losses).mean()}

    def after_update(self, metrics: dict[str, float]) -> None:
        self.network.head.get_buffer("epsilon").copy_(self.current["epsilon"])


def _taken(q_values: Tensor, actions: Tensor) -> Tensor:
    return q_values.gather(1, actions[:, None]).squeeze(1)
