"""Kernels on a GPU are deterministic by default, at no cost to a CPU or to the user's code."""

import os
import subprocess
import sys

import pytest
import torch

from fake_gpu import FakeGpu
from helpers import settings
from rollcast.nn.runtime import GPU, deterministic_kernels

DEFAULT = settings().deterministic_cuda


def pool_and_learn():
    images = torch.ones(1, 1, 5, 5, device=GPU, requires_grad=True)
    torch.nn.functional.adaptive_avg_pool2d(images, 2).sum().backward()


@pytest.mark.filterwarnings("ignore:.*deterministic implementation")
def test_an_operation_with_no_such_kernel_fails_only_if_that_is_asked_for():
    torch.use_deterministic_algorithms(False)  # RLlib's own seeding turns them on for the process
    with FakeGpu():
        with deterministic_kernels(DEFAULT, GPU):
            assert torch.are_deterministic_algorithms_enabled()
            assert not torch.utils.deterministic.fill_uninitialized_memory
            assert not torch.backends.cuda.mem_efficient_sdp_enabled()
            pool_and_learn()
        with deterministic_kernels(True, GPU), pytest.raises(RuntimeError, match="deterministic"):
            pool_and_learn()
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.backends.cuda.mem_efficient_sdp_enabled()


@pytest.mark.slow
def test_a_cpu_imports_no_compiler_and_cublas_is_set_up_before_any_product():
    program = """
import os, sys
from rollcast.nn.runtime import CPU, deterministic_kernels
assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
with deterministic_kernels("auto", CPU):
    assert "torch._inductor.config" not in sys.modules
"""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("CUBLAS")}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
