"""Builds an env from its settings. An `EnvRecipe` can be pickled, to do so in any process."""

import copy
import functools
import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from rollcast.envs import atari, changed_classes, families, signatures, sources, watchdog
from rollcast.envs.apis import MultiAgentEnvError, multi_agent_api, pettingzoo_creator
from rollcast.envs.batched.simulations import Simulations, simulations_class
from rollcast.envs.info_metrics import InfoReducer, ReducedInfo
from rollcast.envs.mujoco_warnings import quiet_model_compiler
from rollcast.envs.simulators import conventions, orders
from rollcast.envs.sources import Creator, EnvContext
from rollcast.envs.tensor.env import TensorEnv
from rollcast.envs.wrappers import Env, FrameSkip, NoopReset, RenderedObservation, TaskSwitch
from rollcast.errors import InputError, notices
from rollcast.settings import arguments, redaction, references
from rollcast.settings.sections import EnvironmentSettings, Wrapper
from rollcast.storage import trees

__all__ = ["Creator", "Env", "EnvContext", "EnvRecipe"]


class EnvRecipe:
    num_workers = 0
    """The number of remote env runners, for the env's context."""
    worker_index = 0
    """The `worker_index` of envs that belong to no env runner."""
    info_columns: tuple[str, ...] = ()
    """The keys of `info` whose values every step must give, for a rollout's columns."""
    batch = orders.Batch()
    _expected_changes: Sequence[str] = ()

    def __init__(self, settings: EnvironmentSettings, creator: Creator | None = None) -> None:
        self.settings = settings
        env = settings.env
        if not (isinstance(env, str) or callable(env)):
            raise sources.not_an_env(env)
        self.name = env if isinstance(env, str) else references.name_of(env)
        # A registration made in this process travels with the recipe: workers do not have it.
        is_registered = isinstance(env, str) and env in gym.registry and not families.is_known(env)
        self._source = creator or (sources.registered(env) if is_registered else env)
        if isinstance(self._source, str):
            self._source = pettingzoo_creator(self._source) or self._source
        self._found: dict[str, bool] = {}  # what kind of env it makes. Copies share it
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
            env: Env = TaskSwitch(
                lambda task: self.of_task(task).make(worker_index, vector_index, render_mode),
                settings.task_names,
            )
            if self.is_simulator():
                raise orders.needs_separate_envs("`tasks`", self.name)
            return env
        if settings.render_observations:
            if render_mode == "human":
                raise InputError("The policy observes this env's pictures, so use --video.")
            render_mode = "rgb_array"
        env = self.construct(worker_index, vector_index, render_mode)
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
        return self.around(env)

    def around(self, env: Env) -> Env:
        """Put what the settings ask for around one env."""
        settings = self.settings
        if settings.noop_max and not settings.is_atari:
            env = NoopReset(env, settings.noop_max)
        reducer = InfoReducer(settings.info_reductions, self.name, self.info_columns)
        if (repeats := settings.frame_skip or 1) > 1 and not settings.is_atari:
            env = FrameSkip(env, repeats, reducer.add_frame if reducer.names else None)
        if settings.render_observations:
            env = RenderedObservation(env, self.name)
        if settings.max_episode_steps:
            env = gym.wrappers.TimeLimit(env, settings.max_episode_steps)
        if not self.is_simulator():  # which has them around all its envs
            env = self.inside_wrappers(env)
        return ReducedInfo(env, reducer) if reducer.names else env

    @watchdog.watched
    def make_multi_agent(
        self, worker_index: int | None = None, vector_index: int = 0, render_mode: str | None = None
    ) -> Any:
        """Build one of RLlib's or PettingZoo's multi-agent envs, inside its `wrappers`."""
        return self.inside_wrappers(self.construct(worker_index, vector_index, render_mode))

    def inside_wrappers(self, env: Any) -> Any:
        return functools.reduce(self._wrap, self.settings.wrappers, env)

    @watchdog.watched
    def construct(
        self,
        worker_index: int | None = None,
        vector_index: int = 0,
        render_mode: str | None = None,
        device: Any = "cpu",
    ) -> Any:
        """Return what the user's class or function makes, with nothing around it.

        Of a simulator, return a view of its first env, which can be reset but not stepped.
        """
        watchdog.start()
        if render_mode == "rgb_array":
            _use_dummy_sdl_drivers()
        self._check_has_changes()
        if self.is_simulator() and (first := self._first_env_of_simulator(render_mode)) is not None:
            return first
        source = spec = self.source()
        factory, is_tensor_env = self.factory(), self.is_tensor_env()
        config = self.env_config() | ({"render_mode": render_mode} if render_mode else {})
        gets = signatures.names if is_tensor_env else signatures.requires
        if factory and gets(factory, "device"):
            config = {"device": device} | config
        if isinstance(spec, EnvSpec) and is_tensor_env:
            source, config = factory, spec.kwargs | config  # `gym.make` takes only its own envs
        env = self.call(source, config, worker_index, vector_index)
        is_simulator = conventions.is_simulator(env)
        self._found.update(tensor=isinstance(env, TensorEnv), simulator=is_simulator)
        if is_simulator:
            orders.found_sources.append(spec)
            return self._first_env_of_simulator(render_mode, env)
        if isinstance(env, TensorEnv) and isinstance(spec, EnvSpec):
            env.max_episode_steps = spec.max_episode_steps or env.max_episode_steps
        return env

    def _first_env_of_simulator(self, render_mode: str | None, built: Any = None) -> Env | None:
        from rollcast.envs.simulators import building  # only simulators need torch

        if built is not None:
            building.adopt(self, render_mode, built)
        first = building.first_env(self, render_mode)
        self._found["simulator"] = first is not None
        if first is not None:
            orders.check_settings(self.settings, self.name)
        return first

    def source(self) -> Any:
        return sources.resolve(self._source, self.settings.python_path)

    def factory(self) -> Any:
        """Return the class or function behind the env, or None if its signature tells nothing."""
        source = self.source()
        if not isinstance(source, EnvSpec):
            return None if isinstance(source, Creator) else source
        single, vector = source.entry_point, source.vector_entry_point
        if vector and (single is None or source in orders.found_sources):
            return sources.load(vector, self.name)
        return (
            None if vector or self.is_known_to_have_one_agent() else sources.load(single, self.name)
        )

    def env_config(self) -> dict[str, Any]:
        """Return the settings' `env_config` as the env gets it."""
        return arguments.for_call(self.settings.env_config, "env_config")

    def registration(self) -> dict[str, Any] | None:
        """Return what the env's id stands for in this process, or None if it is no Gymnasium id."""
        if not isinstance(spec := self.source(), EnvSpec):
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
        source = self.source()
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
        source = self.source()
        if self.settings.wrappers or not isinstance(source, EnvSpec) or source.additional_wrappers:
            return True
        is_own = str(source.entry_point).startswith("rollcast.envs.")
        return not (is_own or self._is_as_released(source))

    def is_tensor_env(self) -> bool:
        """Of a function, this is known once it has been called."""
        if "tensor" in self._found:
            return self._found["tensor"]
        return isinstance(factory := self.factory(), type) and issubclass(factory, TensorEnv)

    def is_simulator(self) -> bool:
        """Whether it makes a batched simulator. It is certain once `make` has been called."""
        if "simulator" in self._found:
            return self._found["simulator"]
        source, factory = self.source(), self.factory()
        is_vector_id = isinstance(source, EnvSpec) and source.entry_point is None
        says_so = is_vector_id or (factory and conventions.may_make_simulator(factory))
        return bool(says_so or source in orders.found_sources) and not self.is_tensor_env()

    def is_known_to_have_one_agent(self) -> bool:
        source = self.source()
        own = ("gymnasium.envs.", "rollcast.envs.", "ale_py.")
        return isinstance(source, EnvSpec) and str(source.entry_point).startswith(own)

    def time_limit(self) -> int | None:
        """Return the time limit, the largest of all tasks, or None if there is none."""
        if self.settings.tasks:
            limits = [self.of_task(i).time_limit() for i in range(len(self.settings.tasks))]
            return None if None in limits else max(filter(None, limits))
        limit = self.settings.max_episode_steps
        return limit or getattr(self.source(), "max_episode_steps", None)

    def why_not_native(self) -> str | None:
        """Return why the env's own `vector_entry_point` cannot be used, or None if it can."""
        source = self.source()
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
        source, settings = self.source(), self.settings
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
            return atari.make_vector_env(self.source(), self.settings, num_envs, threads)  # type: ignore[no-any-return]
        limit = self.settings.max_episode_steps
        kwargs = {**self.env_config(), **({"max_episode_steps": limit} if limit else {})}
        return gym.make_vec(self.source(), num_envs, "vector_entry_point", **kwargs)

    def with_settings(self, settings: EnvironmentSettings) -> "EnvRecipe":
        """Return a copy with other settings, which must name the same env."""
        recipe = copy.copy(self)
        recipe.settings = settings
        return recipe

    def with_info_columns(self, names: Sequence[str]) -> "EnvRecipe":
        recipe = copy.copy(self)
        recipe.info_columns = tuple(names)
        return recipe

    def with_batch(self, batch: orders.Batch) -> "EnvRecipe":
        recipe = copy.copy(self)
        recipe.batch = batch
        return recipe

    def of_task(self, index: int) -> "EnvRecipe":
        return self.with_settings(self.settings.of_task(index))

    def call(
        self,
        source: Any,
        values: dict[str, Any],
        worker_index: int | None = None,
        vector_index: int = 0,
    ) -> Any:
        """Call an id, a class or a function with its `env_config`, in the way that it takes it."""
        worker = self.worker_index if worker_index is None else worker_index
        config = EnvContext(values, worker, vector_index, self.num_workers)
        if config.get("render_mode") == "rgb_array":
            families.choose_renderer()
        try:
            if self.settings.is_atari:
                return atari.SingleAtariEnv(source, self.settings, config.get("render_mode"))
            if isinstance(source, EnvSpec):
                kwargs = {"disable_env_checker": True, **config}
                if self.settings.max_episode_steps:  # `make` adds it outside the frame skip
                    kwargs["max_episode_steps"] = -1
                sources.renew(source.entry_point)
                with quiet_model_compiler(source):
                    return gym.make(source, **kwargs)
            if isinstance(source, Creator):
                return source.create(config)
            if signatures.takes_whole_config(source, config):
                return source(config)
            if "render_mode" in config and not signatures.takes(source, "render_mode"):
                raise self._unknown_key_error("render_mode")
            signatures.check_arguments(
                f"`{self.name}` cannot take this `env_config`", source, **config
            )
            return source(**config)
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            raise sources.missing_dependency(self.name, error) from None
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
        wrapper_class, is_batched = name, self.is_simulator()
        if isinstance(name, str) and references.split(name)[0]:
            wrapper_class = references.load(name, self.settings.python_path)
        elif isinstance(name, str):
            module = "gymnasium.wrappers.vector" if is_batched else "gymnasium.wrappers"
            wrapper_class = references.attribute(importlib.import_module(module), name, module)
        if not callable(wrapper_class):
            raise InputError(f"The wrapper `{name}` is not a class or a function.")
        problem = f"The wrapper `{name}` cannot take these `kwargs`"
        kwargs = arguments.for_call(wrapper.kwargs, "wrappers.kwargs")
        signatures.check_arguments(problem, wrapper_class, env, **kwargs)
        if is_batched:
            return conventions.wrapped(env, functools.partial(wrapper_class, **kwargs), name)
        wrapped = wrapper_class(env, **kwargs)
        if multi_agent_api(env):
            if not multi_agent_api(wrapped):
                raise InputError(f"The wrapper `{name}` did not return a multi-agent env.")
        elif not isinstance(wrapped, gym.Env):
            raise InputError(f"The wrapper `{name}` did not return a gymnasium.Env.")
        return wrapped


def _use_dummy_sdl_drivers() -> None:
    """Keep pygame from printing errors about a missing screen or sound card."""
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
