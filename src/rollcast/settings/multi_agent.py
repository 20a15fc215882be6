"""The settings for envs with several agents: policies, the central critic and self-play."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from rollcast.settings import references
from rollcast.settings.base import Items, Number, PositiveInt, Settings
from rollcast.settings.tasks import Name

RANDOM = "random"  # in place of a function: one of the legal actions, each equally often
OVERRIDES = "algorithm_config_overrides_per_module"


def _as_text(value: object) -> object:
    """Agent ids are matched as text, and YAML reads `0` as a number."""
    return str(value) if type(value) is int else value


def _as_list(value: object) -> object:
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return [value] if isinstance(value, str | int) else value


def _checked_function(value: Any) -> Any:
    is_reference = isinstance(value, str) and all(references.split(value))
    if value is None or value == RANDOM or callable(value) or (is_reference and ":" in value):
        return value
    raise ValueError(f"should be `{RANDOM}` or a function, like `rules.py:flee`, not {value!r}.")


Pattern = Annotated[str, BeforeValidator(_as_text)]
Function = Annotated[Any, BeforeValidator(_checked_function)]


class PolicySettings(Settings):
    """`random` or a function can also be written in place of this mapping."""

    function: Function = None
    """`random`, or your function from an observation to an action, in place of a network."""
    init_from: str | None = None
    """A run, a checkpoint or a policy folder, whose network this policy starts as."""
    policy_id: str | None = None
    """Which policy to take from there, if it has several and none has this one's id."""
    observation_space: dict[str, Any] | None = None
    """The space that its agents must have, as `rollcast inspect --json` writes it."""
    action_space: dict[str, Any] | None = None
    """The same for their actions."""

    @classmethod
    def from_short_form(cls, value: object) -> object:
        if isinstance(value, str) or callable(value):
            return {"function": value}
        return {} if value is None else value

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.function and self.init_from:
            raise ValueError("`function` and `init_from` exclude each other.")
        if self.policy_id and not self.init_from:
            raise ValueError("`policy_id` has no effect without `init_from`.")
        return self


def _by_policy_id(value: object) -> object:
    value = {} if value is None else _as_list(value)
    return dict.fromkeys(value) if isinstance(value, list | tuple) else value


def _checked_mapping_fn(value: Any) -> Any:
    if (
        value is None
        or callable(value)
        or (isinstance(value, str) and all(references.split(value)))
    ):
        return value
    raise ValueError(f"should be a function, like `mapping.py:policy_of`, not {value!r}.")


class SelfPlaySettings(Settings):
    """`true` takes the defaults."""

    opponents: Literal["latest", "uniform", "weighted"] = "uniform"
    """How an opponent is drawn from the pool. `weighted` prefers those that still win."""
    pool_size: PositiveInt = 10
    """The most snapshots that the pool keeps. A new one replaces the oldest."""
    snapshot_interval: PositiveInt = 10
    """Add the current weights to the pool once in this many iterations."""
    current_fraction: Annotated[Number, Field(ge=0, lt=1)] = 0.5
    """The share of episodes in which the current weights play, and learn from, every side."""
    teams: Items[Annotated[Items[Pattern], BeforeValidator(_as_list)]] | None = None
    """The sides, each an agent id, a pattern or a list of those. By default the agents of a policy
    are a team, or if all share one policy, each is on its own."""
    evaluation_opponent: Function = RANDOM
    """Whom evaluation plays against: `random`, or your function."""

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        if self.opponents == "latest" and not self.is_default("pool_size"):
            raise ValueError("`pool_size` has no effect with `opponents: latest`.")
        if self.teams is not None and (len(self.teams) < 2 or not all(self.teams)):
            raise ValueError("`teams` needs two teams or more, each with an agent.")
        if self.evaluation_opponent is None:
            raise ValueError(f"`evaluation_opponent` should be `{RANDOM}` or a function.")
        return self


def _switch_or_group(value: object) -> object:
    return {} if value is True else None if value is False else value


class PolicyMappingSettings(Settings):
    policy_mapping: dict[Pattern, Name] = Field(default_factory=dict)
    """The policy id of each agent, by its id or by a pattern such as `"adversary_*"`. By default,
    agents with equal spaces share a policy."""


class MultiAgentSettings(PolicyMappingSettings):
    policy_mapping_fn: Annotated[Any, BeforeValidator(_checked_mapping_fn)] = None
    """RLlib's function of `(agent_id, episode)` in place of `policy_mapping`, as
    `mapping.py:policy_of`. It is asked at the start of each episode."""
    policies: Annotated[
        dict[Name, Annotated[PolicySettings, BeforeValidator(PolicySettings.from_short_form)]],
        BeforeValidator(_by_policy_id),
    ] = Field(default_factory=dict)
    """What each policy is, by its id: `random`, a function, or `{init_from: runs/old}`. Any other
    is a new network."""
    policies_to_train: Annotated[Items[str], BeforeValidator(_as_list)] | None = None
    """The ids of the policies that learn. The others are frozen. By default, all networks learn."""
    algorithm_config_overrides_per_module: dict[Name, dict[str, Any]] = Field(default_factory=dict)
    """Settings that differ for a policy, by its id: those of `training`, `preprocessing` and
    `model`, and `central_critic`."""
    count_steps_by: Literal["env_steps", "agent_steps"] = "env_steps"
    """What `train_batch_size_per_learner` counts. In an env step, several agents may act."""
    central_critic: bool = False
    """Let the critic also see `env.state()`, or else all agents' observations (MAPPO)."""
    self_play: Annotated[SelfPlaySettings | None, BeforeValidator(_switch_or_group)] = None
    """Train against a pool of earlier snapshots."""

    @model_validator(mode="after")
    def _one_mapping(self) -> Self:
        if self.policy_mapping and self.policy_mapping_fn:
            raise ValueError("`policy_mapping` and `policy_mapping_fn` exclude each other.")
        if self.policies_to_train == []:
            raise ValueError("`policies_to_train` is empty, so nothing would learn.")
        return self

    def multi_agent_keys(self) -> list[str]:
        """Return the settings in use that mean something only with several agents."""
        names = (name for name in MultiAgentSettings.names() if name != "count_steps_by")
        return [name for name in names if not self.is_default(name)]
