"""Starts a driver's env runners and learners: as Ray actors where the settings ask for that."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import ray

from rollcast.collect.sampling import Sampling
from rollcast.distributed import cluster, resources
from rollcast.distributed.actors import ActorGroup, Places
from rollcast.distributed.evaluation_runners import RemoteEvaluationRunners
from rollcast.distributed.learners import RemoteLearners
from rollcast.distributed.placement import Placement, Resources
from rollcast.distributed.replacing import ReplacingGroup
from rollcast.distributed.runners import RemoteRunners
from rollcast.engine.description import MakeRecipe
from rollcast.engine.gpu_choice import GpuGain
from rollcast.engine.learners import Learners
from rollcast.engine.runners import Runners
from rollcast.engine.state import DriverState
from rollcast.engine.trainer import TrainerSpec
from rollcast.engine.workers import EvaluationRunners, Workers
from rollcast.errors import InputError
from rollcast.settings.algorithm import AlgorithmSettings, Gpus


class RayWorkers(Workers):
    def prepare(self, settings: AlgorithmSettings) -> None:
        """Start or join a Ray, if any worker is remote."""
        if len((placement := Placement.of(settings)).bundles) > 1:
            cluster.ensure(placement)

    def gpus(self, settings: AlgorithmSettings, gain: GpuGain) -> Gpus:
        """Inside Ray a trial takes only what is reserved for it, or many would crowd one GPU."""
        placement = Placement.of(settings)
        mine = _share_of_this_process()
        own = Gpus(*(mine * each for each in super().gpus(settings, gain))) if mine else Gpus()
        if not (placement.learners or placement.runners):
            return own
        if group := ray.util.get_current_placement_group():
            shares = _reserved_shares(placement, group.bundle_specs)
        else:
            shares = resources.GpuSharing(lambda: gain).given_to(settings).gpus
        learns, acts = gain.wanted(settings)
        chosen = Gpus(
            shares.learner * learns if placement.learners else own.learner,
            shares.runner * acts if placement.runners else own.runner,
        )
        if not group and gain.is_required:
            resources.check_fits_cluster(Placement.of(settings.with_gpus(chosen)), with_main=False)
        return chosen

    def learners(self, settings: AlgorithmSettings, specs: dict[str, TrainerSpec]) -> Learners:
        if not (places := places_of(Placement.of(settings)).learners):
            return super().learners(settings, specs)
        group = ActorGroup(self.learner_class, places, settings, specs, **self.arguments)
        return RemoteLearners(group)

    def runners(
        self, settings: AlgorithmSettings, sampling: Sampling, make_recipe: MakeRecipe
    ) -> Runners:
        if not (places := places_of(Placement.of(settings)).runners):
            return super().runners(settings, sampling, make_recipe)
        own = (settings, sampling.settings, sampling.recipe, sampling.spec, make_recipe)
        group = ReplacingGroup(self.runner_class, places, *own, **self.arguments)
        return RemoteRunners(group, sampling, settings)

    def evaluation_runners(self, state: DriverState) -> EvaluationRunners | None:
        if not (places := places_of(Placement.of(state.settings)).evaluation_runners):
            return None
        if not (state.evaluation and state.sampling):
            raise InputError("`evaluation_num_env_runners` needs an actor-critic.")
        group = ReplacingGroup(self.evaluation_runner_class, places, **self.arguments)
        return RemoteEvaluationRunners(group, state.evaluation, state.sampling)

    def free_cores(self, settings: AlgorithmSettings, for_envs: bool = False) -> int:
        """A Ray actor shares its node with others, so it keeps to the CPU that it has reserved."""
        is_actor = ray.is_initialized() and ray.get_runtime_context().get_actor_id()
        return 1 if is_actor else super().free_cores(settings, for_envs)


class WorkerPlaces(NamedTuple):
    runners: Places
    learners: Places
    evaluation_runners: Places


def places_of(placement: Placement) -> WorkerPlaces:
    """Give each worker its own bundle if Tune has reserved them, and otherwise -1, which is any."""
    group = ray.util.get_current_placement_group() if ray.is_initialized() else None
    is_reserved = group and _holds(group.bundle_specs, placement)
    indices: Iterable[int] = itertools.repeat(-1)
    if group and is_reserved:  # Tune leaves out a first bundle that is empty
        indices = itertools.count(group.bundle_count - len(placement.bundles) + 1)

    def places(bundles: Sequence[Resources]) -> Places:
        return list(zip(bundles, indices, strict=False))

    evaluation_runners, runners = places(placement.evaluation_runners), places(placement.runners)
    return WorkerPlaces(runners, places(placement.learners), evaluation_runners)


def _share_of_this_process() -> float:
    context = ray.get_runtime_context() if ray.is_initialized() else None
    if not context or context.worker.mode != ray.WORKER_MODE:
        return 1.0
    return min(float(context.get_assigned_resources().get("GPU", 0)), 1.0)


def _holds(reserved: Sequence[Resources], placement: Placement) -> bool:
    """Whether the last bundles have room for the remote workers, in their order."""
    needed = placement.bundles[1:]
    pairs = zip(reversed(needed), reversed(reserved), strict=False)
    fit = all(need[name] <= has.get(name, 0) for need, has in pairs for name in need)
    return fit and len(reserved) - len(needed) in (0, 1)


def _reserved_shares(placement: Placement, reserved: Sequence[Resources]) -> Gpus:
    if not _holds(reserved, placement):
        return Gpus()
    shares = [bundle.get("GPU", 0.0) for bundle in reversed(reserved)]
    count = len(placement.learners)
    groups = shares[:count], shares[count : count + len(placement.runners)]
    return Gpus(*(min(group, default=0.0) for group in groups))
