"""A pack: trials that differ only in seeds and numbers, and train together in one learner."""

import abc
import contextlib
import functools
import operator
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast import metrics
from rollcast.collect.collector import Collector
from rollcast.collect.packs.base import Member, PackResult, PackSampler
from rollcast.collect.packs.host import HostPackSampler
from rollcast.collect.packs.tensors import TensorPackSampler
from rollcast.engine.driver import Driver
from rollcast.envs.batched_vector import BatchedEnvs
from rollcast.envs.tensor.pure import PureEnvs
from rollcast.envs.vector import SeparateEnvs
from rollcast.errors import CannotPack, InputError
from rollcast.nn import runtime
from rollcast.nn.inputs import to_tensor
from rollcast.nn.precision import learning_precision
from rollcast.optim.stack import Stack
from rollcast.policy.actor import Actor
from rollcast.policy.tensor_actor import TensorActor
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import DEFAULT_POLICY
from rollcast.settings.schedules import Schedule, value_at

_COUNTERS = operator.attrgetter("env_steps", "updates", "iterations", "time_s")
_COMMON_IN_SAMPLING = (
    *("normalize_observations", "normalize_rewards"),
    *("info_metrics", "metrics_num_episodes_for_smoothing"),
)


class Pack(abc.ABC):
    """Each member is a started `Driver`, in a slot of its own. A subclass supplies the update.

    A member's results depend on the pack's size, its slot and `is_fused`, by rounding, and on
    nothing about the other members. Between iterations, members can come and go.
    """

    def __init__(self, size: int, device: torch.device, is_fused: bool) -> None:
        self.size, self.device = size, device
        self.stack = Stack[Member](size, device, is_fused)
        self._largest_weight = self.stack.batched(
            lambda own: own.trainer.largest_weight(), "Checking weights", fuses=False
        )
        self.members = self.stack.members
        self.sampler: PackSampler | None = None
        runtime.keep_freed_memory()  # the activations of many members are large
        self._joining: dict[int, Member] = {}
        self._shared: dict[str, object] = {}  # the first member's `_common`
        self._current: dict[str, Tensor] = {}  # the rows of each of the objective's schedules
        self._constants: dict[str, Array] = {}  # the values of each, where they never change
        self._varying: dict[str, dict[int, Schedule]] = {}  # and by slot the other members' own

    @classmethod
    def why_not(cls, driver: Driver) -> str | None:
        """Return why this trial cannot be a member, as far as that shows before it trains."""
        settings, trainers = driver.settings, driver.state.networks
        if settings.needs_ray:
            return "it has remote workers"
        if list(trainers) != [DEFAULT_POLICY] or hasattr(driver.state.sampling, "pool"):
            return "it has several agents"
        trunk = driver.learners.group[0].trainers[DEFAULT_POLICY].network.trunk
        if trunk.memory or not trunk.has_numpy_forward:
            return "its network has more than dense layers"
        if not driver.runners:
            return None
        if settings.sample_while_learning:
            return "it has `sample_while_learning`"
        if settings.samples_whole_episodes:
            return "it has `batch_mode: complete_episodes`"
        envs = driver.runners.group[0].collector.envs
        if not isinstance(envs, PureEnvs | BatchedEnvs | SeparateEnvs):
            return "its env is a vector env or a simulator of its own"
        if isinstance(envs, PureEnvs) and envs.device != runtime.learner_device(settings):
            return "its envs and its learner are on different devices"
        return None

    def join(self, slot: int, driver: Driver) -> None:
        """Take a member from the next iteration on, or raise `CannotPack`."""
        if reason := self.why_not(driver):
            raise CannotPack(reason)
        if runtime.learner_device(driver.settings) != self.device:
            raise CannotPack("it learns on another device than the other trials")
        assert slot not in self.members.keys() | self._joining.keys()
        trainer = driver.learners.group[0].trainers[DEFAULT_POLICY]
        member = self._joining[slot] = Member(driver, trainer, driver.state.sampling)
        if driver.runners:
            member.collector = driver.runners.group[0].collector
            member.actor = TensorActor(Actor(member.sampling.spec, trainer.network))

    def sync(self, slot: int) -> None:
        """Bring a member's driver up to date, so that it can evaluate and save."""
        if member := self.members.get(slot):
            self.stack.pull(slot)
            member.driver.state.set_weights({DEFAULT_POLICY: member.trainer.network.state_dict()})
            if self.sampler:
                self.sampler.sync(slot)

    def leave(self, slot: int) -> None:
        """Free the slot. After `sync`, the driver can be changed and join again."""
        if self._joining.pop(slot, None) is None and slot in self.members:
            self.stack.leave(slot)
            self._set_schedules(slot, dict.fromkeys(self._constants, 0.0))

    def train(self) -> PackResult:
        """Run an iteration of each member and count it in its `progress`, without evaluating."""
        started, result = time.perf_counter(), PackResult({}, {}, {})
        before = self._counter("env_steps", self._joining)
        self._admit(result.failures)
        try:
            if self.members:
                with self._process_settings():
                    self._iterate(before, result)
        except CannotPack as error:
            result.failures.update(dict.fromkeys(self.members.keys() - result.failures, error))
        result.failures.update(self.stack.misfits)

        seconds, count = time.perf_counter() - started, self.size
        counted = [(0, 0, 0, 0.0)] * count
        for slot, member in self.members.items():
            progress = member.driver.progress
            progress.iterations += 1
            progress.time_s += seconds
            evaluates = member.driver.settings.evaluates
            progress.episode_return = None if evaluates else progress.training_return
            counted[slot] = _COUNTERS(progress)
        steps, updates, iterations, times = map(np.array, zip(*counted, strict=True))
        columns = result.columns
        if self.sampler:
            columns[metrics.ENV_RUNNERS + "num_env_steps_sampled"] = steps - before
            columns[metrics.ENV_RUNNERS + metrics.ENV_STEPS] = steps
            columns["fault_tolerance/num_remote_worker_restarts"] = np.zeros(count, int)
        columns |= {
            metrics.ENV_STEPS: steps,
            metrics.UPDATES: updates,
            "time_this_iter_s": np.full(count, seconds),
            metrics.ITERATION: iterations,
            "timestamp": np.full(count, int(time.time())),
            metrics.TIME: times,
        }
        return result

    @abc.abstractmethod
    def _iterate(self, env_steps: Array, result: PackResult) -> None:
        """Sample and learn, advance `env_steps` and `updates` in each `progress`, and fill in
        `result`. `env_steps` are from before any warm-up."""

    def _adopt(self, slot: int) -> None:
        """Prepare for a member that has just got its slot."""

    def _common(self, member: Member) -> dict[str, object]:
        """Return by name what the pack takes from any one member, so that all must agree on it."""
        settings, trainer = member.driver.settings, member.trainer
        common = {
            "objective": type(trainer.objective).__qualname__,
            "set of schedules": [*trainer.schedules],
            "batch": (settings.batch_size()[1:], settings.batches_per_iteration),
            "`deterministic_cuda`": settings.deterministic_cuda,
        }
        if member.collector:
            common["rollout"] = (type(member.collector), settings.num_envs, settings.steps_per_env)
            common |= {f"`{name}`": getattr(settings, name) for name in _COMMON_IN_SAMPLING}
        return common

    def _admit(self, failures: dict[int, Exception]) -> None:
        joining, self._joining = self._joining, {}
        for slot, member in joining.items():
            try:
                self._require_common(member)
                member.driver.warm_up()
                if member.collector and not self.sampler:
                    is_host = isinstance(member.collector, Collector)
                    self.sampler = (HostPackSampler if is_host else TensorPackSampler)(self.stack)
                self.members[slot] = member
                if self.sampler:
                    self.sampler.join(slot)
                self._adopt(slot)
                with self._process_settings():
                    self.stack.join(slot, member)
                self._set_schedules(slot, member.trainer.schedules)
            except Exception as error:
                self.members.pop(slot, None)
                failures[slot] = error

    def _require_common(self, member: Member) -> None:
        own = self._common(member)
        self._shared = self._shared or own
        for name in own | self._shared:
            if own.get(name) != self._shared.get(name):
                raise CannotPack(f"its {name} differs from the other trials'")

    @contextlib.contextmanager
    def _process_settings(self) -> Iterator[None]:
        settings = next(iter(self.members.values())).driver.settings
        with (
            runtime.using_threads(1),
            runtime.deterministic_kernels(settings.deterministic_cuda, self.device),
        ):
            yield

    def _learning(self) -> contextlib.AbstractContextManager[None]:
        return learning_precision(self.device, bf16=False)  # that is in the members' own functions

    def _working(self, failures: dict[int, Exception]) -> list[int]:
        return [slot for slot in self.stack.fitting() if slot not in failures]

    def _counter(self, name: str, others: dict[int, Member] | None = None) -> Array:
        values = [0] * self.size
        for slot, member in (self.members | (others or {})).items():
            values[slot] = getattr(member.driver.progress, name)
        return np.array(values)

    def _set_schedules(self, slot: int, schedules: dict[str, Schedule]) -> None:
        for name, schedule in schedules.items():
            constants = self._constants.setdefault(name, np.zeros(self.size))
            varying = self._varying.setdefault(name, {})
            if isinstance(schedule, float | int):
                constants[slot] = schedule
                varying.pop(slot, None)
            else:
                varying[slot] = schedule

    def _follow_schedules(
        self, env_steps: Array, lr_factors: Array | None = None
    ) -> dict[str, Array]:
        """Set each member's schedules, as its trainer would, and return their metrics."""
        positions, values = env_steps.tolist(), {}
        for name, constants in self._constants.items():
            if name not in self._current:
                self._current[name] = self.stack.rows_of(functools.partial(_current, name))
            own, varying = constants.copy(), self._varying[name]
            own[[*varying]] = [value_at(each, positions[slot]) for slot, each in varying.items()]
            values[name] = own * lr_factors if name == "lr" and lr_factors is not None else own
        table = to_tensor(np.array([*values.values()], np.float32), self.device)
        for name, row in zip(values, table, strict=True):
            self._current[name].copy_(row)
        return {metrics.schedule_key(name): each for name, each in values.items()}

    @contextlib.contextmanager
    def _in_hook(self, slot: int, failures: dict[int, Exception], batch: int = 0) -> Iterator[Any]:
        """Yield a member's objective with its present values and its own random generators."""
        member = self.members[slot]
        self.stack.pull(slot)
        try:
            with member.driver.learners.group[0].reproducibly(member.streams(batch)[1]):
                yield member.trainer.objective
        except Exception as error:
            failures[slot] = error
            return
        self._check_attributes(slot, failures)
        self.stack.push(slot)

    def _check_attributes(self, slot: int, failures: dict[int, Exception]) -> None:
        try:
            self.members[slot].trainer.require_unchanged_attributes()
        except InputError:
            failures[slot] = CannotPack("its objective changes an attribute that is no tensor")


def is_users(hook: Callable[..., Any]) -> bool:
    """Such a hook may run any Python, so it is called for each member by itself."""
    return not hook.__module__.startswith("rollcast.")


def _current(name: str, member: Member) -> Tensor:
    value: Tensor = member.trainer.objective.current[name]
    return value
