"""Pong beside Stable-Baselines3 and RLlib, and recurrent PPO beside sb3-contrib's."""

import contextlib
import multiprocessing
import os
import time

import psutil

import turns
import workloads

PONG = workloads.Workload("ALE/Pong-v5", 8, 128, 4, 256)
RECURRENT = workloads.WORKLOADS["cartpole"]
CELL = 64


def _training(config):
    algorithm = config.build_algo()
    return lambda: algorithm.train()["env_runners"]["num_env_steps_sampled"]


def rollcast_pong(threads):
    return _training(workloads.rollcast_config(PONG).learners(num_cpus_per_learner=threads))


def sb3_pong():
    import ale_py  # noqa: F401
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    envs = make_atari_env(PONG.env, PONG.num_envs, seed=0, env_kwargs={"frameskip": 1})
    model = PPO("CnnPolicy", VecFrameStack(envs, 4), **workloads.sb3_settings(PONG))
    return workloads.sb3_iterations(model, PONG)


def rllib_pong():
    from ray import tune

    from rollcast.algorithms.common.cluster import start_embedded

    def make(_):
        import gymnasium as gym
        from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack

        game = gym.make(f"ale_py:{PONG.env}", frameskip=1)
        return wrap_atari_for_new_api_stack(game, dim=84, framestack=4)

    start_embedded()
    tune.register_env("pong", make)
    # The last filter covers all that is left, which makes it the dense layer.
    filters = [[*layer, "valid"] for layer in ([32, 8, 4], [64, 4, 2], [64, 3, 1], [512, 7, 1])]
    config = workloads.rllib_config(PONG).environment("pong", clip_rewards=True)
    return _training(
        config.rl_module(model_config={"conv_filters": filters, "vf_share_layers": True})
    )


def rollcast_recurrent(threads):
    model = {"fcnet_hiddens": [], "head_fcnet_hiddens": [64, 64], "head_fcnet_activation": "tanh"}
    model |= {"use_lstm": True, "lstm_cell_size": CELL, "max_seq_len": RECURRENT.steps_per_env}
    config = workloads.rollcast_config(RECURRENT).learners(num_cpus_per_learner=threads)
    return _training(config.training(model=model))


def sb3_recurrent():
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env

    envs, settings = (
        make_vec_env(RECURRENT.env, RECURRENT.num_envs, seed=0),
        workloads.sb3_settings(RECURRENT),
    )
    model = RecurrentPPO(
        "MlpLstmPolicy", envs, policy_kwargs={"lstm_hidden_size": CELL}, **settings
    )
    return workloads.sb3_iterations(model, RECURRENT)


def _three_iterations(build, arguments):
    os.dup2(2, 1)
    work = build(*arguments)
    for _ in range(3):
        work()


def peak_megabytes(build, *arguments):
    """The highest proportional set size of the training process alone, and with its children."""
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_three_iterations, args=(build, arguments))
    process.start()
    own, whole = 0, 0
    while process.is_alive():
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(process.pid)
            sizes = [p.memory_full_info().pss / 1e6 for p in (root, *root.children(recursive=True))]
            own, whole = max(own, sizes[0]), max(whole, sum(sizes))
        time.sleep(0.1)
    if process.exitcode:
        raise RuntimeError(f"{build.__name__} failed.")
    return own, whole


def report(seconds):
    print(
        "| Workload | Library | Threads | Env steps/s | Against the peer |\n|---|---|---|---|---|"
    )
    for name, own, peer_name, peer in (
        ("Pong", rollcast_pong, "Stable-Baselines3", sb3_pong),
        ("CartPole with an LSTM", rollcast_recurrent, "sb3-contrib", sb3_recurrent),
    ):
        contenders = {f"Rollcast | {n}": (n, own, n) for n in sorted({1, os.cpu_count()})}
        rates, baseline, threads = turns.at_best_thread_count(peer, [], contenders, seconds)
        for who, rate in (rates | {f"{peer_name} | {threads}": baseline}).items():
            print(f"| {name} | {who} | {rate:,.0f} | {rate / baseline:.2f}× |", flush=True)
    print("\n| Peak memory on Pong | Training process, MB | All processes, MB |\n|---|---|---|")
    for name, *how in (("Rollcast", rollcast_pong, os.cpu_count()), ("RLlib", rllib_pong)):
        print("| {} | {:,.0f} | {:,.0f} |".format(name, *peak_megabytes(*how)), flush=True)
