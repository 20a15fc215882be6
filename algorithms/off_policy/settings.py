"""The settings of learning from a replay buffer, which envs or a dataset fill."""

import math
from numbers import Real
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rollcast.settings import sections, spellings
from rollcast.settings.algorithm import AlgorithmSettings, DatasetAlgorithmSettings
from rollcast.settings.base import Count, Fraction, Items, Number, Positive, PositiveInt, Settings
from rollcast.settings.model import QModelSettings, WideModelSettings
from rollcast.settings.multi_agent import PolicyMappingSettings
from rollcast.settings.sampling import SamplingSettings
from rollcast.settings.schedules import with_lengths
from rollcast.settings.tasks import TaskMixSettings

UNIFORM, PRIORITIZED = "EpisodeReplayBuffer", "PrioritizedEpisodeReplayBuffer"
_BUFFER = "replay_buffer_config"
_FRAGMENT_LENGTH = 20
FEW_ENVS = 128  # the most for which the fields' own defaults hold
_LEAST_STEPS_HELD = 256  # for each env, by default
_UPDATES_TO_REPAY_COMPILING = 10_000
_UPDATES_TO_REPAY_WITH_IMAGES = 200_000  # only clipping and Adam are compiled
# The settings that only act where env runners fill a replay buffer.
SAMPLING_KEYS = (
    *sections.RunnerSettings.names(),
    *sections.ReportingSettings.names(),
    *TaskMixSettings.names(),
    *(key for keys in SamplingSettings.own_sections.values() for key in keys),
    *("rollout_fragment_length", "normalizer_warmup_steps"),
    *("replay_buffer_config", "store_buffer_in_checkpoints"),
)


def _buffer_type(given: Any) -> object:
    """RLlib's buffers, of either API stack, differ here only in whether they have priorities."""
    name = getattr(given, "__name__", str(given).rpartition(".")[2])
    plain = name.replace("MultiAgent", "").replace("Episode", "")
    return {"ReplayBuffer": UNIFORM, "PrioritizedReplayBuffer": PRIORITIZED}.get(plain, given)


BufferType = Annotated[
    Literal["EpisodeReplayBuffer", "PrioritizedEpisodeReplayBuffer"], BeforeValidator(_buffer_type)
]


class ReplayBufferSettings(Settings):
    type: BufferType = "EpisodeReplayBuffer"
    """Whether steps are drawn uniformly, or more often the larger their TD error was."""
    capacity: PositiveInt = 1_000_000
    """The number of observations that all learners hold together: one for each step, and one more
    for each episode. By default it is at least 256 for each env."""
    alpha: Annotated[Number, Field(gt=0, le=1)] = 0.6
    """With priorities: a step is drawn in proportion to its TD error to this power."""
    beta: Fraction = 0.4
    """With priorities: how far importance weights undo them. At 1, they do so in full."""

    @model_validator(mode="after")
    def _priorities_are_on(self) -> Self:
        for name in ("alpha", "beta"):
            if not (self.is_prioritized or self.is_default(name)):
                raise ValueError(f"`{name}` has no effect without `type: {PRIORITIZED}`.")
        return self

    @property
    def is_prioritized(self) -> bool:
        return self.type == PRIORITIZED


class TargetSettings(Settings):
    tau: Annotated[Number, Field(gt=0, le=1)] = 0.005
    """The share of the way that a target network moves towards the trained one. 1 copies it."""
    target_network_update_freq: Count = 0
    """The env steps between two such moves. With 0, there is one after every update."""


class CriticSettings(sections.NetworkSettings):
    model: WideModelSettings = Field(default_factory=WideModelSettings)
    """The settings of the policy's network."""
    q_model_config: QModelSettings = Field(default_factory=QModelSettings)
    """The settings of the critics' networks."""
    twin_q: bool = True
    """Train two Q-functions, and learn from the lower of their values."""


class UpdateSettings(
    AlgorithmSettings,
    sections.OfflineDataSettings,
    sections.NetworkSettings,
    sections.EnvironmentSettings,
):
    """What every algorithm that learns from a replay buffer has."""

    merged_keys: ClassVar[tuple[str, ...]] = (
        *AlgorithmSettings.merged_keys,
        *("input_config", "q_model_config", "replay_buffer_config"),
    )
    needs_next_obs: ClassVar[bool] = True
    """See `DataSource`."""
    evaluation_envs: ClassVar[int] = 1
    """The envs in which a policy that learns from a dataset alone is evaluated: as many as the
    algorithm has by default that goes on from it, so that both round alike."""

    train_batch_size_per_learner: PositiveInt = 256
    """The transitions that each learner draws for one update."""
    gamma: Fraction = 0.99
    """The discount factor."""
    n_step: Any = 1
    """The most rewards to sum before a value is bootstrapped. `[2, 5]` draws a number from that
    range for each transition."""
    adam_epsilon: Positive = 1e-8
    """The ε that Adam adds to its denominator."""
    grad_clip: Positive | None = None
    """Clip each optimiser's gradient to this global norm."""

    @classmethod
    def resolve_aliases(cls, values: dict[str, Any]) -> dict[str, Any]:
        given = {k: v for k, v in values.items() if v is not None or k not in cls.aliases}
        key = "train_batch_size_per_learner"
        if "train_batch_size" not in given:  # other aliases are converted with it
            given.setdefault(key, cls.model_fields[key].default)
        return super().resolve_aliases(spellings.with_one_input(given))

    @field_validator("n_step")
    @classmethod
    def _number_or_range(cls, value: object) -> int | list[int]:
        is_range = isinstance(value, list | tuple)
        ends = _NStep.parse({"n_step": value if is_range else [value] * 2}).n_step
        if ends != sorted(ends):
            raise ValueError(f"should have its lower end first, not be {ends}.")
        return ends if is_range else ends[0]

    @model_validator(mode="after")
    def _policy_has_no_memory(self) -> Self:
        if self.model.is_recurrent:
            raise ValueError(
                "`model.use_lstm` and `model.use_gru` need sequences, and a replay buffer gives "
                "single steps. Use `frame_stack`."
            )
        return self

    @property
    def samples(self) -> bool:
        """Whether env runners fill a replay buffer. If not, all steps are drawn from a dataset."""
        return False

    @property
    def rows_per_update(self) -> int:
        return self.train_batch_size_per_learner * max(self.num_learners, 1)

    @property
    def updates_to_repay_compiling(self) -> float:
        if self.model.custom_encoder:
            return math.inf
        return _UPDATES_TO_REPAY_WITH_IMAGES if self.is_atari else _UPDATES_TO_REPAY_COMPILING


class _NStep(Settings):
    n_step: Annotated[Items[PositiveInt], Field(min_length=2, max_length=2)]


class OffPolicySettings(TargetSettings, UpdateSettings, SamplingSettings):
    """Subclass this to give an algorithm settings of its own."""

    aliases: ClassVar[spellings.Aliases] = spellings.OFF_POLICY_ALIASES
    fixed: ClassVar[dict[str, object]] = {
        k: v for k, v in SamplingSettings.fixed.items() if k in spellings.FIXED
    } | {"explore": True}
    own_sections: ClassVar[dict[str, list[str]]] = SamplingSettings.own_sections | {
        "env_runners": [*SamplingSettings.own_sections["env_runners"], "rollout_fragment_length"],
        "reporting": ["min_sample_timesteps_per_iteration"],
        "replay_buffer": ["replay_buffer_config", "store_buffer_in_checkpoints"],
    }
    policy_mapping: ClassVar[None] = None
    """An `OfflineState` reads this. Here it is no setting, as these algorithms have one agent."""

    model: WideModelSettings = Field(default_factory=WideModelSettings)
    """The settings of the policy's network."""
    num_envs_per_env_runner: PositiveInt = 1
    """The number of envs that each runner steps together. With more than 128 in all, the defaults
    that count env steps [grow with them](off-policy.md#thousands-of-envs)."""
    rollout_fragment_length: PositiveInt = _FRAGMENT_LENGTH
    """The steps that each env takes before the updates that are due for them."""
    min_sample_timesteps_per_iteration: Count = 1000
    """An iteration samples and learns in turns, until it has taken this many env steps."""
    updates_per_env_step: Positive = 1.0
    """The update ratio. RLlib's `training_intensity` is this times the batch size."""
    num_steps_sampled_before_learning_starts: Count = 1000
    """The env steps that fill the buffer first. No updates are made for them."""
    replay_buffer_config: ReplayBufferSettings = Field(default_factory=ReplayBufferSettings)
    """The settings of the replay buffer."""
    store_buffer_in_checkpoints: bool = True
    """With `false`, a resume starts with an empty buffer, and so is not exact."""
    offline_fraction: Fraction = 0.5
    """With `data`, the share of each batch that is drawn from it. At 1, the env is stepped only in
    evaluations, and env steps are counted and decide the updates as if the data's were sampled."""

    @classmethod
    def resolve_aliases(cls, values: dict[str, Any]) -> dict[str, Any]:
        as_in_rllib = {
            "rollout_fragment_length": "auto",
            **dict.fromkeys(spellings.INPUT_KEYS, "sampler"),
        }
        unset = dict.fromkeys(cls.defaults_for(1))
        values = {
            k: v for k, v in values.items() if v not in (as_in_rllib.get(k, ...), unset.get(k, ...))
        }
        return cls._with_defaults_for_envs(super().resolve_aliases(values))

    @classmethod
    def defaults_for(cls, stretch: float) -> dict[str, Any]:
        """Return the defaults that count env steps, for `stretch` times as many as `FEW_ENVS`.

        An env then takes as many steps for each update, and before learning starts, as with those.
        """
        own = {name: field.default for name, field in cls.model_fields.items()}
        counts = (
            *("min_sample_timesteps_per_iteration", "num_steps_sampled_before_learning_starts"),
            "target_network_update_freq",
        )
        return {name: math.ceil(own[name] * stretch) for name in counts} | {
            "rollout_fragment_length": math.ceil(own["rollout_fragment_length"] / stretch),
            "updates_per_env_step": own["updates_per_env_step"] / stretch,
        }

    @classmethod
    def _with_defaults_for_envs(cls, values: dict[str, Any]) -> dict[str, Any]:
        keys = ("num_env_runners", "num_envs_per_env_runner")
        counts: Any = [values.get(key, cls.model_fields[key].default) for key in keys]
        numbers = (float(n) for n in counts if isinstance(n, Real) and -1 < cast(Any, n) < 2**63)
        envs = math.prod(max(n, 1.0) for n in numbers)  # the fields refuse what is no count
        usual = cls.model_fields[_BUFFER].get_default(call_default_factory=True).as_dict()
        if isinstance(given := values.get(_BUFFER, usual | {"capacity": None}), dict):
            capacity = max(usual["capacity"], math.ceil(envs) * _LEAST_STEPS_HELD)
            if given.get("capacity") is None:
                values = values | {_BUFFER: given | {"capacity": capacity}}
        return (cls.defaults_for(envs / FEW_ENVS) if envs > FEW_ENVS else {}) | values

    @model_validator(mode="after")
    def _data_settings_have_data(self) -> Self:
        names = {*sections.OfflineDataSettings.names(), "offline_fraction"} - {"clip_actions"}
        for name in () if self.input_config.paths else sorted(names):
            if not self.is_default(name):
                raise ValueError(f"`{name}` has no effect without the `paths` of `data`.")
        if self.held_out_fraction:
            raise ValueError("`held_out_fraction` has no effect where an env gives the score.")
        return self

    @model_validator(mode="after")
    def _sampling_settings_have_runners(self) -> Self:
        for name in () if self.samples else SAMPLING_KEYS:
            if not self.is_default(name):
                raise ValueError(f"`{name}` has no effect with `offline_fraction: 1`.")
        return self

    @model_validator(mode="after")
    def _buffer_holds_a_batch(self) -> Self:
        steps = self.num_envs * (self.rollout_fragment_length + self.frame_stack)
        if self.replay_buffer_config.capacity < steps:
            raise ValueError(
                f"`replay_buffer_config.capacity` should be at least {steps:,}, to hold the steps "
                "that all envs take between two updates."
            )
        return self

    def _check_steps_per_env(self) -> None:
        """One step will do."""

    @property
    def samples(self) -> bool:
        return self.offline_fraction < 1

    @property
    def steps_per_env(self) -> int:
        if self.samples:
            return self.rollout_fragment_length
        return max(self.min_sample_timesteps_per_iteration, 1)  # all of an iteration at once

    @property
    def batches_per_iteration(self) -> int:
        steps = self.steps_per_env * self.num_envs
        return max(math.ceil(self.min_sample_timesteps_per_iteration / steps), 1)

    @property
    def iteration_length(self) -> int:
        return self.batches_per_iteration * self.steps_per_env * self.num_envs

    @property
    def capacity_per_learner(self) -> int:
        return math.ceil(self.replay_buffer_config.capacity / max(self.num_learners, 1))

    def updates_after(self, env_steps: int) -> int:
        """Return how many updates are due in all, once the buffer has had this many steps."""
        # An env may spend a step on a reset, so only after two is each learner sure to have one.
        start = max(self.num_steps_sampled_before_learning_starts, self.num_envs)
        return math.floor(max(env_steps - start, 0) * self.updates_per_env_step + 1e-6)

    def updates_between(self, before: int, after: int) -> int:
        """Return how many updates fall due while the count of env steps goes that far."""
        return self.updates_after(after) - self.updates_after(before)

    def _check_learners_have_envs(self) -> None:
        if self.samples:
            super()._check_learners_have_envs()


class OfflineSettings(
    PolicyMappingSettings,
    UpdateSettings,
    DatasetAlgorithmSettings,
    sections.PreprocessingSettings,
):
    """The settings of learning from a dataset alone. A drawn transition counts as an env step."""

    aliases: ClassVar[spellings.Aliases] = spellings.OFFLINE_REPLAY_ALIASES
    fixed: ClassVar[dict[str, object]] = spellings.FIXED | {"num_env_runners": 0, "explore": False}

    min_train_timesteps_per_iteration: Count = 128_000
    """An iteration takes as many updates as it needs to train on this many transitions."""

    @model_validator(mode="after")
    def _nothing_is_sampled(self) -> Self:
        if self.normalizer_warmup_steps:
            raise ValueError(
                "`normalizer_warmup_steps` has no effect: the data sets the normalisers."
            )
        return self

    @property
    def iteration_length(self) -> int:
        return max(math.ceil(self.min_train_timesteps_per_iteration / self.rows_per_update), 1)

    @property
    def steps_per_iteration(self) -> int:
        return self.iteration_length * self.rows_per_update

    def updates_between(self, before: int, after: int) -> int:
        return self.iteration_length

    def run_length(self, limits: dict[str, float]) -> int | None:
        per_unit = {"env_steps": 1, "updates": self.rows_per_update}
        lengths = [int(limits[name]) * steps for name, steps in per_unit.items() if name in limits]
        return min(lengths, default=None)

    def resolved(self, run_length: int | None = None) -> Self:
        return super().resolved().model_copy(update=with_lengths(self, run_length))
