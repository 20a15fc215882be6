"""The checkpoint that is kept and opened is the best by the run's metric."""

import json

import pytest

from helpers import history
from sweep_helpers import direct

# In each iteration, every env plays one episode. The return grows, and the cost is least in the
# second iteration.
SHOP = """
import gymnasium as gym

class Shop(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    day = steps = 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.day, hour = divmod(self.steps, 16)
        self.steps += 1
        return 0, self.day, hour == 15, False, {"cost": abs(self.day - 1)}
"""


@pytest.mark.parametrize(
    ("sweep", "best"),
    [
        ({"metric": "cost", "mode": "min"}, 2),
        ({"metric": "episode_return", "mode": "min"}, 1),
        ({"metric": "episode_return"}, 4),
    ],
)
def test_the_best_checkpoint_goes_by_the_sweeps_metric(cli, study_of, tmp_path, sweep, best):
    (tmp_path / "shop.py").write_text(SHOP)
    config = {"info_metrics": ["cost"], "metrics_num_episodes_for_smoothing": 2}
    checkpoint = {"interval": 1, "keep_best": 1}
    run = tmp_path / "run"
    direct(study_of(env="shop.py:Shop", config=config, sweep=sweep, checkpoint=checkpoint), run)
    assert [row["env_runners/info/cost"] for row in history(run)] == [1, 0, 1, 2]

    kept = {int(folder.name) for folder in run.glob("trials/00000/checkpoints/*")}
    assert kept == {best, 4}
    assert f"checkpoints/{best:06d}/policy" in cli("evaluate", run, "--episodes", 1).out
    (trial,) = json.loads(cli("inspect", run, "--json").out)["trials"]
    assert trial["best_episode_return"] == 16 * (best - 1)
