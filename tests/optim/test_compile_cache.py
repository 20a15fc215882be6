"""Compiled steps are found on disk by what they compute."""

import os

import pytest
import torch
import torch._inductor.config

from helpers import ENVS, needs_compiler, python
from loops import learning, rng
from rollcast.nn.runtime import CPU
from rollcast.optim.accelerate import fused
from rollcast.optim.compiled_step import CompiledFunction
from rollcast.optim.op_recorder import OpRecorder
from rollcast.settings import compiler

pytestmark = needs_compiler
OLD_COMPILER = """#!/bin/sh
case "$*" in *.cpp*) echo error: too old; exit 1; esac
exec g++ "$@"
"""
ADD_SQUARES = """
import sys, torch
from rollcast.optim.accelerate import fused
total = torch.zeros(())
add = fused(lambda x: total.add_((x * x).sum()).clone(), torch.device("cpu"), rows_vary=True)
print([add(torch.ones(n)).item() for n in (100, 2, 50_000)], "torch._inductor" in sys.modules)
"""


def fingerprint(function):
    rehearsal = OpRecorder()
    rehearsal.run(function, [torch.ones(3), torch.ones(3)])
    return rehearsal.fingerprint.hexdigest()


def test_a_fingerprint_tells_computations_apart_but_not_weights():
    def scaled_by(weight):
        return lambda x, y: (x - y) * weight

    weights = torch.arange(6.0)
    assert fingerprint(scaled_by(torch.ones(3))) == fingerprint(scaled_by(torch.zeros(3)))
    functions = [
        *map(scaled_by, [2, 3, torch.ones(3), torch.ones(1), weights[:3], weights[3:]]),
        lambda x, y: (y - x) * 2,
        lambda x, y: (x + y) * 2,
        lambda x, y: x * torch.tensor([1.0, 2, 3]),
        lambda x, y: x * torch.tensor([1.0, 2, 4]),
        lambda x, y: [x + y, x - y][0],
        lambda x, y: [x + y, x - y][1],
    ]
    assert len(set(map(fingerprint, functions))) == len(functions)


def test_a_rehearsal_leaves_no_trace():
    total, state = torch.zeros(3), torch.get_rng_state()
    fingerprint(lambda x, _: total.add_(x + torch.rand(3)))
    assert not total.any()
    assert torch.equal(torch.get_rng_state(), state)


def test_another_process_loads_the_step_without_torchs_compiler():
    update = f"""
import sys
sys.path.append({str(ENVS.parent)!r})
from loops import learning, rng
trainer, rollout = learning(compile=True)
print(trainer.learn(rollout, 0, rng())["total_loss"], "torch._inductor" in sys.modules)
"""
    trainer, rollout = learning(compile=True)
    loss = trainer.learn(rollout, 0, rng())["total_loss"]
    assert python(update) == f"{loss} False\n"


def test_a_compiler_that_fails_leaves_the_plain_step(monkeypatch, tmp_path, caplog):
    compiler_file = tmp_path / "g++"
    compiler_file.write_text(OLD_COMPILER)
    compiler_file.chmod(0o755)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with torch._inductor.config.patch({"cpp.cxx": (str(compiler_file),)}):
        assert fused(torch.sum, CPU, rows_vary=True)(torch.ones(5)) == 5
    assert "which is slower. error: too old" in caplog.text


def test_a_node_without_a_compiler_takes_the_plain_step(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert fused(torch.sum, CPU, rows_vary=True)(torch.ones(5)) == 5
    assert "which is slower. Compiling needs a C++ compiler" in caplog.text


@pytest.mark.slow
def test_a_library_is_built_once_in_the_chosen_folder_and_takes_any_length(tmp_path):
    variables = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    assert python(ADD_SQUARES, env=variables, forked=True) == "[100.0, 102.0, 50102.0] True\n"
    assert python(ADD_SQUARES, env=variables) == "[100.0, 102.0, 50102.0] False\n"
    assert len(list(tmp_path.rglob("*.so"))) == 1


def test_each_kind_of_cpu_and_thread_count_has_its_own_library(monkeypatch):
    def library():
        return fused(torch.sum, CPU, rows_vary=True)(torch.ones(5))

    monkeypatch.setattr(CompiledFunction, "_open", lambda _, file, *__: lambda _: [file])
    libraries = {library(), library()}
    for change in (
        lambda: monkeypatch.setattr(torch, "get_num_threads", lambda: 7),
        lambda: monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "OTHER"),
        lambda: monkeypatch.setenv("CXX", "true"),  # a compiler that finds no features
    ):
        change()
        libraries.add(library())
    assert len(libraries) == 4


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    monkeypatch.setenv("ROLLCAST_CACHE", str(tmp_path / "file"))
    assert "`ROLLCAST_CACHE` moves" in compiler.missing_requirement()
