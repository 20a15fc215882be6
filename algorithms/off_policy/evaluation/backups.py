"""Fitted Q evaluation (Le et al. 2019) for a finite horizon, with a Q that is linear in features.

The value of h more steps is fitted to the reward plus the value of h - 1 more. Each of those fits
is a least-squares solution, since gradient steps leave an error that adds up over the horizon.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rollcast.algorithms.off_policy.evaluation.logs import Logs
from rollcast.preprocessing.spaces import Array

_RIDGE = 1e-3
# Only so many backups go through the rows, to keep values within what the rewards allow. The
# others are products with one small matrix, so the cost hardly grows with the horizon.
_CLIPPED_BACKUPS = 16
_CHUNK_ROWS = 4096  # that are held in float64 at a time


class Fit(NamedTuple):
    first_values: Array
    """The policy's return from each episode's first observation."""
    influence: Array
    """How much each episode moves their mean."""
    td_errors: Array
    """Of each row, for the steps that were left of the horizon."""
    reward_errors: Array


class LinearQ:
    """Regresses on the `features` of the logged steps, [row, feature], for any policy."""

    def __init__(self, logs: Logs, features: Tensor, ridge: float = _RIDGE) -> None:
        self._logs, self._features = logs, features
        self._rewards = torch.from_numpy(logs.rewards).float()
        # Every row shows a reward, but an episode's last may not show what came next.
        self._has_outcome = torch.from_numpy(logs.has_outcome)
        gram = _gram(features) + ridge * len(logs) * torch.eye(features.shape[1])
        self._for_rewards = torch.linalg.inv(gram)
        inverse = torch.linalg.inv(gram - _gram(features[~self._has_outcome]))
        self._for_values = torch.empty_like(features)  # `values @ this` are the weights to fit them
        moments = torch.zeros(len(gram), dtype=torch.float64)
        for start in range(0, len(logs), _CHUNK_ROWS):
            own = features[rows := slice(start, start + _CHUNK_ROWS)].double()
            self._for_values[rows] = own @ inverse
            moments += self._rewards[rows].double() @ own
        self._for_values[~self._has_outcome] = 0
        self._reward_weights = (self._for_rewards @ moments).float()

    def fit(self, chosen: Tensor) -> Fit:
        """`chosen` are the features of each logged observation with the policy's action."""
        logs, for_values, horizon = self._logs, self._for_values, self._logs.horizon
        firsts = chosen[logs.starts]
        following = chosen.roll(-1, 0)
        following[~logs.goes_on] = 0
        transition = for_values.T @ following

        every = math.ceil(horizon / _CLIPPED_BACKUPS)
        weights = torch.zeros(horizon + 1, chosen.shape[1])  # of Q, by the steps that are left
        targets, is_within = dict[int, Tensor](), dict[int, Tensor]()
        for left in range(1, horizon + 1):
            if (horizon - left) % every:
                onward = transition @ weights[left - 1]
            else:
                values = following @ weights[left - 1]
                targets[left] = self._clipped(values, left - 1)
                onward, is_within[left] = targets[left] @ for_values, targets[left] == values
            weights[left] = self._reward_weights + onward
        first_values = self._clipped(firsts @ weights[-1], horizon)

        # The same steps, forward in time, give the mean features of what the policy visits.
        visit, visits = firsts.mean(0), list[Tensor]()
        for left in range(horizon, 0, -1):
            if left in targets:
                visits.append(visit)
                visit = (for_values @ visit * is_within[left]) @ following
            else:
                visits[-1], visit = visits[-1] + visit, visit @ transition
        stacked, lefts = torch.stack(visits), [*reversed(targets)]
        row_weights = self._features @ (self._for_rewards @ stacked.sum(0).double()).float()
        reward_errors = self._rewards - self._features @ self._reward_weights
        value_errors = torch.stack([targets[left] for left in lefts])
        value_errors -= (weights[lefts] - self._reward_weights) @ self._features.T
        by_row = row_weights * reward_errors + (stacked @ for_values.T * value_errors).sum(0)
        by_start = (first_values - first_values.mean()) / len(first_values)

        td_errors = self._td_errors(weights, following).where(self._has_outcome, reward_errors)
        return Fit(
            first_values.double().numpy(),
            logs.by_episode(by_row.numpy()) + by_start.numpy(),
            td_errors.double().numpy(),
            reward_errors.double().numpy(),
        )

    def _td_errors(self, weights: Tensor, following: Tensor) -> Tensor:
        def q(features: Tensor, left: Tensor) -> Tensor:
            chunks = zip(features.split(_CHUNK_ROWS), left.split(_CHUNK_ROWS), strict=True)
            values = [torch.linalg.vecdot(own, weights[steps]) for own, steps in chunks]
            return self._clipped(torch.cat(values), left)

        left = torch.from_numpy(self._logs.horizon - self._logs.t)
        return self._rewards + q(following, left - 1) - q(self._features, left)

    def _clipped(self, values: Tensor, steps: Tensor | int) -> Tensor:
        count, (low, high) = torch.as_tensor(steps), self._logs.reward_range
        return values.clamp(count * low, count * high)


def _gram(features: Tensor) -> Tensor:
    chunks = (own.double() for own in features.split(_CHUNK_ROWS))
    return sum((own.T @ own for own in chunks), torch.zeros((), dtype=torch.float64))
