"""Builds a recipe's simulator: with which arguments, and inside which wrappers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from gymnasium.envs.registration import EnvSpec

from rollcast.envs import signatures
from rollcast.envs.simulators import conventions, orders, pool
from rollcast.envs.simulators.rows import SimulatedEnv

if TYPE_CHECKING:
    from rollcast.envs.recipe import EnvRecipe


def first_env(recipe: "EnvRecipe", render_mode: str | None) -> SimulatedEnv | None:
    """Return None if a function that takes `num_envs` makes a single env after all."""
    try:
        return SimulatedEnv(pool.any_copy(order_of(recipe, render_mode)).first_rows)
    except pool.SingleEnvMade:
        return None


def adopt(recipe: "EnvRecipe", render_mode: str | None, env: Any) -> None:
    """Keep a simulator that was built as if it were a single env."""
    if getattr(recipe.source(), "vector_entry_point", None):
        env.close()  # it is what that entry point wraps
        return
    order = order_of(recipe, render_mode)
    if _can_get_count(recipe, recipe.factory()):  # another copy can have the right size
        order = dataclasses.replace(order, num_envs=conventions.attribute(env, "num_envs"))
    pool.adopt(_wrapped(recipe, env), order)


def order_of(
    recipe: "EnvRecipe", render_mode: str | None = None, device: Any = None
) -> orders.Order:
    """Ask for the simulator of the recipe's `batch`, by default on the device that it prefers."""
    source, factory, batch = recipe.source(), recipe.factory(), recipe.batch
    config = source.kwargs if isinstance(source, EnvSpec) else {}
    config = config | recipe.env_config() | ({"render_mode": render_mode} if render_mode else {})
    if takes(recipe, "max_episode_steps") and (limit := recipe.time_limit()):
        config["max_episode_steps"] = limit
    if device is None:
        device = "cuda:0" if batch.prefers_gpu and torch.cuda.is_available() else "cpu"
    gets_device = takes_device(recipe)

    def build(order: orders.Order) -> Any:
        own: dict[str, Any] = (
            {"num_envs": order.num_envs} if _can_get_count(recipe, factory) else {}
        )
        own = own | ({"device": order.device} if gets_device else {}) | config
        named = {k: own.pop(k) for k in ("num_envs", "device") if takes(recipe, k)}
        env = recipe.call(functools.partial(factory, **named) if factory else source, own)
        return _wrapped(recipe, env) if conventions.is_simulator(env, True) else env

    return orders.Order(
        name=recipe.name,
        source=(source, repr(sorted(config.items()))),
        settings=orders.hash_of(config | recipe.settings.env_config, recipe.settings),
        device=str(device) if gets_device else "",
        worker_index=recipe.worker_index,
        num_envs=batch.num_envs,
        run_seed=batch.run_seed,
        is_for_training=batch.is_for_training,
        build=build,
    )


def takes(recipe: "EnvRecipe", keyword: str) -> bool:
    """`**kwargs` may ignore it, so they count only where Gymnasium passes it to an entry point."""
    is_usual = keyword == "max_episode_steps" and isinstance(recipe.source(), EnvSpec)
    has = signatures.takes if is_usual else signatures.names
    return (factory := recipe.factory()) is not None and has(factory, keyword)


def takes_device(recipe: "EnvRecipe") -> bool:
    """Whether it goes where its runner is. A `device` in its `env_config` decides otherwise."""
    registered = getattr(recipe.source(), "kwargs", {})
    return takes(recipe, "device") and "device" not in {*registered, *recipe.settings.env_config}


def needs_gpu(recipe: "EnvRecipe") -> bool:
    """Whether it has put itself on a GPU."""
    device = pool.any_copy(order_of(recipe)).simulator.device
    return device.type == "cuda" and not takes_device(recipe)


def _can_get_count(recipe: "EnvRecipe", factory: Callable[..., Any] | None) -> bool:
    """A function that takes the whole `env_config` gets `num_envs` in it."""
    return (
        factory is None
        or signatures.takes(factory, "num_envs")
        or signatures.takes_whole_config(factory, recipe.settings.env_config)
    )


def _wrapped(recipe: "EnvRecipe", env: Any) -> Any:
    if getattr(recipe.source(), "additional_wrappers", ()):
        raise orders.needs_separate_envs("Its id's `additional_wrappers`", recipe.name)
    return recipe.inside_wrappers(env)
