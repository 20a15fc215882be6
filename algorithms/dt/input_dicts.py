"""RLlib's way to hand a Decision Transformer its context: a dict that the caller carries."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollcast.algorithms.dt.actor import Context, DTActor
from rollcast.errors import InputError
from rollcast.preprocessing.observations import checked_numbers
from rollcast.preprocessing.spaces import Array

InputDict = dict[str, Any]
_KEYS = ("obs", "actions", "returns_to_go", "rewards", "t")
# With a context of 1 there is no earlier step to hold these, so they have keys of their own.
_PREVIOUS = {"returns_to_go": "prev_returns_to_go", "t": "prev_t"}


def initial(actor: DTActor, observation: Any, target_return: float | None) -> InputDict:
    earlier, space = actor.spec.max_seq_len - 1, actor.spec.action_space
    actor.flatten(observation)  # refuses a misfit now, not at the first action

    def padded(newest: Any) -> Array:
        return np.concatenate([np.zeros((earlier, *newest.shape), newest.dtype), newest[None]])

    result = {
        "obs": _by_part(padded, actor.spec.observation_space, observation),
        "actions": np.zeros((earlier, *(space.shape or ())), space.dtype),
        "returns_to_go": np.zeros(earlier, np.float32),
        "rewards": np.zeros((), np.float32),
        "t": np.full(earlier, -1, np.int32),
    }
    if target_return is not None:
        result["target_return"] = Context(**actor.initial_state(1, target_return)).returns_to_go[
            0, -1
        ]
    return result


def following(
    actor: DTActor, previous: InputDict, action: Any, reward: Any, obs: Any, extra: Any
) -> InputDict:
    _check_keys(previous)
    if not isinstance(extra, Mapping) or "returns_to_go" not in extra:
        raise InputError("`extra` should be the third value that `compute_single_action` returned.")
    actor.flatten(obs)
    space = actor.spec.action_space
    newest = {
        "actions": checked_action(actor, action).reshape(space.shape or ()).astype(space.dtype),
        "returns_to_go": checked_numbers(extra["returns_to_go"], (), "`returns_to_go`"),
        "t": np.array(_previous(previous, "t", -1) + 1, np.int32),
    }
    result = {key: _shifted(np.asarray(previous[key]), value) for key, value in newest.items()}
    if actor.spec.max_seq_len == 1:
        result |= {own_key: newest[key] for key, own_key in _PREVIOUS.items()}
    return result | {
        "obs": _by_part(_shifted, actor.spec.observation_space, previous["obs"], obs),
        "rewards": checked_numbers(reward, (), "The reward"),
    }


def as_context(actor: DTActor, given: InputDict, target_return: float | None) -> Context:
    """With the newest step in it, ready for `choose`."""
    _check_keys(given)
    length, action_shape = actor.spec.max_seq_len, actor.spec.action_space.shape or ()

    def earlier(key: str, shape: tuple[int, ...] = ()) -> Array:
        # An empty list, as JSON gives it back, has lost its shape.
        values = given[key] if length > 1 or np.size(given[key]) else np.zeros((0, *shape))
        return checked_numbers(values, (length - 1, *shape), f"`input_dict[{key!r}]`")

    t = np.append(earlier("t"), _previous(given, "t", -1) + 1).astype(np.int64)
    if t[-1] and target_return is not None:
        raise InputError("`target_return` can only be given with an episode's first step.")
    target = given.get("target_return") if target_return is None else target_return
    context = Context(**actor.initial_state(1, target))
    if t[-1]:
        reward = checked_numbers(given["rewards"], (), "`input_dict['rewards']`")
        before = checked_numbers(_previous(given, "returns_to_go", None), (), "`returns_to_go`")
        context.returns_to_go[0, -1] = before - reward
    context.t[0], context.returns_to_go[0, :-1] = t, earlier("returns_to_go")
    context.actions[0, :-1] = earlier("actions", action_shape).reshape(
        context.actions[0, :-1].shape
    )

    def real_steps(part: Array) -> Array:
        if part.shape[:1] != (length,):
            raise InputError(f"`input_dict['obs']` should hold {length} steps, not {part.shape}.")
        return np.asarray(part[t >= 0])

    observations = _by_part(real_steps, actor.spec.observation_space, given["obs"])
    context.obs[0, t >= 0] = actor.flatten(observations, (int((t >= 0).sum()),))
    return context


def checked_action(actor: DTActor, action: Any) -> Array:
    """Flattened."""
    coding = actor.coding
    flat = checked_numbers(action, coding.space.shape or (), "The previous action").reshape(-1)
    if coding.is_discrete and not (flat % 1 == 0 and coding.low <= flat <= coding.high):
        raise InputError(f"The previous action, {action!r}, is not in {coding.space}.")
    return flat


def _check_keys(given: object) -> None:
    if not isinstance(given, Mapping) or not given.keys() >= set(_KEYS):
        raise InputError(
            f"`input_dict` should hold {', '.join(_KEYS)}. Make it with `get_initial_input_dict` "
            "and `get_next_input_dict`."
        )


def _previous(given: InputDict, key: str, default: Any) -> Any:
    return np.ravel(given[key])[-1] if np.size(given[key]) else given.get(_PREVIOUS[key], default)


def _shifted(earlier: Array, newest: Array) -> Array:
    return np.concatenate([earlier.reshape(-1, *newest.shape), newest[None]])[1:]


def _by_part(change: Callable[..., Array], space: Any, *trees: Any) -> Any:
    """Apply `change` to the arrays of nested observations."""
    parts = getattr(space, "spaces", None)
    if parts is None:
        return change(*map(np.asarray, trees))
    try:
        if isinstance(parts, tuple):
            return tuple(_by_part(change, s, *(t[i] for t in trees)) for i, s in enumerate(parts))
        return {key: _by_part(change, s, *(t[key] for t in trees)) for key, s in parts.items()}
    except (KeyError, IndexError, TypeError):
        raise InputError(f"`input_dict['obs']` should have the parts of {space}.") from None
