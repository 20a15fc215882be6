import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from rollcast.collect import rewards
from rollcast.collect.episodes import running_returns
from rollcast.engine import losses
from rollcast.engine.advantages import discounted_sums, generalized_advantages, vtrace
from rollcast.optim.adam import FlatAdam
from rollcast.preprocessing.running_mean_std import RunningMeanStd


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [
        # With γ = λ = 0.5, δ = [1 + 1 - 1, 2 + 4 - 2, 3 + 2 - 3] = [1, 4, 2] and γλ = 0.25.
        (0, 0, [1 + 4.5 / 4, 4 + 2 / 4, 2]),
        (0, 1, [1 + 4 / 4, 4, 2]),  # a time limit keeps the bootstrap and cuts the sum
        (1, 0, [1, 0, 2]),  # a termination drops both: δ[1] = 2 - 2
        (1, 1, [1, 0, 2]),
    ],
)
def test_gae_when_the_middle_step_ends_an_episode(terminated, truncated, expected):
    reward, value, next_value = tensor([[1.0, 2, 3], [1, 2, 3], [2, 8, 4]])
    ends = tensor([[0, terminated, 0], [0, truncated, 0]]).bool()
    assert generalized_advantages(reward, value, next_value, *ends, 0.5, 0.5).tolist() == expected


@pytest.mark.parametrize(
    ("ratios", "truncated", "advantages", "targets"),
    [
        # The same steps, with δ = [1, 4, 2]. A ratio above 1 counts as 1, which gives GAE.
        ([1, 3, 1], 0, [2.125, 4.5, 2], [3.125, 6.5, 5]),
        # A[1] = 4 + 0.25 × 0.25 × 2, and A[0] = 1 + 0.25 × 0.5 × A[1].
        ([2, 0.5, 0.25], 0, [1.515625, 4.125, 2], [2.515625, 2 + 4.125 / 2, 3 + 2 / 4]),
        ([0.5, 0.5, 0.25], 1, [1.5, 4, 2], [1 + 1.5 / 2, 2 + 4 / 2, 3 + 2 / 4]),
    ],
)
def test_vtrace(ratios, truncated, advantages, targets):
    reward, value, next_value = tensor([[1.0, 2, 3], [1, 2, 3], [2, 8, 4]])
    ends = tensor([[0, 0, 0], [0, truncated, 0]]).bool()
    found = vtrace(reward, value, next_value, *ends, 0.5, 0.5, tensor(ratios).log())
    assert [each.tolist() for each in found] == [pytest.approx(advantages), pytest.approx(targets)]


@given(st.integers(1, 70), st.integers(0, 99))
def test_the_parallel_scan_equals_the_recursion(steps, seed):
    terms, discounts = np.random.default_rng(seed).random((2, steps, 3))
    discounts[discounts < 0.1] = 0
    expected = terms.copy()
    for t in reversed(range(steps - 1)):
        expected[t] += discounts[t] * expected[t + 1]
    np.testing.assert_allclose(discounted_sums(tensor(terms), tensor(discounts)), expected)


def test_the_clipped_objective_and_its_gradient():
    ratio = tensor([1.5, 0.5, 1.5, 0.5, 1.0], requires_grad=True)
    gain = losses.clipped_objective(ratio, tensor([2.0, 2, -2, -2, 3]), tensor(0.2))
    gain.sum().backward()
    assert gain.tolist() == pytest.approx([2.4, 1.0, -3.0, -1.6, 3.0])
    assert ratio.grad.tolist() == [0, 2, -2, 0, 3]


@pytest.mark.parametrize(
    ("options", "expected", "gradient"),
    [
        ({}, [0.25, 9], [-1, 6]),
        ({"huber_delta": 1.0}, [0.125, 2.5], [-0.5, 1]),
        ({"clip_range": tensor(0.25)}, [0.75**2, 9], [0, 6]),
        ({"cap": tensor(4.0)}, [0.25, 4], [-1, 0]),
    ],
)
def test_value_losses(options, expected, gradient):
    values = tensor([0.5, 4.0], requires_grad=True)
    loss = losses.value_loss(values, tensor([1.0, 1.0]), tensor([0.0, 2.0]), **options)
    loss.sum().backward()
    assert (loss.tolist(), values.grad.tolist()) == (expected, gradient)


def test_the_kl_estimate_is_unbiased():
    old, new = tensor([0.5, 0.5]), tensor([0.8, 0.2])
    estimate = (old * losses.approximate_kl((new / old).log())).sum().item()
    assert estimate == pytest.approx(0.5 * math.log(0.5 / 0.8) + 0.5 * math.log(0.5 / 0.2))


def test_reward_shaping():
    raw = np.array([-3.0, 0.0, 0.25])
    assert rewards.scale_and_clip(raw, 2, False).tolist() == [-6, 0, 0.5]
    assert rewards.scale_and_clip(raw, 2, True).tolist() == [-1, 0, 1]
    assert rewards.scale_and_clip(raw, 2, 1.0).tolist() == [-1, 0, 0.5]
    assert rewards.normalize(raw * 10, RunningMeanStd(9, np.array(5), np.array(4))).tolist() == [
        -10,
        0,
        1.25,
    ]
    ended = np.array([[False], [True], [False]])
    returns, carried = running_returns(np.ones((3, 1)), ended, np.array([4.0]), 0.5)
    assert (returns.ravel().tolist(), carried.tolist()) == ([3, 2.5, 1], [1])


def test_flat_adam_equals_torchs_adamw_with_clipping():
    def network():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))

    own, theirs = network(), network()
    flat = FlatAdam(own, epsilon=1e-5)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in theirs.parameters()]
    adamw = torch.optim.AdamW(groups, lr=0.01, eps=1e-5)
    for inputs in torch.randn(20, 8, 3):
        gradient = flat.gradient(own(inputs).square().mean())
        norm = flat.step(gradient, tensor(0.01), tensor(0.3), tensor(0.1))
        adamw.zero_grad()
        theirs(inputs).square().mean().backward()
        torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.3))
        adamw.step()
    torch.testing.assert_close(own.state_dict(), theirs.state_dict())


def test_dual_clip_and_no_clip_by_hand():
    ratio, advantages = torch.tensor([5.0, 2, 5, 0.5]), torch.tensor([-1.0, -1, 1, -1])
    clip, dual = torch.tensor(0.2), torch.tensor(3.0)
    found = losses.clipped_objective(ratio, advantages, clip, dual)
    assert found.tolist() == pytest.approx([-3, -2, 1.2, -0.8])
    assert losses.clipped_objective(ratio, advantages, None).tolist() == [-5, -2, 5, -0.5]


def test_ppo_ewmas_importance_by_hand():
    proximal, behaviour, present = torch.tensor([[0.2, 0.2], [0.4, 1e-6], [0.3, 0.5]]).log()
    assert losses.importance(proximal, behaviour, present).tolist() == pytest.approx([0.5, 40])
