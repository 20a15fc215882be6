"""What `evaluate` and `collect` are asked to play, and how they describe what was played."""

from typing import Any

import numpy as np
from pydantic import Field

from rollcast.envs.outcomes import EpisodeResults
from rollcast.envs.recipe import EnvRecipe
from rollcast.errors import InputError
from rollcast.settings.base import Count, Items, PositiveInt, Settings
from rollcast.settings.info_metrics import InfoMetrics
from rollcast.settings.multi_agent import Pattern


class PlayOptions(Settings):
    """The arguments that `evaluate` and `collect` share. `rollcast.evaluate` describes them."""

    env: Any = None
    env_config: dict[Any, Any] = Field(default_factory=dict)  # a tuple is a path of nested keys
    info_metrics: InfoMetrics = Field(default_factory=list)
    episodes: PositiveInt | None = None
    seed: Count = 0
    target_return: Any = None
    policy_id: str | None = None
    allow_code: bool = False
    opponent: Any = None
    agents: Items[Pattern] = Field(default_factory=list)
    explore: bool = False


def acting_of(explore: bool, random_actions: float) -> str:
    """Say how actions are chosen. `random_actions` is the chance of a random one at a step."""
    if not 0 <= random_actions <= 1:
        raise InputError(f"--random-actions should be from 0 to 1, not {random_actions}.")
    acting = "sampling" if explore else "greedy"
    return acting + (f", {random_actions:.0%} random actions" if random_actions else "")


def describe(
    policy: str, recipe: EnvRecipe, seed: int, target_return: float | None, played: EpisodeResults
) -> dict[str, Any]:
    tasks = {name: played.of_task(name) for name in recipe.settings.task_names}
    return {
        "policy": policy,
        "env": recipe.name,
        "seed": seed,
        "target_return": target_return,
        "episodes": len(played.returns),
        "return_mean": float(np.mean(played.returns)),
        "return_std": float(np.std(played.returns)),
        "returns": played.returns,
        "lengths": played.lengths,
        "info": played.means().get("info", {}),
        "tasks": {
            name: {
                "episodes": len(own.returns),
                "return_mean": float(np.mean(own.returns)),
                "info": own.means().get("info", {}),
            }
            for name, own in tasks.items()
            if own.returns
        },
    }
