"""torch's process-wide state, set for one block so that the caller's own stays as it was."""

import contextlib
import os
from collections.abc import Iterator

import torch

from rollcast.errors import InputError

CPU = torch.device("cpu")


def choose_device(gpu_share: float, setting: str) -> torch.device:
    """Ray shows a worker only the GPU it was given, so that one is always number 0."""
    if not gpu_share:
        return CPU
    if not torch.cuda.is_available():
        raise InputError(
            f"`{setting}: {gpu_share:g}` needs a GPU, but torch {torch.__version__} finds none "
            f"here. Set `{setting}` to 0."
        )
    return torch.device("cuda", 0)


@contextlib.contextmanager
def reproducible(seed: int, threads: int = 1, device: torch.device = CPU) -> Iterator[None]:
    """Fix torch's random stream and its thread count, which decides the order of sums."""
    threads_before = torch.get_num_threads()
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        torch.set_num_threads(threads)
        try:
            yield
        finally:
            torch.set_num_threads(threads_before)


@contextlib.contextmanager
def deterministic_kernels() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS demands it for this
    before = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        torch.backends.cudnn.benchmark = before[1]


def keep_freed_memory() -> None:
    """Stop glibc from handing a step's activations back to the system, to fault them in again.

    It keeps up to twice the largest block that it has seen freed, if that was under 32 MB.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device=CPU)
