"""What makes a pack of PPO's trials fast, and that none of it changes their results."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from fake_gpu import FakeGpu
from packing import flat_weights, pack_of, started, trained
from rollcast import TensorEnv
from rollcast.collect.packs import host
from rollcast.errors import NonFiniteError
from rollcast.optim import compiled_step, cuda_graphs

NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
ON_A_GPU = {
    **{"gym_env_vectorize_mode": "tensor", "num_gpus_per_learner": 1, "num_gpus_per_env_runner": 1},
    **{"train_batch_size_per_learner": 8, "minibatch_size": 8, "num_epochs": 1},
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "env", ["Pendulum-v1", *map(slow, ["CartPole-v1", "Acrobot-v1", "MountainCarContinuous-v0"])]
)
def test_envs_that_step_in_one_call_give_the_bits_of_those_that_step_in_turn(monkeypatch, env):
    def run():
        own = [{"max_episode_steps": 7, "gamma": 0.9}, {"seed": 3, "reward_scale": 2.0}]
        drivers = [started(env=env, **NORMALIZED, **each) for each in own]
        result = trained(pack_of(dict(zip((2, 0), drivers, strict=True)), size=3), 2)
        returns = [result.rows()[slot]["env_runners/episode_return_mean"] for slot in (2, 0)]
        envs = [each.runners.group[0].collector.snapshot() for each in drivers]
        return [*map(flat_weights, drivers)], returns, envs

    with monkeypatch.context() as patch:
        patch.delattr(host.HostPackSampler, "_step_in_turn")
        jointly = run()
    monkeypatch.setattr(host, "can_step_jointly", lambda collectors: False)
    np.testing.assert_equal(jointly, run())


def test_a_nan_in_envs_that_step_in_one_call_fails_one_member():
    drivers = [started(env="Pendulum-v1", seed=seed) for seed in range(2)]
    drivers[1].runners.group[0].collector.envs.simulations.state["rows"][2] = np.nan
    ((slot, error),) = pack_of(drivers).train().failures.items()
    assert (slot, type(error)) == (1, NonFiniteError)
    assert "(env 2)" in str(error)


class AnyActions(TensorEnv):
    observation_space = spaces.Box(-9, 9, (2,))
    action_space = spaces.Dict(
        {
            "box": spaces.Box(-1, 1, (2,)),
            "one": spaces.Discrete(3),
            "several": spaces.MultiDiscrete([2, 3]),
            "flags": spaces.MultiBinary(2),
        }
    )
    max_episode_steps = 3

    def reset(self, random):
        return random.uniform(2)

    def step(self, state, actions, random):
        return state + actions["box"], state[:, 0], actions["one"] == 2


@pytest.fixture
def no_loops_in_vmap():
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)


EVERY_TERM = {
    **{"ewma_decay": 0.9, "dual_clip": 3, "use_kl_loss": True, "entropy_coeff": 0.1},
    **{"value_loss": "huber", "value_clip_range": 1, "weight_decay": 0.1, "target_kl": 1.0},
    **{"desired_kl": 0.01, "recompute_advantages": True, "clip_rewards": 1.0, **NORMALIZED},
}
SQUASHED = {"squash_actions": True, "free_log_std": False}


@pytest.mark.usefixtures("no_loops_in_vmap")
@pytest.mark.parametrize(
    "changes",
    [
        {"env": AnyActions, **EVERY_TERM},
        slow({"env": AnyActions, **EVERY_TERM, "model": SQUASHED, "frame_stack": 2}),
        slow({"env": "Taxi-v3", "entropy_coeff": 0.1, "use_kl_loss": True, "vf_clip_param": 5.0}),
        slow({"gym_env_vectorize_mode": "tensor", "bf16": True, "use_gae": False}),
        *(slow({"model": {"fcnet_activation": name}}) for name in ("relu", "elu", "silu")),
    ],
)
def test_no_operation_takes_one_member_at_a_time(changes):
    trained(pack_of([started(**changes)], size=2))


@pytest.mark.slow
def test_on_a_gpu_the_built_in_hooks_and_normalisers_launch_nothing_for_each_member():
    def counted(size):
        own = ON_A_GPU | EVERY_TERM | {"normalizer_warmup_steps": 0, "lr": [[0, 1e-3], [99, 0]]}
        pack = pack_of([started(seed=seed, **own) for seed in range(size)], None, True)
        trained(pack, 3)
        with gpu.counting() as counts:
            assert not pack.train().failures
        return counts.uploads, counts.downloads, counts.waits, counts.launches

    with FakeGpu() as gpu:
        assert counted(2) == counted(3)


@pytest.mark.slow
def test_on_a_gpu_nothing_is_compiled_or_captured_when_members_come_and_go(monkeypatch):
    with FakeGpu() as gpu:
        pack = pack_of([started(seed=seed, **ON_A_GPU) for seed in range(2)], 3, True)
        trained(pack, 3)
        monkeypatch.delattr(compiled_step.CompiledFunction, "_compile")
        monkeypatch.delattr(cuda_graphs.CudaGraphFunction, "_record")
        pack.leave(0)  # from which the functions were recorded
        pack.join(2, started(seed=2, lr=1e-2, **ON_A_GPU))
        with gpu.counting() as counts:
            trained(pack)
    assert counts.replays == 2


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True])
def test_on_a_gpu_a_pack_rounds_as_a_trial_does(bf16):
    def moments(is_packed, **options):
        with FakeGpu(**options):
            driver = started(**ON_A_GPU, bf16=bf16 and bool(options))
            trained(pack_of([driver], 2, True)) if is_packed else driver.train()
            state = driver.learners.group[0].trainers["default_policy"].optimizer.state()
        return np.concatenate([*state["mean"].values()], None)

    exact, alone, packed = moments(False), moments(False, rounds=True), moments(True, rounds=True)
    ratio = np.linalg.norm(packed - exact) / np.linalg.norm(alone - exact)
    assert 0.3 < ratio < 3
