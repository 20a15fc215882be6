"""`Actor.step` in torch, so that it can be traced. The export checks that the two agree."""

import abc
import itertools
import math
from collections.abc import Collection
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollcast.errors import InputError
from rollcast.policy.actor import Actor
from rollcast.preprocessing.action_spaces import action_parts, nest
from rollcast.preprocessing.features import MASK, VECTOR
from rollcast.preprocessing.masks import MASK_KEY
from rollcast.preprocessing.memory import ACTION
from rollcast.preprocessing.observations import KeyPath, leaves
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import NetworkSpec

Signature = dict[str, tuple[tuple[int, ...], Any]]  # each input's shape after the batch, and type


def name_of(place: KeyPath, whole: str = "observation") -> str:
    """Return the ONNX name of this part of the observation, or of the action."""
    return ".".join(map(str, (whole, *place)))


class PolicyGraph(nn.Module, abc.ABC):
    """Takes the tensors of `inputs` in order. Returns the action's parts, then the next state's."""

    statistics: tuple[Array, Array]  # the mean and deviation of the flat features in training
    mask_places: Array  # where in the mask inputs each choice is, or -1 if it has no mask
    context_length = 0  # the number of past steps that its state can hold

    def __init__(
        self, spec: NetworkSpec, others: Signature, images: Collection[KeyPath] = ()
    ) -> None:
        super().__init__()
        self._leaves = leaves(spec.observation_space)
        self._action_parts = action_parts(spec.action_space)
        self.unflattened = set(images)
        self.inputs: Signature = {}
        for place, leaf in self._leaves.items():
            kind: Any = np.float32 if isinstance(leaf, spaces.Box) else np.int64
            self.inputs[name_of(place)] = (leaf.shape or (), np.uint8 if place in images else kind)
        self.inputs |= others
        self.outputs = [name_of(part.place, "action") for part in self._action_parts]
        self.outputs += [f"next_{name}" for name in others if name.startswith("state.")]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        by_name = dict(zip(self.inputs, tensors, strict=True))
        flat = [
            _flattened(by_name.pop(name_of(place)), leaf)
            for place, leaf in self._leaves.items()
            if place not in self.unflattened
        ]
        return self.act(torch.cat(flat, 1) if flat else None, by_name)

    @abc.abstractmethod
    def act(self, obs: Any, others: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Choose the action. `obs` is the flattened part of the observation, or None."""

    def split_action(self, action: Tensor) -> list[Tensor]:
        """Give each part of a flat action its shape, as float32 or int64."""
        rows = action.reshape(-1, self._action_parts[-1].columns.stop)
        return [
            rows[:, part.columns]
            .reshape(-1, *part.space.shape)
            .to(torch.float32 if part.is_continuous else torch.int64)
            for part in self._action_parts
        ]


def _flattened(raw: Tensor, space: Any) -> Tensor:
    rows = raw.reshape(-1, int(np.prod(space.shape)))
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return rows.float()
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    values = np.concatenate(list(map(np.arange, sizes))) + np.ravel(space.start)[owners]
    return (rows.index_select(1, torch.tensor(owners)) == torch.tensor(values)).float()


def float_tensor(array: Any) -> Tensor:
    return torch.tensor(array, dtype=torch.float32)


class ActorCriticGraph(PolicyGraph):
    def __init__(self, actor: Actor) -> None:
        spec, read = actor.spec, actor.read
        if read.graphs:
            raise InputError("A policy with a Graph observation cannot be exported to ONNX.")
        others: Signature = {
            f"state.{key}": (shape, np.float32) for key, (shape, _) in actor.memory.layout.items()
        }
        if spec.model.lstm_use_prev_reward:
            others["reward"] = ((), np.float32)
        self._mask = name_of((MASK_KEY,)) if spec.action_mask_source == "observation" else MASK_KEY
        if read.masks and self._mask == MASK_KEY:
            others[MASK_KEY] = ((read.masks.size,), np.int64)
        super().__init__(spec, others, read.places.values())
        if self._mask != MASK_KEY:
            self.unflattened |= {place for place in self._leaves if place[0] == MASK_KEY}
        if read.masks:
            self.mask_places = self._places_in_mask_inputs(actor)
            self._mask_index = np.full(read.masks.width, -1)
            self._mask_index[read.masks.logits] = self.mask_places
        self.network, self._actor = actor.network, actor
        newest = slice(len(actor.normalizer[0]) - read.flatten.size, None)
        self.statistics = (actor.normalizer[0][newest], actor.normalizer[1][newest])

    def _places_in_mask_inputs(self, actor: Actor) -> Array:
        """Find each value of a whole mask in the mask's inputs, side by side, or give it -1."""
        masks, space = actor.read.masks, cast(Any, actor.spec.observation_space)
        assert masks
        if self._mask == MASK_KEY:
            return np.arange(masks.size)
        numbers = itertools.count()
        numbered = [
            np.fromiter(numbers, int, math.prod(leaf.shape or ())).reshape(leaf.shape or ())
            for leaf in leaves(space[MASK_KEY]).values()
        ]
        return masks.concatenated(nest(space[MASK_KEY], numbered), unmasked=-1)

    def act(self, obs: Any, others: dict[str, Tensor]) -> tuple[Tensor, ...]:
        actor, memory = self._actor, self._actor.memory
        features = {} if obs is None else {VECTOR: obs}
        for key, image in actor.read.images.items():
            frames = others[name_of(actor.read.places[key])].float()
            features[key] = image.downscale(image.channels_last(frames, torch), torch)
        if actor.read.masks:
            parts = [
                part.flatten(1) for name, part in others.items() if name.startswith(self._mask)
            ]
            index = torch.tensor(self._mask_index)
            features[MASK] = (torch.cat(parts, 1).index_select(1, index.clamp(0)) > 0) | (index < 0)
        state = {key: others[f"state.{key}"] for key in memory.layout}
        inputs = memory.add_to_inputs(features, state, others.get("reward"), torch)
        normalized = inputs
        if actor.spec.normalize_observations:
            mean, deviation, limit = map(float_tensor, actor.normalizer)
            standardized = (inputs[VECTOR] - mean) / deviation
            clipped = torch.minimum(torch.maximum(standardized, -limit), limit)
            normalized = inputs | {VECTOR: clipped}
        outputs, hidden = self.network.act(normalized)
        action = self.split_action(self.network.head.greedy_env_action(outputs))
        encoded = None
        if ACTION in state:
            center, radius = map(float_tensor, memory.action_scaling)
            pairs = zip(action, self._action_parts, strict=True)
            flat = torch.cat([_flattened(values, part.space) for values, part in pairs], 1)
            encoded = (flat - center) / radius
        started = torch.ones_like(outputs[:, :1])
        return *action, *memory.next_state(inputs, hidden, encoded, started).values()
