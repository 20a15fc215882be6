"""Choosing actions for a batch of episodes.

Env runners, evaluation, `Policy` and the server all act through an actor's `step`. The ONNX export
restates it in torch, and checks its graph against it.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from rollcast.errors import InputError, NonFiniteError
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.inputs import to_tensor
from rollcast.nn.numpy_forward import fastest_act
from rollcast.nn.weights import Weights, read_weights, write_weights
from rollcast.policy import probabilities
from rollcast.preprocessing.action_spaces import as_env_action
from rollcast.preprocessing.features import VECTOR, Features, index_features
from rollcast.preprocessing.masks import ILLEGAL
from rollcast.preprocessing.memory import ACTION, Memory, State
from rollcast.preprocessing.normalizer import Normalizer
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array, Space
from rollcast.preprocessing.spec import NetworkSpec, PolicySpec


class ActorStep(NamedTuple):
    """The result of one step. Every array has a row for each episode."""

    env_actions: Array  # flat, if the space is a Dict or Tuple
    state: State  # to pass with the episodes' next observations
    inputs: Features  # the observations with their frame stacks and state, not yet normalised
    outputs: Array  # the network's logits, or the parameters of a continuous action
    actions: Array  # before scaling and clipping, as a loss needs them

    def require_finite(self) -> None:
        if not np.isfinite(self.outputs).all():
            raise NonFiniteError("The network's output for this observation is not finite.")

    def only(self, episode: int) -> "ActorStep":
        """Return one episode's rows, as a batch of one."""
        rows = slice(episode, episode + 1)
        return ActorStep._make(
            index_features(part, rows) if isinstance(part, dict) else part[rows] for part in self
        )

    def action_of(self, episode: int, space: Space) -> Any:
        """Return one episode's action, as `env.step` takes it."""
        return as_env_action(space, self.env_actions[episode, ...])


class ActorWeights(NamedTuple):
    """All that an actor-critic has learned and needs for acting."""

    network: Weights
    observation_stats: RunningMeanStd

    def as_dict(self) -> dict[str, Any]:
        return {"network": self.network, "observation_stats": self.observation_stats.as_dict()}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "ActorWeights":
        return cls(saved["network"], RunningMeanStd(**saved["observation_stats"]))


class BatchActor(Protocol):
    """The interface through which any kind of policy chooses actions."""

    spec: NetworkSpec
    reader_spec: PolicySpec | None
    """The spec for preprocessing its observations and masks, or None if it only flattens them."""
    target_return: float | None
    """The return that it aims for by default, if it is conditioned on one."""

    def initial_state(self, episodes: int, target_return: float | None = None) -> State: ...

    def step(self, observations: Features, state: State, rewards: Array) -> ActorStep:
        """Choose greedy actions. `rewards` are those that the previous actions earned."""

    def after(self, state: State, env_actions: Array) -> State:
        """Return the state of a `step` if the env gets these flat actions in place of its own."""

    def distributions(self, outputs: Array) -> list[probabilities.Distribution] | None:
        """Return what it samples each part of an action from, or None if that is unknown."""


class Actor(BatchActor):
    """Acts with an actor-critic: adds the state, normalises, runs the network and picks actions."""

    def __init__(
        self, spec: PolicySpec, network: ActorCritic, stats: RunningMeanStd | None = None
    ) -> None:
        self.spec: PolicySpec = spec
        self.reader_spec = spec
        self.target_return = None
        self.network, self.head = network.eval(), network.head
        self.read = ObservationReader(spec)
        self.memory = Memory(spec, self.read, network.state_size)
        self.forward = fastest_act(network)
        size = self.read.flatten.size * spec.frame_stack
        self.set_observation_stats(stats or RunningMeanStd.empty((size,)))

    def initial_state(self, episodes: int, target_return: float | None = None) -> State:
        if target_return is not None:
            raise InputError("Only a return-conditioned policy takes a `target_return`.")
        return self.memory.initial_state(episodes)

    def step(
        self,
        observations: Features,
        state: State,
        rewards: Array,
        noise: Array | None = None,
        at_random: bool = False,
        as_if_alone: bool = False,
    ) -> ActorStep:
        """Choose greedy actions, or sample them if there is `noise` from `head.noise`.

        `at_random` samples as if the network's outputs were all zero, but still obeys the masks.
        With `as_if_alone`, a network that runs in NumPy gives each row the bits that it would get
        in a batch of one. A matrix product over all rows would round differently.
        """
        head, memory = self.head, self.memory
        inputs = memory.add_to_inputs(observations, state, rewards)
        is_split = as_if_alone and len(rewards) > 1 and self.network.trunk.has_numpy_forward
        outputs, hidden = (self._forward_rows if is_split else self.forward)(self.normalize(inputs))
        if at_random:
            outputs = np.where(outputs <= ILLEGAL, outputs, 0)
        actions = head.mode(outputs) if noise is None else head.sample(outputs, noise)
        return self.step_with(inputs, state, outputs, hidden, actions)

    def step_with(
        self, inputs: Features, state: State, outputs: Array, hidden: Array | None, actions: Array
    ) -> ActorStep:
        """Finish a step whose actions have been chosen."""
        env_actions, memory = self.head.to_env(actions), self.memory
        if state:
            started = np.ones((len(actions), 1), np.float32)
            encoded = memory.encode_actions(env_actions, (len(actions),))
            state = memory.next_state(inputs, hidden, encoded, started)
        return ActorStep(env_actions, state, inputs, outputs, actions)

    def after(self, state: State, env_actions: Array) -> State:
        if ACTION not in state:
            return state
        count, shape = len(env_actions), self.spec.action_space.shape
        shaped = env_actions if shape is None else env_actions.reshape(count, *shape)
        return state | {ACTION: self.memory.encode_actions(shaped, (count,))}

    def distributions(self, outputs: Array) -> list[probabilities.Distribution]:
        return probabilities.of_head(self.head, self.spec.action_space, outputs)

    @torch.no_grad()
    def log_probs(self, outputs: Array | torch.Tensor, actions: Array) -> Array:
        """Return the log-probability of each row's action, given the `outputs` of its step."""
        device = self.network.device
        distribution = self.head.distribution(to_tensor(outputs, device))
        return distribution.log_prob(to_tensor(actions, device)).numpy(force=True)

    def _forward_rows(self, inputs: Features) -> tuple[Array, Array | None]:
        rows = (index_features(inputs, slice(i, i + 1)) for i in range(len(inputs[VECTOR])))
        outputs, hidden = zip(*map(self.forward, rows), strict=True)
        return np.concatenate(outputs), None if hidden[0] is None else np.concatenate(hidden)

    def weights(self) -> ActorWeights:
        return ActorWeights(read_weights(self.network), self.observation_stats)

    def load(self, weights: ActorWeights) -> None:
        write_weights(self.network, weights.network)
        self.set_observation_stats(weights.observation_stats)

    def set_observation_stats(self, stats: RunningMeanStd) -> None:
        """Set the statistics that `normalize` uses. Acting never changes them."""
        self.observation_stats = stats
        self.normalizer = Normalizer.of(self.spec, self.read, stats)

    def normalize(self, inputs: Features) -> Features:
        return self.normalizer.apply(inputs) if self.spec.normalize_observations else inputs

    def __reduce__(self) -> tuple[object, ...]:
        # `forward` holds NumPy views of the weights, which a copy must take of its own network.
        return Actor, (self.spec, self.network, self.observation_stats)
