"""Decides whether a runner steps an env's `TensorEnv` form, and builds it."""

from typing import TYPE_CHECKING

import torch

from rollcast.envs.batched.classic_control import InNumPy
from rollcast.envs.batched.simulations import MANY_ENVS
from rollcast.envs.tensor.classic_control import equations_of
from rollcast.envs.tensor.pure import PureEnvs
from rollcast.errors import InputError
from rollcast.preprocessing.spec import PolicySpec
from rollcast.settings.sampling import SamplingSettings

if TYPE_CHECKING:
    from rollcast.envs.recipe import EnvRecipe

_AROUND_ONE_ENV = ("wrappers", "tasks", "noop_max", "render_observations")


def steps_as_tensors(recipe: "EnvRecipe", settings: SamplingSettings, saved_kind: str = "") -> bool:
    """If the settings insist on a tensor form that cannot be used, this raises the reason.

    `saved_kind` is that of the envs whose episodes a resume goes on with, which `auto` keeps.
    """
    mode, is_own = settings.gym_env_vectorize_mode, recipe.is_tensor_env()
    is_wide = settings.num_envs_per_env_runner >= MANY_ENVS
    is_best = saved_kind == PureEnvs.kind if saved_kind else is_wide
    if mode != "tensor" and not (mode == "auto" and (is_own or is_best)):
        return False
    used = [name for name in _AROUND_ONE_ENV if getattr(recipe.settings, name)]
    used += ["frame_skip"] * ((recipe.settings.frame_skip or 1) > 1)
    used += ["batch_mode: complete_episodes"] * settings.samples_whole_episodes
    reason = f"`{used[0]}` needs separate envs" if used else None
    if not (is_own or reason or recipe.batched_form() is InNumPy):
        reason = f"`{recipe.name}` is neither a `TensorEnv` nor an unchanged classic-control env"
    if reason and mode == "tensor":
        raise InputError(f"`gym_env_vectorize_mode` cannot be tensor: {reason}.")
    return not reason


def make_pure_envs(
    recipe: "EnvRecipe", spec: PolicySpec, count: int, worker_index: int, device: torch.device
) -> PureEnvs:
    if recipe.is_tensor_env():
        env = recipe.construct(worker_index, device=device)
    else:
        env = equations_of(recipe.make().unwrapped)
        env.max_episode_steps = recipe.time_limit()
    return PureEnvs(env, recipe, spec, count, device)
