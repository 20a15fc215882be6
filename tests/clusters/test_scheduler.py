"""A scheduler under real Tune. `tests/sweeps` holds the schedulers' rules."""

import json

from helpers import history, pays, rollcast, write_experiment


def test_asha_stops_the_poor_trials_at_its_first_rung(cluster, tmp_path, cli):
    sweep = {"scheduler": "asha", "grace_steps": 64, "max_concurrent_trials": 1}
    file = write_experiment(tmp_path, pays(9, 10, 1, 11), sweep=sweep)
    rollcast("train", file, "--out", tmp_path / "run", "--address", cluster)

    trials = json.loads(cli("inspect", "run", "--json").out)["trials"]
    ends = [(trial["episode_return"], trial["ended_by"]) for trial in trials]
    assert ends == [(11, "stop"), (10, "stop"), (9, "stop"), (1, "scheduler")]
    assert [len(history("run", f"{number:05d}")) for number in range(4)] == [4, 4, 2, 4]
