"""`collect` records how likely each action was, and nothing where it cannot know."""

import functools
import random
import secrets

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from gymnasium import spaces

import agent_envs
from helpers import ENVS, network_for
from rollcast.api.policies import collect
from rollcast.policy.actor import Actor
from rollcast.policy.actor_critic import ActorCriticPolicy

SHARED, PYTHONS, CHOICES = np.random.default_rng(0), random.Random(0), spaces.Discrete(2)
TABLE = {n: n % 2 for n in range(50)}


@pytest.fixture
def recorded(tmp_path):
    def recorded(policy, env="CartPole-v1", episodes=2, **options):
        out = tmp_path / f"{len(list(tmp_path.iterdir()))}.parquet"
        collect(policy, out, episodes, seed=0, env=env, **options)
        return pq.read_table(out).to_pydict()

    return recorded


def lean(observation):
    return TABLE[int(np.sign(observation[2]) > 0)]


class Alternating:
    def __init__(self):
        self.last = 0

    def __call__(self, observation):
        self.last = 1 - self.last
        return self.last


class Moody:
    def __init__(self):
        self.choice = np.random.randint(2)

    def __call__(self, observation):
        return self.choice


class OwnGenerator(Alternating):
    def __init__(self):
        self.rng = np.random.default_rng()

    def __call__(self, observation):
        return self.rng.integers(2)


def toss(rng=SHARED):
    return int(rng.random() < 0.5)


def test_a_rule_with_random_actions(recorded):
    rows = recorded(lean, random_actions=0.4)
    pairs = zip(rows["obs"], rows["action"], strict=True)
    expected = [0.8 if lean(obs) == action else 0.2 for obs, action in pairs]
    assert rows["action_prob"] == pytest.approx(expected)
    assert len(set(expected)) == 2
    assert set(recorded(Alternating)["action_prob"]) == {1}


@pytest.mark.parametrize(
    "function",
    [
        lambda _: np.random.randint(2),
        lambda _: random.choice([0, 1]),
        lambda _: SHARED.integers(2),
        lambda _: PYTHONS.randrange(2),
        lambda _: toss(),
        lambda _: np.random.default_rng().integers(2),
        lambda _: CHOICES.sample(),
        lambda _: secrets.choice([0, 1]),
        lambda _: int(torch.rand(1) < 0.5),
        functools.partial(lambda rng, _: toss(rng), np.random.RandomState(0)),
        Moody,
        OwnGenerator,
    ],
)
def test_a_function_that_draws_has_no_known_probability(function, recorded, caplog):
    assert set(recorded(function, random_actions=0.1)["action_prob"]) == {None}
    assert caplog.text.count("may draw random numbers") == 1


@pytest.mark.parametrize("source", ["info", "observation", "method"])
def test_random_actions_are_among_the_legal_ones(source, recorded):
    rows = recorded("random", f"{ENVS}:Locks", env_config={"source": source}, random_actions=0.5)
    assert set(rows["action_prob"]) == {0.25}  # two of three, and two of four


def test_a_rule_with_real_actions_has_a_density_only_where_it_was_replaced(recorded):
    rows = recorded(lambda _: 0.5, "Pendulum-v1", 1, random_actions=0.2)
    assert rows["action_prob"] == [None if each == [0.5] else 0.05 for each in rows["action"]]
    assert 0.05 in rows["action_prob"]


def test_a_policy_that_explores(recorded, tmp_path):
    import minari

    spec, network = network_for(spaces.Box(-np.inf, np.inf, (4,)), CHOICES)
    network.head.linear.weight.data *= 1000

    def policy():
        return ActorCriticPolicy(Actor(spec, network), np.random.default_rng(0))

    rows = recorded(policy(), episodes=1, explore=True, random_actions=0.2)
    own = network.distribution(torch.tensor(rows["obs"])).log_prob(torch.tensor(rows["action"]))
    assert own.exp().std() > 0.02
    np.testing.assert_allclose(rows["action_prob"], 0.8 * own.exp().detach() + 0.1, rtol=1e-5)
    collect(policy(), tmp_path / "m-v0", 1, 0, True, 0.2, env="CartPole-v1")
    infos = minari.MinariDataset(tmp_path / "m-v0/data")[0].infos
    np.testing.assert_array_equal(infos["action_prob"], [np.nan, *rows["action_prob"]])


def test_each_agent_has_its_own_mask(recorded):
    rows = recorded(agent_envs.one_stick, agent_envs.named("Nim"), 4, random_actions=0.5)
    for obs, action, found in zip(rows["obs"], rows["action"], rows["action_prob"], strict=True):
        assert found == pytest.approx(0.5 * (action == 0) + 0.5 / sum(obs["action_mask"]))
