"""The driver's side of sampling: what it asks of env runners, and the statistics that it keeps."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollcast import seeding
from rollcast.envs.outcomes import EpisodeResult, EpisodeResults
from rollcast.envs.recipe import EnvRecipe
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.weights import Weights, read_weights
from rollcast.policy.actor import Actor
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spec import PolicySpec
from rollcast.settings.sampling import SamplingSettings
from rollcast.training.collector import RolloutStats


class RecentEpisodes:
    """Keeps the latest training episodes, and advances the curriculum by their returns."""

    def __init__(self, settings: SamplingSettings) -> None:
        self._settings, self._size = settings, settings.metrics_num_episodes_for_smoothing
        self._all = collections.deque[EpisodeResult](maxlen=self._size)
        # Each task has its own window, so that a rare task's mean covers as many episodes.
        self._by_task = {name: self._all.copy() for name in settings.task_names}
        self.lifetime_count = 0
        self.level = 0  # the index of the newest task that a curriculum has unlocked

    def add(self, runner_stats: Sequence[RolloutStats]) -> None:
        # In the order they ended, so that a full window does not favour the last runner.
        ended = sorted((e for each in runner_stats for e in each.episodes), key=lambda e: e[0])
        for _, outcome in ended:
            self._all.append(outcome)
            if outcome.task:
                self._by_task[outcome.task].append(outcome)
        self.lifetime_count += len(ended)
        curriculum = self._settings.curriculum
        if curriculum and self.level + 1 < len(self._by_task):
            newest = list(self._by_task.values())[self.level]
            mean = sum(outcome.episode_return for outcome in newest) / self._size
            if len(newest) == self._size and mean >= curriculum.threshold_at(self.level):
                self.level += 1

    def metrics(self) -> dict[str, Any]:
        result = EpisodeResults(self._all, self._settings).metrics()
        for name, outcomes in self._by_task.items():
            result["tasks"][name] = EpisodeResults(outcomes, self._settings).means()
        return result | ({"curriculum_level": self.level} if self._settings.curriculum else {})

    def state(self) -> dict[str, Any]:
        return {
            "episodes": [list(outcome) for outcome in self._all],
            "by_task": {name: list(map(list, window)) for name, window in self._by_task.items()},
            "lifetime_count": self.lifetime_count,
            "level": self.level,
        }

    def restore(self, state: dict[str, Any]) -> None:
        saved = [state["episodes"], *(state["by_task"].get(name, []) for name in self._by_task)]
        for window, outcomes in zip((self._all, *self._by_task.values()), saved, strict=True):
            window.clear()
            window.extend(map(EpisodeResult._make, outcomes))
        self.lifetime_count = state["lifetime_count"]
        self.level = min(state["level"], max(len(self._by_task) - 1, 0))


@dataclasses.dataclass(frozen=True)
class SampleRequest:
    """Carries all that a runner needs for one rollout, so that a runner is never out of date."""

    steps: int
    seed: int
    iteration: int
    weights: Weights
    observation_stats: RunningMeanStd
    is_warm_up: bool
    at_random: bool
    curriculum_level: int
    keeps_raw: bool

    def is_same_as(self, other: "SampleRequest") -> bool:
        return _equal(dataclasses.asdict(self), dataclasses.asdict(other))


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return all(_equal(value, other[key]) for key, value in one.items())
    return bool(np.array_equal(one, other))


@dataclasses.dataclass
class Sampling:
    settings: SamplingSettings
    recipe: EnvRecipe
    actor: Actor  # the runners act with its weights and its observation statistics
    recent: RecentEpisodes | None = None  # None if episode returns are not to be reported
    at_random: bool = False
    keeps_raw: bool = False
    """Whether rollouts also hold the observations before normalising, and the env's actions."""
    return_stats: RunningMeanStd = dataclasses.field(default_factory=RunningMeanStd.empty)

    @property
    def curriculum_level(self) -> int:
        return self.recent.level if self.recent else 0

    @property
    def needs_warm_up(self) -> bool:
        has_statistics = self.actor.observation_stats.count or self.return_stats.count
        return bool(self.settings.normalizer_warmup_steps) and not has_statistics

    def request(self, seed: int, iteration: int, is_warm_up: bool) -> SampleRequest:
        settings = self.settings
        warm_up_steps = math.ceil(settings.normalizer_warmup_steps / settings.num_envs)
        return SampleRequest(
            steps=warm_up_steps if is_warm_up else settings.steps_per_env,
            seed=seed,
            iteration=iteration,
            weights=read_weights(self.actor.network),
            observation_stats=self.actor.observation_stats,
            is_warm_up=is_warm_up,
            at_random=is_warm_up or self.at_random,
            curriculum_level=self.curriculum_level,
            keeps_raw=self.keeps_raw,
        )

    def add(self, stats: Sequence[RolloutStats]) -> None:
        """Merge in the statistics of every runner's rollout."""
        observations = sum((each.observations for each in stats), self.actor.observation_stats)
        self.actor.set_observation_stats(observations)
        self.return_stats = sum((each.returns for each in stats), self.return_stats)
        if self.recent:
            self.recent.add(stats)


def network_builder(spec: PolicySpec, run_seed: int) -> Callable[[], ActorCritic]:
    """Return a picklable function that builds the run's actor-critic with its first weights."""
    seed = seeding.draw_seed(seeding.generator(run_seed, seeding.Stream.WEIGHTS))
    return functools.partial(ActorCritic, spec, seed)
