"""Env steps per second of `algo.train()` beside RLlib's PPO."""

import turns
import workloads


def report(seconds):
    print("| Env steps/s | Rollcast | RLlib | Ratio |\n|---|---|---|---|")
    for name in ("cartpole", "halfcheetah"):
        workload = workloads.WORKLOADS[name]
        own = {"": (None, workloads.rollcast, workload)}
        rates, peer, _ = turns.at_best_thread_count(workloads.rllib, [workload], own, seconds)
        print(f"| {workload.env} | {rates['']:,.0f} | {peer:,.0f} | {rates[''] / peer:.1f}× |")
