"""Which trials of a sweep share a pack, how large it is, and what a resume keeps of that."""

import dataclasses
import functools
import math

import pytest

from helpers import ENVS, LSTM, ROOT, pays
from rollcast.distributed.gpu_shares import Machines, share_out
from rollcast.errors import InputError
from rollcast.storage.runs import RunFolder
from rollcast.sweep.controller import SweepController
from rollcast.sweep.jobs import Jobs
from rollcast.sweep.packs.plan import PackPlan

RATES = {"lr": {"loguniform": [1e-4, 1e-2]}}
FAULTS = {"fault": {"grid_search": ["reward", "none"]}}
TENSORS = {"gym_env_vectorize_mode": "tensor"}


def machines(cores=2, gpus=0, gpu_memory=80 << 30, memory=math.inf):
    def given_to(settings, gain):
        return settings.with_gpus(share_out(settings, gain, [{"CPU": cores, "GPU": gpus}]))

    return Machines(cores, gpus, memory, lambda: gpu_memory, given_to)


@pytest.fixture
def study_of(study_of):
    return functools.partial(study_of, env="CartPole-v1")


@pytest.fixture
def planned(tmp_path):
    """Return the controller of a new run, or of the same run resumed."""

    def planned(spec, on=None):
        path = tmp_path / "run"
        resumed = RunFolder.open(path, "driver") if path.exists() else None
        plan = PackPlan(spec, resumed)
        plan.fit(on or machines())
        controller = SweepController(spec, resumed or RunFolder.create(path, spec.as_yaml(), {}))
        controller.follow(plan)
        return controller

    return planned


def all_jobs(controller):
    """Return the trials' numbers, by slot, of each job that could start now."""
    jobs = iter(Jobs(controller).next_job, None)
    return [{slot: int(trial) for trial, slot in job.slots.items()} for job in jobs]


def test_numbers_share_a_pack_and_a_zero_or_another_network_does_not(study_of, planned, caplog):
    config = {
        "model": {"grid_search": [{"fcnet_hiddens": [8]}, LSTM]},
        "lr": {"grid_search": [1e-3, [[0, 1e-2], [64, 0]]]},
        "entropy_coeff": {"grid_search": [0, 0.1]},
    }
    jobs = all_jobs(planned(study_of(config=config, sweep={"pack": 4})))
    assert sorted([*job.values()] for job in jobs) == [[0, 2], [1, 3], [4], [5], [6], [7]]
    assert caplog.messages == [
        "About 4 of the 8 trials of 2 shapes train in packs of 2, as `sweep.pack` allows. Each "
        "other one trains alone, as its network has more than dense layers."
    ]


@pytest.mark.parametrize(
    ("env", "config", "packs"),
    [
        (f"{ENVS}:Paid", pays(1, 2), 1),
        ("FrozenLake-v1", {"env_config": {"map_name": {"grid_search": ["4x4", "8x8"]}}}, 2),
        (f"{ROOT}/tests/support/tensor_envs.py:Broken", {"env_config": FAULTS}, 2),
    ],
)
def test_env_config_may_differ_for_ordinary_envs_with_equal_spaces(
    study_of, planned, env, config, packs
):
    spec = study_of(env=env, config=config, seeds=[0, 1], sweep={"pack": 4})
    assert len(all_jobs(planned(spec))) == packs


@pytest.mark.parametrize(
    ("sweep", "sizes"),
    [
        ({"num_samples": 7}, [1] * 7),
        ({"num_samples": 16, "pack": 1}, [1] * 16),
        ({"num_samples": 16}, [8, 8]),
        ({"num_samples": 16, "max_concurrent_trials": 8}, [4, 4]),
        ({"num_samples": 64, "scheduler": "asha"}, [4, 4]),
        ({"num_samples": 64, "searcher": "optuna"}, [4, 4]),
        ({"num_samples": 16, "scheduler": "pbt"}, [8, 8]),
    ],
)
def test_how_many_trials_start_at_once(study_of, planned, sweep, sizes):
    assert list(map(len, all_jobs(planned(study_of(config=RATES, sweep=sweep))))) == sizes


def test_each_gpu_gets_a_pack_and_a_resume_goes_on_without_them(study_of, planned, caplog):
    spec = study_of(config=TENSORS, seeds=list(range(16)))
    controller = planned(spec, machines(cores=16, gpus=2))
    (pack,) = controller.plan.packs
    assert (pack.size, pack.is_fused, pack.bundles) == (8, True, [{"CPU": 1, "GPU": 1}])
    first = all_jobs(controller)

    assert all_jobs(planned(spec, machines(cores=16, gpus=4))) == first
    (smaller,) = planned(spec, machines(gpus=1, gpu_memory=1)).plan.packs
    assert smaller.size == 1
    on_cpus = planned(spec, machines(cores=2))
    assert dataclasses.astuple(on_cpus.plan.packs[0]) == (4, False, [{"CPU": 1, "GPU": 0}])
    assert list(map(len, all_jobs(on_cpus))) == [4] * 4
    assert "go on in packs of 4, which rounds differently" in caplog.text
    assert list(map(len, all_jobs(planned(spec, machines(memory=1))))) == [1] * 16


def test_a_sweep_that_began_without_a_plan_goes_on_unpacked(study_of, planned, tmp_path):
    spec = study_of(config=RATES, sweep={"num_samples": 8})
    SweepController(spec, RunFolder.create(tmp_path / "run", spec.as_yaml(), {})).next_request()
    assert list(map(len, all_jobs(planned(spec)))) == [1] * 8


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"config": {"model": LSTM}, "seeds": [0, 1]}, "more than dense layers"),
        ({"config": {"num_env_runners": 1}, "seeds": [0, 1]}, "remote workers"),
        ({"config": {"num_epochs": {"grid_search": [1, 2]}}}, "too few other trials"),
        ({"changes": [{"env_steps": 32, "config": {"num_epochs": 2}}], "seeds": [0, 1]}, "changes"),
    ],
)
def test_a_size_that_can_have_no_effect_is_refused(study_of, changes, reason):
    with pytest.raises(InputError, match=f"`sweep.pack: 2` has no effect: .*{reason}"):
        PackPlan(study_of(**changes, sweep={"pack": 2})).check()


@pytest.mark.parametrize("sweep", [{"pack": 0}, {"pack": 2, "max_concurrent_trials": 1}])
def test_a_bad_size_is_refused(study_of, sweep):
    with pytest.raises(InputError, match="pack`"):
        study_of(config=RATES, sweep=sweep)
