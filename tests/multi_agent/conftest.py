import pytest

import agent_envs


@pytest.fixture
def team(build):
    """Like `build`, for an env of `agent_envs` by its name."""

    def team(env="Signal", **changes):
        env = agent_envs.named(env) if isinstance(env, str) and env.isidentifier() else env
        return build(**{**agent_envs.SMALL, "env": env, **changes})

    return team
