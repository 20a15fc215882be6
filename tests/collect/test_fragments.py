"""`rollout_fragment_length` and `use_gae`, held to RLlib's own advantages."""

import numpy as np
import pytest
import torch
from ray.rllib.evaluation.postprocessing import compute_advantages
from ray.rllib.policy.sample_batch import SampleBatch

import tiny_envs
from helpers import settings
from loops import learning, rng
from rollcast import InputError
from rollcast.algorithms.ppo.objective import PPOObjective


class Keeping(PPOObjective):
    def advantages(self, rollout):
        self.values = rollout["vf_preds"].numpy()
        self.columns = super().advantages(rollout)
        return self.columns


@pytest.mark.parametrize(
    ("changes", "ends"),
    [
        ({}, [7, 12]),
        ({"rollout_fragment_length": 4}, [4, 7, 8, 12]),
        ({"use_gae": False}, [7, 12]),
    ],
)
def test_advantages_are_rllibs_for_each_piece_of_an_episode(changes, ends):
    env = {"env": tiny_envs.Counter, "env_config": {"length": 99}, "max_episode_steps": 7}
    trainer, rollout = learning(Keeping, steps=12, **env, **changes)
    trainer.learn(rollout, 0, rng())
    assert rollout.columns["valid"].all()
    objective, use_gae = trainer.objective, changes.get("use_gae", True)
    critic = learning(steps=1, **env)[0].network  # as it was before the update
    after = critic.values(torch.from_numpy(rollout.tail_obs["vector"])).detach().numpy()
    for start, end in zip([0, *ends], ends, strict=False):
        tail = rollout.columns["tail"][end - 1, 0]
        last = after[tail] if tail >= 0 else objective.values[end, 0]
        last = 0.0 if end == 7 and not use_gae else last  # RLlib's policy has no value to give
        piece = SampleBatch(
            rewards=rollout.columns["rewards"][start:end, 0],
            vf_preds=objective.values[start:end, 0],
        )
        expected = compute_advantages(piece, last, gamma=0.99, lambda_=0.95, use_gae=use_gae)
        for name in ("advantages", "value_targets"):
            found = objective.columns[name][start:end, 0]
            np.testing.assert_allclose(found, expected[name], rtol=1e-5, atol=1e-5)


def test_a_batch_is_whole_fragments_and_keeps_its_minibatch_size():
    found = settings(rollout_fragment_length=24)  # 128 steps are 32 for each of the 4 envs
    assert (found.steps_per_env, found.iteration_length, found.num_minibatches) == (48, 192, 3)


def test_lambda_needs_gae():
    with pytest.raises(InputError, match="`lambda` has no effect"):
        settings(use_gae=False, lambda_=0.5)
