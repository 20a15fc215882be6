"""Tells which API an env has, and finds PettingZoo's envs by their ids. It imports no Ray."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, Literal

import gymnasium as gym

from rollcast.errors import InputError, missing_extra, suggestion

MultiAgentApi = Literal["rllib", "parallel", "aec"]
_BASE_CLASSES: dict[MultiAgentApi, tuple[str, str]] = {
    "rllib": ("ray.rllib.env.multi_agent_env", "MultiAgentEnv"),
    "parallel": ("pettingzoo", "ParallelEnv"),
    "aec": ("pettingzoo", "AECEnv"),
}
# The namespaces of PettingZoo's ids, each with the package that registers it.
_PACKAGES = dict.fromkeys(("atari", "butterfly", "classic", "sisl"), "pettingzoo") | {"mpe": "mpe2"}


class MultiAgentEnvError(InputError):
    """An env has several agents where one is needed. Callers that can go on catch this."""


def multi_agent_api(env: object) -> MultiAgentApi | None:
    """Return None for an env with one agent."""
    # `gym.make` wraps an env. A wrapper that joins the agents into one has its own action space.
    if isinstance(env, gym.Wrapper) and env.action_space is env.unwrapped.action_space:
        env = env.unwrapped
    for api, (module, name) in _BASE_CLASSES.items():
        if isinstance(env, getattr(sys.modules.get(module), name, ())):
            return api
    return None


def pettingzoo_creator(env_id: str) -> Callable[..., Any] | None:
    """Return what builds the env with this id, or None if the id is not one of PettingZoo's.

    The parallel form is taken if there is one, since it needs fewer steps.
    """
    namespace, slash, _ = env_id.partition("/")
    if env_id in gym.registry or ":" in env_id:
        return None
    if package := slash and _PACKAGES.get(namespace):
        if not importlib.util.find_spec(package):
            raise missing_extra(f"`{env_id}`", "multiagent")
        importlib.import_module(package)
    if (pettingzoo := sys.modules.get("pettingzoo")) is None:
        return None
    registries = {api: getattr(pettingzoo, f"{api}_registry", {}) for api in ("parallel", "aec")}
    for api, registry in registries.items():
        if env_id in registry:
            return functools.partial(_make, api, registry[env_id])
    if package:
        raise InputError(f"There is no env `{env_id}`.{suggestion(env_id, registries['aec'])}")
    return None


def _make(api: Any, spec: Any, /, **env_config: Any) -> Any:
    import pettingzoo
    from pettingzoo.env_registry.exceptions import FailedToImport

    try:
        return pettingzoo.make(api, spec, **env_config)
    except FailedToImport as error:
        raise ImportError(error.__cause__ or error) from None
