"""One compile cache, shared by different kinds of CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers import needs_compiler
from rollcast.training import compiled_step

pytestmark = needs_compiler
SUM_OF_SQUARES = """
import torch
from rollcast.training.compiled_step import CompiledFunction
print(CompiledFunction(lambda x: (x * x).sum(), rows_vary=True)(torch.arange(100.0)).item())
"""


def test_each_kind_of_cpu_has_its_own_folder_inside_the_chosen_one(tmp_path, monkeypatch):
    def folder():
        compiled_step.use_cache_of_this_cpu()
        return Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    first = folder()
    assert folder() == first
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "OTHER")
    second = folder()
    monkeypatch.setenv("CXX", "true")  # a compiler that finds no features
    folders = {first, second, folder()}
    assert [each.parent for each in folders] == [tmp_path] * 3


@pytest.mark.slow
def test_code_for_other_vector_instructions_is_not_taken_from_the_cache(tmp_path):
    for changes in ({}, {"ATEN_CPU_CAPABILITY": "default"}):
        environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path), **changes}
        printed = subprocess.check_output([sys.executable, "-c", SUM_OF_SQUARES], env=environment)
        assert float(printed) == 99 * 100 * 199 / 6
