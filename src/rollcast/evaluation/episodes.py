"""Greedy episodes, played as any caller of `Policy` would play them."""

import contextlib
import functools
import math
from typing import Any

import numpy as np

from rollcast import seeding
from rollcast.algorithms.dt.actor import DTActor
from rollcast.envs.outcomes import Episodes, Outcome
from rollcast.envs.recipe import Env, EnvRecipe
from rollcast.envs.steps import EnvReader, checked_reset, checked_step, info_numbers
from rollcast.envs.wrappers import begin_task, check_tasks
from rollcast.errors import InputError, NonFiniteError, notices
from rollcast.policy.actor_critic_policy import ActorCriticPolicy
from rollcast.policy.policy import Episode, Policy
from rollcast.preprocessing.features import VECTOR, Features
from rollcast.preprocessing.observations import Flattener, flattener
from rollcast.preprocessing.spec import PolicySpec, layout

# A greedy policy can walk into a wall for ever, in an env where a sampling one would not.
STEP_LIMIT = 100_000
_MOST_ENVS_AT_ONCE = 32


def check_fits(policy: Policy | PolicySpec, env: Env, which: str = "The evaluation env") -> None:
    check_tasks(env)
    for space in ("observation_space", "action_space"):
        expected, found = layout(getattr(policy, space)), layout(getattr(env, space))
        if expected != found:
            raise InputError(f"{which} has the `{space}` {found}, but the policy has {expected}.")


def spec_of(policy: Policy) -> PolicySpec | None:
    return policy.actor.spec if isinstance(policy, ActorCriticPolicy) else None


class EnvEpisode:
    """One episode in an env, whose observations and rewards are checked as they come."""

    def __init__(
        self, env: Env, recipe: EnvRecipe, seed: int | None, spec: PolicySpec | None, index: int = 0
    ) -> None:
        """`spec` is an actor-critic's. Tasks take turns, by the episode's `index`."""
        self._env, self.name, settings = env, recipe.name, recipe.settings
        self._task, self._info_metrics = None, settings.info_metrics
        if settings.tasks:
            begin_task(env, number := index % len(settings.tasks))
            self._task, settings = settings.task_names[number], settings.of_task(number)
        self._read = spec and EnvReader(env, spec, self.name)
        own_limit = (env.spec and env.spec.max_episode_steps) or 0
        self._limit = settings.max_episode_steps or max(STEP_LIMIT, own_limit)
        self.observation, self._info = checked_reset(env, seed, self.name)
        self.reward: float | None = None
        self.total, self.steps = 0.0, 0
        self.is_over = self.is_terminated = False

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

    def ask(self, episode: Episode, **options: Any) -> Any:
        mask = self._read and self._read.separate_mask(self._info, self.steps)
        try:
            return episode.act(self.observation, self.reward, action_mask=mask, **options)
        except InputError:
            self.features()  # if the env is at fault, this says so
            raise

    def random_action(self, rng: np.random.Generator) -> Any:
        if self._read:
            return self._read.random_action(self.features(), rng)
        return self._env.action_space.sample()

    def step(self, action: Any) -> None:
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

    def outcome(self) -> Outcome:
        numbers = info_numbers(self._info, self._info_metrics, self.name)
        return Outcome(self.total, self.steps, self._task, numbers)

    def _not_finite(self, what: str) -> NonFiniteError:
        return NonFiniteError(
            f"The env `{self.name}` gave a NaN or infinite {what} at step {self.steps} of an "
            "evaluation episode."
        )


def seed_of(index: int, seed: int, recipe: EnvRecipe) -> int | None:
    """Each task's first reset takes a seed, and its later episodes go on in that random stream."""
    if 0 < index < len(recipe.settings.tasks):
        return seeding.draw_seed(seeding.generator(seed, seeding.Stream.EVALUATION, index))
    return None if index else seed


def play(
    policy: Policy, env: Env, recipe: EnvRecipe, episodes: int, seed: int, target: Any = None
) -> Episodes:
    outcomes = []
    for index in range(episodes):
        game = EnvEpisode(env, recipe, seed_of(index, seed, recipe), spec_of(policy), index)
        episode = policy.start_episode(target)
        while not game.is_over:
            game.step(game.ask(episode))
        outcomes.append(game.outcome())
    return Episodes(outcomes, recipe.settings)


def play_together(
    actor: DTActor, recipe: EnvRecipe, episodes: int, seed: int, target: float | None
) -> Episodes:
    """Step the episodes as a batch. The first reset takes `seed`, and the others draw from it."""
    rng = seeding.generator(seed, seeding.Stream.EVALUATION)
    seeds = [seed, *(seeding.draw_seed(rng) for _ in range(episodes - 1))]
    played: list[EnvEpisode] = []
    with contextlib.ExitStack() as opened:
        envs = [
            opened.enter_context(contextlib.closing(recipe.make(vector_index=index)))
            for index in range(min(episodes, _MOST_ENVS_AT_ONCE))
        ]
        while waiting := seeds[len(played) :]:
            turns = enumerate(zip(envs, waiting, strict=False), len(played))
            games = [EnvEpisode(env, recipe, own, None, index) for index, (env, own) in turns]
            played += games
            context = actor.begin(len(games), target)
            while games:
                observations = np.stack([game.features()[VECTOR] for game in games])
                context = context.advanced(observations, np.array([g.reward or 0 for g in games]))
                for game, action in zip(games, actor.choose(context)[0], strict=True):
                    game.step(action.item() if actor.coding.is_discrete else np.asarray(action))
                context = context.of([not game.is_over for game in games])
                games = [game for game in games if not game.is_over]
    return Episodes([game.outcome() for game in played], recipe.settings)
