import contextlib
import sys

import gymnasium as gym
import numpy as np
import pytest

import tiny_envs
from helpers import ENVS, settings
from rollcast import InputError, seeding
from rollcast.envs import replayable
from rollcast.envs.factory import make_vector_env, probe
from rollcast.envs.recipe import EnvRecipe
from rollcast.evaluation import episodes


def make(**changes):
    return EnvRecipe(settings(**changes).training_env()).make()


@pytest.fixture
def vector(request):
    def vector(seed=0, **changes):
        given = settings(num_envs_per_env_runner=2, **changes)
        recipe = EnvRecipe(given.training_env())
        envs = make_vector_env(recipe, given, probe(recipe, given), 0)
        request.addfinalizer(envs.close)
        envs.start(lambda index: seeding.generator(seed, seeding.Stream.ENV, index))
        return envs

    return vector


def rewards_of_an_episode(env):
    env.reset(seed=0)
    rewards, over = [], False
    while not over:
        _, reward, terminated, truncated, _ = env.step(0)
        rewards.append(reward)
        over = terminated or truncated
    return rewards


@pytest.mark.parametrize(
    "env",
    [
        f"{ENVS}:Counter",
        "tiny_envs:make_counter",
        "tiny_envs.Counter",
        "tiny_envs:RLlibStyle",
        tiny_envs.Counter,
        lambda config: tiny_envs.Counter(**config),
    ],
)
def test_every_way_to_name_an_env(env):
    assert rewards_of_an_episode(make(env=env, env_config={"length": 3})) == [1, 1, 1]


def test_a_module_that_registers_its_env(tmp_path):
    (tmp_path / "registers.py").write_text(
        "import gymnasium\ngymnasium.register('Own-v0', 'tiny_envs:Counter', max_episode_steps=2)"
    )
    env = make(env="registers:Own-v0", python_path=[str(tmp_path)])
    assert rewards_of_an_episode(env) == [1, 1]


def test_frame_skip_time_limit_and_wrappers():
    wrappers = [f"{ENVS}:Negate", {"name": "ClipReward", "kwargs": {"min_reward": -2.5}}]
    changes = {"env": tiny_envs.Counter, "frame_skip": 3, "wrappers": wrappers}
    assert rewards_of_an_episode(make(**changes, env_config={"length": 7})) == [-2.5, -2.5, -1]
    assert rewards_of_an_episode(make(**changes, max_episode_steps=2)) == [-2.5, -2.5]


def test_a_time_limit_can_exceed_the_registered_one():
    assert len(rewards_of_an_episode(make(env="MountainCar-v0", max_episode_steps=250))) == 250


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": "Cartpole-v1"}, "Did you mean `CartPole-v1`"),
        ({"env": "Pendulum"}, "Did you mean `Pendulum-v1`"),
        ({"env": "Pendulum-v0"}, "`Pendulum-v0` is retired. Its successor is `Pendulum-v1`"),
        ({"env": "HalfCheetah-v2"}, "is retired. Its successor is `HalfCheetah-v5`"),
        ({"env": "gone.py:Env"}, "There is no file"),
        ({"env": "my_env.py"}, "Name the env in the file"),
        ({"env": f"{ENVS}:Countr"}, "Did you mean `Counter`"),
        ({"env": "no_such_module:Env"}, "Cannot import"),
        ({"env": "collections:OrderedDict"}, "not a gymnasium.Env"),
        ({"env": 5}, "should be a Gymnasium id"),
        ({"env_config": {"gravity": 1}}, "takes no `env_config.gravity`"),
        ({"env": tiny_envs.Counter, "env_config": {"lenght": 1}}, "Did you mean `length`"),
        ({"wrappers": ["ClipRewards"]}, "Did you mean `ClipReward`"),
        ({"wrappers": ["TimeLimit"]}, "missing a required argument"),
    ],
)
def test_bad_envs(changes, message):
    with pytest.raises(InputError, match=message):
        make(**changes)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    with pytest.raises(InputError, match="the `mujoco` extra"):
        make(env="Hopper-v5")


def test_the_native_form_is_used_only_where_it_is_the_same_env(vector):
    assert vector(env_config={"sutton_barto_reward": True}).kind == "native CartPoleVectorEnv"
    assert vector(frame_skip=2).kind == vector(env="Taxi-v3").kind == "separate"
    with pytest.raises(InputError, match="no native vector env"):
        vector(env="Pendulum-v1", gym_env_vectorize_mode=gym.VectorizeMode.VECTOR_ENTRY_POINT)


def run(envs, steps):
    actions = np.random.default_rng(0).integers(2, size=(steps, 2))
    return [
        [np.asarray(part).tolist() for part in (seen["vector"], *columns)]
        + (endings.observations["vector"].tolist() if endings else [])
        for seen, *columns, endings, _ in map(envs.step, actions)
    ]


def test_subprocesses_step_like_the_loop(vector):
    in_process, apart = (vector(gym_env_vectorize_mode=mode) for mode in ("sync", "async"))
    assert run(apart, 60) == run(in_process, 60)


@pytest.mark.parametrize("mode", ["vector_entry_point", "sync", "async"])
def test_a_snapshot_continues_the_episodes_in_other_envs(vector, mode):
    first, second = (vector(seed, gym_env_vectorize_mode=mode) for seed in (0, 1))
    run(first, 37)
    assert second.restore(first.snapshot())[1].all()
    assert run(second, 60) == run(first, 60)


def test_an_endless_episode_is_not_recorded_for_ever(vector, monkeypatch):
    monkeypatch.setattr(replayable, "MAX_REPLAY_STEPS", 5)
    envs = vector(env=tiny_envs.Counter)
    run(envs, 6)
    observations, continued = envs.restore(envs.snapshot())
    assert (observations["vector"].tolist(), continued.tolist()) == ([[0], [0]], [False, False])


@pytest.mark.parametrize(
    ("mode", "fault", "error", "message"),
    [
        ("sync", "old_api", InputError, "should return .observation, reward, terminated"),
        ("async", "shape", InputError, "observation from .*Faulty` has shape"),
        ("async", "raise", RuntimeError, r"(?s)tiny_envs.py.*in step.*the simulator broke"),
        ("async", "exit", RuntimeError, "died. It exited with status 3"),
    ],
)
def test_faults_reach_the_caller(vector, mode, fault, error, message):
    envs = vector(env=tiny_envs.Faulty, env_config={"fault": fault}, gym_env_vectorize_mode=mode)
    with pytest.raises(error, match=message):
        run(envs, 3)


def test_an_endless_evaluation_episode_is_cut_with_a_notice(build, monkeypatch, caplog):
    monkeypatch.setattr(episodes, "STEP_LIMIT", 7)
    with contextlib.closing(tiny_envs.Counter()) as env:
        result = build(env=lambda: env, evaluation_duration=1).evaluate()
    assert result["env_runners"]["episode_len_mean"] == 7
    assert "cut at 7 steps" in caplog.text
