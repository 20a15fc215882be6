"""IQL's losses. None of them asks a critic about an action that is not in the data."""

import torch
from torch import Tensor

from rollcast.algorithms.iql.settings import IQLSettings
from rollcast.algorithms.off_policy.objective import OffPolicyObjective, td_targets
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.critics import OneHotQNetworks, QNetworks, ValueNetwork
from rollcast.nn.inputs import Batch


def expectile_loss(errors: Tensor, expectile: Tensor) -> Tensor:
    """|τ - 1(u < 0)| u², where u is the target less the prediction."""
    return torch.where(errors < 0, 1 - expectile, expectile) * errors.square()


class IQLObjective(OffPolicyObjective[IQLSettings]):
    def __init__(self, network: ActorCritic, settings: IQLSettings) -> None:
        super().__init__(network, settings)
        critics = QNetworks if QNetworks.can_take(network.spec.action_space) else OneHotQNetworks
        self.critics = critics(network.spec, settings.q_model_config, 1 + settings.twin_q)
        self.target_critics = self.add_target_network(self.critics)
        self.value_network = ValueNetwork(network.spec, settings.q_model_config)
        self.add_optimizer("qf_loss", self.critics, self.current["critic_lr"])
        self.add_optimizer("vf_loss", self.value_network, self.current["value_lr"])
        self.add_optimizer("policy_loss", network, self.current["actor_lr"])

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        obs, actions, current = batch["obs"], batch["actions"], self.current
        with torch.no_grad():
            targets = td_targets(batch, self.value_network(batch["next_obs"]))
            lower_q = self.target_critics(obs, actions).amin(0)
        q_values = self.critics(obs, actions)
        advantages = lower_q - self.value_network(obs)
        weights = (current["beta"] * advantages.detach()).exp().minimum(current["max_weight"])
        log_probs = self.network.distribution(obs).cloning_score(
            self.network.head.from_encoded(actions), batch.get("is_constant")
        )
        self.log(qf_mean=q_values, weight=weights)
        return {
            "qf_loss": 0.5 * (q_values - targets).square().mean(1).sum(),
            "vf_loss": expectile_loss(advantages, current["expectile"]).mean(),
            "policy_loss": -(weights * log_probs).mean(),
        }
