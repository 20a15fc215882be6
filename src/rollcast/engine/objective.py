"""The base class of a loss, on the on-policy loop and on the off-policy one."""

import abc
import copy
import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, overload

import torch
from torch import Tensor, nn

from rollcast import seeding
from rollcast.engine.attributes import as_module, modules_in
from rollcast.engine.targets import MovingAverage
from rollcast.errors import InputError
from rollcast.nn import runtime
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.inputs import Batch
from rollcast.optim.collectives import Collectives
from rollcast.optim.step import TOTAL_LOSS
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.schedules import schedules_in, value_at

SettingsT = TypeVar("SettingsT", bound=AlgorithmSettings)
ModuleT = TypeVar("ModuleT", bound=nn.Module)
ObjectiveT = TypeVar("ObjectiveT", bound="BaseObjective[Any]")


class Optimized(NamedTuple):
    module: nn.Module
    lr: Tensor
    interval: int


@dataclasses.dataclass
class Added:
    """What an objective shares with its trainer. It takes one name, so that users have the rest."""

    optimizers: dict[str, Optimized] = dataclasses.field(default_factory=dict)  # by loss term
    targets: list[tuple[nn.Module, nn.Module]] = dataclasses.field(default_factory=list)
    """Each target network that follows by `tau`, with its source."""
    averages: list[MovingAverage] = dataclasses.field(default_factory=list)
    due: frozenset[str] | None = None  # the optimisers of the step whose loss is being computed
    collectives: Collectives = dataclasses.field(default_factory=Collectives)


class BaseObjective(abc.ABC, Generic[SettingsT]):
    """A loss, with all that it trains and saves. Each learner has an instance.

    `network` is the policy, and `settings` the algorithm's settings. `current` holds the current
    value of every schedule and float setting, as tensors on the network's device. The modules and
    parameters that `__init__` makes attributes are trained and saved. Tensors in `state` are saved.
    """

    info_columns: ClassVar[tuple[str, ...]] = ()
    """Keys of each step's `info`, which become columns of the same names."""
    needs_next_obs: ClassVar[bool] = False
    """Whether there is a column `next_obs`. The off-policy loop always has it."""
    set_by: ClassVar[dict[str, str]] = {}
    """For a module's attribute, the setting of its first weights. `init_from` leaves such a module
    out if the new run changes that setting."""

    def __init__(self, network: ActorCritic, settings: SettingsT) -> None:
        self.network, self.settings = network, settings
        device = next(network.parameters()).device
        floats = {name: value for name, value in settings if isinstance(value, float)}
        starts = {name: value_at(schedule, 0) for name, schedule in schedules_in(settings).items()}
        self.current = {
            name: torch.tensor(value, device=device) for name, value in (floats | starts).items()
        }
        self.state: dict[str, Tensor] = {}
        self.logged: dict[str, Tensor] = {}
        self._added = Added()

    def add_optimizer(
        self, loss: str, module: nn.Module | Tensor, lr: Tensor | float, interval: int = 1
    ) -> None:
        """Have an Adam of its own minimise the term named `loss`, by changing `module` alone.

        `lr` is one of the tensors in `current`. It takes one in every `interval` steps.
        """
        added, module = self._added.optimizers, place(as_module(module), self)
        taken = {id(p) for each in added.values() for p in each.module.parameters()}
        if loss in added or taken & set(map(id, module.parameters())):
            raise InputError(f"`{loss}`, or a weight of its module, already has an optimiser.")
        if not any(weight.requires_grad for weight in module.parameters()):
            raise InputError(f"The module of `{loss}` has no weight that could be trained.")
        if interval < 1:
            raise InputError(f"The `interval` of `{loss}` should be 1 or more, not {interval}.")
        added[loss] = Optimized(module, torch.as_tensor(lr, device=self.network.device), interval)

    @overload
    def add_target_network(
        self, module: ModuleT, decay: Tensor | float | None = None
    ) -> ModuleT: ...

    @overload
    def add_target_network(
        self, module: Tensor | float | None = None, decay: Tensor | float | None = None
    ) -> ActorCritic: ...

    def add_target_network(self, module: Any = None, decay: Any = None) -> nn.Module:
        """Return a copy that follows `module`, which is `network` if only a decay is given.

        With `decay`, it is a moving average over the optimiser's steps. Otherwise it moves as the
        settings `tau` and `target_network_update_freq` say.
        """
        if not isinstance(module, nn.Module):
            module, decay = self.network, decay if module is None else module
        target: nn.Module = copy.deepcopy(place(module, self)).requires_grad_(False).eval()
        if decay is None:
            self._added.targets.append((target, module))
        else:
            decay = torch.as_tensor(decay, device=self.network.device)
            self._added.averages.append(MovingAverage(target, module, decay))
        return target

    @abc.abstractmethod
    def loss(self, batch: Batch) -> dict[str, Tensor]: ...

    def is_due(self, loss: str) -> bool:
        """Whether that term's own optimiser takes this step. If not, `loss` may leave it out."""
        added = self._added
        return added.due is None or loss in added.due or loss not in added.optimizers

    def after_update(self, metrics: dict[str, float]) -> None:
        """Adapt `state`, given the means over all learners. Off-policy, they may lack losses."""

    def mean_over_learners(self, rows: Tensor) -> Tensor:
        """Return the mean of all learners' rows, or 0 if there are none. It is not for `loss`."""
        collectives = self._added.collectives
        count = collectives.sum(torch.tensor(len(rows), device=rows.device))
        return collectives.sum(rows.detach().sum(0)) / count.clamp(min=1)

    def log(self, **values: Tensor) -> None:
        """Call this in `loss` to report each tensor's mean without adding it to the loss."""
        for name, value in values.items():
            self.logged[name] = value.detach()

    def metrics_of(self, terms: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the terms that `loss` has just returned, their sum, and what it logged."""
        total = _sum_of_terms(terms)
        if repeated := self.logged.keys() & {*terms, TOTAL_LOSS}:
            raise InputError(f"`{min(repeated)}` is logged, and is also the name of a loss term.")
        return {**terms, TOTAL_LOSS: total, **self.logged}

    def _replaces(self, method: Any) -> bool:
        """Whether a subclass, or an attribute of this instance, stands in for a base's method."""
        return getattr(getattr(self, method.__name__), "__func__", None) is not method

    def _known_parts(self) -> list[object]:
        """Return what the trainer saves in other ways, or writes before each use."""
        dicts = (self.current, self.state, self.logged)
        tensors = [tensor for own in dicts for tensor in own.values()]
        return [self, self.network, self.settings, *dicts, *tensors]

    def _is_built_in(self) -> bool:
        return type(self).__module__.startswith("rollcast.")

    def _adapts_after_update(self) -> bool:
        return self._replaces(BaseObjective.after_update)

    def first_compiled_update(self) -> float:
        """As the settings say, but a user's loss may not be traceable, so it has to ask."""
        may_trace = self.settings.compile is True or self._is_built_in()
        return self.settings.first_compiled_update() if may_trace else math.inf


def build_objective(
    objective_class: type[ObjectiveT], network: ActorCritic, settings: Any, *position: int
) -> ObjectiveT:
    """Build it so that the run's seed, and `position`, decide every random draw in `__init__`."""
    rng = seeding.generator(settings.run_seed, seeding.Stream.WEIGHTS, 1, *position)
    seed = seeding.draw_seed(rng)
    with runtime.reproducible(seed, device=network.device), seeding.GlobalGenerators(rng).active():
        objective = objective_class(network, settings)
    modules = [network, *modules_of(objective).values()]
    saved = {id(weight) for module in modules for weight in module.parameters()}
    for name, optimized in objective._added.optimizers.items():
        if not saved.issuperset(map(id, optimized.module.parameters())):
            raise InputError(f"The module of `{name}` is saved only if it is an attribute.")
    return objective


def modules_of(objective: BaseObjective[Any]) -> dict[str, nn.Module]:
    """Return its modules and parameters by name, other than `network` and the target networks."""
    added = objective._added
    for name, value in objective.state.items():
        if not isinstance(value, Tensor):
            raise InputError(f"`state['{name}']` should be a tensor, not {type(value).__name__}.")
    targets = [*(target for target, _ in added.targets), *(each.target for each in added.averages)]
    return modules_in(vars(objective), [objective, objective.network, objective.settings, *targets])


def place(module: ModuleT, objective: BaseObjective[Any]) -> ModuleT:
    """Give a module the device of the objective's network."""
    return module if module is objective.network else module.to(objective.network.device)


def total_of(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)


def _sum_of_terms(terms: Batch) -> Tensor:
    if not isinstance(terms, dict) or not terms:
        raise InputError("`loss` should return a dict with at least one named term.")
    for name, term in terms.items():
        if not isinstance(term, Tensor) or term.ndim:
            found = f"shape {tuple(term.shape)}" if isinstance(term, Tensor) else repr(term)
            raise InputError(f"The loss term `{name}` should be a scalar tensor, not {found}.")
    return total_of(terms.values())
