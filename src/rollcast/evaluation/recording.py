"""Play episodes, and write their steps as a dataset."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from rollcast import seeding
from rollcast.data import writers
from rollcast.envs.multi_agent.agents import Agents
from rollcast.errors import notices
from rollcast.evaluation.episodes import EnvEpisode, Played, step_together
from rollcast.evaluation.evaluator import Evaluator, MultiAgentEvaluator, episode_seeds
from rollcast.evaluation.function_policy import mask_in
from rollcast.evaluation.games import Game
from rollcast.evaluation.players import Act, FunctionAct, FunctionPlayer, PolicyAct
from rollcast.evaluation.randomness import RandomnessWatch
from rollcast.policy import probabilities
from rollcast.preprocessing.action_spaces import flat_actions
from rollcast.preprocessing.random_actions import RandomActions
from rollcast.preprocessing.spaces import Array, Space
from rollcast.settings.multi_agent import RANDOM

Spaces = tuple[Space, Space]


def collect(
    evaluator: Evaluator, out: Path, episodes: int, seed: int, random_actions: float, origin: str
) -> list[Played]:
    """`random_actions` is the chance that a step replaces a player's action at random."""
    rng, played = seeding.generator(seed, seeding.Stream.ACTIONS), list[Played]()
    options = _Options(random_actions, rng)
    with evaluator.opened(seed, episodes=episodes) as envs:

        def rounds() -> Iterator[list[Any]]:
            for running in evaluator.rounds(envs, episode_seeds(seed, episodes)):
                yield running
                played.extend(episode.result() for episode in running)

        if isinstance(evaluator, MultiAgentEvaluator):
            agents = evaluator.agents
            by_policy = {
                player.policy_id: (agents[agent].observation_space, agents[agent].action_space)
                for agent, player in evaluator.lineups(0, None).players.items()
            }
            games = (
                _record_game(index, game, agents, options) for index, (game,) in enumerate(rounds())
            )
            writers.write_agents(out, itertools.chain.from_iterable(games), by_policy, origin)
        else:
            for env in envs:
                env.action_space.seed(seeding.draw_seed(rng))
            spaces = (envs[0].observation_space, envs[0].action_space)
            recordings = (_record(running, spaces, options) for running in rounds())
            writers.write(out, itertools.chain.from_iterable(recordings), *spaces, origin)
    return played


def _record(
    episodes: list[EnvEpisode], spaces: Spaces, options: "_Options"
) -> Iterator[writers.Recording]:
    steps = {episode: _Steps(episode.act, spaces, options) for episode in episodes}
    while running := [episode for episode in episodes if not episode.is_over]:
        for episode in running:
            own = steps[episode]
            chosen = taken = episode.choose(own.actions[-1] if own.actions else None)
            if options.rng.random() < options.random_actions:
                taken = episode.random_action(options.rng)
            own.add(episode.observation, chosen, taken, episode.legal)
        # An env may write to its action.
        step_together(running, [copy.deepcopy(steps[episode].actions[-1]) for episode in running])
        for episode in running:
            steps[episode].rewards[-1] = episode.reward or 0.0
    for episode, own in steps.items():
        episode.features()  # checks the last observation
        yield own.recording(episode.observation, episode.is_terminated)


def _record_game(
    index: int, game: Game, agents: Agents, options: "_Options"
) -> Iterator[writers.AgentRecording]:
    """Yield each agent's steps when it leaves. A reward belongs to the agent's last action."""
    steps, rng = dict[Any, _Steps](), options.rng
    random = FunctionPlayer.of(RANDOM, (), RANDOM)
    draw = {
        agent: random.start(agent, own, seeding.draw_seed(rng)) for agent, own in agents.items()
    }
    masks = {
        agent: RandomActions(own.action_space, own.mask_source("auto", agent), 0)
        for agent, own in agents.items()
    }
    while not game.is_over:
        before = game.latest
        for agent in (each for each in before.acting if each not in steps):
            spaces = (agents[agent].observation_space, agents[agent].action_space)
            steps[agent] = _Steps(game.act_of(agent), spaces, options)
        taken = game.choose()
        for agent, chosen in list(taken.items()):
            seen, mask = before.observations[agent], mask_in(before.infos.get(agent))
            if rng.random() < options.random_actions:
                taken[agent] = draw[agent](seen, mask, None, None)
            legal = functools.partial(masks[agent].legal, seen, mask)
            steps[agent].add(seen, chosen, taken[agent], legal)
        game.step(taken)
        for agent in game.latest.rewards.keys() & steps.keys():
            steps[agent].rewards[-1] += game.latest.rewards[agent]
        for agent, is_terminated in game.latest.ended.items():
            if agent in steps:
                own = steps.pop(agent).recording(game.latest.observations[agent], is_terminated)
                yield writers.AgentRecording(index, str(agent), game.policy_ids[agent], own)


@dataclasses.dataclass(frozen=True)
class _Options:
    random_actions: float
    rng: np.random.Generator
    random_functions: set[str] = dataclasses.field(default_factory=set)
    """Those that have drawn random numbers, which they may keep for later episodes."""


class _Steps:
    """The steps of one agent in one episode. Make it before the agent's first action."""

    def __init__(self, act: Act, spaces: Spaces, options: _Options) -> None:
        self._act, self._spaces, self._options = act, spaces, options
        self.actions, self.rewards = list[Any](), list[float]()
        self._observations, self._chosen = list[Any](), list[Any]()
        self._outputs, self._legal = list[Array](), list[Array | None]()
        self._is_random = isinstance(act, FunctionAct) and isinstance(act.player.function, str)
        if isinstance(act, FunctionAct) and not self._is_random:
            self._watch = RandomnessWatch(act.caller.function)

    def add(
        self, observation: Any, chosen: Any, taken: Any, legal: Callable[[], Array | None]
    ) -> None:
        """`chosen` is the player's action, and `taken` the one that the env gets."""
        self._observations.append(copy.deepcopy(observation))  # an env may reuse it
        self._chosen.append(chosen)
        self.actions.append(taken)
        self.rewards.append(0.0)
        if self._is_random or self._options.random_actions:
            self._legal.append(legal())
        act = self._act
        if isinstance(act, PolicyAct) and act.player.explore and act.episode.last_step:
            self._outputs.append(act.episode.last_step.outputs)

    def recording(self, last_observation: Any, is_terminated: bool) -> writers.Recording:
        seen = _stacked(self._spaces[0], [*self._observations, last_observation])
        taken = _stacked(self._spaces[1], self.actions)
        rewards = np.array(self.rewards)
        return writers.Recording(seen, taken, rewards, is_terminated, self._probabilities(taken))

    def _probabilities(self, taken: Any) -> Array:
        act, space, share = self._act, self._spaces[1], self._options.random_actions
        actions = flat_actions(space, taken)
        if isinstance(act, PolicyAct) and act.player.explore:
            actor, outputs = act.player.policy.actor, np.concatenate(self._outputs)
            own = probabilities.exploring(actor, outputs, actions)
        elif self._is_random or (isinstance(act, FunctionAct) and self._has_drawn(act)):
            own, share = np.full(len(actions), np.nan), 1 if self._is_random else share
        else:
            chosen = flat_actions(space, _stacked(space, self._chosen))
            own = probabilities.for_certain(space, chosen, actions)
        legal = None if not self._legal or self._legal[0] is None else np.array(self._legal)
        return probabilities.mixed(own, share, space, actions, legal)

    def _has_drawn(self, act: FunctionAct) -> bool:
        known, name = self._options.random_functions, act.player.name
        if name not in known and (act.generators.were_drawn_from() or self._watch.may_have_drawn()):
            known.add(name)
            if self._options.random_actions < 1:
                notices.warning(
                    "`%s` may draw random numbers of its own, so `action_prob` is left empty. "
                    "--random-actions explores with a known probability.",
                    name,
                )
        return name in known


def _stacked(space: Space, items: list[Any]) -> Any:
    return concatenate(space, items, create_empty_array(space, len(items)))
