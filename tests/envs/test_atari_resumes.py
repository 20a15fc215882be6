"""Atari's vector env goes on exactly from a snapshot, and is seldom seeded."""

import contextlib

import numpy as np
import pytest

from helpers import same_weights, settings, weights_of
from rollcast.envs import atari_vector
from rollcast.envs.factory import probe
from rollcast.envs.recipe import EnvRecipe

pytest.importorskip("ale_py")
TINY = {
    "env": "ALE/Pong-v5",
    "num_envs_per_env_runner": 2,
    "train_batch_size_per_learner": 16,
    "minibatch_size": 16,
    "model": {"conv_filters": [[4, 8, 8]], "conv_features": 8},
}


@contextlib.contextmanager
def games(count, env="ALE/Breakout-v5", **changes):
    given = settings(env=env, **changes)
    recipe = EnvRecipe(given.training_env())
    envs = atari_vector.AtariEnvs(recipe.make_native(count), recipe, probe(recipe, given))
    with contextlib.closing(envs):
        envs.start(np.random.default_rng)
        yield envs


def played(envs, actions):
    return [(step.observations["image_0"], *step[1:5]) for step in map(envs.step, actions)]


def test_games_of_any_length_go_on_from_a_snapshot_while_some_wait_for_a_seed(monkeypatch):
    monkeypatch.setattr(atari_vector, "SEEDING_INTERVAL", 100)
    monkeypatch.setattr(atari_vector, "_GROUPS", 2)
    actions = np.random.default_rng(0).integers(4, size=(2000, 4))
    with games(4) as envs:
        snapshots, steps = [], []
        # Until all have a later seed, not all from the same step, and one waits for another.
        while not (len(set(envs._seeded_at)) > 1 and envs._seeded_at.all() and envs._waiting.any()):
            steps += played(envs, [actions[len(steps)]])
            snapshots.append(envs.snapshot())
        snapshot, later = snapshots[-1], actions[len(steps) :][:120]
        expected = played(envs, later)
        assert (envs._seeded_at > snapshot["time"]).any()
        observations, continued = envs.restore(snapshot)
        assert continued.all()
        np.testing.assert_equal(observations["image_0"], steps[-1][0])
        np.testing.assert_equal(played(envs, later), expected)

    assert len(snapshot["actions"]) < len(steps) - 100  # what came before the seeds is forgotten
    frames, _, terminated, _, valid = map(np.array, zip(*steps, strict=True))
    assert (~valid).sum(1).max() <= 2
    assert not (valid[:-1] & ~valid[1:] & ~terminated[:-1]).any()  # no game is cut short
    begins = ~valid[:-1] & valid[1:]
    assert begins.sum() >= 4
    assert not frames[:-1][begins][..., :3].any()  # or joined late: its stack has only one frame


def test_a_game_that_replays_differently_begins_again():
    actions = np.ones((20, 1), np.int64)
    with games(1) as envs:
        played(envs, actions)
        snapshot = envs.snapshot()
        observations, continued = envs.restore(snapshot | {"actions": snapshot["actions"] + 1})
        assert not continued.any()
        assert not observations["image_0"][..., :3].any()
        played(envs, actions)
        assert envs.restore(envs.snapshot())[1].all()


@pytest.mark.slow
def test_continuous_actions_are_replayed():
    with games(1, env_config={"continuous": True}) as envs:
        envs.env.action_space.seed(0)
        played(envs, [envs.env.action_space.sample() for _ in range(50)])
        assert envs.restore(envs.snapshot())[1].all()


def test_a_resumed_run_equals_an_unbroken_one(build, tmp_path, caplog):
    unbroken = build(**TINY)
    unbroken.train()
    resumed = build(unbroken.save_to_path(tmp_path))
    unbroken.train()
    resumed.train()
    assert same_weights(weights_of(resumed), weights_of(unbroken))
    assert "restarted" not in caplog.text
