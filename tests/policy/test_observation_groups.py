"""The critic's keys reach the critic, and nothing that acts needs them."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import simulators as sims
from helpers import LSTM
from replaying import trainer_of
from rollcast import InputError
from rollcast.policy.onnx.export import export
from simulators import TINY

BOX = spaces.Box(-9, 9, (2,))
GROUPS = {"actor": ["a", "c"], "critic": ["b", "c", "map"]}
CNN = {"conv_filters": [[2, 3, 2]], "conv_features": 4, "fcnet_hiddens": [8]}


class Parts(gym.Env):
    """The actor's keys are not neighbours in the flattened observation."""

    action_space = sims.MOVES

    def __init__(self, without=()):
        parts = {"a": BOX, "b": BOX, "c": spaces.Discrete(3), "unused": BOX}
        parts["map"] = spaces.Box(0, 255, (8, 8, 1), np.uint8)
        self.observation_space = spaces.Dict({k: v for k, v in parts.items() if k not in without})

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed or 0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, True, False, {}


def keys_that_move(function, frames=1):
    """Return the keys that a function of a network's inputs depends on."""
    columns = np.array([*"aabbccc"] * frames)
    image = torch.zeros(1, 8, 8, frames, dtype=torch.uint8)
    inputs = {"vector": torch.zeros(1, len(columns)), "image_0": image}
    changes = {key: {"vector": torch.tensor(columns == key).float()[None]} for key in "abc"}
    changes["map"] = {"image_0": image + 255}
    return [k for k, own in changes.items() if not function(inputs | own).equal(function(inputs))]


def test_ppos_actor_and_critic_each_read_their_own_keys(build):
    algorithm = build(**TINY | {"model": CNN}, env=Parts, observation_groups=GROUPS, frame_stack=2)
    algorithm.train()
    network = algorithm.get_policy().actor.network
    assert keys_that_move(lambda obs: network.act(obs)[0], 2) == GROUPS["actor"]
    assert keys_that_move(network.values, 2) == GROUPS["critic"]


@pytest.mark.parametrize("critic", [["b"], GROUPS["critic"]])
def test_sacs_q_networks_read_the_critics_keys(small, critic):
    groups = {"actor": ["a", "c", "map"], "critic": critic}
    algorithm = small("SAC", env=Parts, observation_groups=groups, model=CNN)
    algorithm.train()
    critics = trainer_of(algorithm).objective.critics
    assert keys_that_move(lambda obs: critics(obs, torch.zeros(1, 1))) == critic


@pytest.mark.parametrize("model", [CNN, CNN | LSTM])
def test_a_policy_and_evaluation_need_only_the_actors_keys(build, model):
    without = {"env_config": {"without": ["b", "map", "unused"]}}
    changes = {"model": model, "normalize_observations": True, "evaluation_config": without}
    algorithm = build(**TINY | changes, env=Parts, observation_groups=GROUPS, evaluation_interval=1)
    assert algorithm.train()["evaluation"]["env_runners"]["episode_return_mean"] == 1
    policy, whole = algorithm.get_policy(), Parts().reset()[0]
    assert list(policy.observation_space) == GROUPS["actor"]
    in_training = policy.actor.step(
        {key: part[None] for key, part in policy.actor.read(whole).items()},
        *(policy.actor.initial_state(1), np.zeros(1)),
    )
    for seen in (whole, whole | {"b": None}, {"a": whole["a"], "c": whole["c"]}):
        action, _, extra = policy.compute_single_action(seen, full_fetch=True)
        assert action == in_training.env_actions[0] != 0
        assert "vf_preds" not in extra
    with pytest.raises(InputError, match=r"a dict with the keys \['a', 'c'\]"):
        policy.compute_single_action({"a": whole["a"]})


@pytest.mark.slow
def test_onnx_takes_only_the_actors_keys(build, tmp_path):
    changes = {"model": CNN | LSTM, "normalize_observations": True, "frame_stack": 2}
    algorithm = build(**TINY | changes, env=Parts, observation_groups=GROUPS)
    algorithm.train()
    inputs = export(algorithm.get_policy(), tmp_path / "policy.onnx")["inputs"]
    assert [name for name in inputs if "observation" in name] == ["observation.a", "observation.c"]


def test_a_simulators_critic_key_is_kept_from_the_actor_unless_asked_for(build, small, caplog):
    policy = build(**TINY, env=sims.Isaac).get_policy()
    assert policy.actor.spec.observation_groups == {
        "actor": ["policy"],
        "critic": ["critic", "policy"],
    }
    assert "The actor does not see `critic`" in caplog.text
    both = build(**TINY, env=sims.Isaac, observation_groups={"actor": ["policy", "critic"]})
    assert list(both.get_policy().observation_space) == ["critic", "policy"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observation_groups": {"actor": ["unsued"]}}, "Did you mean `unused`"),
        ({"env": "CartPole-v1"}, "needs a Dict"),
        ({"model": CNN | {"vf_share_layers": True}}, "`model.vf_share_layers` needs"),
    ],
)
def test_groups_that_cannot_act_are_refused(build, changes, message):
    with pytest.raises(InputError, match=message):
        build(**TINY | {"env": Parts, "observation_groups": GROUPS} | changes)


def test_dqn_and_several_agents_refuse_a_critics_group(small, team):
    class Choosing(Parts):
        action_space = spaces.Discrete(2)

    with pytest.raises(InputError, match="has no effect in DQN"):
        small("DQN", env=Choosing, observation_groups=GROUPS)
    with pytest.raises(InputError, match="`central_critic`"):
        team(observation_groups=GROUPS)
