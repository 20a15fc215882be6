"""`AlgorithmConfig`s that take only the keys in their algorithm's settings class."""

import copy
import dataclasses
import functools
import pkgutil
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

import gymnasium as gym
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.utils import force_list
from ray.rllib.utils.from_config import NotProvided
from ray.tune.result import STDERR_FILE, STDOUT_FILE, TRIAL_INFO

from rollcast.errors import InputError, notices
from rollcast.preprocessing import spaces
from rollcast.rllib import callbacks
from rollcast.rllib.files import rllib_model
from rollcast.rllib.learner import RollcastLearner
from rollcast.rllib.runners import ColumnEnvRunner
from rollcast.settings import arguments, references, rllib_keys, spellings
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.base import UnknownSettings

if TYPE_CHECKING:
    from rollcast.rllib.algorithm import RollcastAlgorithm

# Keys whose attribute has another name.
_ATTRIBUTES = {"lambda": "lambda_", "framework": "framework_str", "callbacks": "callbacks_class"}
_KEYS = {attribute: key for key, attribute in _ATTRIBUTES.items()}
_INTERNAL = ("_is_frozen", "_is_atari", "_train_batch_size_per_learner", "algo_class")
# RLlib's keys that mean nothing here while they have this value.
_WITHOUT_EFFECT = {
    "_validate_config": True,
    "num_aggregator_actors_per_learner": 0,
    "count_steps_by": "env_steps",
}
# Given a name such as "PPO", Tune runs RLlib's algorithm, which would ignore Rollcast's settings.
# It fails to import this instead, and its error quotes it.
_NOT_BY_NAME = {"callbacks_class": "rollcast: give Tune the algorithm's class, and not its name"}
_EXECUTION_ONLY = {*rllib_keys.EXECUTION_ONLY, "clip_actions", "checkpoint_trainable_policies_only"}
_ADDED_BY_TUNE = (TRIAL_INFO, STDOUT_FILE, STDERR_FILE)
SettingsT = TypeVar("SettingsT", bound=AlgorithmSettings)


class RollcastConfig(AlgorithmConfig, Generic[SettingsT]):
    """Each setting is an attribute. An unknown name is refused at once; values are checked when
    the algorithm is built, since until then they may be Tune search spaces."""

    rllib_values: dict[str, Any]
    """The keys that the settings pass on to one of RLlib's own algorithms."""
    execution_values: dict[str, Any]
    """The keys that only steer RLlib's own workers, such as `log_level`."""
    python_path: list[str]
    callback_references: list[str]
    """The `callbacks` that were given by name, which unlike classes are saved with the settings."""

    def __init__(self, algo_class: type["RollcastAlgorithm[SettingsT]"]) -> None:
        super().__init__(algo_class)
        self.log_sys_usage = self.restart_failed_env_runners = False
        schema, unset = algo_class.settings_class, dict.fromkeys(self._aliases)
        for key, value in (schema.fixed | unset | schema.defaults()).items():
            if key != "callbacks":
                setattr(self, _ATTRIBUTES.get(key, key), value)
        self.rllib_values, self.execution_values, self.callback_references = {}, {}, []
        self.__dict__["_guarded"] = True

    @property
    def algorithm(self) -> type["RollcastAlgorithm[SettingsT]"]:
        assert self.algo_class is not None
        return self.algo_class

    @property
    def _aliases(self) -> list[str]:
        return [alias for alias in self.algorithm.settings_class.aliases if alias not in _KEYS]

    def settings(self) -> SettingsT:
        schema = self.algorithm.settings_class
        values, defaults = self._values(), schema.defaults()
        for alias in self._aliases:
            own_key = schema.own_spelling(alias)
            if alias in values and values[own_key] == defaults[own_key]:
                del values[own_key]
        return cast(SettingsT, schema.parse(values))

    def with_settings(self, settings: SettingsT) -> Self:
        """Return a copy that has these settings and keeps this config's callbacks."""
        config = self.copy(copy_frozen=False)
        values = arguments.with_python_values(settings.as_dict())  # for callbacks to see
        for key, value in (dict.fromkeys(self._aliases) | values).items():
            if key != "callbacks" or value:
                setattr(config, key, value)
        return config

    def callback_classes(self) -> list[Any]:
        named = [references.load(each, self.python_path) for each in self.callback_references]
        return [*force_list(self.callbacks_class), *named]

    def for_evaluation(self) -> Self:
        """Return a copy that describes the evaluation env, as RLlib's `evaluation_config` does."""
        config = self.copy(copy_frozen=False)
        config.__dict__.update(self.settings().evaluation_env().as_dict(), in_evaluation=True)
        return config

    def unseeded(self) -> Self:
        """Return a copy with no seed, since RLlib's constructors would seed torch globally."""
        config = copy.copy(self)
        config.__dict__["seed"] = None
        return config

    def __setattr__(self, name: str, value: Any) -> None:
        if "_guarded" not in self.__dict__ or name in (*_INTERNAL, *callbacks.CONFIG_KEYS):
            super().__setattr__(_ATTRIBUTES.get(name, name), value)
            return
        key, schema = self._own_name(_KEYS.get(name, name)), self.algorithm.settings_class
        if self._set_as_in_files(key, value):
            return
        if key == "callbacks":
            cast(Any, self).callbacks(value)
        elif key in (*schema.names(), *self._aliases):
            super().__setattr__(_ATTRIBUTES.get(key, key), value)
            for alias in self._aliases:
                if schema.own_spelling(alias) == key:  # the last spelling wins
                    super().__setattr__(alias, None)
        elif schema.accepts(key):
            self._keep_in("rllib_values", key, value)
        elif key in schema.fixed:
            spellings.check_fixed(key, value, schema.fixed)
        elif key in _EXECUTION_ONLY:
            self._keep_in("execution_values", key, value)
        elif key.startswith("callbacks_on_"):
            raise callbacks.refuse(key.removeprefix("callbacks_"))
        elif key == "num_gpus" and value:
            raise InputError("`num_gpus` is of RLlib's old API stack. Set `num_gpus_per_learner`.")
        elif key == "num_gpus":
            if self._given("num_gpus_per_learner") == "auto":
                super().__setattr__("num_gpus_per_learner", 0.0)
        elif (key, value) not in _WITHOUT_EFFECT.items():
            raise UnknownSettings([key.lstrip("_")], schema.known_keys())

    def _set_as_in_files(self, key: str, value: Any) -> bool:
        """Set one of RLlib's keys that the settings lack as a file would, if a file can have it."""
        schema, name = self.algorithm.settings_class, self.algorithm.description.rllib_translation
        group = schema.group_at(key) if isinstance(value, dict) else None
        if group:
            # A module of the user's own reads whatever keys it likes.
            is_known = all(map(group.accepts, value)) or "rl_module_spec" in self.rllib_values
        else:
            is_known = schema.accepts(key) or key in (*self._aliases, *_EXECUTION_ONLY)
        if is_known or not name:
            return False
        translation = pkgutil.resolve_name(name)()
        own = translation.respelled(key, value)
        if key in own and (not group or own[key].keys() == value.keys()):
            return False
        if translation.dropped:
            _tell_of_ignored_keys(*translation.dropped)
        self._set(**own)
        return True

    def _own_name(self, key: str) -> str:
        """Return the present name of a key that RLlib has renamed, or keeps under `_key`."""
        schema = self.algorithm.settings_class
        names = (key, key.lstrip("_"), rllib_keys.RENAMED.get(key, key))
        return next((n for n in names if schema.accepts(n) or n in schema.fixed), key)

    def _keep_in(self, group: str, key: str, value: Any) -> None:
        super().__setattr__(group, {**getattr(self, group), key: value})
        for attribute in self.__dict__.keys() & {key, f"_{key}"}:  # so that it can be read back
            self.__dict__[attribute] = value

    @functools.wraps(AlgorithmConfig.callbacks, assigned=())  # for its signature
    def callbacks(self, callbacks_class: Any = NotProvided, **functions: Any) -> Self:
        """Also takes `hooks.py:MyCallbacks` in place of a class."""
        if callbacks_class is not NotProvided:
            given = force_list(callbacks_class)
            named = [each for each in given if isinstance(each, str)]
            super().__setattr__("callback_references", named)
            if named or not given:
                callbacks_class = [each for each in given if each not in named] or None
        return super().callbacks(callbacks_class, **functions)

    def _set(self, **settings: Any) -> Self:
        # As in RLlib, a schedule takes the place of its constant.
        for key, value in sorted(
            settings.items(), key=lambda item: item[0] in rllib_keys.SCHEDULES
        ):
            if value is NotProvided:
                continue
            if key in self.algorithm.settings_class.merged_keys:
                if self._set_as_in_files(key, value):  # first, or the old value would hide it
                    continue
                old = getattr(self, key)
                if all(isinstance(d, dict) and "grid_search" not in d for d in (old, value)):
                    value = old | value
            setattr(self, key, value)
        return self

    def environment(self, env: Any = NotProvided, **settings: Any) -> Self:
        return self._set(env=env, **settings)

    # RLlib's own versions drop unknown and outdated keys without a word.
    training = env_runners = learners = resources = _set
    evaluation = reporting = debugging = offline_data = fault_tolerance = _set
    checkpointing: Any = _set

    def rl_module(self, *, model_config: Any = NotProvided, **others: Any) -> Self:
        """`model_config` is another way to give `model`."""
        return self._set(**others, model=model_config)

    @property
    def model_config(self) -> dict[str, Any]:
        return dict(self.settings().as_dict()["model"])

    def get_default_learner_class(self) -> type[RollcastLearner]:
        return RollcastLearner

    def validate(self) -> None:
        if self.settings().runs_on_rllib:
            return
        for callback_class in self.callback_classes():
            callbacks.check(callback_class)
        if self.execution_values:
            _tell_of_ignored_keys(*self.execution_values)

    def build_algo(self, *args: Any, **kwargs: Any) -> Any:
        references.expect_edits()
        if not (settings := self.settings()).runs_on_rllib:
            settings.check_can_compile()
        return super().build_algo(*args, **kwargs)

    def update_from_dict(self, config_dict: dict[str, Any]) -> Self:
        given = {k: v for k, v in config_dict.items() if k not in _ADDED_BY_TUNE}
        return self._set(**{k: v for k, v in given.items() if (k, v) not in _NOT_BY_NAME.items()})

    def to_dict(self) -> dict[str, Any]:
        """Return only the keys that can be set, since Tune sends this with every result."""
        hooks = {_KEYS.get(name, name): getattr(self, name) for name in callbacks.CONFIG_KEYS}
        if self.callback_references:
            hooks["callbacks"] = [*force_list(self.callbacks_class), *self.callback_references]
        given = {key: value for key, value in hooks.items() if value is not None}
        return copy.deepcopy(self._values() | self.execution_values) | given | _NOT_BY_NAME

    def _values(self) -> dict[str, Any]:
        names = self.algorithm.settings_class.names()
        aliases = [alias for alias in self._aliases if self._given(alias) is not None]
        values = {key: self._given(key) for key in names + aliases}
        return values | self.rllib_defaults() | self.rllib_values

    def rllib_defaults(self) -> dict[str, Any]:
        """Return the module and the learner that a subclass of the config names."""
        found = {}
        for key in ("rl_module_spec", "learner_class"):
            method = f"get_default_{key}"
            if getattr(type(self), method) is not getattr(RollcastConfig, method):
                if not self.algorithm.settings_class.accepts(key):
                    raise InputError(f"{self.algorithm.__name__} would never call `{method}`.")
                found[key] = getattr(self, method)()
        return found

    def _given(self, key: str) -> Any:
        # RLlib's property of this name works out a value if there is none.
        hidden = {"train_batch_size_per_learner": "_train_batch_size_per_learner"}
        hidden["callbacks"] = "callback_references"
        return getattr(self, (_ATTRIBUTES | hidden).get(key, key))

    def get_state(self) -> dict[str, Any]:
        return {"algo_class": self.algorithm, **self.to_dict()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Any:
        return state["algo_class"].get_default_config().update_from_dict(state)


@functools.cache
def _tell_of_ignored_keys(*keys: str) -> None:
    listed = ", ".join(f"`{key}`" for key in keys)
    notices.warning("Left out, as they have no effect here: %s.", listed)


class SamplingConfig(RollcastConfig[Any]):
    """The config of an algorithm that trains an actor-critic in an env."""

    def __init__(self, algo_class: type["RollcastAlgorithm[Any]"]) -> None:
        super().__init__(algo_class)
        self.__dict__["env_runner_cls"] = ColumnEnvRunner

    def rl_module(self, *, model_config: Any = NotProvided, **others: Any) -> Self:
        if isinstance(model_config, DefaultModelConfig):
            both = map(dataclasses.asdict, (model_config, DefaultModelConfig()))
            model_config = rllib_model.from_default_model_config(*both)
        return super().rl_module(model_config=model_config, **others)

    @property
    def total_train_batch_size(self) -> int:
        settings = self.settings()
        return int(settings.train_batch_size_per_learner * max(settings.num_learners, 1))

    def get_rollout_fragment_length(self, worker_index: int = 0) -> int:
        return int(self.settings().steps_per_env)


class DatasetConfig(RollcastConfig[SettingsT]):
    """The config of an algorithm that reads a dataset. It accepts `input_`, and `gym.Space`s."""

    def __setattr__(self, name: str, value: Any) -> None:
        if "_guarded" in self.__dict__ and name in spellings.INPUT_KEYS:
            self._set(input_config=spellings.with_one_input({name: value}).get("input_config", {}))
        else:
            is_space = isinstance(value, gym.Space)  # described, so that a checkpoint can hold it
            super().__setattr__(name, spaces.describe(value) if is_space else value)
