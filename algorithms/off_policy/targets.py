"""Target networks: copies that follow the trained networks slowly, to keep TD targets steady."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from rollcast.nn.weights import read_weights, write_weights


class TargetNetworks:
    def __init__(self, pairs: Sequence[tuple[nn.Module, nn.Module]], settings: Any) -> None:
        """Each pair is a target and its source."""
        self._pairs, self._settings = pairs, settings
        self.tensors = [p.data for target, _ in pairs for p in target.parameters()]
        self._sources = [p.data for _, source in pairs for p in source.parameters()]
        self._buffers = [b for t, s in pairs for b in zip(t.buffers(), s.buffers(), strict=True)]
        self._moved_at = 0  # in env steps
        for _, source in pairs:
            self.reset(source)

    def follow(self, env_steps: int) -> None:
        """Call this after each update: θ' ← θ' + τ (θ - θ'), if that is due."""
        if not self._pairs:
            return
        period = self._settings.target_network_update_freq
        if period and env_steps // period == self._moved_at // period:
            return
        torch._foreach_lerp_(self.tensors, self._sources, self._settings.tau)
        self.copy_buffers()
        self._moved_at = env_steps

    def copy_buffers(self) -> None:
        for buffer, source in self._buffers:
            buffer.copy_(source)

    def reset(self, source: nn.Module) -> None:
        """Make the targets of this module, or of a part of it, exact copies."""
        for target, own in self._pairs:
            if any(own is part for part in source.modules()):
                target.load_state_dict(own.state_dict())

    def state(self) -> dict[str, Any]:
        weights = [read_weights(target) for target, _ in self._pairs]
        return {"weights": weights, "moved_at": self._moved_at}

    def load(self, state: dict[str, Any]) -> None:
        for (target, _), weights in zip(self._pairs, state["weights"], strict=True):
            write_weights(target, weights)
        self._moved_at = state["moved_at"]
