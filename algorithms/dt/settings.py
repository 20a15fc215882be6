"""The Decision Transformer's settings, and how RLlib's experiment files translate into them."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from rollcast.settings import sections, spellings
from rollcast.settings.algorithm import AlgorithmSettings, DatasetAlgorithmSettings, KeyPaths
from rollcast.settings.base import (
    Count,
    Items,
    NonNegative,
    Number,
    Positive,
    PositiveInt,
    Settings,
)
from rollcast.settings.multi_agent import PolicyMappingSettings
from rollcast.settings.schedules import Points, parse_points

BelowOne = Annotated[Number, Field(ge=0, lt=1)]
_BUFFER_TYPES = ("SegmentationBuffer", "MultiAgentSegmentationBuffer")
# DT's learners read the data themselves, and its evaluation runs in the trial's own process.
DT_WORKERS = {
    "num_workers", "num_rollout_workers", "num_env_runners", "num_cpus_per_env_runner",
    "evaluation_num_workers", "evaluation_num_env_runners", "evaluation_parallel_to_training",
    "num_envs_per_worker", "num_envs_per_env_runner", "shuffle_buffer_size",
}  # fmt: skip
DT_ONLY_VALUE: dict[str, Any] = {
    "output": None,
    "count_steps_by": "env_steps",
    "postprocess_inputs": True,
    "off_policy_estimation_methods": {},
    "min_time_s_per_iteration": None,
    "min_sample_timesteps_per_iteration": 0,
}


class Optimizer(Settings):
    weight_decay: NonNegative = 1e-4
    """AdamW's decoupled weight decay. It acts only on the weights of linear layers."""
    betas: Annotated[Items[BelowOne], Field(min_length=2, max_length=2)] = Field(
        default_factory=lambda: [0.9, 0.95]
    )
    """AdamW's decay rates for its running means of the gradient and of its square."""


class Buffer(Settings):
    capacity: PositiveInt | None = None
    """The number of episodes that each learner holds for each policy. By default, all of them."""
    sampling: Literal["length", "uniform"] = "length"
    """`length` samples episodes in proportion to their length, and `uniform` equally often."""
    max_seq_len: PositiveInt | None = None
    """The steps in a segment. It is optional, and must equal `model.max_seq_len`."""
    max_ep_len: PositiveInt | None = None
    """The length of the longest episode. It is optional, and must equal `horizon`."""

    @classmethod
    def resolve_aliases(cls, values: dict[str, Any]) -> dict[str, Any]:
        kind = values.pop("type", _BUFFER_TYPES[0])
        if getattr(kind, "__name__", str(kind).rpartition(".")[2]) not in _BUFFER_TYPES:
            raise ValueError(f"`type` can only be {' or '.join(_BUFFER_TYPES)}, not {kind!r}.")
        return values


class ContextSettings(Settings):
    max_seq_len: PositiveInt = 5
    """The context length: how many steps the transformer sees at once."""


class TransformerSettings(Settings):
    model: ContextSettings = Field(default_factory=ContextSettings)
    """The settings of the transformer's context."""
    embed_dim: PositiveInt = 128
    """The size of a token's embedding."""
    num_layers: PositiveInt = 2
    """The number of transformer blocks."""
    num_heads: PositiveInt = 1
    """The number of attention heads in each block."""
    horizon: Annotated[PositiveInt, Field(ge=2)] | None = None
    """The number of timestep embeddings. Later steps share the last. By default, the length of the
    longest episode in the data."""
    normalize_actions: bool = True
    """Have the network act in [-1, 1], through tanh, and scale that to a Box's bounds."""
    return_conditioning: bool = True
    """With `false`, the model sees no returns and clones the data's behaviour."""

    @model_validator(mode="after")
    def _heads_share_the_width(self) -> Self:
        if self.embed_dim % self.num_heads:
            raise ValueError(
                f"`num_heads` ({self.num_heads}) does not divide `embed_dim` ({self.embed_dim})."
            )
        return self


class DTSettings(
    PolicyMappingSettings,
    DatasetAlgorithmSettings,
    TransformerSettings,
    sections.OfflineDataSettings,
    sections.EnvironmentSettings,
):
    aliases: ClassVar[spellings.Aliases] = spellings.OFFLINE_ALIASES
    fixed: ClassVar[dict[str, object]] = spellings.FIXED | {"gamma": 1.0, "explore": False}
    own_sections: ClassVar[dict[str, list[str]]] = {
        "model": TransformerSettings.names(),
        "evaluation": ["target_return", "action_mask_source"],
    }
    checked_on_build: ClassVar[tuple[str, ...]] = ("before_learn_on_batch",)
    merged_keys: ClassVar[tuple[str, ...]] = (
        *AlgorithmSettings.merged_keys,
        "input_config",
        "optimizer",
        "replay_buffer_config",
    )
    code_keys: ClassVar[KeyPaths] = (("env",), ("before_learn_on_batch",))

    replay_buffer_config: Buffer = Field(default_factory=Buffer)
    """The settings of the buffer that holds episodes and cuts segments from them."""
    target_return: Any = None
    """The return to ask for. A list evaluates each and acts on the first, and a mapping gives each
    policy id its own. By default, the best return in the data."""
    action_mask_source: Literal["auto", sections.MaskSource] = "auto"
    """Where the masks that the policy obeys come from, as for PPO. For a Discrete action space,
    `auto` uses none."""
    train_batch_size: PositiveInt = 32
    """The steps in one update, over all learners, rounded up to whole segments."""
    min_train_timesteps_per_iteration: Count = 5000
    """An iteration takes as many updates as it needs to train on this many steps."""
    lr: NonNegative = 1e-4
    """AdamW's learning rate."""
    lr_schedule: Points | None = None
    """Replaces `lr`: a list of `[segments trained, rate]` pairs, linearly interpolated."""
    warmup_updates: Count = 0
    """Raise the learning rate linearly to its full value over this many updates."""
    optimizer: Optimizer = Field(default_factory=Optimizer)
    """The settings of the AdamW optimiser."""
    grad_clip: Positive | None = None
    """Clip the gradient to this global norm."""
    embed_pdrop: BelowOne = 0.1
    """Dropout on the embedded tokens."""
    resid_pdrop: BelowOne = 0.1
    """Dropout on the output of each attention layer and each MLP."""
    attn_pdrop: BelowOne = 0.1
    """Dropout on the attention weights."""
    loss_coef_actions: NonNegative = 1.0
    """The weight of the action loss: cross-entropy, and the squared error in a Box of floats."""
    loss_coef_obs: NonNegative = 0.0
    """The weight of the squared error in the standardised observation."""
    loss_coef_returns_to_go: NonNegative = 0.0
    """The weight of the squared error in the next scaled return-to-go."""
    before_learn_on_batch: Any = None
    """A function, or `my_hook.py:function`, that takes each batch and returns the one to use."""

    @classmethod
    def resolve_aliases(cls, values: dict[str, Any]) -> dict[str, Any]:
        return super().resolve_aliases(spellings.with_one_input(values))

    @field_validator("lr_schedule", mode="plain")
    @classmethod
    def _points(cls, value: object) -> Points | None:
        return None if value is None else parse_points(value, "segments")

    @field_validator("target_return")
    @classmethod
    def _returns(cls, value: object) -> object:
        if isinstance(value, dict) and value:
            return {str(policy): _targets(targets) for policy, targets in value.items()}
        return None if value is None else _targets(value)

    @field_validator("before_learn_on_batch")
    @classmethod
    def _function(cls, value: object) -> object:
        if not (value is None or isinstance(value, str) or callable(value)):
            raise ValueError(f"should be a function or `my_hook.py:function`, not {value!r}.")
        return value

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        buffer = self.replay_buffer_config
        for key, stated, name, actual in (
            ("max_seq_len", buffer.max_seq_len, "model.max_seq_len", self.model.max_seq_len),
            ("max_ep_len", buffer.max_ep_len, "horizon", self.horizon),
        ):
            if stated and actual and stated != actual:
                raise ValueError(
                    f"`replay_buffer_config.{key}` ({stated}) contradicts `{name}` ({actual})."
                )
        if self.segments_per_update < self.num_learners:
            raise ValueError(
                f"`train_batch_size` ({self.train_batch_size}) makes {self.segments_per_update} "
                f"segments, and {self.num_learners} learners need one each."
            )
        if self.lr_schedule and not self.is_default("lr") and self.lr != self.lr_schedule[0][1]:
            raise ValueError("`lr` has no effect beside `lr_schedule`. Give one.")
        if not (self.loss_coef_actions or self.loss_coef_obs or self.loss_coef_returns_to_go):
            raise ValueError("Every `loss_coef_` is 0, so nothing would be learned.")
        if not self.return_conditioning and self.target_return is not None:
            raise ValueError("`target_return` has no effect without `return_conditioning`.")
        return self

    @property
    def has_rllib_hooks(self) -> bool:
        return super().has_rllib_hooks or self.before_learn_on_batch is not None

    @property
    def iteration_length(self) -> int:
        return max(math.ceil(self.min_train_timesteps_per_iteration / self.train_batch_size), 1)

    @property
    def steps_per_iteration(self) -> int:
        return self.iteration_length * self.train_batch_size

    @property
    def updates_to_repay_compiling(self) -> float:
        return 200_000  # only clipping and Adam are compiled

    @property
    def segments_per_update(self) -> int:
        return math.ceil(self.train_batch_size / self.model.max_seq_len)

    @property
    def rows_per_update(self) -> int:
        return 3 * self.batch_size()[2]  # a return, an observation and an action for each step

    def batch_size(self) -> tuple[str, int, int]:
        length = self.model.max_seq_len
        steps = self.segments_per_update // max(self.num_learners, 1) * length
        return (
            "model.max_seq_len" if length > self.train_batch_size else "train_batch_size",
            steps,
            steps,
        )

    def targets_of(self, policy_id: str) -> list[float]:
        """Return a policy's target returns. There are none without return conditioning."""
        setting = self.target_return
        targets = setting[policy_id] if isinstance(setting, dict) else setting
        if targets is None:
            return []
        return targets if isinstance(targets, list) else [targets]


def _targets(value: Any) -> float | list[float]:
    def number(target: Any) -> float:
        if isinstance(target, bool | str) or not hasattr(target, "__float__"):
            raise ValueError(f"should be a number or a list of numbers, not {value!r}.")
        if not abs(target) < 1e38:
            raise ValueError(f"should be finite, not {target}.")
        return float(target)

    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple) or not value:
        return number(value)
    return list(dict.fromkeys(map(number, value)))
