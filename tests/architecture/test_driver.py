"""What the one driver promises for every algorithm."""

import random

import numpy as np
import pytest

from helpers import ENVS, LSTM, same_weights, weights_of
from rollcast.envs.recipe import EnvRecipe
from rollcast.evaluation.episodes import play
from rollcast.policy.actor import Actor

CHANGE = {"lr": 0.01, "reward_scale": 0.5, "train_batch_size_per_learner": 64}
REMOTE = {"num_env_runners": 2, "num_learners": 2}
CURIOUS = {"curiosity": {"weight": 0.1, "minimum_dataset_size": 2, "max_epochs": 1}}


@pytest.mark.parametrize("options", [CURIOUS, REMOTE], ids=["curiosity", "remote"])
def test_a_change_in_place_equals_a_restore_with_the_new_settings(build, tmp_path, options):
    algorithm = build(**options)
    algorithm.train()
    restored = build(algorithm.save_to_path(tmp_path / "saved"), **CHANGE)
    workers = [*algorithm._runners.members, *algorithm._learners.members]

    algorithm.reconfigure(algorithm.config.settings().replace(**CHANGE))

    result, expected = algorithm.train(), restored.train()
    assert result["learners"] == expected["learners"]
    assert result["learners"]["default_policy"]["default_optimizer_learning_rate"] == 0.01
    assert same_weights(weights_of(algorithm), weights_of(restored))
    assert workers == [*algorithm._runners.members, *algorithm._learners.members]


def test_a_change_restarts_no_episode_even_of_an_env_that_cannot_be_saved(build, caplog):
    env = {"env": f"{ENVS}:Unrepeatable", "env_config": {"length": 48}}
    algorithm = build(**env)  # 32 steps of each env in a batch
    assert algorithm.train()["env_runners"]["num_episodes"] == 0
    algorithm.reconfigure(algorithm.config.settings().replace(lr=0.01))
    assert algorithm.train()["env_runners"]["num_episodes"] == 4
    assert "restarted" not in caplog.text


def test_the_callers_global_generators_are_left_alone(build, tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import random, gymnasium as gym, numpy as np\n"
        "def make():\n"
        "    noise = lambda reward: random.random() + np.random.rand()\n"
        "    return gym.wrappers.TransformReward(gym.make('CartPole-v1'), noise)\n"
    )

    def run(callers_seed):
        random.seed(callers_seed)
        np.random.seed(callers_seed)
        algorithm = build(env=f"{tmp_path}/noisy.py:make", evaluation_interval=1)
        result = algorithm.train()
        assert random.random() == random.Random(callers_seed).random()
        assert np.random.rand() == np.random.RandomState(callers_seed).rand()
        return result["env_runners"], result["evaluation"]

    assert run(callers_seed=1) == run(callers_seed=2)


def test_evaluation_acts_for_all_episodes_at_once_and_as_each_would_alone(build, monkeypatch):
    algorithm = build(model=LSTM, evaluation_duration=6)
    policy, recipe = algorithm._policy, EnvRecipe(algorithm.config.settings().evaluation_env())
    in_pairs = play(policy, recipe, 6, seed=3, num_envs=2)
    assert len(set(in_pairs.lengths)) > 1  # so some end while others go on
    assert in_pairs.lengths == play(policy, recipe, 6, seed=3, num_envs=6).lengths
    assert in_pairs.lengths[:1] == play(policy, recipe, 1, seed=3).lengths

    sizes, step = [], Actor.step

    def counting(self, observations, state, rewards):
        sizes.append(len(rewards))
        return step(self, observations, state, rewards)

    monkeypatch.setattr(Actor, "step", counting)
    steps = algorithm.evaluate()["env_runners"]["episode_len_mean"] * 6
    assert (max(sizes), sum(sizes)) == (4, round(steps))  # as many envs as a runner has
