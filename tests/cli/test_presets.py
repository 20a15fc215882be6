import json

import pytest

from helpers import ROOT, rollcast


@pytest.mark.parametrize(
    ("preset", "changes", "least"),
    [
        ("cartpole", [], 475),
        pytest.param("pendulum", [], -250, marks=pytest.mark.slow),
        pytest.param("cartpole-asha", [], 475, marks=pytest.mark.slow),
        pytest.param("pendulum-pbt", [], -250, marks=pytest.mark.slow),
        pytest.param("acrobot", [], -100, marks=pytest.mark.slow),
        pytest.param("pendulum-sac", ["stop.env_steps=1e4"], -250, marks=pytest.mark.slow),
        pytest.param("cartpole-dqn", [], 475, marks=pytest.mark.slow),
        pytest.param("acrobot-dqn", [], -100, marks=pytest.mark.slow),
        pytest.param("cartpole-lstm", [], 475, marks=pytest.mark.slow),
        pytest.param("cue-recall", [], 1, marks=pytest.mark.slow),
        pytest.param("taxi", [], 0.01, marks=pytest.mark.slow),
        pytest.param("catch", [], 0.9, marks=pytest.mark.slow),
        pytest.param("editing", [], 0.9, marks=pytest.mark.slow),
        pytest.param("multi-agent-cartpole", [], 900, marks=pytest.mark.slow),
        pytest.param("simple-spread", ["stop.env_steps=1e5"], 3 * -19, marks=pytest.mark.slow),
        *(
            pytest.param(name, ["stop.env_steps=3e5"], 500, marks=pytest.mark.slow)
            for name in ("halfcheetah", "hopper", "walker2d")
        ),
    ],
)
def test_a_preset_learns(tmp_path, preset, changes, least):
    rollcast("train", preset, "config.seed=0", *changes, "--out", tmp_path)
    result = json.loads(rollcast("evaluate", tmp_path, "--episodes", 20, "--json").stdout)
    assert result["return_mean"] >= least


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "opponent", "rate", "least"),
    [
        ("connect-four", "random", "win_rate", 0.95),
        ("tic-tac-toe", f"{ROOT}/examples/tictactoe.py:perfect", "draw_rate", 1),
    ],
)
def test_self_play_learns_a_game(tmp_path, preset, opponent, rate, least):
    rollcast("train", preset, "config.seed=0", "--out", tmp_path)
    match = rollcast("evaluate", tmp_path, "--opponent", opponent, "--episodes", 500, "--json")
    assert json.loads(match.stdout)[rate] >= least
