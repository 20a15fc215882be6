"""What a replay buffer stores for each step, and how stacked observations become single frames."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.arrays import namespace_of
from rollcast.errors import InputError
from rollcast.preprocessing.actions import ActionCoding
from rollcast.preprocessing.features import MASK, VECTOR, Features
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.spec import PolicySpec
from rollcast.settings.sections import EnvironmentSettings

Column = tuple[tuple[int, ...], str]  # the shape and the dtype of one row
INFO = "info/"  # before the name of each of the `info_columns`, so that any name is free


@dataclasses.dataclass(frozen=True)
class Layout:
    frames: dict[str, Column]
    """The parts of one unstacked observation, by their keys in `Features`."""
    depth: int
    """How many frames the network sees, side by side on their last axis. A mask is not stacked."""
    action: Column
    info_columns: Sequence[str] = ()

    @classmethod
    def of(
        cls,
        spec: PolicySpec,
        env: EnvironmentSettings | None = None,
        info_columns: Sequence[str] = (),
    ) -> "Layout":
        """With `env`, the stacks that Atari makes by itself are also stored frame by frame."""
        reader = ObservationReader(spec)
        if reader.graphs:
            raise InputError("A replay buffer has rows of one size, so it cannot hold graphs.")
        frames: dict[str, Column] = {VECTOR: ((reader.flatten.size,), "float32")}
        in_env = 1
        for key, image in reader.images.items():
            if env and env.is_atari and not env.wrappers and not env.render_observations:
                in_env = image.raw_shape[0]
            frames[key] = ((*image.shape[:2], image.shape[2] // in_env), "uint8")
        if reader.masks:
            frames[MASK] = ((reader.masks.width,), "bool")
        coding = ActionCoding(spec.action_space, spec.normalize_actions)
        action = ((), "int64") if coding.is_discrete else ((len(coding.low),), "float32")
        return cls(frames, spec.frame_stack * in_env, action, info_columns)

    @property
    def columns(self) -> dict[str, Column]:
        """A row holds a frame, and the step that led to it. See `ReplayBuffer`."""
        flags = dict.fromkeys(("terminated", "is_step"), ((), "bool"))
        return {
            **self.frames,
            **flags,
            "action": self.action,
            "reward": ((), "float32"),
            "back": ((), "int32"),
            **{INFO + name: ((), "float32") for name in self.info_columns},
        }

    @property
    def row_bytes(self) -> int:
        sizes = (
            math.prod(shape) * np.dtype(kind).itemsize for shape, kind in self.columns.values()
        )
        return sum(sizes)

    def newest(self, stacked: Features) -> Features:
        """Return the latest frame of each observation."""
        return {
            key: stacked[key][..., stacked[key].shape[-1] - shape[-1] :]
            for key, (shape, _) in self.frames.items()
        }

    def unstacked(self, stacked: Features) -> tuple[Features, Any]:
        """Return observations' frames as [observation, frame], oldest first, and which of them to
        store. Copies of the oldest need no row."""
        frames, xp = {}, namespace_of(stacked[VECTOR])
        count, device = len(stacked[VECTOR]), stacked[VECTOR].device
        is_stored = xp.zeros((count, self.depth), dtype=xp.bool, device=device)
        is_stored[:, -1:] = True
        for key, (shape, _) in self.frames.items():
            if key == MASK:
                frames[key] = xp.broadcast_to(stacked[key][:, None], (count, self.depth, *shape))
                continue
            split = stacked[key].reshape(count, *shape[:-1], self.depth, shape[-1])
            frames[key] = part = xp.moveaxis(split, -2, 1)
            if self.depth > 1:
                is_stored[:, :-1] |= (part[:, :-1] != part[:, 1:]).any(tuple(range(2, part.ndim)))
        return frames, is_stored.cumsum(1) > 0
