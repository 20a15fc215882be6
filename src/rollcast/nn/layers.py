"""The MLP and the CNN, and the initialisation of weights."""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollcast.errors import InputError
from rollcast.nn.precision import in_bf16
from rollcast.settings.model import NATURE_FILTERS, ModelSettings

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "elu": functional.elu,
    "silu": functional.silu,
    "swish": functional.silu,
    "linear": torch.positive,
}
# RLlib's defaults by image size. Only the last layer's padding depends on the API stack.
_RLLIB_FILTERS: dict[tuple[int, int], list[list[Any]]] = {
    (96, 96): [[16, 8, 4, "same"], [32, 4, 2, "same"], [256, 11, 2]],
    (84, 84): [[16, 8, 4, "same"], [32, 4, 2, "same"], [256, 11, 1]],
    (64, 64): [[16, 4, 2, "same"], [32, 4, 2, "same"], [64, 4, 2, "same"], [128, 4, 2]],
    (42, 42): [[16, 4, 2, "same"], [32, 4, 2, "same"], [256, 11, 1]],
    (10, 10): [[16, 5, 2, "same"], [32, 5, 2]],
}
_Layer = TypeVar("_Layer", nn.Linear, nn.Conv2d)
_is_sketch = contextvars.ContextVar("is_sketch", default=False)


@contextlib.contextmanager
def without_orthogonal_weights() -> Iterator[None]:
    """For a network that is only checked. Making a wide layer orthogonal takes minutes."""
    token = _is_sketch.set(True)
    try:
        yield
    finally:
        _is_sketch.reset(token)


def orthogonal(layer: _Layer, gain: float = math.sqrt(2)) -> _Layer:
    if not _is_sketch.get():
        nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def initialize(modules: Iterable[nn.Module | None], model: ModelSettings, prefix: str) -> None:
    """Apply the `_kernel_initializer` and `_bias_initializer` that start with `prefix`, if set."""
    parameters = [each for module in modules if module for each in module.named_parameters()]
    for kind, word in (("kernel", "weight"), ("bias", "bias")):
        key = f"{prefix}_{kind}_initializer"
        name, kwargs = getattr(model, key), getattr(model, f"{key}_kwargs") or {}
        try:
            for path, parameter in parameters:
                if name and word in path:
                    getattr(nn.init, name)(parameter, **kwargs)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"`model.{key}: {name}` cannot be used: {error}") from None


class MLP(nn.Module):
    def __init__(self, inputs: int, widths: Sequence[int], activation: str) -> None:
        super().__init__()
        sizes = [inputs, *widths]
        self.layers = nn.ModuleList(orthogonal(nn.Linear(*io)) for io in itertools.pairwise(sizes))
        self.activation = activation
        self.features = sizes[-1]

    def forward(self, x: Tensor) -> Tensor:
        activation = ACTIVATIONS[self.activation]
        with in_bf16(x):
            for layer in self.layers:
                x = activation(layer(x))
        return x.float() if x.dtype == torch.bfloat16 else x


class CNN(nn.Module):
    """By default the Nature CNN (Mnih et al. 2015). It takes pixels of 0 to 255, channels last."""

    def __init__(
        self, shape: Sequence[int], model: ModelSettings, standardize: bool, name: str
    ) -> None:
        super().__init__()
        height, width, channels = shape
        filters = _filters(model, (height, width))
        least = [_min_image_side(filters, axis) for axis in (0, 1)]
        if height < least[0] or width < least[1]:
            raise InputError(
                f"The {name} is an image of {height}×{width}, too small for `model.conv_filters`, "
                f"which need {least[0]}×{least[1]}. Give smaller filters, [] for none, or a "
                "larger `resize`."
            )
        self.convolutions = nn.ModuleList()
        self._paddings: list[tuple[int, ...]] = []
        for outputs, kernel, stride, is_padded in filters:
            rows = _same_padding(height, kernel[0], stride[0]) if is_padded else (0, 0)
            columns = _same_padding(width, kernel[1], stride[1]) if is_padded else (0, 0)
            self._paddings.append((*columns, *rows))
            self.convolutions.append(orthogonal(nn.Conv2d(channels, outputs, kernel, stride)))
            height = (height + sum(rows) - kernel[0]) // stride[0] + 1
            width = (width + sum(columns) - kernel[1]) // stride[1] + 1
            channels = outputs
        flat, dense = height * width * channels, model.conv_features
        self.dense = orthogonal(nn.Linear(flat, dense)) if dense else None
        self._activation, self._standardize = model.conv_activation, standardize
        self.features = dense or flat

    def forward(self, frames: Tensor) -> Tensor:
        activation = ACTIVATIONS[self._activation]
        x = frames.to(torch.float32, copy=True)
        if self._standardize:
            x -= x.mean((1, 2, 3), keepdim=True)
            x /= x.square().mean((1, 2, 3), keepdim=True).sqrt().clamp(min=1)
        else:
            x /= 255
        x = x.permute(0, 3, 1, 2)  # a view: convolutions are fastest with channels last in memory
        with in_bf16(x):
            for convolution, padding in zip(self.convolutions, self._paddings, strict=True):
                x = activation(convolution(functional.pad(x, padding) if any(padding) else x))
            x = x.permute(0, 2, 3, 1).flatten(1)
            return (activation(self.dense(x)) if self.dense else x).float()


class _Filter(NamedTuple):
    channels: int
    kernel: tuple[int, int]
    stride: tuple[int, int]
    is_padded: bool


def _filters(model: ModelSettings, size: tuple[int, int]) -> list[_Filter]:
    layers: Any = model.conv_filters
    if layers == "auto":
        layers = _RLLIB_FILTERS.get(size, [[*layer, "valid"] for layer in NATURE_FILTERS])
    filters = []
    for number, (channels, kernel, stride, *own) in enumerate(layers, start=1):
        padding = own[0] if own else model.conv_padding
        is_padded = padding == "same" or (padding == "same_but_last" and number < len(layers))
        filters.append(_Filter(channels, _pair(kernel), _pair(stride), is_padded))
    return filters


def _pair(size: int | list[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _same_padding(side: int, kernel: int, stride: int) -> tuple[int, int]:
    """Return the zeros before and after a side that give it ceil(side / stride) outputs."""
    total = (math.ceil(side / stride) - 1) * stride + kernel - side
    return total // 2, total - total // 2


def _min_image_side(filters: list[_Filter], axis: int) -> int:
    side = 1
    for layer in reversed(filters):
        side = (side - 1) * layer.stride[axis] + (1 if layer.is_padded else layer.kernel[axis])
    return side
