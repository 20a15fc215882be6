"""Env steps per second with one remote runner, with and without `sample_while_learning`."""

import turns
import workloads

HALFCHEETAH = workloads.WORKLOADS["halfcheetah"]


def training(overlaps):
    config = workloads.rollcast_config(HALFCHEETAH)
    algorithm = workloads.warmed_up(
        config.env_runners(num_env_runners=1, sample_while_learning=overlaps)
    )

    def iterate():
        algorithm.train()  # untimed, since its batch may have been sampled between two turns
        results = [algorithm.train() for _ in range(10)]
        steps = sum(result["env_runners"]["num_env_steps_sampled"] for result in results)
        return steps, sum(result["time_this_iter_s"] for result in results)

    return iterate


def report(seconds):
    contenders = {overlaps: (None, training, overlaps) for overlaps in (False, True)}
    in_turns, overlapping = turns.rates(contenders, seconds / 4, rounds=9).values()
    print("| Env steps/s | In turns | Sampling while learning | Ratio |\n|---|---|---|---|")
    rates = f"{in_turns:,.0f} | {overlapping:,.0f} | {overlapping / in_turns:.2f}×"
    print(f"| {HALFCHEETAH.env} | {rates} |")
