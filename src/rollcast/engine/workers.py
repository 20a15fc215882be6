"""Starts a driver's env runners and learners, in its own process."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch

from rollcast.collect.sampling import Sampling
from rollcast.engine.description import MakeRecipe
from rollcast.engine.evaluation_runner import EvaluationRunner
from rollcast.engine.gpu_choice import GpuGain, has_working_gpu
from rollcast.engine.learner import Learner
from rollcast.engine.learners import Learners
from rollcast.engine.runner import Runner
from rollcast.engine.runners import Runners
from rollcast.engine.state import DriverState
from rollcast.engine.trainer import TrainerSpec
from rollcast.engine.worker_group import WorkerGroup
from rollcast.settings.algorithm import AlgorithmSettings, Gpus
from rollcast.settings.limits import available_cpus
from rollcast.settings.sampling import SamplingSettings


class EvaluationRunners(Protocol):
    """Other processes, which share out the episodes of an evaluation."""

    @property
    def group(self) -> WorkerGroup[Any]: ...

    def start(self) -> None: ...

    def evaluate(self, seed: int, meanwhile: Callable[[], None]) -> dict[str, Any]: ...


@dataclasses.dataclass(frozen=True)
class Workers:
    """`distributed.workers.RayWorkers` starts those that the settings want remote as Ray actors."""

    learner_class: type[Learner] = Learner
    runner_class: type[Runner] = Runner
    evaluation_runner_class: type[EvaluationRunner] = EvaluationRunner
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Further keyword arguments for those classes."""

    def prepare(self, settings: AlgorithmSettings) -> None:
        """Get ready to start the workers of these settings."""
        assert not settings.needs_ray

    def gpus(self, settings: AlgorithmSettings, gain: GpuGain) -> Gpus:
        """Return the shares that `auto` can have, where it gains from them."""
        wanted = gain.wanted(settings)
        return Gpus(*map(float, wanted)) if any(wanted) and has_working_gpu() else Gpus()

    def learners(self, settings: AlgorithmSettings, specs: dict[str, TrainerSpec]) -> Learners:
        threads = self.free_cores(settings)
        learner = self.learner_class(settings, specs, threads, **self.arguments)
        return Learners(WorkerGroup([learner]))

    def runners(
        self, settings: AlgorithmSettings, sampling: Sampling, make_recipe: MakeRecipe
    ) -> Runners:
        own = (sampling.settings, sampling.recipe, sampling.spec, make_recipe)
        cores = self.free_cores(settings, for_envs=True)
        runner = self.runner_class(settings, *own, cores, **self.arguments)
        return Runners(WorkerGroup([runner]), sampling)

    def evaluation_runners(self, state: DriverState) -> EvaluationRunners | None:
        """Return None if the driver is to play the episodes itself."""
        return None

    def free_cores(self, settings: AlgorithmSettings, for_envs: bool = False) -> int:
        """Return how many threads this process may use, if the settings leave that to Rollcast.

        torch starts with a thread for each physical core, and envs gain from hyperthreads too.
        """
        is_set = settings.num_cpus_per_learner != 1 or settings.num_cpus_for_main_process
        if is_set or not settings.use_free_cores:
            return 1
        cores: float = available_cpus()
        physical = torch.cpu.get_capabilities().get("num_physical_cores", cores)
        is_lowered = torch.get_num_threads() < physical or "OMP_NUM_THREADS" in os.environ
        if is_lowered or not for_envs:
            cores = min(cores, torch.get_num_threads())
        if isinstance(settings, SamplingSettings) and settings.sample_while_learning:
            cores -= settings.num_env_runners * settings.num_cpus_per_env_runner
        return max(int(cores), 1)
