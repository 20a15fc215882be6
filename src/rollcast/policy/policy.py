"""A trained policy, usable without Ray."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollcast.errors import InputError, NonFiniteError
from rollcast.policy.actor import Actor
from rollcast.policy.heads import DiscreteHead
from rollcast.policy.moments import Moments
from rollcast.policy.networks import ActorCritic
from rollcast.policy.spaces import Array, Space
from rollcast.policy.spec import PolicySpec
from rollcast.policy.weights import read_weights, write_weights
from rollcast.storage.formats import POLICY
from rollcast.storage.runs import find_policy


class Policy:
    """Maps raw observations to env actions, exactly as evaluation does. Get one with `load`."""

    def __init__(self, actor: Actor, rng: np.random.Generator) -> None:
        self._actor, self._rng = actor, rng

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, seed: int | None = None) -> "Policy":
        """Open a run (its best trial's best checkpoint), a trial, a checkpoint or a policy folder.

        `seed` repeats the actions of `explore=True`.
        """
        return cls(actor_from(read_policy(Path(path))), np.random.default_rng(seed))

    @property
    def observation_space(self) -> Space:
        return self._actor.spec.observation_space

    @property
    def action_space(self) -> Space:
        return self._actor.spec.action_space

    def get_initial_state(self) -> list[Array]:
        """The state to pass with an episode's first observation: empty if there is no memory."""
        return []

    def start_episode(self) -> "Episode":
        return Episode(self)

    def compute_single_action(
        self,
        observation: Any = None,
        state: list[Array] | None = None,
        *,
        prev_action: Any = None,
        prev_reward: float | None = None,
        explore: bool | None = False,
        full_fetch: bool = False,
    ) -> Any:
        """Return the action, or `(action, state, extra)` with `full_fetch=True`.

        The action is greedy unless `explore=True`. `extra` holds `action_logp`, `action_prob`,
        `action_dist_inputs` and `vf_preds`. A feed-forward policy has no use for the previous
        action and reward; it takes them so that one loop can drive any policy.
        """
        if state is not None and len(state):
            raise InputError("This policy has no memory, so `state` should be empty or None.")
        actor, head = self._actor, self._actor.head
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
            distribution, values = self._actor.network(torch.from_numpy(obs))
            log_prob = distribution.log_prob(torch.from_numpy(chosen))
            return {
                "action_logp": log_prob.item(),
                "action_prob": log_prob.exp().item(),
                "action_dist_inputs": distribution.inputs()[0].numpy(),
                "vf_preds": values.item(),
            }


class Episode:
    """One episode's worth of acting. It carries the policy's state from step to step."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def act(self, observation: Any, reward: float | None = None, *, explore: bool = False) -> Any:
        """`reward` is what the previous action earned."""
        return self._policy.compute_single_action(observation, prev_reward=reward, explore=explore)


def policy_document(actor: Actor, returns: Moments, trained_with: dict[str, Any]) -> dict[str, Any]:
    """What a policy folder holds. The return statistics and settings are for `init_from`."""
    return {
        "spec": actor.spec.as_dict(),
        "trained_with": trained_with,
        "normalizers": {"observations": actor.moments.as_dict(), "returns": returns.as_dict()},
        "weights": read_weights(actor.network),
    }


def read_policy(path: Path) -> dict[str, Any]:
    return POLICY.read(find_policy(path.expanduser()))


def actor_from(document: dict[str, Any]) -> Actor:
    try:
        spec = PolicySpec.from_dict(document["spec"])
        actor = Actor(spec, ActorCritic(spec))
        actor.set_moments(Moments(**document["normalizers"]["observations"]))
        write_weights(actor.network, document["weights"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The saved policy is damaged: {error}") from None
    return actor
