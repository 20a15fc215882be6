import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import tiny_envs
from fake_gpu import FakeGpu
from helpers import NATIVE, network_for, settings
from loops import Recording, collector, learning, rng
from rollcast import InputError, NonFiniteError
from rollcast.algorithms.on_policy.objective import Objective
from rollcast.algorithms.ppo.objective import PPOObjective
from rollcast.collect.rollout import Rollout, shards
from rollcast.engine.minibatches import minibatch_sizes


def test_columns_and_episodes_across_two_rollouts():
    source = collector(env=tiny_envs.Counter, env_config={"length": 3}, reward_scale=10)
    source.collect(2, rng())
    rollout, report = source.collect(5, rng())
    columns = {name: column[:, 0].ravel().tolist() for name, column in rollout.columns.items()}
    assert rollout.obs["vector"][:, 0, 0].tolist() == [2, 0, 1, 2, 0]
    assert columns["terminateds"] == [True, False, False, True, False]
    assert columns["rewards"] == [10] * 5
    assert [rollout.tail_obs["vector"][i].item() for i in columns["tail"] if i >= 0] == [3, 3, 1]
    assert [(t, *outcome[:2]) for t, outcome in report.episodes] == [(0, 3.0, 3)] * 4 + [
        (3, 3.0, 3)
    ] * 4


def test_a_native_envs_reset_rows_count_nowhere():
    changes = {"max_episode_steps": 3, "normalize_observations": True, "normalize_rewards": True}
    _, report = collector(**changes, **NATIVE).collect(8, rng())
    (own,) = report.policies.values()
    assert report.env_steps == own.observations.count == own.returns.count == 4 * 6
    assert {outcome[:2] for _, outcome in report.episodes} == {(3.0, 3)}

    updater, rollout = learning(Recording, steps=8, max_episode_steps=3, num_epochs=1, **NATIVE)
    updater.learn(rollout, 0, rng())
    assert torch.cat([batch["rewards"] for batch in updater.objective.batches]).tolist() == [1] * 24


@pytest.mark.parametrize("mode", ["vector_entry_point", "sync"])
def test_a_time_limit_bootstraps_from_the_episodes_last_observation(mode):
    changes = {"max_episode_steps": 1, "gym_env_vectorize_mode": mode, "lr": 0, "num_epochs": 1}
    updater, rollout = learning(Recording, steps=2, **changes)
    updater.learn(rollout, 0, rng())
    last = rollout.tail_obs["vector"][rollout.columns["tail"][rollout.columns["valid"]]]
    assert np.abs(last[:, 3]).min() > 0.2  # one push has spun the pole, so it is no fresh state
    expected = 1 + 0.99 * updater.objective.network.values(torch.from_numpy(last)).detach()
    targets = torch.cat([batch["value_targets"] for batch in updater.objective.batches])
    torch.testing.assert_close(targets.sort().values, expected.sort().values)


def test_ppos_terms_by_hand():
    _, network = network_for(spaces.Box(0, 1, (1,)), spaces.Discrete(2))
    batch = {
        "obs": torch.zeros(2, 1),  # so both actions have probability 1/2, and the value is 0
        "actions": torch.tensor([0, 1]),
        "action_logp": torch.tensor([0.25, 0.5]).log(),
        "advantages": torch.tensor([1.0, -2.0]),
        "value_targets": torch.tensor([1.0, 3.0]),
        "vf_preds": torch.zeros(2),
    }
    objective = PPOObjective(network, settings(entropy_coeff=0.1))
    assert {name: term.item() for name, term in objective.loss(batch).items()} == pytest.approx(
        {"policy_loss": -(1.2 - 2) / 2, "weighted_vf_loss": 2.5, "entropy_loss": -0.1 * math.log(2)}
    )
    assert objective.logged["clip_fraction"].tolist() == [True, False]


@pytest.mark.parametrize(
    "change",
    [
        {"gamma": 0.5},
        {"lambda": 0.5},
        {"lr": 1e-3},
        {"adam_epsilon": 1e-2},
        {"weight_decay": 0.1},
        {"grad_clip": None},
        {"num_epochs": 3},
        {"minibatch_size": 32},
        {"recompute_advantages": True},
        {"normalize_advantages": False},
        {"clip_param": 1e-4},
        {"dual_clip": 1.0001},
        {"ewma_decay": 0.5, "use_kl_loss": True, "clip_param": None},
        {"entropy_coeff": 0.5},
        {"vf_loss_coeff": 0.01},
        {"value_loss": "huber"},
        {"value_clip_range": 1e-3},
        {"vf_clip_param": 10},
        {"target_kl": 1e-12},
        {"use_kl_loss": True},
        {"reward_scale": 0.1},
        {"clip_rewards": 0.5},
    ],
    ids=str,
)
def test_each_training_setting_changes_the_update(change):
    results = []
    for changes in ({}, {}, change):
        updater, rollout = learning(**changes)
        updater.learn(rollout, 0, rng())
        results.append(updater.optimizer.weights)
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


def test_each_epoch_sees_every_row_once_with_standardised_advantages():
    updater, rollout = learning(Recording, env="Pendulum-v1", minibatch_size=50)
    assert updater.learn(rollout, 0, rng())["num_updates"] == 6
    batches = updater.objective.batches
    assert [len(batch["obs"]["vector"]) for batch in batches] == [43, 43, 42] * 2
    first, second = (torch.cat([b["advantages"] for b in batches[i : i + 3]]) for i in (0, 3))
    assert torch.equal(first.sort().values, second.sort().values)
    assert not torch.equal(first, second)
    assert [first.mean(), first.std(correction=0)] == pytest.approx([0, 1], abs=1e-5)


def test_the_target_kl_ends_the_epochs():
    updater, rollout = learning(num_epochs=9, target_kl=1e-12)
    assert updater.learn(rollout, 0, rng())["num_updates"] == 2


@pytest.mark.parametrize(("target", "factor"), [(1e-12, 1.5), (10, 0.5)])
def test_the_kl_penalty_adapts(target, factor):
    updater, rollout = learning(use_kl_loss=True, kl_coeff=2, kl_target=target)
    used = [updater.learn(rollout, 0, rng())["curr_kl_coeff"] for _ in range(3)]
    assert used == [2, 2 * factor, 2 * factor**2]


def test_schedules_change_the_same_tensors():
    updater, rollout = learning(clip_param=[[0, 0.4], [100, 0.0]])
    clip = updater.objective.current["clip_param"]
    assert updater.learn(rollout, 25, rng())["curr_clip_param"] == pytest.approx(0.3)
    assert clip.item() == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (
            lambda v: {"fine": v.mean(), "odd": v.mean() * math.inf},
            NonFiniteError,
            "`odd`.*step 1 ",
        ),
        (lambda v: {"root": (v * 0).sum().sqrt()}, NonFiniteError, "The gradient"),
        (lambda v: {}, InputError, "at least one"),
        (lambda v: {"rows": v}, InputError, "`rows` should be a scalar"),
    ],
)
def test_a_bad_loss_is_named_and_changes_nothing(loss, error, message):
    class Own(Objective):
        def loss(self, batch):
            return loss(self.network.values(batch["obs"]))

    updater, rollout = learning(Own)
    before = [buffer.clone() for buffer in updater.optimizer.buffers()]
    with pytest.raises(error, match=message):
        updater.learn(rollout, 0, rng())
    torch.testing.assert_close(updater.optimizer.buffers(), before, rtol=0, atol=0)


ON_A_DEVICE = [
    {"recompute_advantages": True, "entropy_coeff": 0.1, "weight_decay": 0.1},
    {"env": "Pendulum-v1", "value_clip_range": 1, "model": {"squash_actions": True}},
    {"env": tiny_envs.Match, "env_config": {"kind": "multi_discrete"}, "vf_clip_param": 1},
    {"env": tiny_envs.Match, "env_config": {"kind": "multi_binary"}, "value_loss": "huber"},
    {"env": "rollcast/CueRecall-v0", "model": {"use_gru": True}, "ewma_decay": 0.9},
    {"env": "rollcast/Catch-v0", "standardize_images": True, "dual_clip": 3},
    {"env": "rollcast/ExpressionEditing-v0", "model": {"graph_layers": 1}},
]


@pytest.mark.parametrize("changes", ON_A_DEVICE)
def test_training_stays_on_the_networks_device(changes):
    with FakeGpu() as gpu:  # which refuses to mix devices
        updater, rollout = learning(device="cuda", num_epochs=1, **changes)
        with gpu.counting() as counts:
            metrics, explained = updater.train(rollout, rng())
        results = [*metrics.values(), explained, *updater.optimizer.buffers()]
        assert {value.device.type for value in results} == {"cuda"}
    assert not counts.waits, counts.where


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("changes", ON_A_DEVICE)
def test_a_gpu_takes_the_cpus_step(changes):
    results = []
    for device in ("cpu", "cuda"):
        updater, rollout = learning(device=device, **changes)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            updater.learn(rollout, 0, rng())
        results.append(updater.optimizer.weights.cpu())
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@given(st.integers(1, 4), st.integers(1, 5), st.integers(1, 6))
def test_shards_hold_every_env_once(runners, envs_each, learners):
    learners = min(learners, runners * envs_each)
    plan = shards([envs_each] * runners, learners)
    envs = [[r * envs_each + i for r, a, b in shard for i in range(a, b)] for shard in plan]
    assert [env for shard in envs for env in shard] == list(range(runners * envs_each))
    assert max(map(len, envs)) - min(map(len, envs)) <= 1


@given(st.lists(st.integers(1, 50), min_size=1, max_size=4), st.integers(1, 20))
def test_minibatches_hold_every_row_and_none_is_empty(rows, wanted):
    sizes = minibatch_sizes(rows, wanted)
    assert sizes.sum(1).tolist() == rows
    assert sizes.min() > 0


def test_splitting_and_joining_a_rollout_keeps_each_rows_next_observation():
    rollout, _ = collector().collect(60, rng())
    joined = Rollout.side_by_side([rollout.envs(0, 1), rollout.envs(1, 4)])
    has_tail = rollout.columns["tail"] >= 0
    tails = [each.tail_obs["vector"][each.columns["tail"][has_tail]] for each in (rollout, joined)]
    assert np.array_equal(*tails)
    assert np.array_equal(joined.obs["vector"], rollout.obs["vector"])
