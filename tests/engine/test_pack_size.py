"""The size that `sweep.pack: auto` gives a pack."""

import pytest

from helpers import SMALL, needs_compiler
from rollcast import registry
from rollcast.engine.driver import Driver
from rollcast.engine.pack_size import choose_pack

GPU = 80 << 30
WIDE = {"model": {"fcnet_hiddens": [512, 512]}}


def chosen(trials, updates=800, memory=None, cores=2, **changes):
    description = registry.describe("PPO")
    state = Driver(description, description.settings_class.parse(SMALL | changes)).state
    return choose_pack(state, trials, updates, memory, cores)


@pytest.mark.parametrize(("trials", "size"), [(3, 1), (16, 8), (64, 32), (66, 17), (1000, 32)])
def test_cores_get_even_packs(trials, size):
    assert chosen(trials).size == size


def test_a_large_network_is_packed_only_on_a_gpu():
    on_cpu = chosen(64, **WIDE)
    assert (on_cpu.size, "too large" in on_cpu.reason) == (1, True)
    assert chosen(64, memory=GPU, **WIDE).size == 64


def test_a_gpus_pack_fits_in_its_memory():
    choice = chosen(256, memory=1 << 30, **WIDE)
    assert 1 < choice.size <= 16
    assert "memory" in choice.reason


def test_a_pack_is_fused_on_a_gpu_and_as_compile_says():
    assert chosen(256, memory=GPU).is_fused
    assert not chosen(256, memory=GPU, compile=False).is_fused
    assert not chosen(16, updates=160).is_fused


@needs_compiler
def test_a_cpus_pack_is_fused_if_it_trains_for_long():
    assert chosen(16, updates=10**6, compile="auto").is_fused
    sizes = {"train_batch_size_per_learner": 2048, "minibatch_size": 512}
    assert not chosen(64, updates=800, compile="auto", **sizes).is_fused
