"""The driver's side of sampling: what it asks of env runners, and the statistics that it keeps."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from rollcast import seeding
from rollcast.envs.recipe import EnvRecipe
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.weights import Weights, read_weights
from rollcast.policy.actor import Actor
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spec import PolicySpec
from rollcast.settings.sampling import SamplingSettings
from rollcast.training.collector import RolloutStats
from rollcast.training.recent_episodes import RecentEpisodes


@dataclasses.dataclass(frozen=True)
class SampleRequest:
    """All that a runner needs from the driver travels with the call, so it is never stale."""

    steps: int
    seed: int
    iteration: int
    weights: Weights
    observation_stats: RunningMeanStd
    is_warm_up: bool
    at_random: bool
    curriculum_level: int
    keeps_raw: bool


@dataclasses.dataclass
class Sampling:
    settings: SamplingSettings
    recipe: EnvRecipe
    actor: Actor
    """The runners act with its weights and its observation statistics."""
    recent: RecentEpisodes | None = None
    """None if the returns are not those of what is being learned, and so are not reported."""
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
