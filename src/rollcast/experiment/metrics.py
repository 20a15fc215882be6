"""The names of a trial's metrics, as its history has them."""

from typing import TYPE_CHECKING

from rollcast.errors import InputError, suggestion
from rollcast.settings.on_policy import PPOSettings

if TYPE_CHECKING:
    from rollcast.experiment.plan import Plan

ENV_STEPS = "num_env_steps_sampled_lifetime"
ITERATION = "training_iteration"
TIME = "time_total_s"
TRAINING_RETURN = "env_runners/episode_return_mean"
EVALUATION_RETURN = f"evaluation/{TRAINING_RETURN}"
LEARNER = "learners/default_policy/"

_EPISODES = [
    *(f"env_runners/episode_return_{name}" for name in ("mean", "median", "min", "max")),
    "env_runners/episode_len_mean",
]
_SHORT_NAMES = {
    "env_steps": ENV_STEPS,
    "iterations": ITERATION,
    "time_s": TIME,
    "updates": "num_updates_lifetime",
    "training_return": TRAINING_RETURN,
}


def rankable(plan: "Plan") -> list[str]:
    """The metrics that a trial of this plan is known to report."""
    settings = plan.settings
    learner = ["total_loss", "vf_explained_var", "gradients_default_optimizer_global_norm"]
    if isinstance(settings, PPOSettings):
        learner += ["policy_loss", "vf_loss", "entropy", "mean_kl_loss", "clip_fraction"]
    evaluation = [f"evaluation/{key}" for key in _EPISODES] if settings.evaluation_interval else []
    return [*evaluation, *_EPISODES, *_SHORT_NAMES.values(), *(LEARNER + key for key in learner)]


def key_of(metric: str, plan: "Plan") -> str:
    """The history's key for `metric`. A key's last part will do, and evaluation comes first."""
    keys = rankable(plan)
    names = {key.rpartition("/")[2]: key for key in reversed(keys)} | {key: key for key in keys}
    names |= _SHORT_NAMES | {"episode_return": names["episode_return_mean"]}
    if metric in names:
        return names[metric]
    if metric.startswith(LEARNER) and plan.experiment.run != "PPO":
        return metric  # what a user's loss logs is only known once it runs
    hint = suggestion(metric, names)
    if metric.removeprefix("evaluation/") in names:
        hint = " It needs `config.evaluation_interval`."
    raise InputError(f"`sweep.metric`: trials report no `{metric}`.{hint}")
