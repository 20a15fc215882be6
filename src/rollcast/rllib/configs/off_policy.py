"""The `AlgorithmConfig`s of off-policy algorithms."""

import dataclasses
from typing import Any, Self, cast

from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.utils.from_config import NotProvided

from rollcast.rllib.configs.base import DatasetConfig, SamplingConfig
from rollcast.rllib.files import rllib_model
from rollcast.rllib.files.off_policy import READING_ONLY, with_critics
from rollcast.settings import spellings

_IN_THE_ENV = ("input", "sampler")  # where evaluation always plays


class _ReplayConfig(DatasetConfig[Any]):
    @classmethod
    def overrides(cls, **settings: Any) -> dict[str, Any]:
        """Return a value for `evaluation_config`, which checks the keys."""
        return settings

    def rl_module(self, *, model_config: Any = NotProvided, **others: Any) -> Self:
        """As in RLlib, the MLP of a `DefaultModelConfig` is also that of any critics."""
        if not isinstance(model_config, DefaultModelConfig):
            return self._set(model=model_config, **others)
        given, defaults = dataclasses.asdict(model_config), dataclasses.asdict(DefaultModelConfig())
        model = rllib_model.from_default_model_config(given, defaults)
        model["fcnet_activation"] = model_config.fcnet_activation
        return self._set(**with_critics(model, self.algorithm.settings_class), **others)

    @property
    def total_train_batch_size(self) -> int:
        return int(self.settings().rows_per_update)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_guarded" in self.__dict__ and name in READING_ONLY:
            self._keep_in("execution_values", name, value)
        elif name == "evaluation_config" and isinstance(value, dict):
            super().__setattr__(name, {k: v for k, v in value.items() if (k, v) != _IN_THE_ENV})
        else:
            super().__setattr__(name, value)


class OffPolicyConfig(_ReplayConfig, SamplingConfig):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        """What depends on the number of envs is None until it is set, or the algorithm built."""
        super().__init__(*arguments, **options)
        for key in cast(Any, self.algorithm.settings_class).defaults_for(1):
            setattr(self, key, None)
        self.replay_buffer_config: dict[str, Any] = self.replay_buffer_config | {"capacity": None}

    def __setattr__(self, name: str, value: Any) -> None:
        if not (
            "_guarded" in self.__dict__ and name in spellings.INPUT_KEYS and value == "sampler"
        ):
            super().__setattr__(name, value)


class OfflineConfig(_ReplayConfig):
    pass
