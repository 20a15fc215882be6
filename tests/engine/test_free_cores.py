import pytest
import torch

from helpers import LSTM, settings
from rollcast.engine import workers
from rollcast.nn.runtime import onednn_on_amd, using_threads
from rollcast.settings import limits

LARGE = {"model": {"fcnet_hiddens": [400, 400]}}


@pytest.fixture
def three_cores(monkeypatch):
    monkeypatch.setattr(workers, "available_cpus", lambda: 3)
    with using_threads(4):
        yield


def threads_in_an_update(algorithm):
    seen, trainer = set(), algorithm._driver.learners.group[0].trainers["default_policy"]
    trainer.objective.after_update = lambda _: seen.add(torch.get_num_threads())
    algorithm.train()
    return seen.pop()


@pytest.mark.parametrize(
    ("changes", "threads"),
    [
        ({}, 1),
        (LARGE, 3),
        ({"model": LARGE["model"] | LSTM}, 1),
        (LARGE | {"use_free_cores": False}, 1),
        ({"num_cpus_per_learner": 1.5}, 2),
    ],
)
def test_only_a_large_network_takes_the_free_cores(build, three_cores, changes, threads):
    assert threads_in_an_update(build(**changes)) == threads


def test_a_resume_keeps_the_threads_unless_they_are_set(build, three_cores, tmp_path, monkeypatch):
    saved = build(**LARGE).save_to_path(tmp_path)
    monkeypatch.setattr(workers, "available_cpus", lambda: 2)
    assert threads_in_an_update(build(saved)) == 3
    assert threads_in_an_update(build(saved, use_free_cores=False)) == 1
    assert threads_in_an_update(build(saved, num_cpus_per_learner=2)) == 2


def test_mujoco_takes_the_free_cores(build, three_cores):
    envs = build(env="Hopper-v5").env_runner.collector.envs
    assert envs.simulations._batch.nthread == 3


@pytest.mark.parametrize(("torchs", "envs"), [(12, 24), (4, 4)])
def test_envs_take_hyperthreads_too_unless_torch_was_limited(monkeypatch, torchs, envs):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(workers, "available_cpus", lambda: 24)
    monkeypatch.setattr(torch, "get_num_threads", lambda: torchs)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"num_physical_cores": 12})
    cores = [workers.Workers().free_cores(settings(), for_envs) for for_envs in (False, True)]
    assert cores == [torchs, envs]


def test_onednn_keeps_float32s_precision_and_leaves_torch_as_it_was():
    a, b = torch.randn(2, 2, 256, 256, generator=torch.Generator().manual_seed(0))
    before = torch.backends.mkldnn.matmul.fp32_precision
    with onednn_on_amd(True):
        product = a @ b
    assert (product - a.double() @ b.double()).abs().max() < 1e-3  # bfloat16 is off by 0.2
    assert torch.backends.mkldnn.matmul.fp32_precision == before


@pytest.mark.parametrize(
    ("own", "files", "cpus"),
    [
        ("0::/job", {"job/cpu.max": "max 100000", "cpu.max": "350000 100000"}, 3),
        ("0::/job", {"job/cpu.max": "50000 100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 6),
    ],
)
def test_a_containers_quota_and_the_affinity_limit_the_cpus(
    monkeypatch, tmp_path, own, files, cpus
):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(6)))
    assert limits.available_cpus() == cpus
