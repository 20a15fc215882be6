"""Rollouts are added without a loop, and batches drawn with fixed shapes, on either backend."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from replaying import begin, draw, extend
from rollcast.arrays import to_numpy
from rollcast.collect.rollout import Rollout
from rollcast.preprocessing.actions import ActionCoding
from rollcast.replay.backend import HOST, Backend
from rollcast.replay.buffer import ReplayBuffer
from rollcast.replay.draws import KeyedDraws
from rollcast.replay.from_envs import EnvReplay
from rollcast.replay.layout import Layout

TORCH = Backend(torch.device("cpu"))  # which runs the GPU's code
CODING = ActionCoding(gym.spaces.Discrete(9, start=3), True)


def layout(depth):
    frames = {"vector": ((1,), "float32"), "image_0": ((1, 2, 1), "uint8"), "mask": ((1,), "bool")}
    return Layout(frames, depth, ((), "int64"), ("cost",))


def features(stacks):
    stacks = np.float32(stacks)
    image = np.stack([stacks, stacks + 1], -2)[..., None, :, :].astype(np.uint8)
    return {
        "vector": -stacks,
        "raw_vector": stacks,
        "image_0": image,
        "mask": stacks[..., -1:] > 99,
    }


class Scripted:
    """Makes random rollouts, and adds their steps to a plain buffer one at a time."""

    def __init__(self, num_envs, depth, seed):
        self.plain, self.depth = ReplayBuffer(layout(depth), 9999), depth
        self.rng, self.heads = np.random.default_rng(seed), [None] * num_envs
        self.stacks, self.waits = [self.first_stack() for _ in self.heads], [0] * num_envs

    def first_stack(self):
        """Like Atari's, it may have frames that differ."""
        return np.sort(self.rng.choice(self.rng.integers(200, size=2), self.depth)).tolist()

    def frames(self, numbers, stack):
        own = features(np.array(numbers)[:, None])
        mask = np.full((len(numbers), 1), stack[-1] > 99)
        return {"vector": own["raw_vector"], "image_0": own["image_0"], "mask": mask}

    def rollout(self, steps):
        rng, shape = self.rng, (steps, len(self.heads))
        columns = {name: np.zeros(shape, bool) for name in ("valid", "terminateds", "truncateds")}
        columns |= {"env_rewards": rng.normal(size=shape), "cost": np.float32(rng.random(shape))}
        columns |= {"env_actions": rng.integers(3, 12, shape), "tail": np.full(shape, -1)}
        columns["under_way"] = np.tile([head is not None for head in self.heads], (steps, 1))
        obs, tails = np.zeros((*shape, self.depth)), [[0] * self.depth]  # which no row names
        for env in range(shape[1]):
            if rng.random() < 0.2:  # its runner was replaced
                self.heads[env], self.stacks[env] = None, [200 + rng.integers(50)] * self.depth
                self.stacks[env][-1] += 0.5 + rng.random() / 4
            for t in range(steps):
                obs[t, env] = self.stacks[env]
                if self.waits[env]:
                    self.waits[env] -= 1
                    continue
                following, is_over = self.step(env, {k: v[t] for k, v in columns.items()})
                if is_over or t == steps - 1:
                    columns["tail"][t, env] = len(tails)
                    tails.append(following)
        return Rollout(features(obs), columns, features(tails))

    def step(self, env, row):
        rng, stack = self.rng, self.stacks[env]
        if self.heads[env] is None:
            copies = next((i for i, v in enumerate(stack) if v != stack[0]), self.depth)
            self.heads[env] = begin(self.plain, self.frames(stack[copies - 1 :], stack))
        self.stacks[env] = stack = [*stack[1:], rng.integers(200)]
        row["valid"][env] = True
        row["terminateds"][env], row["truncateds"][env] = ending = rng.random(2) < 0.15
        own = {name: values[env : env + 1] for name, values in row.items()}
        frames = self.frames(stack[-1:], stack) | {"info/cost": own["cost"]}
        step = (own["env_actions"] - 3, own["env_rewards"], ending[0])
        self.heads[env] = extend(self.plain, self.heads[env], frames, *step)
        if ending.any():
            self.heads[env], self.stacks[env] = None, self.first_stack()
            self.waits[env] = rng.integers(3)
        return stack, ending.any()


def with_tensors(rollout, parts):
    def moved(name):
        own = getattr(rollout, name)
        return {k: torch.from_numpy(v) for k, v in own.items()} if name in parts else own

    return Rollout(*map(moved, ("obs", "columns", "tail_obs")))


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=4),
    st.integers(1, 3),
    st.integers(1, 4),
    st.integers(0, 2**32),
    st.sampled_from([HOST, TORCH]),
    st.sampled_from([(), ("obs", "tail_obs"), ("obs", "columns", "tail_obs")]),
)
def test_a_rollout_adds_the_rows_that_single_steps_would(
    lengths, num_envs, depth, seed, backend, tensors
):
    envs = Scripted(num_envs, depth, seed)
    replay = EnvReplay(ReplayBuffer(layout(depth), 9999, None, backend), CODING)
    for steps in lengths:
        replay.add(with_tensors(envs.rollout(steps), tensors), 0)
    count = envs.plain.count
    assert replay.buffer.count == count
    np.testing.assert_equal(replay.buffer.rows(0, count), envs.plain.rows(0, count))


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.integers(1, 3), st.integers(4, 60), st.sampled_from([None, 0.7]))
def test_both_backends_draw_the_same_and_each_update_by_its_own_key(seed, depth, capacity, alpha):
    envs, rng = Scripted(3, depth, seed), np.random.default_rng(seed)
    buffers = [ReplayBuffer(layout(depth), capacity, alpha, each) for each in (HOST, TORCH)]
    replays = [EnvReplay(buffer, CODING) for buffer in buffers]
    for _ in range(3):
        rollout, keys, errors = envs.rollout(5), rng.integers(2**62, size=3), rng.normal(size=24)
        found = []
        for replay in replays:
            replay.add(rollout, 0)
            buffer, take = replay.buffer, replay.buffer.backend.take
            rows = KeyedDraws(take(keys)).rows(buffer, 8)
            assert rows[1].tolist() == draw(buffer, 8, keys[1]).tolist()
            if rows.min() < 0:
                assert not buffer.can_start(
                    buffer.oldest + buffer.backend.arange(len(buffer))
                ).any()
                continue
            assert buffer.can_start(rows).all()
            _, obs, *others, next_obs, discounts, info = buffer.transitions(rows, 3, 0.9)
            parts = (*obs.values(), *next_obs.values(), *others, discounts, info["cost"])
            found.append([to_numpy(part) for part in (rows, buffer.weights(rows, 0.4), *parts)])
            if alpha:
                buffer.set_errors(rows.reshape(-1), take(errors))
        np.testing.assert_equal(found[:1], found[1:])


@pytest.mark.parametrize("steps", [1, 30])
def test_uniform_draws_are_uniform_however_many_rows_begin_no_step(steps):
    buffer, frames = ReplayBuffer(layout(1), 500), Scripted(1, 1, 0).frames
    while buffer.count < 700:
        own = frames([0] * steps, [0]) | {"info/cost": np.zeros(steps)}
        extend(buffer, begin(buffer, frames([0], [0])), own, *np.zeros((2, steps)), True)
    rows = KeyedDraws(np.random.default_rng(0).integers(2**62, size=400)).rows(buffer, 64)
    starts, counts = np.unique(rows, return_counts=True)
    held = np.arange(buffer.oldest, buffer.count)
    assert starts.tolist() == held[buffer.can_start(held)].tolist()
    assert 1e-4 < chisquare(counts).pvalue < 1 - 1e-4  # repeats would show as too much spread


def test_drawing_can_be_batched_over_keys_with_one_shared_buffer():
    replay = EnvReplay(buffer := ReplayBuffer(layout(2), 99, None, TORCH), CODING)
    replay.add(Scripted(3, 2, 0).rollout(9), 0)

    def batch(keys, gamma):
        rows = (draws := KeyedDraws(keys)).rows(buffer, 8)
        return rows, buffer.transitions(rows, 3, gamma).rewards, draws.noise(8)[0]

    keys, gammas = torch.arange(6).view(3, 2), torch.tensor([[0.5], [0.9], [1]])
    alone = [torch.stack(parts) for parts in zip(*map(batch, keys, gammas), strict=True)]
    torch.testing.assert_close(list(torch.vmap(batch)(keys, gammas)), alone)
