"""The optimiser step that every algorithm takes: eager, compiled, or captured as a CUDA graph."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rollcast.errors import InputError, NonFiniteError
from rollcast.settings.compiler import require_compiler
from rollcast.training.collectives import Collectives
from rollcast.training.compiled_step import CompiledFunction, CudaGraphFunction, Function
from rollcast.training.optimizer import GRADIENT_NORM, FlatAdam
from rollcast.training.trainer import Batch

TOTAL_LOSS = "total_loss"
ByStep = dict[str, list[float]]


class OptimizerStep:
    def __init__(
        self,
        loss: Callable[[Batch], dict[str, Tensor]],
        apply: Callable[[Tensor], Tensor],
        optimizer: FlatAdam,
        collectives: Collectives,
        accelerate: bool,
        is_regular: bool = True,
        is_small: bool = True,
    ) -> None:
        """`loss` gives a batch's metrics, with `TOTAL_LOSS`. `apply` takes the gradient, changes
        the weights and returns its norm.

        Only `apply` is accelerated unless batches are regular: tensors that differ in nothing but
        their number of rows. On a CPU the network must also be small, as a large one spends its
        time in matrix products, which compiling does not speed up.
        """
        is_whole = is_regular and (is_small or optimizer.weights.is_cuda)
        self._loss, self._apply, self._optimizer, self._collectives = (
            loss,
            apply,
            optimizer,
            collectives,
        )
        self._whole: Function = self._both_halves
        self._first: Function = self._gradient_and_metrics
        self._second: Function = self._applied
        self._is_split = collectives.size > 1 or (accelerate and not is_whole)
        self.freezes_loss = accelerate and is_whole
        """Whether the Python in `loss` runs only at first."""
        self.names: list[str] = []
        """Of what the latest call returned."""
        if accelerate:
            self._second = self._accelerated(self._second, rows_vary=False)
            if is_whole:
                self._whole, self._first = (
                    self._accelerated(f) for f in (self._whole, self._first)
                )

    def __call__(self, batch: Batch, weight: float | Tensor) -> Tensor:
        """Return the metrics' means, which like the gradient are over all learners by `weight`."""
        self._layout = {k: list(v) if isinstance(v, dict) else None for k, v in batch.items()}
        parts = [p for v in batch.values() for p in (v.values() if isinstance(v, dict) else [v])]
        if not self._is_split:
            return self._whole(*parts)
        joint = self._first(*parts)
        if (
            self._collectives.size > 1
        ):  # so several learners take the step of one on the joined batch
            joint = self._collectives.sum(torch.cat([joint, joint.new_ones(1)]) * weight)
            joint = joint[:-1] / joint[-1].clamp(min=1)
        return self._second(joint)

    def _accelerated(self, function: Function, rows_vary: bool = True) -> Function:
        if self._optimizer.weights.is_cuda:
            return CudaGraphFunction(function)
        require_compiler()
        return CompiledFunction(function, rows_vary)

    def _both_halves(self, *parts: Any) -> Tensor:
        gradient, metrics = self._differentiate(parts)
        return torch.cat([metrics, self._apply(gradient)[None]])

    def _gradient_and_metrics(self, *parts: Any) -> Tensor:
        return torch.cat(self._differentiate(parts))

    def _applied(self, joint: Tensor) -> Tensor:
        size = len(self._optimizer.weights)
        return torch.cat([joint[size:], self._apply(joint[:size])[None]])

    def _differentiate(self, parts: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        rest = iter(parts)
        batch = {
            name: next(rest) if keys is None else {key: next(rest) for key in keys}
            for name, keys in self._layout.items()
        }
        metrics = self._loss(batch)
        self.names = [*metrics, GRADIENT_NORM]
        means = [
            v.detach().float().mean() if v.ndim else v.detach().float() for v in metrics.values()
        ]
        return self._optimizer.gradient(metrics[TOTAL_LOSS]), torch.stack(means)

    def by_name(self, results: list[Tensor]) -> dict[str, Tensor]:
        """Each metric at each of these steps."""
        if any(len(result) != len(self.names) for result in results):
            raise InputError("`loss` should return and log the same names for every minibatch.")
        return dict(zip(self.names, torch.stack(results).unbind(1), strict=True))


def require_finite(by_step: ByStep, weights: Tensor, where: str) -> None:
    """`where` ends the message, after "in optimiser step 3"."""
    # A NaN spreads to everything in the next step, so only the first one tells its source.
    step = 0
    for step, values in enumerate(zip(*by_step.values(), strict=True), start=1):
        for name, value in zip(by_step, values, strict=True):
            if not math.isfinite(value):
                source = "The gradient" if name == GRADIENT_NORM else f"The loss `{name}`"
                raise NonFiniteError(f"{source} became {value} in optimiser step {step} {where}")
    if not weights.isfinite().all():
        raise NonFiniteError(f"The weights became NaN or infinite in optimiser step {step} {where}")


def means(by_step: ByStep) -> dict[str, Any]:
    result = {name: math.fsum(values) / len(values) for name, values in by_step.items()}
    return result | {"num_updates": len(by_step[GRADIENT_NORM])}
