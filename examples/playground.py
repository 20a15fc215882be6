"""A task of MuJoCo Playground, through its own wrapper for rsl_rl."""

import random

from mujoco_playground import registry, wrapper_torch


def make(num_envs, task, max_episode_steps=1000):
    env = registry.load(task, config_overrides={"impl": "jax"})
    seed = random.getrandbits(31)  # Rollcast has seeded `random` for this run and runner
    return wrapper_torch.RSLRLBraxWrapper(env, num_envs, seed, max_episode_steps, action_repeat=1)
