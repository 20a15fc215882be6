"""Train presets and baselines on three seeds, and play greedy episodes with the last weights."""

import argparse
import concurrent.futures
import multiprocessing
import statistics
import time

SEEDS = (0, 1, 2)
TOP_LEVEL = "config.tasks=[{env_config: {depth: 4}, max_episode_steps: 7}]"
ALSO_DEEPER = [
    "config.evaluation_duration=1000",
    """config.evaluation_config.tasks=[
        {name: depth-4, env_config: {depth: 4, held_out: true}, max_episode_steps: 7},
        {name: depth-8, env_config: {depth: 8, held_out: true}, max_episode_steps: 11}]""",
]
# Overrides, by a name that starts with the preset's.
ROWS = {
    "cartpole-lstm": ["config.evaluation_duration=100"],
    "cartpole-lstm, with an MLP": [
        "config.evaluation_duration=100",
        "config.model={}",
    ],
    "cue-recall": [],
    "cue-recall, with an MLP": ["config.model={}"],
    "taxi": [],
    "taxi, without masks": ["config.action_mask_source=none"],
    "catch": [],
    "editing": ALSO_DEEPER,
    "editing, top level only": [
        *ALSO_DEEPER,
        TOP_LEVEL,
        "config.task_weights=null",
        "config.curriculum=null",
    ],
    "editing, with an MLP": [
        "config.evaluation_duration=500",
        "config.env_config={observation: flat}",
        "config.model={fcnet_hiddens: [256, 256], fcnet_activation: relu}",
    ],
    "dmc-cartpole": [],
}


def outcome(row, seed, changes):
    from rollcast.algorithms import PPO
    from rollcast.experiment import presets, resolve
    from rollcast.settings import overrides

    common = [f"config.seed={seed}", "config.evaluation_interval=1e9"]  # only at the end
    given = overrides.parse([*ROWS[row], *common]) | overrides.parse(changes)
    study, (plan,) = resolve.load(presets.path_of(row.partition(",")[0]), given)
    algorithm, started = PPO(plan.settings.as_dict()), time.perf_counter()
    while algorithm.progress.env_steps < study.stop.env_steps:
        algorithm.train()
    seconds, found = time.perf_counter() - started, algorithm.evaluate()["env_runners"]
    algorithm.stop()
    returns = {
        task: own["episode_return_mean"] for task, own in found.get("tasks", {"": found}).items()
    }
    return study.stop.env_steps, returns, seconds


def report(rows, seeds, changes):
    print("| Preset | Task | Env steps | Return | By seed | Seconds |\n|---|---|---|---|---|---|")
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(mp_context=context) as pool:
        runs = {row: [pool.submit(outcome, row, seed, changes) for seed in seeds] for row in rows}
        for row, own in runs.items():
            (steps, *_), by_seed, seconds = zip(*(run.result() for run in own), strict=True)
            for task in by_seed[0]:
                returns = [each[task] for each in by_seed]
                cells = [row, task, f"{steps:,}", f"{statistics.fmean(returns):.4g}"]
                cells += [
                    ", ".join(f"{r:.4g}" for r in returns),
                    f"{statistics.median(seconds):.0f}",
                ]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"of: {'; '.join(ROWS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--set", nargs="+", default=[], help="more overrides")
    arguments = parser.parse_args()
    report(arguments.rows, arguments.seeds, arguments.set)
