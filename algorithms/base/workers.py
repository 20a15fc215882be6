"""Runners or learners, in this process or as Ray actors, behind one way of calling them."""

import contextlib
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollcast.algorithms.base import cluster
from rollcast.algorithms.base.placement import Placement, Resources
from rollcast.errors import InputError, NonFiniteError, WorkerLost
from rollcast.settings import references
from rollcast.settings.algorithm import AlgorithmSettings

_PEER_S = 20.0  # Ray takes about this long to give up on a node


class WorkerGroup:
    def __init__(self, members: list[Any], spawn: Callable[[int], Any] | None) -> None:
        """`spawn` starts the remote worker of an index."""
        self.members, self._spawn, self.remote = members, spawn, spawn is not None

    def __len__(self) -> int:
        return len(self.members)

    @classmethod
    def launch(
        cls, worker_class: type, bundles: Sequence[Resources], indices: Iterable[int], **kwargs: Any
    ) -> "WorkerGroup":
        """One actor for each bundle, or one object in this process if there are none."""
        if not bundles:
            return cls([worker_class(**kwargs)], None)
        group = ray.util.get_current_placement_group()
        actor_class: Any = ray.remote(worker_class)
        places = list(zip(bundles, indices, strict=False))
        sent = {name: _after_import_folders(value) for name, value in kwargs.items()}

        def spawn(number: int) -> Any:
            bundle, index = places[number]
            return actor_class.options(
                num_cpus=bundle["CPU"],
                num_gpus=bundle["GPU"],
                scheduling_strategy=group and PlacementGroupSchedulingStrategy(group, index),
            ).remote(**sent)

        return cls([spawn(number) for number in range(len(places))], spawn)

    def replace(self, index: int) -> Any:
        """Ray puts the new one where the old one was, or where its bundle has moved to."""
        assert self._spawn, "only remote workers are replaced"
        ray.kill(self.members[index])
        self.members[index] = self._spawn(index)
        return self.members[index]

    def call(self, method: str, *args: Any, only_first: bool = False) -> list[Any]:
        """Call a method with the same arguments on every worker."""
        return self.map(method, [args] * (1 if only_first else len(self)))

    def map(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        calls = [(getattr(m, method), a) for m, a in zip(self.members, arguments, strict=False)]
        if not self.remote:
            return [function(*args) for function, args in calls]
        try:
            return gather([function.remote(*args) for function, args in calls])
        except WorkerLost as loss:
            raise WorkerLost(f"A remote worker {loss} in `{method}`.") from None

    def stop(self, method: str) -> None:
        if not self.remote:
            self.call(method)
        elif ray.is_initialized():
            # One that is stuck, say on a peer that has failed, is not waited for.
            with contextlib.suppress(ray.exceptions.RayError):
                stops = [getattr(member, method).remote() for member in self.members]
                ray.wait(stops, num_returns=len(stops), timeout=3)
            for member in self.members:
                ray.kill(member)
        self.members = []


class _Call:
    """Unpickles as what the function returns."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _after_import_folders(value: Any) -> _Call:
    """Unpickling a user's class imports their modules, which a cluster's worker could not find."""
    allow = _Call(references.allow_imports_from, *references.allowed_folders())
    return _Call(operator.getitem, (allow, value), 1)


def prepare_cluster(settings: AlgorithmSettings) -> tuple[Placement, Iterable[int], Iterable[int]]:
    """See to it that there is a Ray if workers need one. Returns the placement and its indices."""
    placement = Placement.of(settings)
    if placement.runners or placement.learners:
        _ensure_cluster(placement)
        for module in references.loaded_files():
            ray.cloudpickle.register_pickle_by_value(module)
    return placement, *bundle_indices(placement)


def _ensure_cluster(placement: Placement) -> None:
    if not ray.is_initialized():
        if address := os.environ.get("RAY_ADDRESS"):
            cluster.connect(address)
        else:
            advice = ", or call `ray.init(num_cpus=...)` first to oversubscribe"
            placement.check_fits([cluster.local_resources()], with_main=False, cpu_advice=advice)
            cluster.start_embedded()
    placement.check_fits_cluster(with_main=False)


def bundle_indices(placement: Placement) -> tuple[Iterable[int], Iterable[int]]:
    """Where the runners and the learners go in the trial's placement group. -1 is anywhere."""
    group = ray.util.get_current_placement_group() if ray.is_initialized() else None
    if group is None or group.bundle_specs != placement.for_tune().bundles:
        return itertools.repeat(-1), itertools.repeat(-1)
    first_learner = group.bundle_count - len(placement.learners)
    return itertools.count(first_learner - len(placement.runners)), itertools.count(first_learner)


def gather(references: list[Any]) -> list[Any]:
    """Wait for all results, but raise the first failure at once: its peers may never finish."""
    results, pending = {}, references
    while pending:
        (ready,), pending = ray.wait(pending)
        try:
            results[ready] = result_of(ready)
        except ray.exceptions.RayTaskError as error:
            if not any(name in str(error) for name in ("gloo", "NCCL")):
                raise
            # A learner may notice a peer's death, as a broken connection, before Ray does.
            for other in (
                ray.wait(pending, num_returns=len(pending), timeout=_PEER_S)[0] if pending else ()
            ):
                with contextlib.suppress(ray.exceptions.RayTaskError):
                    result_of(other)
            raise
    return [results[reference] for reference in references]


def result_of(reference: Any) -> Any:
    lost = (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError)
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError | NonFiniteError):
            raise error.cause from None
        if isinstance(error.cause, lost):
            raise WorkerLost("lost its batch, with the node that held it") from None
        raise
    except (*lost, ray.exceptions.OutOfMemoryError) as error:
        is_memory = isinstance(error, ray.exceptions.OutOfMemoryError)
        raise WorkerLost("ran out of memory" if is_memory else "died") from None
