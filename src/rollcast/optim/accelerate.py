"""The two ways to speed up a function of tensors: fusing its kernels, and capturing their launches.

Such a function takes tensors, or nothing, and returns a tensor or a list of tensors. It may read
tensors that it holds, such as weights, and change them in place, but it does not change its
arguments. Its Python runs only in the first few calls, so whatever varies must be in a tensor.
"""

from typing import cast

import torch

from rollcast.optim.compile_guards import FunctionT
from rollcast.optim.compiled_step import CompiledFunction
from rollcast.optim.cuda_graphs import CudaGraphFunction


def fused(
    function: FunctionT,
    device: torch.device,
    name: str = "The function",
    advice: str | None = None,
    rows_vary: bool = False,
) -> FunctionT:
    """Compile `function` with Inductor, in its first call with each shape, and keep that on disk.

    `name` begins errors and notices. If the function cannot be traced, an `InputError` ends with
    `advice`. With no `advice`, or with no compiler, it runs as it is after a notice. With
    `rows_vary`, one library on a CPU serves any length of the arguments' first axis.
    """
    return cast(FunctionT, CompiledFunction(function, device, name, advice, rows_vary))


def captured(
    function: FunctionT, device: torch.device, name: str = "The function", copies: bool = True
) -> FunctionT:
    """On a GPU, replay `function` as a CUDA graph from its third call with each shape on.

    It may call functions that are `fused` or `captured`. If it cannot be captured, it runs as it
    is after a notice. Without `copies`, the next call overwrites a call's results.
    """
    if device.type != "cuda":
        return function
    return cast(FunctionT, CudaGraphFunction(function, name, copies))
