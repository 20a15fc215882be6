"""Where ForwardDynamics gets its training steps and its held-out episodes: a dataset or an env."""

import contextlib
import dataclasses
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast import seeding
from rollcast.algorithms.dynamics import builders
from rollcast.algorithms.dynamics.buffer import Steps, of_episode, transitions
from rollcast.algorithms.dynamics.network import DynamicsNetwork
from rollcast.algorithms.dynamics.settings import ForwardDynamicsSettings
from rollcast.data.dataset import Dataset
from rollcast.data.training_set import Spaces, TrainingSet, choose_spaces
from rollcast.envs.factory import make_vector_env, probe
from rollcast.envs.recipe import EnvRecipe
from rollcast.errors import InputError, notices
from rollcast.evaluation.episodes import check_fits
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.weights import read_weights
from rollcast.policy.actor import Actor
from rollcast.preprocessing.features import digest, joined, picked
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.spec import PolicySpec, layout
from rollcast.training.collectives import Collectives
from rollcast.training.collector import Collector

_HELD_OUT_STEPS = 10_000  # of a dataset, since they are measured in every iteration
_LONGEST_HELD_OUT = 1000  # of an env's episodes
_STEPS_AT_ONCE = 100
_NEVER_REACHED = 2**31  # an iteration, so that no run trains on these envs' streams


def open_data(
    settings: ForwardDynamicsSettings, known: Spaces | None, quietly: bool = False
) -> tuple[TrainingSet, str]:
    """The episodes, fitted to the `known` spaces or to their own, and their checksum."""
    dataset = Dataset.open(settings.input_config, quietly)
    names, name = list(dataset.policies), settings.policy_id
    if name not in names and (name is not None or len(names) > 1):
        raise InputError(f"`policy_id` should be one of the data's: {', '.join(names)}.")
    episodes = dataset.policies[name := name or names[0]]
    own = Dataset({name: episodes}, dataset.formats, dataset.files)
    observations, actions = choose_spaces(own, settings, known)[name]
    are_stated = known or settings.action_space or episodes.summary.spaces
    if isinstance(actions, spaces.Box) and not (are_stated or settings.actions_in_input_normalized):
        actions = spaces.Box(-np.inf, np.inf, actions.shape)  # the data's range is no limit
    tell: Any = (lambda _: None) if quietly else notices.warning
    data = TrainingSet(episodes, settings, (observations, actions), tell, scales_actions=False)
    return data, episodes.summary.sha256


def read_episode(data: TrainingSet, episode: int, network: DynamicsNetwork) -> Steps:
    obs, actions, rewards = data.read(episode)
    coded = actions.reshape(len(obs), -1)
    return of_episode(network.embedding.of_flat(obs), coded, rewards)


class Replay:
    """Plays one learner's episodes again and again as an env would, in a new order on each pass.

    The buffer's hidden states are so never older than the buffer is long.
    """

    def __init__(
        self, data: TrainingSet, network: DynamicsNetwork, collectives: Collectives
    ) -> None:
        self._data, self._network, self._rank = data, network, collectives.rank
        self._share = data.share(collectives.rank, collectives.size)
        self.position = (0, 0)  # episodes finished over all passes, and steps into the next
        self._orders: dict[tuple[int, int], Any] = {}
        self._present: tuple[int, Steps] | None = None

    def take(self, count: int, seed: int) -> Steps:
        parts, (finished, start) = [], self.position
        while count:
            episode = self._episode(finished, seed)
            length = len(episode["obs"]) - 1
            stop = min(start + count, length)
            parts.append(picked(episode, slice(start, stop + (stop == length))))
            count -= stop - start
            finished, start = (finished + 1, 0) if stop == length else (finished, stop)
        self.position = (finished, start)
        return joined(parts)

    def forget(self) -> None:
        """After the encoder's weights have changed."""
        self._present = None

    def _episode(self, finished: int, seed: int) -> Steps:
        passes, place = divmod(finished, len(self._share))
        if (seed, passes) not in self._orders:
            rng = seeding.generator(seed, seeding.Stream.DATA_ORDER, self._rank, passes)
            self._orders = {(seed, passes): rng.permutation(self._share)}
        number = int(self._orders[seed, passes][place])
        if self._present is None or self._present[0] != number:
            self._present = (number, read_episode(self._data, number, self._network))
        return self._present[1]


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
        return [read_episode(self.data, e, self.network) for e in episodes[:count].tolist()]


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
    data, sha256 = open_data(settings, of_env)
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
