"""The model, its buffer and its trainer, with no algorithm around them."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from helpers import ENVS, NATIVE, settings
from loops import collector, rng
from rollcast import InputError, NonFiniteError
from rollcast.algorithms.dynamics import state as model
from rollcast.algorithms.dynamics.buffer import WindowBuffer, of_episode, transitions
from rollcast.algorithms.dynamics.builders import build_network
from rollcast.algorithms.dynamics.network import GaussianMixture
from rollcast.algorithms.dynamics.settings import DynamicsSettings
from rollcast.algorithms.dynamics.trainer import DynamicsTrainer, losses
from rollcast.optim.collectives import Collectives
from rollcast.preprocessing.features import concat_features, index_features
from rollcast.preprocessing.spec import PolicySpec

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
TINY = {"model": {"fcnet_hiddens": [8], "cell_size": 4}, "window_length": 3, "max_epochs": 1}


def trainer(action_space=None, features=1, lanes=1, **changes):
    own = DynamicsSettings.parse(TINY | {"minimum_dataset_size": 2} | changes)
    observations = spaces.Box(-np.inf, np.inf, (features,))
    spec = PolicySpec.of(settings(), observations, action_space or spaces.Discrete(2))
    return DynamicsTrainer(build_network(own, spec, 0), own, Collectives(), lanes)


def episode(obs, actions=None, rewards=None):
    obs = np.array(obs, float).reshape(len(obs), -1)
    actions = np.zeros(len(obs)) if actions is None else np.array(actions)
    rewards = np.zeros(len(obs)) if rewards is None else np.array(rewards)
    return of_episode(obs, actions.reshape(len(obs), -1), rewards)


def silenced(network):
    """It then predicts no change, even odds, and rewards around 0."""
    for parameter in network.heads.parameters():
        parameter.detach().zero_()
    return network


def test_a_mixture_by_hand():
    logits, means = torch.tensor([[0.0, math.log(3)]]), torch.tensor([[0.0, 2.0]])
    mixture = GaussianMixture(logits, means, torch.tensor([[0.0, math.log(2)]]))
    # N(0; 0, 1) = 0.39894 and N(0; 2, 4) = 0.12099
    density = mixture.log_prob(torch.zeros(1)).exp().item()
    assert density == pytest.approx(0.25 * 0.39894 + 0.75 * 0.12099, abs=1e-5)
    assert mixture.mean.item() == pytest.approx(1.5)


def test_the_losses_by_hand_and_their_weights():
    weights = {"obs_loss_coef": 2, "action_loss_coef": 3, "reward_loss_coef": 5}
    own = trainer(model={"obs_scale": 1, "cell_size": 4}, **weights)
    steps = episode([1, 2, 5], [0, 1, 0], [1, 2, 3])
    window = {name: torch.from_numpy(rows)[None] for name, rows in steps.items()}
    found = losses(silenced(own.network), window | {"hidden": torch.zeros(1, 4)})
    log_scale = math.log(1 + math.e**3) - 3
    expected = [
        HALF_LOG_2PI + (1 + 9) / 2 / 2,  # the changes are 1 and 3, and the last is not known
        math.log(2),
        HALF_LOG_2PI + log_scale + (1 + 4 + 9) / 3 / 2 / math.exp(2 * log_scale),
    ]
    assert found.tolist() == pytest.approx(expected)

    own.add([steps])
    metrics = own.train(0, rng())
    total = sum(weight * metrics[name[:-5]] for name, weight in weights.items())
    assert metrics["total_loss"] == pytest.approx(total)


@given(
    st.integers(2, 12),
    st.integers(2, 5),
    st.lists(st.tuples(st.integers(0, 1), st.lists(st.booleans(), max_size=15)), max_size=8),
)
def test_windows_are_all_the_runs_of_kept_steps_within_an_episode(capacity, length, additions):
    buffer, added, clock = WindowBuffer(2, capacity), ([], []), itertools.count()
    for lane, firsts in additions:
        rows = [(next(clock), first) for first in firsts]
        added[lane].extend(rows)
        ids = np.array([number for number, _ in rows], int)
        buffer.add(lane, {"obs": ids, "hidden": -ids, "first": np.array(firsts, bool)})
    expected = [
        [number for number, _ in run]
        for kept in (rows[-capacity:] for rows in added)
        for run in (kept[start : start + length] for start in range(len(kept) - length + 1))
        if not any(first for _, first in run[1:])
    ]
    rebuilt = WindowBuffer(2, capacity)
    for lane, steps in enumerate(buffer.contents() if additions else ()):
        rebuilt.add(lane, steps)
    for each in (buffer, rebuilt):
        starts = each.window_starts(length)
        assert len(starts) == len(expected)
        if expected:
            windows = each.windows(starts, length)
            assert windows["obs"].tolist() == expected
            assert (-windows["hidden"]).tolist() == [window[0] for window in expected]


def test_an_epoch_draws_no_window_twice(monkeypatch):
    own, drawn = trainer(windows_per_epoch=40, windows_per_update=16, max_epochs=2), []
    own.add([episode(range(50))])
    windows = own.buffer.windows
    monkeypatch.setattr(own.buffer, "windows", lambda s, n: drawn.append(s[:, 1]) or windows(s, n))
    assert own.train(0, rng())["num_updates"] == 2 * 3
    assert [len(set(starts)) for starts in drawn] == [40, 40]
    assert set(drawn[0]) != set(drawn[1])


def test_stored_hidden_states_go_on_across_batches_and_restart_with_an_episode(monkeypatch):
    own = trainer(lanes=2)
    monkeypatch.setattr(own, "_update_standardizers", lambda _: None)  # they would change inputs
    lengths = [(4, 1, 6), (9, 3)]
    lanes = [
        concat_features([episode(rng().normal(size=n), np.arange(n) % 2) for n in e])
        for e in lengths
    ]
    for part in (np.s_[:3], np.s_[3:7], np.s_[7:]):
        own.add([index_features(lanes[0], part), index_features(lanes[1], part)])
    for lane in own.buffer.contents():
        for row, (obs, action) in enumerate(zip(lane["obs"], lane["actions"], strict=True)):
            if lane["first"][row]:
                hidden = own.network.initial_hidden(1)
            np.testing.assert_allclose(lane["hidden"][row], hidden.detach()[0], atol=1e-6)
            inputs = (torch.from_numpy(each)[None] for each in (obs, action))
            hidden = own.network.step(*inputs, hidden).hidden
        assert abs(lane["hidden"]).max() > 0.01


def test_training_waits_for_enough_steps_and_for_enough_new_ones():
    own = trainer(minimum_dataset_size=30, minimum_new_data_count=20)
    updates = []
    for _ in range(6):
        own.add([episode(range(10))])
        updates.append(own.train(0, rng())["num_updates"])
    assert updates == [0, 0, 1, 0, 1, 0]


def test_the_gradient_norm_is_logged_before_clipping():
    norms = []
    for limit in (None, 1e-3):
        own = trainer(grad_clip=limit)
        own.add([episode(rng().normal(size=20))])
        norms.append(own.train(0, rng())["gradients_default_optimizer_global_norm"])
    assert norms[0] == norms[1] > 1e-2
    mean = own.optimizer.state()["mean"]
    assert math.sqrt(sum((part**2).sum() for part in mean.values())) == pytest.approx(1e-4, 1e-3)


def test_a_non_finite_gradient_stops_training_and_spares_the_weights():
    own = trainer()
    own.add([episode(range(9))])
    before = own.optimizer.weights.clone()
    own.network.heads.bias.register_hook(lambda gradient: gradient * math.inf)
    with pytest.raises(NonFiniteError, match="The gradient became .* of the dynamics model"):
        own.train(0, rng())
    assert torch.equal(own.optimizer.weights, before)


def test_a_window_longer_than_every_episode_is_refused():
    own = trainer(window_length=5)
    own.add([index_features(episode(range(3)), np.s_[:3])])
    assert own.train(0, rng())["num_updates"] == 0  # that episode may yet grow
    own.add([concat_features([episode(range(3))] * 4)])
    with pytest.raises(InputError, match="`window_length` .5. is longer than every episode"):
        own.train(0, rng())


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (spaces.Discrete(3, start=5), 7),
        (spaces.MultiDiscrete([2, 3], start=[0, -1]), [1, -1]),
        (spaces.MultiBinary(2), [1, 0]),
        (spaces.Box(10, 20, (2,)), [12, 18]),
    ],
)
def test_the_action_head_fits_the_space(space, action):
    own = trainer(space, max_epochs=60, lr=0.02)
    coded = own.network.actions.encode(np.array([action] * 20))
    own.add([episode(np.zeros(20), coded)])
    own.train(0, rng())
    assert own.train(0, rng())["action_loss"] < (-2 if isinstance(space, spaces.Box) else 0.05)


def test_the_hidden_state_carries_what_the_observation_lacks():
    """The reward is the observation of three steps earlier."""
    own, random = trainer(window_length=8, max_epochs=40, lr=0.02, model={"cell_size": 16}), rng()
    for _ in range(6):
        bits = random.integers(2, size=(20, 7))
        own.add([concat_features([episode(b, None, np.r_[0, 0, 0, b[:-3]]) for b in bits])])
        own.train(0, random)
    obs = torch.tensor([1.0, 0, 1, 0, 0, 0, 0]).view(7, 1, 1)
    predicted = own.network(obs, obs * 0, own.network.initial_hidden(1)).reward.mean
    assert predicted.tolist() == pytest.approx([0, 0, 0, 1, 0, 1, 0], abs=0.2)


def test_errors_by_hand():
    network = silenced(trainer().network)
    network.heads.bias.detach()[0] = 1  # it predicts a rise of 1
    episodes = [episode([0, 1, 4]), episode([3, 7])]  # the variance is 6
    found = model.errors(network, episodes, k=2)
    expected = [(0 + 4 + 9) / 3 / 6, (1 + 9 + 16) / 3 / 6, 4 / 6, 16 / 6]
    assert [found[name] for name in model.ERROR_NAMES] == pytest.approx(expected)
    assert math.isnan(model.errors(network, episodes, k=3)["k_step_mse"])


def test_a_rollout_gives_raw_steps_and_each_episodes_last_observation():
    env = {"env": f"{ENVS}:Counter", "env_config": {"length": 3}, "num_envs_per_env_runner": 1}
    source = collector(**env, normalize_observations=True, frame_stack=2)
    network = build_network(DynamicsSettings(), source.actor.spec, 0)
    first, second = (source.collect(1, rng())[1].policies["default_policy"] for _ in range(2))
    source.actor.set_observation_stats(first.observations + second.observations)
    (lane,), next_obs = transitions(source.collect(3, rng(), keeps_raw=True)[0], network)
    assert lane["obs"].ravel().tolist() == [2, 3, 0, 1]
    assert lane["first"].tolist() == [False, False, True, False]
    assert lane["acted"].tolist() == [True, False, True, True]
    assert next_obs.ravel().tolist() == [3, 1, 2]


def test_a_native_envs_reset_steps_stay_out():
    source = collector(max_episode_steps=3, **NATIVE)
    network = build_network(DynamicsSettings(), source.actor.spec, 0)
    parts = [transitions(source.collect(n, rng(), keeps_raw=True)[0], network) for n in (3, 5)]
    lane = concat_features([part.by_env[0] for part in parts])
    assert lane["first"].tolist() == [True, False, False, False] * 2
    moved = lane["obs"][:-1, 0] + 0.02 * lane["obs"][:-1, 1]  # CartPole's own rule
    np.testing.assert_allclose(
        moved[~lane["first"][1:]], lane["obs"][1:][~lane["first"][1:], 0], atol=1e-6
    )


@pytest.mark.parametrize("space", [spaces.Discrete(2), spaces.Box(-1, 1, (1,))])
def test_the_traced_step_equals_the_plain_one_on_uneven_minibatches(monkeypatch, tmp_path, space):
    def keep_graph(graph, inputs, options, file):  # the slow tests compile it
        file.touch()
        runner = SimpleNamespace(run=lambda tensors: graph(*tensors))
        monkeypatch.setattr(torch._C._aoti, "AOTIModelContainerRunnerCpu", lambda *_: runner)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("rollcast.optim.tracing.build_library", keep_graph)
    monkeypatch.setattr("rollcast.optim.compiled_step.missing_requirement", lambda: None)
    results = []
    for accelerate in (False, True):
        own = trainer(space, windows_per_update=8)
        own.accelerate(accelerate)
        own.add([episode(rng().normal(size=24), np.arange(24) % 2)])
        results.append(own.train(0, rng()))
    assert results[0]["num_updates"] == 3  # of 8, 8 and 7 windows
    assert results[1] == pytest.approx(results[0], rel=1e-4)
