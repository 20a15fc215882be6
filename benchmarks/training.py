"""Env steps per second of `algo.train()` beside Stable-Baselines3, and where the time goes."""

import multiprocessing
import os
import time

import turns
import workloads

SPLIT_SECONDS = 5


def own_settings(workload):
    """The CNN gains from every core, and a small network from none but the first."""
    threads = os.cpu_count() if workload.is_atari else 1
    return threads, {"compile": True, "num_cpus_per_learner": threads}


def _split(workload):
    """The shares of time in the envs, in the rest of sampling, and in all that follows."""
    import torch

    os.dup2(2, 1)
    threads, changes = own_settings(workload)
    torch.set_num_threads(threads)
    algorithm = workloads.rollcast_config(workload).update_from_dict(changes).build_algo()
    algorithm.train()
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


def env_alone(workload):
    """The vector env that Rollcast would use, on actions that were drawn beforehand."""
    import gymnasium as gym

    from rollcast.envs.recipe import EnvRecipe
    from rollcast.settings.sections import EnvironmentSettings

    recipe, count = EnvRecipe(EnvironmentSettings(env=workload.env)), workload.num_envs
    is_native = not recipe.why_not_native()
    if is_native:
        envs = recipe.make_native(count, threads=os.cpu_count())
    else:
        envs = gym.vector.SyncVectorEnv([recipe.make] * count)
    envs.reset(seed=0)
    actions = [envs.action_space.sample() for _ in range(workload.steps_per_env)]
    return lambda: count * len([envs.step(each) and None for each in actions])


def report(seconds):
    print("| Workload | Library | Env steps/s | Against Stable-Baselines3 |\n|---|---|---|---|")
    for workload in workloads.WORKLOADS.values():
        threads, compiled = own_settings(workload)
        variants = {"Rollcast": compiled, "Rollcast, not compiled": compiled | {"compile": False}}
        if workload.env == "CartPole-v1":
            variants["Rollcast, no native vector env"] = compiled | {
                "gym_env_vectorize_mode": "sync"
            }
        own = {name: (threads, workloads.rollcast, workload, v) for name, v in variants.items()}
        own["The env alone"] = (1, env_alone, workload)
        rates, baseline, best = turns.at_best_thread_count(workloads.sb3, [workload], own, seconds)
        rates[f"Stable-Baselines3, {best} of {os.cpu_count()} threads"] = baseline
        for name, rate in rates.items():
            print(f"| {workload.env} | {name} | {rate:,.0f} | {rate / baseline:.2f}× |", flush=True)

    print("\n| Share of the time | Env | Acting | Learning |\n|---|---|---|---|")
    for workload in workloads.WORKLOADS.values():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            shares = pool.apply(_split, [workload])
        print(f"| {workload.env} | {' | '.join(f'{share:.0%}' for share in shares)} |", flush=True)
