"""The JSON of requests and responses, and how a batch is split into its rows."""

from collections.abc import Collection
from typing import Any, ClassVar, Self

from pydantic import BaseModel, Field

from rollcast.errors import InputError, suggestion
from rollcast.serving.events import EpisodeId, Timestep
from rollcast.settings.base import Number, Settings

LARGEST_BATCH = 1024


class _Request(Settings):
    per_row: ClassVar[tuple[str, ...]]
    """The fields that are lists in a batch."""
    one_for_all: ClassVar[tuple[str, ...]]
    """Those of them that may also be a single value."""

    @classmethod
    def of(cls, body: dict[str, Any]) -> Self:
        if unknown := body.keys() - cls.__pydantic_fields__.keys():
            names = cls.names()
            hint = suggestion(min(unknown), names) or f" Choose from: {', '.join(names)}."
            raise InputError(f"{min(unknown)!r} is not a field of a request.{hint}")
        return cls.parse(body)

    @classmethod
    def rows_of(cls, body: dict[str, Any], count: int, what: str) -> list[dict[str, Any]]:
        """Split a batch of `count` rows, which messages call `what`."""
        if count > LARGEST_BATCH:
            raise InputError(f"The batch has {count:,} {what}, and the limit is {LARGEST_BATCH:,}.")
        shared: Collection[str] = cls.one_for_all
        if isinstance(body.get("agent_id"), list):
            shared = (*shared, "episode_id", "t")
        columns = {}
        for name in cls.per_row:
            value = body.get(name)
            if isinstance(value, list) and len(value) == count:
                columns[name] = value
            elif value is not None and (name not in shared or isinstance(value, list)):
                raise InputError(f"For {count} {what}, `{name}` should be a list of {count}.")
        return [body | {name: each[i] for name, each in columns.items()} for i in range(count)]


class Step(_Request):
    """A request for one action. In a batch, the fields that differ between steps are lists."""

    one_for_all = ("target_return", "agent_id")
    per_row = (
        *("observation", "state", "reward", "prev_action", "action_mask", "episode_id", "t"),
        *one_for_all,
    )

    observation: Any
    """The observation, exactly as the env gave it, or an object by the `columns` of /spaces."""
    state: str | None = None
    """The `state` of the last response in this episode, or null to begin an episode."""
    reward: Number | None = None
    """The reward for the last action. A return-conditioned policy needs it, and an LSTM may."""
    target_return: Number | None = None
    """The return to aim for in this episode, if the policy is conditioned on one."""
    prev_action: Any = None
    """The last action, if the env got another one than the last response gave."""
    action_mask: Any = None
    """Which actions are legal, where the policy needs that and the observation does not say."""
    policy_id: str | None = None
    """The id of the policy to act with, if there are several."""
    agent_id: str | int | None = None
    """The agent to act for, whose policy is then used."""
    explore: bool = False
    """Sample the action, and do not take the most likely one."""
    episode_id: EpisodeId | None = None
    """For the log: the episode of this step. Without it, the step is an episode of its own."""
    t: Timestep | None = None
    """For the log: the step's number in its episode, from 0. By default, time gives the order."""


class Answer(BaseModel):
    """The response. For a batch, the fields are lists."""

    action: Any
    state: str | None = Field(description="To send with the next step. Null if there is no memory.")
    decision_id: str | None = Field(None, description="With --log, its name for /feedback.")


class Outcome(_Request):
    """What came of a decision. In a batch, the fields that differ between decisions are lists."""

    one_for_all = ("terminated", "truncated", "agent_id")
    per_row = (
        *("decision_id", "episode_id", "t", "reward", "action", "next_observation"),
        *one_for_all,
    )

    decision_id: str | None = None
    """The decision, as /act named it."""
    episode_id: EpisodeId | None = None
    """In place of `decision_id`: the episode. Without `t`, this means its latest decision."""
    t: Timestep | None = None
    """The `t` that was sent to /act."""
    policy_id: str | None = None
    """With `episode_id`, as it was sent to /act."""
    agent_id: str | int | None = None
    """With `episode_id`, as it was sent to /act."""
    reward: Number | None = None
    """The decision's whole reward. It replaces any that was sent before."""
    terminated: bool | None = None
    """The episode ended by itself, after this decision."""
    truncated: bool | None = None
    """The episode was cut off after this decision, as by a time limit."""
    next_observation: Any = None
    """The observation after an episode's last decision."""
    action: Any = None
    """The action that the env got, if it was not the answer's."""


class Receipt(BaseModel):
    accepted: int = Field(description="For how many decisions feedback is logged.")
