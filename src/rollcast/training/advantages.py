"""Advantage estimates. Tensors are [time, env]."""

import torch
from torch import Tensor


def generalized_advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: Tensor | float,
    lambda_: Tensor | float,
) -> Tensor:
    """Return generalised advantage estimates (Schulman et al. 2016, arXiv:1506.02438).

        δ[t] = r[t] + γ V(s[t+1]) - V(s[t]),  without V(s[t+1]) after a termination
        A[t] = δ[t] + γ λ A[t+1],             without A[t+1] after an episode's end of any kind

    So a time limit bootstraps from the episode's last observation, and a termination does not.
    """
    deltas = rewards + gamma * next_values * ~terminated - values
    return discounted_sums(deltas, gamma * lambda_ * ~(terminated | truncated))


def discounted_sums(terms: Tensor, discounts: Tensor) -> Tensor:
    """Solve S[t] = terms[t] + discounts[t] S[t+1] in log2(T) vector steps, not T small ones."""
    span = 1
    while span < len(terms):
        terms = torch.cat([terms[:-span] + discounts[:-span] * terms[span:], terms[-span:]])
        discounts = torch.cat([discounts[:-span] * discounts[span:], discounts[-span:]])
        span *= 2
    return terms
