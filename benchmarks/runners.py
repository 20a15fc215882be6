"""HalfCheetah steps sampled per second by remote runners of 8 envs, with no learning between."""

import turns
import workloads

HALFCHEETAH = workloads.WORKLOADS["halfcheetah"]


def sampling(runners):
    config = workloads.rollcast_config(HALFCHEETAH).env_runners(num_env_runners=runners)
    algorithm = config.training(train_batch_size_per_learner=4096).build_algo()

    def sample():
        before = algorithm.progress.env_steps
        algorithm._sample(algorithm.config.settings().steps_per_env)
        return algorithm.progress.env_steps - before

    return sample


def report(seconds):
    rates = turns.rates({count: (1, sampling, count) for count in (1, 2)}, seconds)
    print("| Runners | Env steps/s | Against one |\n|---|---|---|")
    for count, rate in rates.items():
        print(f"| {count} | {rate:,.0f} | {rate / rates[1]:.2f}× |")
