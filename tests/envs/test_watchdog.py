from helpers import ENVS, python

PLAY = """
import logging, pathlib, sys
from rollcast.envs import watchdog
from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.steps import checked_step
from rollcast.settings.sections import EnvironmentSettings

class Release(logging.Handler):
    def emit(self, record):
        print(record.getMessage())
        pathlib.Path(sys.argv[2]).touch()

watchdog.PATIENCE_S = 0.2
watchdog.logger.addHandler(Release())
config = {"release": sys.argv[2], "after": 30_000}
env = EnvRecipe(EnvironmentSettings(env=sys.argv[1], env_config=config)).make()
env.reset()
for _ in range(30_000):
    checked_step(env, 0, "stuck")
"""


def test_a_call_that_hangs_is_reported_with_the_envs_stack(tmp_path):
    printed = python(PLAY, f"{ENVS}:Stuck", tmp_path / "release", forked=True)
    assert printed.count("has not returned") == 1
    assert f'File "{ENVS}", line' in printed
    assert (tmp_path / "release.awaited").exists()
