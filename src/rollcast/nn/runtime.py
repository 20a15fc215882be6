"""Process-wide settings that training depends on: the device, seeds, threads and precision."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch

from rollcast.errors import InputError
from rollcast.nn.busy_cores import BUSY_CORES
from rollcast.settings.algorithm import AlgorithmSettings

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
_LARGE_NETWORK = 250_000  # parameters
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

# Deterministic kernels need this, and it is read at the process's first product on a GPU.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def learner_device(settings: AlgorithmSettings) -> torch.device:
    """Return the device on which a learner with these settings keeps its networks and learns."""
    return choose_device(settings.gpus.learner, "num_gpus_per_learner")


def runner_device(settings: AlgorithmSettings) -> torch.device:
    """Return the device on which an env runner with these settings acts, and builds tensor envs."""
    return choose_device(settings.gpus.runner, "num_gpus_per_env_runner")


def choose_device(gpu_share: float, setting: str) -> torch.device:
    """Ray shows a worker only the GPU it was given, so that one is always number 0."""
    if not gpu_share:
        return CPU
    if not torch.cuda.is_available():
        raise InputError(
            f"`{setting}: {gpu_share:g}` needs a GPU, but torch {torch.__version__} finds none "
            "here. Its builds for CUDA 13, such as PyPI's, need NVIDIA driver 580 or later. "
            f"To use the CPU, set `{setting}` to 0."
        )
    return GPU


@contextlib.contextmanager
def reproducible(seed: int, threads: int = 1, device: torch.device = CPU) -> Iterator[None]:
    """Fix torch's random stream and its thread count, which decides the order of sums."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus), using_threads(threads):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        with BUSY_CORES.update(threads):
            yield


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with BUSY_CORES.in_use(count):
            yield
    finally:
        torch.set_num_threads(before)


def gains_from_threads(network: torch.nn.Module) -> bool:
    """Small or recurrent networks run many short operations, which more threads only slow down."""
    is_recurrent = any(isinstance(module, torch.nn.RNNBase) for module in network.modules())
    return not is_recurrent and sum(p.numel() for p in network.parameters()) >= _LARGE_NETWORK


@contextlib.contextmanager
def deterministic_kernels(
    mode: bool | Literal["auto"], device: torch.device = GPU
) -> Iterator[None]:
    """Run the block with GPU kernels that give the same bits every time.

    An operation that has none raises if `mode` is True, and with "auto" runs after a warning.
    """
    if not mode or device.type != "cuda":
        yield
        return
    from torch.nn.attention import SDPBackend, sdpa_kernel

    is_strict = mode is True
    memory: Any = torch.utils.deterministic
    cudnn, was_on = torch.backends.cudnn, torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    before = cudnn.benchmark, memory.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True, warn_only=not is_strict)
    # Filling would add a kernel to every allocation.
    cudnn.benchmark = memory.fill_uninitialized_memory = False
    try:
        # The fused kernels of attention are deterministic only in the strict mode.
        with contextlib.nullcontext() if is_strict else sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        cudnn.benchmark, memory.fill_uninitialized_memory = before


def onednn_on_amd(is_wanted: bool) -> contextlib.AbstractContextManager[None]:
    """On an AMD CPU, have oneDNN compute the block's float32 matrix products in place of MKL.

    MKL does not use AVX-512 there, and takes twice as long. For small products it is still faster.
    """
    return _allowing_bf16() if is_wanted and _is_amd_and_exact() else contextlib.nullcontext()


@contextlib.contextmanager
def _allowing_bf16() -> Iterator[None]:
    """This is torch's only switch to oneDNN, which rounds to bfloat16 only on a CPU with AMX."""
    products: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, products.fp32_precision = products.fp32_precision, "bf16"
    try:
        yield
    finally:
        products.fp32_precision = before


@functools.cache
def _is_amd_and_exact() -> bool:
    if "AMD" not in torch.cpu.get_capabilities().get("cpu_name", ""):
        return False
    numbers = torch.linspace(1, 2, 256 * 256).view(256, 256)
    with _allowing_bf16():
        return torch.equal(numbers @ torch.eye(256), numbers)


def tanh_in_numpy(x: torch.Tensor) -> torch.Tensor:
    """On an AMD CPU, torch's tanh takes ten times as long, and more than the products around it."""
    if x.dtype != torch.float32:
        return x.tanh()
    result = torch.empty_like(x)
    np.tanh(x.numpy(), out=result.numpy())
    return result


def keep_freed_memory() -> None:
    """Make glibc keep freed memory, so that each step's activations cause no new page faults.

    This applies to the whole process, and does not raise its peak memory.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
