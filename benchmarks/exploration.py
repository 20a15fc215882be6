"""How often PPO reaches a sparse goal, with curiosity and without, in 100 greedy episodes."""

import argparse
import concurrent.futures
import multiprocessing
import statistics

EPISODES = 100
# Changes to the preset `mountaincar-curiosity`, and curiosity's weight under them.
TASKS = {
    "MountainCar-v0": ([], None),
    "with 100,000 steps": (["stop.env_steps=1e5"], None),
    "with normalised rewards": (["config.normalize_rewards=true"], 0.05),
    "with raw observations": (["config.normalize_observations=false"], None),
    "MountainCarContinuous-v0": (["env=MountainCarContinuous-v0"], 0.1),
}


def outcome(changes, seed):
    import gymnasium as gym

    from rollcast.algorithms import PPO
    from rollcast.experiment import presets, resolve
    from rollcast.settings import overrides

    given = overrides.parse([f"config.seed={seed}"])
    for change in changes:
        given |= overrides.parse([change])
    study, (plan,) = resolve.load(presets.path_of("mountaincar-curiosity"), given)
    algorithm = PPO(plan.settings.as_dict())
    while algorithm.progress.env_steps < study.stop.env_steps:
        algorithm.train()
    env, goals, total = gym.make(plan.settings.env), 0, 0.0
    for episode in range(EPISODES):
        observation, terminated, truncated = env.reset(seed=episode)[0], False, False
        while not (terminated or truncated):
            action = algorithm.compute_single_action(observation)
            observation, reward, terminated, truncated, _ = env.step(action)
            total += reward
        goals += terminated
    algorithm.stop()
    return goals, total / EPISODES


def report(tasks, seeds, changes):
    print("| Task | Curiosity | Goals reached, by seed | Return |\n|---|---|---|---|")
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(mp_context=context) as pool:
        for task in tasks:
            own, weight = TASKS[task]
            curious = [f"config.curiosity.weight={weight}"] if weight else []
            for label, last in (("yes", curious), ("no", ["config.curiosity=null"])):
                runs = pool.map(outcome, [[*own, *changes, *last]] * len(seeds), seeds)
                goals, returns = zip(*runs, strict=True)
                cells = f"{', '.join(map(str, goals))} | {statistics.fmean(returns):.0f}"
                print(f"| {task} | {label} | {cells} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"of: {'; '.join(TASKS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5, 10))
    parser.add_argument("--set", nargs="+", default=[], dest="changes", help="more overrides")
    report(**vars(parser.parse_args()))
