"""CPU envs with a policy on a GPU: the same rollout, with few copies and waits."""

import numpy as np
import pytest
import torch

from fake_gpu import FakeGpu
from helpers import ENVS, LSTM, NATIVE, PIXELS, settings
from loops import rng
from rollcast.collect.collector import Collector
from rollcast.envs.factory import make_vector_env, probe
from rollcast.envs.recipe import EnvRecipe
from rollcast.nn.actor_critic import ActorCritic
from rollcast.policy.actor import Actor
from rollcast.preprocessing.running_mean_std import RunningMeanStd

PONG = {"env": "ALE/Pong-v5", "model": {"conv_filters": [[4, 8, 8]], "conv_features": 8}}
slow = pytest.mark.slow


def collector(device, **changes):
    given = settings(sample_while_learning=True, **changes)
    recipe = EnvRecipe(given.training_env())
    spec = probe(recipe, given)
    actor = Actor(spec, ActorCritic(spec, 0).to(device))
    if given.normalize_observations:
        size = len(actor.observation_stats.mean)
        actor.set_observation_stats(RunningMeanStd.of(rng().normal(size=(3, size))))
    envs = make_vector_env(recipe, given, spec, 0)
    result = Collector(envs, actor, given, recipe.name, 0)
    result.start(seed=0, iteration=0)
    return result


def numbers(source, steps=9):
    """Return all that two rollouts give, with a snapshot and its restore between them."""
    whole, found = source.settings.samples_whole_episodes, []
    for _ in range(2):
        rollout, stats = source.collect(steps, rng(), keeps_raw=True, whole_episodes=whole)
        moments = stats.policies["default_policy"].observations.as_dict()
        episodes = [(t, each.episode_return, each.length) for t, each in stats.episodes]
        snapshot = source.snapshot()
        found.append([vars(rollout.on_host()), moments, episodes, snapshot["state"]])
        assert not source.restore(snapshot, 0, 1)
    assert episodes
    return found


@pytest.mark.parametrize(
    "changes",
    [
        {**NATIVE, "max_episode_steps": 4, "model": LSTM, "normalize_observations": True},
        {"env": "rollcast/Catch-v0", **PIXELS},
        {"env": "Pendulum-v1", "max_episode_steps": 6, "frame_stack": 3},
        pytest.param({"env": f"{ENVS}:Locks", "max_episode_steps": 4}, marks=slow),
        pytest.param({"batch_mode": "complete_episodes", "compile": False}, marks=slow),
        pytest.param({**PONG, "env_config": {"max_num_frames_per_episode": 20}}, marks=slow),
    ],
)
def test_the_rollout_is_the_cpus(changes, caplog):
    expected = numbers(collector("cpu", **changes))
    with FakeGpu() as gpu:
        found = numbers(collector("cuda", **changes))
        assert bool(gpu.total.replays) == changes.get("compile", True)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    assert not caplog.text


@pytest.mark.parametrize("changes", [{**NATIVE, "model": LSTM}, {"env": "Hopper-v5"}])
def test_copies_waits_and_python_calls_do_not_grow_with_the_envs(changes):
    changes |= {"max_episode_steps": 2, "train_batch_size_per_learner": 4096}
    counts = []
    with FakeGpu() as gpu:
        for count in (128, 256):
            source = collector("cuda", **changes, num_envs_per_env_runner=count)
            source.collect(3, rng())
            with gpu.counting() as own:
                source.collect(6, rng())
            counts.append(own)
    for name in ("uploads", "downloads", "waits", "launches", "replays", "python_calls"):
        assert getattr(counts[0], name) == getattr(counts[1], name), name


def test_a_frame_crosses_once_as_the_env_gives_it_and_stays():
    pytest.importorskip("ale_py")
    with FakeGpu() as gpu:
        source = collector("cuda", **PONG, num_envs_per_env_runner=2)
        source.collect(3, rng())
        counts = []
        for steps in (2, 5):
            with gpu.counting() as own:
                rollout, _ = source.collect(steps, rng())
            counts.append(own)
        assert all(map(gpu.holds, [*rollout.obs.values(), *rollout.tail_obs.values()]))
        assert rollout.obs["image_0"].is_contiguous()
    short, long = counts
    for name in ("uploads", "downloads", "waits", "replays"):
        assert getattr(long, name) - getattr(short, name) == 3, long.where
    frames = 5 * 2 * 4 * 84 * 84
    assert frames < long.uploaded_bytes < 1.05 * frames
    assert long.downloaded_bytes < 200
    read, pinned = source._observations["image_0"], source._acting._staging._arrays["image_0"]
    assert np.shares_memory(read, source.envs._frames)
    assert pinned.strides == read.strides  # so the only copy on the host is a plain one
