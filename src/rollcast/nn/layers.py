"""The MLP and the CNN, with orthogonal initialisation."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollcast.errors import InputError
from rollcast.nn.runtime import in_bf16
from rollcast.settings.model import ModelSettings

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "elu": functional.elu,
    "silu": functional.silu,
    "swish": functional.silu,
    "linear": torch.positive,
}
_Layer = TypeVar("_Layer", nn.Linear, nn.Conv2d)


def orthogonal(layer: _Layer, gain: float = math.sqrt(2)) -> _Layer:
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class MLP(nn.Module):
    def __init__(self, inputs: int, widths: Sequence[int], activation: str) -> None:
        super().__init__()
        sizes = [inputs, *widths]
        self.layers = nn.ModuleList(orthogonal(nn.Linear(*io)) for io in itertools.pairwise(sizes))
        self.activation = activation
        self.features = sizes[-1]

    def forward(self, x: Tensor) -> Tensor:
        activation = _ACTIVATIONS[self.activation]
        for layer in self.layers:
            x = activation(layer(x))
        return x


class CNN(nn.Module):
    """By default the Nature CNN (Mnih et al. 2015). It takes pixels of 0 to 255, channels last."""

    def __init__(
        self, shape: Sequence[int], model: ModelSettings, standardize: bool, name: str
    ) -> None:
        super().__init__()
        height, width, channels = shape
        self.convolutions = nn.ModuleList()
        for outputs, kernel, stride in model.conv_filters:
            if min(height, width) < kernel:
                least = _min_image_side(model.conv_filters)
                raise InputError(
                    f"The {name} is an image of {shape[0]}×{shape[1]}, too small for "
                    f"`model.conv_filters`, which need {least}×{least}. Give smaller filters, [] "
                    "for none, or a larger `resize`."
                )
            self.convolutions.append(orthogonal(nn.Conv2d(channels, outputs, kernel, stride)))
            height, width = ((side - kernel) // stride + 1 for side in (height, width))
            channels = outputs
        self.dense = orthogonal(nn.Linear(height * width * channels, model.conv_features))
        self._activation, self._standardize = model.conv_activation, standardize
        self.features = model.conv_features
        self.uses_bf16 = False

    def forward(self, frames: Tensor) -> Tensor:
        activation = _ACTIVATIONS[self._activation]
        x = frames.to(torch.float32, copy=True)
        if self._standardize:
            x -= x.mean((1, 2, 3), keepdim=True)
            x /= x.square().mean((1, 2, 3), keepdim=True).sqrt().clamp(min=1)
        else:
            x /= 255
        x = x.permute(0, 3, 1, 2)  # a view: convolutions are fastest with channels last in memory
        with in_bf16(x, self.uses_bf16):
            for convolution in self.convolutions:
                x = activation(convolution(x))
            return activation(self.dense(x.permute(0, 2, 3, 1).flatten(1))).float()


def _min_image_side(filters: list[list[int]]) -> int:
    side = 1
    for _, kernel, stride in reversed(filters):
        side = (side - 1) * stride + kernel
    return side
