"""The settings of a dynamics model, trained alone (ForwardDynamics) or as a policy's curiosity."""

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
_ENV_ONLY = ("acting_policy", "action_mask_source", "evaluation_duration", "evaluation_config")


class FrozenEncoder(Settings):
    path: str | None = None
    """A saved actor-critic whose trunk, without its memory, is the encoder. By default, random."""
    allow_code: bool = False
    """Import the `custom_encoder` that the saved policy names."""
    features: PositiveInt = 128
    """The number of random features for the vector, and for each image and each graph."""
    conv_filters: Filters | None = None
    """The convolutions of a random encoder. By default the policy's, or else the Nature CNN's."""

    @classmethod
    def from_short_form(cls, value: object) -> object:
        if value == "random":
            return {}
        return {"path": value} if isinstance(value, str) else value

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
    """The scale of the next observation's Gaussian: `learned`, or fixed in standard deviations."""
    reward_components: PositiveInt = 3
    """The number of Gaussians in the mixture that predicts the reward."""


class DynamicsModelSettings(Settings):
    own_sections: ClassVar[dict[str, list[str]]] = {"model": ["model", "encoder"]}

    model: DynamicsNetworkSettings = Field(default_factory=DynamicsNetworkSettings)
    """The settings of the dynamics model's network."""
    encoder: Annotated[FrozenEncoder | None, BeforeValidator(FrozenEncoder.from_short_form)] = None
    """A frozen encoder of observations: `random`, or a saved policy's path. By default there is
    none, unless there are images or graphs, which get `random`."""


class DynamicsSettings(DynamicsModelSettings):
    obs_loss_coef: NonNegative = 1.0
    """The weight of the next observation's negative log-likelihood."""
    action_loss_coef: NonNegative = 1.0
    """The weight of the next action's negative log-likelihood."""
    reward_loss_coef: NonNegative = 1.0
    """The weight of the reward's negative log-likelihood."""
    buffer_size: AtLeastTwo = 32_768
    """The number of steps in each learner's replay buffer, shared evenly among its envs."""
    window_length: AtLeastTwo = 8
    """The length of the sequences (windows) to train on. All steps but the last are inputs."""
    minimum_dataset_size: AtLeastTwo = 128
    """The model is not trained until the learners' buffers hold this many steps in all."""
    minimum_new_data_count: Count = 0
    """The model is not trained again until this many new steps have been added."""
    max_epochs: PositiveInt = 4
    """The number of epochs each time that the model is trained. Each samples new windows."""
    windows_per_epoch: PositiveInt = 512
    """The most windows that each learner samples for an epoch, without replacement."""
    windows_per_update: PositiveInt = 64
    """The minibatch size: windows per learner in one optimiser step."""
    lr: Schedule = 1e-3
    """Adam's learning rate for the model. Takes a schedule."""
    grad_clip: Positive | None = 10.0
    """Clip the model's gradient to this global norm."""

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
        """Refuse a window longer than the `longest` episode, counting its final observation."""
        if longest and self.window_length > longest + 1:
            raise InputError(
                f"`window_length` ({self.window_length}) is longer than every episode: {source} "
                f"{longest} steps."
            )

    def check_buffer(self, envs: int, learners: int) -> None:
        """Refuse a buffer that is too small. Each env gets an equal part of its learner's."""
        learners = max(learners, 1)
        fewest, more = divmod(envs, learners)
        counts = [fewest + (rank < more) for rank in range(learners)]
        if self.window_length > (each := self.buffer_size // counts[0]):
            shared = f", which leaves {each} for each of {counts[0]} envs" if counts[0] > 1 else ""
            raise ValueError(
                f"`window_length` ({self.window_length}) is longer than the buffer: `buffer_size` "
                f"is {self.buffer_size}{shared}."
            )
        if self.minimum_dataset_size > (held := sum(self.buffer_size // n * n for n in counts)):
            raise ValueError(
                f"`minimum_dataset_size` ({self.minimum_dataset_size}) would never be reached: "
                f"`buffer_size` lets the learners hold {held} steps."
            )


class _RewardWeights(Settings):
    weight: Schedule
    """The weight of the intrinsic reward, which is standardised per batch. Takes a schedule."""
    env_reward_weight: Schedule = 1.0
    """The weight of the env's reward, after its normalisation. Takes a schedule."""


class CuriositySettings(DynamicsSettings, _RewardWeights):
    @model_validator(mode="after")
    def _observations_are_learned(self) -> Self:
        if not self.obs_loss_coef:
            raise ValueError("With `obs_loss_coef: 0`, the model's surprise would mean nothing.")
        if self.weight == self.env_reward_weight == 0:
            raise ValueError("`weight` and `env_reward_weight` are both 0, which leaves no reward.")
        return self


class DynamicsSourceSettings(Settings):
    acting_policy: str | None = None
    """A saved actor-critic that samples the actions in the env. By default, they are random."""
    allow_code: bool = False
    """Import the `custom_encoder` that `acting_policy` names."""
    policy_id: str | None = None
    """The policy whose episodes to learn from, if the dataset holds several."""
    prediction_steps: PositiveInt = 10
    """How many steps ahead the model predicts for the metric `k_step_mse`."""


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
    def resolve_aliases(cls, values: dict[str, Any]) -> dict[str, Any]:
        return super().resolve_aliases(spellings.with_one_input(values))

    @property
    def reads_data(self) -> bool:
        return bool(self.input_config.paths)

    @model_validator(mode="after")
    def _options_fit_the_source(self) -> Self:
        names = ["evaluation_interval", "info_metrics", "bf16"]
        unused = dict.fromkeys(names, "on ForwardDynamics")
        if self.reads_data:
            names = [*sections.RunnerSettings.names(), *_ENV_ONLY]
            unused |= dict.fromkeys(names, "with a dataset")
            if not self.num_gpus_per_env_runner:  # as true as the default, and stored runs have it
                del unused["num_gpus_per_env_runner"]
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
        """Return the settings for the env runners. Their preprocessing applies to a dataset too."""
        names = [*sections.EnvironmentSettings.names(), *sections.ObservationSettings.names()]
        names += [*sections.RunnerSettings.names(), "seed"]
        names += ["num_cpus_per_learner", "num_cpus_for_main_process", "use_free_cores"]
        if not self.reads_data:
            names += ["num_learners", "train_batch_size_per_learner"]
        values = {name: getattr(self, name) for name in names}
        return SamplingSettings.parse(values | {"clip_rewards": False}).with_gpus(self.gpus)

    @property
    def iteration_length(self) -> int:
        if self.reads_data:
            return self.train_batch_size_per_learner * max(self.num_learners, 1)
        return self.sampling().iteration_length

    @property
    def updates_to_repay_compiling(self) -> float:
        return 30_000

    @property
    def may_freeze_weights(self) -> bool:
        return True  # those of its encoder, and of the acting policy

    def batch_size(self) -> tuple[str, int, int]:
        key, steps, _ = super().batch_size()
        return key, steps, self.window_length - 1  # the buffer may hold only one window

    @property
    def rows_per_update(self) -> int:
        return self.windows_per_update * (self.window_length - 1)

    def resolved(self, run_length: int | None = None) -> Self:
        if self.env is None and not self.reads_data:
            raise InputError("ForwardDynamics needs a dataset in `data`, or an `env` to act in.")
        changes = schedules.with_lengths(self, run_length)
        if self.reads_data and self.held_out_fraction is None:
            changes["held_out_fraction"] = _HELD_OUT_FRACTION
        return super().resolved().model_copy(update=changes)
