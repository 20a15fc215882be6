"""On a stand-in GPU: the buffer lives there if it fits, which changes nothing that is learned."""

import numpy as np
import pytest

from fake_gpu import FakeGpu
from helpers import same_weights
from recordings import save_npz
from replaying import TINY, learned, trainer_of
from rollcast import registry
from rollcast.engine.driver import Driver
from rollcast.engine.workers import Workers
from rollcast.errors import InputError
from rollcast.replay.backend import HOST

ON_GPU = {"num_gpus_per_learner": 1, "num_gpus_per_env_runner": 0}
TOO_SMALL = 100  # bytes
STACKED = {"frame_stack": 2, "n_step": [1, 3], "num_envs_per_env_runner": 2}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}


def started(name, **changes):
    description = registry.describe(name)
    driver = Driver(description, description.settings_class.parse(TINY[name] | ON_GPU | changes))
    driver.start(Workers())
    return driver


def logs(folder):
    rng = np.random.default_rng(0)
    columns = {"obs": rng.normal(size=(40, 3)), "reward": rng.normal(size=40)}
    columns |= {"action": np.c_[rng.uniform(-1, 1, 40)], "terminated": np.arange(40) % 8 == 7}
    return {"env": "Pendulum-v1", "input_": str(save_npz(folder / "log.npz", columns))}


def test_a_resume_with_no_room_on_the_gpu_goes_on_with_the_same_steps(small, caplog):
    with FakeGpu() as gpu:
        whole = small("DQN", **ON_GPU | STACKED | NORMALIZED)
        whole.train()
        state = whole.get_state()
        for _ in range(2):
            whole.train()
        assert trainer_of(whole).experience.backend.device
        assert len(gpu.graphs) == 4  # to add, to draw, to step and to set priorities
        assert "cannot be" not in caplog.text
        assert "no room" not in caplog.text
        gpu.memory = TOO_SMALL
        resumed = type(whole).from_state(state)
        for _ in range(2):
            resumed.train()
        assert not trainer_of(resumed).experience.backend.device
        assert "the GPU has no room" in caplog.text
        assert same_weights(learned(resumed), learned(whole))
        assert resumed.get_state()["segments"].keys() == whole.get_state()["segments"].keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SAC", "IQL", "BC", "DQN"])
def test_the_gpu_learns_from_the_batches_that_the_cpu_does(small, tmp_path, caplog, name):
    changes = logs(tmp_path) | {"n_step": 2, "normalize_observations": True}
    if name == "DQN":
        changes = {"env": "rollcast/Catch-v0", "model": {"conv_filters": [[2, 4, 4]]}} | STACKED
    on_cpu = small(name, **changes)
    for _ in range(3):
        on_cpu.train()
    expected = learned(on_cpu)
    with FakeGpu(traces=True):
        on_gpu = small(name, **changes, num_gpus_per_learner=1)
        for _ in range(3):
            on_gpu.train()
        assert trainer_of(on_gpu).experience.backend.device
        for key, found in learned(on_gpu).items():
            np.testing.assert_allclose(found, expected[key], atol=1e-5, err_msg=key)
    assert "cannot be" not in caplog.text


def counted(name, **changes):
    """Return what one turn costs, once all that can be is captured."""
    with FakeGpu() as gpu:
        turns = {"min_sample_timesteps_per_iteration": 0, "metrics_num_episodes_for_smoothing": 1}
        turns |= {"target_network_update_freq": 10**6} if name == "DQN" else {}
        driver = started(name, num_steps_sampled_before_learning_starts=0, **turns | changes)
        for _ in range(4):
            driver.train()
        with gpu.counting() as counts:
            driver.train()
        driver.stop()
    return counts


@pytest.mark.parametrize("name", ["DQN", pytest.param("SAC", marks=pytest.mark.slow)])
def test_more_updates_cost_no_copy_or_wait_and_few_launches(name):
    few, many = (counted(name, updates_per_env_step=count / 4) for count in (4, 24))
    assert (many.uploads, many.downloads, many.waits) == (few.uploads, few.downloads, few.waits)
    assert many.replays - few.replays <= 20 + 2 * 2  # a graph for each update, and two a block
    # The step's argument and its result, and the TD errors or the targets. A block has its keys
    # and schedules, and every hundredth update flushes the optimisers.
    assert many.launches - few.launches <= 20 * 3 + 2 * 4 + 12


def test_more_simulated_envs_cost_no_python_call_and_nothing_leaves_the_gpu():
    def with_envs(count):
        envs = {"num_envs_per_env_runner": count, "gym_env_vectorize_mode": "tensor"}
        steps = {"updates_per_env_step": 1 / count, "rollout_fragment_length": 2}
        buffer = {"replay_buffer_config": {"capacity": 1100}, "num_gpus_per_env_runner": 1}
        return counted("DQN", **envs | steps | buffer, max_episode_steps=3)

    few, many = with_envs(4), with_envs(128)
    assert many.python_calls <= few.python_calls * 1.02
    assert (many.uploaded_bytes, many.waits) == (few.uploaded_bytes, few.waits)
    assert not [place for place in many.where if "from_envs" in place or "backend" in place]


@pytest.mark.parametrize("memory", [TOO_SMALL, 1 << 30])
def test_a_buffer_with_no_whole_step_is_named_and_nothing_is_learned(small, memory):
    with FakeGpu(memory):
        algorithm = small("DQN", **ON_GPU, epsilon=0.5)
        before, replay = learned(algorithm), trainer_of(algorithm).experience.from_envs
        replay.buffer.capacity = 1  # which the settings would refuse
        with pytest.raises(InputError, match="holds no whole step"):
            algorithm.train()
        assert same_weights(learned(algorithm), before)


def test_a_run_from_before_keys_goes_on_drawing_on_the_host_in_every_resume(small):
    (first := small("DQN", **STACKED)).train()
    state = first.get_state()
    del state["state"]["trainers"]["default_policy"]["draws_by_key"]
    state["settings"] |= ON_GPU
    with FakeGpu():
        for _ in range(2):
            (resumed := type(first).from_state(state)).train()
            trainer, state = trainer_of(resumed), resumed.get_state()
            assert trainer.network.device.type == "cuda"
            assert trainer.experience.backend == HOST
            assert trainer.experience.from_envs.buffer.draws_by_generator
