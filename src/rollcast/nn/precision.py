"""The precision of matrix products in learning: TF32 on a GPU, and bfloat16 on request."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch

_allows_bf16 = contextvars.ContextVar("allows_bf16", default=False)
_AS_IT_IS = contextlib.nullcontext()


@contextlib.contextmanager
def learning_precision(device: torch.device, bf16: bool) -> Iterator[None]:
    """Outside this block, as in acting, the same networks compute in float32.

    Dense layers use TF32 whenever torch lets convolutions use it, as it does by default.
    """
    backends: Any = torch.backends
    products = backends.cuda.matmul
    turns_on_tf32 = (
        device.type == "cuda"
        and backends.cudnn.conv.fp32_precision == "tf32" != products.fp32_precision
    )
    token = _allows_bf16.set(bf16)
    if turns_on_tf32:
        products.allow_tf32 = True  # unlike `fp32_precision`, it keeps torch's two flags in step
    try:
        yield
    finally:
        _allows_bf16.reset(token)
        if turns_on_tf32:
            products.allow_tf32 = False


def in_bf16(x: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """Run the block's matrix products in bfloat16, if `learning_precision` allows that.

    Weights and gradients stay float32.
    """
    if not _allows_bf16.get():
        return _AS_IT_IS
    return torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False)
