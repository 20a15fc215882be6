"""Returns of the SAC, DQN and IQL presets, and the steps that logs save SAC.

Each return is the mean of 100 greedy episodes with the last weights, for each of three seeds.
"""

import argparse
import concurrent.futures
import math
import multiprocessing
import statistics
import time
from pathlib import Path

SEEDS, EPISODES, GOAL = (31, 32, 33), 100, -200
PRESETS = ("pendulum-sac", "cartpole-dqn", "acrobot-dqn", "halfcheetah-sac", "pendulum-iql")
# Both sides of the comparison have these, so that only the logs differ.
FEW_STEPS = {
    "config.q_model_config.fcnet_use_layernorm": True,
    "config.updates_per_env_step": 10,
    "config.train_batch_size_per_learner": 128,
    "config.tau": 0.02,
    "config.policy_delay": 2,
    "config.n_step": 3,
    "config.initial_alpha": 0.2,
    "config.num_steps_sampled_before_learning_starts": 0,
    "config.min_sample_timesteps_per_iteration": 100,
}
CHECK_EACH_100 = {"config.min_sample_timesteps_per_iteration": 100}


def logs_in(folder):
    return {
        "data.paths": str(folder / "rllib/pendulum/*.zip"),
        "config.actions_in_input_normalized": True,
    }


def started(preset, seed, changes):
    from rollcast.experiment import presets, resolve

    common = {"config.seed": seed, "config.use_free_cores": False}
    common |= {"config.evaluation_interval": None, "config.evaluation_duration": EPISODES}
    given = {tuple(key.split(".")): value for key, value in (common | changes).items()}
    spec, (trial,) = resolve.load(presets.path_of(preset), given)
    return trial.build_algorithm(trial.settings), spec.stop


def score(algorithm):
    return algorithm.evaluate()["env_runners"]["episode_return_mean"]


def final_return(preset, seed, changes):
    (algorithm, stop), began = started(preset, seed, changes), time.perf_counter()
    while not stop.reached(vars(algorithm.progress)):
        algorithm.train()
    seconds = time.perf_counter() - began
    return score(algorithm), seconds


def steps_to_goal(preset, seed, changes):
    """The first multiple of 100 steps at which 30 greedy episodes average the goal."""
    algorithm, stop = started(preset, seed, changes | {"config.evaluation_duration": 30})
    while not stop.reached(vars(algorithm.progress)):
        algorithm.train()
        if algorithm.progress.updates and score(algorithm) >= GOAL:
            return algorithm.progress.env_steps, algorithm.progress.time_s
    return math.inf, algorithm.progress.time_s


def report(names, seeds, folder, workers):
    logs = logs_in(folder)
    rows = {name: (final_return, name, logs if "iql" in name else {}) for name in PRESETS}
    for name, changes in {
        "steps, the preset": CHECK_EACH_100,
        "steps, the preset with logs": CHECK_EACH_100 | logs,
        "steps, more updates": FEW_STEPS,
        "steps, more updates with logs": FEW_STEPS | logs,
    }.items():
        rows[name] = (steps_to_goal, "pendulum-sac", changes)
    rows = {k: v for k, v in rows.items() if not names or k.startswith(tuple(names))}
    print(f"| Row | Return, or env steps to {GOAL} | By seed | Seconds |\n|---|---|---|---|")
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(workers, context) as pool:
        runs = {
            name: [pool.submit(measure, preset, seed, changes) for seed in seeds]
            for name, (measure, preset, changes) in rows.items()
        }
        for name, own in runs.items():
            values, seconds = zip(*(run.result() for run in own), strict=True)
            cells = [f"{statistics.fmean(values):,.1f}", "; ".join(f"{v:,.1f}" for v in values)]
            print(
                f"| {name} | {' | '.join(cells)} | {statistics.median(seconds):.0f} |", flush=True
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds rllib/pendulum/")
    parser.add_argument(
        "rows", nargs="*", help=f"of {', '.join(PRESETS)} and steps; all by default"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--workers", type=int, help="how many runs at once; by default one a core")
    arguments = parser.parse_args()
    report(arguments.rows, arguments.seeds, arguments.folder.resolve(), arguments.workers)
