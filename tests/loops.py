"""Collecting and learning in this process, with no algorithm around them."""

import numpy as np

from helpers import settings
from rollcast.envs.building import make_vector_env, probe
from rollcast.envs.recipe import EnvRecipe
from rollcast.learning.collector import Collector
from rollcast.learning.peers import Peers
from rollcast.learning.ppo import PPOObjective
from rollcast.learning.updater import Updater
from rollcast.policy.actor import Actor
from rollcast.policy.networks import ActorCritic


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
    return Updater(objective, Peers()), source.collect(steps, rng())[0]


class Recording(PPOObjective):
    def loss(self, batch):
        self.batches = [*getattr(self, "batches", []), batch]
        return super().loss(batch)
