"""What earlier releases stored still loads, acts and resumes. See `fixtures/freeze.py`."""

import json
import tarfile

import pytest

from fixtures.freeze import outputs
from helpers import ROOT, history
from rollcast.experiment import resume
from rollcast.settings import overrides
from rollcast.storage.runs import RunFolder
from sweep_helpers import direct

FROZEN = [
    pytest.param(file.parent, kind, expected, id=f"{file.parent.name}-{kind}")
    for file in sorted((ROOT / "tests/fixtures").glob("*/outputs.json"))
    for kind, expected in json.loads(file.read_text()).items()
]


def test_there_are_frozen_runs():
    assert FROZEN


@pytest.mark.parametrize(("folder", "kind", "expected"), FROZEN)
def test_a_frozen_run_loads_acts_and_resumes(cli, tmp_path, caplog, folder, kind, expected):
    with tarfile.open(folder / "runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = tmp_path / kind
    assert outputs(run) == pytest.approx(expected, abs=1e-4)
    assert [cli(command, run).status for command in ("inspect", "report")] == [0, 0]

    before = history(run)
    changes = ["stop.iterations=3", *["data.paths=episodes.parquet"] * (kind == "transformer")]
    study, _ = resume.plan_resume(RunFolder.open(run), overrides.parse(changes))
    direct(study, run)
    *kept, new = history(run)
    assert (kept, new["training_iteration"]) == (before, 3)
    assert "buffer starts empty" not in caplog.text
