"""A batched simulator trains as it is, whichever library's conventions it follows."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import simulators as sims
from fake_gpu import FakeGpu
from helpers import LSTM, same_weights, weights_of
from replaying import all_transitions, trainer_of
from rollcast import InputError, TensorEnv
from rollcast.algorithms.ppo.description import DESCRIPTION
from rollcast.engine.driver import Driver
from rollcast.engine.workers import Workers
from simulators import TINY

SAME, NEXT = {"mode": "SameStep"}, {"mode": "NextStep"}
gym.register("OnlyBatched-v0", vector_entry_point=sims.SavingVector, kwargs=NEXT)
KINDS = {
    "same step": (sims.Vector, SAME, True),
    "next step": (sims.Vector, NEXT, True),
    "NumPy, same step": (sims.synced, SAME, True),
    "NumPy, next step": (sims.synced, NEXT, True),
    "keyword arguments": (sims.unsigned, {}, True),
    "no num_envs": (sims.four_envs, {}, True),
    "id": ("OnlyBatched-v0", {}, True),
    "ManiSkill": (sims.ManiSkill, {}, True),
    "rsl_rl": (sims.Rsl, {}, False),
    "Isaac Lab": (sims.Isaac, {}, False),
    "mjlab": (sims.Mjlab, {}, False),
}


def rollout_of(env, **changes):
    driver = Driver(DESCRIPTION, DESCRIPTION.settings_class.parse(TINY | {"env": env} | changes))
    driver.start(Workers())
    try:
        return driver.runners.group[0].collector.collect(12)[0]
    finally:
        driver.stop()


@pytest.mark.parametrize("kind", KINDS)
def test_returns_lengths_and_info_are_the_envs_own(build, kind):
    env, config, _ = KINDS[kind]
    evaluated = {
        "evaluation_interval": 1,
        "evaluation_duration": 6,
        "info_metrics": {"cost": "sum"},
    }
    result = build(**TINY, **evaluated, env=env, env_config=config).train()
    for own in (result["env_runners"], result["evaluation"]["env_runners"]):
        assert (own["episode_return_min"], own["episode_return_max"]) == (5, 5)
        assert (own["episode_len_mean"], own["info"]["cost"]) == (5, 10)


@pytest.mark.parametrize("kind", KINDS)
def test_a_time_out_is_bootstrapped_from_the_last_observation_that_there_is(kind):
    env, config, has_last = KINDS[kind]
    rollout = rollout_of(env, env_config=config)
    columns, ages = rollout.columns, rollout.obs["vector"][..., -2]
    assert ages[columns["valid"]].view(-1, 4)[:7, 0].tolist() == [0, 1, 2, 3, 4, 0, 1]
    assert columns["truncateds"].sum() == 8
    assert not columns["terminateds"].any()
    last = rollout.tail_obs["vector"][columns["tail"][columns["truncateds"]], -2]
    assert last.tolist() == [5 if has_last else 4] * 8


def test_rsl_rls_other_endings_are_terminations():
    columns = rollout_of(sims.Rsl, env_config={"times_out": False}).columns
    assert (columns["terminateds"].sum(), columns["truncateds"].sum()) == (8, 0)


@pytest.mark.parametrize(
    ("env", "config", "message"),
    [
        (sims.Vector, {"declares": None}, "does not say when it resets.*autoreset_mode"),
        (sims.Vector, {"declares": "Disabled"}, "has the reset mode"),
        (sims.Vector, {"declares": "NextStep"}, "gives `info..final_obs.*SAME_STEP"),
        (sims.Vector, {"declares": "NextStep", "final": False}, "no step between.*SAME_STEP"),
        (sims.Vector, {"declares": "SameStep", **NEXT}, "on a reset.*NEXT_STEP"),
        (sims.NeverResets, {}, "does not reset"),
    ],
)
def test_a_missing_or_wrong_reset_mode_is_refused(build, env, config, message):
    with pytest.raises(InputError, match=message):
        build(**TINY | {"train_batch_size_per_learner": 128}, env=env, env_config=config).train()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"frame_skip": 2}, "`frame_skip` needs separate envs"),
        ({"noop_max": 2}, "`noop_max` needs separate envs"),
        ({"render_observations": True}, "`render_observations` needs separate envs"),
        ({"tasks": [{"name": "a"}, {"name": "b"}]}, "`tasks` needs separate envs"),
        ({"batch_mode": "complete_episodes"}, "complete_episodes` needs separate envs"),
        ({"gym_env_vectorize_mode": "async"}, "cannot be async"),
        ({"max_episode_steps": 3}, "takes no argument `max_episode_steps`"),
        ({"wrappers": ["NormalizeObservation"]}, "cannot go around this simulator"),
        ({"env": sims.four_envs, "num_envs_per_env_runner": 2}, "has 4 envs.*Set that to 4"),
    ],
)
def test_a_setting_that_cannot_act_is_refused(build, changes, message):
    with pytest.raises(InputError, match=message):
        build(**TINY | {"env": sims.Vector} | changes)


def test_the_time_limit_and_vector_wrappers_reach_the_simulator(build):
    def limited(num_envs, max_episode_steps):
        return sims.Vector(num_envs, length=max_episode_steps)

    wrappers = [{"name": "TransformReward", "kwargs": {"func": torch.neg}}]
    algorithm = build(**TINY, env=limited, max_episode_steps=3, wrappers=wrappers)
    assert algorithm.train()["env_runners"]["episode_return_mean"] == -3
    assert algorithm.evaluate()["env_runners"]["episode_return_mean"] == -3


def test_a_single_env_stays_one_although_its_function_takes_num_envs(build):
    result = build(**TINY, env=lambda num_envs=1: sims.Single(), frame_skip=2).train()
    assert result["env_runners"]["episode_len_mean"] == 3


def test_a_function_or_an_id_can_make_a_tensor_env(build):
    class Counter(TensorEnv):
        observation_space, action_space = sims.MOVES, sims.MOVES

        def reset(self, random):
            return random.uniform(1)

        def step(self, state, actions, random):
            return state, torch.ones_like(state), torch.zeros_like(state)

    gym.register("TensorCounter-v0", Counter, max_episode_steps=3)
    for changes in (
        {"env": "TensorCounter-v0"},
        {"env": lambda device: Counter(), "max_episode_steps": 3},
    ):
        algorithm = build(**TINY, **changes)
        assert algorithm.train()["env_runners"]["episode_return_mean"] == 3
        assert algorithm.env_runner.collector.envs.kind == "tensor"


@pytest.mark.parametrize(
    ("source", "mode"), [("info", NEXT), ("method", SAME), ("observation", SAME)]
)
def test_masks_hold_in_training_and_in_envs_that_evaluation_leaves_idle(build, source, mode):
    config = {"masks": source, "spread": 1, **mode}
    algorithm = build(**TINY, env=sims.SavingVector, env_config=config, evaluation_duration=2)
    algorithm.train()  # the env asserts that each action is legal
    assert algorithm.evaluate()["env_runners"]["episode_return_mean"] == 5.5
    assert algorithm.get_policy().actor.spec.action_mask_source == source


@pytest.mark.parametrize(
    ("env", "changes"),
    [
        (sims.SavingVector, {"env_config": NEXT, "model": LSTM}),
        (sims.SavingRsl, {"normalize_observations": True, "normalize_rewards": True}),
        (sims.SavingIsaac, {"frame_stack": 2, "evaluation_interval": 1}),
        (lambda num_envs: gym.make_vec("CartPole-v1", num_envs), {}),
    ],
)
def test_a_resume_is_exact(build, tmp_path, env, changes):
    unbroken = build(**TINY | changes, env=env)
    unbroken.train()
    state, before = unbroken.get_state(), torch.get_rng_state()
    expected = unbroken.train()
    assert torch.equal(before, torch.get_rng_state())
    resumed = build(**TINY | changes, env=env)
    resumed.set_state(state)
    assert resumed.train()["env_runners"] == expected["env_runners"]
    assert same_weights(weights_of(unbroken), weights_of(resumed))


def test_without_its_state_a_resume_restarts_the_episodes_and_says_so(build, caplog):
    algorithm = build(**TINY, env=sims.Rsl)
    algorithm.train()
    algorithm.set_state(algorithm.get_state())
    assert "4 of 4 episodes in flight were restarted" in caplog.text
    assert algorithm.train()["env_runners"]["episode_return_min"] == 5


def test_a_state_that_cannot_be_stored_is_refused_before_training(build):
    class Opaque(sims.SavingVector):
        def state_dict(self):
            return {"generator": torch.Generator()}

    with pytest.raises(InputError, match="`state_dict` of .* holds a Generator"):
        build(**TINY, env=Opaque)


def test_sac_squashes_actions_without_bounds_as_rsl_rls_does(small):
    algorithm = small("SAC", env=sims.Rsl, num_envs_per_env_runner=2)
    assert algorithm.train()["env_runners"]["episode_return_mean"] == 5
    assert algorithm.get_policy().action_space == sims.MOVES


@pytest.mark.parametrize(("name", "config"), [("SAC", SAME), ("DQN", NEXT | {"discrete": True})])
def test_a_replay_buffer_gets_only_true_transitions(small, name, config):
    algorithm = small(name, env=sims.SavingVector, env_config=config, num_envs_per_env_runner=2)
    assert algorithm.train()["env_runners"]["episode_return_mean"] == 5
    steps = all_transitions(trainer_of(algorithm).experience.from_envs.buffer)
    ages, following = (np.asarray(each["vector"])[:, 0] for each in (steps.obs, steps.next_obs))
    assert (following == ages + 1).all()
    assert set(following) == {1, 2, 3, 4, 5}


def test_on_a_gpu_nothing_crosses_or_waits_for_each_step_or_env(build):
    def counts_of(envs, steps):
        sizes = {"num_envs_per_env_runner": envs, "train_batch_size_per_learner": envs * steps}
        own = {"num_gpus_per_learner": 1, "num_gpus_per_env_runner": 1, "compile": False}
        own |= {"minibatch_size": envs * steps, "info_metrics": ["cost"]}
        with FakeGpu() as gpu:
            algorithm = build(**TINY | sizes | own, env=sims.SavingRsl)
            algorithm.train(), algorithm.train()
            with gpu.counting() as counts:
                algorithm.train()
            assert algorithm.env_runner.env.world.age.device.type == "cuda"
            algorithm.set_state(algorithm.get_state())
            assert algorithm.evaluate()["env_runners"]["episode_return_mean"] == 5
        return counts.uploads, counts.downloads, counts.waits

    assert counts_of(16, 6) == counts_of(64, 12)


@pytest.mark.parametrize(
    ("env", "device"),
    [
        (sims.Rsl, "cuda"),
        (lambda num_envs: sims.Rsl(num_envs, "cuda"), "cuda"),
        (sims.synced, "cpu"),
    ],
)
def test_by_default_the_runner_is_where_the_simulator_can_be(build, env, device):
    with FakeGpu():
        algorithm = build(**TINY, env=env, compile=False)
        assert algorithm.train()["env_runners"]["episode_return_mean"] == 5
        assert algorithm.env_runner.collector.envs.device.type == device


def test_rewards_on_a_declared_reset_step_get_a_notice(build, caplog):
    class Varied(sims.Vector):
        def step(self, actions):
            self.world.lengths.random_(2, 6)
            return super().step(actions)

    changes = {"train_batch_size_per_learner": 128, "env": Varied}
    build(**TINY | changes, env_config=NEXT).train()
    assert not caplog.text
    build(**TINY | changes, env_config={"declares": "NextStep", "final": False}).train()
    assert "declare `AutoresetMode.SAME_STEP`" in caplog.text


def test_an_info_value_counts_only_where_its_mask_says(build):
    class Sparse(sims.Vector):
        def info(self):
            return {"cost": self.world.age, "_cost": self.world.age == 3}

    algorithm = build(**TINY, env=Sparse, env_config=NEXT, info_metrics={"cost": "sum"})
    for result in (algorithm.train(), algorithm.evaluate()):
        assert result["env_runners"]["info"]["cost"] == 3


@pytest.mark.slow
def test_remote_runners_and_several_learners(build):
    workers = {"num_env_runners": 2, "num_learners": 2, "evaluation_num_env_runners": 2}
    changes = TINY | workers | {"env": f"{sims.__file__}:OnceIsaac", "evaluation_interval": 1}
    changes |= {"evaluation_config": {"env_config": {"length": 7}}}
    algorithm = build(**changes)
    algorithm.train()
    state, result = algorithm.get_state(), algorithm.train()
    assert result["env_runners"]["episode_return_mean"] == 5
    assert result["evaluation"]["env_runners"]["episode_return_mean"] == 7
    weights = weights_of(algorithm)
    algorithm.set_state(state)
    algorithm.train()
    assert same_weights(weights, weights_of(algorithm))
