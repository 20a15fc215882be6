"""Find what would stop a trial, before a cluster starts or a file is written."""

import contextlib
from pathlib import Path

from rollcast.envs import playing
from rollcast.envs.building import probe
from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.steps import checked_reset, observation_flattener
from rollcast.policy.actor import Actor
from rollcast.policy.networks import ActorCritic
from rollcast.policy.policy import actor_from, read_policy
from rollcast.settings.on_policy import OnPolicySettings


def check(settings: OnPolicySettings, weights_from: Path | None) -> None:
    recipe = EnvRecipe(settings.training_env())
    spec = probe(recipe, settings)
    Actor(spec, ActorCritic(spec))
    recipes = [recipe]
    if settings.evaluation_env() != recipe.settings:
        recipes.append(EnvRecipe(settings.evaluation_env()))
    for recipe in recipes:
        with contextlib.closing(recipe.make()) as env:
            playing.check_fits(spec, env)
            flatten = observation_flattener(env, recipe.name)
            flatten(checked_reset(env, None, recipe.name))
    if weights_from:
        spec.check_fits(actor_from(read_policy(weights_from)).spec)
