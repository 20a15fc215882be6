"""Decides whether `auto` learns and acts on a GPU. A rule does, as a timing would vary."""

import dataclasses
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from rollcast.engine.state import DriverState
from rollcast.envs.simulators import building
from rollcast.envs.tensor_forms import steps_as_tensors
from rollcast.errors import notices
from rollcast.settings.algorithm import AlgorithmSettings, Gpus
from rollcast.storage.checkpoints import Checkpoint

# Work is weights times rows. An H100 takes about as long for any update as one core does for this
# much: SAC's default one is 3 times as fast there, and that of a 64×64 PPO no faster.
_WORK_OF_A_GPU_CALL = 12e6
_NETWORKS_WITH_A_BUFFER = 3  # off-policy learners add critics or targets to the policy
_LEAST_SPEEDUP = 2.0
_SPEEDUP_OF_PIXELS_OR_TENSOR_ENVS = 20.0
_WORK_TO_ACT_ON_A_GPU = 5e6  # with less, NumPy acts sooner than the GPU's answer comes back
_NVIDIA_DRIVER = Path("/dev/nvidiactl")
_KEY = "on_gpu"  # in a checkpoint's state


@dataclasses.dataclass(frozen=True)
class GpuGain:
    """What a trial has from a GPU."""

    speedup: float = 0.0
    """Roughly how many times as fast it trains there as on one core."""
    in_acting: bool = False
    """Whether an env runner in the learner's process gains too."""
    in_envs: bool = False
    """Whether the envs themselves run there, so that a remote runner gains too."""
    is_required: bool = False
    """Whether the envs run nowhere else."""

    @classmethod
    def of(cls, state: DriverState) -> Self:
        networks, weights = _trained(state)
        speedup = work_of_an_update(state) / _WORK_OF_A_GPU_CALL
        has_pixels = any(isinstance(each, nn.Conv2d | nn.Conv3d) for each in networks.modules())
        sampling = state.sampling
        in_envs = bool(sampling and steps_as_tensors(sampling.recipe, sampling.settings))
        is_required = False
        if sampling and sampling.recipe.is_simulator():
            is_required = building.needs_gpu(sampling.recipe)
            in_envs = is_required or building.takes_device(sampling.recipe)
        if has_pixels or in_envs:
            speedup = max(speedup, _SPEEDUP_OF_PIXELS_OR_TENSOR_ENVS)
        envs = sampling.settings.num_envs_per_env_runner if sampling else 0
        in_acting = has_pixels or in_envs or weights * envs >= _WORK_TO_ACT_ON_A_GPU
        return cls(math.inf if is_required else speedup, in_acting, in_envs, is_required)

    @property
    def is_worthwhile(self) -> bool:
        return self.speedup >= _LEAST_SPEEDUP

    def kept(self, checkpoint: Checkpoint, settings: AlgorithmSettings) -> Self:
        """Return a gain that leads to the checkpoint's devices, as others round differently."""
        learned, acted = _was_on_gpu(checkpoint)
        if settings.num_gpus_per_learner != "auto" and bool(settings.gpus.learner) != learned:
            return self  # the user has moved the learner
        is_wanted = learned or self.is_required
        return dataclasses.replace(
            self,
            speedup=math.inf if is_wanted else 0.0,
            in_acting=acted,
            in_envs=self.in_envs and acted,
        )

    def wanted(self, settings: AlgorithmSettings) -> tuple[bool, bool]:
        """Return whether the learners and the env runners are to have a GPU, if one is free."""
        is_auto = settings.num_gpus_per_learner == "auto"
        learns = self.is_worthwhile if is_auto else bool(settings.num_gpus_per_learner)
        if (given := getattr(settings, "num_gpus_per_env_runner", 0)) != "auto":
            return learns, bool(given)
        is_apart = settings.num_learners or getattr(settings, "num_env_runners", 0)
        gains = self.in_envs if is_apart else self.in_acting
        return learns, self.is_required or (learns and gains)


def work_of_an_update(state: DriverState) -> float:
    """Return the weights times the rows of one optimiser step."""
    return float(networks_in_a_learner(state) * _trained(state)[1] * state.settings.rows_per_update)


def networks_in_a_learner(state: DriverState) -> int:
    """Return roughly how many networks of the policy's size an update works with."""
    has_buffer = any(each.buffer_bytes for each in state.trainer_specs().values())
    return _NETWORKS_WITH_A_BUFFER if has_buffer else 1


def _trained(state: DriverState) -> tuple[nn.Module, float]:
    """Return the networks that learn, and their mean number of weights."""
    networks = nn.ModuleList(state.networks[name] for name in state.trainer_specs())
    return networks, sum(each.numel() for each in networks.parameters()) / max(len(networks), 1)


FindGpus = Callable[[AlgorithmSettings, GpuGain], Gpus]


class GpuChoice:
    """A driver's choice: made when it starts its workers, saved, and told once."""

    def __init__(self, state: DriverState) -> None:
        self._state = state
        self._by_rule = self._gain = GpuGain.of(state)
        self._earlier: tuple[bool, bool] | None = None  # of the checkpoint that was resumed
        self._is_told = False

    def among(self, find: FindGpus) -> Gpus:
        """`find` returns the shares that are to be had for such a gain."""
        settings: AlgorithmSettings = self._state.settings.with_gpus(Gpus())
        return settings.with_gpus(find(settings, self._gain)).gpus

    def keep(self, checkpoint: Checkpoint, find: FindGpus) -> bool:
        """Want the checkpoint's devices from now on. Return whether the workers have to move."""
        settings = self._state.settings
        self._gain = self._by_rule.kept(checkpoint, settings)
        self._earlier, self._is_told = _was_on_gpu(checkpoint), False
        now = tuple(map(bool, settings.gpus))
        return self._gain.wanted(settings) != now and tuple(map(bool, self.among(find))) != now

    def state(self) -> dict[str, Any]:
        """A run that has lost its GPU saves that it had one, and so returns to it."""
        gpus = self._state.settings.gpus
        chosen = self._gain.wanted(self._state.settings) if self._is_lost else map(bool, gpus)
        return {_KEY: list(chosen)}

    def tell(self) -> None:
        if not self._is_told:
            self._is_told = True
            if line := self._line():
                notices.warning("%s", line)

    @property
    def _is_lost(self) -> bool:
        settings = self._state.settings
        had_one = self._earlier and self._earlier[0] and settings.num_gpus_per_learner == "auto"
        return bool(had_one and not settings.gpus.learner)

    def _line(self) -> str | None:
        settings, gains = self._state.settings, self._by_rule.is_worthwhile
        if settings.num_gpus_per_learner != "auto":
            return None
        if settings.gpus.learner:
            work = "Learning and acting" if settings.gpus.runner else "Learning"
            other = "" if self._gain.is_required else " For the CPU, set `num_gpus_per_learner: 0`."
            return f"{work} on the GPU.{other}"
        if self._is_lost:
            return "The run has lost its GPU, so it goes on on the CPU, which rounds differently."
        if torch.cuda.device_count() and not (gains and self._earlier is None):
            cause = "the run began there" if gains else "so small a network is as fast there"
            return f"Training on the CPU, as {cause}. For the GPU, set `num_gpus_per_learner: 1`."
        is_hidden = "CUDA_VISIBLE_DEVICES" in os.environ
        if gains and not is_hidden and _NVIDIA_DRIVER.exists() and not torch.cuda.is_available():
            return f"Training on the CPU, as torch {torch.__version__} cannot use the GPU here."
        return None


def has_working_gpu() -> bool:
    """Whether a kernel runs. torch also finds a GPU that is full, or too old for its build."""
    try:
        return torch.cuda.is_available() and bool(torch.ones(1, device="cuda").sum())
    except RuntimeError as error:
        notices.warning("The GPU cannot be used: %s", str(error).partition("\n")[0])
        return False


def _was_on_gpu(checkpoint: Checkpoint) -> tuple[bool, bool]:
    """Checkpoints from before `auto` say so in their settings."""
    given = (checkpoint.settings.get(f"num_gpus_per_{each}") for each in ("learner", "env_runner"))
    learned, acted = checkpoint.state.get(_KEY, given)
    return bool(learned), bool(acted)
