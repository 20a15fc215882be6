"""Seconds until the mean of the last 20 training episodes reaches a return, from the shell.

Rollcast runs its preset, and Stable-Baselines3 the settings that RL Zoo has tuned for the task.
Each run is a process that has one core to itself.
"""

import argparse
import concurrent.futures
import os
import queue
import statistics
import subprocess
import sys
import tempfile
import time

RETURN, EPISODES, BUDGET = 1000, 20, 1_000_000
ENVS = {"halfcheetah": "HalfCheetah-v5", "hopper": "Hopper-v5", "walker2d": "Walker2d-v5"}
# From hyperparams/ppo.yml of DLR-RM/rl-baselines3-zoo, in the order of `ENVS`.
ZOO = {
    "batch_size": (64, 32, 32),
    "n_epochs": (20, 5, 20),
    "gamma": (0.98, 0.999, 0.99),
    "gae_lambda": (0.92, 0.99, 0.95),
    "learning_rate": (2.0633e-5, 9.80828e-5, 5.05041e-5),
    "clip_range": (0.1, 0.2, 0.1),
    "ent_coef": (0.000401762, 0.00229519, 0.000585045),
    "vf_coef": (0.58096, 0.835671, 0.871923),
    "max_grad_norm": (0.8, 0.7, 1.0),
}


def sb3(preset, seed):
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    own = {name: values[list(ENVS).index(preset)] for name, values in ZOO.items()}
    envs = VecNormalize(make_vec_env(ENVS[preset], seed=seed), gamma=own["gamma"])
    network = {"net_arch": [256, 256], "activation_fn": torch.nn.ReLU, "ortho_init": False}
    own |= {"policy_kwargs": network | {"log_std_init": -2}, "stats_window_size": EPISODES}
    model = PPO("MlpPolicy", envs, n_steps=512, seed=seed, device="cpu", **own)
    while model.num_timesteps < BUDGET:
        model.learn(512, reset_num_timesteps=False)
        if statistics.fmean([each["r"] for each in model.ep_info_buffer] or [0]) >= RETURN:
            return model.num_timesteps
    raise SystemExit(f"{preset} did not reach {RETURN} with seed {seed}.")


def _sb3_steps(run, preset, seed):
    code = f"import time_to_score; print(time_to_score.sb3({preset!r}, {seed}))"
    return int(run("-c", code, cwd=sys.path[0]))


def _rollcast_steps(run, preset, seed):
    from rollcast.storage.runs import RunFolder

    changes = [f"stop.episode_return={RETURN}", f"config.seed={seed}"]
    changes += ["config.evaluation_interval=null"]
    changes += [f"config.metrics_num_episodes_for_smoothing={EPISODES}"]
    with tempfile.TemporaryDirectory() as folder:
        run("-m", "rollcast", "train", preset, *changes, "--out", folder)
        progress = RunFolder.open(folder).trials()[0].progress()
    if progress["episode_return"] < RETURN:
        raise SystemExit(f"{preset} did not reach {RETURN} with seed {seed}.")
    return progress["env_steps"]


def _on_a_free_core(cores, steps_of, preset, seed):
    core, seconds = cores.get(), []

    def run(*arguments, cwd=None):
        command = ["taskset", "-c", str(core), sys.executable, *arguments]
        started = time.perf_counter()
        done = subprocess.run(command, cwd=cwd, capture_output=True, check=True)
        seconds.append(time.perf_counter() - started)
        return done.stdout

    try:
        return steps_of(run, preset, seed), *seconds
    finally:
        cores.put(core)


def report(presets, seeds):
    cores = queue.Queue()
    for core in os.sched_getaffinity(0):
        cores.put(core)
    print("| Task | Library | Seconds, by seed | Env steps, by seed |\n|---|---|---|---|")
    with concurrent.futures.ThreadPoolExecutor(cores.qsize()) as pool:
        runs = {
            (preset, name): [pool.submit(_on_a_free_core, cores, own, preset, s) for s in seeds]
            for preset in presets
            for name, own in (("Rollcast", _rollcast_steps), ("Stable-Baselines3", _sb3_steps))
        }
        for (preset, name), own in runs.items():
            steps, seconds = zip(*(run.result() for run in own), strict=True)
            cells = [", ".join(f"{each:,.0f}" for each in column) for column in (seconds, steps)]
            print(f"| {ENVS[preset]} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(ENVS))
    parser.add_argument("--seeds", nargs="+", type=int, default=(11,))
    report(**vars(parser.parse_args()))
