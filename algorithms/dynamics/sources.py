"""Where ForwardDynamics gets its training steps and its held-out episodes: a dataset or an env."""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from rollcast import seeding
from rollcast.algorithms.dynamics import builders
from rollcast.algorithms.dynamics.buffer import Steps, of_episode, transitions
from rollcast.algorithms.dynamics.network import DynamicsNetwork
from rollcast.algorithms.dynamics.settings import ForwardDynamicsSettings
from rollcast.collect.collector import Collector
from rollcast.data.dataset import Dataset
from rollcast.data.training_set import Spaces, TrainingSet, choose_spaces, require_episodes
from rollcast.engine.minibatches import EpisodeOrder
from rollcast.envs.batched_vector import BatchedEnvs
from rollcast.envs.factory import make_vector_env, probe
from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.vector import VectorEnv
from rollcast.errors import InputError, notices
from rollcast.evaluation.episodes import check_fits
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.weights import read_weights
from rollcast.optim.collectives import Collectives
from rollcast.policy.actor import Actor
from rollcast.preprocessing.features import concat_features, digest, index_features
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.spec import PolicySpec, layout

_HELD_OUT_STEPS = 10_000  # the most to use of a dataset, as every iteration measures them
_LONGEST_HELD_OUT = 1000  # steps of one held-out episode in an env
_STEPS_AT_ONCE = 100
_NEVER_REACHED = 2**31  # an iteration whose env seeds no run trains on


def open_data(
    settings: ForwardDynamicsSettings, known: Spaces | None, quietly: bool = False
) -> tuple[TrainingSet, str]:
    """Return the episodes, converted to the `known` spaces if there are any, and their hash."""
    dataset = Dataset.open(settings.input_config, quietly)
    names, name = list(dataset.policies), settings.policy_id
    if name not in names and (name is not None or len(names) > 1):
        raise InputError(f"`policy_id` should be one of the data's: {', '.join(names)}.")
    name = name or names[0]
    episodes = dataset.policies[name]
    selected = Dataset({name: episodes}, dataset.formats, dataset.files)
    # The range of the data's actions is no limit on those that the model is asked about.
    chosen = choose_spaces(selected, settings, known, bounds_actions=False)[name]
    notify: Any = (lambda _: None) if quietly else notices.warning
    data = TrainingSet(episodes, settings, chosen, notify, scales_actions=False)
    return data, episodes.summary.sha256


def read_episode(data: TrainingSet, episode: int, network: DynamicsNetwork) -> Steps:
    obs, actions, rewards = data.read(episode)
    # Of loose transitions, most have their outcome nowhere else.
    if data.summary.is_loose and data.summary.has_final_observation[episode]:
        obs = np.concatenate([obs, data.final_observations(np.array([episode]))])
    return of_episode(network.embedding.embed_flat(obs), actions.reshape(len(rewards), -1), rewards)


class EpisodeReplay:
    """Replays one learner's episodes step by step, as an env would give them.

    The buffer is refilled in this way so that the hidden states stored in it stay recent.
    """

    def __init__(
        self, data: TrainingSet, network: DynamicsNetwork, collectives: Collectives
    ) -> None:
        self._data, self._network = data, network
        self._order = EpisodeOrder(data.shard(collectives.rank, collectives.size), collectives.rank)
        self.position = (0, 0)  # episodes finished over all passes, and steps into the next
        self._current: tuple[int, Steps] | None = None

    def take(self, count: int, seed: int) -> Steps:
        finished, start = self.position
        parts = []
        while count:
            episode = self._episode(finished, seed)
            length = len(episode["obs"]) - 1
            stop = min(start + count, length)
            parts.append(index_features(episode, slice(start, stop + (stop == length))))
            count -= stop - start
            finished, start = (finished + 1, 0) if stop == length else (finished, stop)
        self.position = (finished, start)
        return concat_features(parts)

    def drop_embeddings(self) -> None:
        """Call this after the encoder's weights have changed."""
        self._current = None

    def _episode(self, finished: int, seed: int) -> Steps:
        number = self._order.episode_at(finished, seed)
        if self._current is None or self._current[0] != number:
            self._current = (number, read_episode(self._data, number, self._network))
        return self._current[1]


class DatasetSource:
    def __init__(self, settings: ForwardDynamicsSettings, recipe: EnvRecipe | None) -> None:
        env_spaces = None
        if recipe:
            with contextlib.closing(recipe.make()) as env:
                env_spaces = (env.observation_space, env.action_space)
        self.data, self.sha256 = open_data(settings, env_spaces)
        spec = PolicySpec.of(settings.sampling(), *self.data.spaces)
        spec = _with_encoder_preprocessing(settings, spec)
        if spec.frame_stack > 1:
            require_episodes(self.data.summary, "`frame_stack`", "Stack the frames in the data")
        _random_actor(spec)  # refuses image settings where there is no image
        self.network = builders.build_network(settings, spec, settings.run_seed)

    def check_window(self, settings: ForwardDynamicsSettings) -> None:
        if settings.window_length > 2:
            user = f"A `window_length` of {settings.window_length}"
            require_episodes(self.data.summary, user, "Set it to 2")
        learners = max(settings.num_learners, 1)
        shares = (self.data.shard(rank, learners) for rank in range(learners))
        longest = min(self.data.lengths[share].max() for share in shares)
        settings.check_window(int(longest), "the longest that each learner would train on has")

    def held_out(self) -> list[Steps]:
        rng = seeding.generator(0, seeding.Stream.HELD_OUT, 1)
        episodes = rng.permutation(self.data.held_out)
        count = self.data.lengths[episodes].cumsum().searchsorted(_HELD_OUT_STEPS) + 1
        return [read_episode(self.data, e, self.network) for e in episodes[:count].tolist()]


class EnvSource:
    def __init__(self, settings: ForwardDynamicsSettings, recipe: EnvRecipe | None) -> None:
        assert recipe, "settings are resolved before they are used"
        self.settings, self.recipe = settings, recipe
        self.sha256 = None  # the hash of the acting policy's weights, which decide the data
        spec = probe(recipe, settings.sampling())
        if recipe.is_simulator():
            raise InputError(
                f"`{recipe.name}` is a batched simulator, in which a dynamics model cannot play "
                "held-out episodes. Write a dataset with `rollcast collect`, and train on that."
            )
        if path := settings.acting_policy:
            self.actor = builders.saved_actor("acting_policy", path, settings.allow_code)
            self.sha256 = digest(read_weights(self.actor.network))
            spec = self.actor.spec
            with contextlib.closing(recipe.make()) as env:
                check_fits(spec, env, "The env for `acting_policy`")
        else:
            spec = _with_encoder_preprocessing(settings, spec)
            self.actor = _random_actor(spec)
        self.network = builders.build_network(settings, spec, settings.run_seed)

    def check_window(self, settings: ForwardDynamicsSettings) -> None:
        builders.check_window_in_env(settings, self.recipe)

    def held_out(self) -> list[Steps]:
        """Play one episode in each of some new envs. They do not depend on the run's seed."""
        recipe = self.recipe.with_settings(self.settings.evaluation_env())
        recipe = recipe.among_runners(recipe.num_workers, runs_beside_them=True)
        with contextlib.closing(recipe.make()) as env:
            check_fits(self.actor.spec, env)
        changes = {
            "num_envs_per_env_runner": self.settings.evaluation_duration,
            "gym_env_vectorize_mode": "sync" if recipe.is_tensor_env() else "auto",
            "tasks": recipe.settings.tasks,
        }
        sampling = self.settings.sampling().model_copy(update=changes)
        rng = seeding.generator(0, seeding.Stream.HELD_OUT, 2)
        parts: list[list[Steps]] = []
        own = (self.actor.spec, recipe.worker_index)
        envs = make_vector_env(recipe, sampling, *own, saved_kind=BatchedEnvs.kind)  # in NumPy
        assert isinstance(envs, VectorEnv)
        with contextlib.closing(envs):
            collector = Collector(envs, self.actor, sampling, recipe.name, 0)
            collector.start(0, _NEVER_REACHED)
            has_ended = np.zeros(envs.num_envs, bool)
            while not has_ended.all() and len(parts) * _STEPS_AT_ONCE < _LONGEST_HELD_OUT:
                at_random = not self.settings.acting_policy
                rollout, _ = collector.collect(_STEPS_AT_ONCE, rng, at_random, keeps_raw=True)
                parts.append(transitions(rollout, self.network).by_env)
                has_ended |= [not steps["acted"].all() for steps in parts[-1]]
        by_env = map(concat_features, zip(*parts, strict=True))
        return [index_features(steps, steps["first"].cumsum() == 1) for steps in by_env]


def _with_encoder_preprocessing(settings: ForwardDynamicsSettings, spec: PolicySpec) -> PolicySpec:
    if not (saved := builders.encoder_actor(settings)):
        return spec
    if layout(saved.spec.observation_space) != layout(spec.observation_space):
        return spec  # `build_network` refuses this
    names = ["grayscale", "resize", "frame_stack"]
    if settings.reads_data:
        names.append("action_mask_source")
    return dataclasses.replace(spec, **{name: getattr(saved.spec, name) for name in names})


def _random_actor(spec: PolicySpec) -> Actor:
    """Build a small actor for random actions, which need only its preprocessing and its head."""
    if ObservationReader(spec).images:
        spec = dataclasses.replace(spec, model=spec.model.replace(conv_filters=[], conv_features=1))
    return Actor(spec, ActorCritic(spec))
