"""Builds an env from its settings. An `EnvRecipe` can be pickled, to do so in any process."""

import copy
import dataclasses
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from rollcast.envs import atari, changed_classes, families, watchdog
from rollcast.envs.apis import MultiAgentEnvError, multi_agent_api, pettingzoo_creator
from rollcast.envs.batched.simulations import Simulations, simulations_class
from rollcast.envs.info_metrics import InfoReducer, ReducedInfo
from rollcast.envs.mujoco_warnings import quiet_model_compiler
from rollcast.envs.tensor.env import TensorEnv
from rollcast.envs.wrappers import Env, FrameSkip, NoopReset, RenderedObservation, TaskSwitch
from rollcast.errors import InputError, missing_extra, notices, suggestion
from rollcast.settings import arguments, redaction, references, source_files
from rollcast.settings.sections import EnvironmentSettings, Wrapper
from rollcast.storage import trees

__all__ = ["Creator", "Env", "EnvRecipe"]
_CONFIG_PARAMETERS = {"config", "env_config", "cfg", "ctx", "env_ctx", "context", "env_context"}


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


class EnvRecipe:
    num_workers = 0
    """The number of remote env runners, for the env's context."""
    worker_index = 0
    """The `worker_index` of envs that belong to no env runner."""
    info_columns: tuple[str, ...] = ()
    """The keys of `info` whose values every step must give, for a rollout's columns."""
    _expected_changes: Sequence[str] = ()

    def __init__(self, settings: EnvironmentSettings, creator: Creator | None = None) -> None:
        self.settings = settings
        env = settings.env
        if not (isinstance(env, str) or callable(env)):
            raise _not_an_env(env)
        self.name = env if isinstance(env, str) else references.name_of(env)
        # A registration made in this process travels with the recipe: workers do not have it.
        is_registered = isinstance(env, str) and env in gym.registry and not families.is_known(env)
        self._source = creator or (registered(env) if is_registered else env)
        if isinstance(self._source, str):
            self._source = pettingzoo_creator(self._source) or self._source
        # The processes that get this recipe must have any changes to Gymnasium's class too.
        expected = changed_classes.EXPECTED.get(self.name)
        self._expected_changes = (expected or self._class_changes()) if is_registered else []

    @watchdog.watched
    def make(
        self, worker_index: int | None = None, vector_index: int = 0, render_mode: str | None = None
    ) -> Env:
        """Build one env. Innermost first: no-ops, frame skip, rendering, time limit, `wrappers`."""
        settings = self.settings
        if settings.tasks:
            return TaskSwitch(
                lambda task: self.of_task(task).make(worker_index, vector_index, render_mode),
                settings.task_names,
            )
        if settings.render_observations:
            if render_mode == "human":
                raise InputError("The policy observes this env's pictures, so use --video.")
            render_mode = "rgb_array"
        env: Env = self.construct(worker_index, vector_index, render_mode)
        if isinstance(env, TensorEnv):
            from rollcast.envs.tensor.pure import single_env

            env = single_env(env, self)
        if multi_agent_api(env):
            env.close()
            raise MultiAgentEnvError(f"`{self.name}` has several agents, and this needs one.")
        if not isinstance(env, gym.Env):
            raise InputError(f"`{self.name}` made a {type(env).__name__}, not a gymnasium.Env.")
        for space in ("observation_space", "action_space"):
            if not isinstance(getattr(env, space, None), gym.Space):
                raise InputError(f"`{self.name}` has no Gymnasium `{space}`.")
        if settings.noop_max and not settings.is_atari:
            env = NoopReset(env, settings.noop_max)
        reducer = InfoReducer(settings.info_reductions, self.name, self.info_columns)
        if (repeats := settings.frame_skip or 1) > 1 and not settings.is_atari:
            env = FrameSkip(env, repeats, reducer.add_frame if reducer.names else None)
        if settings.render_observations:
            env = RenderedObservation(env, self.name)
        if settings.max_episode_steps:
            env = gym.wrappers.TimeLimit(env, settings.max_episode_steps)
        for wrapper in settings.wrappers:
            env = self._wrap(env, wrapper)
        return ReducedInfo(env, reducer) if reducer.names else env

    @watchdog.watched
    def make_multi_agent(
        self, worker_index: int | None = None, vector_index: int = 0, render_mode: str | None = None
    ) -> Any:
        """Build one of RLlib's or PettingZoo's multi-agent envs, inside its `wrappers`."""
        env = self.construct(worker_index, vector_index, render_mode)
        for wrapper in self.settings.wrappers:
            env = self._wrap(env, wrapper)
        return env

    @watchdog.watched
    def construct(
        self,
        worker_index: int | None = None,
        vector_index: int = 0,
        render_mode: str | None = None,
        device: Any = "cpu",
    ) -> Any:
        """Return what the user's class or function makes, with nothing around it."""
        watchdog.start()
        if render_mode == "rgb_array":
            _use_dummy_sdl_drivers()
        config = self.env_config() | ({"render_mode": render_mode} if render_mode else {})
        if self.is_tensor_env() and "device" in _signature(self._resolve()).parameters:
            config["device"] = device
        worker = self.worker_index if worker_index is None else worker_index
        context = EnvContext(config, worker, vector_index, self.num_workers)
        self._check_has_changes()
        return self._construct(self._resolve(), context)

    def env_config(self) -> dict[str, Any]:
        """Return the settings' `env_config` as the env gets it."""
        return arguments.for_call(self.settings.env_config, "env_config")

    def registration(self) -> dict[str, Any] | None:
        """Return what the env's id stands for in this process, or None if it is no Gymnasium id."""
        if not isinstance(spec := self._resolve(), EnvSpec):
            return None
        creator = spec.entry_point
        named = references.name_of(creator) if callable(creator) else str(creator)
        return {
            "entry_point": Path(named).name,  # a file is the same in another folder
            "kwargs": trees.split(redaction.redacted({"kwargs": spec.kwargs}))[0]["kwargs"],
            "max_episode_steps": spec.max_episode_steps,
            "wrappers": [wrapper.entry_point for wrapper in spec.additional_wrappers],
            "changes": self._class_changes(),
        }

    def compare_registration(self, saved: dict[str, Any], owner: object) -> None:
        """Tell if the id stands for another env than in the `saved` registration."""
        now = self.registration() or {}
        if key := next((key for key in saved if saved[key] != now.get(key)), None):
            notices.warning(
                "%s was trained on another `%s`: its `%s` was %s, and here it is %s.",
                *(owner, self.name, key, saved[key], now.get(key)),
            )

    def _check_has_changes(self) -> None:
        changes = self._expected_changes
        if missing := changes and sorted(set(changes) - set(self._class_changes())):
            raise InputError(
                f"The calling process has changed `{missing[0]}`, and the process that steps "
                f"`{self.name}` has not. Make the change in a module, and name the env "
                f"`that_module:{self.name}`."
            )

    def _class_changes(self) -> list[str]:
        source = self._resolve()
        return changed_classes.changes_to(source) if isinstance(source, EnvSpec) else []

    def among_runners(self, num_env_runners: int, runs_beside_them: bool = False) -> "EnvRecipe":
        """Return a copy whose envs know how many remote runners there are.

        Envs that are open beside the runners' own get a `worker_index` that no runner has, since
        simulators often choose their port by it. A local runner has 0, and remote ones 1 and up.
        """
        recipe = copy.copy(self)
        recipe.num_workers = num_env_runners
        recipe.worker_index = 1 if runs_beside_them and not num_env_runners else 0
        return recipe

    def may_use_global_generators(self) -> bool:
        """Gymnasium's and Rollcast's own envs never draw from `random` or `np.random`."""
        source = self._resolve()
        if self.settings.wrappers or not isinstance(source, EnvSpec) or source.additional_wrappers:
            return True
        is_own = str(source.entry_point).startswith("rollcast.envs.")
        return not (is_own or self._is_as_released(source))

    def is_tensor_env(self) -> bool:
        return isinstance(source := self._resolve(), type) and issubclass(source, TensorEnv)

    def is_known_to_have_one_agent(self) -> bool:
        source = self._resolve()
        own = ("gymnasium.envs.", "rollcast.envs.", "ale_py.")
        return isinstance(source, EnvSpec) and str(source.entry_point).startswith(own)

    def time_limit(self) -> int | None:
        """Return the time limit, the largest of all tasks, or None if there is none."""
        if self.settings.tasks:
            limits = [self.of_task(i).time_limit() for i in range(len(self.settings.tasks))]
            return None if None in limits else max(filter(None, limits))
        limit = self.settings.max_episode_steps
        return limit or getattr(self._resolve(), "max_episode_steps", None)

    def why_not_native(self) -> str | None:
        """Return why the env's own `vector_entry_point` cannot be used, or None if it can."""
        source = self._resolve()
        if not isinstance(source, EnvSpec) or source.vector_entry_point is None:
            return f"`{self.name}` has no native vector env"
        is_gymnasiums = str(source.vector_entry_point).startswith("gymnasium.")
        if is_gymnasiums and not self._is_as_released(source):
            return f"`{self.name}` has been changed, and its native vector env has not"
        outside = ["wrappers", "render_observations", "tasks", "info_metrics"]
        outside += ["max_episode_steps"] if self.settings.is_atari else ["noop_max"]
        used = [name for name in outside if getattr(self.settings, name)]
        if (self.settings.frame_skip or 1) > 1 and not self.settings.is_atari:
            used.append("frame_skip")
        if source.additional_wrappers:
            used.append("additional_wrappers")
        return f"`{used[0]}` cannot be put inside a native vector env" if used else None

    def batched_form(self) -> type[Simulations] | None:
        """Return Rollcast's batched form of the env, if nothing changes it or reads its `info`."""
        source, settings = self._resolve(), self.settings
        changes: list[object] = [settings.env_config, settings.wrappers, settings.tasks]
        changes += [settings.info_metrics, settings.noop_max, settings.render_observations]
        changes += [(settings.frame_skip or 1) > 1, self.info_columns]
        if any(changes) or not (isinstance(source, EnvSpec) and self._is_as_released(source)):
            return None
        return simulations_class(source)

    def _is_as_released(self, spec: EnvSpec) -> bool:
        return str(spec.entry_point).startswith("gymnasium.") and not self._class_changes()

    @watchdog.watched
    def make_native(self, num_envs: int, threads: int = 1) -> gym.vector.VectorEnv[Any, Any, Any]:
        watchdog.start()
        if self.settings.is_atari:
            return atari.make_vector_env(self._resolve(), self.settings, num_envs, threads)  # type: ignore[no-any-return]
        limit = self.settings.max_episode_steps
        kwargs = {**self.env_config(), **({"max_episode_steps": limit} if limit else {})}
        return gym.make_vec(self._resolve(), num_envs, "vector_entry_point", **kwargs)

    def with_settings(self, settings: EnvironmentSettings) -> "EnvRecipe":
        """Return a copy with other settings, which must name the same env."""
        recipe = copy.copy(self)
        recipe.settings = settings
        return recipe

    def with_info_columns(self, names: Sequence[str]) -> "EnvRecipe":
        recipe = copy.copy(self)
        recipe.info_columns = tuple(names)
        return recipe

    def of_task(self, index: int) -> "EnvRecipe":
        return self.with_settings(self.settings.of_task(index))

    def _resolve(self) -> Any:
        source = self._source
        if isinstance(source, str):
            source = self._look_up(source)
        if isinstance(source, ModuleType):  # PettingZoo has a module for each env
            source = getattr(source, "parallel_env", None) or getattr(source, "env", source)
        if not (isinstance(source, EnvSpec | Creator) or callable(source)):
            raise _not_an_env(source)
        return source

    def _look_up(self, name: str) -> Any:
        if families.is_known(name):
            families.register(name)
        source, member = references.split(name)
        if not source or ("/" in name and ":" not in name):
            return pettingzoo_creator(name) or registered(name)
        if name.endswith(".py"):
            raise InputError(f"Name the env in the file too, like `{name}:MyEnv`.")
        module = references.import_source(source, self.settings.python_path)
        if not hasattr(module, member) and not member.replace(".", "").isidentifier():
            # Gymnasium's `module:Env-v0`: the import registers it.
            return pettingzoo_creator(member) or registered(member)
        return references.attribute(module, member, source)

    def _construct(self, source: Any, config: EnvContext) -> Any:
        if config.get("render_mode") == "rgb_array":
            families.choose_renderer()
        try:
            if self.settings.is_atari:
                return atari.SingleAtariEnv(source, self.settings, config.get("render_mode"))
            if isinstance(source, EnvSpec):
                kwargs = {"disable_env_checker": True, **config}
                if self.settings.max_episode_steps:  # `make` adds it outside the frame skip
                    kwargs["max_episode_steps"] = -1
                module = str(source.entry_point).partition(":")[0]
                if source_files.is_users(module, getattr(sys.modules.get(module), "__file__", "")):
                    references.import_source(module)  # which renews it after an edit
                with quiet_model_compiler(source):
                    return gym.make(source, **kwargs)
            if isinstance(source, Creator):
                return source.create(config)
            if _takes_whole_config(source, config):
                return source(config)
            if "render_mode" in config and not _takes(source, "render_mode"):
                raise self._unknown_key_error("render_mode")
            _check_arguments(f"`{self.name}` cannot take this `env_config`", source, **config)
            return source(**config)
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            raise _missing_dependency(self.name, error) from None
        except TypeError as error:
            for key in config:
                if f"unexpected keyword argument {key!r}" in str(error):
                    raise self._unknown_key_error(key) from None
            raise

    def _unknown_key_error(self, key: str) -> InputError:
        if key == "render_mode":
            return InputError(f"`{self.name}` cannot be drawn: it takes no `render_mode`.")
        return InputError(f"`{self.name}` takes no `env_config.{key}`.")

    def _wrap(self, env: Any, wrapper: Wrapper) -> Any:
        name = wrapper.name
        wrapper_class = name
        if isinstance(name, str) and references.split(name)[0]:
            wrapper_class = references.load(name, self.settings.python_path)
        elif isinstance(name, str):
            wrapper_class = references.attribute(gym.wrappers, name, "gymnasium.wrappers")
        if not callable(wrapper_class):
            raise InputError(f"The wrapper `{name}` is not a class or a function.")
        problem = f"The wrapper `{name}` cannot take these `kwargs`"
        kwargs = arguments.for_call(wrapper.kwargs, "wrappers.kwargs")
        _check_arguments(problem, wrapper_class, env, **kwargs)
        wrapped = wrapper_class(env, **kwargs)
        if multi_agent_api(env):
            if not multi_agent_api(wrapped):
                raise InputError(f"The wrapper `{name}` did not return a multi-agent env.")
        elif not isinstance(wrapped, gym.Env):
            raise InputError(f"The wrapper `{name}` did not return a gymnasium.Env.")
        return wrapped


def _not_an_env(value: object) -> InputError:
    return InputError(f"`env` should be a Gymnasium id, a class or a function, not {value!r}.")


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


def _missing_dependency(name: str, error: Exception) -> InputError:
    if "mujoco" in str(error).lower():
        return missing_extra(f"`{name}`", "mujoco")
    return InputError(f"`{name}` needs a package that is not installed: {error}")


def _signature(call: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(call)
    except ValueError:  # compiled code may not tell
        return inspect.signature(lambda *args, **kwargs: None)


def _takes(call: Callable[..., Any], keyword: str) -> bool:
    parameters = _signature(call).parameters.values()
    return any(each.name == keyword or each.kind is each.VAR_KEYWORD for each in parameters)


def _takes_whole_config(factory: Callable[..., Any], config: EnvContext) -> bool:
    """Tell RLlib's `Env(config)` from Gymnasium's `Env(**config)`."""
    first = next(iter(_signature(factory).parameters.values()), None)
    if first is None or first.kind not in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD):
        return False
    is_named_so = first.name in _CONFIG_PARAMETERS or first.name.startswith("_")
    return is_named_so and first.name not in config


def _check_arguments(problem: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    signature = _signature(call)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        unknown = next((key for key in kwargs if key not in signature.parameters), "")
        hint = suggestion(unknown, signature.parameters)
        raise InputError(f"{problem}: {error}.{hint}") from None


def _use_dummy_sdl_drivers() -> None:
    """Keep pygame from printing errors about a missing screen or sound card."""
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
