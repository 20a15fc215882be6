"""A trained dynamics model, usable without Ray."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from rollcast.algorithms.dynamics.network import DynamicsNetwork, DynamicsSpec
from rollcast.errors import InputError
from rollcast.nn.weights import write_weights
from rollcast.policy.documents import read_policy, with_code
from rollcast.policy.policy import check_finite_observation
from rollcast.preprocessing.action_spaces import action_parts, flatten_action
from rollcast.preprocessing.named_columns import PolicyColumns, saved_fields
from rollcast.preprocessing.spaces import Array, Space


class Trajectory(NamedTuple):
    """The observation and the reward that are predicted to follow each action."""

    observations: Array
    rewards: Array


class DynamicsModel:
    """Predicts what follows from actions. Get one with `load`."""

    def __init__(self, network: DynamicsNetwork, fields: Mapping[str, Any] | None = None) -> None:
        self._network = network
        self._columns = PolicyColumns.of(fields or {}, self.observation_space, self.action_space)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, encoder: Any = None, allow_code: bool = False
    ) -> "DynamicsModel":
        """Open a run of ForwardDynamics, a trial or a checkpoint. Options are `Policy.load`'s."""
        document = with_code(read_policy(path), encoder, allow_code)
        return cls(network_from(document), saved_fields(document, None))

    @property
    def observation_space(self) -> Space:
        return self._network.spec.reading.observation_space

    @property
    def action_space(self) -> Space:
        return self._network.spec.action_space

    def embed(self, observation: Any) -> Array:
        """Convert an episode's first observation to the form in which `predict` returns them.

        A Box stays as it is. Anything else becomes one vector: the encoder's features, or the
        observation's parts side by side, with categories one-hot.
        """
        return np.asarray(self._shaped(self._embedded(observation))[0])

    def predict(self, observation: Any, actions: Sequence[Any]) -> Trajectory:
        """From an episode's first observation, take `actions` and follow the predicted means."""
        predicted = imagine(self._network, self._embedded(observation)[0], self._encoded(actions))
        return Trajectory(self._shaped(predicted.observations), predicted.rewards)

    def _embedded(self, observation: Any) -> Array:
        embedded = self._network.embedding.embed_raw([self._columns.obs.to_space(observation)])
        check_finite_observation(embedded)
        return embedded

    def _encoded(self, actions: Any) -> Array:
        space = self.action_space
        if not (isinstance(actions, Sequence) or np.ndim(actions)) or not len(actions):
            raise InputError("`actions` should be a list of at least one action.")
        rows = []
        for index, action in enumerate(map(self._columns.action.to_space, actions)):
            rows.append(flatten_action(space, action, f"action at index {index}"))
            if not np.isfinite(rows[-1].astype(np.float32)).all():
                raise InputError(f"The action at index {index} holds a NaN or an infinity.")
        taken = np.array(rows)
        for part in action_parts(space):
            if part.is_continuous:  # the actions in training were clipped too
                bounds = (part.space.low.ravel(), part.space.high.ravel())
                taken[:, part.columns] = taken[:, part.columns].clip(*bounds)
        return self._network.actions.encode(taken)

    def _shaped(self, rows: Array) -> Array:
        space = self.observation_space
        is_plain = isinstance(space, spaces.Box) and not self._network.spec.has_encoder
        return rows.reshape(-1, *space.shape or ()) if is_plain else rows


@torch.no_grad()
def imagine(network: DynamicsNetwork, start: Array, actions: Array) -> Trajectory:
    """Predict open loop from an embedded observation, taking these encoded actions."""
    obs, hidden = network.tensor(start)[None], network.initial_hidden(1)
    steps = []
    for action in network.tensor(actions):
        prediction = network.step(obs, action[None], hidden)
        obs, hidden = prediction.observation.mean, prediction.hidden
        steps.append((obs, prediction.reward.mean))
    return Trajectory(*(torch.cat(column).numpy() for column in zip(*steps, strict=True)))


def network_from(document: dict[str, Any]) -> DynamicsNetwork:
    try:
        network = DynamicsNetwork(DynamicsSpec.saved_in(document))
    except (KeyError, TypeError) as error:
        raise InputError(f"The saved model is damaged: {error}") from None
    write_weights(network, document["weights"])
    return network
