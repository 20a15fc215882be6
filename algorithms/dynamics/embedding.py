"""From observations to the one vector that a dynamics model predicts. Nothing here is trained."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollcast.nn.inputs import to_inputs
from rollcast.nn.trunk import Trunk
from rollcast.preprocessing.features import VECTOR, Features, picked
from rollcast.preprocessing.masks import MASK_KEY
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.observations import flattener, leaves
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import PolicySpec

_ROWS_AT_ONCE = 256


class Embedding(nn.Module):
    normalizer: Tensor  # as `Actor.normalizer`, for a saved policy's trunk

    def __init__(self, spec: PolicySpec, has_encoder: bool) -> None:
        super().__init__()
        self._spec, self._read = spec, ObservationReader(spec)
        self._widths = {VECTOR: self._read.flatten.size}
        self._widths |= {key: image.shape[2] for key, image in self._read.images.items()}
        self.trunk = Trunk(spec, self._read, 0).requires_grad_(False) if has_encoder else None
        self.register_buffer("normalizer", torch.ones(3, self._widths[VECTOR] * spec.frame_stack))
        continuous = self._read.flatten.continuous
        self.continuous: Array = np.ones(self.trunk.features, bool) if self.trunk else continuous

    @torch.no_grad()
    def forward(self, features: Features) -> Array:
        """Takes rows as a policy recalled them, of whose stacks it uses the newest frames."""
        newest = {key: features[key] for key in self._read.graphs}
        for key, width in self._widths.items():
            unused = features[key].shape[-1] - width * self._spec.frame_stack
            newest[key] = features[key][..., unused:]
        if self.trunk is None:
            return np.asarray(newest[VECTOR])
        self.trunk.eval()
        parts = [np.zeros((0, len(self.continuous)), np.float32)]
        for start in range(0, len(newest[VECTOR]), _ROWS_AT_ONCE):
            rows = picked(newest, slice(start, start + _ROWS_AT_ONCE))
            inputs = to_inputs(rows, self.normalizer.device)
            if self._spec.normalize_observations:
                mean, deviation, limit = self.normalizer
                inputs[VECTOR] = ((inputs[VECTOR] - mean) / deviation).clamp(-limit, limit)
            parts.append(self.trunk(inputs).features.numpy(force=True))
        return np.concatenate(parts)

    def of_raw(self, observations: list[Any]) -> Array:
        """Of an episode's first observations, as the env gave them."""
        seen = [self._read(observation) for observation in observations]
        return self._of_episode({key: np.array([each[key] for each in seen]) for key in seen[0]})

    def of_flat(self, rows: Array) -> Array:
        """Of an episode from a dataset, in which even images are columns of one vector."""
        parts = leaves(self._spec.observation_space)
        stops = np.cumsum([flattener(part).size for part in parts.values()])
        columns = dict(zip(parts, np.split(rows, stops[:-1], axis=1), strict=True))
        features = {}
        for key, image in self._read.images.items():
            frames = columns.pop(self._read.places[key]).reshape(-1, *image.raw_shape)
            features[key] = image(frames, (len(rows),))
        has_mask = self._spec.action_mask_source == "observation"
        rest = [part for place, part in columns.items() if not (has_mask and place[0] == MASK_KEY)]
        return self._of_episode(features | {VECTOR: np.concatenate([rows[:, :0], *rest], 1)})

    def _of_episode(self, frames: Features) -> Array:
        steps = np.arange(len(frames[VECTOR]))
        earlier = [(steps - age).clip(0) for age in reversed(range(self._spec.frame_stack))]
        stacks = {
            k: np.concatenate([frames[k][rows] for rows in earlier], -1) for k in self._widths
        }
        return self.forward(frames | stacks)
