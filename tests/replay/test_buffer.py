"""The replay buffer, against hand-worked numbers and against plain lists of episodes."""

import collections

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import ENVS, NATIVE, PIXELS
from replaying import all_transitions, begin, draw, extend, trainer_of
from rollcast.collect.collector import Collector
from rollcast.preprocessing.actions import ActionCoding
from rollcast.replay.backend import HOST, Backend
from rollcast.replay.buffer import ReplayBuffer
from rollcast.replay.draws import NO_ROW
from rollcast.replay.from_envs import EnvReplay
from rollcast.replay.layout import Layout
from rollcast.replay.priorities import SumTree

BACKENDS = st.sampled_from([HOST, Backend(torch.device("cpu"))])  # the second runs the GPU's code


def layout(depth=1):
    return Layout({"vector": ((1,), "float32")}, depth, ((), "int64"))


def frames(*numbers):
    return {"vector": np.float32(numbers)[:, None]}


@pytest.mark.parametrize(("is_terminated", "after_the_end"), [(True, 0), (False, 1)])
def test_three_step_returns_by_hand(is_terminated, after_the_end):
    buffer = ReplayBuffer(layout(), 16)
    row = begin(buffer, frames(10))
    extend(buffer, row, frames(11, 12, 13, 14), np.arange(4), np.r_[1, 2, 4, 8], is_terminated)
    extend(buffer, begin(buffer, frames(20)), frames(21), np.r_[9], np.r_[100], False)
    found = all_transitions(buffer, n_step=3, gamma=0.5)
    assert found.obs["vector"].ravel().tolist() == [10, 11, 12, 13, 20]
    assert found.actions.tolist() == [0, 1, 2, 3, 9]
    assert found.rewards.tolist() == [1 + 1 + 1, 2 + 2 + 2, 4 + 4, 8, 100]
    assert found.next_obs["vector"].ravel().tolist() == [13, 14, 14, 14, 21]
    at_the_end = [after_the_end * discount for discount in (1 / 8, 1 / 4, 1 / 2)]
    assert found.discounts.tolist() == [1 / 8, *at_the_end, 1 / 2]


# Runs of steps from three envs in any order: the env, the steps, and how the run ends.
RUNS = st.lists(
    st.tuples(st.integers(0, 2), st.integers(1, 6), st.sampled_from(["", "", "cut", "terminated"])),
    min_size=1,
    max_size=20,
)


def fill(buffer, runs):
    """Each frame holds its own row's number. Returns the episodes' rows, and the terminal ones."""
    running, episodes, terminal = {}, [], set()
    for env, steps, ending in runs:
        if env not in running:
            running[env] = [begin(buffer, frames(buffer.count))]
            episodes.append(running[env])
        rows = buffer.count + np.arange(steps)
        extend(buffer, running[env][-1], frames(*rows), rows, rows % 5, ending == "terminated")
        running[env] += rows.tolist()
        terminal |= {rows[-1]} if ending == "terminated" else set()
        if ending:
            del running[env]
    return episodes, terminal


@given(
    RUNS,
    st.integers(2, 70),
    st.integers(1, 3),
    st.integers(1, 4),
    st.sampled_from([None, 1.0]),
    BACKENDS,
)
def test_it_gives_exactly_the_steps_that_are_still_whole(
    runs, capacity, depth, n_step, alpha, backend
):
    buffer = ReplayBuffer(layout(depth), capacity, alpha, backend)
    episodes, terminal = fill(buffer, runs)
    expected = {}
    for rows in episodes:
        stacks = [[rows[max(t - k, 0)] for k in range(depth)][::-1] for t in range(len(rows))]
        for t in range(len(rows) - 1):
            steps = rows[t + 1 : t + 1 + n_step]
            total = sum(0.5**k * (row % 5) for k, row in enumerate(steps))
            discount = 0.5 ** len(steps) * (steps[-1] not in terminal)
            if stacks[t][0] >= buffer.count - capacity:
                expected[rows[t]] = (stacks[t], steps[0], total, stacks[t + len(steps)], discount)
    rows, obs, actions, rewards, next_obs, discounts, _ = all_transitions(buffer, n_step, 0.5)
    columns = (obs["vector"], actions, rewards, next_obs["vector"], discounts)
    found = zip(*(column.tolist() for column in columns), strict=True)
    assert dict(zip(rows.tolist(), found, strict=True)) == expected
    assert len(buffer) == min(buffer.count, capacity)
    assert set(draw(buffer, 2000).tolist()) == (expected.keys() or {NO_ROW})


@given(RUNS, st.integers(30, 200), st.sampled_from([1, 1, 0.5, 2]), BACKENDS, BACKENDS)
def test_a_restored_buffer_draws_the_same_and_another_size_keeps_the_newest(
    runs, capacity, factor, before, after
):
    def replay(size, backend):
        buffer = ReplayBuffer(layout(2), size, 0.6, backend)
        return EnvReplay(buffer, ActionCoding(gym.spaces.Discrete(999), True))

    saved, restored = replay(capacity, before), replay(int(capacity * factor), after)
    fill(saved.buffer, [*runs, (3, 2, "cut")])
    errors = np.random.default_rng(0).normal(0, 3, 20)
    saved.buffer.set_errors(*map(before.take, (draw(saved.buffer, 20), errors)))
    state = saved.state()
    assert restored.load(state)
    for sha256 in state["segments"]:
        restored.load_segment(sha256, saved.read_segment(sha256))
    old, new = (set(all_transitions(each.buffer).rows.tolist()) for each in (saved, restored))
    assert new <= old if factor < 1 else new >= old
    assert set(draw(restored.buffer, 500).tolist()) <= new
    if factor == 1:
        for each in (saved, restored):
            fill(each.buffer, runs[:2])
        first, second = (draw(each.buffer, 50) for each in (saved, restored))
        assert first.tolist() == second.tolist()
        assert saved.state()["segments"] == restored.state()["segments"]


@given(st.integers(1, 3000), st.lists(st.integers(0, 9), min_size=1, max_size=6), BACKENDS)
def test_a_sum_tree_draws_in_proportion(size, values, backend):
    rng, tree = np.random.default_rng(size), SumTree(size, backend)

    def set_leaves(indices, values):
        tree.set(tuple(map(backend.take, (indices, indices >= 0, values))))

    set_leaves(np.arange(size), np.full(size, 5.0))
    set_leaves(np.arange(size), np.zeros(size))
    leaves = rng.permutation(size)[: len(values)]
    values = np.r_[values[0] + 1, values[1 : len(leaves)]]
    set_leaves(leaves, values)
    counts = collections.Counter(tree.draw(backend.take(rng.random((4000, tree.height)))).tolist())
    assert counts.keys() == set(leaves[values > 0].tolist())
    np.testing.assert_allclose([counts[i] / 4000 for i in leaves], values / values.sum(), atol=0.04)


def test_priorities_and_weights_by_hand():
    buffer = ReplayBuffer(layout(), 8, alpha=0.5)
    row = extend(buffer, begin(buffer, frames(0)), frames(1, 2), np.r_[0, 0], np.r_[0, 0], False)
    buffer.set_errors(np.r_[0, 1], np.r_[-1.0, 16.0])
    extend(buffer, row, frames(3), np.r_[0], np.r_[0], False)  # it gets the largest so far
    shares = np.bincount(draw(buffer, 9000)) / 9000
    np.testing.assert_allclose(shares, [1 / 9, 4 / 9, 4 / 9], atol=0.02)
    np.testing.assert_allclose(buffer.weights(np.arange(3), beta=0.5), [1, 0.5, 0.5], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "changes", "frame"),
    [
        ("SAC", {"env": f"{ENVS}:Camera", **PIXELS, "normalize_observations": True}, (9, 11, 1)),
        ("DQN", {**NATIVE, "max_episode_steps": 5, "rollout_fragment_length": 1}, None),
        ("DQN", {"batch_mode": "complete_episodes", "frame_stack": 2}, None),
        ("DQN", {"env": f"{ENVS}:Locks", "env_config": {"sizes": [4]}, "frame_stack": 2}, None),
        ("DQN", {"env": "ALE/Pong-v5", "max_episode_steps": 9, "model": {}}, (84, 84, 1)),
    ],
    ids=["pixels", "resets take a step", "envs wait", "masks", "atari"],
)
def test_the_buffer_gives_back_what_the_policy_saw(small, monkeypatch, name, changes, frame):
    rollouts, collect = [], Collector.collect

    def recording(*arguments, **options):
        rollouts.append((result := collect(*arguments, **options))[0])
        return result

    def as_bytes(features, index):
        own = features | {"vector": features.get("raw_vector", features["vector"])}
        return b"".join(own[key][index].tobytes() for key in sorted(own.keys() - {"raw_vector"}))

    monkeypatch.setattr(Collector, "collect", recording)
    sizes = {"num_envs_per_env_runner": 2, "min_sample_timesteps_per_iteration": 72}
    sizes |= {"replay_buffer_config": {"capacity": 2000}}
    algorithm = small(name, num_steps_sampled_before_learning_starts=9999, **sizes | changes)
    steps = algorithm.train()["num_env_steps_sampled_lifetime"]
    expected = []
    for rollout in rollouts:
        columns = rollout.columns
        for t, env in np.argwhere(columns["valid"]):
            tail = columns["tail"][t, env]
            after = (rollout.tail_obs, tail) if tail >= 0 else (rollout.obs, (t + 1, env))
            ending = (columns["rewards"][t, env], not columns["terminateds"][t, env])
            expected.append((as_bytes(rollout.obs, (t, env)), as_bytes(*after), *ending))
    buffer = trainer_of(algorithm).experience.from_envs.buffer
    found = all_transitions(buffer)
    assert sorted(expected) == sorted(
        (as_bytes(found.obs, i), as_bytes(found.next_obs, i), found.rewards[i], found.discounts[i])
        for i in range(len(found.rows))
    )
    episodes = algorithm.get_state()["state"]["recent_episodes"]["lifetime_count"] + 2
    assert len(buffer) <= steps + 2 * episodes  # Atari's first stack also has a blank frame
    assert frame is None or buffer.layout.frames["image_0"] == (frame, "uint8")


def test_steps_that_the_buffer_never_got_break_the_episode(small):
    algorithm = small("DQN", env=f"{ENVS}:Counter", n_step=3)
    algorithm.train()
    algorithm.env_runner.collector.collect(5, np.random.default_rng(0))
    algorithm.train()
    found = all_transitions(trainer_of(algorithm).experience.from_envs.buffer, n_step=3)
    before, after = found.obs["vector"].ravel(), found.next_obs["vector"].ravel()
    assert before.tolist() == [*range(24), *range(29, 53)]
    assert (after - before).tolist() == found.rewards.tolist()  # a reward of 1 for each step
