"""A network's weights as NumPy arrays, to store them or send them to another process."""

import torch
from torch import nn

from rollcast.errors import InputError
from rollcast.preprocessing.spaces import Array

Weights = dict[str, Array]


def read_weights(network: nn.Module) -> Weights:
    return {name: value.numpy(force=True).copy() for name, value in network.state_dict().items()}


def write_weights(network: nn.Module, weights: Weights) -> None:
    """Copy in place, so that flat buffers and NumPy views of the weights stay valid."""
    state = network.state_dict()
    for name in sorted(state.keys() | weights.keys()):
        found, needed = (tuple(s[name].shape) if name in s else "absent" for s in (weights, state))
        if found != needed:
            raise InputError(f"The weight `{name}` is {found}, but should be {needed}.")
    for name, value in state.items():
        value.copy_(torch.tensor(weights[name]))
