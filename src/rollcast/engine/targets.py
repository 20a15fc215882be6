"""Target networks: copies that follow the trained networks slowly, to keep TD targets steady."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rollcast.nn.weights import read_weights, write_weights

_DEFAULT_TAU = 0.005  # for an algorithm that has no such setting


class MovingAverage:
    """Keeps a target's weights at an exponential moving average of the trained ones.

    w ← 1 + β w,  θ' ← θ' + (θ - θ') / w  (Hilton et al. 2021, arXiv:2110.00641, appendix B)
    """

    def __init__(self, target: nn.Module, source: nn.Module, decay: Tensor) -> None:
        self.target, self._source, self._decay = target, source, decay
        self._total = torch.ones_like(decay)

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        weights = {f"{prefix}.{name}": p.data for name, p in self.target.named_parameters()}
        return weights | {f"{prefix}_total": self._total}

    @torch.no_grad()
    def update(self) -> None:
        self._total.mul_(self._decay).add_(1)
        share = self._total.reciprocal()
        pairs = zip(self.target.parameters(), self._source.parameters(), strict=True)
        for average, source in pairs:
            average.lerp_(source, share)
        self.copy_buffers()

    def copy_buffers(self) -> None:
        for buffer, source in zip(self.target.buffers(), self._source.buffers(), strict=True):
            buffer.copy_(source)

    def reset(self) -> None:
        self.target.load_state_dict(self._source.state_dict())
        self._total.fill_(1)


class TargetNetworks:
    def __init__(self, pairs: Sequence[tuple[nn.Module, nn.Module]], settings: Any) -> None:
        """Each pair is a target and its source."""
        self._pairs, self.tau = pairs, getattr(settings, "tau", _DEFAULT_TAU)
        self.period = getattr(settings, "target_network_update_freq", 0)
        self.tensors = [p.data for target, _ in pairs for p in target.parameters()]
        self._sources = [p.data for _, source in pairs for p in source.parameters()]
        self._buffers = [b for t, s in pairs for b in zip(t.buffers(), s.buffers(), strict=True)]
        self.moved_at = 0  # in env steps
        self.reset()

    def follow(self, env_steps: int) -> None:
        """Call this after each update, to move the targets if that is due."""
        if self.claim_move(env_steps):
            self.move()

    def claim_move(self, env_steps: int) -> bool:
        """Return whether a move is due after an update, and count it as made."""
        period = self.period
        if not self._pairs or (period and env_steps // period == self.moved_at // period):
            return False
        self.moved_at = env_steps
        return True

    def move(self, tau: Tensor | None = None) -> None:
        """θ' ← θ' + τ (θ - θ'). A pack gives each member's `tau`, which is 0 for no move."""
        if tau is None:
            torch._foreach_lerp_(self.tensors, self._sources, self.tau)
            self.copy_buffers()
            return
        for target, source in zip(self.tensors, self._sources, strict=True):
            target.lerp_(source, tau)
        for buffer, source in self._buffers:
            buffer.copy_(source.where(tau > 0, buffer))

    def copy_buffers(self) -> None:
        for buffer, source in self._buffers:
            buffer.copy_(source)

    def reset(self) -> None:
        for target, source in self._pairs:
            target.load_state_dict(source.state_dict())

    def state(self) -> dict[str, Any]:
        weights = [read_weights(target) for target, _ in self._pairs]
        return {"weights": weights, "moved_at": self.moved_at}

    def load(self, state: dict[str, Any]) -> None:
        if len(state["weights"]) != len(self._pairs):  # new settings have added or removed some
            return
        for (target, _), weights in zip(self._pairs, state["weights"], strict=True):
            write_weights(target, weights)
        self.moved_at = state["moved_at"]
