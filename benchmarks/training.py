"""Env steps per second of `algo.train()` beside Stable-Baselines3 and SBX, and where time goes."""

import multiprocessing
import os
import time

import turns
import workloads

SPLIT_SECONDS = 4
SEPARATE = {"gym_env_vectorize_mode": "sync"}


def _split(workload):
    """The shares of time in the envs, in the rest of sampling, and in all that follows."""
    os.dup2(2, 1)
    algorithm = workloads.warmed_up(workloads.rollcast_config(workload))
    envs, in_envs = algorithm.env_runner.collector.envs, []
    step = envs.step

    def timed(actions):
        started, result = time.perf_counter(), step(actions)
        in_envs.append(time.perf_counter() - started)
        return result

    envs.step, results, started = timed, [], time.perf_counter()
    while time.perf_counter() - started < SPLIT_SECONDS:
        results.append(algorithm.train())
    total = time.perf_counter() - started
    sampling = sum(result["timers"]["env_runner_sampling_timer"] for result in results)
    return [part / total for part in (sum(in_envs), sampling - sum(in_envs), total - sampling)]


def report(seconds):
    print("| Workload | Library | Env steps/s | Against Stable-Baselines3 |\n|---|---|---|---|")
    for workload in workloads.WORKLOADS.values():
        own = {"Rollcast": (None, workloads.rollcast, workload)}
        if not workload.is_atari:  # SBX's PPO has no CNN
            for name, changes in (
                ("separate envs", SEPARATE),
                ("not compiled", {"compile": False}),
            ):
                own[f"Rollcast, {name}"] = (None, workloads.rollcast, workload, changes)
            own["SBX"] = (None, workloads.sbx, workload)
        rates, baseline, best = turns.at_best_thread_count(workloads.sb3, [workload], own, seconds)
        rates[f"Stable-Baselines3, {best} of {os.cpu_count()} threads"] = baseline
        for name, rate in rates.items():
            print(f"| {workload.env} | {name} | {rate:,.0f} | {rate / baseline:.2f}× |", flush=True)

    print("\n| Share of the time | Env | Acting | Learning |\n|---|---|---|---|")
    for workload in workloads.WORKLOADS.values():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            shares = pool.apply(_split, [workload])
        print(f"| {workload.env} | {' | '.join(f'{share:.0%}' for share in shares)} |", flush=True)
