"""The `Policy` of actor-critics."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch

from rollcast.errors import InputError
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.inputs import to_inputs
from rollcast.nn.runtime import CPU
from rollcast.nn.weights import write_weights
from rollcast.policy.actor import Actor, ActorStep
from rollcast.policy.documents import networks_in
from rollcast.policy.policy import BatchPolicy, Policy, Row, checked_features
from rollcast.preprocessing.features import Features
from rollcast.preprocessing.memory import ACTION, STARTED, State
from rollcast.preprocessing.observations import checked_numbers
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import DEFAULT_POLICY, PolicySpec

_NO_REWARD = np.zeros(1)


class ActorCriticPolicy(BatchPolicy):
    """Its `extra` holds `action_logp`, `action_prob`, `action_dist_inputs` and `vf_preds`.

    There are no `vf_preds` without a critic, or with one that needs the env's state or keys of
    its own. A Q-network gives `q_values` in their place.
    """

    onnx_graph_class = "rollcast.policy.onnx.graphs:ActorCriticGraph"

    def __init__(
        self,
        actors: Actor | Mapping[str, Actor],
        rng: np.random.Generator,
        agents: Mapping[Hashable, str] | None = None,
    ) -> None:
        super().__init__(
            {DEFAULT_POLICY: actors} if isinstance(actors, Actor) else actors, rng, agents
        )

    @classmethod
    def from_document(cls, document: dict[str, Any], rng: np.random.Generator) -> Policy:
        actors = {}
        for policy_id, own in networks_in(document).items():
            spec, stats = PolicySpec.saved_in(own), own["normalizers"]["observations"]
            actors[policy_id] = Actor(spec, ActorCritic(spec), RunningMeanStd(**stats))
            write_weights(actors[policy_id].network, own["weights"])
        return cls(actors, rng, dict(document["spec"].get("agents", ())))

    def _checked(
        self,
        actor: Actor,
        state: State,
        observation: Any,
        prev_action: Any,
        prev_reward: float | None,
        action_mask: Any,
    ) -> Row:
        features = checked_features(actor, observation, action_mask)
        if state and state[STARTED].item():
            if prev_reward is None and actor.spec.model.lstm_use_prev_reward:
                raise InputError(
                    "After an episode's first step, this policy needs the previous reward."
                )
            if prev_action is not None and ACTION in state:
                encoded, shape = (
                    actor.memory.encode_actions(prev_action, ()),
                    state[ACTION].shape[1:],
                )
                state = state | {ACTION: checked_numbers(encoded, shape, "`prev_action`")[None]}
        rewards = _NO_REWARD
        if state and prev_reward is not None:
            rewards = checked_numbers(prev_reward, (), "The reward")[None]
        return features, state, rewards

    def _act(
        self, actor: Actor, features: Features, state: State, rewards: Array, explore: bool | None
    ) -> ActorStep:
        noise = actor.head.noise(self._rng, rewards.shape) if explore else None
        return actor.step(features, state, rewards, noise, as_if_alone=True)

    @torch.no_grad()
    def _extra(self, actor: Actor, step: ActorStep) -> dict[str, Any]:
        network, inputs = actor.network, to_inputs(actor.normalize(step.inputs), CPU)
        value: dict[str, Any] = {}
        if actor.spec.outputs_q_values:
            distribution = network.distribution(inputs)
            value = {"q_values": network.q_values(inputs)[0].numpy()}
        elif network.central_critic or actor.spec.has_critics_own_keys or not actor.spec.has_critic:
            distribution = network.distribution(inputs)
        else:
            distribution, values = network(inputs)
            value = {"vf_preds": values.item()}
        log_prob = distribution.log_prob(torch.from_numpy(step.actions))
        return {
            "action_logp": log_prob.item(),
            "action_prob": log_prob.exp().item(),
            "action_dist_inputs": distribution.inputs()[0].numpy(),
            **value,
        }
