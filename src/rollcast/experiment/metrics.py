"""The names of a trial's metrics, as its history has them."""

from typing import TYPE_CHECKING

from rollcast.algorithms.dt.settings import DTSettings
from rollcast.algorithms.dynamics.settings import ForwardDynamicsSettings
from rollcast.algorithms.on_policy.settings import PPOSettings
from rollcast.errors import InputError, suggestion
from rollcast.settings.sections import EnvironmentSettings

if TYPE_CHECKING:
    from rollcast.experiment.trial_spec import TrialSpec

ENV_STEPS = "num_env_steps_sampled_lifetime"
UPDATES = "num_updates_lifetime"
CLOCKS = {"env_steps": ENV_STEPS, "updates": UPDATES}
HELD_OUT_LOSS = "held_out_loss"
ONE_STEP_ERROR = "one_step_mse"
MODEL_ERRORS = (ONE_STEP_ERROR, "k_step_mse")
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
    **CLOCKS,
    "iterations": ITERATION,
    "time_s": TIME,
    "training_return": TRAINING_RETURN,
}


def _of_episodes(env: EnvironmentSettings) -> list[str]:
    infos = [f"info/{key}" for key in env.info_metrics]
    means = ["episode_return_mean", "episode_len_mean", *infos]
    tasks = [f"tasks/{name}/{key}" for name in env.task_names for key in means]
    return [*_EPISODES, *(f"env_runners/{key}" for key in infos + tasks)]


def rankable(plan: "TrialSpec") -> list[str]:
    """The metrics that a trial of this plan is known to report."""
    settings = plan.settings
    evaluated = _of_episodes(settings.evaluation_env()) if settings.evaluates else []
    own = [f"evaluation/{key}" for key in evaluated]
    learner = ["total_loss", "gradients_default_optimizer_global_norm"]
    if isinstance(settings, DTSettings):
        own += [HELD_OUT_LOSS] if settings.held_out_fraction else []
        learner += ["actions_loss"] if settings.loss_coef_actions else []
    elif isinstance(settings, ForwardDynamicsSettings):
        own += MODEL_ERRORS
        learner += ["obs_loss", "action_loss", "reward_loss"]
    else:
        own += _of_episodes(settings)
        learner += ["vf_explained_var"]
    if isinstance(settings, PPOSettings):
        learner += ["policy_loss", "vf_loss", "entropy", "mean_kl_loss"]
        learner += [] if settings.clip_param is None else ["clip_fraction"]
    return [*own, *CLOCKS.values(), ITERATION, TIME, *(LEARNER + key for key in learner)]


def key_of(metric: str, plan: "TrialSpec") -> str:
    """The history's key for `metric`. A key's last part will do, and evaluation comes first."""
    keys = rankable(plan)
    names = {key.rpartition("/")[2]: key for key in reversed(keys)} | {key: key for key in keys}
    names |= {name: key for name, key in _SHORT_NAMES.items() if key in keys}
    if "episode_return_mean" in names:
        names["episode_return"] = names["episode_return_mean"]
    if metric in names:
        return names[metric]
    if metric.startswith("learners/") and (plan.experiment.run != "PPO" or "/curiosity/" in metric):
        return metric  # what a user's loss logs, and a dataset's policy ids, show once it runs
    hint = suggestion(metric, names)
    if metric.removeprefix("evaluation/") in names:
        hint = " It needs `config.evaluation_interval`."
    if metric == HELD_OUT_LOSS:
        hint = " It needs DT, with a `config.held_out_fraction` above 0."
    raise InputError(f"`sweep.metric`: trials report no `{metric}`.{hint}")
