"""Rollcast as users install it. `.ci/install` makes the environments."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from helpers import ROOT

SWEEP = """
env: envs.corridor:Corridor
stop: {env_steps: 4096}
config: {seed: 0, max_episode_steps: 20, lr: {grid_search: [1e-4, 1e-3]}}
"""
LOAD = """
import rollcast
print(rollcast.__file__, rollcast.Policy.load("cartpole").compute_single_action([0, 0, 0.1, 1]))
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_from_a_folder_with_its_own_envs_package(tmp_path, source):
    if "ROLLCAST_INSTALLS" not in os.environ:
        pytest.skip("set ROLLCAST_INSTALLS to a folder that .ci/install has filled")
    home = Path(os.environ["ROLLCAST_INSTALLS"], source)
    (tmp_path / "envs").mkdir()
    (tmp_path / "envs/__init__.py").touch()
    (tmp_path / "envs/corridor.py").write_text((ROOT / "examples/corridor.py").read_text())
    (tmp_path / "sweep.yaml").write_text(SWEEP)

    def run(program, *arguments):
        # These environments have little bytecode yet, so each process keeps what it compiles.
        unset = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
        environment = {key: value for key, value in os.environ.items() if key not in unset}
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        done = subprocess.run([home / "bin" / program, *arguments], timeout=600, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("rollcast", "train", "cartpole", "config.seed=0", "--out", "cartpole")
    where, action = run("python", "-c", LOAD).split()
    assert (Path(where).is_relative_to(home), action) == (True, "1")
    run("rollcast", "train", "sweep.yaml", "--out", "sweep")
    trials = json.loads(run("rollcast", "inspect", "sweep", "--json"))["trials"]
    assert [trial["status"] for trial in trials] == ["TERMINATED"] * 2
    assert Path(tmp_path, run("rollcast", "report", "sweep").strip()).stat().st_size
