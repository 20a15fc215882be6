"""Greedy episodes, played as any caller of `Policy` would play them."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollcast import seeding
from rollcast.envs.recipe import Env, EnvRecipe
from rollcast.envs.steps import checked_reset, checked_step, observation_flattener
from rollcast.errors import InputError, NonFiniteError, notices
from rollcast.policy.policy import Episode, Policy
from rollcast.policy.spaces import Array
from rollcast.policy.spec import PolicySpec, layout
from rollcast.policy.transformer.actor import TransformerActor

# A greedy policy can walk into a wall for ever, in an env where a sampling one would not.
STEP_LIMIT = 100_000
_MOST_ENVS_AT_ONCE = 32


@dataclasses.dataclass(frozen=True)
class Episodes:
    returns: Sequence[float]
    lengths: Sequence[int]

    def metrics(self) -> dict[str, float]:
        """Under RLlib's names. All are NaN until an episode has ended."""
        returns, lengths = (np.array(v or [math.nan], float) for v in (self.returns, self.lengths))
        return {
            "episode_return_mean": float(returns.mean()),
            "episode_return_median": float(np.median(returns)),
            "episode_return_min": float(returns.min()),
            "episode_return_max": float(returns.max()),
            "episode_len_mean": float(lengths.mean()),
        }


def check_fits(policy: Policy | PolicySpec, env: Env) -> None:
    for space in ("observation_space", "action_space"):
        expected, found = layout(getattr(policy, space)), layout(getattr(env, space))
        if expected != found:
            raise InputError(
                f"The evaluation env has the `{space}` {found}, but the policy has {expected}."
            )


class Playthrough:
    """One episode in an env, whose observations and rewards are checked as they come."""

    def __init__(self, env: Env, recipe: EnvRecipe, seed: int | None) -> None:
        self._env, self._name = env, recipe.name
        self._flatten = observation_flattener(env, recipe.name)
        own_limit = (env.spec and env.spec.max_episode_steps) or 0
        self._limit = recipe.settings.max_episode_steps or max(STEP_LIMIT, own_limit)
        self.observation = checked_reset(env, seed, recipe.name)
        self.reward: float | None = None
        self.total, self.steps = 0.0, 0
        self.is_over = self.is_terminated = False

    def flat_observation(self) -> Array:
        flat = self._flatten(self.observation)
        if not np.isfinite(flat).all():
            raise self._not_finite("observation")
        return flat

    def ask(self, episode: Episode, **options: Any) -> Any:
        try:
            return episode.act(self.observation, self.reward, **options)
        except InputError:
            self.flat_observation()  # if the env is at fault, this says so
            raise

    def step(self, action: Any) -> None:
        self.observation, reward, terminated, truncated = checked_step(
            self._env, action, self._name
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

    def _not_finite(self, what: str) -> NonFiniteError:
        return NonFiniteError(
            f"The env `{self._name}` gave a NaN or infinite {what} at step {self.steps} of an "
            "evaluation episode."
        )


def play(
    start_episode: Callable[[], Episode], env: Env, recipe: EnvRecipe, episodes: int, seed: int
) -> Episodes:
    """The first reset takes `seed`, and later episodes go on in that random stream."""
    played = []
    for index in range(episodes):
        game, episode = Playthrough(env, recipe, None if index else seed), start_episode()
        while not game.is_over:
            game.step(game.ask(episode))
        played.append(game)
    return Episodes([game.total for game in played], [game.steps for game in played])


def play_together(
    actor: TransformerActor, recipe: EnvRecipe, episodes: int, seed: int, target: float | None
) -> Episodes:
    """Step the episodes as a batch. The first reset takes `seed`, and the others draw from it."""
    rng = seeding.generator(seed, seeding.Stream.EVALUATION)
    seeds = [seed, *(seeding.draw_seed(rng) for _ in range(episodes - 1))]
    played: list[Playthrough] = []
    with contextlib.ExitStack() as opened:
        envs = [
            opened.enter_context(contextlib.closing(recipe.make(vector_index=index)))
            for index in range(min(episodes, _MOST_ENVS_AT_ONCE))
        ]
        while waiting := seeds[len(played) :]:
            games = [Playthrough(env, recipe, own) for env, own in zip(envs, waiting, strict=False)]
            played += games
            context = actor.begin(len(games), target)
            while games:
                observations = np.stack([game.flat_observation() for game in games])
                context = context.advanced(observations, np.array([g.reward or 0 for g in games]))
                for game, action in zip(games, actor.choose(context)[0], strict=True):
                    game.step(action.item() if actor.coding.is_discrete else np.asarray(action))
                context = context.of([not game.is_over for game in games])
                games = [game for game in games if not game.is_over]
    return Episodes([game.total for game in played], [game.steps for game in played])
