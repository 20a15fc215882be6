"""Trials of SAC, DQN, IQL and BC that train together in one learner."""

import contextlib
import dataclasses
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from fake_gpu import FakeGpu
from packing import pack_of, trained
from recordings import save_npz
from replaying import TINY, experiment
from rollcast import registry
from rollcast.algorithms.dqn.objective import DQNObjective
from rollcast.algorithms.off_policy.pack_rounds import Cohort, rounds
from rollcast.algorithms.off_policy.trainer import Update
from rollcast.engine.driver import Driver
from rollcast.engine.workers import Workers
from rollcast.errors import CannotPack, NonFiniteError
from rollcast.experiment.messages import TrialRequest
from rollcast.experiment.packed_trials import PackedTrials
from rollcast.experiment.trial import Trial
from rollcast.metrics import EVALUATION_RETURN
from rollcast.replay.from_data import DataReplay
from rollcast.storage import trees
from rollcast.storage.history import flatten
from rollcast.storage.records import TrialRecord
from rollcast.storage.runs import RunFolder

slow = pytest.mark.slow
TENSORS = {"gym_env_vectorize_mode": "tensor", "num_envs_per_env_runner": 2}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
ON_GPU = {"num_gpus_per_learner": 1, "num_gpus_per_env_runner": 0}
PRIORITIES = {"type": "PrioritizedReplayBuffer", "capacity": 64}
DELAYED = {"env": "Pendulum-v1", "max_episode_steps": 9, "policy_delay": 2}
CHOICES = {"type": "MultiDiscrete", "nvec": [2, 3], "start": [0, 0], "dtype": "int64"}
LOGS = "the path of the logs"


class Adapted(DQNObjective):
    def __init__(self, network, settings):
        super().__init__(network, settings)
        self.state["weight"] = torch.ones(())

    def loss(self, batch):
        return {"qf_loss": self.state["weight"] * super().loss(batch)["qf_loss"]}

    def after_update(self, metrics):
        super().after_update(metrics)
        self.state["weight"] += (metrics.get("qf_loss", 0) + torch.rand(())) / 10
        metrics["weight"] = self.state["weight"].item()


class EveryOther(DQNObjective):
    """Some of its updates have no step, and so no TD errors."""

    def add_optimizer(self, loss, module, lr, interval=1):
        super().add_optimizer(loss, module, lr, 2)


class Annealed(DQNObjective):
    weight = 1.0

    def after_update(self, metrics):
        self.weight /= 2


@pytest.fixture
def started(tmp_path):
    rng = np.random.default_rng(0)
    columns = {"obs": rng.normal(size=(60, 3)), "reward": rng.normal(size=60)}
    columns |= {"action": np.c_[rng.uniform(-1, 1, 60)], "terminated": np.arange(60) % 6 == 5}
    logs = str(save_npz(tmp_path / "log.npz", columns))

    def start(name, objective=None, **changes):
        description = registry.describe("SAC" if name == "TD3" else name)
        if name == "TD3":
            td3 = runpy.run_path(str(Path(__file__).parents[3] / "examples/td3.py"))
            objective, values = td3["TD3Objective"], TINY["SAC"].copy()
            description = dataclasses.replace(description, settings_class=td3["TD3Settings"])
            del values["q_model_config"]
        else:
            values = TINY[name]
        if objective:
            description = dataclasses.replace(description, objective_class=objective)
        if name in ("IQL", "BC") or changes.get("input_") == LOGS:
            changes["input_"] = logs
        if changes.get("action_space") == CHOICES:
            chosen = columns | {"action": np.arange(60)[:, None] % CHOICES["nvec"]}
            changes["input_"] = str(save_npz(tmp_path / "choices.npz", chosen))
        if changes.get("offline_fraction") == 1:
            values = {
                k: v
                for k, v in values.items()
                if k
                not in (
                    "replay_buffer_config",
                    "rollout_fragment_length",
                    "min_sample_timesteps_per_iteration",
                )
            }
        driver = Driver(description, description.settings_class.parse(values | changes))
        driver.start(Workers())
        return driver

    return start


def learned(driver):
    """All that its trainer saves, with the weights and the priorities."""
    saved = driver.to_checkpoint()
    priorities = [own["priorities"] for own in saved.state["buffers"][0].values()]
    moved_at = np.array(saved.state["trainers"]["default_policy"]["targets"]["moved_at"])
    return trees.split([saved.state["trainers"], saved.policy["weights"], priorities, moved_at])[1]


def assert_close(driver, expected):
    found, expected = learned(driver), learned(expected)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, 1e-3, 2e-6, err_msg=name)


def assert_equal(driver, expected):
    np.testing.assert_equal(learned(driver), learned(expected))


def comparable(row):
    return {key: value for key, value in row.items() if "time" not in key and value is not None}


CASES = {  # what both have, and the second member's own
    "sac": (
        "SAC",
        DELAYED | NORMALIZED | {"normalizer_warmup_steps": 5, "updates_per_env_step": 3.25},
        {"actor_lr": [[0, 3e-3], [60, 0]], "tau": 0.3, "gamma": 0.5, "initial_alpha": 0.1},
    ),
    "dqn": (
        "DQN",
        {"n_step": [1, 3], "frame_stack": 2, "replay_buffer_config": PRIORITIES},
        {
            **{"epsilon": [[0, 0.5], [50, 0]], "lr": 1e-2, "target_network_update_freq": 7},
            **{"replay_buffer_config": PRIORITIES | {"alpha": 0.9, "beta": 1}, "reward_scale": 3},
            "num_steps_sampled_before_learning_starts": 30,
        },
    ),
    "iql": (
        "IQL",
        NORMALIZED | {"held_out_fraction": 0.3},
        {"expectile": 0.9, "beta": 1.0, "gamma": 0.5},
    ),
    "iql with choices": ("IQL", {"action_space": CHOICES}, {"beta": 1.0}),
    "bc": ("BC", {"env": "Pendulum-v1"}, {"lr": 1e-2}),
    "td3": ("TD3", {}, {"target_noise": 0.5, "policy_delay": 3}),
    "own hook": ("DQN", {"objective": Adapted}, {"lr": 1e-2}),
    "idle updates": ("DQN", {"objective": EveryOther, "updates_per_env_step": 0.75}, {"tau": 0.5}),
    "tensors": ("DQN", TENSORS | NORMALIZED, {"epsilon": 0.1}),
    "masks": ("SAC", {"env": "Taxi-v3", "max_episode_steps": 9}, {"critic_lr": 1e-2}),
    "env and data": (
        "SAC",
        DELAYED | {"input_": LOGS, "n_step": 2, "replay_buffer_config": PRIORITIES},
        {"gamma": 0.5},
    ),
    "data alone": (
        "SAC",
        {"env": "Pendulum-v1", "input_": LOGS, "offline_fraction": 1, "updates_per_env_step": 0.01},
        {"tau": 0.5},
    ),
}


def each_case(*fast):
    return [pytest.param(case, marks=() if case in fast else slow) for case in CASES]


def check_equals_alone(started, case, is_fused=False, **changes):
    """The first member is an iteration ahead of the second, and slot 2 is empty."""
    name, shared, own = CASES[case]
    values = [shared | changes | each for each in ({"seed": 1}, own | {"seed": 2})]
    alone, packed = ([started(name, **each) for each in values] for _ in range(2))
    pack = pack_of(packed[:1], 3, is_fused)
    trained(pack)
    pack.join(1, packed[1])
    alone[0].train()
    for _ in range(2):
        result = trained(pack)
        for slot, driver in enumerate(alone):
            expected = flatten(driver.train())
            assert result.rows()[slot].keys() == expected.keys()
            assert comparable(result.rows()[slot]) == pytest.approx(
                comparable(expected), 1e-3, 1e-5
            )
    for driver, expected in zip(packed, alone, strict=True):
        assert_close(driver, expected)
    return packed


@pytest.mark.parametrize("case", each_case("sac", "dqn", "iql"))
def test_a_member_equals_the_trial_alone(started, case):
    check_equals_alone(started, case)


@slow
@pytest.mark.parametrize("case", ["sac", "dqn"])
def test_a_member_of_a_fused_pack_equals_the_trial_alone(started, case, caplog):
    check_equals_alone(started, case, is_fused=True)
    assert "cannot be" not in caplog.text


@slow
@pytest.mark.parametrize(
    ("case", "has_room"),
    [*((case, True) for case in ("dqn", "iql", "tensors", "env and data")), ("dqn", False)],
)
def test_on_a_gpu_a_member_equals_the_trial_alone(started, case, has_room, caplog):
    with FakeGpu(80 << 30 if has_room else 100, traces=case == "env and data"):
        gpus = ON_GPU | {"num_gpus_per_env_runner": int(case == "tensors")}
        gpus = {"num_gpus_per_learner": 1} if case == "iql" else gpus
        for driver in check_equals_alone(started, case, is_fused=True, **gpus):
            experience = driver.learners.group[0].trainers["default_policy"].experience
            assert bool(experience.backend.device) == has_room
    assert "cannot be" not in caplog.text


def check_independence(started, **changes):
    def trained_beside(*neighbours):
        own = started("SAC", **DELAYED | changes)
        pack = pack_of({1: own}, size=3)
        trained(pack)
        for slot, values in zip((0, 2), neighbours, strict=False):
            pack.join(slot, started("SAC", **DELAYED | changes | values))
        result = pack.train()
        pack.sync(1)
        return own, comparable(result.rows()[1]), result.failures

    expected, row, _ = trained_beside()
    found, found_row, failures = trained_beside(
        {"seed": 5, "critic_lr": 1e30}, {"seed": 6, "num_steps_sampled_before_learning_starts": 12}
    )
    assert_equal(found, expected)
    assert found_row == row
    assert list(failures) == [0]
    assert isinstance(failures[0], NonFiniteError)


def test_a_member_does_not_depend_on_its_neighbours_values_phase_or_fate(started):
    check_independence(started)


@slow
def test_on_a_gpu_a_member_does_not_depend_on_its_neighbours(started):
    with FakeGpu():
        gpus = ON_GPU | {"num_gpus_per_env_runner": 1}
        check_independence(started, **gpus, **TENSORS, replay_buffer_config=PRIORITIES)


def check_resumes(started, **changes):
    unbroken, resumed, alone = (started("DQN", **changes) for _ in range(3))
    pack = pack_of({0: started("DQN", **changes, seed=9), 1: unbroken})
    trained(pack)
    for driver in (resumed, alone):
        driver.resume_from(unbroken.to_checkpoint())
    expected = trained(pack).rows()[1]
    pack.leave(1)
    pack.join(1, resumed)
    assert comparable(trained(pack).rows()[1]) == comparable(expected)
    assert_equal(resumed, unbroken)
    assert resumed.to_checkpoint().segments.keys() == unbroken.to_checkpoint().segments.keys()
    alone.train()
    assert_close(alone, unbroken)


def test_a_checkpoint_goes_on_exactly_in_a_pack_and_also_alone(started):
    check_resumes(started, **NORMALIZED)


@slow
@pytest.mark.parametrize("memory", [80 << 30, 10_000])  # the second holds one buffer, but not all
def test_on_a_gpu_a_checkpoint_goes_on_exactly(started, memory):
    with FakeGpu(memory):
        check_resumes(started, **ON_GPU)


def test_members_read_a_dataset_once(started, monkeypatch):
    read, original = [], DataReplay._buffer_of
    monkeypatch.setattr(DataReplay, "_buffer_of", lambda *own: read.append(1) or original(*own))
    tops = [1.0, 1.0, 1.0, 0.5]
    drivers = [started("BC", seed=seed, top_fraction=top) for seed, top in enumerate(tops)]
    trained(pack_of(drivers))
    assert len({id(driver.state._setup.dataset) for driver in drivers}) == 1
    assert len(read) == 2 * 2  # for training and to hold out, of each `top_fraction`


@slow
@pytest.mark.parametrize("gpus", [{}, ON_GPU])
def test_a_member_keeps_its_buffer_when_its_settings_change(started, gpus):
    with FakeGpu():
        alone, packed = started("DQN", **gpus), started("DQN", **gpus)
        trained(pack := pack_of([packed, started("DQN", seed=1, **gpus)]))
        alone.train()
        pack.leave(0)
        for driver in (alone, packed):
            driver.reconfigure(driver.settings.replace(lr=1e-2, gamma=0.5, tau=0.5))
        pack.join(0, packed)
        trained(pack)
        alone.train()
        assert_close(packed, alone)


@slow
@pytest.mark.parametrize(("name", "env"), [("DQN", "CartPole-v1"), ("IQL", "Pendulum-v1")])
def test_packed_trials_evaluate_pause_and_resume_as_they_do_alone(started, tmp_path, name, env):
    def request(folder, number):
        run = RunFolder.open(folder) if folder.exists() else RunFolder.create(folder, "", {})
        if not run.trial(trial_id := f"{number:05d}").exists():
            run.add_trial(TrialRecord(trial_id, number))
        config = {"env": env, "seed": number, "evaluation_interval": 1, "evaluation_duration": 2}
        config |= {"input_": str(tmp_path / "log.npz")} if name == "IQL" else {}
        values = experiment(name, config)
        return TrialRequest(str(run), trial_id, Path.cwd(), values, [], EVALUATION_RETURN, "max")

    with contextlib.closing(Trial(request(tmp_path / "alone", 1))) as trial:
        while trial.run_for(60).state == "training":
            pass
    for pauses in (True, False):
        with contextlib.closing(PackedTrials(2, is_fused=False)) as trials:
            for number in range(2):
                trials.add(number, request(tmp_path / "packed", number))
            trials.run_for(0)
            for number in range(2) if pauses else ():
                trials.pause(f"{number:05d}")
            while results := trials.run_for(60):
                assert not any(isinstance(each, Exception) for each in results.values()), results
    found, expected = ([*request(tmp_path / own, 1).folder.history] for own in ("packed", "alone"))
    assert len(found) == 3
    for row, other in zip(found, expected, strict=True):
        assert comparable(row) == pytest.approx(comparable(other), 1e-3, 1e-5)


@slow
def test_an_objective_that_changes_a_plain_attribute_is_sent_on_alone(started):
    (error,) = pack_of([started("DQN", Annealed)]).train().failures.values()
    assert isinstance(error, CannotPack)


def test_members_out_of_phase_wait_once_and_then_step_together():
    both, critic = (Update(frozenset(due), 0, False, False, False) for due in ("pq", "q"))
    planned = rounds([Cohort([0], [both, critic] * 2), Cohort([1], [critic, both] * 2)])
    assert [each.places for each in planned] == [
        {0: 0},
        {0: 1, 1: 0},
        {0: 2, 1: 1},
        {0: 3, 1: 2},
        {1: 3},
    ]


@slow
@pytest.mark.parametrize("name", ["DQN", "BC"])
def test_on_a_gpu_the_launches_and_waits_do_not_grow_with_the_members(started, name):
    def counted(size):
        own = TENSORS | {"num_gpus_per_env_runner": 1} if name == "DQN" else {}
        drivers = [started(name, seed=seed, num_gpus_per_learner=1, **own) for seed in range(size)]
        trained(pack := pack_of(drivers, None, True), 3)
        with gpu.counting() as counts:
            assert not pack.train().failures
        return counts.uploads, counts.downloads, counts.waits, counts.launches, counts.replays

    with FakeGpu() as gpu:
        assert counted(2) == counted(3)
