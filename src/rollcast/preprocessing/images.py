"""Recognises image observations, and converts them to grayscale and resizes them."""

import copy
import reprlib
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast.errors import InputError
from rollcast.preprocessing.spaces import Array, Space, as_array

_LUMA = np.array([77, 150, 29], np.float32)  # ITU-R BT.601, in 256ths


def is_image(space: Space) -> bool:
    return (
        isinstance(space, spaces.Box)
        and space.dtype == np.uint8
        and 2 <= len(space.shape) <= 4
        and bool((space.high == 255).all())
    )


class ImageReader:
    """Takes [H, W], [H, W, C], [C, H, W] or a stack [K, H, W, C], and gives uint8 [H, W, C]."""

    def __init__(self, space: Space, name: str, grayscale: bool, size: list[int] | None) -> None:
        raw = tuple(space.shape or ())
        self.name, self.raw_shape = name, raw
        self._is_channels_first = len(raw) == 4 or (len(raw) == 3 and raw[0] < min(raw[1:]))
        self._raw_size = raw[1:3] if self._is_channels_first else raw[:2]
        self._channels = int(np.prod(raw)) // int(np.prod(self._raw_size))
        colours = raw[-1] if len(raw) == 4 else self._channels
        self.is_greyed = grayscale and colours == 3
        self.shape = (*(size or self._raw_size), self._channels // (3 if self.is_greyed else 1))
        self.is_resized = self.shape[:2] != self._raw_size
        self._weights = [_LUMA, *map(_overlaps, self._raw_size, self.shape[:2])]

    def on(self, xp: Any, device: Any) -> "ImageReader":
        """Return a copy whose `downscale` is for tensors on that device."""
        moved = copy.copy(self)
        moved._weights = [xp.asarray(weights, device=device) for weights in self._weights]
        return moved

    def __call__(self, observation: Any, batch: tuple[int, ...] = (), copies: bool = True) -> Array:
        """Without `copies`, the result is a view of the observation if it can be."""
        frames = self.channels_last(
            self._checked(observation, batch).reshape(-1, *self.raw_shape), np
        )
        if self.is_greyed or self.is_resized:
            frames = self.downscale(frames.astype(np.float32), np)
        frames = np.array(frames, np.uint8, order="C") if copies else np.asarray(frames, np.uint8)
        return np.asarray(frames.reshape(*batch, *self.shape))

    def channels_last(self, frames: Any, xp: Any) -> Any:
        """Move the channels last. `xp` is NumPy, or torch for the ONNX export."""
        if self._is_channels_first:
            frames = xp.moveaxis(frames, 1, 3)
        return frames.reshape(-1, *self._raw_size, self._channels)

    def downscale(self, frames: Any, xp: Any) -> Any:
        """Apply grayscale and resizing. Sums are exact in float32, so all runtimes agree."""
        height, width = self._raw_size
        channels, (luma, rows, columns) = self.shape[2], map(xp.asarray, self._weights)
        if self.is_greyed:
            grey = _rounded(frames.reshape(-1, 3) @ luma, 256, xp)
            frames = grey.reshape(-1, height, width, channels)
        if self.is_resized:
            frames = _rounded(rows @ frames.reshape(-1, height, width * channels), height, xp)
            frames = _rounded(columns @ frames.reshape(-1, width, channels), width, xp)
        return frames.reshape(-1, *self.shape)

    def _checked(self, observation: Any, batch: tuple[int, ...]) -> Array:
        array = as_array(observation)
        shape = batch + self.raw_shape
        if array.dtype.kind in "iuf" and array.shape != shape:
            raise InputError(f"The {self.name} has shape {array.shape}, but should have {shape}.")
        if array.dtype != np.uint8 and not (
            array.dtype.kind in "iuf" and (array.clip(0, 255).round() == array).all()
        ):
            raise InputError(
                f"The {self.name} should be whole numbers from 0 to 255 of shape {shape}, not "
                f"{reprlib.repr(observation)}."
            )
        return array


def _overlaps(old: int, new: int) -> Array:
    """Return how much of each old pixel (column) each new one (row) covers, out of `old`."""
    own, other = np.arange(new)[:, None] * old, np.arange(old) * new
    covered = np.minimum(own + old, other + new) - np.maximum(own, other)
    return np.asarray(covered.clip(0), np.float32)


def _rounded(sums: Any, divisor: int, xp: Any) -> Any:
    # The extra half keeps the quotient away from whole numbers, where a last bit would matter.
    return xp.floor((sums + (divisor // 2 + 0.5)) / divisor)
