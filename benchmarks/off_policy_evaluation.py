"""How well `evaluate --data` ranks policies, beside d3rlpy's FQE, and how often its intervals hold.

The policies are trained once, and kept in `--keep`. Nothing else should be running.
"""

import argparse
import itertools
import logging
import time
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr

import rollcast
from logged_problems import PROBLEMS, build
from rollcast.algorithms.off_policy.evaluation.acting import Candidate
from rollcast.algorithms.off_policy.evaluation.evaluator import OffPolicyEvaluator
from rollcast.algorithms.off_policy.evaluation.logs import Logs
from rollcast.engine.saved_data import logs_for
from rollcast.evaluation.players import FunctionPlayer
from run import machine, markdown, replace_table

PEERS_UPDATES = 10_000
# It ranks far better with ten times its default learning rate, so both are shown.
PEERS_SETTINGS = {"d3rlpy": {}, "d3rlpy, tuned": {"learning_rate": 1e-3}}


def estimate(problem, logs, policies):
    """Return the result of `evaluate --data`, and its seconds with nothing fitted beforehand."""
    scaled = logs == problem.logs and problem.reading.get("actions_in_input_normalized", False)
    OffPolicyEvaluator.shared.cache_clear()
    started = time.perf_counter()
    found = rollcast.evaluate(
        policies, data=logs, overrides={"config.actions_in_input_normalized": scaled}
    )
    return found, time.perf_counter() - started


def every_policy(problem):
    """A transformer is named once, since it is estimated at each of its targets."""
    return list(dict.fromkeys(policy for policy, _ in problem.policies.values()))


def held(found, truth):
    """Say for each interval of a return, and of a difference, whether it holds the truth."""
    true = dict(zip((own["policy"] for own in found["policies"]), truth, strict=True))
    returns = [(own["return_interval"], true[own["policy"]]) for own in found["policies"]]
    differences = [
        (own["return"]["interval"], true[own["policy"]] - true[own["baseline"]])
        for own in found["differences"]
    ]
    return [[ends[0] <= x <= ends[1] for ends, x in own if ends] for own in (returns, differences)]


def d3rlpy_estimates(problem, settings):
    """Return its value of each policy, and the seconds for all. It gets standardised inputs and
    rewards, and the policies' actions are looked up at no cost."""
    import d3rlpy

    saved = next(policy for policy, _ in problem.policies.values() if isinstance(policy, str))
    logs = Logs.of(logs_for(rollcast.Policy.load(saved), problem.reading, [problem.logs], {}))
    coding, seen = logs.coding, logs.observations
    seen = (seen - seen.mean(0)) / seen.std(0).clip(1e-6)
    rows = {observation.tobytes(): row for row, observation in enumerate(seen)}

    def encoded(actions):
        unit = coding.to_unit(actions)
        return unit[:, 0].astype(int) if coding.is_discrete else coding.one_hot(unit).astype("f")

    class Lookup:
        """What FQE uses of an algorithm."""

        def __init__(self, actions):
            self.impl, self.actions = self, torch.as_tensor(actions)

        def predict_best_action(self, batch):
            # After a termination d3rlpy passes zeros, and does not use the action.
            return self.actions[[rows.get(own.tobytes(), 0) for own in batch.numpy()]]

    dataset = d3rlpy.dataset.MDPDataset(
        seen,
        encoded(logs.actions),
        logs.rewards / np.sqrt(np.square(logs.rewards).mean()),
        terminals=logs.terminates,
        timeouts=~logs.goes_on & ~logs.terminates,
    )
    values, seconds = [], 0.0
    for name, (policy, target) in problem.policies.items():
        is_saved = isinstance(policy, str)
        player = rollcast.Policy.load(policy) if is_saved else FunctionPlayer("", policy, name)
        actions = encoded(Candidate(player, target).choices(logs).actions)
        d3rlpy.seed(0)
        started = time.perf_counter()
        kind = d3rlpy.ope.DiscreteFQE if coding.is_discrete else d3rlpy.ope.FQE
        fqe = kind(Lookup(actions), d3rlpy.ope.FQEConfig(**settings))
        fqe.build_with_dataset(dataset)
        for _ in range(PEERS_UPDATES):
            fqe.update(dataset.sample_transition_batch(fqe.batch_size))
        values.append(fqe.predict_value(seen[logs.starts], actions[logs.starts]).mean())
        seconds += time.perf_counter() - started
    return np.array(values), seconds


def marks(values, truth, among):
    """Return the rank correlation, and what the highest loses to the truly best of all."""
    lost = (truth.max() - truth[among][values[among].argmax()]) / np.ptp(truth)
    return spearmanr(values[among], truth[among]).statistic, lost


def shown(correlation, lost):
    return f"{correlation:.2f}", f"{lost:.0%}"


def means_of(found):
    """Return the estimated returns, with NaN where there is no figure."""
    return np.array([own["return_mean"] for own in found["policies"]], float)


def ranking(problems, peers):
    yield ["Logs", "Estimator", "Policies", "Rank correlation", "The choice loses", "Seconds"]
    for problem in problems:
        found, seconds = estimate(problem, problem.logs, every_policy(problem))
        truth = problem.true_returns(found["horizon"])
        means = means_of(found)
        for name, true, own in zip(problem.policies, truth, found["policies"], strict=True):
            print(f"{name}: {true:.1f}, estimated {own['return_interval'] or own['why_not']}")
        sound, everyone = ~np.isnan(means), np.ones(len(truth), bool)
        _, alone = estimate(problem, problem.logs, every_policy(problem)[-1])
        count, times = f"{sound.sum()} of {len(truth)}", f"{seconds:.0f} ({alone:.0f} for one)"
        yield [problem.name, "Rollcast", count, *shown(*marks(means, truth, sound)), times]
        for peer, settings in peers.items():
            values, seconds = d3rlpy_estimates(problem, settings)
            times = f"{seconds:.0f} ({seconds / len(truth):.0f} for one)"
            yield ["", peer, "All", *shown(*marks(values, truth, everyone)), times]
            if not sound.all():
                yield ["", "", f"The same {sound.sum()}", *shown(*marks(values, truth, sound)), ""]


def coverage(problems, recordings):
    yield [
        "Logs",
        "Policies with a figure",
        "Returns covered",
        "Differences covered",
        "Median width",
        "Rank correlation: median (lowest)",
        "The choice loses: median (most)",
    ]
    for problem in problems:
        rows, widths, marked = [], [], []
        for logs in [problem.logs, *map(problem.record, range(101, 101 + recordings))]:
            found, _ = estimate(problem, logs, every_policy(problem))
            rows.append(held(found, truth := problem.true_returns(found["horizon"])))
            ends = filter(None, (own["return_interval"] for own in found["policies"]))
            widths += [np.ptp(own) / np.ptp(truth) for own in ends]
            marked.append(marks(means := means_of(found), truth, ~np.isnan(means)))
        returns, differences = ([*itertools.chain(*own)] for own in zip(*rows, strict=True))
        count = f"{len(returns)} of {len(rows) * len(problem.policies)}"
        shares = (np.mean(returns), np.mean(differences), np.median(widths))
        correlations, losses = np.transpose(marked)
        usual, worst = shown(*np.median(marked, axis=0)), shown(correlations.min(), losses.max())
        both = map("{} ({})".format, usual, worst)
        yield [problem.name, count, *(f"{share:.0%}" for share in shares), *both]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds rllib/ and hdf5/")
    parser.add_argument("--keep", type=Path, default=Path("runs/logged-problems"))
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--only", choices=["ranking", "coverage"])
    parser.add_argument("--alone", action="store_true", help="leave d3rlpy out")
    parser.add_argument("--recordings", type=int, default=9, help="new logs of each problem")
    arguments = parser.parse_args()
    logging.getLogger("rollcast").setLevel(logging.ERROR)
    built = [
        build(name, arguments.keep.resolve(), arguments.folder.resolve())
        for name in arguments.problems
    ]
    tables = {
        "ranking": ranking(built, {} if arguments.alone else PEERS_SETTINGS),
        "coverage": coverage(built, arguments.recordings),
    }
    for name in [arguments.only] if arguments.only else tables:
        text = markdown(list(tables[name])) + f"\n\n{machine()}" * (name == "ranking")
        print(f"\n{text}", flush=True)
        if len(built) == len(PROBLEMS) and not arguments.alone:
            replace_table(f"ope_{name}", text)
