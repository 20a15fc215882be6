"""Evaluate a saved policy in the env that it was evaluated in during training."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.envs import playing
from rollcast.envs.recipe import EnvRecipe
from rollcast.errors import InputError
from rollcast.policy.policy import Policy, actor_from, read_policy
from rollcast.settings.on_policy import OnPolicySettings
from rollcast.settings.sections import EnvironmentSettings, EvaluationSettings
from rollcast.storage import trees
from rollcast.storage.runs import find_policy


def evaluate(path: Path, episodes: int | None, seed: int, render: bool) -> dict[str, Any]:
    folder = find_policy(path)
    document = read_policy(folder)
    policy = Policy(actor_from(document), np.random.default_rng(seed))
    saved = document["trained_with"]["settings"]
    wanted = {key: saved[key] for key in EnvironmentSettings.names() + EvaluationSettings.names()}
    if trees.holds_unsaved(wanted):
        raise InputError(
            "This policy's env was configured with a Python object, which is not stored. "
            "Evaluate it from Python, with `Policy.load`."
        )
    settings = OnPolicySettings.parse(wanted)
    recipe = EnvRecipe(settings.evaluation_env())
    count, limit = episodes or settings.evaluation_duration, recipe.settings.max_episode_steps
    with contextlib.closing(recipe.make(render=render)) as env:
        playing.check_fits(policy, env)
        played = playing.play(policy, env, recipe.name, count, seed, limit)
    return {
        "policy": str(folder),
        "env": recipe.name,
        "seed": seed,
        "episodes": count,
        "return_mean": float(np.mean(played.returns)),
        "return_std": float(np.std(played.returns)),
        "returns": played.returns,
        "lengths": played.lengths,
    }
