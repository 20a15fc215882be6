"""Train the multi-agent presets, and score the last weights with `rollcast.evaluate`."""

import argparse
import concurrent.futures
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

SEEDS = (1, 2, 3)
PERFECT = f"{Path(__file__).parent.parent}/examples/tictactoe.py:perfect"


def per_agent(result):
    return statistics.fmean(result["agent_returns"].values())


def weaker_agent(result):
    return min(result["agent_returns"].values())


def win_rate(result):
    return result["win_rate"]


def games_lost(result):
    return result["losses"]


# By a name that starts with the preset's: overrides, arguments of `evaluate`, and the figure.
ROWS = {
    "simple-spread": ([], {"episodes": 300}, per_agent),
    "simple-spread, without the central critic": (
        ["config.central_critic=false"],
        {"episodes": 300},
        per_agent,
    ),
    "multi-agent-cartpole": ([], {"episodes": 50}, weaker_agent),
    "connect-four": ([], {"episodes": 1000, "opponent": "random"}, win_rate),
    "tic-tac-toe": ([], {"episodes": 2000, "opponent": PERFECT}, games_lost),
}


def outcome(row, seed, changes):
    import rollcast
    from rollcast.algorithms import PPO
    from rollcast.experiment import presets, resolve
    from rollcast.settings import overrides

    own, arguments, figure = ROWS[row]
    common = [f"config.seed={seed}", "config.evaluation_interval=1e9"]
    given = overrides.parse([*own, *common]) | overrides.parse(changes)
    spec, (trial,) = resolve.load(presets.path_of(row.partition(",")[0]), given)
    algorithm, started = PPO(trial.settings.as_dict()), time.perf_counter()
    while algorithm.progress.env_steps < spec.stop.env_steps:
        algorithm.train()
    seconds = time.perf_counter() - started
    with tempfile.TemporaryDirectory() as folder:
        result = rollcast.evaluate(algorithm.save_to_path(folder), **arguments)
    algorithm.stop()
    return spec.stop.env_steps, figure(result), seconds


def report(rows, seeds, changes, processes):
    print("| Preset | Env steps | Figure | Mean | By seed | Seconds |\n|---|---|---|---|---|---|")
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(processes, mp_context=context) as pool:
        runs = {row: [pool.submit(outcome, row, seed, changes) for seed in seeds] for row in rows}
        for row, own in runs.items():
            (steps, *_), figures, seconds = zip(*(run.result() for run in own), strict=True)
            cells = [row, f"{steps:,}", ROWS[row][2].__name__.replace("_", " ")]
            cells += [f"{statistics.fmean(figures):.4g}", ", ".join(f"{f:.4g}" for f in figures)]
            print(f"| {' | '.join(cells)} | {statistics.median(seconds):.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"of: {'; '.join(ROWS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--set", nargs="+", default=[], help="more overrides")
    parser.add_argument("--processes", type=int, help="by default, one for each core")
    arguments = parser.parse_args()
    report(arguments.rows, arguments.seeds, arguments.set, arguments.processes)
