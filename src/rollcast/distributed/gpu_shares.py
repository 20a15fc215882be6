"""Shares out a cluster's GPUs to the processes that `auto` wants on one. No Ray."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from rollcast.distributed.placement import Placement, Resources, local_resources
from rollcast.engine.gpu_choice import GpuGain
from rollcast.settings.algorithm import AlgorithmSettings, Gpus
from rollcast.settings.limits import free_memory

_MOST_TRIALS_ON_A_GPU = 4  # each has a CUDA context, and they take turns
_OVER_HALF = 0.51  # keeps two learners off one GPU, where NCCL cannot connect them


@dataclasses.dataclass(frozen=True)
class Machines:
    """What a sweep's packs are sized for."""

    cores: int
    gpus: int
    memory: float
    """The bytes that are free, or infinity on a cluster."""
    gpu_memory: Callable[[], int]
    given_to: Callable[[AlgorithmSettings, GpuGain], AlgorithmSettings]
    """Returns settings with the GPU shares of a process that may have a GPU to itself."""

    @classmethod
    def here(cls, cpus: int | None = None) -> "Machines":
        node = local_resources(cpus)
        if node["GPU"] and not torch.cuda.is_available():
            node["GPU"] = 0

        def given_to(settings: AlgorithmSettings, gain: GpuGain) -> AlgorithmSettings:
            return settings.with_gpus(share_out(settings, gain, [node]))

        return cls(int(node["CPU"]), int(node["GPU"]), free_memory(), gpu_memory, given_to)


def gpu_memory() -> int:
    """Return the bytes of the smallest GPU that this process sees, or 0 if it can use none."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return min((torch.cuda.get_device_properties(i).total_memory for i in range(count)), default=0)


def share_out(
    settings: AlgorithmSettings, gain: GpuGain, nodes: Sequence[Resources], trials: float = 1
) -> Gpus:
    """Return one trial's shares, if up to this many want to run at once. None, if they do not fit.

    Many trials stay on the CPUs if together they are faster there than in turns on the GPUs.
    """
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    learns, acts = gain.wanted(settings)
    cpus_each = sum(bundle["CPU"] for bundle in Placement.of(settings).bundles)
    at_once = max(min(trials, sum(node.get("CPU", 0) for node in nodes) // cpus_each), 1)
    is_auto = settings.num_gpus_per_learner == "auto"
    if not gpus or (is_auto and gain.speedup * gpus < at_once):
        return Gpus()
    at_once = min(at_once, _MOST_TRIALS_ON_A_GPU * gpus)
    options = list(_options(settings, gpus, int(at_once), learns, acts))
    if gain.is_required:  # one that does not fit is then refused, by name
        options = [each for each in options if each.runner]
    fitting = (each for each in options if Placement.of(settings.with_gpus(each)).fits_gpus(nodes))
    return next(fitting, options[0] if gain.is_required and options else Gpus())


def _options(
    settings: AlgorithmSettings, gpus: int, trials: int, learns: bool, acts: bool
) -> Iterator[Gpus]:
    """Yield shares, the best first."""
    learners, remote = settings.num_learners, getattr(settings, "num_env_runners", 0)
    if acts and not (learners or remote):
        yield Gpus(share := _share(trials, gpus), share)
    elif acts and learners <= 1:
        yield Gpus(share := _share(trials * (learns + max(remote, 1)), gpus), share)
    elif acts:
        if gpus > learners:
            yield Gpus(1.0, _share(max(remote, 1), gpus - learners))
        # Wherever Ray puts the runners, each GPU still has room for a learner.
        yield Gpus(_OVER_HALF, _rounded_down((1 - _OVER_HALF) / max(remote, 1)))
    if learns:
        yield Gpus(1.0 if learners > 1 else _share(trials, gpus))


def _share(processes: int, gpus: int) -> float:
    return _rounded_down(1 / math.ceil(processes / gpus))


def _rounded_down(share: float) -> float:
    return math.floor(share * 1000) / 1000
