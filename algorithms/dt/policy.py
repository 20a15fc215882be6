"""A trained Decision Transformer as a `Policy`. Multi-agent data gives one for each policy id.

Besides a `state`, it takes an `input_dict`, in which callers of RLlib's DT carried the last steps.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollcast.algorithms.dt.actor import Context, DTActor
from rollcast.algorithms.dt.network import DecisionTransformer, specs_in
from rollcast.errors import InputError, suggestion
from rollcast.nn.weights import write_weights
from rollcast.policy.actor import ActorStep
from rollcast.policy.policy import Episode, Policy
from rollcast.preprocessing.features import VECTOR
from rollcast.preprocessing.masks import check_mask_argument
from rollcast.preprocessing.memory import State
from rollcast.preprocessing.observations import checked_numbers
from rollcast.preprocessing.spaces import Array, Space
from rollcast.preprocessing.spec import DEFAULT_POLICY

InputDict = dict[str, Any]
_KEYS = ("obs", "actions", "returns_to_go", "rewards", "t")
# With a context of 1 there is no earlier step to hold these, so they have keys of their own.
_PREVIOUS = {"returns_to_go": "prev_returns_to_go", "t": "prev_t"}


class DTPolicy(Policy):
    onnx_graph_class = "rollcast.algorithms.dt.actor:DTGraph"

    def __init__(self, actors: dict[str, DTActor], rng: np.random.Generator) -> None:
        self._actors, self._rng = actors, rng

    @classmethod
    def from_document(cls, document: dict[str, Any], rng: np.random.Generator) -> "Policy":
        networks = {name: DecisionTransformer(spec) for name, spec in specs_in(document).items()}
        for name, network in networks.items():
            write_weights(network, document["weights"][name])
        return cls({name: DTActor(network) for name, network in networks.items()}, rng)

    @property
    def policy_ids(self) -> list[str]:
        return list(self._actors)

    def only(self, policy_id: str | None) -> "DTPolicy":
        name = self._chosen(policy_id)
        return DTPolicy({name: self._actors[name]}, self._rng)

    @property
    def actor(self) -> DTActor:
        return self.actor_of(None)

    def actor_of(self, policy_id: str | None) -> DTActor:
        return self._actors[self._chosen(policy_id)]

    def _chosen(self, policy_id: str | None) -> str:
        if len(self._actors) == 1 and policy_id in (None, DEFAULT_POLICY):
            return self.policy_ids[0]
        if policy_id is None or policy_id not in self._actors:
            problem = f"There is no policy `{policy_id}`" if policy_id else "`policy_id` is needed"
            hint = suggestion(policy_id or "", self._actors)
            raise InputError(f"{problem}: the policies are {', '.join(self._actors)}.{hint}")
        return policy_id

    @property
    def observation_space(self) -> Space:
        return self.actor.spec.observation_space

    @property
    def action_space(self) -> Space:
        return self.actor.spec.action_space

    def get_initial_state(
        self, *, target_return: float | None = None, policy_id: str | None = None
    ) -> list[Array]:
        state = self.actor_of(policy_id).initial_state(1, target_return)
        return [column[0] for column in state.values()]

    def start_episode(
        self, target_return: float | None = None, *, policy_id: str | None = None
    ) -> Episode:
        return _Episode(self.actor_of(policy_id), target_return, self._rng)

    def get_initial_input_dict(
        self, observation: Any, target_return: float | None = None, policy_id: str | None = None
    ) -> InputDict:
        return initial(self.actor_of(policy_id), observation, target_return)

    def get_next_input_dict(
        self,
        input_dict: InputDict,
        prev_action: Any,
        prev_reward: float,
        next_obs: Any,
        extra: dict[str, Any],
        policy_id: str | None = None,
    ) -> InputDict:
        actor = self.actor_of(policy_id)
        return following(actor, input_dict, prev_action, prev_reward, next_obs, extra)

    def compute_single_action(
        self,
        observation: Any = None,
        state: list[Array] | None = None,
        *,
        prev_action: Any = None,
        prev_reward: float | None = None,
        explore: bool | None = False,
        full_fetch: bool = False,
        policy_id: str | None = None,
        action_mask: Any = None,
        input_dict: InputDict | None = None,
        target_return: float | None = None,
    ) -> Any:
        """Return `(action, state, extra)`, for an `input_dict` or for an observation and a state.

        With no state, the observation is an episode's first. `prev_action` is only needed if the
        env was given another action than the one returned.
        """
        actor = self.actor_of(policy_id)
        check_mask_argument(action_mask, "none")
        rng = self._rng if explore else None
        if input_dict is None:
            previous = _checked_state(actor, state, target_return)
            step = _step(actor, previous, observation, prev_action, prev_reward, rng)
        elif any(v is not None for v in (observation, prev_action, prev_reward)) or state:
            raise InputError(
                "`input_dict` holds the observation, action and reward. Give it alone."
            )
        else:
            context = as_context(actor, input_dict, target_return)
            _require_finite(context.obs)
            step = actor.choose(context, rng)
            step.require_finite()
        next_state = {name: column[0] for name, column in step.state.items()}
        extra = {
            "returns_to_go": next_state["returns_to_go"][-1],
            "action_dist_inputs": step.outputs[0],
        }
        return step.action_of(0, actor.spec.action_space), list(next_state.values()), extra


class _Episode(Episode):
    def __init__(self, actor: DTActor, target: float | None, rng: np.random.Generator):
        self._actor, self._state, self._rng = actor, actor.initial_state(1, target), rng

    def act(
        self,
        observation: Any,
        reward: float | None = None,
        *,
        explore: bool = False,
        prev_action: Any = None,
        action_mask: Any = None,
    ) -> Any:
        check_mask_argument(action_mask, "none")
        rng = self._rng if explore else None
        step = _step(self._actor, self._state, observation, prev_action, reward, rng)
        self._state = step.state  # only now, so that a refused step leaves the episode as it was
        return step.action_of(0, self._actor.spec.action_space)


def _checked_state(actor: DTActor, given: Any, target_return: float | None) -> State:
    """Turn the state that a caller passed into a batch of one."""
    state = actor.initial_state(1, target_return)
    if given is None or (isinstance(given, list | tuple) and not given):
        return state
    if not isinstance(given, list | tuple) or len(given) != len(state):
        raise InputError("`state` should be what the last call or `get_initial_state` returned.")
    target = state["returns_to_go"][0, -1]
    for (name, column), own in zip(state.items(), given, strict=True):
        column[0] = checked_numbers(own, column.shape[1:], f"The `{name}` in `state`")
    if target_return is not None:
        if state["t"][0, -1] >= 0:
            raise InputError("`target_return` can only be given with an episode's first step.")
        state["returns_to_go"][0, -1] = target
    return state


def _step(
    actor: DTActor,
    state: State,
    observation: Any,
    action: Any,
    reward: Any,
    rng: np.random.Generator | None,
) -> ActorStep:
    """Check what a caller passed for one episode, and act on it."""
    is_first = state["t"][0, -1] < 0
    if reward is None and not is_first and actor.spec.return_conditioning:
        raise InputError(
            "After an episode's first step, this policy needs the reward of the step before, to "
            "know how much of its target is left."
        )
    reward = checked_numbers(0 if reward is None else reward, (), "The reward")
    if is_first and reward:
        raise InputError(
            "There is a reward, but no step before it. Pass the `state` from the last call."
        )
    if action is not None and not is_first:
        state["actions"][0, -1] = checked_action(actor, action)
    flat = actor.flatten(observation)
    _require_finite(flat)
    step = actor.step({VECTOR: flat[None]}, state, reward[None], rng)
    step.require_finite()
    return step


def _require_finite(observations: Array) -> None:
    if not np.isfinite(observations).all():
        raise InputError("The observation holds a NaN or an infinity.")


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
