"""`Actor.step` in torch: a pure function, which can be compiled, captured or exported."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollcast.envs.tensor.reader import TensorFlattener
from rollcast.policy.actor import Actor
from rollcast.preprocessing.action_spaces import ActionPart, action_parts, is_nested
from rollcast.preprocessing.actions import ActionCoding
from rollcast.preprocessing.features import Features
from rollcast.preprocessing.masks import ILLEGAL
from rollcast.preprocessing.memory import ACTION, State
from rollcast.preprocessing.normalizer import Normalizer
from rollcast.preprocessing.spec import PolicySpec


class TensorActorStep(NamedTuple):
    """Like `ActorStep`, but for the form of the env's actions."""

    env_actions: list[Tensor]  # each part of the action in its shape, as float32 or int64
    state: State
    inputs: Features
    outputs: Tensor
    actions: Tensor


class TensorActor:
    """Acts with an actor's network, on that network's device."""

    def __init__(self, actor: Actor) -> None:
        self.actor, self._device = actor, (device := actor.network.device)
        parts = action_parts(actor.spec.action_space)
        self._decoders = [_decoder(part, actor.spec, device) for part in parts]
        self._followed = actor.normalizer
        self.statistics = torch.tensor(np.array(actor.normalizer), device=device)
        if ACTION in actor.memory.layout:
            self._flatteners = [TensorFlattener(part.space, device) for part in parts]
            self._action_scaling = torch.tensor(actor.memory.action_scaling, device=device).float()

    def follow_statistics(self) -> None:
        """Take the actor's present observation statistics. Its weights need no such call."""
        actor = self.actor
        if actor.spec.normalize_observations and actor.normalizer is not self._followed:
            self._followed = actor.normalizer
            self.statistics.copy_(torch.from_numpy(np.array(actor.normalizer)), non_blocking=True)

    def initial_state(self, count: int) -> State:
        zeros = self.actor.memory.initial_state(0).items()
        return {
            key: torch.zeros(
                count, *part.shape[1:], dtype=torch.from_numpy(part).dtype, device=self._device
            )
            for key, part in zeros
        }

    def normalize(self, inputs: Features) -> Features:
        if not self.actor.spec.normalize_observations:
            return inputs
        return Normalizer._make(self.statistics.unbind()).apply(inputs)

    def step(
        self,
        observations: Features,
        state: State,
        rewards: Any,
        noise: Tensor | None = None,
        at_random: bool = False,
    ) -> TensorActorStep:
        """Choose greedy actions, or sample them if there is `noise`, as `head.draw` gives it."""
        memory = self.actor.memory
        inputs = memory.add_to_inputs(observations, state, rewards, torch)
        outputs, hidden, actions = self.choose(inputs, noise, at_random)
        rows = actions if actions.ndim > 1 else actions[:, None]
        parts, encoded = [decode(rows) for decode in self._decoders], None
        if ACTION in state:
            pairs = zip(self._flatteners, parts, strict=True)
            flat = torch.cat([flatten(part) for flatten, part in pairs], 1)
            encoded = (flat - self._action_scaling[0]) / self._action_scaling[1]
        if state:
            state = memory.next_state(inputs, hidden, encoded, torch.ones_like(outputs[:, :1]))
        return TensorActorStep(parts, state, inputs, outputs, actions)

    def choose(
        self, inputs: Features, noise: Tensor | None, at_random: bool = False
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Return the network's outputs, its next hidden state, and the actions before decoding."""
        head = self.actor.head
        outputs, hidden = self.actor.network.act(self.normalize(inputs))
        if at_random:
            outputs = torch.where(outputs <= ILLEGAL, outputs, 0)
        return outputs, hidden, head.mode(outputs) if noise is None else head.sample(outputs, noise)

    def joined(self, parts: list[Tensor]) -> Tensor:
        """Return `env_actions` as `Actor` has them, which is flat for a Dict or Tuple."""
        if not is_nested(self.actor.spec.action_space):
            return parts[0]
        return torch.cat([part.reshape(part.shape[0], -1).double() for part in parts], 1)


def _decoder(
    part: ActionPart, spec: PolicySpec, device: torch.device
) -> Callable[[Tensor], Tensor]:
    """Return the function from a head's flat actions to this part of the env's."""
    shape = (-1, *part.space.shape)
    if not part.is_continuous:
        starts = torch.tensor(part.starts, device=device)
        return lambda rows: (rows[:, part.columns].long() + starts).reshape(shape)
    coding = ActionCoding(part.space, spec.normalize_actions)
    center, radius, low, high = (
        torch.tensor(each, dtype=torch.float32, device=device)
        for each in (*coding.scaling, coding.low, coding.high)
    )

    def decode(rows: Tensor) -> Tensor:
        own = rows[:, part.columns]
        scaled = center + radius * (own.tanh() if spec.model.squash_actions else own)
        return torch.minimum(torch.maximum(scaled, low), high).reshape(shape)

    return decode
