"""The envs that the page on GPUs shows are files that train."""

import pytest

import rollcast
from helpers import ROOT, history
from simulators import TINY

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize("env", ["reach.py:Reach", "slide.py:Slide"])
def test_the_page_shows_the_file_and_it_trains(build, env):
    code = (EXAMPLES / env.partition(":")[0]).read_text().partition("\n\n")[2]
    assert f"```python\n{code}```" in (ROOT / "docs/gpus.md").read_text()
    algorithm = build(**TINY | {"train_batch_size_per_learner": 200}, env=f"{EXAMPLES}/{env}")
    assert algorithm.train()["env_runners"]["episode_return_mean"] < 0


@pytest.mark.slow
def test_the_first_command_learns_to_reach(tmp_path):
    run = rollcast.train(EXAMPLES / "reach.yaml", out=tmp_path / "run", progress=False)
    last = [row for row in history(run.path) if "evaluation/env_runners/info/distance" in row][-1]
    assert last["evaluation/env_runners/info/distance"] < 0.1
