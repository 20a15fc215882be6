"""How often the 95% intervals of `rollcast compare` hold the truth, in simulated studies.

Scores are drawn from known distributions, so the true IQM and probability of improvement are known.
"""

import argparse
import itertools

import numpy as np

from rollcast.report.comparison.normalizing import normalized
from rollcast.sweep import estimates

# Each draws the scores of the env with that index. A `lead` makes a method better.
SHAPES = {
    "normal": lambda rng, env, n, lead: rng.normal(0.3 + 0.2 * env + lead, 0.15, n),
    "skewed": lambda rng, env, n, lead: rng.lognormal(-1 + 0.2 * env + 3 * lead, 0.7, n),
    "at a ceiling": lambda rng, env, n, lead: rng.normal(1 - 0.2 * env + lead, 0.25, n).clip(max=1),
    "3 in 10 fail": lambda rng, env, n, lead: rng.normal(
        np.where(rng.random(n) < 0.3 - lead, 0.2, 0.9 - 0.1 * env), 0.05
    ),
}
COLUMNS = {
    "percentile": "IQM, percentile interval",
    "iqm": "IQM",
    "by_range": "IQM, no reference scores",
    "improvement": "Probability of improvement",
    "false_verdict": "Equal methods told apart",
}
LEAD = 0.15


def coverage(shape, envs, seeds, studies, resamples=1000):
    """Return each of the `COLUMNS`, as a share of that many studies."""
    rng = np.random.default_rng([list(SHAPES).index(shape), envs, seeds])

    def draw(count, lead=0.0):
        return [SHAPES[shape](rng, env, count, lead) for env in range(envs)]

    def holds(interval, truth):
        return interval[0] <= truth <= interval[1]

    def interval_of(first, second):
        found = estimates.probability_of_improvement(first, second)
        return estimates.improvement_interval(found, [(seeds, seeds)] * envs)

    def true_iqm(scores):
        ordered = np.sort(np.ravel(scores))
        return ordered[len(ordered) // 4 : -len(ordered) // 4].mean()

    population = np.array(draw(200_000))
    truth, quantiles = true_iqm(population), np.sort(population)[:, 50::100]
    true_improvement = (np.sign(draw(200_000, LEAD) - population).mean() + 1) / 2
    rows = []
    for _ in range(studies):
        own, equal, better = draw(seeds), draw(seeds), draw(seeds, LEAD)
        found = estimates.iqm(own, resamples)
        # With no reference scores, the study's own scores set the scale, also of the truth.
        ends = [(min(*a, *b), max(*a, *b)) for a, b in zip(own, better, strict=True)]
        scaled, scaled_truth = (
            [normalized(scores, *pair) for scores, pair in zip(each, ends, strict=True)]
            for each in (own, quantiles)
        )
        rows.append(
            [
                holds(found.percentile_interval, truth),
                holds(found.interval, truth),
                holds(estimates.iqm(scaled, resamples).interval, true_iqm(scaled_truth)),
                holds(interval_of(better, own), true_improvement),
                not holds(interval_of(equal, own), 0.5),
            ]
        )
    return dict(zip(COLUMNS, np.mean(rows, axis=0), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=500, help="for each shape of the scores")
    parser.add_argument("--envs", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 5, 10])
    arguments = parser.parse_args()
    print(f"The mean over {len(SHAPES)} shapes of scores, and in brackets the worst of them.\n")
    print(f"| Envs | Seeds | {' | '.join(COLUMNS.values())} |\n{'|---' * (len(COLUMNS) + 2)}|")
    for envs, seeds in itertools.product(arguments.envs, arguments.seeds):
        found = [coverage(shape, envs, seeds, arguments.studies) for shape in SHAPES]
        cells = []
        for column in COLUMNS:
            shares = [each[column] for each in found]
            worst = max(shares) if column == "false_verdict" else min(shares)
            cells.append(f"{np.mean(shares):.0%} ({worst:.0%})")
        print(f"| {envs} | {seeds} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
