"""An actor-critic as a `Policy`."""

from typing import Any

import numpy as np
import torch

from rollcast.errors import InputError
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.inputs import to_inputs
from rollcast.nn.runtime import CPU
from rollcast.nn.weights import write_weights
from rollcast.policy.actor import Actor, ActorStep
from rollcast.policy.policy import Policy, check_finite_observation
from rollcast.preprocessing.features import MASK, VECTOR
from rollcast.preprocessing.masks import check_mask_argument
from rollcast.preprocessing.memory import ACTION, STARTED, State
from rollcast.preprocessing.observations import checked_numbers
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spec import DEFAULT_POLICY, PolicySpec

_NO_REWARD = np.zeros(1)


class ActorCriticPolicy(Policy):
    """Its `extra` holds `action_logp`, `action_prob`, `action_dist_inputs` and `vf_preds`."""

    onnx_graph_class = "rollcast.policy.onnx.graphs:ActorCriticGraph"

    def __init__(self, actor: Actor, rng: np.random.Generator) -> None:
        super().__init__({DEFAULT_POLICY: actor}, rng)

    @classmethod
    def from_document(cls, document: dict[str, Any], rng: np.random.Generator) -> Policy:
        spec = PolicySpec.saved_in(document)
        stats = RunningMeanStd(**document["normalizers"]["observations"])
        actor = Actor(spec, ActorCritic(spec), stats)
        write_weights(actor.network, document["weights"])
        return cls(actor, rng)

    def _step(
        self,
        actor: Actor,
        state: State,
        observation: Any,
        prev_action: Any,
        prev_reward: float | None,
        action_mask: Any,
        explore: bool | None,
    ) -> ActorStep:
        check_mask_argument(action_mask, actor.spec.action_mask_source)
        features = actor.read(observation, action_mask)
        check_finite_observation(features[VECTOR])
        if actor.read.masks:
            actor.read.masks.require_a_legal_action(features[MASK])
        if state and state[STARTED].item():
            if prev_reward is None and actor.spec.model.lstm_use_prev_reward:
                raise InputError(
                    "After an episode's first step, this policy needs the previous reward."
                )
            if prev_action is not None and ACTION in state:
                encoded, shape = actor.memory.coded(prev_action, ()), state[ACTION].shape[1:]
                state = state | {ACTION: checked_numbers(encoded, shape, "`prev_action`")[None]}
        rewards = _NO_REWARD
        if state and prev_reward is not None:
            rewards = checked_numbers(prev_reward, (), "The reward")[None]
        batch = {key: np.asarray(part)[None] for key, part in features.items()}
        noise = actor.head.noise(self._rng, (1,)) if explore else None
        step = actor.step(batch, state, rewards, noise)
        step.require_finite()
        return step

    @torch.no_grad()
    def _extra(self, actor: Actor, step: ActorStep) -> dict[str, Any]:
        distribution, values = actor.network(to_inputs(actor.normalize(step.inputs), CPU))
        log_prob = distribution.log_prob(torch.from_numpy(step.actions))
        return {
            "action_logp": log_prob.item(),
            "action_prob": log_prob.exp().item(),
            "action_dist_inputs": distribution.inputs()[0].numpy(),
            "vf_preds": values.item(),
        }
