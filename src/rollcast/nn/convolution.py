"""A 2D convolution of images with channels last, arranged so that a CPU computes it quickly."""

import torch
from torch import Tensor
from torch.nn import functional

_FEW_CHANNELS = 8  # these fill at most half of a CPU's vector register


def convolve(
    images: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int, ...]
) -> Tensor:
    """Like `conv2d`, but images of any dtype come and go as [batch, height, width, channels].

    A CPU's kernels are slow with a stride or with few channels. Moving each block of pixels that a
    stride skips into the channels (space-to-depth) gives the same sums without either.
    """
    rows = columns = 1
    if images.device.type == "cpu" and not torch.compiler.is_exporting():
        rows, columns = (
            step if images.shape[axis] % step == weight.shape[axis + 1] % step == 0 else 1
            for axis, step in enumerate(stride, start=1)
        )
        if images.shape[3] > _FEW_CHANNELS:
            rows = 1  # moving rows copies the images, while moving columns is a view
    if rows * columns > 1:
        images = _space_to_depth(images, rows, columns)
        weight = _space_to_depth(weight.permute(0, 2, 3, 1), rows, columns).permute(0, 3, 1, 2)
    inputs = images if images.is_floating_point() else images.float()
    remaining = (stride[0] // rows, stride[1] // columns)
    return functional.conv2d(inputs.permute(0, 3, 1, 2), weight, bias, remaining).permute(
        0, 2, 3, 1
    )


def _space_to_depth(images: Tensor, rows: int, columns: int) -> Tensor:
    batch, height, width, channels = images.shape
    blocks = images.reshape(batch, height // rows, rows, width // columns, columns * channels)
    return blocks.transpose(2, 3).flatten(3)
