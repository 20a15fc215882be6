"""Train presets and baselines on three seeds, and play greedy episodes with the last weights."""

import argparse
import concurrent.futures
import multiprocessing
import statistics
import time

SEEDS = (0, 1, 2)
TOP_LEVEL = "config.tasks=[{env_config: {depth: 4}, max_episode_steps: 7}]"
# A row's name, its preset, and overrides.
ROWS = {
    "cartpole-lstm": ["config.evaluation_interval=null", "config.evaluation_duration=100"],
    "cartpole-lstm, with an MLP": [
        *("config.evaluation_interval=null", "config.evaluation_duration=100"),
        "config.model={}",
    ],
    "cue-recall": [],
    "cue-recall, with an MLP": ["config.model={}"],
    "taxi": [],
    "taxi, without masks": ["config.action_mask_source=none"],
    "catch": [],
    "editing": [],
    "editing, top level only": [TOP_LEVEL, "config.task_weights=null", "config.curriculum=null"],
    "editing, with an MLP": [
        "config.env_config={observation: flat}",
        "config.model={fcnet_hiddens: [256, 256], fcnet_activation: relu}",
    ],
    "dmc-cartpole": [],
}


def outcome(row, seed, changes):
    from rollcast.algorithms import PPO
    from rollcast.experiment import presets, resolving
    from rollcast.settings import overrides

    given = overrides.parse([*ROWS[row], f"config.seed={seed}"]) | overrides.parse(changes)
    study, (plan,) = resolving.load(presets.path_of(row.partition(",")[0]), given)
    algorithm, started = PPO(plan.settings.as_dict()), time.perf_counter()
    while algorithm.progress.env_steps < study.stop.env_steps:
        algorithm.train()
    seconds, found = time.perf_counter() - started, algorithm.evaluate()["env_runners"]
    algorithm.stop()
    return study.stop.env_steps, found["episode_return_mean"], seconds


def report(rows, seeds, changes):
    print("| Preset | Env steps | Return | By seed | Seconds |\n|---|---|---|---|---|")
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(mp_context=context) as pool:
        runs = {row: [pool.submit(outcome, row, seed, changes) for seed in seeds] for row in rows}
        for row, own in runs.items():
            (steps, *_), returns, seconds = zip(*(run.result() for run in own), strict=True)
            cells = f"{statistics.fmean(returns):.4g} | {', '.join(f'{r:.4g}' for r in returns)}"
            print(f"| {row} | {steps:,} | {cells} | {statistics.median(seconds):.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"of: {'; '.join(ROWS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--set", nargs="+", default=[], help="more overrides")
    arguments = parser.parse_args()
    report(arguments.rows, arguments.seeds, arguments.set)
