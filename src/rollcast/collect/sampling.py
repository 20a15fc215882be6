"""The driver's side of sampling: what it asks of env runners, and the statistics that it keeps."""

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollcast import seeding
from rollcast.collect.rollout import COLUMN_NAMES
from rollcast.collect.stats import RolloutStats
from rollcast.envs.outcomes import EpisodeResult, EpisodeResults
from rollcast.envs.recipe import EnvRecipe
from rollcast.errors import InputError
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.weights import Weights, read_weights
from rollcast.policy.actor import Actor, ActorWeights
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spec import PolicySpec
from rollcast.settings.sampling import SamplingSettings


class Normalizers(NamedTuple):
    """One policy's current statistics, with which a trainer normalises the steps that it kept."""

    observations: RunningMeanStd
    returns: RunningMeanStd | None  # None if rewards are not normalised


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
        ended = [episode for each in runner_stats for episode in each.episodes]
        ended.sort(key=operator.itemgetter(0))
        for _, outcome in ended:
            self._all.append(outcome)
            if outcome.task:
                self._by_task[outcome.task].append(outcome)
        self.lifetime_count += len(ended) + sum(each.earlier_episodes for each in runner_stats)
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

    def clear(self) -> None:
        """Forget the episodes so far, whose returns say nothing about another task."""
        for window in (self._all, *self._by_task.values()):
            window.clear()

    def restore(self, state: dict[str, Any]) -> None:
        saved = [state["episodes"], *(state["by_task"].get(name, []) for name in self._by_task)]
        for window, outcomes in zip((self._all, *self._by_task.values()), saved, strict=True):
            window.clear()
            window.extend(map(EpisodeResult.from_list, outcomes))
        self.lifetime_count = state["lifetime_count"]
        self.level = min(state["level"], max(len(self._by_task) - 1, 0))


@dataclasses.dataclass(frozen=True)
class SampleRequest:
    """Carries all that a runner needs for one rollout, so that a runner is never out of date."""

    steps: int
    seed: int
    iteration: int  # counts batches, if an iteration has several
    weights: dict[str, ActorWeights]
    is_warm_up: bool
    at_random: bool
    curriculum_level: int
    keeps_raw: bool

    def is_same_as(self, other: "SampleRequest") -> bool:
        return _equal(self, other)


def _equal(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if dataclasses.is_dataclass(one):
        return _equal(vars(one), vars(other))
    if isinstance(one, dict):
        return all(_equal(value, other[key]) for key, value in one.items())
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    return bool(np.array_equal(one, other))


class Sampling:
    """`actors` are by policy id. The runners act with their weights and observation statistics."""

    def __init__(
        self,
        settings: SamplingSettings,
        recipe: EnvRecipe,
        actors: dict[str, Actor],
        recent: RecentEpisodes | None = None,
        at_random: bool = False,
        keeps_raw: bool = False,
    ) -> None:
        self.settings, self.recipe = settings, recipe
        self.actors, self.at_random = actors, at_random
        self.spec: Any = next(iter(actors.values())).spec
        """What a runner builds its actors from."""
        self.recent = recent  # None if episode returns are not to be reported
        self.keeps_raw = keeps_raw
        """Whether rollouts also hold the observations before normalising, and the env's actions."""
        self.return_stats = dict.fromkeys(actors, RunningMeanStd.empty())
        self.held_weights: dict[str, Weights] = {}
        """With `sample_while_learning`, the next batch's: those from before the last update."""
        self.lent_weights: dict[str, Any] = {}
        """Between the batches of an iteration in one process, the learner's own tensors."""

    def ask_for_info(self, names: Sequence[str]) -> None:
        """Have rollouts hold these keys of each step's `info`. Call it before the runners start."""
        if not (isinstance(names, tuple | list) and all(isinstance(n, str) for n in names)):
            raise InputError(f'`info_columns` should be keys, such as ("cost",), not {names!r}.')
        for name in names:
            if name in COLUMN_NAMES or names.count(name) > 1:
                raise InputError(
                    f"`info_columns` cannot have `{name}`, since another column has that name."
                )
        self.recipe = self.recipe.with_info_columns(names)

    @property
    def trained(self) -> list[str]:
        return list(self.actors)

    def settings_of(self, policy_id: str) -> SamplingSettings:
        return self.settings

    @property
    def curriculum_level(self) -> int:
        return self.recent.level if self.recent else 0

    @property
    def needs_warm_up(self) -> bool:
        counts = (
            self.actors[p].observation_stats.count + self.return_stats[p].count
            for p in self.trained
        )
        return bool(self.settings.normalizer_warmup_steps) and not any(counts)

    def weights(self) -> dict[str, ActorWeights]:
        return {name: actor.weights() for name, actor in self.actors.items()}

    def hold_weights(self) -> None:
        self.held_weights = {name: read_weights(self.actors[name].network) for name in self.trained}

    def request(self, seed: int, iteration: int, is_warm_up: bool) -> SampleRequest:
        settings = self.settings
        warm_up_steps = math.ceil(settings.normalizer_warmup_steps / settings.num_envs)
        given = self.held_weights | self.lent_weights
        weights = {
            name: ActorWeights(given[name], actor.observation_stats)
            if name in given
            else actor.weights()
            for name, actor in self.actors.items()
        }
        return SampleRequest(
            steps=warm_up_steps if is_warm_up else settings.steps_per_env,
            seed=seed,
            iteration=iteration,
            weights=weights,
            is_warm_up=is_warm_up,
            at_random=is_warm_up or self.at_random,
            curriculum_level=self.curriculum_level,
            keeps_raw=self.keeps_raw,
        )

    def add(self, stats: Sequence[RolloutStats]) -> None:
        """Merge in the statistics of every runner's rollout."""
        for name, actor in self.actors.items():
            own = [each.policies[name] for each in stats if name in each.policies]
            actor.set_observation_stats(sum((e.observations for e in own), actor.observation_stats))
            self.return_stats[name] = sum((each.returns for each in own), self.return_stats[name])
        if self.recent:
            self.recent.add(stats)

    def normalizers(self) -> dict[str, Normalizers]:
        return {
            name: Normalizers(
                self.actors[name].observation_stats,
                self.return_stats[name] if self.settings_of(name).normalize_rewards else None,
            )
            for name in self.trained
        }

    def metrics(self) -> dict[str, Any]:
        """Call this once for each iteration."""
        return self.recent.metrics() if self.recent else {}

    def state(self) -> dict[str, Any]:
        held = {"held_weights": self.held_weights} if self.held_weights else {}
        return ({"recent_episodes": self.recent.state()} if self.recent else {}) | held

    def restore(self, state: dict[str, Any], keeps_counts: bool = False) -> None:
        """`keeps_counts` is for PBT, where the state is another trial's."""
        held = state.get("held_weights", {}) if self.settings.sample_while_learning else {}
        self.held_weights = {name: held[name] for name in self.trained if name in held}
        if self.recent:
            own = {"lifetime_count": self.recent.lifetime_count} if keeps_counts else {}
            self.recent.restore(state["recent_episodes"] | own)


def network_builder(spec: PolicySpec, run_seed: int) -> Callable[[], ActorCritic]:
    """Return a picklable function that builds the run's actor-critic with its first weights."""
    seed = seeding.draw_seed(seeding.generator(run_seed, seeding.Stream.WEIGHTS))
    return functools.partial(ActorCritic, spec, seed)
