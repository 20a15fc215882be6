"""An algorithm of your own: advantage actor-critic. See `examples/a2c.yaml`."""

from rollcast.algorithms import Objective, OnPolicyAlgorithm, OnPolicySettings, Schedule


class A2CSettings(OnPolicySettings):
    entropy_coeff: Schedule = 0.0
    vf_loss_coeff: float = 0.5


class A2CObjective(Objective):
    def loss(self, batch):
        distribution, values = self.network(batch["obs"])
        gain = distribution.log_prob(batch["actions"]) * batch["advantages"]
        error = (values - batch["value_targets"]).square()
        entropy = distribution.entropy()
        self.log(entropy=entropy)
        return {
            "policy_loss": -gain.mean(),
            "value_loss": self.current["vf_loss_coeff"] * error.mean(),
            "entropy_loss": -self.current["entropy_coeff"] * entropy.mean(),
        }


class A2C(OnPolicyAlgorithm):
    objective_class = A2CObjective
    settings_class = A2CSettings
