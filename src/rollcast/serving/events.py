"""What a server logs: its decisions, and the feedback on them."""

import copy
import functools
import re
import reprlib
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np
from gymnasium.spaces import Dict
from pydantic import Field, ValidationError, WrapValidator

from rollcast.errors import InputError
from rollcast.evaluation.function_policy import as_member
from rollcast.policy import probabilities
from rollcast.policy.policy import Policy, check_finite_observation
from rollcast.preprocessing import spaces
from rollcast.preprocessing.masks import ILLEGAL, MASK_KEY
from rollcast.preprocessing.named_columns import Columns, PolicyColumns
from rollcast.preprocessing.observations import flattener, leaves
from rollcast.preprocessing.spaces import Array
from rollcast.settings.base import Count


def _checked_id(value: object, validate: Callable[[object], object]) -> object:
    try:
        return validate(value)
    except ValidationError:  # which would complain once for each kind of value
        wanted = "text of 1 to 256 characters, or a whole number"
        raise ValueError(f"should be {wanted}, not {reprlib.repr(value)}.") from None


_Text = Annotated[str, Field(min_length=1, max_length=256)]
_Whole = Annotated[int, Field(ge=-(2**63), lt=2**128)]
EpisodeId = Annotated[_Text | _Whole, WrapValidator(_checked_id)]
Timestep = Annotated[Count, Field(lt=2**53)]
_DECISION_ID = re.compile(r"[0-9a-f]{12}-([0-9]{1,6})-[0-9]{1,20}")
_LARGEST_REWARD = float(np.finfo(np.float32).max)  # that a dataset may hold


class Source:
    """One policy of one checkpoint, with the `share` of its actions that are random ones."""

    def __init__(self, policy: Policy, number: int, checkpoint: str, share: float) -> None:
        self.number, self.checkpoint, self.share = number, checkpoint, share
        self.columns, self.policy = policy.columns, policy.without_columns()
        self.policy_id = policy.policy_ids[0]
        self.actor: Any = policy.actor
        self.observation_space, self.action_space = policy.observation_space, policy.action_space
        self._rng, self._sampled = np.random.default_rng(), copy.deepcopy(self.action_space)
        self._sampled.seed(int(self._rng.integers(2**32)))
        seen = self.observation_space
        has_mask = isinstance(seen, Dict) and MASK_KEY in seen.spaces
        if share and has_mask and not policy.acts_in_batches:
            raise InputError("--random-actions cannot obey the masks of RLlib's own modules.")

    @functools.cached_property
    def logged_columns(self) -> PolicyColumns:
        """Those that a log keeps by name, so that a policy which learns from it has them too."""
        fields = {
            role: own.fields for role, own in self.columns._asdict().items() if _is_named(own)
        }
        return PolicyColumns.of(fields, self.observation_space, self.action_space)

    def describe(self, for_log: bool = False) -> dict[str, Any]:
        return {
            "observation_space": spaces.describe(self.observation_space),
            "action_space": spaces.describe(self.action_space),
            **(self.logged_columns if for_log else self.columns).describe(),
        }

    def random_action(self, outputs: Array) -> Any:
        """By chance, return a random action that the step's masks allow, and otherwise None."""
        if self._rng.random() >= self.share:
            return None
        masks, sample = self.actor.reader_spec and self.actor.read.masks, self._sampled.sample()
        return masks.draw(outputs[0] > ILLEGAL, self._rng, sample) if masks else sample

    def probabilities(self, outputs: Any, chosen: Array, actions: Array, explore: bool) -> Array:
        """Return how likely the flat `actions` were, where the policy itself had `chosen`."""
        if explore:
            own = probabilities.exploring(self.actor, outputs, actions)
        else:
            own = probabilities.for_certain(self.action_space, chosen, actions)
        legal = probabilities.legal_in(self.actor, outputs) if self.share else None
        return probabilities.mixed(own, self.share, self.action_space, actions, legal)

    def checked_action(self, action: Any, name: str) -> Any:
        """Refuse what would keep the log from being read as a dataset."""
        if action is None:
            return None
        action = self.columns.action.to_space(action)
        try:
            return as_member(self.action_space, action)
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"`{name}` is not in {self.action_space}.") from None

    def checked_observation(self, observation: Any) -> Any:
        if observation is None:
            return None
        space, observation = self.observation_space, self.columns.obs.to_space(observation)
        if isinstance(space, Dict) and isinstance(observation, dict):  # the critic's may be there
            observation = {key: part for key, part in observation.items() if key in space.spaces}
        with np.errstate(all="ignore"):
            check_finite_observation(flattener(space, "`next_observation`")(observation))
        return observation


def _is_named(columns: Columns) -> bool:
    """One column with a name like `obs` is no more than the space. Images keep their shape."""
    from rollcast.data.column_names import is_usual  # only here: a server starts without pyarrow

    if columns.categories or not columns:
        return bool(columns)
    first, *others = columns.fields
    is_flat = all(len(leaf.shape or ()) < 2 for leaf in leaves(columns.space).values())
    return is_flat and bool(others or first.is_key or not is_usual(first.name))


class Decision(NamedTuple):
    """Here and in `Feedback`, observations and actions are as the spaces hold them."""

    source: Source
    episode_id: str | int | None
    agent_id: str | int | None
    t: int | None
    observation: Any
    action: Any
    prev_reward: float | None
    prev_action: Any
    explore: bool
    outputs: Array | None
    """The network's, if the action's probability depends on them."""
    chosen: Any
    """The policy's own action, which a random one may have replaced."""


class Feedback(NamedTuple):
    source: Source
    episode_id: str | int | None
    agent_id: str | int | None
    t: int | None
    decision_id: str | None
    reward: float | None
    terminated: bool
    truncated: bool
    action: Any
    next_observation: Any


def checked_reward(reward: float | None) -> float | None:
    if reward is not None and abs(reward) > _LARGEST_REWARD:
        raise InputError(f"`reward` should be within ±{_LARGEST_REWARD:.1e}, not {reward:g}.")
    return reward


def decision_id(session: str, policy_number: int, count: int) -> str:
    """It says which policy decided, so that any replica can log feedback that has only the id."""
    return f"{session}-{policy_number}-{count}"


def policy_number_in(name: str, policies: int) -> int:
    if not (match := _DECISION_ID.fullmatch(name)) or int(match[1]) >= policies:
        raise InputError("`decision_id` is malformed. Send back that of an answer from /act.")
    return int(match[1])
