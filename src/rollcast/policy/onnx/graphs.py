"""`Actor.step` in torch, so that it can be traced. The export checks that the two agree."""

import abc
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollcast.envs.tensor.reader import TensorFlattener
from rollcast.errors import InputError
from rollcast.nn.runtime import CPU
from rollcast.policy.actor import Actor, BatchActor
from rollcast.policy.tensor_actor import TensorActor
from rollcast.preprocessing.action_spaces import action_parts
from rollcast.preprocessing.features import MASK, VECTOR
from rollcast.preprocessing.masks import MASK_KEY, MaskReader
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.observations import KeyPath, leaves
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import PolicySpec

Signature = dict[str, tuple[tuple[int, ...], Any]]  # each input's shape after the batch, and type


def name_of(place: KeyPath, whole: str = "observation") -> str:
    """Return the ONNX name of this part of the observation, or of the action."""
    return ".".join(map(str, (whole, *place)))


class PolicyGraph(nn.Module, abc.ABC):
    """Takes the tensors of `inputs` in order. Returns the action's parts, then the next state's."""

    statistics: tuple[Array, Array]  # the mean and deviation of the flat features in training
    context_length = 0  # the number of past steps that its state can hold

    def __init__(self, actor: BatchActor, others: Signature) -> None:
        super().__init__()
        spec = actor.spec
        self._leaves = leaves(spec.observation_space)
        self._action_parts = action_parts(spec.action_space)
        read = actor.reader_spec and ObservationReader(actor.reader_spec)
        images = set(read.places.values()) if read else set()
        self.unflattened = set(read.unflattened) if read else set()
        self.inputs: Signature = {}
        for place, leaf in self._leaves.items():
            kind: Any = np.float32 if isinstance(leaf, spaces.Box) else np.int64
            self.inputs[name_of(place)] = (leaf.shape or (), np.uint8 if place in images else kind)
        not_needed = self._leaves.keys() - leaves(spec.actor_space).keys()
        self._zeros = {name: self.inputs.pop(name)[0] for name in map(name_of, not_needed)}
        self.inputs |= others
        self.outputs = [name_of(part.place, "action") for part in self._action_parts]
        self.outputs += [f"next_{name}" for name in others if name.startswith("state.")]
        self.mask_inputs: list[str] = []
        if actor.reader_spec and read and read.masks:
            self._add_mask(read.masks, actor.reader_spec)

    def _add_mask(self, masks: MaskReader, spec: PolicySpec) -> None:
        self.mask_places = np.arange(masks.size)
        """Where each choice is in the mask's inputs, side by side, or -1 if it has no mask."""
        if spec.action_mask_source == "observation":
            space = cast(Any, spec.observation_space)[MASK_KEY]
            self.mask_places = masks.places_in(space)
            self.mask_inputs = [name_of((MASK_KEY, *place)) for place in leaves(space)]
        else:
            self.mask_inputs = [MASK_KEY]
            self.inputs[MASK_KEY] = ((masks.size,), np.int64)
        self._mask_index = np.full(masks.width, -1)
        self._mask_index[masks.logits] = self.mask_places

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        by_name = dict(zip(self.inputs, tensors, strict=True))
        for name, shape in self._zeros.items():  # for the critic's keys, on which no action depends
            by_name[name] = torch.zeros(tensors[0].shape[0], *shape)
        if self.mask_inputs:
            mask = torch.cat([by_name[name].flatten(1) for name in self.mask_inputs], 1)
            index = torch.tensor(self._mask_index)
            by_name[MASK] = (mask.index_select(1, index.clamp(0)) > 0) | (index < 0)
        flat = [
            TensorFlattener(leaf, CPU)(by_name[name_of(place)])
            for place, leaf in self._leaves.items()
            if place[:1] not in self.unflattened and place not in self.unflattened
        ]
        return self.act(torch.cat(flat, 1) if flat else None, by_name)

    @abc.abstractmethod
    def act(self, obs: Any, others: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Choose the action. `obs` is the flattened part of the observation, or None.

        `others` has the inputs by name, and with masks also `MASK`: which outputs are legal.
        """

    def split_action(self, action: Tensor) -> list[Tensor]:
        """Give each part of a flat action its shape, as float32 or int64."""
        rows = action.reshape(-1, self._action_parts[-1].columns.stop)
        return [
            rows[:, part.columns]
            .reshape(-1, *part.space.shape)
            .to(torch.float32 if part.is_continuous else torch.int64)
            for part in self._action_parts
        ]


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
        super().__init__(actor, others)
        self.network, self._actor, self._in_torch = actor.network, actor, TensorActor(actor)
        group = actor.network.trunk.group
        own = group.vector_in(np.array(actor.normalizer[:2]))
        mean, deviation = own[:, own.shape[1] - group.size :]  # of the newest frame
        self.statistics = (mean, deviation)

    def act(self, obs: Any, others: dict[str, Tensor]) -> tuple[Tensor, ...]:
        actor, memory = self._actor, self._actor.memory
        features = {} if obs is None else {VECTOR: obs}
        for key, image in actor.read.images.items():
            frames = others[name_of(actor.read.places[key])].float()
            features[key] = image.downscale(image.channels_last(frames, torch), torch)
        if actor.read.masks:
            features[MASK] = others[MASK]
        state = {key: others[f"state.{key}"] for key in memory.layout}
        step = self._in_torch.step(features, state, others.get("reward"))
        return *step.env_actions, *step.state.values()
