"""`DTActor.step` in torch, so that it can be exported to ONNX."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast.algorithms.dt.actor import DTActor
from rollcast.policy.onnx.graphs import PolicyGraph, Signature, float_tensor


class DTGraph(PolicyGraph):
    """The state is the last steps and their count, and is all zeros before the first."""

    def __init__(self, actor: DTActor) -> None:
        spec, length = actor.spec, actor.spec.max_seq_len
        others: Signature = {
            "state.obs": ((length, actor.flatten.size), np.float32),
            "state.actions": ((length, len(actor.coding.low)), np.float32),
            "state.steps": ((), np.int64),
        }
        if spec.return_conditioning:
            others["state.returns_to_go"] = ((length,), np.float32)
            others |= {"reward": ((), np.float32), "target_return": ((), np.float32)}
        super().__init__(spec.observation_space, others)
        self.context_length = length
        self.network, self._coding = actor.network, actor.coding
        mean, deviation = actor.network.observation_mean, actor.network.observation_deviation
        self.statistics = (mean.numpy(), deviation.numpy())

    def act(self, obs: Any, others: dict[str, Tensor]) -> tuple[Tensor, ...]:
        earlier_obs, earlier_actions, steps, *conditioning = others.values()
        t = steps[:, None] + torch.arange(1 - self.network.spec.max_seq_len, 1)
        returns = []
        if conditioning:
            earlier, reward, target = conditioning
            returns = [_shifted(earlier, torch.where(steps > 0, earlier[:, -1] - reward, target))]
        batch = {
            "obs": _shifted(earlier_obs, obs),
            "actions": self._encoded(_shifted(earlier_actions, earlier_actions[:, -1])),
            "returns_to_go": (returns[0] if returns else t.float())[..., None],
            "t": t,
            "attention_masks": (t >= 0).float(),
        }
        action = self._decoded(self.network(batch)["actions"][:, -1])
        actions = _shifted(earlier_actions, action.float())
        shaped = action.reshape(-1, *self._coding.space.shape or ())
        return shaped, batch["obs"], actions, steps + 1, *returns

    def _encoded(self, actions: Tensor) -> Tensor:
        coding = self._coding
        if coding.is_discrete:
            return (actions[..., 0].long() - int(coding.low[0])).clamp(0, coding.size - 1)
        center, radius = map(float_tensor, coding.scaling)
        return (actions - center) / radius

    def _decoded(self, outputs: Tensor) -> Tensor:
        coding = self._coding
        if coding.is_discrete:
            return outputs.argmax(1, keepdim=True) + int(coding.low[0])
        center, radius, low, high = map(float_tensor, (*coding.scaling, coding.low, coding.high))
        return torch.minimum(torch.maximum(center + radius * outputs, low), high)


def _shifted(earlier: Tensor, newest: Tensor) -> Tensor:
    return torch.cat([earlier, newest[:, None]], 1)[:, 1:]
