"""A trained Decision Transformer as a `Policy`. Multi-agent data gives one for each policy id."""

from typing import Any

import numpy as np

from rollcast.algorithms.dt import input_dicts
from rollcast.algorithms.dt.actor import Context, DTActor
from rollcast.algorithms.dt.input_dicts import InputDict
from rollcast.algorithms.dt.network import DecisionTransformer
from rollcast.algorithms.dt.spec import KIND, specs_in
from rollcast.errors import InputError, suggestion
from rollcast.nn.weights import read_weights, write_weights
from rollcast.policy.policy import Episode, Policy
from rollcast.preprocessing.masks import check_mask_argument
from rollcast.preprocessing.observations import checked_numbers
from rollcast.preprocessing.spaces import Array, Space
from rollcast.preprocessing.spec import DEFAULT_POLICY


class DTPolicy(Policy):
    def __init__(self, actors: dict[str, DTActor], rng: np.random.Generator) -> None:
        self._actors, self._rng = actors, rng

    @classmethod
    def from_document(cls, document: dict[str, Any], rng: np.random.Generator) -> "Policy":
        networks = {name: DecisionTransformer(spec) for name, spec in specs_in(document).items()}
        for name, network in networks.items():
            write_weights(network, document["weights"][name])
        return cls({name: DTActor(network) for name, network in networks.items()}, rng)

    def document(self, trained_with: dict[str, Any]) -> dict[str, Any]:
        actors = self._actors.items()
        return {
            "spec": {"kind": KIND, "policies": {name: a.spec.as_dict() for name, a in actors}},
            "trained_with": trained_with,
            "weights": {name: read_weights(actor.network) for name, actor in actors},
        }

    @property
    def policy_ids(self) -> list[str]:
        return list(self._actors)

    def only(self, policy_id: str | None) -> "DTPolicy":
        name = self._chosen(policy_id)
        return DTPolicy({name: self._actors[name]}, self._rng)

    def actor(self, policy_id: str | None = None) -> DTActor:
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
        return self.actor().spec.observation_space

    @property
    def action_space(self) -> Space:
        return self.actor().spec.action_space

    def get_initial_state(
        self, *, target_return: float | None = None, policy_id: str | None = None
    ) -> list[Array]:
        return [column[0] for column in self.actor(policy_id).begin(1, target_return)]

    def start_episode(
        self, target_return: float | None = None, *, policy_id: str | None = None
    ) -> Episode:
        return _Episode(self.actor(policy_id), target_return, self._rng)

    def get_initial_input_dict(
        self, observation: Any, target_return: float | None = None, policy_id: str | None = None
    ) -> InputDict:
        return input_dicts.initial(self.actor(policy_id), observation, target_return)

    def get_next_input_dict(
        self,
        input_dict: InputDict,
        prev_action: Any,
        prev_reward: float,
        next_obs: Any,
        extra: dict[str, Any],
        policy_id: str | None = None,
    ) -> InputDict:
        actor = self.actor(policy_id)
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
        actor = self.actor(policy_id)
        check_mask_argument(action_mask, "none")
        if input_dict is None:
            context = _restored(actor, state, target_return)
            context = _advanced(actor, context, observation, prev_action, prev_reward)
        elif any(v is not None for v in (observation, prev_action, prev_reward)) or state:
            raise InputError(
                "`input_dict` holds the observation, action and reward. Give it alone."
            )
        else:
            context = input_dicts.as_context(actor, input_dict, target_return)
        action, outputs = _choose(actor, context, self._rng if explore else None)
        extra = {"returns_to_go": context.returns_to_go[0, -1], "action_dist_inputs": outputs}
        return action, [column[0] for column in context], extra


class _Episode(Episode):
    def __init__(self, actor: DTActor, target: float | None, rng: np.random.Generator):
        self._actor, self._context, self._rng = actor, actor.begin(1, target), rng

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
        context = _advanced(self._actor, self._context, observation, prev_action, reward)
        action, _ = _choose(self._actor, context, self._rng if explore else None)
        self._context = context  # only now, so that a refused step leaves the episode as it was
        return action


def _choose(actor: DTActor, context: Context, rng: np.random.Generator | None) -> tuple[Any, Array]:
    if not np.isfinite(context.obs).all():
        raise InputError("The observation holds a NaN or an infinity.")
    actions, outputs = actor.choose(context, rng)
    return actions[0].item() if actor.coding.is_discrete else actions[0, ...], outputs[0]


def _restored(actor: DTActor, state: Any, target_return: float | None) -> Context:
    context = actor.begin(1, target_return)
    if state is None or (isinstance(state, list | tuple) and not state):
        return context
    if not isinstance(state, list | tuple) or len(state) != len(context):
        raise InputError("`state` should be what the last call or `get_initial_state` returned.")
    target = context.returns_to_go[0, -1]
    for column, name, given in zip(context, Context._fields, state, strict=True):
        column[0] = checked_numbers(given, column.shape[1:], f"The `{name}` in `state`")
    if target_return is not None:
        if context.t[0, -1] >= 0:
            raise InputError("`target_return` can only be given with an episode's first step.")
        context.returns_to_go[0, -1] = target
    return context


def _advanced(
    actor: DTActor, context: Context, observation: Any, action: Any, reward: Any
) -> Context:
    is_first = context.t[0, -1] < 0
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
        context.actions[0, -1] = input_dicts.checked_action(actor, action)
    return context.advanced(actor.flatten(observation)[None], reward[None])
