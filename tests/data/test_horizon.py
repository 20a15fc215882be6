import numpy as np
import pytest

from recordings import opened, read, save_csv
from rollcast import InputError


def log(steps, **others):
    counts = np.arange(steps)
    return {"obs": counts + 0.5, "action": counts % 2, "reward": counts, **others}


def endings(path, **options):
    """For each episode, whether it terminated, and the observation that followed it."""
    own = opened(path, **options).policies["default_policy"]
    return [
        (own.summary.terminated[i], own.files.final_observations([i]).item() if has else None)
        for i, has in enumerate(own.summary.has_final_observation)
    ]


def test_a_log_that_goes_on_asks_for_a_horizon_and_is_cut_by_it(tmp_path, caplog):
    path = save_csv(tmp_path / "a.csv", log(8, action_prob=np.arange(1, 9) / 8))
    with pytest.raises(InputError, match="give a horizon: `data.horizon"):
        read(path)
    assert [rewards for *_, rewards in read(path, horizon=3)] == [[0, 1, 2], [3, 4, 5]]
    assert "2 of 8 steps are left out" in caplog.text
    assert endings(path, horizon=3) == [(False, 3.5), (False, 6.5)]
    assert endings(path, horizon=4) == [(False, 4.5), (False, None)]
    files = opened(path, horizon=3).policies["default_policy"].files
    assert files.action_probs(np.array([1])).tolist() == [4 / 8, 5 / 8, 6 / 8]
    with pytest.raises(InputError, match="at most 8 steps follow each other"):
        read(path, horizon=9)


def test_streams_are_cut_apart_and_go_on_across_files(tmp_path, caplog):
    columns = log(8, episode_id=np.arange(8) % 2, next_obs=np.arange(8) + 2.5)
    for name, rows in (("1.csv", slice(3)), ("2.csv", slice(3, None))):
        save_csv(tmp_path / name, {key: column[rows] for key, column in columns.items()})
    assert [own[2] for own in read(tmp_path, horizon=2)] == [[0, 2], [4, 6], [1, 3], [5, 7]]
    assert [final for _, final in endings(tmp_path, horizon=2)] == [4.5, 8.5, 5.5, 9.5]
    assert not caplog.text


def test_an_episode_that_ends_by_itself_keeps_its_end(tmp_path):
    path = save_csv(tmp_path / "a.csv", log(7, terminated=np.arange(7) == 3))
    assert [rewards for *_, rewards in read(path, horizon=3)] == [[0, 1, 2], [3], [4, 5, 6]]
    assert endings(path, horizon=3) == [(False, 3.5), (True, None), (False, None)]
