"""An actor-critic as a `Policy`."""

from collections.abc import Sized
from typing import Any

import numpy as np
import torch

from rollcast.errors import InputError, NonFiniteError
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.heads import DiscreteHead
from rollcast.nn.inputs import to_inputs
from rollcast.nn.runtime import CPU
from rollcast.nn.weights import read_weights, write_weights
from rollcast.policy.actor import Actor
from rollcast.policy.policy import Episode, Policy
from rollcast.preprocessing.features import MASK, VECTOR, Features
from rollcast.preprocessing.masks import check_mask_argument
from rollcast.preprocessing.memory import ACTION, STARTED
from rollcast.preprocessing.observations import checked_numbers
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array, Space
from rollcast.preprocessing.spec import DEFAULT_POLICY, PolicySpec


class ActorCriticPolicy(Policy):
    def __init__(self, actor: Actor, rng: np.random.Generator) -> None:
        self.actor, self._rng = actor, rng

    @classmethod
    def from_document(cls, document: dict[str, Any], rng: np.random.Generator) -> Policy:
        spec = PolicySpec.saved_in(document)
        actor = Actor(spec, ActorCritic(spec))
        actor.set_observation_stats(RunningMeanStd(**document["normalizers"]["observations"]))
        write_weights(actor.network, document["weights"])
        return cls(actor, rng)

    def document(self, returns: RunningMeanStd, trained_with: dict[str, Any]) -> dict[str, Any]:
        """What a policy folder holds. The return statistics and settings are for `init_from`."""
        actor = self.actor
        return {
            "spec": actor.spec.as_dict(),
            "trained_with": trained_with,
            "normalizers": {"observations": actor.moments.as_dict(), "returns": returns.as_dict()},
            "weights": read_weights(actor.network),
        }

    @property
    def policy_ids(self) -> list[str]:
        return [DEFAULT_POLICY]

    def only(self, policy_id: str | None) -> Policy:
        if policy_id not in (None, DEFAULT_POLICY):
            raise InputError(f"There is no policy `{policy_id}`: the only one is {DEFAULT_POLICY}.")
        return self

    @property
    def observation_space(self) -> Space:
        return self.actor.spec.observation_space

    @property
    def action_space(self) -> Space:
        return self.actor.spec.action_space

    def get_initial_state(
        self, *, target_return: float | None = None, policy_id: str | None = None
    ) -> list[Array]:
        self.start_episode(target_return, policy_id=policy_id)  # which refuses them
        return [part[0] for part in self.actor.memory.blank(1).values()]

    def start_episode(
        self, target_return: float | None = None, *, policy_id: str | None = None
    ) -> Episode:
        if target_return is not None:
            raise InputError("Only a Decision Transformer takes a `target_return`.")
        return _Episode(self.only(policy_id))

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
    ) -> Any:
        """`extra` holds `action_logp`, `action_prob`, `action_dist_inputs` and `vf_preds`.

        With no state, the observation is an episode's first. `prev_action` is only needed if the
        env was given another action than the one returned. A policy that has no use for the
        previous action and reward takes them so that one loop can drive any policy.
        """
        self.only(policy_id)
        actor, head = self.actor, self.actor.head
        inputs = self._recalled(
            self._read(observation, action_mask), state, prev_action, prev_reward
        )
        obs = actor.normalize(inputs)
        outputs, hidden = actor.act(obs)
        if not np.isfinite(outputs).all():
            raise NonFiniteError("The network's output for this observation is not finite.")
        chosen = (
            head.sample(outputs, head.noise(self._rng, (1,))) if explore else head.mode(outputs)
        )
        actions = head.to_env(chosen)
        action = actions.item() if isinstance(head, DiscreteHead) else actions[0, ...]
        if not (actor.memory.layout or full_fetch):
            return action
        next_state = [part[0] for part in actor.state_after(inputs, hidden, actions).values()]
        return action, next_state, self._extra(obs, chosen) if full_fetch else {}

    def _read(self, observation: Any, mask: Any) -> Features:
        read = self.actor.read
        check_mask_argument(mask, self.actor.spec.action_mask_source)
        seen = read(observation, mask)
        if not np.isfinite(seen[VECTOR]).all():
            raise InputError("The observation holds a NaN or an infinity.")
        if read.masks:
            read.masks.require_a_legal_action(seen[MASK])
        return {key: np.asarray(part)[None] for key, part in seen.items()}

    def _recalled(self, seen: Features, given: Any, action: Any, reward: Any) -> Features:
        memory = self.actor.memory
        is_first = given is None or (isinstance(given, Sized) and not len(given))
        if not memory.layout:
            if not is_first:
                raise InputError("This policy has no memory, so `state` should be empty or None.")
            return seen
        state = memory.blank(1)
        if not is_first and (not isinstance(given, list | tuple) or len(given) != len(state)):
            raise InputError(
                "`state` should be what the last call or `get_initial_state` returned."
            )
        for (key, part), own in zip(state.items(), () if is_first else given, strict=False):
            part[0] = checked_numbers(own, part.shape[1:], f"The `{key}` in `state`")
        if state[STARTED].item():
            if reward is None and self.actor.spec.model.lstm_use_prev_reward:
                raise InputError(
                    "After an episode's first step, this policy needs the previous reward."
                )
            if action is not None and ACTION in state:
                coded = memory.coded(action, ())
                state[ACTION][0] = checked_numbers(coded, state[ACTION].shape[1:], "`prev_action`")
        reward = checked_numbers(0 if reward is None else reward, (), "The reward")
        return memory.recalled(seen, state, reward[None])

    def _extra(self, obs: Features, chosen: Array) -> dict[str, Any]:
        with torch.no_grad():
            distribution, values = self.actor.network(to_inputs(obs, CPU))
            log_prob = distribution.log_prob(torch.from_numpy(chosen))
            return {
                "action_logp": log_prob.item(),
                "action_prob": log_prob.exp().item(),
                "action_dist_inputs": distribution.inputs()[0].numpy(),
                "vf_preds": values.item(),
            }


class _Episode(Episode):
    def __init__(self, policy: Policy) -> None:
        self._policy, self._state = policy, None

    def act(
        self,
        observation: Any,
        reward: float | None = None,
        *,
        explore: bool = False,
        prev_action: Any = None,
        action_mask: Any = None,
    ) -> Any:
        action = self._policy.compute_single_action(
            *(observation, self._state),
            prev_action=prev_action,
            prev_reward=reward,
            explore=explore,
            action_mask=action_mask,
        )
        if isinstance(action, tuple):
            action, self._state, _ = action
        return action
