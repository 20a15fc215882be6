"""The settings of a dynamics model, trained alone (ForwardDynamics) or as a policy's curiosity."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from rollcast.errors import InputError
from rollcast.settings import schedules, sections, spellings
from rollcast.settings.algorithm import AlgorithmSettings, Clock, KeyPaths
from rollcast.settings.base import Count, Items, NonNegative, Positive, PositiveInt, Settings
from rollcast.settings.model import Filters
from rollcast.settings.sampling import SamplingSettings
from rollcast.settings.schedules import Schedule

AtLeastTwo = Annotated[Count, Field(ge=2)]
_HELD_OUT_FRACTION = 0.1
_ONLY_IN_AN_ENV = (
    "acting_policy",
    "action_mask_source",
    "evaluation_duration",
    "evaluation_config",
)


class FrozenEncoder(Settings):
    path: str | None = None
    """A saved actor-critic, whose trunk is used without its memory. Without it: random features."""
    allow_code: bool = False
    """Import the `custom_encoder` that the saved policy names."""
    features: PositiveInt = 128
    """Random features: how many there are of the vector, and of each image and graph."""
    conv_filters: Filters | None = None
    """Random features: the convolutions. By default PPO's own, or the Nature CNN's."""

    @classmethod
    def from_short_form(cls, value: object) -> object:
        return {} if value == "random" else {"path": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _options_are_of_one_kind(self) -> Self:
        for name in ("features", "conv_filters") if self.path else ("allow_code",):
            if not self.is_default(name):
                raise ValueError(f"`{name}` has no effect with{'' if self.path else 'out'} `path`.")
        return self


class DynamicsNetworkSettings(Settings):
    fcnet_hiddens: Annotated[Items[PositiveInt], Field(min_length=1)] = Field(
        default_factory=lambda: [128]
    )
    """The widths of the layers before the GRU, and again of those after it."""
    cell_size: PositiveInt = 64
    """The width of the GRU's hidden state."""
    obs_scale: Literal["learned"] | Positive = "learned"
    """The scale of the next observation's Gaussian: `learned`, or so many standard deviations."""
    reward_components: PositiveInt = 3
    """Gaussians in the reward's mixture."""


class DynamicsModelSettings(Settings):
    own_sections: ClassVar[dict[str, list[str]]] = {"model": ["model", "encoder"]}

    model: DynamicsNetworkSettings = Field(default_factory=DynamicsNetworkSettings)
    """The dynamics model."""
    encoder: Annotated[FrozenEncoder | None, BeforeValidator(FrozenEncoder.from_short_form)] = None
    """`random`, or a saved policy's path. By default none, and `random` for images and graphs."""


class DynamicsSettings(DynamicsModelSettings):
    obs_loss_coef: NonNegative = 1.0
    """The weight of the next observation's negative log-likelihood."""
    action_loss_coef: NonNegative = 1.0
    """That of the next action's."""
    reward_loss_coef: NonNegative = 1.0
    """That of the reward's."""
    buffer_size: AtLeastTwo = 32_768
    """Steps that each learner keeps, shared evenly among its envs."""
    window_length: AtLeastTwo = 8
    """Consecutive steps in a window. All but the last are inputs."""
    minimum_dataset_size: AtLeastTwo = 128
    """Training waits until the learners hold this many steps,"""
    minimum_new_data_count: Count = 0
    """and until this many have come since it last ran."""
    max_epochs: PositiveInt = 4
    """It then draws windows this many times."""
    windows_per_epoch: PositiveInt = 512
    """The most windows that each learner draws for an epoch, none twice."""
    windows_per_update: PositiveInt = 64
    """Windows per learner in one optimiser step."""
    lr: Schedule = 1e-3
    """Adam's learning rate for the model. Takes a schedule."""
    grad_clip: Positive | None = 10.0
    """The largest global norm of the model's gradient."""

    @model_validator(mode="after")
    def _something_is_learned(self) -> Self:
        if not (self.obs_loss_coef or self.action_loss_coef or self.reward_loss_coef):
            raise ValueError("Every `_loss_coef` is 0, so nothing would be learned.")
        if self.windows_per_update > self.windows_per_epoch:
            raise ValueError(
                f"`windows_per_update` ({self.windows_per_update}) is larger than "
                f"`windows_per_epoch` ({self.windows_per_epoch})."
            )
        return self

    def check_window(self, longest: int | None, source: str) -> None:
        """An episode's last observation is a step of a window too."""
        if longest and self.window_length > longest + 1:
            raise InputError(
                f"`window_length` ({self.window_length}) is longer than every episode: {source} "
                f"{longest} steps."
            )

    def check_buffer(self, envs: int, learners: int) -> None:
        """Each env has an equal part of its learner's buffer."""
        learners = max(learners, 1)
        fewest, more = divmod(envs, learners)
        lanes = [fewest + (rank < more) for rank in range(learners)]
        if self.window_length > (each := self.buffer_size // lanes[0]):
            shared = f", which leaves {each} for each of {lanes[0]} envs" if lanes[0] > 1 else ""
            raise ValueError(
                f"`window_length` ({self.window_length}) is longer than the buffer: `buffer_size` "
                f"is {self.buffer_size}{shared}."
            )
        if self.minimum_dataset_size > (held := sum(self.buffer_size // n * n for n in lanes)):
            raise ValueError(
                f"`minimum_dataset_size` ({self.minimum_dataset_size}) would never be reached: "
                f"`buffer_size` lets the learners hold {held} steps."
            )


class _Rewarding(Settings):
    weight: Schedule
    """The weight of the intrinsic reward, whose deviation in a batch is 1. Takes a schedule."""
    env_reward_weight: Schedule = 1.0
    """The weight of the env's reward, after its normalisation. Takes a schedule."""


class CuriositySettings(DynamicsSettings, _Rewarding):
    @model_validator(mode="after")
    def _observations_are_learned(self) -> Self:
        if not self.obs_loss_coef:
            raise ValueError("With `obs_loss_coef: 0`, the model's surprise would mean nothing.")
        if self.weight == self.env_reward_weight == 0:
            raise ValueError("`weight` and `env_reward_weight` are both 0, which leaves no reward.")
        return self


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
