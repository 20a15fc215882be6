"""Time for one greedy CartPole action from a saved policy, beside Stable-Baselines3."""

import tempfile

import numpy as np

import turns
import workloads

CARTPOLE = workloads.WORKLOADS["cartpole"]
OBSERVATIONS = np.random.default_rng(0).uniform(-0.2, 0.2, (200, 4)).astype(np.float32)


def rollcast():
    from rollcast import Policy

    with tempfile.TemporaryDirectory() as folder:
        policy = Policy.load(workloads.rollcast_config(CARTPOLE).build_algo().save_to_path(folder))
    return lambda: len([policy.compute_single_action(obs) for obs in OBSERVATIONS])


def sb3():
    model = workloads.sb3_model(CARTPOLE)
    return lambda: len([model.predict(obs, deterministic=True) for obs in OBSERVATIONS])


def report(seconds):
    own, peer, _ = turns.at_best_thread_count(sb3, [], {"": (1, rollcast)}, seconds / 2)
    print("| Call | µs per action | Against Stable-Baselines3 |\n|---|---|---|")
    for name, rate in {"`Policy.compute_single_action`": own[""], "`predict`": peer}.items():
        print(f"| {name} | {1e6 / rate:.0f} | {rate / peer:.1f}× |")
