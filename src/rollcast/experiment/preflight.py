"""Find what would stop a trial, before a cluster starts or a file is written."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from rollcast.envs import playing
from rollcast.envs.building import probe
from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.steps import checked_reset, observation_flattener
from rollcast.errors import InputError
from rollcast.experiment.plan import Plan
from rollcast.policy.actor import Actor
from rollcast.policy.networks import ActorCritic
from rollcast.policy.policy import actor_from, read_policy
from rollcast.settings.on_policy import OnPolicySettings
from rollcast.settings.sections import keys_by_section

_MOST_ENVS_BUILT = 32


def check_all(plans: Sequence[Plan]) -> None:
    """Check each env and network that the plans hold, once."""
    distinct: dict[str, Plan] = {}
    for plan in plans:
        training = keys_by_section(type(plan.settings))["training"]
        others = {
            key: value for key, value in plan.settings.as_dict().items() if key not in training
        }
        distinct.setdefault(repr(others), plan)
    crashes = []
    checked = list(distinct.values())[:_MOST_ENVS_BUILT]
    for plan in checked:
        try:
            check(plan.settings, plan.initial_weights)
        except InputError:
            raise
        except Exception as crash:  # that of some settings only is a failed trial, not the sweep's
            crashes.append(crash)
    if len(crashes) == len(checked):
        raise crashes[0]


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
