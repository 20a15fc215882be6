"""The Decision Transformer's losses, and the trainer that minimises them on one learner."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rollcast.algorithms.dt.episode_loader import EpisodeLoader
from rollcast.algorithms.dt.network import DecisionTransformer
from rollcast.algorithms.dt.segmentation_buffer import Segments
from rollcast.algorithms.dt.settings import DTSettings
from rollcast.collect.rollout import Rollout
from rollcast.engine.losses import masked_mean
from rollcast.engine.trainer import Trainer, TrainerContext, UpdateRequest
from rollcast.metrics import HELD_OUT_LOSS
from rollcast.nn.inputs import to_tensor
from rollcast.nn.runtime import keep_freed_memory, onednn_on_amd
from rollcast.nn.weights import Weights, write_weights
from rollcast.optim.adam import FlatAdam
from rollcast.optim.collectives import Collectives
from rollcast.optim.step import TOTAL_LOSS, OptimizerStep
from rollcast.preprocessing.actions import ActionCoding
from rollcast.settings.schedules import value_at

SEGMENTS = "num_segments_trained_lifetime"
_HELD_OUT_AT_ONCE = 128  # segments
_WORK_FOR_ONEDNN = 50_000_000  # weights times steps, in one update


def squared_error(predicted: Tensor, actual: Tensor, mask: Tensor) -> Tensor:
    return masked_mean((predicted - actual).square().mean(-1), mask)


def cross_entropy(logits: Tensor, actual: Tensor, mask: Tensor) -> Tensor:
    errors = functional.cross_entropy(logits.flatten(0, 1), actual.flatten(), reduction="none")
    return masked_mean(errors.view_as(mask), mask)


def action_loss(coding: ActionCoding, outputs: Tensor, actual: Tensor, mask: Tensor) -> Tensor:
    """Add each discrete entry's cross-entropy to the mean squared error of the other entries."""
    if coding.is_discrete:
        return cross_entropy(outputs, actual, mask)
    if coding.is_continuous:
        return squared_error(outputs, actual, mask)
    terms = [
        cross_entropy(outputs[..., logits], actual[..., column].long(), mask)
        for column, logits in coding.choices.items()
    ]
    for part in (part for part in coding.parts if not part.sizes):
        first = int(coding.first_outputs[part.columns.start])
        pair = (outputs[..., first : first + part.width], actual[..., part.columns])
        if part.is_continuous:
            terms.append(squared_error(*pair, mask) * (part.width / int(coding.is_real.sum())))
        else:
            errors = functional.binary_cross_entropy_with_logits(*pair, reduction="none")
            terms.append(masked_mean(errors.sum(-1), mask))
    return torch.stack(terms).sum()


def losses(
    network: DecisionTransformer, batch: dict[str, Tensor], heads: Collection[str]
) -> dict[str, Tensor]:
    """Return the loss of each of `heads`, as a mean over the steps that are not padding."""
    predicted, mask = network(batch, heads), batch["attention_masks"]
    terms = {}
    if "actions" in heads:
        terms["actions"] = action_loss(network.coding, predicted["actions"], batch["actions"], mask)
    if "obs" in heads:
        terms["obs"] = squared_error(predicted["obs"], network.standardize(batch["obs"]), mask)
    if "returns_to_go" in heads:
        following = batch["returns_to_go"][:, 1:] / network.return_scale
        terms["returns_to_go"] = squared_error(predicted["returns_to_go"], following, mask)
    return terms


def learning_rate(settings: DTSettings, updates: int, segments: int) -> float:
    """Return the learning rate for the update that follows this many updates and segments."""
    warmed_up = min((updates + 1) / max(settings.warmup_updates, 1), 1.0)
    return warmed_up * value_at(settings.lr_schedule or settings.lr, segments)


class DTTrainer(Trainer):
    """Reads its own share of the dataset, so that no batch crosses between processes."""

    _loader: EpisodeLoader

    def __init__(
        self, network: DecisionTransformer, settings: DTSettings, collectives: Collectives
    ) -> None:
        self.network, self._collectives = network, collectives
        self._settings = settings
        keep_freed_memory()
        betas, decayed = settings.optimizer.betas, network.linear_weights()
        self.optimizer = FlatAdam(network, betas=(betas[0], betas[1]), decayed=decayed)
        self._device = self.optimizer.weights.device
        number = self.optimizer.weights.new_tensor
        coefficients = {
            "actions": settings.loss_coef_actions,
            "obs": settings.loss_coef_obs,
            "returns_to_go": settings.loss_coef_returns_to_go,
        }
        self._coefficients = {head: number(value) for head, value in coefficients.items() if value}
        self._lr, self._decay = number(0.0), number(settings.optimizer.weight_decay)
        self._max_norm = number(settings.grad_clip) if settings.grad_clip else None
        work = len(self.optimizer.weights) * settings.train_batch_size
        self._has_large_products = self._device.type == "cpu" and work >= _WORK_FOR_ONEDNN
        self._first_compiled = settings.first_compiled_update()
        accelerate = not self._first_compiled
        self._step = OptimizerStep(
            self.losses,
            self._apply,
            self.optimizer,
            collectives,
            accelerate,
            is_small=False,
            rows_vary=False,
            bf16=settings.bf16,
        )

    @classmethod
    def with_data(
        cls, network: DecisionTransformer, context: TrainerContext, sha256: dict[str, str]
    ) -> "DTTrainer":
        """Build a trainer and open its dataset, which must have the driver's `sha256` hashes."""
        trainer = cls(network, context.settings, context.collectives)
        trainer._loader = EpisodeLoader.open(network.spec, context, sha256)
        return trainer

    def update(
        self, rollout: Rollout | None, request: UpdateRequest, rng: np.random.Generator
    ) -> dict[str, Any]:
        settings, loader = self._settings, self._loader

        def batches() -> Iterator[tuple[Segments, float]]:
            for done in range(settings.iteration_length):
                segments = request.counters[SEGMENTS] + done * settings.segments_per_update
                lr = learning_rate(settings, request.updates + done, segments)
                yield loader.next_batch(request.seed, rng), lr

        self._step.accelerate(request.updates >= self._first_compiled)
        with self.optimizer.rollback_on_error(), onednn_on_amd(self._has_large_products):
            metrics = self.learn(batches())
        if loader.has_held_out:
            metrics[HELD_OUT_LOSS] = self.held_out_loss(loader.held_out)
        return metrics

    def state(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state()}

    def load(self, weights: Weights, state: dict[str, Any] | None) -> None:
        write_weights(self.network, weights)
        if state:
            self.optimizer.load_state(state["optimizer"])

    def buffer_state(self) -> dict[str, Any]:
        return {"stream": self._loader.state()}

    def load_buffer(self, state: dict[str, Any] | None) -> str | None:
        if self._loader.restore(state["stream"] if state else None):
            return None
        return (
            "The data streams from its start again, since the learners, the buffer's capacity or "
            "the episodes to train on have changed."
        )

    def learn(self, batches: Iterable[tuple[Segments, float]]) -> dict[str, Any]:
        """Take a step on each batch, at its learning rate. All learners get the same metrics."""
        self.network.train()
        steps, lr = [], 0.0
        for segments, lr in batches:
            steps.append(self.step(self._to_device(segments), lr))
        where = "of this iteration. Lower `lr`, or set `grad_clip`."
        means = self._step.checked_means(self._step.by_name(steps), where)
        return means | {"default_optimizer_learning_rate": lr}

    def losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return each head's loss, and their weighted sum."""
        terms = losses(self.network, batch, self._coefficients)
        total = torch.stack([terms[head] * c for head, c in self._coefficients.items()]).sum()
        return {f"{head}_loss": term for head, term in terms.items()} | {TOTAL_LOSS: total}

    def step(self, batch: dict[str, Tensor], lr: float) -> Tensor:
        """Take one optimiser step. Its metrics stay on the device, so nothing waits for a GPU."""
        self._lr.fill_(lr)
        return self._step(batch, batch["attention_masks"].sum())

    def _apply(self, gradient: Tensor) -> Tensor:
        return self.optimizer.step(gradient, self._lr, self._max_norm, self._decay)

    @torch.no_grad()
    def held_out_loss(self, segments: Segments | None) -> float:
        """Return the action loss without dropout, over every learner's held-out segments."""
        self.network.eval()
        sums = self.optimizer.weights.new_zeros(2)
        for start in range(0, len(segments["t"]) if segments else 0, _HELD_OUT_AT_ONCE):
            part = slice(start, start + _HELD_OUT_AT_ONCE)
            batch = self._to_device({name: v[part] for name, v in (segments or {}).items()})
            count = batch["attention_masks"].sum()
            loss = losses(self.network, batch, ["actions"])["actions"]
            sums += torch.stack([loss * count, count])
        total, steps = self._collectives.sum(sums).tolist()
        return float(total / steps)

    def _to_device(self, segments: Segments) -> dict[str, Tensor]:
        return {name: to_tensor(v, self._device) for name, v in segments.items()}
