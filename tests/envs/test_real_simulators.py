"""Other libraries' own simulators, on a CPU. `make test-slow` installs them."""

import gymnasium as gym
import numpy as np
import pytest

import simulators as sims
from helpers import ROOT, same_weights, weights_of
from simulators import TINY

pytestmark = pytest.mark.slow
EVALUATED = {"evaluation_interval": 1, "evaluation_duration": 4}


def assert_resumes_exactly(algorithm, folder):
    """Return the second iteration's result, which a checkpoint on disk must give again."""
    algorithm.train()
    checkpoint = algorithm.save_to_path(folder)
    expected, weights = algorithm.train(), weights_of(algorithm)
    algorithm.restore_from_path(checkpoint)
    again = algorithm.train()
    assert same_weights(weights, weights_of(algorithm))
    assert all(again[key] == expected[key] for key in ("env_runners", "evaluation"))
    return expected


def test_rsl_rls_own_base_class_and_tensordicts(build, tmp_path):
    from rsl_rl.env import VecEnv
    from tensordict import TensorDict

    class Walker(sims.SavingRsl, VecEnv):
        def get_observations(self):
            groups = {"policy": self.world.seen, "critic": self.world.place[:, None]}
            return TensorDict(groups, batch_size=[self.num_envs])

        def step(self, actions):
            final = self.get_observations().clone()
            final["policy"][:, 0] += 1
            *others, extras = super().step(actions)
            return *others, extras | {"final_obs": final}

    algorithm = build(**TINY, **EVALUATED, env=Walker, info_metrics={"cost": "sum"})
    result = assert_resumes_exactly(algorithm, tmp_path)
    for own in (result["env_runners"], result["evaluation"]["env_runners"]):
        assert (own["episode_return_mean"], own["info"]["cost"]) == (5, 10)
    assert list(algorithm.get_policy().observation_space) == ["policy"]


@pytest.mark.parametrize("wrappers", [[], ["JaxToTorch"]])
def test_gymnasiums_functional_cartpole(build, tmp_path, wrappers):
    def cartpoles(num_envs, max_episode_steps):
        return gym.make_vec("phys2d/CartPole-v1", num_envs, max_episode_steps=max_episode_steps)

    algorithm = build(**TINY, **EVALUATED, env=cartpoles, max_episode_steps=4, wrappers=wrappers)
    result = assert_resumes_exactly(algorithm, tmp_path)
    for own in (result["env_runners"], result["evaluation"]["env_runners"]):
        assert own["episode_return_min"] == own["episode_return_max"] == 4


def test_a_task_of_mujoco_playground(build, tmp_path):
    changes = {"env_config": {"task": "CartpoleBalance"}, "max_episode_steps": 5}
    changes |= {"info_metrics": {"reward.upright": "mean"}}
    algorithm = build(**TINY, **EVALUATED, **changes, env=f"{ROOT}/examples/playground.py:make")
    result = assert_resumes_exactly(algorithm, tmp_path)
    for own in (result["env_runners"], result["evaluation"]["env_runners"]):
        assert own["episode_len_mean"] == 5
        assert 3 < own["episode_return_mean"] <= 5  # up to 1 a step, and the pole starts upright
        assert 0.9 < own["info"]["reward.upright"] <= 1
    assert algorithm.get_policy().compute_single_action({"state": np.zeros(5)}).shape == (1,)
