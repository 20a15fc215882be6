import random

import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole
from ray.rllib.policy.policy import PolicySpec

import agent_envs
from agent_envs import MARKET, Script, named
from helpers import ROOT, same_weights
from rollcast import Policy
from rollcast.algorithms import PPO, PPOConfig
from rollcast.errors import InputError, NonFiniteError
from rollcast.settings import references
from rollcast.storage.history import flatten

OVERRIDES = "algorithm_config_overrides_per_module"
QUICK = {"lr": 0.03, "num_epochs": 4, "train_batch_size_per_learner": 96, "gamma": 0.5}
GOES_ON = {"__all__": False}


def trained(algorithm, iterations):
    return [algorithm.train() for _ in range(iterations)][-1]


def learned(result):
    own = flatten({key: result.get(key, {}) for key in ("env_runners", "learners", "self_play")})
    return {key: value for key, value in own.items() if value is not None}


def assert_same_weights(first, second):
    first, second = first.get_weights(), second.get_weights()
    assert first.keys() == second.keys()
    assert all(same_weights(first[name], second[name]) for name in first)


def test_agents_with_equal_spaces_share_a_policy_and_all_learn(team):
    algorithm = team(**QUICK, info_metrics={"hit": "sum"})
    result = trained(algorithm, 6)
    runners = result["env_runners"]
    assert [*result["learners"]] == ["hand", "scout"]
    assert result["learners"]["hand"]["num_updates"] == 4 * 192 / 16  # of agents' steps
    assert runners["num_module_steps_sampled"] == {"hand": 192, "scout": 96}
    assert runners["num_agent_steps_sampled_lifetime"]["hand_1"] == 6 * 96
    by_agent, by_policy = (
        runners["agent_episode_returns_mean"],
        runners["module_episode_returns_mean"],
    )
    assert by_policy["hand"] == pytest.approx(by_agent["hand_0"] + by_agent["hand_1"])
    assert runners["episode_return_mean"] == pytest.approx(sum(by_agent.values()))
    assert runners["info"]["hit"] == pytest.approx(runners["episode_return_mean"])
    assert algorithm.evaluate()["env_runners"]["episode_return_mean"] == 9
    assert algorithm.compute_single_action(2, agent_id="scout") == 2
    assert algorithm.compute_actions({"hand_0": 1, "scout": 0}) == {"hand_0": 1, "scout": 0}


def test_rllibs_multi_agent_method(request):
    config = PPOConfig().update_from_dict(agent_envs.SMALL).environment(MultiAgentCartPole)
    config.environment(env_config={"num_agents": 3}).multi_agent(
        policies={"p0": PolicySpec(config={"lr": 0.0}), "p1": PolicySpec(), "p2": (None,) * 4},
        policy_mapping_fn=lambda agent_id, episode, **_: f"p{agent_id}",
        policies_to_train=["p0", "p1"],
        algorithm_config_overrides_per_module={"p1": PPOConfig.overrides(model={"use_gru": True})},
    )
    algorithm = config.build_algo()
    request.addfinalizer(algorithm.stop)
    before, result, after = algorithm.get_weights(), algorithm.train(), algorithm.get_weights()
    assert [same_weights(before[name], after[name]) for name in before] == [True, False, True]
    assert [*result["learners"]] == ["p0", "p1"]
    assert [bool(algorithm.get_module(name).get_initial_state()) for name in before] == [0, 1, 0]


def by_lot(agent_id, episode, **_):
    if agent_id == "scout":
        return "scout"
    return random.choice(["a", "b"]) if hash(episode.id_) % 2 else "rule"


RESUMED = {
    "everything at once": MARKET,
    "in subprocesses": MARKET | {"gym_env_vectorize_mode": "async", "num_envs_per_env_runner": 1},
    "remote": MARKET | {"num_env_runners": 2, "num_learners": 2, "evaluation_num_env_runners": 2},
    "self-play": {
        "env": "Nim",
        "env_config": {"sticks": 9, "mask_in": "info"},
        "self_play": {"snapshot_interval": 1, "pool_size": 2, "opponents": "weighted"},
        "model": agent_envs.RNN,
    },
    "lots and rules": {
        "policy_mapping_fn": f"{__file__}:by_lot",
        "policies": {"a": None, "b": None, "rule": named("Lagging"), "scout": "random"},
        "tasks": [{"env_config": {"length": 5}}, {"max_episode_steps": 2}],
    },
    "simple_spread": {"env": "mpe/simple_spread-v4", "central_critic": True},
}
SLOW = ("in subprocesses", "remote")


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in RESUMED]
)
def test_a_resumed_run_equals_an_unbroken_one(team, build, tmp_path, caplog, case):
    def go_on(algorithm):
        outcome = learned(trained(algorithm, 2)), algorithm.evaluate(), algorithm.get_weights()
        algorithm.stop()  # the cluster has no room for both
        return outcome

    unbroken = team(**RESUMED[case])
    trained(unbroken, 3)
    unbroken.save_to_path(tmp_path)
    evaluated = unbroken.evaluate()
    np.testing.assert_equal(go_on(unbroken), go_on(build(tmp_path)))
    assert "restarted" not in caplog.text
    if case == "remote":
        alone = build(tmp_path, num_env_runners=0, num_learners=0, evaluation_num_env_runners=0)
        assert alone.evaluate() == evaluated


@pytest.mark.parametrize(("has_state", "width"), [(True, 4), (False, 2 + 2 + 3 + 3)])
def test_only_the_central_critic_sees_the_state(team, has_state, width):
    algorithm = team(central_critic=True, env_config={"has_state": has_state})
    algorithm.train()
    network = algorithm.get_module("scout").network
    rows = {"vector": torch.eye(3)[[0, 0]], "global_vector": torch.eye(width)[:2]}
    distribution, values = network(rows)
    assert values[0] != values[1]
    assert torch.equal(*distribution.inputs())
    assert (
        "vf_preds" not in algorithm.compute_single_action(0, agent_id="scout", full_fetch=True)[2]
    )


def test_the_state_of_all_observations_says_who_is_absent(team):
    steps = [({"a": 2, "b": 7}, {}, GOES_ON, GOES_ON), ({"a": 3}, {}, {"__all__": True}, GOES_ON)]
    algorithm = team(
        lambda: Script({"a": 1}, steps), central_critic=True, num_envs_per_env_runner=1
    )
    (rollout,) = algorithm.env_runner.collector.collect(2, np.random.default_rng())[0].values()
    assert rollout.obs["global_vector"][:, 0].tolist() == [[1, 0, 1, 0], [2, 7, 1, 1]]


def test_a_policy_from_another_run_needs_that_run_only_to_start(team, build, tmp_path):
    old = team(model={"fcnet_hiddens": [5, 5]}, central_critic=True)
    old.train()
    source = tmp_path / "old"
    policies = {"scout": {"init_from": old.save_to_path(source)}}
    new = team(policies=policies, policies_to_train=["hand"])
    new.train()
    frozen, saved = new.get_weights()["scout"], old.get_weights()["scout"]
    assert np.array_equal(frozen["network.head.linear.weight"], saved["network.head.linear.weight"])
    new.save_to_path(tmp_path / "new")
    source.rename(tmp_path / "gone")
    resumed = build(tmp_path / "new")
    assert learned(resumed.train()) == learned(new.train())
    with pytest.raises(InputError, match="The policy `scout`: .*old"):
        PPO(new.config).train()


def test_a_single_agents_run_starts_every_policy_and_the_other_way_round(team, build, tmp_path):
    single = build(model={"fcnet_hiddens": [8]})
    several = team(MultiAgentCartPole, env_config={"num_agents": 2}, central_critic=True)
    single.train()
    several.init_from(single.save_to_path(tmp_path / "one"))
    several.train()
    single.init_from(several.save_to_path(tmp_path / "two"))
    seen = np.ones(4, np.float32)
    first, second = (a.compute_single_action(seen, full_fetch=True)[2] for a in (single, several))
    assert first["action_logp"] == second["action_logp"]


def test_a_users_own_objective(request):
    a2c = references.load(f"{ROOT}/examples/a2c.py:A2C")
    algorithm = a2c(agent_envs.SMALL | {"env": named("Signal"), "central_critic": True})
    request.addfinalizer(algorithm.stop)
    assert algorithm.train()["learners"]["scout"]["num_updates"] == 3


def test_batches_by_agent_steps_and_by_whole_episodes(team):
    runners = team(count_steps_by="agent_steps").train()["env_runners"]
    assert runners["num_env_steps_sampled"] == 12  # 4 steps in 3 envs of 3 agents pass 33
    runners = team(batch_mode="complete_episodes", env_config={"length": 7}).train()["env_runners"]
    assert (runners["num_env_steps_sampled"], runners["num_episodes"]) == (3 * 14, 6)


def test_a_policy_whose_agent_has_not_appeared_waits(team):
    steps = [({"a": 1}, {"a": 1}, {"__all__": True}, GOES_ON)]
    result = team(lambda: Script({"a": 0}, steps), policies=["a", "b"]).train()
    assert result["learners"]["b"] == {"num_updates": 0}


class Counting(RLlibCallback):
    def on_episode_end(self, *, episode, metrics_logger, env, env_index, rl_module, **_):
        assert episode.module_for("seller") in rl_module
        assert len(episode) == env.envs[env_index].unwrapped.length
        own = episode.agent_episodes["seller"].get_return()
        metrics_logger.log_value("seller", own, reduce="mean", window=100)

    def on_sample_end(self, *, samples, metrics_logger, **_):
        metrics_logger.log_value("sampled", sum(map(len, samples)), reduce="sum")


def test_callbacks_get_rllibs_episodes_and_change_nothing(team, build, tmp_path):
    plain, watched = team(**MARKET), team(**MARKET, callbacks=Counting)
    first = watched.train()["env_runners"]
    assert first["seller"] == pytest.approx(first["agent_episode_returns_mean"]["seller"])
    resumed = build(watched.save_to_path(tmp_path), callbacks=Counting)
    assert resumed.train()["env_runners"]["sampled"] == 33
    trained(plain, 2)
    assert_same_weights(plain, resumed)
    played = resumed.evaluate()["env_runners"]
    assert played["seller"] == pytest.approx(played["agent_episode_returns_mean"]["seller"])
    assert [e.is_done for e in plain.env_runner.sample(num_episodes=2)] == [True, True]


def test_a_policys_custom_encoder_needs_consent(team, tmp_path):
    own = {
        "model": {
            "custom_encoder": f"{ROOT}/examples/fourier.py:FourierEncoder",
            "fcnet_hiddens": [64, 64],
        }
    }
    path = team(**{OVERRIDES: {"scout": own}}).save_to_path(tmp_path)
    for load in (Policy.load, PPO.from_checkpoint):
        with pytest.raises(InputError, match="needs its own encoder"):
            load(path)
    assert Policy.load(path, allow_code=True).compute_single_action(1, agent_id="scout") in range(3)


def one_step(*step):
    return {"env": lambda: Script({"a": 0, "b": 0}, [step, ({"b": 1}, {"a": 1}, GOES_ON, GOES_ON)])}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"policy_mapping": {"hand_*": "p", "scuot": "q"}}, "names `scuot`.* Did you mean `scout`"),
        ({"policy_mapping": {"hand_*": "p"}}, "The agent `scout` has no policy"),
        ({"policy_mapping": {"*": "p"}}, "`hand_1` and `scout` cannot share the policy `p`"),
        ({"policy_mapping_fn": lambda agent, _: {"scout": "p"}[agent]}, "'hand_0' has no policy"),
        (
            {"policy_mapping_fn": lambda agent: agent, "policies": ["scout"]},
            "`hand_0` has no policy",
        ),
        ({"policy_mapping_fn": by_lot, "policy_mapping": {"*": "p"}}, "exclude each other"),
        ({"policies": {"hands": "random"}}, "No agent plays `hands`.* Did you mean `hand`"),
        ({"policies": {"hand": "random", "scout": "random"}}, "nothing would learn"),
        ({"policies": {"hand": "runs/old"}}, "should be `random` or a function"),
        ({"policies": {"hand": lambda: 0}}, "cannot be called with an observation"),
        ({"policies": {"hand": {"init_from": "nowhere"}}}, "The policy `hand`: .*nowhere"),
        (
            {"policies": {"hand": (None, spaces.Discrete(5), None, {})}},
            "Discrete\\(5\\), but `hand_0`",
        ),
        ({"policies_to_train": ["hnad"]}, "`policies_to_train` names `hnad`"),
        ({OVERRIDES: {"scot": {"lr": 1}}}, "names `scot`"),
        ({OVERRIDES: {"scout": {"lrr": 1}}}, "scout.lrr` is not a supported setting"),
        ({OVERRIDES: {"scout": {"num_learners": 1}}}, "num_learners` cannot differ"),
        ({OVERRIDES: {"scout": {"grayscale": True}}}, "The policy `scout`: `grayscale` has no"),
        ({"self_play": True, "policies_to_train": ["hand"]}, "needs two teams"),
        ({"self_play": {"teams": ["hand_0", "scout"]}}, "`hand_1` is in 0 of `self_play.teams`"),
        ({"frame_skip": 2}, "`frame_skip` is for envs with one agent"),
        ({"curiosity": {"weight": 1}}, "`curiosity` is for envs with one agent"),
        ({"env": "CartPole-v1", "central_critic": True}, "`central_critic` needs several agents"),
        ({"env": "mpe/simple_sprad-v4"}, "Did you mean `mpe/simple_spread-v4`"),
        ({"env": "mpe/simple_spread-v4", "env_config": {"M": 2}}, "takes no `env_config.M`"),
    ],
)
def test_what_cannot_work_is_refused_before_training(team, changes, message):
    with pytest.raises(InputError, match=message):
        team(**changes)


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (
            ({"c": 0}, {}, GOES_ON, GOES_ON),
            InputError,
            "'c', which is not in its `possible_agents`",
        ),
        (({"a": 0}, {"a": np.nan}, GOES_ON, GOES_ON), NonFiniteError, "gave `a` a NaN"),
        (({"b": np.inf}, {}, GOES_ON, GOES_ON), NonFiniteError, "observation \\(agent `b`"),
        (({"a": 0}, {"a": [1, 2]}, GOES_ON, GOES_ON), InputError, "one number as its reward"),
        (({"b": 0}, {}, GOES_ON | {"a": True}, GOES_ON), InputError, "after it had left"),
        (({"a": 0}, {}, GOES_ON), InputError, "should return five dicts"),
    ],
)
def test_a_faulty_step_is_named(team, step, error, message):
    with pytest.raises(error, match=message):
        team(**one_step(*step)).train()


@pytest.mark.parametrize(
    "env",
    [
        "mpe2.simple_adversary_v3:parallel_env",
        "mpe2.simple_adversary_v3",
        "mpe2.simple_adversary_v3:env",
    ],
)
def test_pettingzoos_envs_by_their_modules(team, env):
    assert team(env).get_policy("adversary").agents == {
        "adversary_0": "adversary",
        "agent_0": "agent",
        "agent_1": "agent",
    }


def test_the_mask_of_an_agent_that_acts_only_later_is_found(team):
    class Unlike(agent_envs.Nim):
        def observation_space(self, agent):
            return spaces.Box(0, 9 + len(agent), (1,))

    algorithm = team(lambda: Unlike(mask_in="info"))
    assert algorithm.train()["env_runners"]["num_episodes"]  # an illegal move would raise
