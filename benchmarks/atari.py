"""Atari's peers on a GPU: ale-py's vector env with no learning at all, and LeanRL's PPO on it."""

import functools
import inspect
import os
import queue
import runpy
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np

LEANRL_SCRIPT = "leanrl/ppo_atari_envpool_torchcompile.py"


def vector_env(workload):
    import ale_py
    import gymnasium as gym

    threads = min(workload.num_envs, len(os.sched_getaffinity(0)))
    game = gym.spec(workload.env).kwargs | {"frameskip": 4, "num_threads": threads}
    return ale_py.vector_env.AtariVectorEnv(num_envs=workload.num_envs, **game)


def env_alone(workload):
    envs, rng = vector_env(workload), np.random.default_rng(0)
    envs.reset(seed=0)

    def play():
        shape = (workload.steps_per_env, workload.num_envs)
        for actions in rng.integers(envs.single_action_space.n, size=shape):
            envs.step(actions)
        return workload.batch

    return play


class _AsEnvPool:
    def __init__(self, envs):
        self._envs = envs
        self.action_space = envs.single_action_space
        self.observation_space = envs.single_observation_space

    def reset(self):
        return self._envs.reset(seed=0)[0]

    def step(self, actions):
        frames, rewards, terminated, truncated, info = self._envs.step(actions)
        info |= {"reward": rewards, "terminated": terminated}
        return frames, np.float32(rewards), terminated | truncated, info


class _OldGymWrapper:
    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)

    def reset(self):
        return self.env.reset()

    def step(self, actions):
        return self.env.step(actions)


def leanrl(workload, device, checkout):
    """Run LeanRL's own script an iteration at a time, on Rollcast's env in place of EnvPool."""
    import gymnasium as gym
    import torch._dynamo  # noqa: F401  (which would take the stand-in below for tqdm)
    from tensordict import TensorDict

    # It was written for a tensordict in which this made the acting copy's weights need no gradient.
    if "preserve_module_state" in inspect.signature(TensorDict.to_module).parameters:
        TensorDict.to_module = functools.partialmethod(
            TensorDict.to_module, preserve_module_state=False
        )
    asked, answers = threading.Semaphore(0), queue.SimpleQueue()

    class Iterations:  # its progress bar, which is where it can be paused
        def __init__(self, iterations):
            self.iterations, self.set_description = iterations, lambda _: None

        def __iter__(self):
            for iteration in self.iterations:
                asked.acquire()
                yield iteration
                answers.put(workload.batch)

    on_gpu = device == "cuda"
    options = {"cuda": on_gpu, "compile": on_gpu, "cudagraphs": on_gpu, "total_timesteps": 10**9}
    options |= {"num_envs": workload.num_envs, "num_steps": workload.steps_per_env}
    options |= {"update_epochs": workload.epochs, "num_minibatches": workload.minibatches}
    stand_ins = {
        "envpool": {"make": lambda *_, **__: _AsEnvPool(vector_env(workload))},
        "gym": {"Wrapper": _OldGymWrapper, "spaces": gym.spaces},
        "tqdm": {"tqdm": Iterations},
        "tyro": {"cli": lambda arguments: arguments(**options)},
        "wandb": dict.fromkeys(["init", "log"], lambda *_, **__: None),
    }
    sys.modules.update({name: SimpleNamespace(**names) for name, names in stand_ins.items()})

    def run_script():
        try:
            runpy.run_path(str(Path(checkout, LEANRL_SCRIPT)), run_name="__main__")
        except Exception as error:
            answers.put(error)

    def iterate():
        asked.release()
        if isinstance(answer := answers.get(), Exception):
            raise answer
        return answer

    threading.Thread(target=run_script, daemon=True).start()
    for _ in range(3 * on_gpu):  # it captures its advantages in the third
        iterate()
    return iterate
