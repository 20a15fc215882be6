"""An `AlgorithmConfig` that takes only what has an effect. The schema is in `rollcast.settings`."""

import copy
import dataclasses
from typing import TYPE_CHECKING, Any, Self

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.utils import force_list
from ray.rllib.utils.from_config import NotProvided
from ray.tune.result import STDERR_FILE, STDOUT_FILE, TRIAL_INFO

from rollcast.algorithms.common import callbacks
from rollcast.algorithms.common.learner import OnPolicyLearner
from rollcast.algorithms.common.runner import ColumnEnvRunner
from rollcast.settings import spellings
from rollcast.settings.base import UnknownSetting
from rollcast.settings.on_policy import OnPolicySettings
from rollcast.settings.sections import ModelSettings

if TYPE_CHECKING:
    from rollcast.algorithms.common.algorithm import OnPolicyAlgorithm

# Keys whose attribute has another name.
_ATTRIBUTES = {"lambda": "lambda_", "framework": "framework_str", "callbacks": "callbacks_class"}
_KEYS = {attribute: key for key, attribute in _ATTRIBUTES.items()}
_ALIASES = [alias for alias in spellings.ALIASES if alias not in _KEYS]
_ADDED_BY_TUNE = (TRIAL_INFO, STDOUT_FILE, STDERR_FILE)


class OnPolicyConfig(AlgorithmConfig):
    """Each setting is an attribute. An unknown name is refused at once; values are checked when
    the algorithm is built, since until then they may be Tune search spaces."""

    def __init__(self, algo_class: type["OnPolicyAlgorithm"]) -> None:
        super().__init__(algo_class)
        self.env_runner_cls: Any = ColumnEnvRunner
        self.log_sys_usage = self.restart_failed_env_runners = False
        unset = dict.fromkeys(_ALIASES)
        for key, value in (spellings.FIXED | unset | algo_class.settings_class.defaults()).items():
            setattr(self, _ATTRIBUTES.get(key, key), value)
        self.__dict__["_guarded"] = True

    @property
    def algorithm(self) -> type["OnPolicyAlgorithm"]:
        assert self.algo_class is not None
        return self.algo_class

    def settings(self) -> OnPolicySettings:
        """The validated settings."""
        schema = self.algorithm.settings_class
        values, defaults = self._values(), schema.defaults()
        for alias in _ALIASES:
            own_key = spellings.ALIASES[alias][0]
            if alias in values and values[own_key] == defaults[own_key]:
                del values[own_key]
        return schema.parse(values)

    def with_settings(self, settings: OnPolicySettings) -> Self:
        """A copy with these settings, and the callbacks of this one."""
        config = self.copy(copy_frozen=False)
        for key, value in (dict.fromkeys(_ALIASES) | settings.as_dict()).items():
            setattr(config, key, value)
        return config

    def unseeded(self) -> Self:
        """For RLlib's constructors, which on seeing a seed change torch's global switches."""
        config = copy.copy(self)
        config.__dict__["seed"] = None
        return config

    def __setattr__(self, name: str, value: Any) -> None:
        name = _ATTRIBUTES.get(name, name)
        if "_guarded" in self.__dict__ and not self._is_allowed(name, value):
            if name.startswith("callbacks_on_"):
                raise callbacks.refuse(name.removeprefix("callbacks_"))
            raise UnknownSetting(name.lstrip("_"), self.algorithm.settings_class.names())
        super().__setattr__(name, value)
        for alias in _ALIASES:
            if spellings.own_spelling(alias) == name:  # the later of two spellings holds
                super().__setattr__(alias, None)

    def _is_allowed(self, name: str, value: object) -> bool:
        key = _KEYS.get(name, name)
        if key in spellings.FIXED:
            spellings.check_fixed(key, value)
            return True
        internal = ("_is_frozen", "_train_batch_size_per_learner", "algo_class")
        known = (*self.algorithm.settings_class.names(), *_ALIASES, *internal)
        return key in known or name in callbacks.CONFIG_KEYS

    def _set(self, **settings: Any) -> Self:
        for key, value in settings.items():
            if value is NotProvided:
                continue
            if key in ("env_config", "model", "evaluation_config"):  # RLlib merges these too
                both = (getattr(self, key), value)
                if all(isinstance(each, dict) and "grid_search" not in each for each in both):
                    value = both[0] | both[1]
            setattr(self, key, value)
        return self

    def environment(self, env: Any = NotProvided, **settings: Any) -> Self:
        return self._set(env=env, **settings)

    # RLlib's own versions drop unknown and outdated keys without a word.
    training = env_runners = learners = resources = _set
    evaluation = reporting = debugging = _set

    def rl_module(self, *, model_config: Any = NotProvided, **others: Any) -> Self:
        """`model_config` is another way to give `model`."""
        if isinstance(model_config, DefaultModelConfig):
            stock = dataclasses.asdict(DefaultModelConfig())
            model_config = {
                key: value
                for key, value in dataclasses.asdict(model_config).items()
                if value != stock[key] or key in ModelSettings.names()
            }
        return self._set(model=model_config, **others)

    @property
    def model_config(self) -> dict[str, Any]:
        return self.settings().model.as_dict()

    @property
    def total_train_batch_size(self) -> int:
        settings = self.settings()
        return settings.train_batch_size_per_learner * max(settings.num_learners, 1)

    def get_default_learner_class(self) -> type[OnPolicyLearner]:
        return OnPolicyLearner

    def get_rollout_fragment_length(self, worker_index: int = 0) -> int:
        return self.settings().steps_per_env

    def validate(self) -> None:
        self.settings()
        for callback_class in force_list(self.callbacks_class):
            callbacks.check(callback_class)

    def update_from_dict(self, config_dict: dict[str, Any]) -> Self:
        return self._set(**{k: v for k, v in config_dict.items() if k not in _ADDED_BY_TUNE})

    def to_dict(self) -> dict[str, Any]:
        """Only what can be set. Tune sends this with every result."""
        hooks = {_KEYS.get(name, name): getattr(self, name) for name in callbacks.CONFIG_KEYS}
        return copy.deepcopy(self._values()) | {k: v for k, v in hooks.items() if v is not None}

    def _values(self) -> dict[str, Any]:
        names = self.algorithm.settings_class.names()
        aliases = [alias for alias in _ALIASES if getattr(self, alias) is not None]
        return {key: getattr(self, _ATTRIBUTES.get(key, key)) for key in names + aliases}

    def get_state(self) -> dict[str, Any]:
        return {"algo_class": self.algorithm, **self.to_dict()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Any:
        return state["algo_class"].get_default_config().update_from_dict(state)
