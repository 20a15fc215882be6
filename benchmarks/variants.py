"""Recurrent PPO beside sb3-contrib's, and peak memory on Pong beside RLlib's."""

import contextlib
import multiprocessing
import os
import time

import psutil

import turns
import workloads

PONG = workloads.WORKLOADS["pong"]
RECURRENT = workloads.WORKLOADS["cartpole"]
CELL = 64


def rollcast_recurrent(threads):
    model = {"fcnet_hiddens": [], "head_fcnet_hiddens": [64, 64], "head_fcnet_activation": "tanh"}
    model |= {"use_lstm": True, "lstm_cell_size": CELL, "max_seq_len": RECURRENT.steps_per_env}
    config = workloads.rollcast_config(RECURRENT).learners(num_cpus_per_learner=threads)
    return workloads.iterations(config.training(model=model))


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
    print("| With an LSTM | Threads | Env steps/s | Against the peer |\n|---|---|---|---|")
    own = {f"Rollcast | {n}": (n, rollcast_recurrent, n) for n in sorted({1, os.cpu_count()})}
    rates, baseline, threads = turns.at_best_thread_count(sb3_recurrent, [], own, seconds)
    for who, rate in (rates | {f"sb3-contrib | {threads}": baseline}).items():
        print(f"| {who} | {rate:,.0f} | {rate / baseline:.2f}× |", flush=True)
    print("\n| Peak memory on Pong | Training process, MB | All processes, MB |\n|---|---|---|")
    for name, *how in (
        ("Rollcast", workloads.rollcast, PONG),
        ("RLlib", workloads.rllib, PONG),
    ):
        print("| {} | {:,.0f} | {:,.0f} |".format(name, *peak_megabytes(*how)), flush=True)
