"""A trained Decision Transformer as a `Policy`. Multi-agent data gives one for each policy id."""

from typing import Any

import numpy as np

from rollcast.algorithms.dt import input_dicts
from rollcast.algorithms.dt.actor import DTActor
from rollcast.algorithms.dt.input_dicts import InputDict
from rollcast.algorithms.dt.network import DecisionTransformer
from rollcast.algorithms.dt.spec import specs_in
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


class DTPolicy(Policy):
    onnx_graph_class = "rollcast.algorithms.dt.onnx_graph:DTGraph"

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
        return input_dicts.initial(self.actor_of(policy_id), observation, target_return)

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
        return input_dicts.following(actor, input_dict, prev_action, prev_reward, next_obs, extra)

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
            context = input_dicts.as_context(actor, input_dict, target_return)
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
        state["actions"][0, -1] = input_dicts.checked_action(actor, action)
    flat = actor.flatten(observation)
    _require_finite(flat)
    step = actor.step({VECTOR: flat[None]}, state, reward[None], rng)
    step.require_finite()
    return step


def _require_finite(observations: Array) -> None:
    if not np.isfinite(observations).all():
        raise InputError("The observation holds a NaN or an infinity.")
