"""Evaluation in a batched simulator is fair, leaves training alone, and needs only one copy."""

import numpy as np
import pandas
import pytest
from ray.rllib.callbacks.callbacks import RLlibCallback

import rollcast
import simulators as sims
from helpers import history, same_weights, weights_of
from rollcast import InputError
from simulators import TINY

EVALUATED = {"evaluation_interval": 1, "evaluation_duration": 4}


@pytest.mark.parametrize("env", [sims.Vector, sims.Rsl, sims.SavingIsaac])
def test_short_episodes_count_no_more_often_than_long_ones(build, env):
    algorithm = build(**TINY, env=env, env_config={"length": 1, "spread": 4}, evaluation_duration=8)
    for _ in range(2):
        assert algorithm.evaluate()["env_runners"]["episode_return_mean"] == np.mean([1, 5, 9, 13])


@pytest.mark.parametrize(
    "env", [sims.SavingVector, sims.SavingRsl, sims.SavingIsaac, sims.Vector, sims.Rsl]
)
def test_evaluation_does_not_change_training(build, env):
    """Those that can save their state are built once. The others get a second copy."""
    weights = []
    for changes in ({}, EVALUATED):
        own = sims.only_once(env) if issubclass(env, sims.Saving) else env
        algorithm = build(**TINY, **changes, env=own)
        algorithm.train(), algorithm.train()
        weights.append(weights_of(algorithm))
        assert getattr(own, "attempts", 1) == 1
    assert same_weights(*weights)


@pytest.mark.parametrize(("env", "attempts"), [(sims.Isaac, 1), (sims.Vector, 2), (sims.Rsl, 2)])
def test_one_copy_without_a_state_restarts_its_episodes(build, caplog, env, attempts):
    env = sims.only_once(env)
    algorithm = build(**TINY, **EVALUATED, env=env, env_config={"spread": 1})
    for _ in range(3):
        result = algorithm.train()
        assert result["evaluation"]["env_runners"]["episode_return_mean"] == 6.5
    own = result["env_runners"]
    assert (own["episode_return_min"], own["episode_return_max"]) == (5, 8)
    assert own["num_episodes_lifetime"] == 3 * (2 + 2 + 1 + 1)
    assert caplog.text.count("Each evaluation restarts the training episodes") == 1
    assert env.attempts == attempts


def test_other_settings_for_the_only_copy_are_refused_before_training(build):
    changes = {"evaluation_config": {"env_config": {"length": 7}}}
    with pytest.raises(InputError, match="evaluation_num_env_runners: 1"):
        build(**TINY, **EVALUATED, **changes, env=sims.only_once(sims.Isaac))


def test_a_time_limit_of_evaluation_alone_cuts_its_episodes(build):
    changes = {"evaluation_config": {"max_episode_steps": 2}}
    result = build(**TINY, **EVALUATED, **changes, env=sims.only_once(sims.SavingIsaac)).train()
    assert result["evaluation"]["env_runners"]["episode_return_mean"] == 2


def test_a_later_run_in_the_only_copy_equals_the_first(build):
    env, weights = sims.only_once(sims.SavingRsl), []
    for _ in range(2):
        algorithm = build(**TINY, env=env)
        algorithm.train()
        weights.append(weights_of(algorithm))
        algorithm.stop()
    assert same_weights(*weights)


def test_one_copy_serves_every_command_of_a_process(cli):
    experiment = {"env": f"{sims.__file__}:OnceIsaac", "config": TINY | EVALUATED}
    experiment["stop"] = {"iterations": 1}
    run = rollcast.train(experiment, out="run", local=True, progress=False).path
    rollcast.resume(run, {"stop.iterations": 2}, local=True, progress=False)
    result = rollcast.evaluate([run, "random"], episodes=6, info_metrics={"cost": "mean"})
    assert [each["returns"] for each in result["policies"]] == [[5] * 6] * 2


@pytest.fixture
def logs(cli):
    env = ("--env", f"{sims.__file__}:SavingVector", "env_config.spread=1")
    done = cli("collect", "random", *env, "--episodes", 3, "--out", "logs.parquet")
    assert done.status == 0, done.err
    return "logs.parquet"


def test_collect_records_whole_episodes_with_their_last_observations(logs):
    table = pandas.read_parquet(logs)
    ages, following = (np.stack(table[name])[:, 0] for name in ("obs", "next_obs"))
    assert ages.tolist() == [*range(5), *range(6), *range(7)]
    assert (following == ages + 1).all()
    assert np.stack(table["action"]).all()  # the env zeroes those that it is given


@pytest.mark.parametrize("run", ["BC", "IQL", pytest.param("DT", marks=pytest.mark.slow)])
def test_offline_algorithms_evaluate_in_a_simulator(logs, run):
    config = {"min_train_timesteps_per_iteration": 8, "env_config": {"spread": 1}, **EVALUATED}
    experiment = {"run": run, "env": sims.only_once(sims.Vector), "data": {"paths": logs}}
    experiment |= {"config": config, "stop": {"iterations": 1}}
    done = rollcast.train(experiment, out="run", local=True, progress=False)
    (row,) = history(done.path)
    assert row["evaluation/env_runners/episode_return_mean"] == 6.5


def test_a_video_shows_the_first_env(tmp_path):
    import imageio.v2 as imageio

    def drawn(num_envs, render_mode=None):
        return sims.Vector(num_envs, mode="NextStep", render_mode=render_mode)

    rollcast.evaluate("random", drawn, video=tmp_path / "v.gif")
    assert [frame[0, 0, 0] for frame in imageio.mimread(tmp_path / "v.gif")] == [*range(0, 54, 9)]
    with pytest.raises(InputError, match="takes no `render_mode`"):
        rollcast.evaluate("random", sims.synced, video=tmp_path / "w.gif")


def test_hooks_get_the_simulator_and_episode_hooks_are_refused(build):
    class Sees(RLlibCallback):
        def on_environment_created(self, *, env, **_):
            env.world.lengths.fill_(3)

    class Counts(RLlibCallback):
        def on_episode_end(self, **_):
            pass

    result = build(**TINY, env=sims.Isaac, callbacks=Sees).train()
    assert result["env_runners"]["episode_return_mean"] == 3
    with pytest.raises(InputError, match="An episode hook needs separate envs"):
        build(**TINY, env=sims.Isaac, callbacks=Counts)
