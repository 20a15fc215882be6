import pytest

from helpers import settings
from rollcast.envs.factory import make_vector_env, probe
from rollcast.envs.recipe import EnvRecipe


@pytest.mark.parametrize(
    ("changes", "threads"),
    [
        ({"num_cpus_per_learner": 2}, 2),
        ({"num_cpus_per_learner": 2, "num_learners": 1}, 1),
        ({"num_env_runners": 1, "num_cpus_per_env_runner": 1.5}, 2),
        ({"env_config": {"num_threads": 2}}, 2),
    ],
)
def test_atari_takes_the_cpus_of_its_process(monkeypatch, changes, threads):
    ale = pytest.importorskip("ale_py.vector_env")
    asked, real = [], ale.ale_py.ALEVectorInterface

    def record(**arguments):
        asked.append(arguments["num_threads"])
        return real(**arguments)

    monkeypatch.setattr(ale.ale_py, "ALEVectorInterface", record)
    given = settings(env="ALE/Pong-v5", num_envs_per_env_runner=2, **changes)
    recipe = EnvRecipe(given.training_env())
    make_vector_env(recipe, given, probe(recipe, given), 0).close()
    assert asked[-1] == threads
