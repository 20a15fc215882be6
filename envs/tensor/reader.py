"""Does for a batch of tensors what `ObservationReader` does in NumPy, and never reads a value."""

import math
import reprlib
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollcast.errors import InputError
from rollcast.preprocessing.features import MASK, VECTOR, Features
from rollcast.preprocessing.masks import MASK_KEY
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.observations import KeyPath, leaves, part_at
from rollcast.preprocessing.spaces import Space
from rollcast.preprocessing.spec import PolicySpec


class TensorFlattener:
    """Turns a batch of one space's values into rows of float32, with discrete ones one-hot."""

    def __init__(self, space: Any, device: torch.device) -> None:
        self._width = math.prod(space.shape)
        self.is_one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        if self.is_one_hot:
            sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            owners = np.repeat(np.arange(len(sizes)), sizes)
            values = np.concatenate(list(map(np.arange, sizes))) + np.ravel(space.start)[owners]
            self._owners, self._values = (torch.tensor(a, device=device) for a in (owners, values))

    def __call__(self, batch: Tensor) -> Tensor:
        rows = batch.reshape(-1, self._width)
        if self.is_one_hot:
            rows = rows.index_select(1, self._owners) == self._values
        return rows.float()


class TensorReader:
    def __init__(self, spec: PolicySpec, device: torch.device, origin: str = "") -> None:
        """`origin` goes into messages, like " from `CartPole-v1`"."""
        self._spec, self._origin, self._read = spec, origin, (read := ObservationReader(spec))
        if read.graphs:
            raise InputError(f"The observation{origin} has a Graph, which cannot be batched.")
        self._leaves = leaves(spec.observation_space)
        self._flatteners = {
            place: TensorFlattener(leaf, device)
            for place, leaf in self._leaves.items()
            if not read.unflattened & {place, place[:1]}
        }
        self._images = {key: image.on(torch, device) for key, image in read.images.items()}
        one_hot = [
            np.full(len(f._owners) if f.is_one_hot else f._width, f.is_one_hot)
            for f in self._flatteners.values()
        ]
        self._one_hot = torch.tensor(np.concatenate([[], *one_hot]), device=device).float()
        self._choices = sum(f._width for f in self._flatteners.values() if f.is_one_hot)
        if masks := read.masks:
            index = np.full(masks.width, -1)
            index[masks.logits] = np.arange(masks.size)
            if spec.action_mask_source == "observation":
                index[masks.logits] = masks.places_in(spec.observation_space[MASK_KEY])  # type: ignore[index]
            self._mask_index = torch.tensor(index, device=device)

    def __call__(self, observations: Any, count: int, mask: Any = None) -> Features:
        """Return new tensors, since a simulator may write to its own again in the next step."""
        parts = {
            place: self._checked(observations, place, leaf, count)
            for place, leaf in self._leaves.items()
        }
        flat = [flatten(parts[place]) for place, flatten in self._flatteners.items()]
        features = {VECTOR: torch.cat(flat, 1) if flat else self._one_hot.new_zeros(count, 0)}
        for key, image in self._images.items():
            frames = image.channels_last(parts[self._read.places[key]], torch)
            if image.is_greyed or image.is_resized:
                frames = image.downscale(frames.float(), torch)
            features[key] = frames.to(torch.uint8, copy=True, memory_format=torch.contiguous_format)
        if masks := self._read.masks:
            if self._spec.action_mask_source == "observation":
                own = (part for place, part in parts.items() if place[:1] == (MASK_KEY,))
                mask = torch.cat([part.reshape(count, -1) for part in own], 1)
            else:
                self._require_shape(mask, (count, masks.size), "action mask")
            index = self._mask_index
            features[MASK] = (mask.index_select(1, index.clamp(0)) != 0) | (index < 0)
        return features

    def faults(self, features: Features) -> dict[str, Tensor]:
        """Return, for each way in which an observation can be wrong, which of these are.

        The keys end the sentence "The env gave". Any axes may be in front, and frames stacked.
        """
        vector = features[VECTOR]
        found = {"a NaN or infinite observation": ~vector.isfinite().all(-1)}
        if self._choices:
            newest = vector[..., vector.shape[-1] - len(self._one_hot) :]
            is_wrong = (newest * self._one_hot).sum(-1) != self._choices
            found["an observation that is not in its discrete space"] = is_wrong
        return found

    def lacks_legal_action(self, features: Features) -> Tensor:
        """Return which of these observations have a mask that allows no action."""
        assert self._read.masks
        allowed = (features[MASK][..., entry].any(-1) for entry in self._read.masks.entries)
        return ~torch.stack(list(allowed)).all(0)

    def _checked(self, observations: Any, place: KeyPath, leaf: Space, count: int) -> Tensor:
        name = "observation" + "".join(f"[{key!r}]" for key in place)
        try:
            part = part_at(observations, place)
        except (LookupError, TypeError):
            raise InputError(f"There is no {name}{self._origin}, which its space has.") from None
        self._require_shape(part, (count, *(leaf.shape or ())), name)
        if place in self._read.places.values() and part.dtype != torch.uint8:
            raise InputError(f"The {name}{self._origin} should be uint8, not {part.dtype}.")
        return part  # type: ignore[no-any-return]

    def _require_shape(self, value: Any, shape: tuple[int, ...], name: str) -> None:
        if not isinstance(value, Tensor) or value.shape != shape:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else None
            raise InputError(
                f"The {name}{self._origin} should be a tensor of shape {shape}, with a row for "
                f"each env, not {found or reprlib.repr(value)}."
            )
