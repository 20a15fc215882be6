"""The Decision Transformer's returns on public datasets, beside filtered behaviour cloning.

Each figure is the mean of 100 greedy episodes after the last update, for each of three seeds.
"""

import argparse
import concurrent.futures
import multiprocessing
import statistics
from pathlib import Path

SEEDS, EPISODES, SEGMENTS, CONTEXT = (0, 1, 2), 100, 128, 3
CARTPOLE = {"env": "CartPole-v1"}
PENDULUM = {"env": "Pendulum-v1", "actions_in_input_normalized": True}
TASKS = {
    "rllib/cartpole/large.json": (CARTPOLE, 500, [200]),
    "rllib/pendulum/pendulum_expert_sac_50eps.zip": (PENDULUM, 3000, [-120]),
    "rllib/pendulum/*.zip": (PENDULUM, 8000, [-120]),
    "hdf5/cartpole_v1.1.0.h5": (CARTPOLE, 4000, [50, 100, 150]),
}
CLONED_SHARES = (0.1, 1.0)


def returns(path, env, updates, seed, changes):
    from rollcast.algorithms import DTConfig

    recipe = {
        "input_": path,
        "model": {"max_seq_len": CONTEXT},
        "embed_dim": 64,
        "train_batch_size": CONTEXT * SEGMENTS,
        "min_train_timesteps_per_iteration": CONTEXT * SEGMENTS * updates,
        "lr_schedule": [[0, 3e-3], [SEGMENTS * updates, 0]],
        "warmup_updates": 100,
        "grad_clip": 1,
        "evaluation_duration": EPISODES,
        "seed": seed,
    }
    algorithm = DTConfig().update_from_dict(recipe | env | changes).build_algo()
    algorithm.train()
    found = algorithm.evaluate()
    algorithm.stop()
    return [
        own["episode_return_mean"]
        for own in found.get("targets", {"": found["env_runners"]}).values()
    ]


def cell(runs, index=0):
    values = [run.result()[index] for run in runs]
    return f"{statistics.fmean(values):.0f} ({', '.join(f'{value:.0f}' for value in values)})"


def report(folder):
    print(f"{__doc__}\n| Dataset | Updates | Target | DT | Cloning the best 10% | Cloning all |")
    print("|---|---|---|---|---|---|")
    with concurrent.futures.ProcessPoolExecutor(
        mp_context=multiprocessing.get_context("spawn")
    ) as pool:
        rows = []
        for name, (env, updates, targets) in TASKS.items():
            variants = [{"target_return": targets}]
            variants += [{"return_conditioning": False, "top_fraction": s} for s in CLONED_SHARES]
            task = (returns, str(folder / name), env, updates)
            rows.append([[pool.submit(*task, seed, own) for seed in SEEDS] for own in variants])
        for (name, (_, updates, targets)), (own, *cloned) in zip(TASKS.items(), rows, strict=True):
            for index, target in enumerate(targets):
                cells = " | ".join([cell(own, index), *map(cell, cloned)])
                print(f"| `{name}` | {updates:,} | {target} | {cells} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds rllib/ and hdf5/")
    report(parser.parse_args().folder)
