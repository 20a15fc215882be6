"""Env steps per second of training, beside Stable-Baselines3 and RLlib's PPO."""

import os

import turns
import workloads


def report(seconds):
    print("| Workload | Library | Env steps/s | Against Stable-Baselines3 |\n|---|---|---|---|")
    for workload in workloads.WORKLOADS.values():
        own = {"Rollcast": (1, workloads.rollcast, workload)}
        if workload.env == "CartPole-v1":
            own["Rollcast, without the native vector env"] = (*own["Rollcast"], "sync")
        # One peer at a time: the idle processes of RLlib's Ray would slow the others.
        rates, baseline, threads = turns.at_best_thread_count(
            workloads.sb3, [workload], own, seconds
        )
        rates[f"Stable-Baselines3, {threads} of {os.cpu_count()} threads"] = baseline
        per_thread_count = {
            count: turns.rates({"": (count, workloads.rllib, workload)}, seconds)[""]
            for count in sorted({1, os.cpu_count()})
        }
        threads = max(per_thread_count, key=per_thread_count.get)
        rates[f"RLlib, {threads} of {os.cpu_count()} threads"] = per_thread_count[threads]
        for name, rate in rates.items():
            print(f"| {workload.env} | {name} | {rate:,.0f} | {rate / baseline:.2f}× |", flush=True)
