"""An actor-critic as a `Policy`."""

from typing import Any

import numpy as np
import torch

from rollcast.errors import InputError, NonFiniteError
from rollcast.policy.actor import Actor
from rollcast.policy.heads import DiscreteHead
from rollcast.policy.moments import Moments
from rollcast.policy.networks import ActorCritic
from rollcast.policy.policy import Episode, Policy
from rollcast.policy.spaces import Array, Space
from rollcast.policy.spec import DEFAULT_POLICY, PolicySpec
from rollcast.policy.weights import read_weights, write_weights


class FeedForwardPolicy(Policy):
    def __init__(self, actor: Actor, rng: np.random.Generator) -> None:
        self.actor, self._rng = actor, rng

    @classmethod
    def from_document(cls, document: dict[str, Any], rng: np.random.Generator) -> Policy:
        spec = PolicySpec.saved_in(document)
        actor = Actor(spec, ActorCritic(spec))
        actor.set_moments(Moments(**document["normalizers"]["observations"]))
        write_weights(actor.network, document["weights"])
        return cls(actor, rng)

    def document(self, returns: Moments, trained_with: dict[str, Any]) -> dict[str, Any]:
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
        return []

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
    ) -> Any:
        """`extra` holds `action_logp`, `action_prob`, `action_dist_inputs` and `vf_preds`.

        This policy has no use for the previous action and reward. It takes them so that one loop
        can drive any policy.
        """
        self.only(policy_id)
        if state is not None and len(state):
            raise InputError("This policy has no memory, so `state` should be empty or None.")
        actor, head = self.actor, self.actor.head
        flat = actor.flatten(observation)
        if not np.isfinite(flat).all():
            raise InputError("The observation holds a NaN or an infinity.")
        obs = actor.normalize(flat)[None]
        outputs = actor.outputs(obs)
        if not np.isfinite(outputs).all():
            raise NonFiniteError("The network's output for this observation is not finite.")
        chosen = (
            head.sample(outputs, head.noise(self._rng, (1,))) if explore else head.mode(outputs)
        )
        action = head.to_env(chosen)[0, ...]
        if isinstance(head, DiscreteHead):
            action = action.item()
        return (action, [], self._extra(obs, chosen)) if full_fetch else action

    def _extra(self, obs: Array, chosen: Array) -> dict[str, Any]:
        with torch.no_grad():
            distribution, values = self.actor.network(torch.from_numpy(obs))
            log_prob = distribution.log_prob(torch.from_numpy(chosen))
            return {
                "action_logp": log_prob.item(),
                "action_prob": log_prob.exp().item(),
                "action_dist_inputs": distribution.inputs()[0].numpy(),
                "vf_preds": values.item(),
            }


class _Episode(Episode):
    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def act(
        self,
        observation: Any,
        reward: float | None = None,
        *,
        explore: bool = False,
        prev_action: Any = None,
    ) -> Any:
        return self._policy.compute_single_action(observation, explore=explore)
