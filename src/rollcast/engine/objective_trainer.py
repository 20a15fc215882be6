"""What both loops do with an objective: step its optimisers, move its targets, save and load it."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic

import torch
from torch import Tensor, nn

from rollcast.engine.objective import ObjectiveT, Optimized, modules_of, place, total_of
from rollcast.engine.plain_values import PlainValues
from rollcast.engine.targets import MovingAverage, TargetNetworks
from rollcast.engine.trainer import Trainer
from rollcast.errors import InputError, suggestion
from rollcast.metrics import schedule_key
from rollcast.nn import runtime
from rollcast.nn.inputs import Batch
from rollcast.nn.weights import Weights, read_weights, write_weights
from rollcast.optim.adam import FlatAdam
from rollcast.optim.collectives import Collectives
from rollcast.optim.step import TOTAL_LOSS, OptimizerStep
from rollcast.settings.schedules import schedules_in, value_at

Loss = Callable[[Batch], dict[str, Tensor]]
MODULES = "modules"  # the key, in a saved policy too, of what only training needs, such as critics
_DEFAULT = "policy"  # the optimiser of the terms and weights that have none of their own
_DEFAULT_LOSS = "default_optimizer_loss"  # the sum of those terms, if there are others
_WHERE = "of this update. Look for very large rewards or observations, or lower the learning rate."


class ObjectiveTrainer(Trainer, Generic[ObjectiveT]):
    """With `lr`, there is a default optimiser. Without it, each term needs one of its own.

    `batches` describes the minibatches to `OptimizerStep`.
    """

    def __init__(
        self,
        objective: ObjectiveT,
        collectives: Collectives,
        lr: Tensor | None = None,
        weight_decay: Tensor | None = None,
        **batches: Any,
    ) -> None:
        self.objective, self._collectives = objective, collectives
        self.network, self._settings = objective.network, objective.settings
        self._weight_decay = weight_decay
        self._batches: dict[str, Any] = {"is_small": not self.network.trunk.images} | batches
        objective._added.collectives = collectives
        self.modules = {name: place(own, objective) for name, own in modules_of(objective).items()}
        self._share_first_values()
        self._optimized = dict(objective._added.optimizers)
        self.optimizers = {
            name: FlatAdam(weights, self._settings.adam_epsilon)
            for name, weights in self._weights_by_optimizer(lr).items()
        }
        self._has_default = len(self.optimizers) > len(objective._added.optimizers)
        self._targets = TargetNetworks(objective._added.targets, self._settings)
        self._averages = objective._added.averages
        self._followers: list[TargetNetworks | MovingAverage] = [self._targets, *self._averages]
        self._reset_targets()
        self._learning = [self.network, *filter(_is_not_frozen, self.modules.values())]
        has_encoder = bool(self._settings.model.custom_encoder)
        self._with_statistics = [m for m in self._learning if has_encoder or not _is_built_in(m)]
        self.schedules = schedules_in(self._settings)
        self._values = PlainValues(vars(objective), objective._known_parts(), self.network.device)
        self._steps: dict[tuple[frozenset[str], bool], OptimizerStep] = {}
        self._first_compiled = objective.first_compiled_update()
        self._logged: set[str] = set()  # by any loss so far
        self._modules_are_checked = False

    def _share_first_values(self) -> None:
        """Put `state` on the device. Take the first learner's values, as CPUs may draw others."""
        state, collectives = self.objective.state, self._collectives
        for tensor in state.values():
            if tensor.device != self.network.device:
                tensor.data = tensor.to(self.network.device)
        if collectives.size > 1:
            weights = (v for own in self.modules.values() for v in own.state_dict().values())
            for tensor in (*weights, *state.values()):
                if tensor.is_floating_point():
                    collectives.sum(
                        tensor.detach() if not collectives.rank else tensor.data.zero_()
                    )

    def _weights_by_optimizer(self, lr: Tensor | None) -> dict[str, dict[str, nn.Parameter]]:
        """A module that has no optimiser of its own joins the first one of the network."""
        groups = {
            name: dict(own.module.named_parameters()) for name, own in self._optimized.items()
        }
        taken = {id(weight) for group in groups.values() for weight in group.values()}

        def take(module: nn.Module, prefix: str = "") -> dict[str, nn.Parameter]:
            named = module.named_parameters(prefix)
            free = {k: v for k, v in named if v.requires_grad and id(v) not in taken}
            taken.update(map(id, free.values()))
            return free

        if (rest := take(self.network)) and lr is not None:
            if _DEFAULT in groups:
                raise InputError(f"`{_DEFAULT}` names the network's optimiser. Rename the term.")
            groups = {_DEFAULT: rest} | groups
            self._optimized = {_DEFAULT: Optimized(self.network, lr, 1)} | self._optimized
        own = set(map(id, self.network.parameters()))
        hosts = [group for group in groups.values() if own & set(map(id, group.values()))]
        for name, module in self.modules.items():
            if weights := take(module, f"objective.{name}"):
                if not hosts:
                    raise InputError(
                        f"Nothing would train `{name}`. Call `add_optimizer` for it, or freeze it."
                    )
                hosts[0] |= weights
        return groups

    def _due_after(self, steps: int) -> frozenset[str]:
        return frozenset(name for name, own in self._optimized.items() if not steps % own.interval)

    def _optimizers_of(self, terms: Iterable[str]) -> frozenset[str]:
        other = _DEFAULT if self._has_default else next(iter(self.optimizers))
        return frozenset(name if name in self.optimizers else other for name in terms)

    def _step_for(self, due: frozenset[str], loss: Loss | None = None) -> OptimizerStep | None:
        """Return the step of these optimisers, on `loss` or else on the objective's own."""
        if due and (key := (due, loss is None)) not in self._steps:
            names = [name for name in self.optimizers if name in due]
            self._steps[key] = OptimizerStep(
                functools.partial(self._losses, loss, due),
                functools.partial(self._apply, names),
                {self._minimized_by(name): self.optimizers[name] for name in names},
                self._collectives,
                accelerate=False,
                bf16=self._settings.bf16,
                **self._batches,
            )
        return self._steps[key] if due else None

    def _minimized_by(self, optimizer: str) -> str:
        if not self._has_default or optimizer != _DEFAULT:
            return optimizer
        return _DEFAULT_LOSS if len(self.optimizers) > 1 else TOTAL_LOSS

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return self._losses(None, frozenset(self.optimizers), batch)

    def _losses(self, loss: Loss | None, due: frozenset[str], batch: Batch) -> dict[str, Tensor]:
        objective, added = self.objective, self.objective._added
        added.due = due
        objective.logged.clear()
        try:
            terms = (loss or objective.loss)(batch)
        finally:
            added.due = None
        values = objective.metrics_of(terms)
        self._logged.update(objective.logged)
        if not added.optimizers:
            return values
        others = [name for name in terms if name not in added.optimizers]
        unmatched = [*(due & added.optimizers.keys()) - terms.keys()]
        for name in unmatched + ([] if self._has_default else others):
            raise InputError(
                f"`loss` should return a term for each optimiser, and no other, but `{name}` has "
                f"only one of the two.{suggestion(name, {*terms, *added.optimizers} - {name})}"
            )
        if self._has_default and _DEFAULT in due:
            if not others:
                raise InputError("Each term has an optimiser of its own, so none trains `network`.")
            values[_DEFAULT_LOSS] = total_of(terms[name] for name in others)
        return values

    def _apply(self, names: list[str], gradient: Tensor) -> Tensor:
        limit, decay = self.objective.current.get("grad_clip"), self._weight_decay
        sizes = [len(self.optimizers[name].weights) for name in names]
        norms = [
            self.optimizers[name].step(part, self._optimized[name].lr, limit, decay)
            for name, part in zip(
                names, gradient.split(sizes) if sizes[1:] else [gradient], strict=True
            )
        ]
        for average in self._averages:
            average.update()
        norm: Tensor = torch.linalg.vector_norm(torch.stack(norms)) if norms[1:] else norms[0]
        return norm

    def _checked_means(
        self, step: OptimizerStep, by_name: Batch, **scalars: Tensor
    ) -> dict[str, Any]:
        if not self._modules_are_checked:
            self._require_same_modules()
        return step.checked_means(by_name, _WHERE, self._logged, **scalars)

    def largest_weight(self) -> Tensor:
        return torch.cat([each.weights for each in self.optimizers.values()]).abs().amax()

    def must_be_finite(self, step: OptimizerStep) -> list[bool]:
        """Say for each of the step's results whether a NaN there stops training."""
        return [name not in self._logged for name in step.names]

    def require_finite(self, step: OptimizerStep, results: Tensor) -> None:
        """Raise the error that these results, [step, metric], or the weights call for."""
        self._checked_means(step, step.by_name([results]))

    def _require_same_modules(self) -> None:
        self._modules_are_checked = True
        if late := modules_of(self.objective).keys() - self.modules.keys():
            raise InputError(
                f"The objective's `{min(late)}` would be neither trained nor saved. Make it in "
                "`__init__`."
            )

    def _follow_schedules(self, env_steps: int, lr_factor: float = 1) -> dict[str, float]:
        metrics = {}
        for name, schedule in self.schedules.items():
            key = schedule_key(name)
            metrics[key] = value_at(schedule, env_steps) * (lr_factor if name == "lr" else 1)
            self.objective.current[name].fill_(metrics[key])
        return metrics

    def _after_update(self, metrics: dict[str, Any]) -> None:
        self.objective.after_update(metrics)
        self._values.check(is_compiled=any(step.compiles_loss for step in self._steps.values()))

    def require_unchanged_attributes(self) -> None:
        self._values.check(is_compiled=True)

    def _set_training(self, is_training: bool) -> None:
        """This is for dropout and batch norm, in a custom encoder or in the objective's modules."""
        for module in self._learning:
            if module.training != is_training:
                module.train(is_training)

    def _average_buffers(self) -> None:
        if self._collectives.size > 1 and self._with_statistics:
            for module in self._with_statistics:
                self._collectives.average_buffers(module)
            for targets in self._followers:
                targets.copy_buffers()

    def _reset_targets(self) -> None:
        for targets in self._followers:
            targets.reset()

    def _tensors(self) -> Mapping[str, Tensor]:
        """Return the objective's `state`, with that of its moving averages."""
        tensors = {name: tensor.detach() for name, tensor in self.objective.state.items()}
        for index, average in enumerate(self._averages):
            tensors |= average.tensors(f"target{index or ''}")
        return tensors

    def _rollback_on_error(self) -> contextlib.AbstractContextManager[None]:
        """Restore the weights, the optimisers and `state` if the block raises."""
        first, *others = self.optimizers.values()
        tensors = [*self._tensors().values(), *self._targets.tensors]
        tensors += [buffer for optimizer in others for buffer in optimizer.buffers()]
        tensors += [buffer for module in self._with_statistics for buffer in module.buffers()]
        return first.rollback_on_error(*tensors)

    def gains_from_threads(self) -> bool:
        return runtime.gains_from_threads(nn.ModuleList(self._learning))

    def state(self) -> dict[str, Any]:
        self._require_same_modules()
        return {
            MODULES: {name: read_weights(own) for name, own in self.modules.items()},
            "values": self._values.state(),
            "targets": self._targets.state(),
            "optimizers": {name: own.state() for name, own in self.optimizers.items()},
            "objective": {k: v.numpy(force=True).copy() for k, v in self._tensors().items()},
        }

    def load(self, weights: Weights, state: dict[str, Any] | None) -> None:
        """What `state` lacks stays as it is, except that targets then copy their sources."""
        state = state or {}
        for name in self.modules.keys() & state.get(MODULES, {}).keys():
            write_weights(self.modules[name], state[MODULES][name])
        write_weights(self.network, weights)
        self._reset_targets()
        if "targets" in state:
            self._targets.load(state["targets"])
        for name in self.optimizers.keys() & state.get("optimizers", {}).keys():
            self.optimizers[name].load_state(state["optimizers"][name])
        if "values" in state:
            self._values.load(state["values"])
        tensors = self._tensors()
        for name in tensors.keys() & state.get("objective", {}).keys():
            tensors[name].copy_(torch.tensor(state["objective"][name]))


def _is_not_frozen(module: nn.Module) -> bool:
    trainable = [weight.requires_grad for weight in module.parameters()]
    return any(trainable) or not trainable


def _is_built_in(module: nn.Module) -> bool:
    return type(module).__module__.startswith("rollcast.")
