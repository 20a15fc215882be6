"""The optimiser step that every algorithm takes: eager, compiled, or captured as a CUDA graph."""

import functools
import itertools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rollcast.errors import InputError, NonFiniteError
from rollcast.nn.inputs import Batch
from rollcast.nn.precision import learning_precision
from rollcast.optim.accelerate import captured, fused
from rollcast.optim.adam import GRADIENT_NORM, FlatAdam
from rollcast.optim.collectives import Collectives
from rollcast.optim.compile_guards import Function
from rollcast.optim.waiting import about_to_wait

TOTAL_LOSS = "total_loss"
CHUNK_ROWS = 8192  # the activations of more rows do not stay in a CPU's cache
_NAME = "The optimiser step"
_ADVICE = (
    "The loss may use tensor operations only, with no `.item()` and no `if` on a tensor. "
    "Set `compile: false`."
)


class OptimizerStep:
    """Computes a minibatch's loss and gradient, all-reduces the gradient, and applies it.

    `loss` returns a batch's metrics, among them `TOTAL_LOSS`. `apply` takes the gradient, changes
    the weights and returns the gradient's norm. `accelerate` compiles `apply`, and also `loss` if
    batches are regular, which means that they hold only tensors, of a few shapes. On a CPU the
    network must be small too, since compiling does not speed up large matrix products.

    A GPU captures each shape. If `rows_vary`, it fuses the loss only for `usual_rows`, since each
    shape would be compiled anew. With `is_row_mean`, each metric is a mean of what every row gives
    alone, so that a CPU can take a large batch in chunks.

    `optimizer` may also map the names of losses to the optimisers that minimise them. `apply` then
    takes their gradients end to end.
    """

    def __init__(
        self,
        loss: Callable[[Batch], dict[str, Tensor]],
        apply: Callable[[Tensor], Tensor],
        optimizer: FlatAdam | Mapping[str, FlatAdam],
        collectives: Collectives,
        accelerate: bool,
        is_regular: bool = True,
        is_small: bool = True,
        rows_vary: bool = True,
        usual_rows: Container[int] = (),
        is_row_mean: bool = False,
        bf16: bool = False,
    ) -> None:
        self._loss, self._apply = loss, apply
        self._optimizers = {TOTAL_LOSS: optimizer} if isinstance(optimizer, FlatAdam) else optimizer
        self._weights = [each.weights for each in self._optimizers.values()]
        self._collectives, self._rows_vary, self._usual_rows = collectives, rows_vary, usual_rows
        self._device, self._bf16 = self._weights[0].device, bf16
        self._is_on_gpu = self._device.type == "cuda"
        self._can_compile_loss = is_regular and (is_small or self._is_on_gpu)
        self._takes_chunks = is_row_mean and is_regular and not self._is_on_gpu
        self.names: list[str] = []  # of the metrics that a call returns
        self._is_accelerated: bool | None = None
        self.accelerate(accelerate)

    def accelerate(self, is_wanted: bool) -> None:
        if is_wanted == self._is_accelerated:
            return
        self._is_accelerated, self.compiles_loss = is_wanted, is_wanted and self._can_compile_loss
        self._is_split = self._collectives.size > 1 or (is_wanted and not self.compiles_loss)
        whole: Function = self._whole_step
        first_half: Function = self._gradient_and_metrics
        second_half: Function = self._apply_gradient
        if is_wanted:
            second_half = self._fused(second_half, rows_vary=False)
        if self.compiles_loss:
            whole = self._fused_if_usual(
                whole, lambda *parts: second_half(self._gradient_and_metrics(*parts))
            )
            first_half = self._fused_if_usual(first_half, first_half)
            whole, first_half = (
                captured(each, self._device, _NAME) for each in (whole, first_half)
            )
        self._whole, self._first_half = map(self._in_precision, (whole, first_half))
        self._second_half = captured(second_half, self._device, _NAME) if is_wanted else second_half

    def _fused(self, function: Function, rows_vary: bool) -> Function:
        # A GPU may still capture what cannot be traced.
        return fused(function, self._device, _NAME, None if self._is_on_gpu else _ADVICE, rows_vary)

    def _fused_if_usual(self, function: Function, otherwise: Function) -> Function:
        fast = self._fused(function, self._rows_vary)
        if not (self._is_on_gpu and self._rows_vary):
            return fast
        return lambda *parts: (fast if len(parts[0]) in self._usual_rows else otherwise)(*parts)

    def _in_precision(self, function: Function) -> Function:
        if not (self._is_on_gpu or self._bf16):
            return function
        return learning_precision(self._device, self._bf16)(function)

    def __call__(self, batch: Batch, weight: float | Tensor) -> Tensor:
        """Take a step, and return the metrics' means followed by the gradient's norm.

        Learners average by `weight`, their number of rows, to equal one step on the joined batch.
        """
        return self._step(self._parts(batch), weight)

    def epoch(self, batch: Batch, sizes: list[int]) -> list[Tensor]:
        """Take a step on each slice of a batch that holds only tensors, with these many rows."""
        slices = zip(*(part.split(sizes) for part in self._parts(batch)), strict=True)
        return list(map(self._step, slices, sizes))

    def _parts(self, batch: Batch) -> list[Any]:
        self._layout = {k: list(v) if isinstance(v, dict) else None for k, v in batch.items()}
        return [p for v in batch.values() for p in (v.values() if isinstance(v, dict) else [v])]

    def _step(self, parts: Sequence[Any], weight: float | Tensor) -> Tensor:
        in_chunks = self._takes_chunks and len(parts[0]) > CHUNK_ROWS
        if not (self._is_split or in_chunks):
            return self._whole(*parts)
        joint = self._in_chunks(parts) if in_chunks else self._first_half(*parts)
        if self._collectives.size > 1:
            joint = self._collectives.sum(torch.cat([joint, joint.new_ones(1)]) * weight)
            joint = joint[:-1] / joint[-1].clamp(min=1)
        # Beside so many rows, Adam's time would not repay compiling it.
        return self._second_half(joint) if self._is_split else self._apply_gradient(joint)

    def _in_chunks(self, parts: Sequence[Tensor]) -> Tensor:
        rows = len(parts[0])
        chunks = zip(*(part.tensor_split(-(-rows // CHUNK_ROWS)) for part in parts), strict=True)
        shares = (self._first_half(*chunk) * (len(chunk[0]) / rows) for chunk in chunks)
        return functools.reduce(Tensor.add_, shares)

    def _whole_step(self, *parts: Any) -> Tensor:
        gradient, metrics = self._differentiate(parts)
        return torch.cat([metrics, self._apply(gradient)[None]])

    def _gradient_and_metrics(self, *parts: Any) -> Tensor:
        return torch.cat(self._differentiate(parts))

    def _apply_gradient(self, joint: Tensor) -> Tensor:
        size = sum(map(len, self._weights))
        return torch.cat([joint[size:], self._apply(joint[:size])[None]])

    def _differentiate(self, parts: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        rest = iter(parts)
        batch = {
            name: next(rest) if keys is None else {key: next(rest) for key in keys}
            for name, keys in self._layout.items()
        }
        metrics = self._loss(batch)
        self.names = [*metrics, GRADIENT_NORM]
        values = [value.detach().float() for value in metrics.values()]
        means = [value.mean() if value.ndim else value for value in values]
        *others, last = self._optimizers
        gradients = [self._optimizers[name].gradient(metrics[name], True) for name in others]
        gradient = self._optimizers[last].gradient(metrics[last])
        return torch.cat([*gradients, gradient]) if others else gradient, torch.stack(means)

    def by_name(self, results: list[Tensor]) -> dict[str, Tensor]:
        """Turn the results of several steps into each metric's values, one for each step.

        A result may also be a stack of several.
        """
        if any(result.shape[-1] != len(self.names) for result in results):
            raise InputError("`loss` should return and log the same names for every minibatch.")
        return dict(zip(self.names, torch.vstack(results).unbind(1), strict=True))

    def checked_means(
        self,
        by_name: dict[str, Tensor],
        where: str,
        unchecked: Container[str] = (),
        **scalars: Tensor,
    ) -> dict[str, Any]:
        """Return each metric's mean and `num_updates`, or raise if a step was not finite.

        `where` ends the error's message, after "in optimiser step 3". The values of `scalars` are
        returned too, since all this waits for a GPU only once.
        """
        largest = [weights.abs().amax() for weights in self._weights]
        joined = torch.cat([*by_name.values(), torch.stack([*scalars.values(), *largest])])
        if self._is_on_gpu:
            about_to_wait()
        read = iter(joined.tolist())
        by_step = {name: [*itertools.islice(read, len(own))] for name, own in by_name.items()}
        others = {name: next(read) for name in scalars}
        # A NaN spreads to everything in the next step, so only the first one shows its source.
        steps = itertools.zip_longest(*by_step.values(), fillvalue=0.0)  # some terms skip steps
        for step, values in enumerate(steps, start=1):
            for name, value in zip(by_step, values, strict=True):
                if not math.isfinite(value) and name not in unchecked:
                    what = "The gradient" if name == GRADIENT_NORM else f"The loss `{name}`"
                    raise NonFiniteError(f"{what} became {value} in optimiser step {step} {where}")
        count = len(by_step[GRADIENT_NORM])
        if not all(map(math.isfinite, read)):
            raise NonFiniteError(
                f"The weights became NaN or infinite in optimiser step {count} {where}"
            )
        means = {name: math.fsum(values) / len(values) for name, values in by_step.items()}
        return means | {"num_updates": count} | others
