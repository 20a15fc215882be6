"""A pack's member has the records of a trial that trains alone."""

import contextlib
import errno
import io
import struct
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

import rollcast
from fake_gpu import FakeGpu
from helpers import latest_weights, same_weights
from rollcast import metrics
from rollcast.engine.pack_snapshots import MemberSnapshot, Snapshots
from rollcast.errors import CannotPack, InputError, NonFiniteError
from rollcast.experiment import packed_trials
from rollcast.experiment.member import why_not
from rollcast.experiment.messages import TrialRequest
from rollcast.experiment.packed_trials import PackedTrials
from rollcast.experiment.trial import Trial
from rollcast.experiment.trial_spec import TrialSpec
from rollcast.storage import locks, trees
from rollcast.storage.checkpoints import Checkpoint, read_progress
from rollcast.storage.history import History
from rollcast.storage.records import TrialRecord
from rollcast.storage.runs import RunFolder, StopRequest

CONFIG = {
    "num_envs_per_env_runner": 2,
    "train_batch_size_per_learner": 16,
    "minibatch_size": 16,
    "num_epochs": 1,
    "model": {"fcnet_hiddens": [8]},
    "evaluation_duration": 3,
}


def request_for(folder, number, config=(), experiment=(), **fields):
    run = RunFolder.open(folder) if folder.exists() else RunFolder.create(folder, "", {})
    if not run.trial(trial_id := f"{number:05d}").exists():
        run.add_trial(TrialRecord(trial_id, number))
    config = CONFIG | {"seed": number} | dict(config)
    values = {"env": "CartPole-v1", "stop": {"iterations": 6}, "config": config} | dict(experiment)
    metric = (
        metrics.EVALUATION_RETURN if "evaluation_interval" in config else metrics.TRAINING_RETURN
    )
    return TrialRequest(str(run), trial_id, Path.cwd(), values, [], metric, "max", **fields)


@pytest.fixture
def trials():
    with contextlib.closing(PackedTrials(3, is_fused=False)) as trials:
        yield trials


def run_out(trials):
    ended = {}
    while results := trials.run_for(60):
        ended |= results
    return ended


def alone(request):
    with contextlib.closing(Trial(request)) as trial:
        while trial.run_for(60).state == "training":
            pass
    return request.folder


def untimed(folder):
    return [{k: v for k, v in row.items() if not k.startswith("time")} for row in folder.history]


def numbers_in(row):
    return {key: value for key, value in row.items() if value is not None and key != "timestamp"}


def events(folder):
    """Each event's step and numbers, once its checksums have been checked."""
    found = []
    for path in sorted(folder.path.glob("events.*")):
        file = io.BytesIO(path.read_bytes())
        while length := file.read(8):
            assert struct.unpack("<I", file.read(4)) == (masked_crc32c(length),)
            content = file.read(*struct.unpack("<Q", length))
            assert struct.unpack("<I", file.read(4)) == (masked_crc32c(content),)
            if (event := Event.FromString(content)).step:
                found.append((event.step, {v.tag: v.simple_value for v in event.summary.value}))
    return found


def assert_events_match_history(folder):
    for (step, numbers), row in zip(events(folder), folder.history, strict=True):
        assert step == row[metrics.ENV_STEPS]
        assert numbers == pytest.approx(numbers_in(row), rel=1e-6)


def assert_alike(member, single):
    for own, expected in zip(member.history, single.history, strict=True):
        assert own.keys() == expected.keys()
        assert [type(own[key]) for key in expected] == list(map(type, expected.values()))
    for own, expected in zip(untimed(member), untimed(single), strict=True):
        assert numbers_in(own) == pytest.approx(numbers_in(expected), rel=1e-3, abs=1e-5)
    for own, expected in zip(member.checkpoints(), single.checkpoints(), strict=True):
        assert read_progress(own) | {"time_s": 0} == read_progress(expected) | {"time_s": 0}
    assert_events_match_history(member)
    assert_events_match_history(single)


@pytest.mark.parametrize("mode", ["auto", pytest.param("tensor", marks=pytest.mark.slow)])
def test_a_members_records_are_those_of_a_single_trial(tmp_path, trials, mode):
    config = {"evaluation_interval": 4, "gym_env_vectorize_mode": mode}
    source = alone(request_for(tmp_path / "source", 9, experiment={"stop": {"iterations": 1}}))
    first = {
        "init_from": {"path": str(source)},
        "changes": [{"env_steps": 32, "config": {"lr": 0.01}}],
        "checkpoint": {"interval": 1, "keep_best": 1},
    }
    second = {"stop": {"training_return": 1, "updates": 5}, "checkpoint": {"keep_latest": 2}}

    def requests(run):
        yield request_for(tmp_path / run, 0, config, first, milestones=[40])
        yield request_for(tmp_path / run, 1, config, second)

    for slot, request in enumerate(requests("pack")):
        trials.add(slot, request)
    assert {result.state for result in run_out(trials).values()} == {"finished"}
    for member, single in zip(requests("pack"), requests("alone"), strict=True):
        assert_alike(member.folder, alone(single))
        latest = member.folder.latest_checkpoint()
        with contextlib.closing(Trial(member)) as trial:
            seed = trial.algorithm.evaluation_seed()
        played = rollcast.evaluate(str(latest), episodes=3, seed=seed)
        assert played["return_mean"] == read_progress(latest)["episode_return"]


def test_a_member_is_on_disk_at_a_milestone_and_can_be_removed(tmp_path, trials):
    request = request_for(tmp_path / "run", 0, milestones=[32])
    trials.add(0, request)
    trials.add(1, request_for(tmp_path / "run", 1))
    results = trials.run_for(60)
    assert [each.milestones for each in results.values()] == [[32], []]
    assert request.folder.progress()["iterations"] == len(list(request.folder.history)) == 2
    assert request.folder.is_locked()
    with pytest.raises(InputError, match="another process"):
        locks.acquire(request.folder.path, 0)
    trials.remove("00000")
    assert not request.folder.is_locked()
    trials.add(0, request_for(tmp_path / "run", 2, reports_each_iteration=True))
    assert [each.progress["iterations"] for each in trials.run_for(60).values()] == [3, 1]
    trials.pause("00002")
    assert [each.state for each in trials.run_for(60).values()] == ["paused", "training"]
    StopRequest(request.run).set()
    assert trials.run_for(60)["00001"].state == "paused"
    assert request.run.trial("00001").progress()["iterations"] == 3


def test_a_paused_member_inherits_and_goes_on(tmp_path, trials):
    def generations(run):
        yield [request_for(tmp_path / run, n, pause_at=48) for n in range(2)]
        taker, donor = RunFolder.open(tmp_path / run).trials()
        taker.inherit(donor.latest_checkpoint())
        yield [request_for(tmp_path / run, 0, {"lr": 0.01}, inherit_at=3)]

    for members, singles in zip(generations("pack"), generations("alone"), strict=True):
        for slot, request in enumerate(members):
            trials.add(slot, request)
        run_out(trials)
        for member, single in zip(members, singles, strict=True):
            assert_alike(member.folder, alone(single))


def test_a_member_fails_alone(tmp_path, trials, monkeypatch):
    run, extend = tmp_path / "run", History.extend

    def fill_the_disk(history, rows):
        if "00001" in history.path.parts:
            raise OSError(errno.ENOSPC, "No space left on device")
        extend(history, rows)

    monkeypatch.setattr(History, "extend", fill_the_disk)
    for slot, config in enumerate([{}, {}, {"lr": 1e30}]):
        trials.add(slot, request_for(run, slot, config))
    results = run_out(trials)
    assert results["00000"].state == "finished"
    assert results["00001"].errno == errno.ENOSPC
    assert isinstance(results["00002"], NonFiniteError)
    assert not RunFolder.open(run).trial("00001").checkpoints()  # none is ahead of its history
    assert not any(trial.is_locked() for trial in RunFolder.open(run).trials())
    trials.add(0, request_for(run, 3, {"lr": "fast"}))
    trials.add(1, request_for(run, 4, {"model": {"use_lstm": True}}))
    assert list(map(type, run_out(trials).values())) == [InputError, CannotPack]


def test_after_a_kill_nothing_is_lost_or_repeated(tmp_path, trials, monkeypatch):
    def request(run):
        return request_for(tmp_path / run, 0, experiment={"checkpoint": {"interval": 2}})

    trials.add(1, request("whole"))
    run_out(trials)
    monkeypatch.setattr(packed_trials, "_ROWS_WAIT_S", 0)
    monkeypatch.setattr(packed_trials, "_CHECKPOINTS_WAIT_S", 60)
    killed = PackedTrials(3, is_fused=False)
    killed.add(1, request("broken"))
    for iteration in range(1, 6):
        killed.run_for(0)
        if iteration == 2:
            killed.flush()
        killed._members["00000"].writer.start(with_checkpoints=False)
        killed._members["00000"].writer.wait()
    killed._holder._file.close()  # as the system does
    folder = request("broken").folder
    assert (len(list(folder.history)), folder.progress()["iterations"]) == (5, 2)

    with contextlib.closing(PackedTrials(3, is_fused=False)) as resumed:
        resumed.add(1, request("broken"))
        run_out(resumed)
    whole = request("whole").folder
    assert untimed(folder) == untimed(whole)
    assert same_weights(latest_weights(folder), latest_weights(whole))
    assert [c.name for c in folder.checkpoints()] == [c.name for c in whole.checkpoints()]
    assert_events_match_history(folder)
    assert list(folder.path.parent.iterdir()) == [folder.path]


def content_of(folder):
    saved = vars(Checkpoint.read(folder))
    saved["progress"]["time_s"] = 0
    return trees.split(saved | {"segments": {}})


@pytest.mark.parametrize("gpus", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_checkpoint_that_is_made_later_equals_one_made_at_once(tmp_path, monkeypatch, gpus):
    config = {
        "gym_env_vectorize_mode": "tensor",
        "normalize_observations": True,
        "normalize_rewards": True,
        "kl_coeff": 0.2,
        "num_gpus_per_learner": gpus,
        "num_gpus_per_env_runner": gpus,
        "compile": False,
        "evaluation_interval": 3,
    }
    experiment = {
        "checkpoint": {"interval": 1, "keep_latest": 4},
        "changes": [{"env_steps": 48, "config": {"lr": 0.01}}],
    }

    def train(run):
        device = FakeGpu() if gpus else contextlib.nullcontext()
        with device, contextlib.closing(PackedTrials(2, is_fused=False)) as trials:
            for pause_at in (80, None):
                for slot in range(2):
                    trials.add(slot, request_for(run, slot, config, experiment, pause_at=pause_at))
                run_out(trials)
        return [each for trial in RunFolder.open(run).trials() for each in trial.checkpoints()]

    monkeypatch.setattr(packed_trials, "_CHECKPOINTS_WAIT_S", 60)
    with mock.patch.object(Snapshots, "take", return_value=None):
        at_once = train(tmp_path / "at once")
    with mock.patch.object(
        MemberSnapshot, "_now", autospec=True, side_effect=MemberSnapshot._now
    ) as taken:
        later = train(tmp_path / "later")
    assert taken.called
    assert len(later) == 8
    np.testing.assert_equal(list(map(content_of, later)), list(map(content_of, at_once)))


@pytest.mark.slow
def test_a_users_class_is_a_member_unless_it_has_methods(tmp_path, trials):
    (code := tmp_path / "mine.py").write_text(
        "from rollcast.algorithms import PPO, PPOObjective\n"
        "class Loss(PPOObjective): pass\n"
        "class Mine(PPO): objective_class = Loss\n"
        "class Stepping(Mine):\n"
        "    def training_step(self): return super().training_step()\n"
    )
    request = request_for(tmp_path / "run", 0, experiment={"run": f"{code}:Mine"})
    trials.add(0, request)
    assert run_out(trials)["00000"].state == "finished"
    assert Checkpoint.read(request.folder.latest_checkpoint()).algorithm == "Mine"
    stepping = TrialSpec.resolve(request.experiment | {"run": f"{code}:Stepping"}, [tmp_path])
    assert why_not(stepping) == "its class has its own `training_step`"


def test_members_need_no_file_descriptors(tmp_path, trials):
    counts = []
    for slot in range(3):
        trials.add(slot, request_for(tmp_path / "run", slot))
        trials.run_for(0)
        trials.flush()
        counts.append(sum(str(tmp_path) in file.path for file in psutil.Process().open_files()))
    assert counts == [1, 1, 1]


@pytest.mark.slow
def test_a_members_checkpoint_has_its_replay_buffer(tmp_path, trials):
    config = {
        "seed": 0,
        "model": {"fcnet_hiddens": [8]},
        "num_steps_sampled_before_learning_starts": 8,
    }
    experiment = {"run": "DQN", "config": config, "stop": {"iterations": 2}}
    member, single = (request_for(tmp_path / run, 0, (), experiment) for run in ("pack", "alone"))
    trials.add(0, member)
    assert run_out(trials)["00000"].state == "finished"
    assert len(list(member.folder.path.glob("replay/*"))) > 0
    assert member.folder.history.latest().keys() == alone(single).history.latest().keys()
