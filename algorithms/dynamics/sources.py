"""Where ForwardDynamics gets its steps: a dataset or an env. Each also holds some out."""

import contextlib
import dataclasses

import numpy as np

from rollcast import seeding
from rollcast.algorithms.dynamics import builders, datasets
from rollcast.algorithms.dynamics.network import DynamicsNetwork
from rollcast.algorithms.dynamics.rollouts import transitions
from rollcast.algorithms.dynamics.settings import ForwardDynamicsSettings
from rollcast.algorithms.dynamics.steps import Steps
from rollcast.data.training_set import TrainingSet
from rollcast.envs.factory import make_vector_env, probe
from rollcast.envs.recipe import EnvRecipe
from rollcast.evaluation.episodes import check_fits
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.weights import read_weights
from rollcast.policy.actor import Actor
from rollcast.preprocessing.features import digest, joined, picked
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.spec import PolicySpec, layout
from rollcast.training.collector import Collector

_HELD_OUT_STEPS = 10_000  # of a dataset, since they are measured in every iteration
_LONGEST_HELD_OUT = 1000  # of an env's episodes
_STEPS_AT_ONCE = 100
_NEVER_REACHED = 2**31  # an iteration, so that no run trains on these envs' streams


@dataclasses.dataclass(frozen=True)
class FromData:
    network: DynamicsNetwork
    data: TrainingSet
    sha256: str

    def check_window(self, settings: ForwardDynamicsSettings) -> None:
        learners = max(settings.num_learners, 1)
        shares = (self.data.share(rank, learners) for rank in range(learners))
        longest = min(self.data.lengths[share].max() for share in shares)
        settings.check_window(int(longest), "the longest that each learner would train on has")

    def held_out(self) -> list[Steps]:
        rng = seeding.generator(0, seeding.Stream.HELD_OUT, 1)
        episodes = rng.permutation(self.data.held_out)
        count = self.data.lengths[episodes].cumsum().searchsorted(_HELD_OUT_STEPS) + 1
        return [
            datasets.read_episode(self.data, e, self.network) for e in episodes[:count].tolist()
        ]


@dataclasses.dataclass(frozen=True)
class FromEnv:
    network: DynamicsNetwork
    actor: Actor
    settings: ForwardDynamicsSettings
    recipe: EnvRecipe

    @property
    def sha256(self) -> str | None:
        """The hash of the acting policy's weights, which decide what the data is."""
        weights = read_weights(self.actor.network)
        return digest(weights) if self.settings.acting_policy else None

    def check_window(self, settings: ForwardDynamicsSettings) -> None:
        settings.check_window(
            self.recipe.longest_episode(), f"`{self.recipe.name}` ends them after"
        )

    def held_out(self) -> list[Steps]:
        """The first episodes of envs that no runner has. They do not depend on the run's seed."""
        recipe = self.recipe.with_settings(self.settings.evaluation_env())
        with contextlib.closing(recipe.make()) as env:
            check_fits(self.actor.spec, env)
        own = {
            "num_envs_per_env_runner": self.settings.evaluation_duration,
            "gym_env_vectorize_mode": "auto",
            "tasks": recipe.settings.tasks,
        }
        sampling = self.settings.sampling().model_copy(update=own)
        rng, parts = seeding.generator(0, seeding.Stream.HELD_OUT, 2), list[list[Steps]]()
        with contextlib.closing(make_vector_env(recipe, sampling, self.actor.spec, 0)) as envs:
            collector = Collector(envs, self.actor, sampling, recipe.name, 0)
            collector.start(0, _NEVER_REACHED)
            has_ended = np.zeros(envs.num_envs, bool)
            while not has_ended.all() and len(parts) * _STEPS_AT_ONCE < _LONGEST_HELD_OUT:
                at_random = not self.settings.acting_policy
                rollout, _ = collector.collect(_STEPS_AT_ONCE, rng, at_random, keeps_raw=True)
                parts.append(transitions(rollout, self.network).lanes)
                has_ended |= [not lane["acted"].all() for lane in parts[-1]]
        lanes = map(joined, zip(*parts, strict=True))
        return [picked(lane, lane["first"].cumsum() == 1) for lane in lanes]


def prepare(settings: ForwardDynamicsSettings, recipe: EnvRecipe | None) -> FromData | FromEnv:
    if settings.reads_data:
        return _from_data(settings, recipe)
    assert recipe, "settings are resolved before they are used"
    spec = probe(recipe, settings.sampling())
    if settings.acting_policy:
        actor = builders.saved_actor("acting_policy", settings.acting_policy, settings.allow_code)
        with contextlib.closing(recipe.make()) as env:
            check_fits(spec := actor.spec, env, "The env for `acting_policy`")
    else:
        actor = _idle_actor(spec := _read_like_the_encoder(settings, spec))
    network = builders.build_network(settings, spec, settings.run_seed)
    return FromEnv(network, actor, settings, recipe)


def _from_data(settings: ForwardDynamicsSettings, recipe: EnvRecipe | None) -> FromData:
    of_env = None
    if recipe:
        with contextlib.closing(recipe.make()) as env:
            of_env = (env.observation_space, env.action_space)
    data, sha256 = datasets.open_data(settings, of_env)
    spec = _read_like_the_encoder(settings, PolicySpec.of(settings.sampling(), *data.spaces))
    _idle_actor(spec)  # which refuses image settings where there is no image
    return FromData(builders.build_network(settings, spec, settings.run_seed), data, sha256)


def _read_like_the_encoder(settings: ForwardDynamicsSettings, spec: PolicySpec) -> PolicySpec:
    if not (saved := builders.encoder_actor(settings)):
        return spec
    if layout(saved.spec.observation_space) != layout(spec.observation_space):
        return spec  # which is refused when the model is built
    names = ["grayscale", "resize", "frame_stack"] + ["action_mask_source"] * settings.reads_data
    return dataclasses.replace(spec, **{name: getattr(saved.spec, name) for name in names})


def _idle_actor(spec: PolicySpec) -> Actor:
    """For acting at random, which needs a policy's reading and its head, but not its layers."""
    if ObservationReader(spec).images:
        spec = dataclasses.replace(spec, model=spec.model.replace(conv_filters=[], conv_features=1))
    return Actor(spec, ActorCritic(spec))
