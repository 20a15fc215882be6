"""An actor-critic as a `Policy`."""

from collections.abc import Sized
from typing import Any

import numpy as np
import torch

from rollcast.errors import InputError
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.inputs import to_inputs
from rollcast.nn.runtime import CPU
from rollcast.nn.weights import write_weights
from rollcast.policy.actor import Actor
from rollcast.policy.policy import Episode, Policy
from rollcast.preprocessing.features import MASK, VECTOR, Features
from rollcast.preprocessing.masks import check_mask_argument
from rollcast.preprocessing.memory import ACTION, STARTED, State
from rollcast.preprocessing.observations import checked_numbers
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array, Space
from rollcast.preprocessing.spec import DEFAULT_POLICY, PolicySpec

_NO_REWARD = np.zeros(1)


class ActorCriticPolicy(Policy):
    onnx_graph_class = "rollcast.policy.onnx.graphs:ActorCriticGraph"

    def __init__(self, actor: Actor, rng: np.random.Generator) -> None:
        self._actor, self._rng = actor, rng

    @classmethod
    def from_document(cls, document: dict[str, Any], rng: np.random.Generator) -> Policy:
        spec = PolicySpec.saved_in(document)
        actor = Actor(spec, ActorCritic(spec))
        actor.set_observation_stats(RunningMeanStd(**document["normalizers"]["observations"]))
        write_weights(actor.network, document["weights"])
        return cls(actor, rng)

    @property
    def actor(self) -> Actor:
        return self._actor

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
        state = self.only(policy_id).actor.initial_state(1, target_return)
        return [part[0] for part in state.values()]

    def start_episode(
        self, target_return: float | None = None, *, policy_id: str | None = None
    ) -> Episode:
        return _Episode(
            self, self.get_initial_state(target_return=target_return, policy_id=policy_id)
        )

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
        actor = self.actor
        observations = self._read(observation, action_mask)
        previous, reward = self._checked_state(state, prev_action, prev_reward)
        noise = actor.head.noise(self._rng, (1,)) if explore else None
        step = actor.step(observations, previous, reward, noise)
        step.require_finite()
        action = step.action_of(0, actor.spec.action_space)
        if not (step.state or full_fetch):
            return action
        extra = self._extra(actor.normalize(step.inputs), step.actions) if full_fetch else {}
        return action, [part[0] for part in step.state.values()], extra

    def _read(self, observation: Any, mask: Any) -> Features:
        read = self.actor.read
        check_mask_argument(mask, self.actor.spec.action_mask_source)
        seen = read(observation, mask)
        if not np.isfinite(seen[VECTOR]).all():
            raise InputError("The observation holds a NaN or an infinity.")
        if read.masks:
            read.masks.require_a_legal_action(seen[MASK])
        return {key: np.asarray(part)[None] for key, part in seen.items()}

    def _checked_state(self, given: Any, action: Any, reward: Any) -> tuple[State, Array]:
        """Turn the caller's state, previous action and reward into a batch of one."""
        memory = self.actor.memory
        is_first = given is None or (isinstance(given, Sized) and not len(given))
        if not memory.layout:
            if not is_first:
                raise InputError("This policy has no memory, so `state` should be empty or None.")
            return {}, _NO_REWARD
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
        return state, reward[None]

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
    def __init__(self, policy: Policy, state: list[Array]) -> None:
        self._policy, self._state = policy, state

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
            observation,
            self._state,
            prev_action=prev_action,
            prev_reward=reward,
            explore=explore,
            action_mask=action_mask,
        )
        if isinstance(action, tuple):
            action, self._state, _ = action
        return action
