"""The estimators of off-policy evaluation, on a small MDP that is worked by hand."""

import dataclasses

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rollcast.algorithms.off_policy.evaluation.backups import LinearQ
from rollcast.algorithms.off_policy.evaluation.figures import Figure
from rollcast.algorithms.off_policy.evaluation.importance import Importance, ImportanceWeights
from rollcast.algorithms.off_policy.evaluation.logs import Logs
from rollcast.preprocessing.actions import ActionCoding

A, B, ENDS = 0, 1, "terminated"
# Steps are (state, action, its probability, reward). The policy to judge always takes action 1.
EPISODES = [
    [(A, 1, 0.5, 1), (B, 1, 0.25, 4)],
    [(A, 1, 0.5, 3), (B, 0, 0.75, 0)],
    [(A, 0, 0.5, 0), (A, 1, 0.5, 2)],
    [(A, 1, 0.5, 2), ENDS],
]


def logs_of(episodes):
    steps = [[step for step in own if step != ENDS] for own in episodes]
    states, actions, probabilities, rewards = np.concatenate(steps, dtype=float).T
    return Logs(
        np.eye(2, dtype=np.float32)[states.astype(int)],
        actions[:, None],
        rewards,
        np.array([*map(len, steps)]),
        np.array([own[-1] == ENDS for own in episodes]),
        spaces.Discrete(2),
        ActionCoding(spaces.Discrete(2), False),
        probabilities,
    )


def tabular(logs):
    """With a feature for each state and action, least squares takes the means of a table."""
    states = logs.observations.argmax(1)
    logged, chosen = (torch.eye(4)[2 * states + a] for a in (logs.actions[:, 0].astype(int), 1))
    return LinearQ(logs, logged, ridge=1e-9).fit(chosen)


def weights_of(logs):
    return ImportanceWeights(logs, logs.actions[:, 0] / logs.action_probs)


def random_episodes(count, horizon, rng):
    def episode():
        steps, state = [], rng.integers(2)
        while len(steps) < horizon:
            action = int(rng.random() < 0.8)
            steps.append((state, action, 0.8 if action else 0.2, state + action + rng.normal()))
            if rng.random() < 0.02:
                return [*steps, ENDS]
            state = int(rng.random() < 0.2 + 0.5 * action)
        return steps

    return [episode() for _ in range(count)]


def test_fitted_q_evaluation():
    # In A, action 1 earns (1 + 3 + 2 + 2) / 4, and two of its three known outcomes are B, worth 4.
    fit = tabular(logs_of(EPISODES))
    assert fit.first_values == pytest.approx([2 + 2 / 3 * 4] * 4)
    # The third episode begins with Q(A, 0) = 0 + Q₁(A, 1) = 2.
    errors = [1 + 4 - 14 / 3, 0, 3 + 4 - 14 / 3, 0, 0, 0, 2 - 14 / 3]
    assert fit.td_errors == pytest.approx(errors, abs=1e-5)


def test_weighted_importance_sampling():
    # The weights are 2, 2, 0, 2 at the first step, and 8, 0, 0 and the ended one's 2 at the second.
    weights = weights_of(logs := logs_of(EPISODES))
    assert weights.total(logs.rewards).mean == pytest.approx((2 + 6 + 4) / 6 + 8 * 4 / 10)
    assert weights.effective_sample_size == pytest.approx((8 + 2) ** 2 / (64 + 4))
    assert weights.mean == pytest.approx(10 / 4)


def test_the_doubly_robust_estimate_corrects_a_wrong_q():
    weights = weights_of(logs := logs_of(EPISODES))
    fit = tabular(logs)
    assert weights.doubly_robust(fit.first_values, fit.td_errors).mean == pytest.approx(14 / 3)
    # This Q is 5 with two steps left and 1 with one, so r + V' - Q is as follows.
    errors = np.array([1 + 1 - 5, 4 - 1, 3 + 1 - 5, 0 - 1, 0 + 1 - 5, 2 - 1, 2 - 5])
    found = weights.doubly_robust(np.full(4, 5.0), errors).mean
    assert found == pytest.approx(5 + 2 * (-3 - 1 - 3) / 6 + 8 * 3 / 10)


def test_an_unfinished_episode_does_not_lower_the_logs_return():
    def known(episodes):
        logs = logs_of(episodes)
        return ImportanceWeights(logs, np.ones(len(logs))).total(logs.rewards)

    whole = known(EPISODES)
    assert whole.mean == pytest.approx((5 + 3 + 2 + 2) / 4)
    assert whole.margin == pytest.approx(3.1824 * np.std([5, 3, 2, 2], ddof=1) / 2, rel=1e-4)
    # Four of five go on, and the three that the logs follow earn 2 on average.
    assert known([*EPISODES, [(A, 1, 0.5, 4)]]).mean == pytest.approx(10 / 5 + 4 / 5 * 2)


def test_a_last_steps_ending_may_be_a_time_limit_and_is_not_learned():
    flagged = [own if ENDS in own else [*own, ENDS] for own in EPISODES]
    assert tabular(logs_of(flagged)).first_values == pytest.approx([14 / 3] * 4)


@pytest.mark.parametrize("horizon", [3, 40])  # the longer has backups that skip the rows
def test_an_episodes_influence_is_what_leaving_it_out_changes(horizon):
    episodes = random_episodes(200, horizon, np.random.default_rng(horizon))

    def figures(own):
        fit = tabular(logs := logs_of(own))
        by_weights = ImportanceWeights(logs, 0.95 + 0.0625 * logs.actions[:, 0]).total(logs.rewards)
        return Figure(fit.first_values.mean(), fit.influence), by_weights

    without = [figures(episodes[:n] + episodes[n + 1 :]) for n in range(12)]
    for whole, others in zip(figures(episodes), zip(*without, strict=True), strict=True):
        changes = [whole.mean - other.mean for other in others]
        assert whole.influence[:12] == pytest.approx(changes, abs=0.15 * np.std(changes))


def test_importance_sampling_gives_no_figure_from_few_or_unfit_weights():
    logs = logs_of(random_episodes(400, 3, np.random.default_rng(0)))
    fit, always = tabular(logs), logs.actions[:, 0]

    def estimate(likely, **changes):
        own = dataclasses.replace(logs, **changes)
        return Importance.of(own, likely, fit.first_values, fit.td_errors)

    truth = 1.5 + 0.98 * 1.7 + 0.98**2 * 1.7
    for figure in estimate(always)[1:3]:
        assert abs(figure.mean - truth) < figure.margin < 0.4
    assert "Too few episodes" in estimate((1 - always) * (logs.episode < 200)).why_not
    assert "mean weight is 0.1" in estimate(always * 0.5).why_not
    assert "400 of the" in estimate(always, action_probs=np.where(logs.t, 0.8, np.nan)).why_not


def test_a_difference_cancels_the_luck_that_two_figures_share():
    luck, fits = np.array([3.0, -1, -2]), np.array([9.0, 10, 11])
    difference = Figure(12, luck, fits + 2) - Figure(10, luck, fits)
    assert difference.interval == (2, 2)
    # t is 4.303 for three values, the episodes' variance 14 * 3 / 2, and the fits' deviation 1.
    assert Figure(10, luck, fits).margin == pytest.approx(4.303 * np.hypot(21**0.5, 1.5), rel=1e-3)
    assert Figure(10, luck, limits=(0, 11)).interval == (0, 11)
