"""Choose and build the vector env that the settings ask for."""

import contextlib

from gymnasium.vector import AutoresetMode

from rollcast.envs.native import NativeEnvs
from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.replayable import ReplayableEnv
from rollcast.envs.subprocesses import SubprocessEnvs
from rollcast.envs.vector import InProcessEnvs, VectorEnv
from rollcast.errors import InputError
from rollcast.policy.spaces import Space
from rollcast.policy.spec import PolicySpec, layout
from rollcast.settings.on_policy import OnPolicySettings


def probe(recipe: EnvRecipe, settings: OnPolicySettings) -> PolicySpec:
    """Build one env to learn its spaces, and refuse a vector mode that it does not have."""
    with contextlib.closing(recipe.make()) as env:
        spec = PolicySpec.of(settings, env.observation_space, env.action_space)
    if settings.gym_env_vectorize_mode == "vector_entry_point":
        reason = _why_not_native(recipe, spec.observation_space)
        if reason:
            raise InputError(f"`gym_env_vectorize_mode` cannot be vector_entry_point: {reason}.")
    return spec


def make_vector_env(
    recipe: EnvRecipe, settings: OnPolicySettings, spec: PolicySpec, worker_index: int
) -> VectorEnv:
    mode, num_envs = settings.gym_env_vectorize_mode, settings.num_envs_per_env_runner
    if mode == "async":
        return SubprocessEnvs(recipe, num_envs, worker_index)
    if mode == "sync" or _why_not_native(recipe, spec.observation_space):
        return InProcessEnvs([ReplayableEnv(recipe, worker_index, i) for i in range(num_envs)])
    return NativeEnvs(recipe.make_native(num_envs), recipe.name)


def _why_not_native(recipe: EnvRecipe, observation_space: Space) -> str | None:
    if reason := recipe.why_not_native():
        return reason
    with contextlib.closing(recipe.make_native(1)) as env:
        if env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP) != AutoresetMode.NEXT_STEP:
            return "its native vector env does not reset on the step after an episode ends"
        if layout(env.single_observation_space) != layout(observation_space):
            return "its native vector env gives other observations than the env itself"
    return None
