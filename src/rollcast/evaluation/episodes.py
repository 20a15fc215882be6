"""Play greedy episodes with a policy."""

import contextlib
import contextvars
import copy
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from rollcast import seeding
from rollcast.envs.observed import EpisodeObserver
from rollcast.envs.outcomes import EpisodeResult, EpisodeResults
from rollcast.envs.recipe import Env, EnvRecipe
from rollcast.envs.replayable import RawStep
from rollcast.envs.steps import EnvReader, checked_reset, checked_step, info_numbers
from rollcast.envs.wrappers import begin_task, check_tasks
from rollcast.errors import InputError, NonFiniteError, notices
from rollcast.policy.policy import Episode, Policy
from rollcast.preprocessing.features import VECTOR, Features, index_features, stack_features
from rollcast.preprocessing.observations import Flattener, flattener
from rollcast.preprocessing.spec import PolicySpec, layout

# A greedy policy can walk into a wall for ever, in an env where a sampling one would not.
STEP_LIMIT = 100_000
MAX_ENVS = 32  # the most that one evaluation steps at once


class EvaluationObserver(EpisodeObserver, Protocol):
    def after_building(self, envs: list[Env], recipe: EnvRecipe) -> None: ...


_observer = contextvars.ContextVar[EvaluationObserver | None]("observer", default=None)


@contextlib.contextmanager
def observed_by(observer: EvaluationObserver) -> Iterator[None]:
    """Report to `observer` what `play` plays in this block, whichever algorithm calls it."""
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
    for space in ("observation_space", "action_space"):
        expected, found = layout(getattr(policy, space)), layout(getattr(env, space))
        if expected != found:
            raise InputError(f"{which} has the `{space}` {found}, but the policy has {expected}.")


class EnvEpisode:
    """One episode in an env, whose observations and rewards are checked as they come."""

    def __init__(
        self, env: Env, recipe: EnvRecipe, seed: int | None, spec: PolicySpec | None, index: int = 0
    ) -> None:
        """`spec` is the actor's `reader_spec`. Episodes take the tasks in turn, by `index`."""
        self._env, self.name, settings = env, recipe.name, recipe.settings
        self._task, self._info_metrics = None, settings.info_metrics
        if settings.tasks:
            begin_task(env, number := index % len(settings.tasks))
            self._task, settings = settings.task_names[number], settings.of_task(number)
        self._read = spec and EnvReader(env, spec, self.name)
        own_limit = (env.spec and env.spec.max_episode_steps) or 0
        self._limit = settings.max_episode_steps or max(STEP_LIMIT, own_limit)
        if seed is not None:
            seeding.seed_globals(seed)
        before = seeding.global_state()
        self.observation, self._info = checked_reset(env, seed, self.name)
        self.uses_global_generators = seeding.global_state() != before
        self.reward: float | None = None
        self.total, self.steps = 0.0, 0
        self.is_over = self.is_terminated = False
        self._observer: EpisodeObserver | None = None

    @functools.cached_property
    def _flatten(self) -> Flattener:
        return flattener(self._env.observation_space, f"observation from `{self.name}`")

    def features(self) -> Features:
        if self._read:
            features = self._read(self.observation, self._info, self.steps, self.is_over)
        else:
            features = {VECTOR: self._flatten(self.observation)}
        if not np.isfinite(features[VECTOR]).all():
            raise self._not_finite("observation")
        return features

    def action_from(self, episode: Episode, **options: Any) -> Any:
        """Return the action that `episode` chooses for the current observation."""
        mask = self._read and self._read.separate_mask(self._info, self.steps)
        try:
            return episode.act(self.observation, self.reward, action_mask=mask, **options)
        except InputError:
            self.features()  # raises a clearer error if the env is at fault
            raise

    def random_action(self, rng: np.random.Generator) -> Any:
        if self._read:
            return self._read.random_action(self.features(), rng)
        return self._env.action_space.sample()

    def report_to(self, observer: EpisodeObserver, env_index: int) -> None:
        self._observer, self._env_index = observer, env_index
        observer.after_reset(env_index, RawStep(self.observation, self._info))

    def step(self, action: Any) -> None:
        taken = self._observer and copy.deepcopy(action)  # an env may change it in place
        self.observation, reward, terminated, truncated, self._info = checked_step(
            self._env, action, self.name
        )
        self.reward, self.total, self.steps = reward, self.total + reward, self.steps + 1
        if not math.isfinite(reward):
            raise self._not_finite("reward")
        self.is_terminated, self.is_over = terminated, terminated or truncated
        if not self.is_over and self.steps >= self._limit:
            self.is_over = True
            notices.warning(
                "An evaluation episode was cut at %d steps. Set `max_episode_steps`.", self._limit
            )
        if self._observer:
            truncated = truncated or (self.is_over and not terminated)
            raw = RawStep(self.observation, self._info, reward, terminated, truncated)
            self._observer.after_step(self._env_index, taken, raw)

    def play_with(self, episode: Episode) -> None:
        """Take the policy's greedy actions until this episode is over."""
        while not self.is_over:
            self.step(self.action_from(episode))

    def outcome(self) -> EpisodeResult:
        numbers = info_numbers(self._info, self._info_metrics, self.name)
        return EpisodeResult(self.total, self.steps, self._task, numbers)

    def _not_finite(self, what: str) -> NonFiniteError:
        return NonFiniteError(
            f"The env `{self.name}` gave a NaN or infinite {what} at step {self.steps} of an "
            "evaluation episode."
        )


def own_generators(seed: int) -> contextlib.AbstractContextManager[None]:
    """Seed `random` and `np.random` for a block that builds envs and plays `EnvEpisode`s."""
    return seeding.GlobalGenerators(seeding.generator(seed, seeding.Stream.ENV_GLOBALS)).active()


def episode_seeds(seed: int, episodes: int) -> list[int]:
    """Return a reset seed for each episode, so that none depends on an earlier one."""
    rng = seeding.generator(seed, seeding.Stream.EVALUATION)
    return [seed, *(seeding.draw_seed(rng) for _ in range(episodes - 1))]


def seed_of(index: int, seed: int, recipe: EnvRecipe, earlier: Sequence[EnvEpisode]) -> int | None:
    """Return an episode's reset seed: one for each task's first episode, and None afterwards.

    An env that uses the global generators always gets a seed, since it may pass None on to
    `np.random.seed`, which then starts from a new random state.
    """
    if not index:
        return seed
    tasks = len(recipe.settings.tasks)
    if index < tasks or any(each.uses_global_generators for each in earlier[: tasks or 1]):
        return seeding.draw_seed(seeding.generator(seed, seeding.Stream.EVALUATION, index))
    return None


def play(
    policy: Policy,
    recipe: EnvRecipe,
    episodes: int,
    seed: int,
    target_return: float | None = None,
    num_envs: int = 1,
    render_mode: str | None = None,
    share: slice = slice(None),
    seeds_each: bool = False,
) -> EpisodeResults:
    """Play greedy episodes in new envs, up to `num_envs` at a time, with one batched call a step.

    The first reset takes `seed`. A single env goes on in that random stream. With more, each
    episode has a seed of its own, so that it does not matter which env plays it. So has each of a
    `share` of the episodes, which leaves the rest to other processes, and with `seeds_each`, so
    has each of a single env's.
    """
    seeds = episode_seeds(seed, episodes)
    played: list[EnvEpisode] = []
    indices, observer = range(episodes)[share], _observer.get()
    is_one_stream = num_envs == 1 and len(indices) == episodes and not seeds_each

    def begin(env_index: int, index: int) -> EnvEpisode:
        own_seed = seed_of(index, seed, recipe, played) if is_one_stream else seeds[index]
        if observer:
            observer.before_reset(env_index)
        episode = EnvEpisode(envs[env_index], recipe, own_seed, policy.actor.reader_spec, index)
        if observer:
            episode.report_to(observer, env_index)
        return episode

    with own_generators(seed), contextlib.ExitStack() as opened:
        envs = [
            opened.enter_context(contextlib.closing(recipe.make(None, index, render_mode)))
            for index in range(min(len(indices), num_envs))
        ]
        check_fits(policy, envs[0])
        if observer:
            observer.after_building(envs, recipe)
        for first in range(0, len(indices), num_envs):
            batch = list(map(begin, range(len(envs)), indices[first:]))
            _play_to_the_end(policy, batch, target_return)
            played += batch
    return EpisodeResults([episode.outcome() for episode in played], recipe.settings)


def _play_to_the_end(policy: Policy, running: list[EnvEpisode], target: float | None) -> None:
    if not policy.acts_in_batches:
        for env_episode in running:
            env_episode.play_with(policy.start_episode(target))
        return
    actor, space = policy.actor, policy.action_space
    state = actor.initial_state(len(running), target)
    while running:
        observations = stack_features([episode.features() for episode in running])
        step = actor.step(observations, state, np.array([each.reward or 0.0 for each in running]))
        step.require_finite()
        for index, episode in enumerate(running):
            episode.step(step.action_of(index, space))
        state = index_features(step.state, [not episode.is_over for episode in running])
        running = [episode for episode in running if not episode.is_over]
