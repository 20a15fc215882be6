"""An off-policy algorithm of your own: TD3 (Fujimoto et al. 2018). See `examples/td3.yaml`."""

import torch

from rollcast.algorithms import (
    OffPolicyAlgorithm,
    OffPolicyObjective,
    OffPolicySettings,
    QNetworks,
    Schedule,
)


class TD3Settings(OffPolicySettings):
    lr: Schedule = 1e-3
    policy_delay: int = 2
    target_noise: float = 0.2
    target_noise_clip: float = 0.5


class TD3Objective(OffPolicyObjective):
    """It trains only the policy's mean, so `model.log_std_init` sets the noise that explores."""

    def __init__(self, network, settings):
        super().__init__(network, settings)
        self.critics = QNetworks(network.spec)
        self.target_critics = self.add_target_network(self.critics)
        self.target_policy = self.add_target_network(network)
        self.add_optimizer("critic_loss", self.critics, self.current["lr"])
        self.add_optimizer("actor_loss", network, self.current["lr"], settings.policy_delay)

    def loss(self, batch):
        obs, next_obs = batch["obs"], batch["next_obs"]
        with torch.no_grad():
            limit = self.current["target_noise_clip"]
            noise = (self.current["target_noise"] * batch["next_noise"]).clamp(-limit, limit)
            next_actions = self.target_policy.distribution(next_obs).mean.tanh() + noise
            next_values = self.target_critics(next_obs, next_actions.clamp(-1, 1)).amin(0)
            targets = batch["rewards"] + batch["discounts"] * next_values
        errors = self.critics(obs, batch["actions"]) - targets
        self.set_td_errors(errors[0])
        terms = {"critic_loss": (batch["weights"] * errors.square()).mean()}
        if self.is_due("actor_loss"):
            actions = self.network.distribution(obs).mean.tanh()
            terms["actor_loss"] = -self.critics(obs, actions)[0].mean()
        return terms


class TD3(OffPolicyAlgorithm):
    objective_class = TD3Objective
    settings_class = TD3Settings
