"""The settings of the algorithm that trains a dynamics model alone."""

import math
from typing import Any, ClassVar, Self

from pydantic import model_validator

from rollcast.algorithms.dynamics.model_settings import DynamicsModelSettings, DynamicsSettings
from rollcast.errors import InputError
from rollcast.settings import schedules, sections, spellings
from rollcast.settings.algorithm import AlgorithmSettings, Clock, KeyPaths
from rollcast.settings.base import PositiveInt, Settings
from rollcast.settings.sampling import SamplingSettings

_HELD_OUT_FRACTION = 0.1
_ONLY_IN_AN_ENV = (
    "acting_policy",
    "action_mask_source",
    "evaluation_duration",
    "evaluation_config",
)


class DynamicsSourceSettings(Settings):
    acting_policy: str | None = None
    """In an env: a saved actor-critic that samples the actions. By default, they are random."""
    allow_code: bool = False
    """Import the `custom_encoder` that it names."""
    policy_id: str | None = None
    """From a dataset of several policies: whose episodes to learn from."""
    prediction_steps: PositiveInt = 10
    """The k of `k_step_mse`."""


class ForwardDynamicsSettings(
    AlgorithmSettings,
    DynamicsSettings,
    DynamicsSourceSettings,
    sections.RunnerSettings,
    sections.ObservationSettings,
    sections.OfflineDataSettings,
    sections.EnvironmentSettings,
):
    clock: ClassVar[Clock] = "env_steps"
    aliases: ClassVar[spellings.Aliases] = {
        "train_batch_size": spellings.ON_POLICY_ALIASES["train_batch_size"]
    }
    own_sections: ClassVar[dict[str, list[str]]] = {
        "source": DynamicsSourceSettings.names(),
        **DynamicsModelSettings.own_sections,
    }
    checked_on_build: ClassVar[tuple[str, ...]] = ("window_length",)
    merged_keys: ClassVar[tuple[str, ...]] = (*AlgorithmSettings.merged_keys, "input_config")
    policy_keys: ClassVar[KeyPaths] = (("acting_policy",), ("encoder", "path"))
    consent_keys: ClassVar[KeyPaths] = (("allow_code",), ("encoder", "allow_code"))

    train_batch_size_per_learner: PositiveInt = 2048
    """New steps per learner and iteration, from the envs or from the dataset."""

    @classmethod
    def respell(cls, values: dict[str, Any]) -> dict[str, Any]:
        return super().respell(spellings.with_one_input(values))

    @property
    def reads_data(self) -> bool:
        return bool(self.input_config.paths)

    @model_validator(mode="after")
    def _options_fit_the_source(self) -> Self:
        unused = dict.fromkeys(
            ("evaluation_interval", "info_metrics", "bf16"), "on ForwardDynamics"
        )
        if self.reads_data:
            names = [*sections.RunnerSettings.names(), *_ONLY_IN_AN_ENV]
            unused |= dict.fromkeys(names, "with a dataset")
        else:
            names = [*sections.OfflineDataSettings.names(), "policy_id"]
            unused |= dict.fromkeys(names, "without a dataset")
        if self.env is None:
            names = [name for name in sections.EnvironmentSettings.names() if name != "python_path"]
            unused |= dict.fromkeys(names, "without an `env`")
        if self.acting_policy or (self.encoder and self.encoder.path):
            unused |= dict.fromkeys(("grayscale", "resize"), "beside a saved policy's own")
        if self.acting_policy:
            unused["action_mask_source"] = "beside a saved policy's own"
        else:
            unused["allow_code"] = "without `acting_policy`"
        for name, cause in unused.items():
            if not self.is_default(name):
                raise ValueError(f"`{name}` has no effect {cause}.")
        if self.held_out_fraction == 0:
            raise ValueError("`held_out_fraction: 0` would leave nothing to measure errors on.")
        envs = max(self.num_learners, 1) if self.reads_data else self.sampling().num_envs
        self.check_buffer(envs, self.num_learners)
        return self

    def sampling(self) -> SamplingSettings:
        """The settings for the env runners, and for reading observations as those do."""
        groups = (
            sections.EnvironmentSettings,
            sections.ObservationSettings,
            sections.RunnerSettings,
        )
        names = [name for group in groups for name in group.names()] + ["seed"]
        names += [] if self.reads_data else ["num_learners", "train_batch_size_per_learner"]
        own = {name: getattr(self, name) for name in names}
        return SamplingSettings.parse(own | {"clip_rewards": False})

    @property
    def iteration_length(self) -> int:
        if self.reads_data:
            return self.train_batch_size_per_learner * max(self.num_learners, 1)
        return self.sampling().iteration_length

    @property
    def updates_per_iteration(self) -> int:
        return self.max_epochs * math.ceil(self.windows_per_epoch / self.windows_per_update)

    @property
    def updates_to_repay_compiling(self) -> float:
        return 30_000

    def resolved(self, run_length: int | None = None) -> Self:
        if self.env is None and not self.reads_data:
            raise InputError("ForwardDynamics needs a dataset in `data`, or an `env` to act in.")
        changes = schedules.with_lengths(self, run_length)
        if self.reads_data and self.held_out_fraction is None:
            changes["held_out_fraction"] = _HELD_OUT_FRACTION
        return super().resolved().model_copy(update=changes)
