"""A trained Decision Transformer as a `Policy`. Multi-agent data gives one for each policy id.

Besides a `state`, it takes an `input_dict`, in which callers of RLlib's DT carried the last steps.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollcast.algorithms.dt.actor import Context, DTActor
from rollcast.algorithms.dt.network import DecisionTransformer, specs_in
from rollcast.errors import InputError
from rollcast.nn.weights import write_weights
from rollcast.policy.actor import ActorStep
from rollcast.policy.policy import (
    BatchPolicy,
    Policy,
    Row,
    check_finite_observation,
    checked_features,
    checked_state,
)
from rollcast.preprocessing.action_spaces import flatten_action, is_float_box
from rollcast.preprocessing.features import MASK, Features
from rollcast.preprocessing.memory import State
from rollcast.preprocessing.observations import checked_numbers
from rollcast.preprocessing.spaces import Array

InputDict = dict[str, Any]
_KEYS = ("obs", "actions", "returns_to_go", "rewards", "t")
# With `max_seq_len: 1` there is no past step to hold these values, so they get separate keys.
_PREVIOUS = {"returns_to_go": "prev_returns_to_go", "t": "prev_t"}
_TARGET_TOO_LATE = "`target_return` can only be given with an episode's first step."


class DTPolicy(BatchPolicy):
    onnx_graph_class = "rollcast.algorithms.dt.actor:DTGraph"
    evaluation_envs = 32

    @classmethod
    def from_document(cls, document: dict[str, Any], rng: np.random.Generator) -> "Policy":
        networks = {name: DecisionTransformer(spec) for name, spec in specs_in(document).items()}
        for name, network in networks.items():
            write_weights(network, document["weights"][name])
        actors = {name: DTActor(network) for name, network in networks.items()}
        return cls(actors, rng, dict(document["spec"].get("agents", ())))

    def get_initial_input_dict(
        self, observation: Any, target_return: float | None = None, policy_id: str | None = None
    ) -> InputDict:
        actor = self._actor_of(policy_id)
        past_steps, coding = actor.spec.max_seq_len - 1, actor.coding
        observation, _ = self._in_spaces(actor, observation, None)
        actor.flatten(observation)  # refuses a bad observation now, not at the first action

        def padded(obs: Array) -> Array:
            return np.concatenate([np.zeros((past_steps, *obs.shape), obs.dtype), obs[None]])

        result = {
            "obs": _map_leaves(padded, actor.spec.observation_space, observation),
            "actions": np.zeros((past_steps, *coding.shape), coding.dtype),
            "returns_to_go": np.zeros(past_steps, np.float32),
            "rewards": np.zeros((), np.float32),
            "t": np.full(past_steps, -1, np.int32),
        }
        if target_return is not None:
            result["target_return"] = np.float32(actor.checked_target(target_return))
        return result

    def get_next_input_dict(
        self,
        input_dict: InputDict,
        prev_action: Any,
        prev_reward: float,
        next_obs: Any,
        extra: dict[str, Any],
        policy_id: str | None = None,
    ) -> InputDict:
        actor = self._actor_of(policy_id)
        _check_keys(input_dict)
        if not isinstance(extra, Mapping) or "returns_to_go" not in extra:
            raise InputError(
                "`extra` should be the third value that `compute_single_action` returned."
            )
        next_obs, prev_action = self._in_spaces(actor, next_obs, prev_action)
        actor.flatten(next_obs)
        action = _checked_action(actor, prev_action)
        last = {
            "actions": action.reshape(actor.coding.shape).astype(actor.coding.dtype),
            "returns_to_go": checked_numbers(extra["returns_to_go"], (), "`returns_to_go`"),
            "t": np.array(_previous(input_dict, "t", -1) + 1, np.int32),
        }
        result = {key: _shifted(np.asarray(input_dict[key]), value) for key, value in last.items()}
        if actor.spec.max_seq_len == 1:
            result |= {prev_key: last[key] for key, prev_key in _PREVIOUS.items()}
        return result | {
            "obs": _map_leaves(_shifted, actor.spec.observation_space, input_dict["obs"], next_obs),
            "rewards": checked_numbers(prev_reward, (), "The reward"),
        }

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
        agent_id: Any = None,
        action_mask: Any = None,
        input_dict: InputDict | None = None,
        target_return: float | None = None,
    ) -> Any:
        """Return `(action, state, extra)`, for an `input_dict` or an observation and a state."""
        actor = self._actor_of(policy_id, agent_id)
        if input_dict is None:
            batch = checked_state(actor, state)
            if target_return is not None:
                batch["returns_to_go"][0, -1] = actor.checked_target(target_return)
                if batch["t"][0, -1] >= 0:
                    raise InputError(_TARGET_TOO_LATE)
            step = self._step(
                actor, batch, observation, prev_action, prev_reward, action_mask, explore
            )
        elif any(v is not None for v in (observation, prev_action, prev_reward)) or state:
            raise InputError(
                "`input_dict` holds the observation, action and reward. Give it alone."
            )
        else:
            context = _as_context(actor, input_dict, target_return)
            check_finite_observation(context.obs)
            space = actor.spec.observation_space
            newest = _map_leaves(lambda steps: steps[-1], space, input_dict["obs"])
            legal = checked_features(actor, newest, action_mask).get(MASK)
            step = actor.choose(context, self._rng if explore else None, legal)
            step.require_finite()
        next_state = [part[0] for part in step.state.values()]
        return self._action_of(actor, step), next_state, self._extra(actor, step)

    def _checked(
        self,
        actor: DTActor,
        state: State,
        observation: Any,
        prev_action: Any,
        prev_reward: float | None,
        action_mask: Any,
    ) -> Row:
        features = checked_features(actor, observation, action_mask)
        is_first = state["t"][0, -1] < 0
        if prev_reward is None and not is_first and actor.spec.return_conditioning:
            raise InputError(
                "After an episode's first step, this policy needs the reward of the step before, "
                "to know how much of its target is left."
            )
        reward = checked_numbers(0 if prev_reward is None else prev_reward, (), "The reward")
        if is_first and reward:
            raise InputError(
                "There is a reward, but no step before it. Pass the `state` from the last call."
            )
        if prev_action is not None and not is_first:
            state["actions"][0, -1] = _checked_action(actor, prev_action)
        return features, state, reward[None]

    def _act(
        self, actor: DTActor, features: Features, state: State, rewards: Array, explore: bool | None
    ) -> ActorStep:
        return actor.step(features, state, rewards, self._rng if explore else None)

    def _extra(self, actor: DTActor, step: ActorStep) -> dict[str, Any]:
        returns_to_go = step.state["returns_to_go"][0, -1]
        return {"returns_to_go": returns_to_go, "action_dist_inputs": step.outputs[0]}


def _as_context(actor: DTActor, inputs: InputDict, target_return: float | None) -> Context:
    """Turn an `input_dict` into the context from which `DTActor.choose` picks an action."""
    _check_keys(inputs)
    length, action_shape = actor.spec.max_seq_len, actor.coding.shape

    def earlier(key: str, shape: tuple[int, ...] = ()) -> Array:
        # An empty list, as JSON gives it back, has lost its shape.
        values = inputs[key] if length > 1 or np.size(inputs[key]) else np.zeros((0, *shape))
        return checked_numbers(values, (length - 1, *shape), f"`input_dict[{key!r}]`")

    t = np.append(earlier("t"), _previous(inputs, "t", -1) + 1).astype(np.int64)
    if t[-1] and target_return is not None:
        raise InputError(_TARGET_TOO_LATE)
    target = inputs.get("target_return") if target_return is None else target_return
    context = Context(**actor.initial_state(1, target))
    if t[-1]:
        reward = checked_numbers(inputs["rewards"], (), "`input_dict['rewards']`")
        before = checked_numbers(_previous(inputs, "returns_to_go", None), (), "`returns_to_go`")
        context.returns_to_go[0, -1] = before - reward
    context.t[0] = t
    context.returns_to_go[0, :-1] = earlier("returns_to_go")
    past_actions = context.actions[0, :-1]
    past_actions[:] = earlier("actions", action_shape).reshape(past_actions.shape)

    def real_steps(part: Array) -> Array:
        if part.shape[:1] != (length,):
            raise InputError(f"`input_dict['obs']` should hold {length} steps, not {part.shape}.")
        return np.asarray(part[t >= 0])

    observations = _map_leaves(real_steps, actor.spec.observation_space, inputs["obs"])
    context.obs[0, t >= 0] = actor.flatten(observations, (int((t >= 0).sum()),))
    return context


def _checked_action(actor: DTActor, action: Any) -> Array:
    """Return the action flattened, or refuse it if it does not fit the action space."""
    coding = actor.coding
    if not (coding.is_discrete or is_float_box(coding.space)):
        action = flatten_action(coding.space, action, "previous action").reshape(coding.shape)
    flat = checked_numbers(action, coding.shape, "The previous action").reshape(-1)
    if coding.is_discrete and not (flat % 1 == 0 and coding.low <= flat <= coding.high):
        raise InputError(f"The previous action, {action!r}, is not in {coding.space}.")
    return flat


def _check_keys(inputs: object) -> None:
    if not isinstance(inputs, Mapping) or not inputs.keys() >= set(_KEYS):
        raise InputError(
            f"`input_dict` should hold {', '.join(_KEYS)}. Make it with `get_initial_input_dict` "
            "and `get_next_input_dict`."
        )


def _previous(inputs: InputDict, key: str, default: Any) -> Any:
    values = np.ravel(inputs[key])
    return values[-1] if values.size else inputs.get(_PREVIOUS[key], default)


def _shifted(earlier: Array, newest: Array) -> Array:
    return np.concatenate([earlier.reshape(-1, *newest.shape), newest[None]])[1:]


def _map_leaves(fn: Callable[..., Array], space: Any, *trees: Any) -> Any:
    """Apply `fn` to each array of observations from a nested space."""
    parts = getattr(space, "spaces", None)
    if parts is None:
        return fn(*map(np.asarray, trees))
    try:
        if isinstance(parts, tuple):
            return tuple(_map_leaves(fn, s, *(t[i] for t in trees)) for i, s in enumerate(parts))
        return {key: _map_leaves(fn, s, *(t[key] for t in trees)) for key, s in parts.items()}
    except (KeyError, IndexError, TypeError):
        raise InputError(f"`input_dict['obs']` should have the parts of {space}.") from None
