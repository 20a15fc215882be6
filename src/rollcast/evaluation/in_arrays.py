"""Play many actors' greedy episodes at once, with one call of the env and of the networks a step.

These are the episodes that the evaluator plays in separate envs, and no episode depends on the
others. An episode that goes wrong is left to that evaluator, which says what is wrong with it.
"""

import contextlib
import copy
import functools
import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import gymnasium as gym
import numpy as np
import torch
from torch.utils._pytree import tree_map

from rollcast.envs.outcomes import EpisodeResult
from rollcast.envs.recipe import Env, EnvRecipe
from rollcast.envs.tensor import pure
from rollcast.envs.tensor.base import where
from rollcast.envs.tensor.reader import TensorReader
from rollcast.errors import InputError, notices
from rollcast.evaluation.episodes import STEP_LIMIT, Played, check_fits, own_generators, report_cut
from rollcast.nn import runtime
from rollcast.nn.numpy_forward import can_stack, stacked_act
from rollcast.policy.actor import Actor
from rollcast.preprocessing.action_spaces import is_nested, unflatten_action
from rollcast.preprocessing.features import MASK, VECTOR, Features, index_features
from rollcast.preprocessing.normalizer import Normalizer
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import PolicySpec
from rollcast.random_streams import Random, draw_key

_AROUND_ONE_ENV = ("wrappers", "tasks", "noop_max", "render_observations", "info_metrics")
_CARTPOLE = "gymnasium.envs.classic_control.cartpole:CartPoleEnv"
_ROUND = 64  # the most episodes of one actor at a time
_LANES = 64  # torch rounds differently in the rows that do not fill a CPU's vector registers


class _Episodes(Protocol):
    limit: int | None

    def observe(self) -> tuple[Features, Array]:
        """Return the observations, and which of them are faulty."""

    def step(self, actions: Array, is_running: Array) -> tuple[Array, Array]:
        """Return the rewards, and which episodes have terminated."""


_Kind = Callable[[EnvRecipe, Env, PolicySpec, list[int]], _Episodes]


def play(
    recipe: EnvRecipe, actors: Sequence[Actor], seeds: Sequence[list[int]], build_seed: int
) -> list[list[Played] | None]:
    """Return each actor's episodes from its `seeds`, or None where it must play in separate envs.

    The actors have one spec and equally many seeds. The env is built with `build_seed`.
    """
    kind = _kind_of(recipe)
    try:
        if kind and (not actors[1:] or can_stack(actors[0].network)):
            return _play(kind, recipe, actors, seeds, build_seed)
    except InputError:  # the evaluator refuses it too
        pass
    except Exception as error:  # it may be of one actor's episode, which must not fail the others
        notices.warning(
            "Evaluation plays in separate envs, which is slower, since in one batch it raised %r.",
            error,
        )
    return [None] * len(actors)


def _play(
    kind: _Kind, recipe: EnvRecipe, actors: Sequence[Actor], seeds: Sequence[list[int]], seed: int
) -> list[list[Played] | None]:
    played: list[list[Played] | None] = [None] * len(actors)
    with own_generators(seed), runtime.using_threads(1):
        before = _global_generators()
        with contextlib.closing(recipe.make()) as env, torch.no_grad():
            check_fits(spec := actors[0].spec, env)
            if actors[1:] and _global_generators() != before:  # each seed has another env
                return played
            rounds = []
            for start in range(0, len(seeds[0]), _ROUND):
                due = [seed for own in seeds for seed in own[start : start + _ROUND]]
                rounds.append(_round(kind(recipe, env, spec, due), actors, len(due)))
        totals, lengths, is_faulty = np.concatenate(rounds, 2)
        for index in np.flatnonzero(~is_faulty.any(1)):
            pairs = zip(totals[index].tolist(), lengths[index].tolist(), strict=True)
            played[index] = [Played(EpisodeResult(total, int(n), None, {})) for total, n in pairs]
    return played


def _kind_of(recipe: EnvRecipe) -> _Kind | None:
    """Rollcast's own batched forms of Gymnasium's envs round in another way, so none is used."""
    settings = recipe.settings
    if any(getattr(settings, name) for name in _AROUND_ONE_ENV) or (settings.frame_skip or 1) > 1:
        return None
    if recipe.is_tensor_env():
        return _TensorEpisodes
    is_cartpole = getattr(recipe.source(), "entry_point", None) == _CARTPOLE
    return _CartPoles if is_cartpole and recipe.batched_form() else None


def _global_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


def _round(episodes: _Episodes, actors: Sequence[Actor], count: int) -> Array:
    """Return the episodes' returns, lengths and faults, as [3, actor, episode]."""
    each, limit = count // len(actors), episodes.limit or STEP_LIMIT
    totals, lengths, rewards = np.zeros((3, count))
    is_running, is_faulty = np.ones(count, bool), np.zeros(count, bool)
    rows, actor, actions = np.arange(count), _together(actors, each), None
    state = actor.initial_state(count)
    for _ in range(limit):
        observations, is_wrong = episodes.observe()
        with np.errstate(all="ignore"):
            own = index_features(observations, rows)
            step = actor.step(own, state, rewards[rows], as_if_alone=not can_stack(actor.network))
        is_wrong[rows] |= ~np.isfinite(step.outputs).all(1)
        is_faulty |= is_wrong & is_running
        is_running &= ~is_faulty
        # An episode that is over repeats its last step, which the env is known to take.
        actions, state = step.env_actions.copy() if actions is None else actions, step.state
        actions[rows[is_running[rows]]] = step.env_actions[is_running[rows]]
        rewards, terminated = episodes.step(actions, is_running)
        totals += np.where(is_running, rewards, 0)
        lengths += is_running
        is_running &= ~terminated
        if not (left := np.flatnonzero(is_running.reshape(-1, each).any(1))).size:
            break
        if 2 * len(left) * each <= len(rows):  # go on without the actors that are done
            is_kept = np.isin(rows // each, left)
            rows, state = rows[is_kept], index_features(state, is_kept)
            actor = _together([actors[index] for index in left.tolist()], each)
    if is_running.any() and not episodes.limit:
        report_cut(limit)
    return np.array([totals, lengths, is_faulty | ~np.isfinite(totals)]).reshape(3, -1, each)


def _together(actors: Sequence[Actor], rows_each: int) -> Actor:
    """Return an actor whose batch has that many rows for each of these in turn."""
    if not can_stack(actors[0].network):
        return actors[0]
    actor, parts = copy.copy(actors[0]), zip(*(each.normalizer for each in actors), strict=True)
    actor.forward = stacked_act([each.network for each in actors])
    actor.normalizer = Normalizer._make(np.repeat(part, rows_each, 0) for part in parts)
    return actor


class _CartPoles:
    """Gymnasium's vector form of CartPole computes the very numbers that its single env does."""

    def __init__(self, recipe: EnvRecipe, env: Env, spec: PolicySpec, seeds: list[int]) -> None:
        self.limit, single = recipe.time_limit(), env.unwrapped
        self._envs = cast(Any, recipe.make_native(len(seeds)))
        self._envs.reset(seed=0)
        for index, seed in enumerate(seeds):
            single.reset(seed=seed)
            self._envs.state[:, index] = single.state  # type: ignore[attr-defined]
        self._observations = self._envs.state.T.astype(np.float32)

    def observe(self) -> tuple[Features, Array]:
        return {VECTOR: self._observations}, np.zeros(len(self._observations), bool)

    def step(self, actions: Array, is_running: Array) -> tuple[Array, Array]:
        self._observations, rewards, terminated, *_ = self._envs.step(actions)
        return rewards.astype(float), terminated


class _TensorEpisodes:
    """Each row draws what a `SingleTensorEnv` draws after a reset with its seed."""

    def __init__(self, recipe: EnvRecipe, env: Env, spec: PolicySpec, seeds: list[int]) -> None:
        single = env.unwrapped
        assert isinstance(single, pure.SingleTensorEnv)
        self._env, self._name, self._count = single.env, recipe.name, len(seeds)
        self.limit = recipe.settings.max_episode_steps or self._env.max_episode_steps
        self._rows = np.arange(len(seeds) + -len(seeds) % _LANES) % len(seeds)
        keys = np.array([draw_key(gym.utils.seeding.np_random(seed)[0]) for seed in seeds])
        self._keys, self._steps = torch.from_numpy(keys[self._rows]), 0
        self._read = TensorReader(spec, runtime.CPU)
        self._state = pure.checked_reset(self._env, self._name, Random(self._keys))

    def observe(self) -> tuple[Features, Array]:
        features = self._read(self._env.observe(self._state), len(self._rows))
        faults = [*self._read.faults(features).values()]
        faults += [self._read.lacks_legal_action(features)] if MASK in features else []
        own = {key: part.numpy()[: self._count] for key, part in features.items()}
        return own, functools.reduce(torch.logical_or, faults).numpy()[: self._count]

    def step(self, actions: Array, is_running: Array) -> tuple[Array, Array]:
        space, rows, self._steps = self._env.action_space, self._rows, self._steps + 1
        given = unflatten_action(space, actions[rows]) if is_nested(space) else actions[rows]
        taken, draws = pure.as_tensors(space, given, len(rows)), Random(self._keys, self._steps)
        state, rewards, ended, _ = pure.checked_step(
            self._env, self._name, self._state, taken, draws
        )
        goes_on = torch.from_numpy(is_running[rows]) & ~ended
        self._state = tree_map(functools.partial(where, goes_on), state, self._state)
        return rewards.numpy()[: self._count].astype(float), ended.numpy()[: self._count]
