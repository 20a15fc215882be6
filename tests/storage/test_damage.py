"""A damaged file costs what it held, and no more."""

import json

import pytest

from helpers import history, latest_weights, pays, same_weights
from rollcast import InputError, Policy
from rollcast.experiment.resume import resumed_spec
from rollcast.storage.runs import RunFolder
from sweep_helpers import direct

EVERY = {"checkpoint": {"interval": 1, "keep_best": 9}}


def extend(run, steps):
    return direct(resumed_spec(RunFolder.open(run), {("stop", "env_steps"): steps})[0], run)


def cut(file, count):
    file.write_bytes(file.read_bytes()[:-count])
    return file.read_bytes()


@pytest.fixture
def run(study_of, tmp_path):
    direct(study_of(config={"env_config": {"pay": 1}}, **EVERY), tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize(("rows_lost", "kept"), [(0, [1, 2, 3]), (1, [1, 2])])
def test_a_history_that_was_cut_short_is_continued(cli, run, rows_lost, kept):
    file = run / "trials/00000/metrics.jsonl"
    left = cut(file, 20 + rows_lost * len(file.read_bytes().splitlines()[-1]))
    extend(run, 192)
    (run / "trials/00000/checkpoints/000006").rename(run / "lost")  # as if killed before that save
    extend(run, 192)
    assert file.read_bytes().startswith(left)
    rows = RunFolder.open(run).trial("00000").history
    assert [row["training_iteration"] for row in rows] == [*kept, 5, 6]
    done = cli("inspect", run)
    assert (done.status, "a damaged row at byte" in done.err) == (0, True)


@pytest.mark.parametrize("name", ["000002", "000004"], ids=["old", "latest"])
def test_a_damaged_checkpoint_is_skipped_and_kept(cli, run, name):
    weights, checkpoints = latest_weights(run), run / "trials/00000/checkpoints"
    left = cut(checkpoints / name / "checkpoint.json", 20)
    for command in ("inspect", "evaluate", "report"):
        done = cli(command, run)
        assert done.status == 0
        assert command == "report" or f"{name}/checkpoint.json is truncated" in done.err
    extend(run, 160)
    assert [row["training_iteration"] for row in history(run)] == [1, 2, 3, 4, 5]
    assert same_weights(latest_weights(checkpoints / "000004"), weights)
    assert left in [file.read_bytes() for file in checkpoints.glob(f"{name}*/checkpoint.json")]


def test_a_losing_trial_with_no_readable_checkpoint_keeps_its_place(cli, study_of, tmp_path):
    direct(study_of(config=pays(1, 2)), run := tmp_path / "sweep")
    cut(run / "trials/00000/checkpoints/000004/checkpoint.json", 20)
    extend(run, 160)
    trials = json.loads(cli("inspect", run, "--json").out)["trials"]
    found = [(each["id"], each["status"], each["score"], each["iterations"]) for each in trials]
    assert found == [("00001", "TERMINATED", 2, 5), ("00000", "TERMINATED", 1, 4)]


def test_an_unfinished_trial_with_no_readable_checkpoint_does_not_start_over(run):
    trial = RunFolder.open(run).trial("00000")
    record = trial.record()
    record.status = "PAUSED"
    trial.write(record)
    for file in run.glob("trials/00000/checkpoints/*/checkpoint.json"):
        cut(file, 20)
    with pytest.raises(InputError, match="Every checkpoint of .* is damaged"):
        extend(run, 160)
    assert len(history(run)) == 4


def test_a_checkpoint_of_a_later_release_is_not_skipped(run):
    file = run / "trials/00000/checkpoints/000004/checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade Rollcast"):
        Policy.load(run)
