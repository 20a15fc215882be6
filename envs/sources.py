"""Finds what the setting `env` names: a Gymnasium id, a class or a function."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import (
    EnvSpec,
    find_highest_version,
    get_env_id,
    load_env_creator,
    parse_env_id,
)

from rollcast.envs import families
from rollcast.envs.apis import pettingzoo_creator
from rollcast.envs.wrappers import Env
from rollcast.errors import InputError, missing_extra, suggestion
from rollcast.settings import references, source_files


class EnvContext(dict[str, Any]):
    """`env_config` as an RLlib env expects it: a dict that also says where the env runs."""

    def __init__(
        self, config: dict[str, Any], worker_index: int, vector_index: int, num_workers: int
    ) -> None:
        super().__init__(config)
        self.worker_index, self.vector_index = worker_index, vector_index
        self.num_workers = num_workers


@dataclasses.dataclass(frozen=True)
class Creator:
    """A function that takes the whole `env_config`, as those of `tune.register_env` do."""

    create: Callable[[EnvContext], Env]


def resolve(source: Any, python_path: Sequence[str]) -> Any:
    """Return an `EnvSpec`, a `Creator` or something to call."""
    if isinstance(source, str):
        source = _look_up(source, python_path)
    if isinstance(source, ModuleType):  # PettingZoo has a module for each env
        source = getattr(source, "parallel_env", None) or getattr(source, "env", source)
    if not (isinstance(source, EnvSpec | Creator) or callable(source)):
        raise not_an_env(source)
    return source


def _look_up(name: str, python_path: Sequence[str]) -> Any:
    if families.is_known(name):
        families.register(name)
    source, member = references.split(name)
    if not source or ("/" in name and ":" not in name):
        return pettingzoo_creator(name) or registered(name)
    if name.endswith(".py"):
        raise InputError(f"Name the env in the file too, like `{name}:MyEnv`.")
    module = references.import_source(source, python_path)
    if not hasattr(module, member) and not member.replace(".", "").isidentifier():
        # Gymnasium's `module:Env-v0`: the import registers it.
        return pettingzoo_creator(member) or registered(member)
    return references.attribute(module, member, source)


def registered(env_id: str) -> EnvSpec:
    spec = gym.registry.get(env_id)
    # Gymnasium keeps some retired ids, with an entry point that only raises an error.
    if spec and getattr(spec.entry_point, "__name__", "") != "_raise_mujoco_py_error":
        return spec
    try:
        namespace, name, version = parse_env_id(env_id)
    except gym.error.Error:
        namespace, name, version = None, env_id, None
    latest = find_highest_version(namespace, name)
    if namespace and all(known.namespace != namespace for known in gym.registry.values()):
        raise InputError(
            f"There is no env `{env_id}`: nothing has registered `{namespace}`. To import the "
            f"package that does, write `package:{env_id}`."
        )
    if latest is None:
        raise InputError(f"There is no env `{env_id}`.{suggestion(env_id, gym.registry)}")
    newest = get_env_id(namespace, name, latest)
    if version is not None and version < latest:
        raise InputError(f"The env `{env_id}` is retired. Its successor is `{newest}`.")
    raise InputError(f"There is no env `{env_id}`. Did you mean `{newest}`?")


def renew(entry_point: Any) -> None:
    """Import a user's module again, if it has been edited."""
    module = str(entry_point).partition(":")[0]
    if source_files.is_users(module, getattr(sys.modules.get(module), "__file__", "")):
        references.import_source(module)


def load(entry_point: Any, name: str) -> Any:
    renew(entry_point)
    try:
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise missing_dependency(name, error) from None


def not_an_env(value: object) -> InputError:
    return InputError(f"`env` should be a Gymnasium id, a class or a function, not {value!r}.")


def missing_dependency(name: str, error: Exception) -> InputError:
    if "mujoco" in str(error).lower():
        return missing_extra(f"`{name}`", "mujoco")
    return InputError(f"`{name}` needs a package that is not installed: {error}")
