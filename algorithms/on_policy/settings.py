"""The settings of the on-policy loop: epochs of minibatches, GAE, Adam and curiosity."""

import math
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rollcast.algorithms.dynamics.settings import CuriositySettings
from rollcast.errors import InputError
from rollcast.settings import spellings
from rollcast.settings.algorithm import KeyPaths
from rollcast.settings.base import Fraction, NonNegative, Positive, PositiveInt
from rollcast.settings.multi_agent import OVERRIDES, MultiAgentSettings
from rollcast.settings.sampling import SamplingSettings
from rollcast.settings.schedules import Schedule, with_lengths
from rollcast.settings.sections import keys_by_section

_NEXT_TO_NO_CPU = 0.001  # for RLlib's 0, as a runner's threads are its CPUs, rounded up
_SELF_PLAY_EVALUATION_INTERVAL = 10
_SAME_FOR_ALL_POLICIES = {
    "train_batch_size_per_learner",
    "rollout_fragment_length",
    "normalizer_warmup_steps",
    "curiosity",
}


class OnPolicySettings(MultiAgentSettings, SamplingSettings):
    """Subclass this to give an algorithm settings of its own."""

    code_keys: ClassVar[KeyPaths] = (
        *SamplingSettings.code_keys,
        ("policy_mapping_fn",),
        ("policies", "*", "function"),
        ("self_play", "evaluation_opponent"),
        (OVERRIDES, "*", "model", "custom_encoder"),
    )
    policy_keys: ClassVar[KeyPaths] = (
        ("curiosity", "encoder", "path"),
        ("policies", "*", "init_from"),
    )
    consent_keys: ClassVar[KeyPaths] = (("curiosity", "encoder", "allow_code"),)
    start_keys: ClassVar[KeyPaths] = (
        *SamplingSettings.start_keys,
        *((OVERRIDES, "*", *keys) for keys in SamplingSettings.start_keys),
        ("policies", "*", "init_from"),
        ("policies", "*", "policy_id"),
    )
    checked_on_build: ClassVar[tuple[str, ...]] = ("curiosity",)
    merged_keys: ClassVar[tuple[str, ...]] = (*SamplingSettings.merged_keys, "curiosity", OVERRIDES)
    fixed: ClassVar[dict[str, object]] = {
        k: v for k, v in SamplingSettings.fixed.items() if k != "rollout_fragment_length"
    }
    encoder_class: ClassVar[type | None] = None
    """The algorithm's default for `model.custom_encoder`."""

    minibatch_size: PositiveInt | None = None
    """Env steps per learner in one optimiser step, or with several agents, the steps of one
    policy's agents. By default, a quarter of the batch."""
    num_epochs: PositiveInt = 4
    """The number of passes over each batch."""
    lambda_: Fraction = Field(default=0.95, alias="lambda")
    """GAE's λ, which trades bias (at 0) against variance (at 1)."""
    use_gae: bool = True
    """With `false`, the critic's target is the discounted return up to the episode's end, with no
    bootstrapping at a time limit, and the advantage is that return less the value."""
    rollout_fragment_length: PositiveInt | Literal["auto"] = "auto"
    """Cut and bootstrap each env's advantages after this many steps. The batch is rounded up to
    whole fragments. `auto` is one fragment per env."""
    recompute_advantages: bool = False
    """Compute the advantages again before every epoch, with the updated critic."""
    normalize_advantages: bool = True
    """Standardise advantages over the whole batch, across learners."""
    lr: Schedule = 3e-4
    """Adam's learning rate. Takes a schedule."""
    adam_epsilon: Positive = 1e-5
    """The ε that Adam adds to its denominator."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay, as in AdamW. It acts on weight matrices, not on biases or scales."""
    grad_clip: Positive | None = 0.5
    """Clip the gradient to this global norm."""
    curiosity: CuriositySettings | None = None
    """Add a dynamics model's surprise to the reward. It also takes ForwardDynamics's `model`,
    `encoder` and `training` settings, except its batch size."""

    @classmethod
    def resolve_aliases(cls, values: dict[str, Any]) -> dict[str, Any]:
        model = values.get("model", {})
        if cls.encoder_class and isinstance(model, dict) and not model.get("custom_encoder"):
            values = values | {"model": model | {"custom_encoder": cls.encoder_class}}
        if values.get("num_cpus_per_env_runner") == 0:
            values = values | {"num_cpus_per_env_runner": _NEXT_TO_NO_CPU}
        return super().resolve_aliases(values)

    @model_validator(mode="after")
    def _batch_fits(self) -> Self:
        if (self.minibatch_size or 0) > self.train_batch_size_per_learner:
            raise ValueError(
                f"`minibatch_size` ({self.minibatch_size}) is larger than "
                f"`train_batch_size_per_learner` ({self.train_batch_size_per_learner})."
            )
        if self.curiosity and self.preempt_stragglers_after:
            raise ValueError("`curiosity` needs whole rollouts: drop `preempt_stragglers_after`.")
        if self.curiosity:
            self.curiosity.check_buffer(self.num_envs, self.num_learners)
        return self

    @model_validator(mode="after")
    def _overrides_are_valid(self) -> Self:
        for policy_id in self.algorithm_config_overrides_per_module:
            self.of_policy(policy_id)
        return self

    def of_policy(self, policy_id: str) -> Self:
        """Return the settings with this policy's `algorithm_config_overrides_per_module`."""
        if not (given := self.algorithm_config_overrides_per_module.get(policy_id)):
            return self
        where, sections = f"{OVERRIDES}.{policy_id}", keys_by_section(type(self))
        allowed = {*sections["training"], *sections["preprocessing"], "model", "central_critic"}
        values: dict[str, Any] = self.as_dict() | {OVERRIDES: {}}
        for key in given:
            own = self.own_spelling(key)
            if own in self.names() and own not in allowed - _SAME_FOR_ALL_POLICIES:
                raise InputError(f"`{where}.{key}` cannot differ between policies.")
            for spelling in spellings.other_spellings(key):
                values.pop(spelling, None)
        if given.keys() & {"kl_coeff", "kl_target"}:  # giving one turns the penalty on
            values.pop("use_kl_loss", None)
        if isinstance(model := given.get("model"), dict):
            given = given | {"model": values["model"] | model}
        return self.parse(values | given, where).with_gpus(self.gpus)

    @model_validator(mode="after")
    def _lambda_is_used(self) -> Self:
        if not self.use_gae and self.lambda_ != 1 and not self.is_default("lambda_"):
            raise ValueError("`lambda` has no effect with `use_gae: false`.")
        return self

    @property
    def fragment_length(self) -> int | None:
        """The number of steps after which advantages are cut inside a batch, if they are."""
        length = self.rollout_fragment_length
        return None if length == "auto" or self.samples_whole_episodes else length

    @property
    def steps_per_env(self) -> int:
        length = self.fragment_length or 1
        return math.ceil(super().steps_per_env / length) * length

    @property
    def num_minibatches(self) -> int:
        if self.minibatch_size is None:
            return 4
        batch: float = self.train_batch_size_per_learner
        if self.fragment_length:  # whole fragments can be far more than was asked for
            batch = self.iteration_length / max(self.num_learners, 1)
        return math.ceil(batch / self.minibatch_size)

    @property
    def may_freeze_weights(self) -> bool:
        return super().may_freeze_weights or bool(self.curiosity or self.multi_agent_keys())

    def batch_size(self) -> tuple[str, int, int]:
        key, asked, _ = super().batch_size()
        steps = self.iteration_length // max(self.num_learners, 1)
        is_rounded_up = self.fragment_length and steps > 2 * asked
        return (
            "rollout_fragment_length" if is_rounded_up else key,
            steps,
            steps // self.num_minibatches,
        )

    def resolved(self, run_length: int | None = None) -> Self:
        resolved = super().resolved(run_length)
        changes: dict[str, Any] = {OVERRIDES: {}}
        for policy_id, given in self.algorithm_config_overrides_per_module.items():
            own = with_lengths(resolved.of_policy(policy_id), run_length, f"{policy_id}.")
            changes[OVERRIDES][policy_id] = given | {k: v.as_dict() for k, v in own.items()}
        if self.self_play and not self.evaluation_interval:
            # One side's gain is the other's loss, so the training return cannot rank checkpoints.
            changes["evaluation_interval"] = _SELF_PLAY_EVALUATION_INTERVAL
        resolved = resolved.model_copy(update=changes)
        if not self.curiosity:
            return resolved
        lengths = with_lengths(self.curiosity, run_length, "curiosity.")
        return resolved.model_copy(update={"curiosity": self.curiosity.model_copy(update=lengths)})
