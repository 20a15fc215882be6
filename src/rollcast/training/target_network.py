"""A softly updated copy of the network."""

import copy

import torch
from torch import Tensor

from rollcast.nn.actor_critic import ActorCritic


class TargetNetwork:
    """Its weights are the mean of the network's after every step so far, weighted by decayᵃᵍᵉ.

    w ← 1 + β w,  θ' ← θ' + (θ - θ') / w  (Hilton et al. 2021, arXiv:2110.00641, appendix B)
    """

    def __init__(self, source: ActorCritic, decay: Tensor) -> None:
        self._source, self._decay = source, decay
        self.network = copy.deepcopy(source).requires_grad_(False)
        if source.trunk.custom:
            self.network.eval()
        self._total = torch.ones_like(decay)
        self.state: dict[str, Tensor] = {
            f"target.{name}": p for name, p in self.network.named_parameters()
        }
        self.state["target_total"] = self._total

    @torch.no_grad()
    def follow(self) -> None:
        self._total.mul_(self._decay).add_(1)
        share = self._total.reciprocal()
        for own, source in zip(self.network.parameters(), self._source.parameters(), strict=True):
            own.lerp_(source, share)
        self.take_buffers()

    def take_buffers(self) -> None:
        for buffer, present in zip(self.network.buffers(), self._source.buffers(), strict=True):
            buffer.copy_(present)

    def restart(self) -> None:
        self.network.load_state_dict(self._source.state_dict())
        self._total.fill_(1)
