"""What an env in RLlib's style learns from its config about where it runs."""

import gymnasium as gym
import pytest


def simulator_class():
    """A class of its own for each test, which Ray can send to its workers."""

    class Simulator(gym.Wrapper):
        ports = set()  # noqa: RUF012

        def __init__(self, config):
            super().__init__(gym.make("CartPole-v1"))
            self.port = (config.worker_index, config.vector_index)
            assert self.port not in self.ports
            self.ports.add(self.port)
            self.num_workers = config.num_workers

        def step(self, action):
            observation, _, *rest = self.env.step(action)
            return observation, 1 + self.num_workers, *rest

        def close(self):
            self.ports.discard(self.port)

    return Simulator


@pytest.mark.parametrize("runners", [0, 2])
def test_open_envs_have_distinct_indices_and_know_the_number_of_runners(build, runners):
    result = build(env=simulator_class(), num_env_runners=runners, evaluation_interval=1).train()
    for episodes in (result["env_runners"], result["evaluation"]["env_runners"]):
        per_step = episodes["episode_return_mean"] / episodes["episode_len_mean"]
        assert per_step == pytest.approx(1 + runners)
