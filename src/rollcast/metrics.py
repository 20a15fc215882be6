"""The keys of the metrics that algorithms share, as a trial's history has them."""

from collections.abc import Mapping
from typing import Any

from rollcast.settings.sections import EnvironmentSettings

ENV_STEPS = "num_env_steps_sampled_lifetime"
UPDATES = "num_updates_lifetime"
CLOCKS = {"env_steps": ENV_STEPS, "updates": UPDATES}
ITERATION = "training_iteration"
TIME = "time_total_s"
TRAINING_RETURN = "env_runners/episode_return_mean"
ENV_RUNNERS = "env_runners/"
EVALUATION_RETURN = f"evaluation/{TRAINING_RETURN}"
TRAINING_INFO = "env_runners/info/"
EVALUATION_INFO = f"evaluation/{TRAINING_INFO}"
HELD_OUT_LOSS = "held_out_loss"
# Without an env, an evaluation estimates the return from the logs, and has these keys.
ESTIMATE = "estimated_return"
ESTIMATE_ENDS = (f"{ESTIMATE}_low", f"{ESTIMATE}_high")  # of its 95% interval
ESTIMATE_KEYS = (ESTIMATE, *ESTIMATE_ENDS, "unseen_share", "data_return_mean", "why_no_estimate")
ESTIMATED_RETURN = f"evaluation/{ESTIMATE}"
LEARNER = "learners/default_policy/"
# With several agents, these hold a value for each agent or policy under `env_runners`.
AGENT_RETURNS, POLICY_RETURNS = "agent_episode_returns_mean", "module_episode_returns_mean"
AGENT_STEPS = "agent_steps"
MATCH_RATES = ("win_rate", "draw_rate", "loss_rate")
SELF_PLAY = "self_play"
ELO = f"{SELF_PLAY}/elo"


def schedule_key(setting: str) -> str:
    """The learner's metric for the present value of a schedule."""
    return "default_optimizer_learning_rate" if setting == "lr" else f"curr_{setting}"


def episode_keys(env: EnvironmentSettings) -> list[str]:
    """The keys of the metrics that summarise episodes of this env."""
    spread = [f"episode_return_{name}" for name in ("median", "min", "max")]
    means = ["episode_return_mean", "episode_len_mean"]
    means += [f"info/{key}" for key in env.info_reductions]
    by_task = [f"tasks/{name}/{key}" for name in env.task_names for key in means]
    return [f"env_runners/{key}" for key in means + spread + by_task]


def info_in(row: dict[str, Any]) -> dict[str, float | None]:
    """The `info_metrics` in a row of a history, by name: evaluation's, or else training's."""
    found: dict[str, float | None] = {}
    for prefix in (TRAINING_INFO, EVALUATION_INFO):
        found |= {key.removeprefix(prefix): row[key] for key in row if key.startswith(prefix)}
    return found


def estimate_in(row: Mapping[str, Any]) -> dict[str, Any]:
    """The estimate in a row of a history, by `ESTIMATE_KEYS`. It is empty if none was tried."""
    keys = ESTIMATE_KEYS if ESTIMATED_RETURN in row else ()
    return {key: row.get(f"evaluation/{key}") for key in keys}


def is_by_agent(key: str) -> bool:
    """Whether it is a metric of one agent or policy, whose ids are known only from the env."""
    return key.split("/")[-2:-1] in ([AGENT_RETURNS], [POLICY_RETURNS], [AGENT_STEPS])
