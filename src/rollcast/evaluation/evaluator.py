"""Play episodes of an env with one agent or several, and score or film them.

Each episode has a seed of its own. So it is the same episode however many envs or processes share
the work, and whichever policies are compared on it.
"""

import abc
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollcast import seeding
from rollcast.envs.multi_agent.agents import Agents
from rollcast.envs.multi_agent.env import MultiAgentEnv
from rollcast.envs.outcomes import EpisodeResults
from rollcast.envs.recipe import Env, EnvRecipe
from rollcast.envs.simulators import building, pool
from rollcast.envs.simulators.rows import Rows, SimulatedEnv
from rollcast.evaluation import in_arrays, video
from rollcast.evaluation.episodes import (
    EnvEpisode,
    Played,
    check_fits,
    current_observer,
    own_generators,
    rows_of,
    step_together,
)
from rollcast.evaluation.games import Game, Lineups
from rollcast.evaluation.players import Player, PolicyPlayer
from rollcast.policy.actor import Actor
from rollcast.policy.policy import Policy
from rollcast.preprocessing.features import index_features, stack_features
from rollcast.preprocessing.spec import PolicySpec

MAX_ENVS = 32  # the most that one evaluation steps at once


def episode_seeds(seed: int, episodes: int) -> list[int]:
    """Return each episode's seed. The first is `seed`, so any episode can be played alone."""
    rng = seeding.generator(seed, seeding.Stream.EVALUATION)
    return [seed, *(seeding.draw_seed(rng) for _ in range(episodes - 1))]


@dataclasses.dataclass(frozen=True)
class Evaluator(abc.ABC):
    """Plays in new envs. A subclass says who plays, and how an env and an episode are begun."""

    recipe: EnvRecipe
    num_envs: int = dataclasses.field(default=1, kw_only=True)

    def play(
        self, episodes: int, seed: int, share: slice = slice(None), render: bool = False
    ) -> list[Played]:
        """Play a `share` of the episodes, which leaves the rest to other processes."""
        seeds, played = episode_seeds(seed, episodes), list[Played]()
        count = min(len(seeds[share]), 1 if render else self.num_envs)
        with self.opened(seed, count, "human" if render else None, episodes) as envs:
            for running in self.rounds(envs, seeds, share):
                for _ in self._steps(running):
                    pass
                played += [each.result() for each in running]
        return played

    def rounds(
        self, envs: list[Any], seeds: list[int], share: slice = slice(None)
    ) -> Iterator[list[Any]]:
        """Begin an episode in each env, again and again. Play each round before the next.

        A simulator is reset as a whole, with the seed of a round's first episode. Each of its envs
        then plays one episode, so that short ones count no more often than long ones.
        """
        numbers, count = range(len(seeds))[share], len(envs)
        if rows := rows_of(envs[0]):
            for first, own in itertools.groupby(numbers, lambda n: n - n % count):
                rows.reset(seeds[first])
                yield [self.begin(envs[n - first], n, seeds[n], n - first) for n in own]
            return
        for start in range(0, len(numbers), count):
            due = enumerate(numbers[start : start + count])
            yield [self.begin(envs[place], n, seeds[n], place) for place, n in due]

    def results(self, played: Sequence[Played]) -> EpisodeResults:
        return EpisodeResults([each.result for each in played], self.recipe.settings)

    def record_video(self, seed: int, file: Path) -> None:
        """Write the first episode of `play`."""
        video.check_file(file)
        with self.opened(seed, render_mode="rgb_array") as (env,):
            drawn = env.native if isinstance(env, MultiAgentEnv) else env
            video.write(file, drawn, self.recipe, self._steps(next(self.rounds([env], [seed]))))

    @contextlib.contextmanager
    def opened(
        self, seed: int, count: int = 1, render_mode: str | None = None, episodes: int = 1
    ) -> Iterator[list[Any]]:
        """Build `count` envs. Of a simulator, take as many as it has for this many `episodes`."""
        with own_generators(seed), contextlib.ExitStack() as stack:
            envs = [stack.enter_context(contextlib.closing(self._build(0, render_mode)))]
            self._check(envs[0])
            if rows_of(envs[0]):
                lent = pool.for_evaluation(building.order_of(self.recipe, render_mode))
                simulator = stack.enter_context(lent)
                rows = Rows(simulator, min(episodes, simulator.num_envs))
                envs = [self.recipe.around(SimulatedEnv(rows, n)) for n in range(rows.count)]
            else:
                built = (self._build(place, render_mode) for place in range(1, count))
                envs += [stack.enter_context(contextlib.closing(env)) for env in built]
            if observer := current_observer():
                observer.after_building(envs, self.recipe)
            yield envs

    def _check(self, env: Any) -> None:
        """Refuse an env that the players do not fit."""

    @abc.abstractmethod
    def _build(self, place: int, render_mode: str | None) -> Any: ...

    @abc.abstractmethod
    def begin(self, env: Any, index: int, seed: int, place: int = 0) -> EnvEpisode | Game:
        """Reset the env at this `place` among the envs. `index` is the episode's."""

    def _steps(self, running: list[Any]) -> Iterator[None]:
        """Play these episodes to their ends, and yield after each step."""
        for episode in running:
            while not episode.is_over:
                episode.step(episode.choose())
                yield


@dataclasses.dataclass(frozen=True)
class SingleAgentEvaluator(Evaluator):
    player: Player
    spec: PolicySpec | None
    """How the player's observations and masks are read. None if they are only flattened."""

    @classmethod
    def of(
        cls, policy: Policy, recipe: EnvRecipe, num_envs: int = 1, **options: Any
    ) -> "SingleAgentEvaluator":
        """The `options` are those of `PolicyPlayer`."""
        player = PolicyPlayer(policy.policy_ids[0], policy, **options)
        return cls(recipe, player, policy.actor.reader_spec, num_envs=num_envs)

    def play(
        self, episodes: int, seed: int, share: slice = slice(None), render: bool = False
    ) -> list[Played]:
        player, seeds = self.player, episode_seeds(seed, episodes)[share]
        if isinstance(player, PolicyPlayer) and not (
            render or player.explore or current_observer()
        ):
            actor = player.policy.actor
            is_plain = player.policy.acts_in_batches and player.target_return is None
            if is_plain and type(actor) is Actor:
                (played,) = in_arrays.play(self.recipe, [actor], [seeds], seed)
                if played:
                    return played
        return super().play(episodes, seed, share, render)

    def _check(self, env: Env) -> None:
        if isinstance(self.player, PolicyPlayer):
            check_fits(self.player.policy, env)

    def _build(self, place: int, render_mode: str | None) -> Env:
        return self.recipe.make(None, place, render_mode)

    def begin(self, env: Env, index: int, seed: int, place: int = 0) -> EnvEpisode:
        return EnvEpisode(env, self.recipe, self.player, self.spec, index, seed, place)

    def _steps(self, running: list[EnvEpisode]) -> Iterator[None]:
        """Where the policy can, it chooses for all the episodes in one call."""
        player = self.player
        if not (isinstance(player, PolicyPlayer) and player.policy.acts_in_batches):
            while running:
                step_together(running, [each.choose() for each in running])
                running = [each for each in running if not each.is_over]
                yield
            return
        actor, space = player.policy.actor, player.policy.action_space
        state = actor.initial_state(len(running), player.target_return)
        while running:
            observations = stack_features([each.features() for each in running])
            rewards = np.array([each.reward or 0.0 for each in running])
            step = actor.step(observations, state, rewards)
            step.require_finite()
            step_together(running, [step.action_of(n, space) for n in range(len(running))])
            state = index_features(step.state, [not each.is_over for each in running])
            running = [each for each in running if not each.is_over]
            yield


@dataclasses.dataclass(frozen=True)
class MultiAgentEvaluator(Evaluator):
    agents: Agents
    lineups: Lineups

    def _build(self, place: int, render_mode: str | None) -> MultiAgentEnv:
        return MultiAgentEnv(self.recipe, None, place, render_mode)

    def begin(self, env: MultiAgentEnv, index: int, seed: int, place: int = 0) -> Game:
        return Game(env, self.agents, self.lineups, index, seed)
