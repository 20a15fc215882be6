"""A network's weights as NumPy arrays, to store them or send them to another process."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollcast.errors import InputError
from rollcast.preprocessing.spaces import Array

Weights = dict[str, Array]


def read_weights(network: nn.Module) -> Weights:
    state = network.state_dict()
    if on_gpu := _floats_on_gpu(state):  # each copy to the host would be a wait
        flat = torch.cat([value.flatten() for value in on_gpu.values()]).cpu()
        state |= _split(flat, on_gpu)
    return {name: value.numpy(force=True).copy() for name, value in state.items()}


def write_weights(network: nn.Module, weights: Mapping[str, Any]) -> None:
    """Copy arrays or tensors in place, so that flat buffers and NumPy views stay valid."""
    state = network.state_dict()
    for name in sorted(state.keys() | weights.keys()):
        found, needed = (tuple(s[name].shape) if name in s else "absent" for s in (weights, state))
        if found != needed:
            raise InputError(f"The weight `{name}` is {found}, but should be {needed}.")
    arrays = {k: v for k, v in _floats_on_gpu(state).items() if not isinstance(weights[k], Tensor)}
    if arrays:
        flat = np.concatenate([weights[name].ravel() for name in arrays], dtype=np.float32)
        device = next(iter(arrays.values())).device
        weights = {**weights, **_split(torch.from_numpy(flat).to(device), arrays)}
    for name, value in state.items():
        given = weights[name]
        value.copy_(given if isinstance(given, Tensor) else torch.tensor(given))


def _floats_on_gpu(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {k: v for k, v in state.items() if v.is_cuda and v.dtype == torch.float32}


def _split(flat: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    parts = flat.split([value.numel() for value in like.values()])
    return {name: part.view(like[name].shape) for name, part in zip(like, parts, strict=True)}
