"""Many optimiser steps of the on-policy update as one CUDA graph."""

import torch
from torch import Tensor

from rollcast.engine.minibatches import ROW_WEIGHTS, gather
from rollcast.nn.inputs import Batch
from rollcast.optim.accelerate import captured, fused
from rollcast.optim.nested import Nested
from rollcast.optim.step import OptimizerStep

_MOST_STEPS = 64  # in one graph. More would only make the capture take longer


class CapturedSteps:
    """Gathers each minibatch from a batch of a fixed shape, and takes a step on it."""

    def __init__(self, step: OptimizerStep, device: torch.device) -> None:
        self._step = step
        self._gather = Nested(gather, lambda flat: fused(flat, device, "Gathering a minibatch"))
        self._replayed = Nested(self._steps, lambda flat: captured(flat, device, "An epoch"))

    def __call__(self, batch: Batch, places: Tensor, weights: Tensor | None) -> list[Tensor]:
        """`places` and any `weights` are [step, row]. Returns blocks of the steps' results."""
        plan = {"places": places} | ({} if weights is None else {ROW_WEIGHTS: weights})
        blocks = zip(*(each.split(_MOST_STEPS) for each in plan.values()), strict=True)
        return [self._replayed(batch, dict(zip(plan, block, strict=True))) for block in blocks]

    def _steps(self, batch: Batch, plan: dict[str, Tensor]) -> Tensor:
        results = []
        for number, places in enumerate(plan["places"]):
            minibatch = self._gather(batch, places)
            if ROW_WEIGHTS in plan:
                minibatch[ROW_WEIGHTS] = plan[ROW_WEIGHTS][number]
            results.append(self._step(minibatch, 1))
        return torch.stack(results)
