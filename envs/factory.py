"""Choose and build the vector env that the settings ask for."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Literal

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from rollcast.envs.atari_vector import AtariEnvs
from rollcast.envs.batched_vector import BatchedEnvs
from rollcast.envs.groups import BuildEnv, EnvGroup, InProcessEnvs
from rollcast.envs.native import NativeEnvs
from rollcast.envs.recipe import Env, EnvRecipe
from rollcast.envs.replayable import ReplayableEnv
from rollcast.envs.simulators import building, orders, pool
from rollcast.envs.steps import checked_reset
from rollcast.envs.subprocesses import SubprocessEnvs
from rollcast.envs.tensor.base import TensorEnvs
from rollcast.envs.tensor.simulated import SimulatedEnvs, check_size
from rollcast.envs.tensor_forms import make_pure_envs, steps_as_tensors
from rollcast.envs.vector import SeparateEnvs, VectorEnv
from rollcast.envs.wrappers import check_tasks
from rollcast.errors import InputError, notices
from rollcast.preprocessing.action_spaces import is_nested
from rollcast.preprocessing.groups import with_groups
from rollcast.preprocessing.masks import MASK_KEY, MASK_METHOD, can_be_masked
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.spec import PolicySpec, layout
from rollcast.settings.sampling import SamplingSettings
from rollcast.settings.sections import MaskSource


def probe(recipe: EnvRecipe, settings: SamplingSettings) -> PolicySpec:
    """Build one env to learn its spaces and masks. Refuse a vector mode that it does not have."""
    # No-op starts are turned off, since they could be illegal actions in an env with masks.
    without_noops = recipe.with_settings(recipe.settings.model_copy(update={"noop_max": 0}))
    with contextlib.closing(without_noops.make()) as env:
        source = _mask_source(env, recipe.name, settings.action_mask_source)
        spec = PolicySpec.of(settings, env.observation_space, env.action_space, source)
        check_tasks(env)
    if recipe.is_simulator():
        orders.check_settings(recipe.settings, recipe.name)
        return spec
    if settings.noop_max and is_nested(spec.action_space):
        raise InputError(f"`noop_max` has no no-op for the action space {spec.action_space}.")
    if ObservationReader(spec).masks and (settings.noop_max or (settings.frame_skip or 1) > 1):
        raise InputError(
            f"`{'noop_max' if settings.noop_max else 'frame_skip'}` takes steps whose masks the "
            f"policy never sees, so it would take illegal actions in `{recipe.name}`."
        )
    if settings.gym_env_vectorize_mode == "vector_entry_point":
        _can_be_native(recipe, settings, spec)
    steps_as_tensors(recipe, settings)
    return spec


def make_vector_env(
    recipe: EnvRecipe,
    settings: SamplingSettings,
    spec: PolicySpec,
    worker_index: int,
    prefers_separate: bool = False,
    free_cores: int = 1,
    saved_kind: str = "",
    device: torch.device | None = None,
) -> VectorEnv | TensorEnvs:
    """`device` is the runner's. Envs that step on tensors are built there, if they take one."""
    mode, num_envs = settings.gym_env_vectorize_mode, settings.num_envs_per_env_runner
    if recipe.is_simulator():
        check_can_train(recipe, settings)
        own = recipe.with_batch(orders.Batch(num_envs, settings.run_seed, is_for_training=True))
        own.worker_index, device = worker_index, device or torch.device("cpu")
        return SimulatedEnvs(building.order_of(own, device=device), recipe, spec, device)
    threads = max(settings.sampling_threads, free_cores)
    if mode == "auto" and (prefers_separate or settings.samples_whole_episodes):
        mode = "sync"
    if mode in ("auto", "tensor") and steps_as_tensors(recipe, settings, saved_kind):
        return make_pure_envs(recipe, spec, num_envs, worker_index, device or torch.device("cpu"))
    prefers_native = saved_kind.startswith(NativeEnvs.family)
    if mode == "auto" and not prefers_native and (batched := recipe.batched_form()):
        simulations = batched(recipe.make().unwrapped, num_envs, threads)
        return BatchedEnvs(simulations, num_envs, recipe.time_limit())
    if mode not in ("sync", "async") and _can_be_native(recipe, settings, spec):
        native = AtariEnvs if recipe.settings.is_atari else NativeEnvs
        return native(recipe.make_native(num_envs, threads), recipe, spec)
    build = functools.partial(ReplayableEnv, recipe, spec, settings.run_seed, worker_index)
    return SeparateEnvs(make_env_group(build, settings, recipe.name), recipe.info_columns)


def check_can_train(recipe: EnvRecipe, settings: SamplingSettings) -> None:
    """Refuse what cannot act on a simulator in training. Call it after `probe`."""
    if not recipe.is_simulator():
        return
    if (mode := settings.gym_env_vectorize_mode) not in ("auto", "vector_entry_point"):
        raise InputError(
            f"`gym_env_vectorize_mode` cannot be {mode}: `{recipe.name}` is a batched simulator, "
            "which steps its envs by itself."
        )
    if settings.samples_whole_episodes:
        raise orders.needs_separate_envs("`batch_mode: complete_episodes`", recipe.name)
    if recipe.time_limit() and not building.takes(recipe, "max_episode_steps"):
        raise InputError(
            f"Only `{recipe.name}` can end its episodes, as it is a batched simulator, and it "
            "takes no argument `max_episode_steps`. Give it one, or leave that setting out."
        )


def probe_for_training(recipe: EnvRecipe, settings: SamplingSettings) -> PolicySpec:
    """Like `probe`, with the groups of the observation, and the checks of a simulator."""
    spec = probe(recipe, settings)
    check_can_train(recipe, settings)
    if not recipe.is_simulator():
        return with_groups(spec, settings.observation_groups)
    check_size(pool.any_copy(order := building.order_of(recipe)), order)
    actions = spec.action_space
    is_unbounded = isinstance(actions, spaces.Box) and np.isinf([actions.low, actions.high]).all()
    if spec.model.squash_actions and is_unbounded:  # rsl_rl's SAC does the same
        message = "`%s` has no bounds for its actions, so they are squashed into [-1, 1]."
        notices.warning(f"{message} For others, give it a `single_action_space`.", recipe.name)
        spec = dataclasses.replace(spec, action_space=spaces.Box(-1, 1, actions.shape))
    return with_groups(spec, settings.observation_groups, recipe.name)


def make_env_group(build: BuildEnv, settings: SamplingSettings, name: str) -> EnvGroup:
    if settings.gym_env_vectorize_mode == "async":
        return SubprocessEnvs(build, settings.num_envs_per_env_runner, name)
    return InProcessEnvs(build, settings.num_envs_per_env_runner)


def _mask_source(env: Env, name: str, asked: Literal["auto", MaskSource]) -> MaskSource:
    found: list[MaskSource] = []
    if asked != "none" and can_be_masked(env.action_space):
        info = checked_reset(env, 0, name)[1]
        space = env.observation_space
        if isinstance(space, spaces.Dict) and MASK_KEY in space.spaces:
            found.append("observation")
        if isinstance(info, Mapping) and MASK_KEY in info:
            found.append("info")
        if env.has_wrapper_attr(MASK_METHOD):
            found.append("method")
    if asked == "auto":
        return found[0] if found else "none"
    if asked not in (*found, "none"):
        cause = f"`{name}` has no mask there"
        if found:
            cause += f", but has one in `{found[0]}`"
        if not can_be_masked(env.action_space):
            cause = f"only actions with a discrete part have masks, not {env.action_space}"
        raise InputError(f"`action_mask_source` cannot be {asked}: {cause}.")
    return asked


def _can_be_native(recipe: EnvRecipe, settings: SamplingSettings, spec: PolicySpec) -> bool:
    """If the settings insist on a native vector env that cannot be used, this raises the reason."""
    reason = _why_not_native(recipe, spec)
    if reason and settings.gym_env_vectorize_mode == "vector_entry_point":
        raise InputError(f"`gym_env_vectorize_mode` cannot be vector_entry_point: {reason}.")
    return not reason


def _why_not_native(recipe: EnvRecipe, spec: PolicySpec) -> str | None:
    if reason := recipe.why_not_native():
        return reason
    if (reader := ObservationReader(spec)).masks or reader.graphs:
        return "masks and graphs are read from each env by itself"
    if is_nested(spec.action_space):
        return "Dict and Tuple actions go to each env by itself"
    with contextlib.closing(recipe.make_native(1)) as env:
        if env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP) != AutoresetMode.NEXT_STEP:
            return "its native vector env does not reset on the step after an episode ends"
        if layout(env.single_observation_space) != layout(spec.observation_space):
            return "its native vector env gives other observations than the env itself"
        if recipe.info_columns:
            env.reset(seed=0)
            env.action_space.seed(0)
            info = env.step(env.action_space.sample())[-1]
            if missing := [name for name in recipe.info_columns if name not in info]:
                return f"its native vector env gives no `info[{missing[0]!r}]` for `info_columns`"
    return None
