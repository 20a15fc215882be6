"""Collecting and learning in this process, with no algorithm around them."""

import weakref
from typing import ClassVar

import numpy as np

from helpers import settings
from rollcast.algorithms.on_policy.trainer import OnPolicyTrainer
from rollcast.algorithms.ppo.objective import PPOObjective
from rollcast.collect.collector import Collector
from rollcast.envs.factory import make_vector_env, probe
from rollcast.envs.recipe import EnvRecipe
from rollcast.nn.actor_critic import ActorCritic
from rollcast.optim.collectives import Collectives
from rollcast.policy.actor import Actor


def rng():
    return np.random.default_rng(0)


def collector(**changes):
    given = settings(**changes)
    recipe = EnvRecipe(given.training_env())
    spec = probe(recipe, given)
    envs = make_vector_env(recipe, given, spec, 0)
    result = Collector(envs, Actor(spec, ActorCritic(spec)), given, recipe.name, 0)
    result.start(seed=0, iteration=0)
    return result


def learning(objective_class=PPOObjective, device="cpu", steps=32, **changes):
    source = collector(**changes)
    objective = objective_class(ActorCritic(source.actor.spec).to(device), settings(**changes))
    return OnPolicyTrainer(objective, Collectives()), source.collect(steps, rng())[0]


class Recording(PPOObjective):
    # As attributes, graphs would be refused as unsaveable.
    _batches: ClassVar = weakref.WeakKeyDictionary()

    @property
    def batches(self):
        return self._batches.setdefault(self, [])

    def loss(self, batch):
        self.batches.append(batch)
        return super().loss(batch)
