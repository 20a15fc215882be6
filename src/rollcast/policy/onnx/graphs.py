"""Acting, restated in torch so that it can be traced. The export holds it to `Policy`."""

import abc
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollcast.policy.actor import Actor
from rollcast.policy.spaces import Array, Space
from rollcast.policy.transformer.actor import TransformerActor

Signature = dict[str, tuple[tuple[int, ...], Any]]  # each input's shape after the batch, and type


def parts_of(space: Space, value: Any = None, name: str = "observation") -> dict[str, Any]:
    """The leaves of a space or, if given, those of its `value`, by the names of their inputs."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {name: space if value is None else value}
    parts = space.spaces if isinstance(space, spaces.Dict) else dict(enumerate(space.spaces))
    return {
        inner: leaf
        for key, part in parts.items()
        for inner, leaf in parts_of(
            part, None if value is None else value[key], f"{name}.{key}"
        ).items()
    }


class Graph(nn.Module, abc.ABC):
    """Takes the tensors of `inputs` in order. Returns the action, then the next state's."""

    statistics: tuple[Array, Array]  # the mean and deviation of the flat features in training

    def __init__(self, observations: Space, others: Signature) -> None:
        super().__init__()
        self._leaves = parts_of(observations)
        self.inputs: Signature = {
            name: (leaf.shape, np.float32 if isinstance(leaf, spaces.Box) else np.int64)
            for name, leaf in self._leaves.items()
        } | others
        self.outputs = ["action", *(f"next_{name}" for name in others if name.startswith("state."))]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        flat = [_flattened(*pair) for pair in zip(tensors, self._leaves.values(), strict=False)]
        return self.act(torch.cat(flat, 1), *tensors[len(flat) :])

    @abc.abstractmethod
    def act(self, obs: Tensor, *others: Tensor) -> tuple[Tensor, ...]: ...


def _flattened(raw: Tensor, space: Any) -> Tensor:
    rows = raw.reshape(-1, int(np.prod(space.shape)))
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return rows.float()
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    values = np.concatenate(list(map(np.arange, sizes))) + np.ravel(space.start)[owners]
    return (rows.index_select(1, torch.tensor(owners)) == torch.tensor(values)).float()


def _floats(array: Array) -> Tensor:
    return torch.tensor(array, dtype=torch.float32)


class FeedForwardGraph(Graph):
    def __init__(self, actor: Actor) -> None:
        super().__init__(actor.spec.observation_space, {})
        self.network, self._actor = actor.network, actor
        self.statistics = (actor.normalizer[0], actor.normalizer[1])

    def act(self, obs: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        if self._actor.spec.normalize_observations:
            mean, deviation, limit = map(_floats, self._actor.normalizer)
            obs = torch.minimum(torch.maximum((obs - mean) / deviation, -limit), limit)
        return (self.network.head.traced(self.network.actor_outputs(obs)),)


class TransformerGraph(Graph):
    """The state is the last steps and their count, and is all zeros before the first."""

    def __init__(self, actor: TransformerActor) -> None:
        spec, length = actor.spec, actor.spec.max_seq_len
        others: Signature = {
            "state.obs": ((length, actor.flatten.size), np.float32),
            "state.actions": ((length, len(actor.coding.low)), np.float32),
            "state.steps": ((), np.int64),
        }
        if spec.return_conditioning:
            others["state.returns_to_go"] = ((length,), np.float32)
            others |= {"reward": ((), np.float32), "target_return": ((), np.float32)}
        super().__init__(spec.observation_space, others)
        self.network, self._coding = actor.network, actor.coding
        mean, deviation = actor.network.observation_mean, actor.network.observation_deviation
        self.statistics = (mean.numpy(), deviation.numpy())

    def act(self, obs: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        earlier_obs, earlier_actions, steps, *conditioning = others
        t = steps[:, None] + torch.arange(1 - self.network.spec.max_seq_len, 1)
        returns = []
        if conditioning:
            earlier, reward, target = conditioning
            returns = [_shifted(earlier, torch.where(steps > 0, earlier[:, -1] - reward, target))]
        batch = {
            "obs": _shifted(earlier_obs, obs),
            "actions": self._encoded(_shifted(earlier_actions, earlier_actions[:, -1])),
            "returns_to_go": (returns[0] if returns else t.float())[..., None],
            "t": t,
            "attention_masks": (t >= 0).float(),
        }
        action = self._decoded(self.network(batch)["actions"][:, -1])
        actions = _shifted(earlier_actions, action.float())
        shaped = action.reshape(-1, *self._coding.space.shape or ())
        return shaped, batch["obs"], actions, steps + 1, *returns

    def _encoded(self, actions: Tensor) -> Tensor:
        coding = self._coding
        if coding.is_discrete:
            return (actions[..., 0].long() - int(coding.low[0])).clamp(0, coding.size - 1)
        center, radius = map(_floats, coding.scaling)
        return (actions - center) / radius

    def _decoded(self, outputs: Tensor) -> Tensor:
        coding = self._coding
        if coding.is_discrete:
            return outputs.argmax(1, keepdim=True) + int(coding.low[0])
        center, radius, low, high = map(_floats, (*coding.scaling, coding.low, coding.high))
        return torch.minimum(torch.maximum(center + radius * outputs, low), high)


def _shifted(earlier: Tensor, newest: Tensor) -> Tensor:
    return torch.cat([earlier, newest[:, None]], 1)[:, 1:]
