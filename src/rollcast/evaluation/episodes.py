"""An episode of an env with one agent, and what it shares with one of several."""

import contextlib
import contextvars
import copy
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.spaces import Dict

from rollcast import seeding
from rollcast.envs.generators import EnvGenerators, UnusedGenerators, restoring_globals
from rollcast.envs.multi_agent.agents import AgentSpec
from rollcast.envs.observed import EpisodeObserver
from rollcast.envs.outcomes import EpisodeResult
from rollcast.envs.recipe import Env, EnvRecipe
from rollcast.envs.replayable import RawStep
from rollcast.envs.simulators.rows import Rows, SimulatedEnv
from rollcast.envs.steps import EnvReader, checked_reset, checked_step, info_numbers
from rollcast.envs.wrappers import begin_task, check_tasks
from rollcast.errors import InputError, NonFiniteError, notices
from rollcast.evaluation.matches import Outcome
from rollcast.evaluation.players import Act, Player
from rollcast.policy.policy import Policy
from rollcast.preprocessing.features import VECTOR, Features
from rollcast.preprocessing.observations import Flattener, flattener
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import PolicySpec, layout

# A greedy policy can walk into a wall for ever, in an env where a sampling one would not.
STEP_LIMIT = 100_000


class Played(NamedTuple):
    result: EpisodeResult
    """In a match, its return is only that of the team whose result counts."""
    outcome: Outcome | None = None


class EvaluationObserver(EpisodeObserver, Protocol):
    def after_building(self, envs: list[Env], recipe: EnvRecipe) -> None: ...


_observer = contextvars.ContextVar[EvaluationObserver | None]("observer", default=None)


@contextlib.contextmanager
def observed_by(observer: EvaluationObserver) -> Iterator[None]:
    """Report to `observer` what is played in this block, whichever algorithm calls it."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def current_observer() -> Any:
    """Return what `observed_by` was given. With several agents, it is a `MultiAgentObserver`."""
    return _observer.get()


def check_fits(policy: Policy | PolicySpec, env: Env, which: str = "The evaluation env") -> None:
    check_tasks(env)
    spec: Any = policy.actor.spec if isinstance(policy, Policy) else policy
    needed, given = spec.actor_space, env.observation_space
    if getattr(spec, "observation_groups", None) and isinstance(given, Dict):
        given = Dict([(key, given[key]) for key in needed if key in given.spaces] or given.spaces)
    pairs = {
        "observation_space": (needed, given),
        "action_space": (spec.action_space, env.action_space),
    }
    for space, pair in pairs.items():
        expected, found = map(layout, pair)
        if expected != found:
            raise InputError(f"{which} has the `{space}` {found}, but the policy has {expected}.")


@contextlib.contextmanager
def own_generators(seed: int) -> Iterator[None]:
    """Seed `random` and `np.random` for a block that builds envs and plays episodes."""
    generators = seeding.GlobalGenerators(seeding.generator(seed, seeding.Stream.ENV_GLOBALS))
    with generators.active(), restoring_globals():
        yield


def report_cut(steps: int) -> None:
    notices.warning("An evaluation episode was cut at %d steps. Set `max_episode_steps`.", steps)


class EnvEpisode:
    """One episode in an env, whose observations and rewards are checked as they come."""

    def __init__(
        self,
        env: Env,
        recipe: EnvRecipe,
        player: Player,
        spec: PolicySpec | None,
        index: int,
        seed: int,
        place: int,
    ) -> None:
        """Episodes take the tasks in turn, by `index`. `place` is the env's among several."""
        self._env, self.name, settings = env, recipe.name, recipe.settings
        self._player, self._spec, self._seed, self.place = player, spec, seed, place
        self._observer, self.rows = current_observer(), rows_of(env)
        if self._observer:
            self._observer.before_reset(place)
        self._task, self._info_metrics = None, settings.info_metrics
        if settings.tasks:
            begin_task(env, number := index % len(settings.tasks))
            self._task, settings = settings.task_names[number], settings.of_task(number)
        self._read = spec and EnvReader(env, spec, self.name)
        own_limit = (env.spec and env.spec.max_episode_steps) or 0
        self._limit = settings.max_episode_steps or max(STEP_LIMIT, own_limit)
        # Episodes that are played side by side must not share `random` and `np.random`.
        may_draw = not self.rows and recipe.may_use_global_generators()
        self._generators = EnvGenerators(0) if may_draw else UnusedGenerators()
        with self._generators:
            self._generators.seed(seed % 2**32)
            self.observation, self._info = checked_reset(env, seed, self.name)
        self.reward: float | None = None
        self.total, self.steps = 0.0, 0
        self.is_over = self.is_terminated = False
        if self._observer:
            self._observer.after_reset(place, RawStep(self.observation, self._info))

    @functools.cached_property
    def act(self) -> Act:
        env, source = self._env, self._spec.action_mask_source if self._spec else "none"
        agent = AgentSpec(env.observation_space, env.action_space, (source,))
        return self._player.start(None, agent, self._seed)

    @functools.cached_property
    def _flatten(self) -> Flattener:
        return flattener(self._env.observation_space, f"observation from `{self.name}`")

    def features(self) -> Features:
        if self._read:
            features = self._read.for_acting(self.observation, self._info, self.steps, self.is_over)
        else:
            features = {VECTOR: self._flatten(self.observation)}
        if not np.isfinite(features[VECTOR]).all():
            raise self._not_finite("observation")
        return features

    def choose(self, previous: Any = None) -> Any:
        """Return the player's action. Give the `previous` one if that may have been replaced."""
        mask = self._read and self._read.separate_mask(self._info, self.steps)
        try:
            return self.act(self.observation, mask, self.reward, previous)
        except InputError:
            self.features()  # raises a clearer error if the env is at fault
            raise

    def legal(self) -> Array | None:
        """Return the concatenated mask that a random action obeys now, if there is one."""
        return self._read.legal(self.observation, self._info, self.steps) if self._read else None

    def random_action(self, rng: np.random.Generator) -> Any:
        if self._read:
            return self._read.random_action(self.features(), rng)
        return self._env.action_space.sample()

    def step(self, action: Any) -> None:
        taken = self._observer and copy.deepcopy(action)  # an env may change it in place
        with self._generators:
            stepped = checked_step(self._env, action, self.name)
        self.observation, reward, terminated, truncated, self._info = stepped
        self.reward, self.total, self.steps = reward, self.total + reward, self.steps + 1
        if not math.isfinite(reward):
            raise self._not_finite("reward")
        self.is_terminated, self.is_over = terminated, terminated or truncated
        if not self.is_over and self.steps >= self._limit:
            self.is_over = True
            report_cut(self._limit)
        if self._observer:
            truncated = truncated or (self.is_over and not terminated)
            raw = RawStep(self.observation, self._info, reward, terminated, truncated)
            self._observer.after_step(self.place, taken, raw)

    def result(self) -> Played:
        numbers = info_numbers(self._info, self._info_metrics, self.name)
        return Played(EpisodeResult(self.total, self.steps, self._task, numbers))

    def _not_finite(self, what: str) -> NonFiniteError:
        return NonFiniteError(
            f"The env `{self.name}` gave a NaN or infinite {what} at step {self.steps} of an "
            "evaluation episode."
        )


def rows_of(env: Any) -> Rows | None:
    """Return what steps the simulator that this env is one of, or None for any other env."""
    inner = getattr(env, "unwrapped", None)
    return inner.rows if isinstance(inner, SimulatedEnv) else None


def step_together(episodes: Sequence[EnvEpisode], actions: Sequence[Any]) -> None:
    """Take a step in each episode. Those of a simulator take it in one call."""
    pairs = list(zip(episodes, actions, strict=True))
    if rows := episodes[0].rows:
        rows.step({episode.place: action for episode, action in pairs})
    for episode, action in pairs:
        episode.step(action)
