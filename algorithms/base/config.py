"""`AlgorithmConfig`s that take only the keys in their algorithm's settings class."""

import copy
import dataclasses
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

import gymnasium as gym
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.utils import force_list
from ray.rllib.utils.from_config import NotProvided
from ray.tune.result import STDERR_FILE, STDOUT_FILE, TRIAL_INFO

from rollcast.algorithms.base import callbacks
from rollcast.algorithms.base.env_runner import ColumnEnvRunner
from rollcast.algorithms.base.learner import RollcastLearner
from rollcast.preprocessing import spaces
from rollcast.settings import spellings
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.base import UnknownSettings

if TYPE_CHECKING:
    from rollcast.algorithms.base.algorithm import RollcastAlgorithm

# Keys whose attribute has another name.
_ATTRIBUTES = {"lambda": "lambda_", "framework": "framework_str", "callbacks": "callbacks_class"}
_KEYS = {attribute: key for key, attribute in _ATTRIBUTES.items()}
# These defaults of RLlib's `DefaultModelConfig` differ from Rollcast's, so they are passed on.
_RLLIB_DEFAULTS_TO_KEEP = ("fcnet_hiddens", "vf_share_layers", "free_log_std")
_ADDED_BY_TUNE = (TRIAL_INFO, STDOUT_FILE, STDERR_FILE)
SettingsT = TypeVar("SettingsT", bound=AlgorithmSettings)


class RollcastConfig(AlgorithmConfig, Generic[SettingsT]):
    """Each setting is an attribute. An unknown name is refused at once; values are checked when
    the algorithm is built, since until then they may be Tune search spaces."""

    def __init__(self, algo_class: type["RollcastAlgorithm[SettingsT]"]) -> None:
        super().__init__(algo_class)
        self.log_sys_usage = self.restart_failed_env_runners = False
        schema, unset = algo_class.settings_class, dict.fromkeys(self._aliases)
        for key, value in (schema.fixed | unset | schema.defaults()).items():
            setattr(self, _ATTRIBUTES.get(key, key), value)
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
        for key, value in (dict.fromkeys(self._aliases) | settings.as_dict()).items():
            setattr(config, key, value)
        return config

    def unseeded(self) -> Self:
        """Return a copy with no seed, since RLlib's constructors would seed torch globally."""
        config = copy.copy(self)
        config.__dict__["seed"] = None
        return config

    def __setattr__(self, name: str, value: Any) -> None:
        name = _ATTRIBUTES.get(name, name)
        if "_guarded" in self.__dict__ and not self._is_allowed(name, value):
            if name.startswith("callbacks_on_"):
                raise callbacks.refuse(name.removeprefix("callbacks_"))
            raise UnknownSettings([name.lstrip("_")], self.algorithm.settings_class.names())
        super().__setattr__(name, value)
        for alias in self._aliases if "_guarded" in self.__dict__ else ():
            if self.algorithm.settings_class.own_spelling(alias) == name:  # the last spelling wins
                super().__setattr__(alias, None)

    def _is_allowed(self, name: str, value: object) -> bool:
        key, schema = _KEYS.get(name, name), self.algorithm.settings_class
        if key in schema.fixed:
            spellings.check_fixed(key, value, schema.fixed)
            return True
        internal = ("_is_frozen", "_train_batch_size_per_learner", "algo_class")
        known = (*schema.names(), *self._aliases, *internal)
        return key in known or name in callbacks.CONFIG_KEYS

    def _set(self, **settings: Any) -> Self:
        for key, value in settings.items():
            if value is NotProvided:
                continue
            if key in self.algorithm.settings_class.merged_keys:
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

    def rl_module(self, *, model_config: Any = NotProvided, **others: Any) -> Self:
        """`model_config` is another way to give `model`."""
        return self._set(model=model_config, **others)

    @property
    def model_config(self) -> dict[str, Any]:
        return dict(self.settings().as_dict()["model"])

    def get_default_learner_class(self) -> type[RollcastLearner]:
        return RollcastLearner

    def validate(self) -> None:
        self.settings()
        for callback_class in force_list(self.callbacks_class):
            callbacks.check(callback_class)

    def update_from_dict(self, config_dict: dict[str, Any]) -> Self:
        return self._set(**{k: v for k, v in config_dict.items() if k not in _ADDED_BY_TUNE})

    def to_dict(self) -> dict[str, Any]:
        """Return only the keys that can be set, since Tune sends this with every result."""
        hooks = {_KEYS.get(name, name): getattr(self, name) for name in callbacks.CONFIG_KEYS}
        return copy.deepcopy(self._values()) | {k: v for k, v in hooks.items() if v is not None}

    def _values(self) -> dict[str, Any]:
        names = self.algorithm.settings_class.names()
        aliases = [alias for alias in self._aliases if self._given(alias) is not None]
        return {key: self._given(key) for key in names + aliases}

    def _given(self, key: str) -> Any:
        # RLlib's property of this name works out a value if there is none.
        hidden = {"train_batch_size_per_learner": "_train_batch_size_per_learner"}
        return getattr(self, (_ATTRIBUTES | hidden).get(key, key))

    def get_state(self) -> dict[str, Any]:
        return {"algo_class": self.algorithm, **self.to_dict()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Any:
        return state["algo_class"].get_default_config().update_from_dict(state)


class SamplingConfig(RollcastConfig[Any]):
    """The config of an algorithm that trains an actor-critic in an env."""

    def __init__(self, algo_class: type["RollcastAlgorithm[Any]"]) -> None:
        super().__init__(algo_class)
        self.__dict__["env_runner_cls"] = ColumnEnvRunner

    def rl_module(self, *, model_config: Any = NotProvided, **others: Any) -> Self:
        if isinstance(model_config, DefaultModelConfig):
            stock = dataclasses.asdict(DefaultModelConfig())
            model_config = {
                key: value
                for key, value in dataclasses.asdict(model_config).items()
                if value != stock[key] or key in _RLLIB_DEFAULTS_TO_KEEP
            }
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
