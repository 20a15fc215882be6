"""An action's probability is that of the action as the env gets it."""

import itertools
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy.stats import norm

from helpers import network_for
from mixed_actions import ACTIONS
from rollcast.algorithms.dt.actor import DTActor
from rollcast.nn.heads import QHead
from rollcast.policy import probabilities
from rollcast.policy.actor import Actor
from rollcast.preprocessing.masks import ILLEGAL
from small_transformers import transformer

SEEN = spaces.Box(-1, 1, (1,))
PRICE = spaces.Box(10, 14, (1,))
LOG = np.log


def actor_for(space, **changes):
    return Actor(*network_for(SEEN, space, **changes))


def exploring(actor, outputs, actions):
    return probabilities.exploring(actor, np.tile(outputs, (len(actions), 1)), np.array(actions))


def test_discrete_actions_by_hand():
    actor = actor_for(spaces.Discrete(3, start=5))
    found = exploring(actor, [LOG(1), ILLEGAL, LOG(3)], [5, 6, 7, 8, 4])
    np.testing.assert_allclose(found, [0.25, 0, 0.75, 0, 0])
    actor = actor_for(spaces.MultiDiscrete([2, 3], start=[0, -1]))
    found = exploring(actor, LOG([1, 3, 1, 2, 5]), [[1, -1], [0, 1]])
    np.testing.assert_allclose(found, [3 / 4 * 1 / 8, 1 / 4 * 5 / 8])
    found = exploring(actor_for(spaces.MultiBinary(2)), LOG([3, 1 / 4]), [[1, 0], [0, 1]])
    np.testing.assert_allclose(found, [3 / 4 * 4 / 5, 1 / 4 * 1 / 5])


def test_a_q_network_is_epsilon_greedy_among_legal_actions():
    actor = actor_for(space := spaces.Discrete(4))
    actor.head = QHead(1, space)
    actor.head.epsilon.fill_(0.3)
    found = exploring(actor, [2, ILLEGAL, 2, 1], range(4))
    np.testing.assert_allclose(found, [0.45, 0, 0.45, 0.1], rtol=1e-6)


def test_a_clipped_gaussian_has_a_density_in_the_envs_units_and_mass_on_its_bounds():
    actor = actor_for(PRICE, model={"free_log_std": False})
    found = exploring(actor, [0.5, LOG(0.5)], [[13], [12], [14], [10], [14.1]])  # N(13, 1)
    expected = [norm.pdf(0), norm.pdf(1), norm.sf(1), norm.cdf(-3), 0]
    np.testing.assert_allclose(found, expected)
    unscaled = actor_for(PRICE, normalize_actions=False, model={"free_log_std": False})
    np.testing.assert_allclose(
        exploring(unscaled, [13, 0], [[13], [12], [14], [10], [9]]), expected
    )


def test_a_squashed_gaussian_by_hand():
    actor = actor_for(PRICE, model={"squash_actions": True, "free_log_std": True})
    found = exploring(actor, [0.0], [[12], [13]])
    np.testing.assert_allclose(found, [norm.pdf(0) / 2, norm.pdf(math.atanh(0.5)) / (2 * 0.75)])


@pytest.mark.parametrize("share", [0, 0.3])
@pytest.mark.parametrize(("squash", "mean"), [(False, 0.6), (True, 0.6), (True, 8.0)])
def test_the_probabilities_of_a_nested_action_are_those_of_its_samples(squash, mean, share):
    actor = actor_for(ACTIONS, model={"squash_actions": squash, "free_log_std": False})
    rng, count = np.random.default_rng(0), 40_000
    outputs = np.float32([mean, -0.3, *rng.normal(size=12)])
    rows = np.tile(outputs, (count, 1))
    drawn = actor.head.to_env(actor.head.sample(rows, actor.head.noise(rng, (count,))))
    is_random = rng.random(count) < share
    uniform = [rng.uniform(0, 4, count), *rng.integers([1, 0, 2, 2], [4, 2, 6, 6], (count, 4)).T]
    drawn[is_random] = np.transpose(uniform)[is_random]

    def probability(prices, rest):
        actions = np.array([(price, *each) for each in rest for price in prices])
        own = exploring(actor, outputs, actions)
        return probabilities.mixed(own, share, ACTIONS, actions, None).reshape(len(rest), -1)

    rest = list(itertools.product([1, 2, 3], [0, 1], range(2, 6), range(2, 6)))
    width = 4 / 400
    inside = probability(np.arange(width / 2, 4, width), rest) * width
    on_bounds = probability([0, 4], rest)
    assert on_bounds[:, 1].sum() == pytest.approx(
        np.mean(drawn[:, 0] == 4), abs=0.06 if mean > 1 else 0.01
    )
    assert inside[:, :200].sum() == pytest.approx(
        np.mean((drawn[:, 0] > 0) & (drawn[:, 0] < 2)), abs=0.01
    )
    if mean < 1:  # otherwise the density is too steep for this grid
        totals = inside.sum(1) + on_bounds.sum(1)
        assert totals.sum() == pytest.approx(1, abs=1e-3)
        shares = [(drawn[:, 1:] == each).all(1).mean() for each in rest]
        np.testing.assert_allclose(totals, shares, atol=0.01)


def test_a_transformer_samples_only_its_discrete_parts():
    actor = DTActor(transformer(spaces.Discrete(2, start=1)))
    np.testing.assert_allclose(exploring(actor, LOG([1, 3]), [1, 2]), [0.25, 0.75])
    actor = DTActor(transformer(spaces.Tuple([PRICE, spaces.Discrete(2)])))
    found = exploring(actor, [0.5, 0, 0], [[13, 1], [12, 1]])
    np.testing.assert_array_equal(found, [np.nan, 0])


def test_real_entries_that_are_chosen_for_certain_have_no_density():
    chosen, actions = np.full((2, 1), 13.0), np.array([[13.0], [11.0]])
    own = probabilities.for_certain(PRICE, chosen, actions)
    np.testing.assert_array_equal(own, [np.nan, 0])
    np.testing.assert_allclose(probabilities.mixed(own, 0.2, PRICE, actions, None), [np.nan, 0.05])
    np.testing.assert_allclose(probabilities.mixed(own, 1, PRICE, actions, None), [0.25, 0.25])


def test_random_actions_obey_masks():
    space, actions = spaces.MultiDiscrete([2, 3]), np.array([[1, 0], [1, 2], [1, 1]])
    legal = np.tile(np.bool([1, 1, 1, 0, 1]), (3, 1))
    own = probabilities.for_certain(space, np.tile([1, 0], (3, 1)), actions)
    np.testing.assert_allclose(
        probabilities.mixed(own, 0.2, space, actions, legal), [0.85, 0.05, 0]
    )


def test_random_actions_of_a_box_that_lacks_bounds():
    space = spaces.Box(
        np.float32([0, 1, -np.inf, -np.inf, 3]), np.float32([4, np.inf, 2, np.inf, 3])
    )
    found = probabilities.at_random(space, np.array([[1, 3, 1, 0.5, 3], [1, 0, 1, 0.5, 3]]))
    np.testing.assert_allclose(found, [0.25 * math.exp(-2 - 1) * norm.pdf(0.5), 0])


@pytest.mark.parametrize(
    ("name", "space"),
    [
        ("ppo", spaces.Discrete(3)),
        ("ppo", PRICE),
        ("ppo", spaces.Dict([("b", spaces.MultiDiscrete([2, 2])), ("a", spaces.Discrete(3))])),
        ("sac", PRICE),
        ("dqn", spaces.Discrete(3)),
    ],
)
@pytest.mark.slow
def test_rllibs_own_policies_sample_with_these_probabilities(name, space):
    import importlib

    from rollcast.preprocessing.action_spaces import flat_actions
    from rollcast.rllib.stock.policy import Parts, StockPolicy

    config = getattr(
        importlib.import_module(f"ray.rllib.algorithms.{name}"), f"{name.upper()}Config"
    )()
    config.environment(observation_space=SEEN, action_space=space)
    if name == "dqn":
        config.training(epsilon=0.4)
    torch.manual_seed(0)
    module = config.get_rl_module_spec(spaces={"default_policy": (SEEN, space)}).build()
    policy = StockPolicy.of(Parts.around(module, config, (SEEN, space)), np.random.default_rng(0))
    episode = policy.start_episode()
    drawn = np.array([flat_actions(space, episode.act([1], explore=True), ()) for _ in range(600)])
    outputs = episode.last_step.outputs[0]
    if space == PRICE:
        grid = np.arange(10.005, 14, 0.01)[:, None]
        inside, bounds = (exploring(policy.actor, outputs, each) for each in (grid, [[10], [14]]))
        assert inside.sum() / 100 + bounds.sum() == pytest.approx(1, abs=0.01)
        assert inside[:100].sum() / 100 + bounds[0] == pytest.approx((drawn < 11).mean(), abs=0.06)
    else:
        actions, counts = np.unique(drawn, axis=0, return_counts=True)
        found = exploring(policy.actor, outputs, actions)
        assert found.sum() == pytest.approx(1)
        np.testing.assert_allclose(found, counts / 600, atol=0.06)
