"""What shared code knows about PPO."""

from rollcast import metrics
from rollcast.algorithms.on_policy.description import OnPolicyDescription
from rollcast.algorithms.ppo.settings import PPOSettings


class PPODescription(OnPolicyDescription):
    def metric_keys(self, settings: PPOSettings) -> list[str]:
        names = ["policy_loss", "vf_loss", "entropy", "mean_kl_loss"]
        if settings.clip_param is not None:
            names.append("clip_fraction")
        return [*super().metric_keys(settings), *(metrics.LEARNER + name for name in names)]

    def may_report(self, key: str) -> bool:
        return key.startswith("learners/curiosity/")


DESCRIPTION = PPODescription(
    name="PPO",
    settings_class=PPOSettings,
    algorithm_class="rollcast.algorithms.ppo.algorithm:PPO",
    objective_class="rollcast.algorithms.ppo.objective:PPOObjective",
    rllib_translation="rollcast.algorithms.ppo.rllib_files:PPOTranslation",
)
