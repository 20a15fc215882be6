"""A file in the cache that is cut off or damaged is built again."""

import numpy as np
import pytest
import torch

import recordings
from helpers import needs_compiler, python
from rollcast.data.dataset import Dataset
from rollcast.nn.runtime import CPU
from rollcast.optim.accelerate import fused
from rollcast.settings.data import DataSettings

SUM = """
import torch
from rollcast.optim.accelerate import fused
print(fused(lambda x: (x * x).sum(), torch.device("cpu"), rows_vary=True)(torch.ones(5)).item())
"""


def damaged(content):
    half = len(content) // 2
    return [b"", content[:half], content[:half] + bytes(len(content) - half)]


def test_a_library_is_loaded_only_if_it_is_as_it_was_built(tmp_path, monkeypatch):
    def load(file, _):
        loaded.append(library().read_bytes())
        return type("Runner", (), {"run": staticmethod(lambda tensors: tensors)})

    def library():
        return next(tmp_path.rglob("step.so"))

    def step():
        fused(torch.sum, CPU, rows_vary=False)(torch.ones(5))

    loaded, builds, whole = [], [], b"machine code"
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("rollcast.optim.compiled_step.missing_requirement", lambda: None)
    monkeypatch.setattr("rollcast.optim.compiled_step.native_target", lambda: b"")
    monkeypatch.setattr("rollcast.optim.tracing.trace", lambda *_: None)
    monkeypatch.setattr("rollcast.optim.tracing.export", lambda *_: None)
    monkeypatch.setattr(
        "rollcast.optim.tracing.build_library",
        lambda *given: builds.append(given[-1].write_bytes(whole)),
    )
    monkeypatch.setattr(torch._C._aoti, "AOTIModelContainerRunnerCpu", load)
    step()
    step()
    assert len(builds) == 1
    for file in (library(), library().with_suffix(".sha256")):
        for content in damaged(file.read_bytes()):
            file.write_bytes(content)
            step()
    assert (len(builds), set(loaded)) == (7, {whole})


@needs_compiler
@pytest.mark.slow
def test_a_real_library_that_is_cut_off_does_not_kill_the_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert python(SUM) == "5.0\n"
    (library,) = tmp_path.rglob("step.so")
    library.write_bytes(library.read_bytes()[:65536])
    assert python(SUM) == "5.0\n"
    assert library.stat().st_size > 65536


def test_a_dataset_is_read_again_if_any_file_of_its_cache_is_cut_off(tmp_path, monkeypatch):
    def content():
        (episodes,) = Dataset.open(settings).policies.values()
        parts = [*episodes.files.read(0, 3), episodes.files.final_observations(np.arange(3))]
        return [np.asarray(part).tolist() for part in parts]

    monkeypatch.setenv("ROLLCAST_CACHE", str(tmp_path / "cache"))
    table = recordings.table()
    table["next_obs"] = np.roll(table["obs"], -1, axis=0)
    settings = DataSettings.parse({"paths": recordings.save_npz(tmp_path / "steps.npz", table)})
    expected = content()
    files = [file for file in (tmp_path / "cache").rglob("[!.]*") if file.is_file()]
    assert len(files) >= 6
    for file in files:
        for cut in damaged(file.read_bytes())[:2]:
            file.write_bytes(cut)
            assert content() == expected, file.name
