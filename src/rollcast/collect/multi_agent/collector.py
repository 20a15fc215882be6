"""Step multi-agent envs, with one batched call to each actor, and give each policy its rollout."""

import collections
import dataclasses
import itertools
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast import seeding
from rollcast.collect.collector import endless_episode
from rollcast.collect.multi_agent.policy_assignment import ActorKey, Players, Seating, label_of
from rollcast.collect.multi_agent.policy_batch import Observed, PolicyBatch
from rollcast.collect.multi_agent.self_play import Match
from rollcast.collect.multi_agent.spec import MultiAgentSpec
from rollcast.collect.multi_agent.training_env import TrainingEnv, Transition
from rollcast.collect.multi_agent.trajectories import Event
from rollcast.collect.rollout import Rollout
from rollcast.collect.stats import RolloutStats
from rollcast.envs.groups import EnvGroup
from rollcast.envs.multi_agent.adapters import AgentId, ByAgent
from rollcast.envs.multi_agent.env import MultiAgentObserver
from rollcast.envs.multi_agent.mapping import NewEpisode
from rollcast.envs.outcomes import EpisodeResult
from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.replayable import MAX_REPLAY_STEPS
from rollcast.policy.actor import Actor
from rollcast.preprocessing.running_mean_std import RunningMeanStd

_ByActor = dict[ActorKey, list[Observed]]


@dataclasses.dataclass(frozen=True)
class MultiAgentStats(RolloutStats):
    agent_steps: dict[tuple[str, str], int]  # by agent and policy id
    matches: list[Match]


@dataclasses.dataclass
class _Episode:
    seed: int
    task: int
    seating: Seating
    keys: dict[AgentId, ActorKey]
    latest: Transition
    earned: dict[AgentId, float] = dataclasses.field(default_factory=dict)  # since its last action


class MultiAgentCollector:
    def __init__(
        self,
        envs: EnvGroup,
        actors: dict[str, Actor],
        spec: MultiAgentSpec,
        settings: Any,
        recipe: EnvRecipe,
        index: int,
        observer: MultiAgentObserver | None = None,
    ) -> None:
        self.envs, self.settings = envs, settings
        self.players = Players(spec, actors, settings.self_play)
        self.state_stats: dict[str, RunningMeanStd] = {}
        self._actors, self._spec, self._observer = actors, spec, observer
        self._recipe, self._index = recipe, index
        self._numbers = {agent: number for number, agent in enumerate(spec.agents)}

    def start(self, seed: int, iteration: int, level: int = 0) -> None:
        """Begin new episodes, seeded differently for each `iteration`."""
        self._prepare(seed, iteration, level)
        self._episodes = [self._begin_next(env) for env in range(self.envs.num_envs)]

    def follow_level(self, level: int) -> None:
        """Choose the tasks of new episodes as the curriculum does at this level."""
        self._task_shares = self.settings.task_probabilities(level) if self.settings.tasks else None

    def collect(
        self,
        steps: int,
        rng: np.random.Generator,
        at_random: bool = False,
        keeps_raw: bool = False,
        whole_episodes: bool = False,
        explores: bool = True,
        deadline: float = math.inf,
    ) -> tuple[dict[str, Rollout], MultiAgentStats]:
        """Take `steps` in each env. With `whole_episodes`, each goes on to its episode's end."""
        count = self.envs.num_envs
        active, env_steps = list(range(count)), 0
        acted = collections.Counter[tuple[AgentId, ActorKey]]()
        results: list[tuple[int, EpisodeResult]] = []
        matches: list[Match | None] = []
        for t in range(steps + MAX_REPLAY_STEPS):
            actions = self._choose_actions(active, rng if explores else None, at_random)
            transitions = self.envs.call(TrainingEnv.step, actions)
            leaving: _ByActor = {}
            for env in active:
                episode, transition = self._episodes[env], transitions[env]
                for agent in transition.acted:
                    acted[agent, episode.keys[agent]] += 1
                self._advance(env, episode, transition, leaving)
                if result := transition.result:
                    results.append((t, self._labelled(result, episode)))
                    matches.append(self.players.match(episode.seating, result))
                    self._episodes[env] = self._begin_next(env)
            self._observe(leaving)
            env_steps += len(active)
            progress = acted.total() if self.settings.count_steps_by == "agent_steps" else env_steps
            if progress >= steps * count or time.monotonic() > deadline:
                active = [env for env in active if whole_episodes and not transitions[env].result]
                if not active:
                    break
        else:
            raise endless_episode(self._recipe.name)

        self._observe(self._due(range(count), Event.BATCH_ENDED))
        finished = {}
        for name in self._spec.trained:
            own_settings, state_stats = self.settings.of_policy(name), self.state_stats.get(name)
            if batch := self._batches[name].finish(own_settings, state_stats):
                finished[name] = batch
        agent_steps = collections.Counter[tuple[str, str]]()
        for (agent, key), own in acted.items():
            agent_steps[str(agent), label_of(key)] += own
        stats = MultiAgentStats(
            env_steps=env_steps,
            episodes=results,
            policies={name: stats for name, (_, stats) in finished.items()},
            agent_steps=agent_steps,
            matches=list(filter(None, matches)),
        )
        return {name: rollout for name, (rollout, _) in finished.items()}, stats

    def snapshot(self) -> dict[str, Any]:
        tasks, played = self.settings.task_names, self.envs.call(TrainingEnv.snapshot)
        envs = [
            own
            | {
                "seeds": seeds.bit_generator.state,
                "episode_seed": episode.seed,
                "task": tasks[episode.task] if tasks else None,
                "seating": self.players.saved(episode.seating),
            }
            for own, seeds, episode in zip(played, self._seeds, self._episodes, strict=True)
        ]
        policies = {name: batch.state() for name, batch in self._batches.items()}
        return {"agents": list(map(str, self._spec.agents)), "envs": envs, "policies": policies}

    def restore(
        self, snapshot: dict[str, Any] | None, seed: int, iteration: int, level: int = 0
    ) -> int:
        """Go on with the saved episodes. Returns how many had to be restarted instead."""
        if snapshot is None or snapshot["agents"] != list(map(str, self._spec.agents)):
            self.start(seed, iteration, level)
            return self.envs.num_envs
        self._prepare(seed, iteration, level)
        replayed = list(itertools.starmap(self._replay, enumerate(snapshot["envs"])))
        self._episodes = [own or self._begin_next(env) for env, own in enumerate(replayed)]
        goes_on = np.repeat([own is not None for own in replayed], len(self._numbers))
        for name in self._batches.keys() & snapshot["policies"].keys():
            learns = name in self._spec.trained
            self._batches[name].restore(snapshot["policies"][name], goes_on, learns)
        return replayed.count(None)

    def _prepare(self, seed: int, iteration: int, level: int) -> None:
        stream, count = (seed, seeding.Stream.ENV, self._index, iteration), self.envs.num_envs
        self.follow_level(level)
        self._seeds = [seeding.generator(*stream, env) for env in range(count)]
        self._batches = {
            name: PolicyBatch(actor, count * len(self._numbers), self._recipe)
            for name, actor in self._actors.items()
        }

    def _begin_next(self, env: int) -> _Episode:
        rng, shares = self._seeds[env], self._task_shares
        seed = seeding.draw_seed(rng)
        task = int(rng.choice(len(shares), p=shares)) if shares else 0
        episode = self._observer.before_reset(env, seed) if self._observer else NewEpisode(seed)
        return self._begin(env, seed, task, self.players.seat(episode, rng))

    def _begin(self, env: int, seed: int, task: int, seating: Seating) -> _Episode:
        keys = self.players.keys(seating)
        first = self.envs.call_one(env, TrainingEnv.begin_episode, seed, task, seating.policy_ids)
        if self._observer:
            labels = {agent: label_of(key) for agent, key in keys.items()}
            self._observer.after_reset(env, first.raw[1], labels)
        return _Episode(seed, task, seating, keys, first)

    def _replay(self, env: int, saved: dict[str, Any]) -> _Episode | None:
        """The observer sees the replay, and so can rebuild what it kept about the episode."""
        self._seeds[env].bit_generator.state = saved["seeds"]
        tasks, seating = self.settings.task_names or [None], self.players.restored(saved["seating"])
        if seating is None or saved["task"] not in tasks or saved["steps"] is None:
            return None
        if self._observer:
            self._observer.before_reset(env, saved["episode_seed"])
        episode = self._begin(env, saved["episode_seed"], tasks.index(saved["task"]), seating)
        taken = {
            agent: collections.deque(saved["actions"].get(str(agent), ()))
            for agent in self._numbers
        }
        for _ in range(saved["steps"]):
            actions = {a: taken[a].popleft() for a in episode.latest.acting if taken[a]}
            if not (transition := self.envs.call_one(env, TrainingEnv.replay_step, actions)):
                return None
            self._advance(env, episode, transition, {})
        has_arrived = self.envs.call_one(env, TrainingEnv.checksum) == saved["sha256"]
        return episode if has_arrived else None

    def _due(self, envs: Sequence[int], event: Event) -> _ByActor:
        """Return the observations that agents are about to act on."""
        due: _ByActor = {}
        numbers, size = self._numbers, len(self._numbers)
        for env in envs:
            episode = self._episodes[env]
            state, info = episode.latest.state, episode.latest.info
            for agent, features in episode.latest.acting.items():
                pair, earned = env * size + numbers[agent], episode.earned.get(agent, 0.0)
                seen = Observed(env, agent, pair, features, earned, info.get(agent), state, event)
                due.setdefault(episode.keys[agent], []).append(seen)
        return due

    def _choose_actions(
        self, active: list[int], rng: np.random.Generator | None, at_random: bool
    ) -> list[ByAgent | None]:
        actions: dict[int, ByAgent] = {env: {} for env in active}
        for key, seen in self._due(active, Event.ACTED).items():
            actor, learns = self.players.actor(key), self._learns(key)
            noise = actor.head.noise(rng, (len(seen),)) if rng else None
            chosen = self._batches[key[0]].act(actor, seen, noise, at_random and learns, learns)
            is_discrete = isinstance(actor.spec.action_space, spaces.Discrete)
            for each, action in zip(seen, chosen.tolist() if is_discrete else chosen, strict=True):
                actions[each.env][each.agent] = action
        return list(map(actions.get, range(self.envs.num_envs)))

    def _advance(self, env: int, episode: _Episode, step: Transition, leaving: _ByActor) -> None:
        """Take over a step's result, and add the agents that it ends to `leaving`."""
        earned, episode.latest = episode.earned, step
        for agent in step.acted:
            earned[agent] = 0.0
        for agent, reward in step.rewards.items():
            earned[agent] = earned.get(agent, 0.0) + reward
        for agent, (features, is_terminated) in step.ended.items():
            pair = env * len(self._numbers) + self._numbers[agent]
            event = Event.TERMINATED if is_terminated else Event.TRUNCATED
            total, info = earned.pop(agent, 0.0), step.info.get(agent)
            seen = Observed(env, agent, pair, features, total, info, step.state, event)
            leaving.setdefault(episode.keys[agent], []).append(seen)
        if self._observer and step.raw:
            self._observer.after_step(env, *step.raw)

    def _observe(self, by_actor: _ByActor) -> None:
        for key, seen in by_actor.items():
            self._batches[key[0]].observe(seen, self._learns(key))

    def _learns(self, key: ActorKey) -> bool:
        return key[1] is None and key[0] in self._spec.trained

    @staticmethod
    def _labelled(result: EpisodeResult, episode: _Episode) -> EpisodeResult:
        """Tell a snapshot's results from those of the current weights."""
        if episode.seating.team is None:
            return result
        labels = {str(agent): label_of(key) for agent, key in episode.keys.items()}
        return result._replace(
            agents=[a._replace(policy_id=labels[a.agent]) for a in result.agents]
        )
