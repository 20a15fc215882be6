"""What a policy or a function would do at each logged step, given the episode's logged past."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rollcast.algorithms.off_policy.evaluation.logs import Logs
from rollcast.errors import InputError, NonFiniteError
from rollcast.evaluation.episodes import own_generators
from rollcast.evaluation.function_policy import FunctionCaller
from rollcast.evaluation.players import FunctionPlayer
from rollcast.policy import probabilities
from rollcast.policy.policy import Policy
from rollcast.preprocessing.action_spaces import as_env_action
from rollcast.preprocessing.features import index_features
from rollcast.preprocessing.masks import MASK_KEY, can_be_masked
from rollcast.preprocessing.named_columns import Field, PolicyColumns, listed, plain_name
from rollcast.preprocessing.observations import leaves, part_at
from rollcast.preprocessing.spaces import Array, Space
from rollcast.settings.sections import MaskSource

_EPISODES_AT_ONCE, _ROWS_AT_ONCE = 256, 4096


class Choices(NamedTuple):
    actions: Array
    """Flat, with a row for each logged step. Those of a random policy are one draw."""
    probabilities: Array
    """How likely the policy is to take each logged action. NaN if there is no density for that."""


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A policy or a function whose return is to be estimated."""

    player: Policy | FunctionPlayer
    target_return: float | None = None
    explore: bool = False
    seed: int = 0  # of a function's random numbers
    columns: PolicyColumns | None = None  # of the logs, by which a function may take and answer
    checks_bounds: bool = True  # or else a function's action beyond them counts as never shown

    @property
    def why_not(self) -> str | None:
        spec = self.player.actor.reader_spec if isinstance(self.player, Policy) else None
        if spec and spec.action_mask_source in ("info", "method"):
            return "This policy obeys action masks from its env, which logs do not hold."
        return None

    def choices(self, logs: Logs) -> Choices:
        player = self.player
        if isinstance(player, FunctionPlayer):
            # One that draws is weighed by its draws, which is right on average.
            actions = _of_function(logs, player, self.seed, self.columns, self.checks_bounds)
        elif player.acts_in_batches and not self.explore:
            actions = _in_batches(logs, player.actor, self.target_return)
        else:
            actions, outputs = _step_by_step(logs, player, self.target_return, self.explore)
            if self.explore:
                return Choices(
                    actions, probabilities.exploring(player.actor, outputs, logs.actions)
                )
        return Choices(actions, probabilities.for_certain(logs.coding.space, actions, logs.actions))


def _step_by_step(
    logs: Logs, policy: Policy, target_return: float | None, explore: bool
) -> tuple[Array, Array]:
    """Return the flat actions, and the outputs that they were chosen from."""
    rows, outputs, space = [], [], logs.coding.space
    for steps in _episodes(logs):
        episode = policy.without_columns().start_episode(target_return)
        for row in steps:
            earlier: dict[str, Any] = {}
            if row > steps[0]:
                logged = logs.actions[row - 1].astype(logs.coding.dtype).reshape(logs.coding.shape)
                earlier = {
                    "reward": logs.rewards[row - 1],
                    "prev_action": as_env_action(space, logged),
                }
            rows.append(_flat(space, episode.act(_raw(logs, row), explore=explore, **earlier)))
            assert episode.last_step
            outputs.append(episode.last_step.outputs)
    return np.array(rows), np.concatenate(outputs)


class _Row(dict[str, Any]):
    """An observation by its columns' names, which like a list also takes their positions."""

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return [*self.values()][key]
        for name, value in self.items():
            if plain_name(name) == plain_name(str(key)):
                return value
        raise InputError(f"The logs have no column `{key}`, but {listed([*self])}.")


def _of_function(
    logs: Logs,
    player: FunctionPlayer,
    seed: int,
    columns: PolicyColumns | None,
    checks_bounds: bool,
) -> Array:
    space, observed = logs.coding.space, logs.observation_space
    has_mask = isinstance(observed, spaces.Dict) and MASK_KEY in observed.spaces
    source: MaskSource = "observation" if has_mask and can_be_masked(space) else "none"
    is_named = columns and not all(map(_is_numbered, columns.obs.fields))
    rows = []
    with own_generators(seed):
        for steps in _episodes(logs):
            caller = FunctionCaller(
                player.function,
                player.name,
                space,
                source,
                columns=columns and columns.action,
                checks_bounds=checks_bounds,
            )
            if columns and is_named:
                seen = [*map(_Row, columns.obs.rows(logs.observations[steps]))]
            else:
                seen = [_raw(logs, row) for row in steps]
            rows += [_flat(space, caller(observation, None)) for observation in seen]
    return np.array(rows)


def _is_numbered(field: Field) -> bool:
    """Whether a column is `obs` or a part like `obs_0`, and so has no name of its own."""
    from rollcast.data.column_names import is_usual  # only here: trainers import no pyarrow

    return is_usual(field.name) and not (field.is_key or field.categories)


def _in_batches(logs: Logs, actor: Any, target_return: float | None) -> Array:
    actions = np.empty_like(logs.actions)

    def act(rows: Array, state: Any, rewards: Array) -> Any:
        step = actor.step(actor.read.read_flat_with_masks(logs.observations[rows]), state, rewards)
        if not np.isfinite(step.outputs).all():
            raise NonFiniteError("The network's output for a logged observation is not finite.")
        actions[rows] = step.env_actions.reshape(len(rows), -1)
        return actor.after(step.state, logs.actions[rows])

    if not actor.initial_state(1, target_return):
        for rows in np.split(np.arange(len(logs)), range(_ROWS_AT_ONCE, len(logs), _ROWS_AT_ONCE)):
            act(rows, {}, np.zeros(len(rows)))
        return actions
    longest_first = np.argsort(-logs.lengths, kind="stable")
    for first in range(0, len(longest_first), _EPISODES_AT_ONCE):
        episodes = longest_first[first : first + _EPISODES_AT_ONCE]
        state = actor.initial_state(len(episodes), target_return)
        for t in range(logs.lengths[episodes[0]]):
            rows = logs.starts[episodes[logs.lengths[episodes] > t]] + t
            rewards = logs.rewards[rows - 1] if t else np.zeros(len(rows))
            state = act(rows, index_features(state, slice(len(rows))), rewards)
    return actions


def _episodes(logs: Logs) -> Iterator[range]:
    return map(range, logs.starts, logs.starts + logs.lengths)


def _raw(logs: Logs, row: int) -> Any:
    return spaces.unflatten(logs.observation_space, logs.observations[row].copy())


def _flat(space: Space, action: Any) -> Array:
    return np.concatenate(
        [np.ravel(part_at(action, place)) for place in leaves(space)], dtype=float
    )
